"""What all charts share: colours, sizes, titles, ticks and the legend.

A saved picture cannot know how wide its page will be. So a chart is narrow enough to be read when
it is shrunk to 360 pixels, and its figure grows taller for whatever text does not fit across.
"""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from io import BytesIO
from itertools import accumulate
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.image import imsave
from matplotlib.patches import Patch
from matplotlib.textpath import text_to_path
from matplotlib.ticker import LogLocator, MaxNLocator
from matplotlib.transforms import offset_copy

from lab.records.units import time_unit

# Work takes Okabe and Ito's colour-blind-safe palette; idleness takes greys and pale tints.
COLOURS = {
    "setup": "#CC79A7",
    "build": "#7B3F8C",
    "alloc": "#F0E442",
    "stage": "#56B4E9",
    "upload": "#009E73",
    "kernel": "#0072B2",
    "download": "#E69F00",
    "copy": "#44AA99",
    "fill": "#999933",
    "map": "#AA4499",
    "work": "#F5B99B",
    "wait": "#E4E4E4",
    "merge": "#D55E00",
    "hook": "#332211",
    "launch": "#8C8C8C",
    "host": "#BFBFBF",
    "imbalance": "#EBD9C3",
    "occupied": "#C9DDEB",
    "unused": "#F3F3F3",
    "other": "#DDE3EA",
    "unknown": "#F4DCDC",
    "transfer": "#009E73",
    "contention": "#882255",
}
ON_DARK = {  # what replaces them in a dark theme
    "build": "#A86BBB",
    "hook": "#B08D6A",
    "wait": "#3A3A3A",
    "host": "#565656",
    "imbalance": "#6B5637",
    "occupied": "#2F4656",
    "unused": "#2A2A2A",
    "other": "#39424D",
    "unknown": "#5C3535",
    "critical": "#FF5C5C",
}
SERIES = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332211")
DARK = ("map", "build", "upload", "kernel", "merge", "hook", "launch", "contention")
INK, FAINT, CRITICAL = "#222222", "#666666", "#D7191C"
FONT_POINTS, LINE_POINTS = 9, 11.5  # no text is smaller
AXIS_POINTS = 34  # under the axes, for a line of ticks and a label

_NARROW, _WIDE, _LEFT, _RIGHT, _EDGE = 5.0, 10.0, 0.75, 0.25, 0.08  # inches
_TITLE_POINTS, _KEY_POINTS, _LONGEST_LABEL_POINTS = 11, 23, 135
_DPI, _SHOWN_DPI, _ENLARGED_DPI = 200, 90, 124
_pixels = ContextVar[int | None]("pixels", default=None)


class ChartFigure(Figure):
    """A figure of the lab's own, which may grow. One of the user's keeps its layout."""

    title_points = 0.0  # the height of the band that holds its title


@contextmanager
def drawn_for(pixels: int | None) -> Iterator[None]:
    """New figures fit that width, where it is known."""
    token = _pixels.set(pixels)
    try:
        yield
    finally:
        _pixels.reset(token)


def figure_inches() -> float:
    pixels = _pixels.get()
    return min(max(pixels / _SHOWN_DPI, 4), _WIDE) if pixels else _NARROW


def new_axes(inches: float, managed: bool, left: float = _LEFT) -> Axes:
    """Axes that high, with fixed margins: a layout engine would double the cost of a redraw."""
    return stacked_axes([inches], managed, left)[0]


def stacked_axes(heights: Sequence[float], managed: bool, left: float = _LEFT) -> list[Axes]:
    bottom = AXIS_POINTS / 72 + _EDGE
    tops = list(accumulate(inches + _EDGE + bottom for inches in heights))
    whole, height = figure_inches(), tops[-1]
    if managed:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(whole, height), FigureClass=ChartFigure)
    else:
        figure = ChartFigure(figsize=(whole, height))
    width = 1 - (left + _RIGHT) / whole
    return [
        figure.add_axes((left / whole, (height - top + bottom) / height, width, inches / height))
        for inches, top in zip(heights, tops, strict=True)
    ]


def make_room(ax: Axes, above: float = 0, below: float = 0) -> None:
    """Make the figure taller by so many points. All its axes keep their sizes."""
    figure = ax.figure
    if not isinstance(figure, ChartFigure):
        return
    old, level = 72 * figure.get_figheight(), ax.get_position().y0
    new = old + above + below
    for each in figure.axes:
        x, y, width, height = each.get_position().bounds
        lift = below * (y >= level) + above * (y > level)
        each.set_position((x, (y * old + lift) / new, width, height * old / new))
    figure.set_figheight(new / 72)


def margin_for(rows: Iterable[str]) -> float:
    """The inches that those labels need, at the left of the axes."""
    return max((text_points(clipped(row)) for row in rows), default=0) / 72 + 2.5 * _EDGE


def dress(ax: Axes, title: str, subtitle: str, seconds: float, rows: Sequence[str]) -> float:
    """Title the axes and label both. Returns how many units of the time axis make a second."""
    unit, scale = time_unit(seconds)
    ax.set(xlim=(0, seconds * scale), ylim=(max(len(rows), 1) - 0.5, -0.5))
    ax.set_xlabel(f"time ({unit})", fontsize=FONT_POINTS, color=FAINT)
    ax.set_yticks(range(len(rows)), map(clipped, rows), parse_math=False)
    title_axes(ax, title, subtitle)
    return scale


def title_axes(ax: Axes, title: str, subtitle: str) -> None:
    """Style the axes, and put a title over them, and over any panel's name."""
    ax.tick_params(labelsize=FONT_POINTS, labelcolor=INK, color=FAINT, left=False, which="both")
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.spines["bottom"].set_color(FAINT)
    if not title:
        return
    figure, (x, room) = ax.figure, _span(ax)
    is_own = isinstance(figure, ChartFigure)
    lines = _wrapped(title, room, 6 if is_own else 2, _TITLE_POINTS)
    notes = _wrapped(subtitle, room, 8 if is_own else 2)
    start = (1 - ax.get_position().y1) * 72 * figure.bbox.height / figure.dpi if is_own else 6
    pad = start + len(notes) * LINE_POINTS + 5
    style: dict[str, Any] = {"parse_math": False, "va": "bottom", "linespacing": 1.15}
    ax.set_title(
        "\n".join(lines), loc="left", x=x, y=1, pad=pad, size=_TITLE_POINTS, color=INK, **style
    )
    above = shifted(ax, start + 1)
    ax.text(x, 1, "\n".join(notes), transform=above, size=FONT_POINTS, color=FAINT, **style)
    if isinstance(figure, ChartFigure):
        figure.title_points = pad - start + len(lines) * 1.25 * _TITLE_POINTS + 72 * _EDGE
        make_room(ax, above=figure.title_points)


def name_panel(ax: Axes, name: str) -> None:
    """Unlike a title, it stays in the picture when the result's words are shown as text."""
    x, room = _span(ax)
    style: dict[str, Any] = {"size": FONT_POINTS, "weight": "bold", "parse_math": False}
    ax.text(x, 1, clipped(name, 0.85 * room), transform=shifted(ax, 6), color=INK, **style)
    make_room(ax, above=LINE_POINTS + 2)


def label_columns(
    ax: Axes, places: Iterable[float], labels: Iterable[str], may_skip: bool
) -> float:
    """Ticks on the x axis, whose limits must be set. Returns how deep they and its label reach.

    Those that would overlap are left out if `may_skip`, and otherwise all are turned upright.
    """
    at, texts = np.array(list(places), float), [clipped(label) for label in labels]
    ax.set_xlim(ax.get_xlim())  # or else ticks could move the limits
    points = ax.transData.transform(np.column_stack([at, at]))[:, 0] * 72 / ax.figure.dpi
    widths = [text_points(text) + 6 for text in texts]
    is_upright = not may_skip and len(spaced(points, widths)) < len(texts)
    extra = max(max(widths) - LINE_POINTS, 0) if is_upright else 0
    widths = [LINE_POINTS] * len(texts) if is_upright else widths
    left, right = (x * 72 / ax.figure.dpi for x in ax.figure.bbox.intervalx)
    inside = [n for n, w in enumerate(widths) if left < points[n] - w / 2 + 3 < right + 6 - w]
    strides = (inside[::step] for step in range(1, len(inside) + 1))
    kept = next((s for s in strides if len(spaced(points[s], np.take(widths, s))) == len(s)), [])
    ax.set_xticks(at[kept], [texts[n] for n in kept], parse_math=False, rotation=90 * is_upright)
    make_room(ax, below=extra)
    return AXIS_POINTS + extra


def label_rows(
    ax: Axes, places: Sequence[float], labels: Sequence[str], first: Sequence[int] = ()
) -> None:
    """Ticks on the y axis, less those that would overlap. `first` have priority."""
    ax.set_ylim(ax.get_ylim())  # or else ticks could move the limits
    points = ax.transData.transform(np.column_stack([places, places]))[:, 1] * 72 / ax.figure.dpi
    kept = spaced(points, [LINE_POINTS] * len(places), first)
    ax.set_yticks([places[n] for n in kept], [clipped(labels[n]) for n in kept], parse_math=False)
    ax.set_yticks([], minor=True)


def log_marks(low: float, high: float) -> list[float]:
    """A few round values from `low` to `high`, for a logarithmic axis."""
    coarsest_first = (1,), (1, 2, 5), (1, 1.5, 2, 3, 5, 7)
    logarithmic = (LogLocator(subs=steps, numticks=99) for steps in coarsest_first)
    for locator in *logarithmic, MaxNLocator(6, steps=[1, 2, 5]):
        marks = [float(x) for x in locator.tick_values(low, high) if low <= x <= high]
        if len(marks) > 3:
            break
    return marks


def spaced(centres: Any, sizes: Any, first: Iterable[int] = ()) -> list[int]:
    """Which of some labels to keep so that none overlaps another. `first` have priority."""
    kept: list[int] = []
    for new in (*first, *range(len(sizes))):
        if all(2 * abs(centres[new] - centres[n]) >= sizes[new] + sizes[n] for n in kept):
            kept.append(new)
    return sorted(kept)


def add_legend(
    ax: Axes,
    causes: Iterable[str],
    extra: Sequence[Artist] = (),
    columns: int = 0,
    drop: float = AXIS_POINTS,
) -> None:
    """It has as many columns as fit, up to `columns`, and lies `drop` points under the axes."""
    keys = [*(Patch(facecolor=COLOURS[cause], label=cause) for cause in causes), *extra]
    if not keys:
        return
    x, room = _span(ax)
    labels = [_wrapped(str(key.get_label()), room - _KEY_POINTS, 4) for key in keys]
    sizes = np.array([(max(map(text_points, own)) + _KEY_POINTS, len(own)) for own in labels])
    for count in range(min(columns or len(keys), len(keys)), 0, -1):
        parts = np.array_split(sizes, count)
        if sum(part[:, 0].max() for part in parts) <= room:
            break
    ax.legend(
        keys,
        [" " * own[0].startswith("_") + "\n".join(own) for own in labels],  # _ first would hide it
        loc="upper left",
        bbox_to_anchor=(x, 0),
        bbox_transform=shifted(ax, -drop - 2),
        ncols=count,
        frameon=False,
        fontsize=FONT_POINTS,
        borderpad=0,
        borderaxespad=0,
        handlelength=1.1,
        handletextpad=0.4,
        labelspacing=0.3,
        columnspacing=1.0,
    )
    make_room(ax, below=max(part[:, 1].sum() for part in parts) * (LINE_POINTS + 1.5))


def label_if_it_fits(
    ax: Axes, texts: Sequence[str], left: float, right: float, row: int, cause: str
) -> None:
    """Write the first of the texts that fits inside a bar."""
    room = (right - left) / ax.get_xlim()[1] * width_points(ax)
    text = next((text for text in texts if text_points(text) + 4 < room), None)
    if text:
        dark = cause in DARK
        style: dict[str, Any] = {"ha": "center", "va": "center_baseline", "parse_math": False}
        style["size"] = FONT_POINTS
        ax.text((left + right) / 2, row, text, color="white" if dark else INK, **style)


def height_points(ax: Axes) -> float:
    return float(ax.bbox.height / ax.figure.dpi * 72)


def width_points(ax: Axes) -> float:
    return float(ax.bbox.width / ax.figure.dpi * 72)


@lru_cache(4096)
def text_points(text: str, size: float = FONT_POINTS) -> float:
    font = FontProperties(size=size)
    widths = (text_to_path.get_text_width_height_descent(t, font, False) for t in text.split("\n"))
    return 1.03 * max(float(width) for width, *_ in widths)  # hinting widens it a little


def clipped(text: str, room: float = _LONGEST_LABEL_POINTS) -> str:
    """Long names often differ only at one end, so it is the middle that goes."""
    short, half = text, min(len(text) // 2, int(room / 4))
    while half > 1 and text_points(short) > room:
        half -= 1
        short = f"{text[:half]}…{text[-half:]}"
    return short


def _wrapped(text: str, room: float, most: int, size: float = FONT_POINTS) -> list[str]:
    lines, count = [text], int(len(text) * room / max(text_points(text, size), 1)) + 2
    while count > 8 and max((text_points(line, size) for line in lines), default=0) > room:
        lines = textwrap.wrap(text, count, max_lines=most, placeholder="…", break_on_hyphens=False)
        count -= 2
    return lines or [""]


def _span(ax: Axes) -> tuple[float, float]:
    """Where a title or legend starts, as a fraction of the axes, and its room in points."""
    if not isinstance(ax.figure, ChartFigure):
        return 0, width_points(ax)
    edge = _EDGE * ax.figure.dpi
    return (edge - ax.bbox.x0) / ax.bbox.width, 72 * (ax.figure.get_figwidth() - 2 * _EDGE)


def to_png(figure: Figure) -> tuple[bytes, dict[str, int]]:
    """The picture, sharp on dense screens, and the width at which to show it."""
    (png,), size = to_pngs(figure, [True])
    return png, size


def to_pngs(figure: Figure, titled: Iterable[bool]) -> tuple[list[bytes], dict[str, int]]:
    """Pictures with or without the title, for the cost of drawing it once."""
    figure.set(dpi=_DPI, facecolor="white")
    canvas, pngs = FigureCanvasAgg(figure), []
    pixels = np.frombuffer(canvas.print_to_buffer()[0], np.uint8)
    rows = pixels.reshape(-1, canvas.get_width_height()[0], 4)
    band = round(figure.title_points * _DPI / 72) if isinstance(figure, ChartFigure) else 0
    for has_title in titled:
        imsave(stream := BytesIO(), rows if has_title else rows[band:], format="png", dpi=_DPI)
        pngs.append(stream.getvalue())
    dpi = _SHOWN_DPI if _pixels.get() else _ENLARGED_DPI
    return pngs, {"width": round(figure.get_figwidth() * dpi)}


def shifted(ax: Axes, points: float) -> Any:
    return offset_copy(ax.transAxes, ax.get_figure(root=True), y=points, units="points")
