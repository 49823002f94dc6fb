"""Transfer rate against size, for each path to each device."""

import pandas as pd
from matplotlib.figure import Figure

from lab.charts.canvas import FAINT, FONT_POINTS, SERIES, add_legend, stacked_axes, title_axes
from lab.records.units import format_bytes


def draw_rates(transfers: pd.DataFrame, managed: bool) -> Figure:
    devices = list(transfers.groupby("device", sort=False))
    panels = stacked_axes([1.8] * len(devices), managed)
    for ax, (label, own) in zip(panels, devices, strict=True):
        lines = own.groupby(["path", "direction"], sort=False)
        for place, ((path, direction), line) in enumerate(lines):
            style = "o-" if direction == "upload" else "o--"
            name = f"{path} {'up' if direction == 'upload' else 'down'}"
            ax.plot(
                line.bytes, line["GB/s"], style, color=SERIES[place // 2], markersize=3, label=name
            )
        best = own.loc[own["GB/s"].idxmax()]
        title = f"{label}'s best is a {best.path} {best.direction} of {format_bytes(best.bytes)}"
        title_axes(ax, f"{title}: {best['GB/s']:.3g} GB/s", "from the call to its completion")
        sizes = own.bytes.unique()
        ax.set(xscale="log", ylim=(0, None))
        ax.set_xticks(sizes, [format_bytes(size) for size in sizes])
        ax.minorticks_off()
        ax.set_xlabel("size", fontsize=FONT_POINTS, color=FAINT)
        ax.set_ylabel("GB/s", fontsize=FONT_POINTS, color=FAINT)
        add_legend(ax, [], ax.lines)
    figure = panels[0].get_figure(root=True)
    assert figure
    return figure
