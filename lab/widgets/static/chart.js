// Drawing one Gantt chart on a canvas. view.js follows this file in the same module.

const RULER = 24, ROW = 24, BAR = 16, INSET = 4; // pixels
const DIMMED = 0.16;

function timeUnit(seconds) {
  const size = Math.abs(seconds);
  return size >= 0.9995 ? ["s", 1] : size >= 0.9995e-3 ? ["ms", 1e3] : ["µs", 1e6];
}

function duration(seconds) {
  const [unit, scale] = timeUnit(seconds), value = seconds * scale;
  return `${value >= 999 ? Math.round(value) : +value.toPrecision(3)} ${unit}`;
}

// With enough digits to tell apart two instants that are `step` apart.
function instant(seconds, step, largest = seconds) {
  const [unit, scale] = timeUnit(largest);
  const digits = Math.min(Math.max(-Math.floor(Math.log10(step * scale) + 1e-9), 0), 9);
  return `${(seconds * scale).toFixed(digits)} ${unit}`;
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes) / 10), 3);
  return `${+(bytes / 1024 ** power).toPrecision(4)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

function isLight(colour) {
  const hex = colour.startsWith("#");
  const [red, green, blue] = hex
    ? colour.match(/\w\w/g).map((part) => parseInt(part, 16))
    : colour.match(/[\d.]+/g).map(Number);
  return 0.299 * red + 0.587 * green + 0.114 * blue > 140;
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children); // a string becomes text, never markup
  return made;
}

class Chart {
  // `view` gives the part to show, the frames and the colours. `place` is 0 for the main chart.
  constructor(view, outline, place) {
    Object.assign(this, { view, outline, place });
    this.canvas = element("canvas", "lab-canvas");
    this.canvas.style.height = `${RULER + ROW * outline.lanes.length}px`;
    const labels = outline.lanes.map(({ label }) =>
      Object.assign(element("div", "lab-lane", label), { title: label }));
    this.root = element("div", "lab-chart",
      element("div", "lab-title", outline.prefix + outline.title),
      element("div", "lab-note", outline.subtitle),
      element("div", "lab-note lab-settings", outline.settings),
      element("div", "lab-plot", element("div", "lab-lanes", ...labels), this.canvas));
  }

  get width() {
    return this.canvas.clientWidth;
  }

  // Of the selected span, if it is in this chart.
  get details() {
    const details = this.view.model.get("details");
    return details.place === this.place ? details : {};
  }

  x(seconds) {
    const { left, right } = this.view;
    const x = ((seconds - left) / (right - left)) * this.width;
    return Math.min(Math.max(x, -10), this.width + 10); // a canvas loses precision far outside
  }

  time(x) {
    return this.view.left + (x / this.width) * (this.view.right - this.view.left);
  }

  // The bar or the bin under a point, if there is one.
  at(x, y) {
    const lane = Math.floor((y - RULER) / ROW), time = this.time(x);
    if (lane < 0 || lane >= this.outline.lanes.length) return null;
    const frame = this.view.frameAt(time), { isDense, kinds } = frame.charts[this.place][lane];
    if (isDense) {
      const part = (time - frame.left) / (frame.right - frame.left);
      const busy = kinds.map(({ kind, busy }) => [kind, busy[Math.floor(part * busy.length)]]);
      return { lane, busy: busy.filter(([, percent]) => percent) };
    }
    let best = null, least = Infinity;
    for (const bars of kinds) {
      bars.start.forEach((start, index) => {
        const from = this.x(start), to = this.x(bars.end[index]);
        const distance = Math.max(from - x, x - to, 0);
        const cost = distance * 1e4 + to - from; // of nested spans, the innermost
        if (distance <= 3 && cost < least) [best, least] = [{ lane, bars, index }, cost];
      });
    }
    return best;
  }

  draw() {
    const { canvas, view, width } = this, height = canvas.clientHeight;
    if (!width) return;
    canvas.width = Math.round(width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    const pen = (this.pen = canvas.getContext("2d"));
    pen.scale(canvas.width / width, canvas.height / height);
    pen.font = `11px ${view.theme.font}`;
    pen.textBaseline = "middle";
    this.drawRuler(height);

    // Until the kernel answers, the overview fills in around the last close frame.
    const { overview, close } = view;
    const parts = close
      ? [[overview, view.left, close.left], [close, close.left, close.right],
         [overview, close.right, view.right]]
      : [[overview, view.left, view.right]];
    for (const [frame, from, to] of parts.filter(([, from, to]) => to > from)) {
      this.clipped([[from], [to]], 0, height, () =>
        frame.charts[this.place].forEach((lane, number) => this.drawLane(frame, lane, number)));
    }
    this.drawWaits(this.details);
    const band = view.band ?? (this.place ? [] : view.model.get("window"));
    if (band.length) this.drawBand(band, height);
  }

  drawRuler(height) {
    const { pen, width } = this, { left, right, theme } = this.view;
    const room = pen.measureText(instant(right, (right - left) / 10)).width + 24;
    const least = ((right - left) * Math.max(room, 80)) / width;
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
    pen.fillStyle = theme.ruler;
    pen.fillRect(0, 0, width, RULER - 2);
    for (let count = Math.ceil(left / step); count * step <= right; count++) {
      const x = Math.round(this.x(count * step)), words = instant(count * step, step, right);
      pen.fillStyle = theme.line;
      pen.fillRect(x, 0, 1, height);
      pen.fillStyle = theme.faint;
      if (x + pen.measureText(words).width + 4 < width) pen.fillText(words, x + 4, RULER / 2);
    }
    pen.fillStyle = theme.line;
    this.outline.lanes.forEach(({ device }, number, lanes) => {
      if (number && device !== lanes[number - 1].device) pen.fillRect(0, RULER + number * ROW, width, 1);
    });
  }

  drawLane(frame, lane, number) {
    const top = RULER + number * ROW, { hasCommands } = this.outline.lanes[number];
    const paint = (alpha) => {
      for (const bars of lane.kinds) {
        if (lane.isDense) this.drawShades(frame, bars, top, alpha);
        else this.drawBars(bars, top, alpha, hasCommands);
      }
    };
    paint(lane.marked ? DIMMED : 1);
    if (lane.marked) this.clipped(lane.marked, top, ROW, () => paint(1));
    this.pen.globalAlpha = lane.marked ? DIMMED : 1;
    this.pen.fillStyle = this.view.colours.critical;
    lane.critical?.[0].forEach((start, i) => this.box(start, lane.critical[1][i], top + 1.5, 2));
    this.pen.globalAlpha = 1;
  }

  drawShades({ left, right }, { kind, busy }, top, alpha) {
    const { pen } = this, step = (right - left) / busy.length;
    const snapped = (bin) => Math.round(this.x(left + bin * step) * devicePixelRatio) / devicePixelRatio;
    pen.fillStyle = this.view.colours[kind];
    busy.forEach((percent, bin) => {
      if (!percent) return;
      pen.globalAlpha = alpha * Math.max(percent / 100, 0.12);
      pen.fillRect(snapped(bin), top + INSET, snapped(bin + 1) - snapped(bin), BAR);
    });
  }

  drawBars(bars, top, alpha, hasCommands) {
    const { pen, view } = this, colour = view.colours[bars.kind];
    const selected = this.details.row;
    pen.globalAlpha = alpha;
    bars.start.forEach((start, index) => {
      const end = bars.end[index];
      pen.fillStyle = view.colours.queued;
      if (hasCommands) pen.fillRect(this.x(bars.queued[index]), top + INSET + BAR + 1,
        this.x(start) - this.x(bars.queued[index]), 1);
      if (end < view.left || start > view.right) return;
      const from = Math.max(this.x(start), 0), room = Math.min(this.x(end), this.width) - from;
      pen.fillStyle = colour;
      pen.fillRect(from, top + INSET, Math.max(room - (room > 4 ? 0.75 : 0), 1), BAR);
      if (bars.row && bars.row[index] === selected) {
        pen.strokeStyle = view.theme.ink;
        pen.lineWidth = 2;
        pen.strokeRect(from, top + INSET - 1, Math.max(room, 1), BAR + 2);
      }
      if (room < 30) return;
      const name = hasCommands || bars.kind === "work" ? bars.name[index] : bars.kind;
      const words = [`${name} ${duration(end - start)}`, name]
        .find((text) => pen.measureText(text).width + 8 < room);
      pen.fillStyle = alpha < 1 ? view.theme.ink : isLight(colour) ? "#222222" : "#ffffff";
      if (words) pen.fillText(words, from + (room - pen.measureText(words).width) / 2, top + ROW / 2 + 0.5);
    });
  }

  // An arrow to the selected command from each one that it waited for.
  drawWaits({ own: [own] = [], awaited = [] }) {
    const { pen } = this, middle = (lane) => RULER + (lane + 0.5) * ROW;
    pen.strokeStyle = pen.fillStyle = this.view.theme.ink;
    pen.lineWidth = 1.25;
    for (const { lane, end } of own ? awaited : []) {
      const [x0, y0, x1, y1] = [this.x(end), middle(lane), this.x(own.start), middle(own.lane)];
      pen.stroke(new Path2D(`M${x0} ${y0}C${x0 + 24} ${y0} ${x1 - 28} ${y1} ${x1 - 4} ${y1}`));
      pen.fill(new Path2D(`M${x1} ${y1}l-7 -4v8z M${x0 - 3} ${y0}a3 3 0 1 0 6 0a3 3 0 1 0 -6 0`));
    }
  }

  drawBand([start, end], height) {
    const { pen } = this;
    pen.fillStyle = this.view.theme.accent;
    pen.globalAlpha = 0.14;
    this.box(start, end, 0, height);
    pen.globalAlpha = 1;
    for (const edge of [start, end]) pen.fillRect(this.x(edge) - 0.75, 0, 1.5, height);
  }

  box(start, end, top, height) {
    this.pen.fillRect(this.x(start), top, Math.max(this.x(end) - this.x(start), 0.5), height);
  }

  clipped([starts, ends], top, height, paint) {
    const path = new Path2D();
    starts.forEach((start, i) =>
      path.rect(this.x(start), top, Math.max(this.x(ends[i]) - this.x(start), 1), height));
    this.pen.save();
    this.pen.clip(path);
    paint();
    this.pen.restore();
  }
}
