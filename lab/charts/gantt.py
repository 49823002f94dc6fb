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
from lab.analysis.periods import Periods
from lab.charts.canvas import (
    COLOURS,
    CRITICAL,
    FAINT,
    FONT_POINTS,
    add_legend,
    clipped,
    dress,
    label_columns,
    label_if_it_fits,
    margin_for,
    name_panel,
    new_axes,
    stacked_axes,
    text_points,
    title_axes,
    width_points,
)
from lab.charts.lanes import MOST_BARS, Bars, layout
from lab.records.trace import DEVICE_KINDS, Trace
from lab.records.units import format_bytes, format_seconds

_ROW_INCHES = 0.23
_HALF_BAR = 0.34
_BINS, _MOST_BURSTS = 1200, 24


def draw_gantt(trace: Trace, ax: Axes | None, managed: bool = True) -> Axes:
    chart, bursts = layout(trace), _bursts(trace)
    ax = ax or new_axes(_ROW_INCHES * len(chart.lanes), managed, margin_for(_labels(trace)))
    if len(bursts.starts) > 1:
        _draw_bursts(ax, trace, bursts)
    else:
        _draw_lanes(ax, trace, trace.wall)
        _add_keys(ax, trace)
    title_axes(ax, chart.title, chart.subtitle)
    return ax


def _labels(*traces: Trace) -> list[str]:
    return [lane.label for trace in traces for lane in layout(trace).lanes]


def _draw_lanes(ax: Axes, trace: Trace, right: float) -> None:
    chart, scale = layout(trace), dress(ax, "", "", right, _labels(trace))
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


def _add_keys(ax: Axes, *traces: Trace) -> None:
    charts = list(map(layout, traces))
    keys = [Line2D([], [], color=FAINT, linewidth=0.7, label="queued")]
    if any(chart.has_path for chart in charts):
        keys.append(Line2D([], [], color=CRITICAL, linewidth=1.8, label="critical path"))
    add_legend(ax, dict.fromkeys(kind for chart in charts for kind in chart.kinds), keys)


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


def _draw_bursts(ax: Axes, trace: Trace, bursts: Periods) -> None:
    """Draw the bursts end to end, with a band of one width for each gap."""
    chart, scale = layout(trace), 1 / bursts.seconds
    band = 1 / (2 * len(bursts.starts) + 4)
    rows = [lane for lane in chart.lanes if lane.has_commands]

    def place(instants: np.ndarray) -> np.ndarray:
        gaps = np.searchsorted(bursts.starts, instants, "right") - 1
        return np.asarray(bursts.elapsed(instants) * scale + band * gaps)

    ax.set(xlim=(0, place(bursts.ends)[-1]), ylim=(len(rows) - 0.5, -0.5))
    ax.set_yticks(range(len(rows)), [clipped(lane.label) for lane in rows], parse_math=False)
    for row, lane in enumerate(rows):
        for bars in lane.kinds:
            starts, ends = place(bars.starts), place(bars.ends)
            _draw_bars(ax, row, bars.kind, starts, ends)
            for start, end, size in zip(starts, ends, bars.table.bytes, strict=True):
                label_if_it_fits(ax, [format_bytes(size)], start, end, row, bars.kind)
    gaps = bursts.starts[1:] - bursts.ends[:-1]
    has_room = band / ax.get_xlim()[1] * width_points(ax) > FONT_POINTS
    words: dict[str, Any] = {"ha": "center", "va": "center", "size": FONT_POINTS, "rotation": 90}
    for left, gap in zip(place(bursts.ends[:-1]), gaps, strict=True):
        ax.axvspan(left + band / 8, left + band * 7 / 8, color=COLOURS["unused"], linewidth=0)
        if has_room:
            ax.text(left + band / 2, len(rows) / 2 - 0.5, format_seconds(gap), color=FAINT, **words)
    middles = (place(bursts.starts) + place(bursts.ends)) / 2
    drop = label_columns(ax, middles, map(format_seconds, bursts.ends - bursts.starts), False)
    ax.set_xlabel("each burst's time; grey bands are idle time", size=FONT_POINTS, color=FAINT)
    add_legend(ax, dict.fromkeys(bars.kind for lane in rows for bars in lane.kinds), drop=drop)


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
    labels = [device.label for device in trace.devices]
    ax = ax or new_axes(0.4 * max(len(table), 1), True, margin_for(labels))
    scale = dress(ax, run_headline(trace), provenance(trace), trace.wall, labels)
    lefts = (table.cumsum(axis="columns") - table) * scale
    for cause in table:
        ax.barh(table.index, table[cause] * scale, 0.7, lefts[cause], color=COLOURS[cause])
        for row, (left, seconds) in enumerate(zip(lefts[cause], table[cause], strict=True)):
            texts = [f"{cause} {format_seconds(seconds)}", cause]
            label_if_it_fits(ax, texts, left, left + seconds * scale, row, cause)
    add_legend(ax, table.columns)
    return ax


def draw_diff(
    before: Trace, after: Trace, change: pd.Series, titles: tuple[str, str], managed: bool
) -> Figure:
    longest = max(before.wall, after.wall)
    change = change[change.abs() >= min(longest / 200, change.abs().max())]
    rows = _labels(before), _labels(after), list(change.index)
    left = margin_for(label for own in rows for label in own)
    top, middle, bottom = stacked_axes([_ROW_INCHES * len(own) for own in rows], managed, left)
    for ax, trace, name in (top, before, "Before"), (middle, after, "After"):
        _draw_lanes(ax, trace, longest)
        name_panel(ax, name)
    _add_keys(middle, before, after)
    title_axes(top, *titles)

    scale = dress(bottom, "", "", longest, rows[2])
    name_panel(bottom, "Change in wall time, averaged over devices")
    colours = [COLOURS[cause] for cause in change.index]
    bars = bottom.barh(range(len(change)), change * scale, 0.7, color=colours)
    labels = [f"{'−' if each < 0 else '+'}{format_seconds(abs(each))}" for each in change]
    bottom.bar_label(bars, labels, padding=3, fontsize=FONT_POINTS)
    low, high = min(change.min(), 0), max(change.max(), 0)
    part = (max(map(text_points, labels), default=0) + 6) / width_points(bottom)  # for a label
    margin = max(high - low, longest / 4) * part / max(1 - 2 * part, 0.1)
    bottom.set_xlim((low - margin) * scale, (high + margin) * scale)
    bottom.axvline(0, color=FAINT, linewidth=0.6)
    figure = top.get_figure(root=True)
    assert figure
    return figure
