"""The Gantt chart: the host, then each device's uploads, kernels, downloads and idle time."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D

from lab.analysis.kernels import as_text
from lab.charts.canvas import (
    COLOURS,
    CRITICAL,
    FAINT,
    INK,
    add_legend,
    dress,
    label_if_it_fits,
    new_axes,
    shifted,
    width_points,
)
from lab.charts.lanes import Bars, layout
from lab.records.trace import DEVICE_KINDS, Trace
from lab.records.units import format_seconds

_ROW_INCHES = 0.27
_HALF_BAR = 0.34
_BINS = 1200
_TABLE_TOP_POINTS, _TABLE_LINE_POINTS = 68, 12.5


def gantt_inches(trace: Trace) -> float:
    return _ROW_INCHES * len(layout(trace).lanes)


def draw_gantt(
    trace: Trace, ax: Axes | None, managed: bool = True, seconds: float = 0, prefix: str = ""
) -> Axes:
    """`seconds` lengthens the time axis, to match another chart's.

    A figure of its own also gets the table of the hottest kernels.
    """
    chart, right = layout(trace), max(trace.wall, seconds)
    if ax is None:
        lines = len(chart.kernels) + 2 if len(chart.kernels) else 0
        ax = new_axes(gantt_inches(trace), managed, below=lines * _TABLE_LINE_POINTS / 72)
        _draw_table(ax, chart.kernels)
    scale = dress(
        ax, prefix + chart.title, chart.subtitle, right, [lane.label for lane in chart.lanes]
    )
    for row, lane in enumerate(chart.lanes):
        if row and lane.device != chart.lanes[row - 1].device:
            ax.axhline(row - 0.5, color="#CCCCCC", linewidth=0.6)
        if lane.critical:
            starts, ends = lane.critical.joined(0, right, _BINS)
            level = np.full(len(starts), row - 0.41)
            ax.hlines(level, starts * scale, ends * scale, color=CRITICAL, linewidth=1.8, zorder=3)
        is_dense = lane.is_dense(0, right)
        for bars in lane.kinds:
            if is_dense:
                _draw_density(ax, row, bars, right)
                continue
            _draw_bars(ax, row, bars.kind, bars.starts * scale, bars.ends * scale)
            if lane.has_commands:
                waits = bars.table.queued.to_numpy() * scale, bars.starts * scale
                ax.hlines(np.full(len(bars.starts), row + 0.42), *waits, color=FAINT, linewidth=0.7)
                continue
            for at in np.flatnonzero(bars.ends - bars.starts > right / 40):
                start, end = bars.starts[at], bars.ends[at]
                name = bars.table.name.iloc[at] if bars.kind == "work" else bars.kind
                texts = [f"{name} {format_seconds(end - start)}", name]
                label_if_it_fits(ax, texts, start * scale, end * scale, row, bars.kind)
    keys = [Line2D([], [], color=FAINT, linewidth=0.7, label="queued")]
    keys += [Line2D([], [], color=CRITICAL, linewidth=1.8, label="critical path")] * chart.has_path
    add_legend(ax, chart.kinds, keys)
    return ax


def _draw_table(ax: Axes, table: pd.DataFrame) -> None:
    for number, line in enumerate(as_text(table).splitlines() if len(table) else ()):
        below = shifted(ax, -_TABLE_TOP_POINTS - number * _TABLE_LINE_POINTS)
        colour = INK if number else FAINT
        ax.text(
            0, 0, line, transform=below, family="monospace", size=8, color=colour, parse_math=False
        )


def _draw_bars(ax: Axes, row: int, kind: str, starts: np.ndarray, ends: np.ndarray) -> None:
    top, bottom = row - _HALF_BAR, row + _HALF_BAR
    boxes = [
        [(a, top), (b, top), (b, bottom), (a, bottom)] for a, b in zip(starts, ends, strict=True)
    ]
    # A white edge parts chunks that touch. It would wipe out a thin bar, so that keeps its colour.
    colour = COLOURS.get(kind, COLOURS["other"])
    wide = (ends - starts) / ax.get_xlim()[1] * width_points(ax) > 3
    edges = np.where(wide & (kind in DEVICE_KINDS), "white", colour).tolist()
    bars = PolyCollection(boxes, facecolors=colour, edgecolors=edges, linewidths=0.4, snap=False)
    ax.add_collection(bars, autolim=False)


def _draw_density(ax: Axes, row: int, bars: Bars, seconds: float) -> None:
    pixels = np.tile(to_rgba(COLOURS.get(bars.kind, COLOURS["other"])), (1, _BINS, 1))
    pixels[0, :, 3] = bars.busy_fractions(np.linspace(0, seconds, _BINS + 1))
    extent = (0, ax.get_xlim()[1], row + _HALF_BAR, row - _HALF_BAR)
    ax.imshow(pixels, extent=extent, aspect="auto", interpolation="nearest")
