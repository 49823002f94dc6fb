"""The Gantt chart: the host, then each device's uploads, kernels, downloads and idle time."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D

from lab.charts.canvas import (
    COLOURS,
    FAINT,
    add_legend,
    dress,
    label_if_it_fits,
    new_axes,
    width_points,
)
from lab.charts.lanes import Bars, layout
from lab.records.trace import DEVICE_KINDS, Trace
from lab.records.units import format_seconds

_ROW_INCHES = 0.27
_HALF_BAR = 0.34
_BINS = 1200


def gantt_inches(trace: Trace) -> float:
    return _ROW_INCHES * len(layout(trace).lanes)


def draw_gantt(
    trace: Trace, ax: Axes | None, managed: bool = True, seconds: float = 0, prefix: str = ""
) -> Axes:
    """`seconds` lengthens the time axis, to match another chart's."""
    chart, right = layout(trace), max(trace.wall, seconds)
    ax = ax or new_axes(gantt_inches(trace), managed)
    scale = dress(
        ax, prefix + chart.title, chart.subtitle, right, [lane.label for lane in chart.lanes]
    )
    for row, lane in enumerate(chart.lanes):
        if row and lane.device != chart.lanes[row - 1].device:
            ax.axhline(row - 0.5, color="#CCCCCC", linewidth=0.6)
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
    add_legend(ax, chart.kinds, [Line2D([], [], color=FAINT, linewidth=0.7, label="queued")])
    return ax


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
