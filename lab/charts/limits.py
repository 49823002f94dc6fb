"""Charts of a device's limits: its transfer rates, and kernels under its roofline."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import TextToPath
from matplotlib.transforms import Bbox

from lab.charts.canvas import (
    FAINT,
    FONT_POINTS,
    INK,
    SERIES,
    add_legend,
    figure_inches,
    label_columns,
    name_panel,
    new_axes,
    stacked_axes,
    title_axes,
)
from lab.records.counts import Placed
from lab.records.units import format_bytes

_MARKERS = "osD^vPX<>p"
_STYLES = ("-", "--", "-.", (0, (1, 1)), (0, (6, 1, 1, 1, 1, 1)))  # of the roofs, by their unit
_LABEL_POINTS = 13  # a label's height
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


class _Mark(NamedTuple):
    """A kernel, counted in the kind of operation whose roof is nearest to it."""

    placed: Placed
    unit: str
    operations: float
    roof: float  # such operations a second

    @classmethod
    def of(cls, placed: Placed) -> "_Mark":
        counts, roofs, limits = placed.counts, placed.roofs, placed.limits
        kind = max(("compute", "integer", "special"), key=limits.__getitem__)
        if kind == "integer":
            return cls(placed, "G integer operations/s", counts.integer, roofs.integer)
        if kind == "special":
            return cls(placed, "G special functions/s", counts.special, roofs.special)
        if not counts.flops or not counts.doubles:
            return cls(placed, "GFLOP/s", counts.flops or 0, roofs.flops)
        unit = (
            "double"
            if counts.doubles == counts.flops
            else f"{counts.doubles / counts.flops:.0%} double"
        )
        return cls(placed, f"GFLOP/s, {unit}", counts.flops, counts.flops / limits["compute"])

    def describe_roof(self) -> str:
        return f"{self.roof / 1e9:,.{int(self.roof < 1e10)}f} {self.unit}"

    @property
    def intensity(self) -> float:
        return self.operations / max(self.placed.counts.bytes, 1)


def draw_roofline(
    placed: Sequence[Placed],
    sweeps: Sequence[pd.DataFrame],
    title: str,
    ax: Axes | None,
    managed: bool,
) -> Axes:
    """A kernel with no operations that are known stands at the left edge, by its bytes a second."""
    marks = list(map(_Mark.of, placed))
    devices, jobs = (list(dict.fromkeys(each[field] for each in placed)) for field in (1, 0))
    roofs = list(dict.fromkeys((each.placed.device, each.unit) for each in marks))
    units, columns = list(dict.fromkeys(unit for _, unit in roofs)), int(figure_inches() / 3.2)
    ax = ax or new_axes(3.4, managed, left=0.9)
    ridges = [each.roof / each.placed.roofs.memory for each in marks]
    swept = [table["GFLOP/s"] / table["GB/s"] for table in sweeps]
    known = np.concatenate([ridges, [each.intensity for each in marks], *swept])
    known = known[(known > 0) & (known < np.inf)]
    left, right = min(*known, 1) / _MARGIN**2, max(known) * _MARGIN
    keys, labels = list[Artist](), list[tuple[str, float, float]]()
    slopes: dict[str, float] = {}
    for mark, ridge in zip(marks, ridges, strict=True):
        each, memory = mark.placed, mark.placed.roofs.memory
        colour = SERIES[devices.index(each.device) % len(SERIES)]
        x = mark.intensity or left * 1.3 ** (1 + jobs.index(each.job))
        slope = slopes.setdefault(each.device, memory)
        if (each.device, mark.unit) in roofs:
            roofs.remove((each.device, mark.unit))
            xs = np.array([left, mark.roof / slope, right])
            label = f"{each.device}: {slope / 1e9:,.0f} GB/s, {mark.describe_roof()}"
            style = _STYLES[units.index(mark.unit) % len(_STYLES)]
            keys += ax.plot(
                xs, np.minimum(xs * slope, mark.roof) / 1e9, linestyle=style, color=colour,
                label=label.replace("$", r"\$"),
            )  # fmt: skip
        if memory != slope and x < ridge:  # memory is quicker for a job that fits a cache
            xs = np.array([x / 1.5, min(x * 1.5, ridge)])
            ax.plot(xs, xs * memory / 1e9, color=colour, linewidth=0.8)
        y = (mark.operations or x * max(each.counts.bytes, 1)) / each.seconds / 1e9
        marker = _MARKERS[jobs.index(each.job) % len(_MARKERS)]
        ax.plot([x, x], [y, min(x * memory, mark.roof) / 1e9], ":", color=colour, linewidth=1)
        ax.plot(x, y, marker, color=colour, markerfacecolor=colour if mark.intensity else "white")
        labels.append((each.job + f", {each.fraction:.0%}" * (each.bound != "unknown"), x, y))
    for table, across in zip(sweeps, swept, strict=True):
        dots = ax.scatter(across, table["GFLOP/s"], 60, FAINT, marker="_", label="a sweep's points")
        keys += [dots] * (table is sweeps[0])
    ax.set(xscale="log", yscale="log", xlim=(left, right))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter("{x:g}")
    is_floating = all(unit.startswith("GFLOP/s") for unit in units)
    ax.set_xlabel("operations for each byte", fontsize=FONT_POINTS, color=FAINT)
    ax.set_ylabel("GFLOP/s" if is_floating else "G operations/s", fontsize=FONT_POINTS, color=FAINT)
    hollow = "; a hollow mark has no counted operations, and shows its bytes a second"
    title_axes(ax, title, "measured roofs" + hollow * (not all(each.intensity for each in marks)))
    add_legend(ax, [], keys, columns)
    _label_marks(ax, labels)
    return ax


def _label_marks(ax: Axes, labels: Sequence[tuple[str, float, float]]) -> None:
    """Each label takes the nearest place that is inside the axes, and clear of marks and labels."""
    ax.set_ylim(ax.get_ylim())  # positions are not final until the limits are
    scale = 72 / ax.figure.dpi
    frame = Bbox(ax.bbox.get_points() * scale)
    points = ax.transData.transform([each[1:] for each in labels]) * scale
    taken = [Bbox.from_bounds(x - 4, y - 4, 8, 8) for x, y in points]
    for (text, across, up), (x, y) in zip(labels, points, strict=True):
        font = FontProperties(size=FONT_POINTS)
        width = TextToPath().get_text_width_height_descent(text, font, ismath=False)[0] + 4
        shifts = [
            (side, row * _LABEL_POINTS * way - _LABEL_POINTS / 2)
            for row in range(20)
            for way in (-1, 1)
            for side in (8, -8 - width)
        ]
        boxes = [Bbox.from_bounds(x + dx, y + dy, width, _LABEL_POINTS - 1) for dx, dy in shifts]
        box = min(
            boxes, key=lambda b: b.count_overlaps(taken) + 4 - frame.count_contains(b.corners())
        )
        taken.append(box)
        leader = {"arrowstyle": "-", "color": FAINT, "linewidth": 0.5, "relpos": (box.x0 < x, 0.5)}
        ax.annotate(
            text, (across, up), (box.x0 - x + 2, box.y0 - y + 3), textcoords="offset points",
            size=FONT_POINTS, color=INK, parse_math=False,
            bbox={"facecolor": "white", "alpha": 0.7, "pad": 0, "linewidth": 0},
            arrowprops=None if box.containsy(y) else leader,
        )  # fmt: skip
