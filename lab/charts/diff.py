"""Two Gantt charts on one time axis, over the change in each cause."""

import pandas as pd
from matplotlib.figure import Figure

from lab.charts.canvas import COLOURS, FAINT, FONT_POINTS, dress, stacked_axes
from lab.charts.gantt import draw_gantt, gantt_inches
from lab.records.trace import Trace
from lab.records.units import format_seconds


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
