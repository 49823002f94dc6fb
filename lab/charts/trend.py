"""Each result's time over a series of reports."""

from collections.abc import Sequence
from math import ceil

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from lab.charts.canvas import FAINT, FONT_POINTS, SERIES, add_legend, new_axes, title_axes

_MOST_TICKS, _LONGEST_NAME = 8, 48


def draw_trend(seconds: pd.DataFrame, changed: Sequence[str]) -> Figure:
    """`seconds` has a row for each report, and a column for each result."""
    ratios = seconds / seconds.bfill().iloc[0]
    latest = ratios.ffill().iloc[-1]
    by_change = np.log(latest).abs().sort_values(ascending=False).index
    named = list(dict.fromkeys([*changed, *by_change]))[: len(SERIES)]
    ax, keys = new_axes(2.4, managed=False, left=0.9, below=0.17 * (len(named) + 1)), []
    for name in ratios.columns.difference(named):
        ax.plot(ratios[name].to_numpy(), color="#CCCCCC", linewidth=0.8)
    for name, colour in zip(named, SERIES, strict=False):
        label = " " + name[:_LONGEST_NAME].replace("$", r"\$")  # a legend hides a name with _ first
        keys += ax.plot(ratios[name].to_numpy(), "o-", color=colour, markersize=3.5, label=label)
    low, high = min(ratios.min().min(), 0.85), max(ratios.max().max(), 1.2)
    ax.set(yscale="log", ylim=(low / 1.05, high * 1.05))
    steps = (
        (1, 2, 5)
        if high / low > 12
        else (1, 1.5, 2, 3, 5, 7)
        if high / low > 3
        else (1, 1.2, 1.5, 2, 3, 4, 5, 6, 7, 8, 9)
    )
    ax.yaxis.set_major_locator(LogLocator(subs=steps))
    ax.yaxis.set_major_formatter("{x:g}×")
    ax.yaxis.set_minor_formatter(NullFormatter())
    ticks = np.arange(len(ratios) - 1, -1, -ceil(len(ratios) / _MOST_TICKS))
    ax.set_xticks(ticks, ratios.index[ticks], parse_math=False)
    ax.set_ylabel("time over its first", fontsize=FONT_POINTS, color=FAINT)
    worst = by_change[0]
    title = (
        f"Over {len(ratios)} reports, {worst} changed most, to {latest[worst]:.2f}× its first time"
    )
    title_axes(ax, title, "medians")
    add_legend(ax, [], keys, columns=1, drop=40)
    figure = ax.get_figure(root=True)
    assert figure
    return figure
