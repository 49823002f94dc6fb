"""Charts of a device's limits: its transfer rates, and kernels under its roofline."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lab.charts.canvas import (
    FAINT,
    FONT_POINTS,
    INK,
    SERIES,
    add_legend,
    label_columns,
    name_panel,
    new_axes,
    stacked_axes,
    title_axes,
)
from lab.records.counts import Placed
from lab.records.units import format_bytes

_MARKERS = "osD^vP"
_MARGIN = 5  # a factor, around what must be shown


def draw_rates(transfers: pd.DataFrame, titles: tuple[str, str], managed: bool) -> Figure:
    devices = list(transfers.groupby("device", sort=False))
    panels = stacked_axes([1.5] * len(devices), managed)
    for ax, (label, own) in zip(panels, devices, strict=True):
        lines = own.groupby(["path", "direction"], sort=False)
        for place, ((path, direction), line) in enumerate(lines):
            style = "o-" if direction == "upload" else "o--"
            name = f"{path} {'up' if direction == 'upload' else 'down'}"
            ax.plot(
                line.bytes, line["GB/s"], style, color=SERIES[place // 2], markersize=3, label=name
            )
        name_panel(ax, str(label))
        title_axes(ax, *(titles if ax is panels[0] else ("", "")))
        sizes = own.bytes.unique()
        ax.set(xscale="log", ylim=(0, None))
        label_columns(ax, sizes, map(format_bytes, sizes), may_skip=True)
        ax.minorticks_off()
        ax.set_xlabel("size", fontsize=FONT_POINTS, color=FAINT)
        ax.set_ylabel("GB/s", fontsize=FONT_POINTS, color=FAINT)
        add_legend(ax, [], ax.lines)
    figure = panels[0].get_figure(root=True)
    assert figure
    return figure


def draw_roofline(
    placed: Sequence[Placed],
    sweeps: Sequence[pd.DataFrame],
    title: str,
    ax: Axes | None,
    managed: bool,
) -> Axes:
    """A kernel with no operations that are known stands at the left edge, by its bytes a second."""
    ax = ax or new_axes(3.4, managed, left=0.9)
    ridges = [each.roofs.flops / each.roofs.memory for each in placed]
    intensities = [(each.counts.flops or 0) / max(each.counts.bytes, 1) for each in placed]
    swept = [table["GFLOP/s"] / table["GB/s"] for table in sweeps]
    known = [x for x in np.concatenate([ridges, intensities, *swept]) if 0 < x < np.inf]
    left, right = min(*known, 1) / _MARGIN**2, max(known) * _MARGIN
    devices, jobs = (list(dict.fromkeys(each[field] for each in placed)) for field in (1, 0))
    drawn, keys, labelled = set[object](), list[Artist](), list[tuple[float, float]]()
    for each, ridge, intensity in zip(placed, ridges, intensities, strict=True):
        colour, roofs = SERIES[devices.index(each.device) % len(SERIES)], each.roofs
        xs = np.array([left, ridge, right])
        tops = np.minimum(xs * roofs.memory, roofs.flops) / 1e9
        if each.device in drawn:  # its memory is quicker for a job that fits a cache
            ax.plot(xs[:2], tops[:2], color=colour, linewidth=0.6)
        else:
            label = (
                f"{each.device}: {roofs.memory / 1e9:,.0f} GB/s, {roofs.flops / 1e9:,.0f} GFLOP/s"
            )
            keys += ax.plot(xs, tops, color=colour, linewidth=2, label=label.replace("$", r"\$"))
            drawn.add(each.device)
        x = intensity or left * 1.3 ** (1 + jobs.index(each.job))
        y, top = (
            x * each.counts.bytes / each.seconds / 1e9,
            min(x * roofs.memory, roofs.flops) / 1e9,
        )
        marker = _MARKERS[jobs.index(each.job) % len(_MARKERS)]
        ax.plot([x, x], [y, top], ":", color=colour, linewidth=1)
        ax.plot(x, y, marker, color=colour, markerfacecolor=colour if intensity else "white")
        words = each.job + (f", {each.fraction:.0%}" if each.bound != "unknown" else "")
        near = sum(abs(np.log(x / a)) < 1 and 0.8 * b < y < 1.25 * b for a, b in labelled)
        labelled.append((x, y))
        ax.annotate(
            words, (x, y), (7, -3 + 12 * near), textcoords="offset points", size=FONT_POINTS,
            color=INK, va="top", parse_math=False,
        )  # fmt: skip
    for table, across in zip(sweeps, swept, strict=True):
        dots = ax.scatter(across, table["GFLOP/s"], 60, FAINT, marker="_", label="a sweep's points")
        keys += [dots] * (table is sweeps[0])
    ax.set(xscale="log", yscale="log", xlim=(left, right))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter("{x:g}")
    ax.set_xlabel("operations for each byte", fontsize=FONT_POINTS, color=FAINT)
    ax.set_ylabel("GFLOP/s", fontsize=FONT_POINTS, color=FAINT)
    hollow = "; a hollow mark has no counted operations, and shows its bytes a second"
    title_axes(ax, title, "measured roofs" + hollow * (not all(intensities)))
    add_legend(ax, [], keys)
    return ax
