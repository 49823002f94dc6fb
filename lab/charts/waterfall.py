"""From the ideal time to the measured one, a loss at a time, under each device's time alone."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes

from lab.charts.canvas import (
    COLOURS,
    FAINT,
    FONT_POINTS,
    INK,
    dress,
    margin_for,
    new_axes,
    text_points,
    width_points,
)
from lab.records.units import format_seconds

_WORTH_A_BAR = 0.005  # of the measured time


def draw_waterfall(
    alone: Mapping[str, float],
    ideal: float,
    losses: pd.Series,
    titles: tuple[str, str],
    ax: Axes | None,
    managed: bool = True,
) -> Axes:
    together = ideal + losses.sum()
    small = losses.abs() < _WORTH_A_BAR * together
    steps = dict(losses[~small]) | ({"the rest": losses[small].sum()} if small.any() else {})

    bars = [(label, 0.0, seconds, "#D9D9D9") for label, seconds in alone.items()]
    bars.append(("ideal", 0.0, ideal, "#555555"))
    for cause, seconds in steps.items():
        colour = COLOURS.get(cause.split(" (")[0], COLOURS["other"])
        bars.append((cause, bars[-1][2], bars[-1][2] + seconds, colour))
    bars.append(("together", 0.0, together, INK))

    rows = [label for label, *_ in bars]
    ax = ax or new_axes(0.25 * len(bars), managed, margin_for(rows))
    longest = max(max(start, end) for _, start, end, _ in bars)
    filled = max(1 - text_points(" +8.88 ms") / width_points(ax), 0.5)  # the rest is for a label
    scale = dress(ax, *titles, longest / filled, rows)
    for row, (label, start, end, colour) in enumerate(bars):
        ax.barh(row, (end - start) * scale, 0.7, start * scale, color=colour)
        sign = "" if label not in steps else "+" if end >= start else "−"
        value = f" {sign}{format_seconds(abs(end - start))}"
        ax.text(max(start, end) * scale, row, value, va="center_baseline", fontsize=FONT_POINTS)
        if len(alone) <= row < len(bars) - 1:
            ax.vlines(end * scale, row - 0.35, row + 1.35, color=FAINT, linewidth=0.6)
    return ax
