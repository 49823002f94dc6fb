// The timeline's gestures and tabs, and its requests to timeline.py. chart.js comes before it.

const LEAST_SECONDS = 20e-9; // in view
const CLICK_PIXELS = 4; // a shorter drag is a click
const PATIENCE_MS = 400; // before it says that it is waiting for the kernel
const SCROLL_MS = 350; // a wheel that was scrolling the page so lately goes on doing that
const ENDED = ["restarting", "autorestarting", "dead"]; // a kernel's statuses
const WAITING = "Waiting for the kernel…";
const DEAD = "The Python kernel that made this view has ended. Run the cell again to use the view.";

class View {
  constructor(model, root) {
    Object.assign(this, { model, root, band: null, pending: new Map(), scrolledAt: 0 });
    const part = (name, tag = "div") => (this[name] = element(tag, `lab-${name}`));
    part("reset", "button").append("Reset zoom");
    this.reset.onclick = () => this.zoom(0, this.wall);
    root.classList.add("lab-timeline");
    root.append(part("banner"), part("stage"), part("details"), part("tabs"), part("panel"), part("tip"));
    this.stage.append(part("charts"), element("div", "lab-footer",
      part("legend"), element("div", "lab-status", part("hint"), part("range"), this.reset)));
    this.tabs.setAttribute("role", "tablist");
    this.stage.tabIndex = 0;
    root.dataset.lmSuppressShortcuts = "true"; // or JupyterLab would take the keys
    root.onclick = (event) => this.activate(event);
    root.onkeydown = (event) => this.press(event);

    this.listeners = {
      "change:charts": () => this.showCharts(),
      "change:details": () => this.showDetails(),
      "change:stale": () => this.showStale(),
      "change:tabs change:tab change:window": () => this.showTabs(),
      "msg:custom": ({ to, frame }) => this.pending.get(to)?.(frame),
    };
    for (const entry of Object.entries(this.listeners)) model.on(...entry);
    this.noteScroll = (event) => {
      if (!event.defaultPrevented) this.scrolledAt = event.timeStamp;
    };
    window.addEventListener("wheel", this.noteScroll, { passive: true });
    this.sizes = new ResizeObserver(() => this.resized());
    this.sizes.observe(root);
    this.themes = new MutationObserver(() => this.recolour());
    this.themes.observe(document.body, { attributes: true });
    root.addEventListener("transitionend", () => this.recolour()); // see lab.css
    this.kernel = model.widget_manager?.kernel; // JupyterLab has it
    this.kernel?.statusChanged?.connect(this.kernelChanged, this);
    this.kernel?.disposed?.connect(this.kernelChanged, this);
    // A control moves even if the kernel is too busy to hear of it, so each move asks for an answer.
    this.noteMove = ({ target }) => {
      if (this.controls?.contains(target) || this.grip) this.ask("ping", null);
      this.grip = false;
    };
    this.noteGrip = ({ target }) => (this.grip = this.controls?.contains(target));
    for (const entry of this.pageListeners) window.addEventListener(...entry, true);
    this.showCharts();
    this.showDetails();
    this.showStale();
    this.showTabs();
    model.send({ do: "open" });
  }

  remove() {
    for (const entry of Object.entries(this.listeners)) this.model.off(...entry);
    window.removeEventListener("wheel", this.noteScroll);
    for (const entry of this.pageListeners) window.removeEventListener(...entry, true);
    this.kernel?.statusChanged?.disconnect(this.kernelChanged, this);
    this.kernel?.disposed?.disconnect(this.kernelChanged, this);
    this.sizes.disconnect();
    this.themes.disconnect();
    if (!this.isDead) this.model.send({ do: "close" });
  }

  get pageListeners() {
    return [["pointerdown", this.noteGrip], ...["pointerup", "keyup", "change"].map((name) => [name, this.noteMove])];
  }

  get controls() {
    return this.root.closest(".lab-dashboard")?.querySelector(":scope > .lab-controls");
  }

  // Talking to the kernel

  kernelChanged({ status, isDisposed }) {
    if (!isDisposed && !ENDED.includes(status)) return;
    this.isDead = true;
    if (this.controls) this.controls.inert = true;
    this.showStale();
  }

  async ask(action, value) {
    if (this.isDead) return;
    const ticket = Math.random();
    const slow = setTimeout(() => this.showWaiting(true, action === "ping"), PATIENCE_MS);
    this.model.send({ do: action, value, ticket, number: this.number });
    return new Promise((resolve) => this.pending.set(ticket, resolve)).finally(() => {
      clearTimeout(slow);
      this.pending.delete(ticket);
      if (!this.pending.size) this.showWaiting(false, false);
    });
  }

  // One request at a time, so that a gesture never queues up work in the kernel.
  async fetchFrame() {
    while (!this.isFetching && this.needsFrame()) {
      const { overview } = this;
      this.isFetching = true;
      const frame = await this.ask("frame", [this.left, this.right, this.gantts[0].width]);
      this.isFetching = false;
      if (overview !== this.overview) continue;
      if (!frame) return;
      this.close = frame;
      this.redraw();
    }
  }

  needsFrame() {
    const serves = (frame) => frame && ((frame.left === this.left && frame.right === this.right) ||
      (frame.left <= this.left && this.right <= frame.right &&
        !frame.charts.flat().some((lane) => lane.isDense)));
    return this.gantts[0]?.width && !serves(this.overview) && !serves(this.close);
  }

  frameAt(time) {
    return this.close && this.close.left <= time && time <= this.close.right ? this.close : this.overview;
  }

  // Showing the model

  showCharts() {
    const { number, outlines = [], overview } = this.model.get("charts");
    Object.assign(this, { overview, close: null, wall: overview?.right ?? 1 });
    if (number !== this.number || outlines.length !== this.gantts?.length) {
      Object.assign(this, { number, left: 0, right: this.wall, band: null });
      this.gantts = outlines.map((outline, place) => this.handled(new Chart(this, outline, place)));
      this.charts.replaceChildren(...this.gantts.map((chart) => chart.root));
      const kinds = [...new Set(outlines.flatMap((outline) => outline.kinds))];
      const key = (kind, words = kind) => {
        const swatch = element("i", `lab-swatch lab-swatch-${kind}`);
        swatch.dataset.kind = kind;
        return element("span", "", swatch, words);
      };
      this.legend.replaceChildren(...kinds.map((kind) => key(kind)), key("queued"),
        ...(outlines.some((outline) => outline.hasPath) ? [key("critical", "critical path")] : []));
      this.stage.hidden = !outlines.length;
      this.tip.hidden = true;
    }
    this.recolour();
    this.zoom(this.left, this.right);
  }

  showDetails() {
    const { html, own: [own] = [] } = this.model.get("details");
    this.details.hidden = !html;
    this.details.innerHTML = `<button data-do="select" class="lab-close" title="Close">✕</button>${html ?? ""}`;
    const half = (this.right - this.left) / 2;
    if (own && (own.end < this.left || own.start > this.right)) this.zoom(own.start - half, own.start + half);
    this.redraw();
  }

  showWaiting(isWaiting, isForControls) {
    this.root.classList.toggle("lab-waiting", isWaiting);
    this.isBehind = isWaiting && (isForControls || this.isBehind);
    this.showStale();
  }

  showStale() {
    const why = this.isDead ? DEAD : this.model.get("stale") || (this.isBehind ? WAITING : "");
    this.banner.textContent = why;
    this.root.classList.toggle("lab-stale", Boolean(why));
    this.root.classList.toggle("lab-dead", Boolean(this.isDead));
  }

  showTabs() {
    const tabs = this.model.get("tabs"), [start, end] = this.model.get("window");
    const [open, html] = tabs.find(([name]) => name === this.model.get("tab")) ?? ["", ""];
    this.tabs.replaceChildren(...tabs.map(([name]) => {
      const button = element("button", "lab-tab", name);
      button.setAttribute("role", "tab");
      button.setAttribute("aria-selected", name === open);
      button.onclick = () => this.save("tab", name);
      return button;
    }));
    if (end && tabs.slice(0, 3).some(([name]) => name === open)) {
      const zoom = element("button", "", "Zoom to it"), clear = element("button", "", "Clear");
      zoom.onclick = () => this.zoom(start, end);
      clear.onclick = () => this.ask("window", null);
      this.tabs.append(element("span", "lab-window", `Window: ${this.between(start, end)}`, zoom, clear));
    }
    this.panel.dataset.tab = open;
    if (html !== this.html) this.panel.innerHTML = this.html = html;
    this.recolour();
  }

  between(start, end) {
    return [start, end].map((edge) => instant(edge, (end - start) / 100, end)).join(" to ");
  }

  save(name, value) {
    this.model.set(name, value);
    if (!this.isDead) this.model.save_changes();
  }

  resized() {
    this.recolour();
    this.fetchFrame();
    clearTimeout(this.resizing);
    const pixels = Math.floor(this.root.clientWidth / 50) * 50;
    if (pixels) this.resizing = setTimeout(() => this.save("pixels", pixels), 200);
  }

  recolour() {
    const style = getComputedStyle(this.root), { light, dark } = this.model.get("palette");
    const isDark = this.root.isConnected && isLight(style.color);
    this.colours = isDark ? { ...light, ...dark } : light;
    this.theme = { ink: style.color, font: style.fontFamily };
    for (const name of ["faint", "line", "ruler", "accent"]) {
      this.theme[name] = style.getPropertyValue(`--lab-${name}`);
    }
    this.root.classList.toggle("lab-dark", isDark);
    for (const node of this.root.querySelectorAll("[data-kind]")) {
      const colour = this.colours[node.dataset.kind];
      if (colour) Object.assign(node.style, { background: colour, color: isLight(colour) ? "#222" : "#fff" });
    }
    this.redraw();
  }

  redraw() {
    this.drawing ??= requestAnimationFrame(() => {
      this.drawing = null;
      for (const chart of this.gantts) chart.draw();
      this.hover();
    });
  }

  // Gestures

  get isZoomed() {
    return this.right - this.left < this.wall * (1 - 1e-9);
  }

  zoom(left, right) {
    const seconds = Math.min(Math.max(right - left, LEAST_SECONDS), this.wall);
    this.left = Math.min(Math.max(left, 0), this.wall - seconds);
    this.right = this.left + seconds;
    this.root.classList.toggle("lab-zoomed", this.isZoomed);
    this.range.textContent = this.isZoomed ? this.between(this.left, this.right) : "";
    this.hint.textContent = `${this.isZoomed ? "Drag to pan, double-click to reset" : "Wheel or drag to zoom"}` +
      ", Shift-drag to select a window, click a bar for details";
    this.redraw();
    this.fetchFrame();
  }

  scale(factor, about = (this.left + this.right) / 2) {
    factor = Math.max(factor, LEAST_SECONDS / (this.right - this.left));
    this.zoom(about - (about - this.left) * factor, about + (this.right - about) * factor);
  }

  pan(part) {
    const seconds = part * (this.right - this.left);
    this.zoom(this.left + seconds, this.right + seconds);
  }

  handled(chart) {
    const { canvas } = chart;
    const point = (event) => {
      const { left, top } = canvas.getBoundingClientRect();
      return { chart, x: event.clientX - left, y: event.clientY - top };
    };
    canvas.addEventListener("wheel", (event) => {
      const lines = event.deltaMode ? 30 : 1, isAcross = Math.abs(event.deltaX) > Math.abs(event.deltaY);
      const isForPage = event.timeStamp - this.scrolledAt < SCROLL_MS ||
        (!this.isZoomed && (isAcross || event.deltaY > 0) && event.timeStamp - (this.wheeledAt ?? 0) > SCROLL_MS);
      if (isForPage) return;
      event.preventDefault();
      this.wheeledAt = event.timeStamp;
      if (isAcross) this.pan((event.deltaX * lines) / chart.width);
      else this.scale(Math.exp(event.deltaY * lines * (event.ctrlKey ? 0.01 : 0.003)), chart.time(point(event).x));
    }, { passive: false });
    canvas.onmousedown = (event) => { // Shift would also select cells
      event.preventDefault();
      event.stopPropagation();
    };
    canvas.onpointerdown = (event) => {
      if (event.button) return;
      const { x, y } = point(event);
      const kind = event.shiftKey ? "window" : this.isZoomed && y > RULER ? "pan" : "zoom";
      this.drag = { kind, x, time: chart.time(x), hasMoved: false };
      canvas.setPointerCapture(event.pointerId);
      this.stage.focus({ preventScroll: true });
    };
    canvas.onpointermove = (event) => {
      const { x, y } = (this.pointer = point(event)), { drag } = this;
      canvas.style.cursor = this.isZoomed && y > RULER && !event.shiftKey ? "grab" : "crosshair";
      if (drag && (drag.hasMoved ||= Math.abs(x - drag.x) > CLICK_PIXELS)) {
        const time = Math.min(Math.max(chart.time(x), this.left), this.right);
        if (drag.kind === "pan") this.pan((drag.time - chart.time(x)) / (this.right - this.left));
        else this.band = [Math.min(drag.time, time), Math.max(drag.time, time)];
        this.redraw();
      }
      this.hover();
    };
    canvas.onpointerup = (event) => this.release(point(event));
    canvas.onpointercancel = canvas.onpointerleave = () => {
      if (this.drag) this.band = null;
      this.pointer = this.drag = null;
      this.redraw();
    };
    canvas.ondblclick = () => this.zoom(0, this.wall);
    return chart;
  }

  async release({ chart, x, y }) {
    const { drag, band } = this;
    this.drag = null;
    if (drag && !drag.hasMoved) {
      const found = chart.at(x, y);
      return this.ask("select", [found?.bars?.row?.[found.index] ?? null, chart.place]);
    }
    if (drag?.kind === "window" && band) await this.ask("window", band);
    else if (band) this.zoom(...band);
    if (this.band === band) this.band = null;
    this.redraw();
  }

  activate({ target }) {
    const control = target.closest("[data-do]");
    if (!control || (!getSelection().isCollapsed && control.tagName === "DIV")) return;
    const { do: action, name, number } = control.dataset, value = name ?? (number ? +number : null);
    this.ask(action, action === "select" ? [value, this.model.get("details").place ?? 0] : value);
  }

  press(event) {
    if (event.key === "Enter" && event.target.matches("div[data-do], a[data-do]")) return this.activate(event);
    const action = {
      "+": () => this.scale(0.5), "=": () => this.scale(0.5), "-": () => this.scale(2),
      ArrowLeft: () => this.pan(-0.2), ArrowRight: () => this.pan(0.2), 0: () => this.zoom(0, this.wall),
      Escape: () => ["select", "window"].forEach((what) => this.ask(what, null)),
    }[event.key];
    if (!action || event.target !== this.stage || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  }

  hover() {
    const { chart, x, y } = this.pointer ?? {};
    const lines = this.drag?.hasMoved
      ? this.band && [duration(this.band[1] - this.band[0])]
      : this.gantts.includes(chart) && described(chart, chart.at(x, y));
    this.tip.hidden = !lines;
    if (!lines) return;
    this.tip.replaceChildren(...lines.map((line, number) => element(number ? "div" : "b", "", line)));
    const outer = this.root.getBoundingClientRect(), inner = chart.canvas.getBoundingClientRect();
    const left = inner.left - outer.left + x + 14, room = outer.width - this.tip.offsetWidth;
    this.tip.style.left = `${left > room ? Math.max(left - this.tip.offsetWidth - 28, 0) : left}px`;
    this.tip.style.top = `${inner.top - outer.top + y + 14}px`;
  }
}

// The lines of a tooltip.
function described(chart, found) {
  if (!found || found.busy?.length === 0) return null;
  if (found.busy) {
    const shares = found.busy.map(([kind, percent]) => `${kind} ${percent}%`).join(", ");
    return [shares, "Zoom in to see these one by one."];
  }
  const { bars, index, lane } = found, value = (column) => bars[column]?.[index];
  const seconds = value("end") - value("start"), name = value("name") === bars.kind ? "" : value("name");
  const step = (chart.view.right - chart.view.left) / 1000;
  return [
    `${bars.kind} ${name}`,
    `${duration(seconds)}, from ${instant(value("start"), step, chart.view.right)}`,
    value("bytes") && size(value("bytes")) +
      (seconds ? ` at ${+(value("bytes") / seconds / 1e9).toPrecision(3)} GB/s` : ""),
    value("chunk") >= 0 && `chunk ${value("chunk")}`,
    chart.outline.lanes[lane].hasCommands && `queued for ${duration(value("start") - value("queued"))}`,
    value("place") && `called at ${value("place")}`,
  ].filter(Boolean);
}

export default {
  render({ model, el }) {
    const view = new View(model, el.appendChild(element("div", "")));
    return () => view.remove();
  },
};
