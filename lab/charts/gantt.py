"""Charts of timelines: the Gantt chart, the breakdown as stacked bars, and two runs compared."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lab.analysis.breakdown import breakdown
from lab.analysis.headlines import provenance, run_headline
from lab.analysis.kernels import as_text
from lab.analysis.periods import Periods
from lab.charts.canvas import (
    COLOURS,
    CRITICAL,
    FAINT,
    FONT_POINTS,
    INK,
    add_legend,
    dress,
    label_if_it_fits,
    new_axes,
    shifted,
    stacked_axes,
    width_points,
)
from lab.charts.lanes import MOST_BARS, Bars, layout
from lab.records.trace import DEVICE_KINDS, Trace
from lab.records.units import format_bytes, format_seconds

_ROW_INCHES = 0.27
_HALF_BAR = 0.34
_BINS, _MOST_BURSTS = 1200, 24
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
    bursts = _bursts(trace) if not seconds else Periods()
    if ax is None:
        lines = len(chart.kernels) + 2 if len(chart.kernels) else 0
        ax = new_axes(gantt_inches(trace), managed, below=lines * _TABLE_LINE_POINTS / 72)
        _draw_table(ax, chart.kernels)
    scale = dress(
        ax, prefix + chart.title, chart.subtitle, right, [lane.label for lane in chart.lanes]
    )
    if len(bursts.starts) > 1:
        return _draw_bursts(ax, trace, bursts)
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


def _bursts(trace: Trace) -> Periods:
    """The stretches to draw, if the timeline is only of transfers with long gaps between them.

    Such gaps are the reader's own time between cells. In a run or a program they are findings.
    """
    spans = trace.spans[trace.spans.valid]
    if not (0 < len(spans) <= MOST_BARS and spans.kind.isin(["upload", "download"]).all()):
        return Periods()
    reach = Periods.of(spans).seconds / 2  # a shorter gap stays
    wide = Periods.between(spans.start, spans.end + reach)
    is_legible = len(wide.starts) <= _MOST_BURSTS
    return Periods(wide.starts, wide.ends - reach) if is_legible else Periods()


def _draw_bursts(ax: Axes, trace: Trace, bursts: Periods) -> Axes:
    """Draw the bursts end to end, with a band of one width for each gap."""
    chart, scale = layout(trace), 1 / bursts.seconds
    band = 1 / (2 * len(bursts.starts) + 4)
    rows = [lane for lane in chart.lanes if lane.has_commands]

    def place(instants: np.ndarray) -> np.ndarray:
        gaps = np.searchsorted(bursts.starts, instants, "right") - 1
        return np.asarray(bursts.elapsed(instants) * scale + band * gaps)

    ax.set(xlim=(0, place(bursts.ends)[-1]), ylim=(len(rows) - 0.5, -0.5))
    ax.set_yticks(range(len(rows)), [lane.label for lane in rows], parse_math=False)
    for row, lane in enumerate(rows):
        for bars in lane.kinds:
            starts, ends = place(bars.starts), place(bars.ends)
            _draw_bars(ax, row, bars.kind, starts, ends)
            for start, end, size in zip(starts, ends, bars.table.bytes, strict=True):
                label_if_it_fits(ax, [format_bytes(size)], start, end, row, bars.kind)
    gaps = bursts.starts[1:] - bursts.ends[:-1]
    for left, gap in zip(place(bursts.ends[:-1]), gaps, strict=True):
        ax.axvspan(left + band / 8, left + band * 7 / 8, color=COLOURS["unused"], linewidth=0)
        words: dict[str, Any] = {"ha": "center", "va": "center", "size": 8, "rotation": 90}
        ax.text(left + band / 2, len(rows) / 2 - 0.5, format_seconds(gap), color=FAINT, **words)
    middles = (place(bursts.starts) + place(bursts.ends)) / 2
    words_of = [format_seconds(each) for each in bursts.ends - bursts.starts]
    ax.set_xticks(middles, words_of, rotation=45 * (len(words_of) > 8))
    ax.set_xlabel("how long each burst of transfers took; the grey bands stand for idle time")
    add_legend(ax, dict.fromkeys(bars.kind for lane in rows for bars in lane.kinds))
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


def draw_breakdown(trace: Trace, ax: Axes | None) -> Axes:
    table = breakdown(trace)
    table = table.loc[:, (table > 0).any()]
    ax = ax or new_axes(0.5 * len(table), managed=True)
    labels = [device.label for device in trace.devices]
    scale = dress(ax, run_headline(trace), provenance(trace), trace.wall, labels)
    lefts = (table.cumsum(axis="columns") - table) * scale
    for cause in table:
        ax.barh(table.index, table[cause] * scale, 0.7, lefts[cause], color=COLOURS[cause])
        for row, (left, seconds) in enumerate(zip(lefts[cause], table[cause], strict=True)):
            texts = [f"{cause} {format_seconds(seconds)}", cause]
            label_if_it_fits(ax, texts, left, left + seconds * scale, row, cause)
    add_legend(ax, table.columns)
    return ax


def draw_diff(before: Trace, after: Trace, change: pd.Series, title: str, managed: bool) -> Figure:
    longest = max(before.wall, after.wall)
    change = change[change.abs() >= min(longest / 200, change.abs().max())]
    heights = [gantt_inches(before), gantt_inches(after), 0.27 * len(change)]
    top, middle, bottom = stacked_axes(heights, managed)
    draw_gantt(before, top, seconds=longest, prefix="Before: ")
    draw_gantt(after, middle, seconds=longest, prefix="After: ")

    scale = dress(
        bottom, title, "change by cause, averaged over devices", longest, list(change.index)
    )
    colours = [COLOURS[cause] for cause in change.index]
    bars = bottom.barh(range(len(change)), change * scale, 0.7, color=colours)
    labels = [f"{'−' if each < 0 else '+'}{format_seconds(abs(each))}" for each in change]
    bottom.bar_label(bars, labels, padding=3, fontsize=FONT_POINTS)
    margin = longest / 7
    bottom.set_xlim(
        (min(change.min(), 0) - margin) * scale, (max(change.max(), 0) + margin) * scale
    )
    bottom.axvline(0, color=FAINT, linewidth=0.6)
    figure = top.get_figure(root=True)
    assert figure
    return figure
