"""The breakdown as one stacked bar for each device."""

from matplotlib.axes import Axes

from lab.analysis.breakdown import breakdown
from lab.analysis.headlines import provenance, run_headline
from lab.charts.canvas import COLOURS, add_legend, dress, label_if_it_fits, new_axes
from lab.records.trace import Trace
from lab.records.units import format_seconds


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
