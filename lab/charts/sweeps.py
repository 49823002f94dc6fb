"""A sweep as lines with intervals, as a heat map, or as the effect of each name."""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import LogLocator, NullFormatter

from lab.analysis.standings import is_quantity, ranks_of
from lab.charts.canvas import (
    CRITICAL,
    FAINT,
    FONT_POINTS,
    INK,
    SERIES,
    add_legend,
    figure_inches,
    new_axes,
    shifted,
    title_axes,
    width_points,
)
from lab.records.units import format_seconds, time_unit

_MOST_LABELLED_COLUMNS = 14
_MOST_NAMES, _MOST_FLAT_CHARACTERS = 8, 100
_MOST_FAILURES, _LINE_POINTS = 3, 11


def draw_lines(
    table: pd.DataFrame,
    x: str,
    others: Sequence[str],
    words: tuple[str, str],
    failures: Sequence[str],
    ax: Axes | None,
    managed: bool,
) -> Axes:
    """`words` are the title, and what was timed. Only quantities are joined by a line."""
    title, what = words
    ax = ax or _axes_over(failures, 2.6, managed, legend=bool(others))
    places, ticks = pd.factorize(table[x].map(str))
    times = table["median"].dropna()
    unit, scale = time_unit(times.max() if len(times) else 1)
    names = table[list(others)].apply(
        lambda row: ", ".join(f"{k}={v}" for k, v in row.items()), axis=1
    )
    lines = table.assign(place=places).groupby(
        names.to_numpy() if others else np.zeros(len(table)), sort=False
    )
    is_ordered, keys = table[x].map(is_quantity).astype(bool), []
    gap = min(0.3, 0.8 / len(lines))
    for number, (name, line) in enumerate(lines):
        colour, label = SERIES[number % len(SERIES)], str(name).replace("$", r"\$")
        median, low, high = (line[column] * scale for column in ("median", "low", "high"))
        is_joined = is_ordered[line.index]
        # Series stand side by side at a category, where no line tells them apart.
        at = line.place + ~is_joined * (number - (len(lines) - 1) / 2) * gap
        marker = "os^D"[number // len(SERIES) % 4]
        style = marker + "-" * bool(is_joined.any())
        keys += ax.plot(at, median.where(is_joined), style, color=colour, markersize=4, label=label)
        ax.scatter(at[~is_joined], median[~is_joined], 16, color=colour, marker=marker)
        ax.bar(at[~is_joined], median[~is_joined], gap * 0.9, color=colour, alpha=0.25)
        ax.vlines(at, low, high, color=colour, linewidth=1.2)
        failed, low_down = at[line.status != "ok"], ax.get_xaxis_transform()
        ax.scatter(failed, [0.04] * len(failed), 30, color=CRITICAL, marker="x", transform=low_down)
    ax.set_xlim(-0.5, len(ticks) - 0.5)
    if len(times) and times.max() > 20 * times.min():
        ax.set_yscale("log")
        ax.yaxis.set_major_formatter("{x:g}")
    else:
        ax.set_ylim(0, 1.08 * table.high.max() * scale if len(times) else 1)
    step = int(len(ticks) * (6 * max(map(len, ticks), default=0) + 8) // width_points(ax)) + 1
    is_tilted = step > 1 and not is_ordered.any()  # a category must not go unnamed
    step = 1 if is_tilted else step
    ax.set_xticks(
        range(0, len(ticks), step), ticks[::step], parse_math=False, rotation=20 * is_tilted
    )
    _label(ax, x * (not is_tilted), f"{what} ({unit})")
    title_axes(ax, title, "medians, with their 95% intervals" + "; × failed" * bool(failures))
    if others:
        add_legend(ax, [], keys)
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
    words: tuple[str, Sequence[str]],
    ax: Axes | None,
    managed: bool,
) -> Axes:
    """A panel for each name. `slowdowns` are the points' times over the best.

    words: the title, and why points failed.
    """
    title, failures = words
    ax = ax or _axes_over(failures, 2.8, managed, legend=True)
    ticks, first, times = dict[int, str](), 0, slowdowns.to_numpy()
    spread = np.random.default_rng(0).uniform(-0.25, 0.25, len(times))
    for name, factor in effects.head(_MOST_NAMES).items():
        own = labels[name].where(labels[name].notna(), None).tolist()
        places = first + np.array(ranks_of(own))
        ticks |= dict(zip(places.tolist(), map(str, own), strict=True))
        ax.scatter(places + spread, times, s=7, color=SERIES[1], alpha=0.4, linewidths=0)
        lowest = pd.Series(times).groupby(places).min()
        ax.plot(
            lowest.index,
            lowest,
            "o" + "-" * all(map(is_quantity, own)),
            color=SERIES[0],
            markersize=4,
        )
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
        "a dot for each point, a mark on the best, and each name's worst value over its best",
    )
    return ax


def _axes_over(failures: Sequence[str], inches: float, managed: bool, legend: bool) -> Axes:
    """New axes, with the reasons for any failures written under them."""
    room = int((figure_inches() - 1.2) * 72 / 4.6)
    lines = [
        line
        for failure in failures[:_MOST_FAILURES]
        for line in textwrap.wrap(f"× {failure}", room, max_lines=3, subsequent_indent="    ")
    ]
    lines += ["The table's messages give the other failures."] * (len(failures) > _MOST_FAILURES)
    ax = new_axes(inches, managed, 0.9, legend, below=len(lines) * _LINE_POINTS / 72)
    for number, line in enumerate(lines):
        below = shifted(ax, -(64 if legend else 44) - number * _LINE_POINTS)
        ax.text(0, 0, line, transform=below, size=8, color=INK, parse_math=False)
    return ax


def _label(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, fontsize=FONT_POINTS, color=FAINT, parse_math=False)
    ax.set_ylabel(y, fontsize=FONT_POINTS, color=FAINT, parse_math=False)
