"""A sweep as lines with intervals, as a heat map, or as the effect of each name."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import LogLocator, NullFormatter

from lab.analysis.standings import ranks_of
from lab.charts.canvas import FAINT, FONT_POINTS, INK, SERIES, add_legend, new_axes, title_axes
from lab.records.units import format_seconds, time_unit

_MOST_LABELLED_COLUMNS = 14
_MOST_NAMES, _MOST_FLAT_CHARACTERS = 8, 100


def draw_lines(
    table: pd.DataFrame,
    x: str,
    others: Sequence[str],
    words: tuple[str, str],
    ax: Axes | None,
    managed: bool,
) -> Axes:
    """`words` are the title, and what was timed."""
    title, what = words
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
    _label(ax, x, f"{what} ({unit})")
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


def draw_effects(
    labels: pd.DataFrame,
    slowdowns: pd.Series,
    effects: pd.Series,
    title: str,
    ax: Axes | None,
    managed: bool,
) -> Axes:
    """A panel for each name. `slowdowns` are the points' times over the best."""
    ax = ax or new_axes(2.8, managed, left=0.9)
    ticks, first, times = dict[int, str](), 0, slowdowns.to_numpy()
    spread = np.random.default_rng(0).uniform(-0.25, 0.25, len(times))
    for name, factor in effects.head(_MOST_NAMES).items():
        own = labels[name].where(labels[name].notna(), None).tolist()
        places = first + np.array(ranks_of(own))
        ticks |= dict(zip(places.tolist(), map(str, own), strict=True))
        ax.scatter(places + spread, times, s=7, color=SERIES[1], alpha=0.4, linewidths=0)
        lowest = pd.Series(times).groupby(places).min()
        ax.plot(lowest.index, lowest, "o-", color=SERIES[0], markersize=4)
        ax.text(
            (first + places.max()) / 2, 0.99, f"{name}\n{factor:.2g}×", ha="center", va="top",
            transform=ax.get_xaxis_transform(), size=FONT_POINTS, color=INK, parse_math=False,
        )  # fmt: skip
        ax.axvspan(first - 0.6, places.max() + 0.6, color="#F4F4F4", zorder=0)
        first = places.max() + 2
    ax.set_yscale("log")
    ax.set_ylim(times.max() ** -0.05 * 0.99, times.max() ** 1.22 * 1.02)
    ax.set_xlim(-0.8, first - 1.2)
    steps = (1, 2, 5) if times.max() > 3 else np.arange(1, 10, 0.2).tolist()
    ax.yaxis.set_major_locator(LogLocator(subs=steps))
    ax.yaxis.set_major_formatter("{x:.3g}×")
    ax.yaxis.set_minor_formatter(NullFormatter())
    is_crowded = first * (1 + max(map(len, ticks.values()))) > _MOST_FLAT_CHARACTERS
    ax.set_xticks(list(ticks), ticks.values(), parse_math=False, rotation=45 * is_crowded, size=8)
    _label(ax, "", "time over the best")
    title_axes(
        ax,
        title,
        "a dot for each point, a line through the best, and each name's worst value over its best",
    )
    return ax


def _label(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, fontsize=FONT_POINTS, color=FAINT, parse_math=False)
    ax.set_ylabel(y, fontsize=FONT_POINTS, color=FAINT, parse_math=False)
