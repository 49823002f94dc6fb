"""What all charts share: colours, margins, titles, the time axis and the legend."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from io import BytesIO
from itertools import accumulate
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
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
FONT_POINTS = 9

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 10.0, 1.55, 0.3, 0.72, 0.85  # inches
_DPI, _SHOWN_DPI = 144, 90
_width = ContextVar("width", default=_WIDTH)


@contextmanager
def drawn_for(pixels: int | None) -> Iterator[None]:
    """New figures fit that width, so that a narrow page need not shrink their text."""
    token = _width.set(min(max(pixels / _SHOWN_DPI, 4), _WIDTH) if pixels else _WIDTH)
    try:
        yield
    finally:
        _width.reset(token)


def figure_inches() -> float:
    return _width.get()


def new_axes(
    inches: float, managed: bool, left: float = _LEFT, legend: bool = True, below: float = 0
) -> Axes:
    """Axes that high, with fixed margins: a layout engine would double the cost of a redraw.

    below: more inches to leave under them.
    """
    return stacked_axes([inches], managed, left, legend, below)[0]


def stacked_axes(
    heights: Sequence[float],
    managed: bool,
    left: float = _LEFT,
    legend: bool = True,
    below: float = 0,
) -> list[Axes]:
    bottom = below + (_BOTTOM if legend else _BOTTOM - 0.3)
    tops = list(accumulate(inches + _TOP + bottom for inches in heights))
    whole, height = _width.get(), tops[-1]
    if managed:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(whole, height))
    else:
        figure = Figure(figsize=(whole, height))
    width = 1 - (left + _RIGHT) / whole
    return [
        figure.add_axes((left / whole, (height - top + bottom) / height, width, inches / height))
        for inches, top in zip(heights, tops, strict=True)
    ]


def dress(ax: Axes, title: str, subtitle: str, seconds: float, rows: Sequence[str]) -> float:
    """Title the axes and label both. Returns how many units of the time axis make a second."""
    unit, scale = time_unit(seconds)
    ax.set(xlim=(0, seconds * scale), ylim=(max(len(rows), 1) - 0.5, -0.5))
    ax.set_xlabel(f"time ({unit})", fontsize=FONT_POINTS, color=FAINT)
    ax.set_yticks(range(len(rows)), rows, parse_math=False)
    title_axes(ax, title, subtitle)
    return scale


def title_axes(ax: Axes, title: str, subtitle: str) -> None:
    ax.tick_params(labelsize=FONT_POINTS, labelcolor=INK, color=FAINT, left=False)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.spines["bottom"].set_color(FAINT)

    room = width_points(ax)
    title = textwrap.fill(title, int(room / 5.9), max_lines=2, placeholder="…")
    subtitle = textwrap.shorten(subtitle, int(room / 4.5), placeholder="…")
    ax.set_title(title, loc="left", fontsize=11, pad=20, color=INK, parse_math=False)
    above = shifted(ax, 7)
    ax.text(0, 1, subtitle, transform=above, fontsize=8, color=FAINT, parse_math=False)


def add_legend(
    ax: Axes, causes: Iterable[str], extra: Sequence[Artist] = (), columns: int = 0, drop: int = 32
) -> None:
    """`drop` is how many points it lies under the axes. By default it is as wide as they are."""
    patches = [Patch(facecolor=COLOURS[cause], label=cause) for cause in causes]
    ax.legend(
        handles=[*patches, *extra],
        loc="upper left",
        bbox_to_anchor=(0, 0),
        bbox_transform=shifted(ax, -drop),
        ncols=columns or max(int(width_points(ax) / 46), 1),
        frameon=False,
        fontsize=8,
        borderpad=0,
        handlelength=1.1,
        handletextpad=0.4,
        columnspacing=1.0,
    )


def label_if_it_fits(
    ax: Axes, texts: Sequence[str], left: float, right: float, row: int, cause: str
) -> None:
    """Write the first of the texts that fits inside a bar."""
    room = (right - left) / ax.get_xlim()[1] * width_points(ax)
    text = next((text for text in texts if len(text) * 5 + 4 < room), None)
    if text:
        dark = cause in DARK
        style: dict[str, Any] = {"ha": "center", "va": "center_baseline", "fontsize": 8}
        style["parse_math"] = False
        ax.text((left + right) / 2, row, text, color="white" if dark else INK, **style)


def width_points(ax: Axes) -> float:
    return float(ax.bbox.width / ax.figure.dpi * 72)


def to_png(figure: Figure) -> tuple[bytes, dict[str, int]]:
    """The picture, sharp on dense screens, and the width at which to show it."""
    stream = BytesIO()
    figure.savefig(stream, format="png", dpi=_DPI, facecolor="white")
    return stream.getvalue(), {"width": round(figure.get_figwidth() * _SHOWN_DPI)}


def shifted(ax: Axes, points: float) -> Any:
    return offset_copy(ax.transAxes, ax.get_figure(root=True), y=points, units="points")
