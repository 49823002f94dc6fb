"""A sweep as lines with intervals, or as a heat map."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from lab.charts.canvas import FAINT, FONT_POINTS, SERIES, add_legend, new_axes, title_axes
from lab.records.units import format_seconds, time_unit

_MOST_LABELLED_COLUMNS = 14


def draw_lines(
    table: pd.DataFrame, x: str, others: Sequence[str], title: str, ax: Axes | None, managed: bool
) -> Axes:
    ax = ax or new_axes(2.6, managed, left=0.9)
    places, ticks = pd.factorize(table[x].map(str))
    times = table["median"].dropna()
    unit, scale = time_unit(times.max() if len(times) else 1)
    names = table[list(others)].apply(
        lambda row: ", ".join(f"{k}={v}" for k, v in row.items()), axis=1
    )
    lines = table.assign(place=places).groupby(
        names.to_numpy() if others else np.zeros(len(table)), sort=False
    )
    for number, (name, line) in enumerate(lines):
        colour, label = SERIES[number % len(SERIES)], str(name).replace("$", r"\$")
        style = "os^D"[number // len(SERIES) % 4] + "-"
        ax.plot(line.place, line["median"] * scale, style, color=colour, markersize=4, label=label)
        ax.fill_between(
            line.place, line.low * scale, line.high * scale, color=colour, alpha=0.2, linewidth=0
        )
    if len(times) and times.max() > 20 * times.min():
        ax.set_yscale("log")
    else:
        ax.set_ylim(bottom=0)
    step = -(-len(ticks) // 16)
    ax.set_xticks(range(0, len(ticks), step), ticks[::step], parse_math=False)
    _label(ax, x, f"time ({unit})")
    title_axes(ax, title, "medians, with their 95% intervals")
    if others:
        add_legend(ax, [], ax.lines)
    return ax


def draw_heatmap(table: pd.DataFrame, x: str, y: str, title: str, ax: Axes | None) -> Axes:
    (across, columns), (down, rows) = (pd.factorize(table[name].map(str)) for name in (x, y))
    cells = np.full((len(rows), len(columns)), np.nan)
    np.fmin.at(cells, (down, across), table["median"].to_numpy(float))
    ax = ax or new_axes(min(0.4 * len(rows), 6), managed=True, legend=False)
    image = ax.imshow(
        cells, cmap="cividis_r", norm=LogNorm() if np.isfinite(cells).any() else None, aspect="auto"
    )
    halfway = np.sqrt(np.prod(image.get_clim()))
    if len(columns) <= _MOST_LABELLED_COLUMNS:
        for (row, column), seconds in np.ndenumerate(cells):
            colour = "white" if seconds > halfway else "black"
            text = format_seconds(seconds) if np.isfinite(seconds) else "–"
            ax.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
    ax.set_xticks(range(len(columns)), columns, parse_math=False)
    ax.set_yticks(range(len(rows)), rows, parse_math=False)
    _label(ax, x, y)
    title_axes(ax, title, "medians; brighter is faster")
    return ax


def _label(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, fontsize=FONT_POINTS, color=FAINT, parse_math=False)
    ax.set_ylabel(y, fontsize=FONT_POINTS, color=FAINT, parse_math=False)
