"""A sweep as lines with intervals, as a heat map, or as the effect of each name."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from lab.analysis.standings import is_quantity, ranks_of
from lab.charts.canvas import (
    CRITICAL,
    FAINT,
    FONT_POINTS,
    INK,
    LINE_POINTS,
    SERIES,
    add_legend,
    clipped,
    height_points,
    label_columns,
    label_rows,
    log_marks,
    margin_for,
    new_axes,
    text_points,
    title_axes,
    width_points,
)
from lab.records.units import format_seconds, time_unit

_MOST_NAMES, _MOST_ROWS = 8, 6  # of the effects; more quantities than that share the rows
_ROW_INCHES = 0.17
_LONGEST_INTERVAL = 2  # times the highest median


def draw_lines(
    table: pd.DataFrame,
    x: str,
    others: Sequence[str],
    titles: tuple[str, str],
    what: str,
    ax: Axes | None,
    managed: bool,
) -> Axes:
    """`what` was timed. Only quantities are joined by a line."""
    ax = ax or new_axes(2.2, managed)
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
    least, most = (times.min() * scale, times.max() * scale) if len(times) else (1, 1)
    # One stalled run can stretch an interval so far that it would flatten all the medians.
    top = 1.08 * min(np.fmax(table.high.max() * scale, most), _LONGEST_INTERVAL * most)
    if most > 20 * least:
        ax.set(yscale="log", ylim=(bottom := table.low.min() * scale / 1.2, top))
        label_rows(ax, marks := log_marks(bottom, top), [f"{y:g}" for y in marks])
    else:
        ax.set_ylim(0, top)
    drop = label_columns(ax, range(len(ticks)), ticks, may_skip=bool(is_ordered.all()))
    _label(ax, x, f"{what} ({unit})")
    title_axes(ax, *titles)
    add_legend(ax, [], keys if others else [], drop=drop)
    return ax


def draw_heatmap(
    table: pd.DataFrame, x: str, y: str, titles: tuple[str, str], ax: Axes | None
) -> Axes:
    (across, columns), (down, rows) = (pd.factorize(table[name].map(str)) for name in (x, y))
    cells = np.full((len(rows), len(columns)), np.nan)
    np.fmin.at(cells, (down, across), table["median"].to_numpy(float))
    ax = ax or new_axes(min(0.3 * len(rows) + 0.4, 6), True, margin_for(rows) + 0.2)
    image = ax.imshow(
        cells, cmap="cividis_r", norm=LogNorm() if np.isfinite(cells).any() else None, aspect="auto"
    )
    halfway = np.sqrt(np.prod(image.get_clim()))
    texts = {at: format_seconds(s) if np.isfinite(s) else "–" for at, s in np.ndenumerate(cells)}
    fits = (max(map(text_points, texts.values())) + 3) * len(columns) < width_points(ax)
    if fits and LINE_POINTS * len(rows) < height_points(ax):
        for (row, column), text in texts.items():
            colour = "white" if cells[row, column] > halfway else "black"
            ax.text(column, row, text, ha="center", va="center", size=FONT_POINTS, color=colour)
    elif np.isfinite(cells).any():
        low, high = map(format_seconds, image.get_clim())
        titles = titles[0], f"{titles[1]}, from {low} to {high}"
    label_columns(ax, range(len(columns)), columns, may_skip=all(map(is_quantity, columns)))
    label_rows(ax, list(range(len(rows))), list(rows))
    _label(ax, x, y)
    title_axes(ax, *titles)
    return ax


def draw_effects(
    labels: pd.DataFrame,
    slowdowns: pd.Series,
    effects: pd.Series,
    titles: tuple[str, str],
    what: str,
    ax: Axes | None,
    managed: bool,
) -> Axes:
    """A band for each name, and a row for each value. `slowdowns` are times over the best."""
    times, bands, top = slowdowns.to_numpy(), [], 0.0
    ticks, bests = dict[float, str](), list[float]()
    for name, factor in effects.head(_MOST_NAMES).items():
        own = labels[name].where(labels[name].notna(), None).tolist()
        ranks, is_ordered = np.array(ranks_of(own)), all(map(is_quantity, own))
        pitch = min(_MOST_ROWS / (ranks.max() + 1), 1) if is_ordered else 1
        places = top + 1.7 + ranks * pitch  # under the name
        ticks |= dict(zip(places.tolist(), map(str, own), strict=True))
        bests.append(places[times.argmin()])
        bands.append((f"{clipped(str(name))}: {factor:.3g}×", top, places, pitch, is_ordered))
        top = places.max() + 1
    ax = ax or new_axes(_ROW_INCHES * top, managed, margin_for(ticks.values()))
    spread = np.random.default_rng(0).uniform(-0.25, 0.25, len(times))
    for heading, start, places, pitch, is_ordered in bands:
        ax.scatter(times, places + spread * pitch, s=7, color=SERIES[1], alpha=0.4, linewidths=0)
        lowest = pd.Series(times).groupby(places).min()
        ax.plot(lowest, lowest.index, "o" + "-" * is_ordered, color=SERIES[0], markersize=4)
        ax.text(
            0.01, start + 0.7, heading, va="center", transform=ax.get_yaxis_transform(),
            size=FONT_POINTS, weight="bold", color=INK, parse_math=False,
        )  # fmt: skip
        ax.axhspan(start, places.max() + 0.6, color="#F4F4F4", zorder=0)
    most = max(times.max(), 1.1)
    ax.set(xscale="log", xlim=(most**-0.04, most**1.04), ylim=(top - 0.4, 0))
    marks = log_marks(1, most)
    label_columns(ax, marks, (f"{x:g}×" for x in marks), may_skip=True)
    ax.minorticks_off()
    label_rows(ax, list(ticks), list(ticks.values()), list(map(list(ticks).index, bests)))
    _label(ax, f"{what} over the best", "")
    title_axes(ax, *titles)
    return ax


def _label(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, fontsize=FONT_POINTS, color=FAINT, parse_math=False)
    ax.set_ylabel(y, fontsize=FONT_POINTS, color=FAINT, parse_math=False)
