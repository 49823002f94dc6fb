"""Each result's time over a series of reports."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lab.charts.canvas import (
    FAINT,
    FONT_POINTS,
    SERIES,
    add_legend,
    label_columns,
    label_rows,
    log_marks,
    new_axes,
    title_axes,
)


def draw_trend(ratios: pd.DataFrame, names: Sequence[str]) -> Figure:
    """`ratios` has a row for each report and a column for each result. The first names get keys."""
    named = names[: len(SERIES)]
    ax, keys = new_axes(2.2, managed=False), []
    for name in ratios.columns.difference(named):
        ax.plot(ratios[name].to_numpy(), color="#CCCCCC", linewidth=0.8)
    for name, colour in zip(named, SERIES, strict=False):
        label = name.replace("$", r"\$")
        keys += ax.plot(ratios[name].to_numpy(), "o-", color=colour, markersize=3.5, label=label)
    low, high = min(ratios.min().min(), 0.85), max(ratios.max().max(), 1.2)
    ax.set(yscale="log", ylim=(low / 1.05, high * 1.05))
    marks = log_marks(low, high)
    label_rows(ax, marks, [f"{y:g}×" for y in marks])
    newest_first = np.arange(len(ratios))[::-1]
    ax.set_xlim(-0.1 * len(ratios), 1.1 * len(ratios) - 1)
    label_columns(ax, newest_first, ratios.index[newest_first], may_skip=True)
    ax.set_ylabel("time over its first", fontsize=FONT_POINTS, color=FAINT)
    title_axes(ax, "", "")
    add_legend(ax, [], keys)
    figure = ax.get_figure(root=True)
    assert figure
    return figure
