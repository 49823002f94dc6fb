"""The Gantt chart: the host, then each device's uploads, kernels, downloads and idle time."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D

from lab.analysis.breakdown import CAUSES, stretches
from lab.analysis.headlines import provenance, run_headline
from lab.charts.canvas import (
    COLOURS,
    FAINT,
    add_legend,
    dress,
    label_if_it_fits,
    new_axes,
    width_points,
)
from lab.records.trace import DEVICE_KINDS, HOST, REMARK_KINDS, Trace
from lab.records.units import format_seconds

_ROW_INCHES = 0.27
_HALF_BAR = 0.34
_MOST_BARS = 400  # in a lane; more are drawn as the busy fraction of each pixel
_MOST_QUEUES = 10
_BINS = 1200


class _Lane(NamedTuple):
    label: str
    device: int
    bars: pd.DataFrame  # kind, start, end; and queued, for commands


def gantt_inches(trace: Trace) -> float:
    return _ROW_INCHES * len(_lanes(trace))


def draw_gantt(
    trace: Trace, ax: Axes | None, managed: bool = True, seconds: float = 0, prefix: str = ""
) -> Axes:
    """`seconds` lengthens the time axis, to match another chart's."""
    lanes = _lanes(trace)
    ax = ax or new_axes(_ROW_INCHES * len(lanes), managed)
    flagged = int((~trace.spans.valid).sum())
    remarks = [provenance(trace), *trace.notes]
    if flagged:
        remarks.insert(0, f"{flagged} command(s) with impossible timestamps are not drawn")
    labels = [lane.label for lane in lanes]
    scale = dress(
        ax, prefix + run_headline(trace), " · ".join(remarks), max(trace.wall, seconds), labels
    )

    for row, lane in enumerate(lanes):
        if row and lane.device != lanes[row - 1].device:
            ax.axhline(row - 0.5, color="#CCCCCC", linewidth=0.6)
        draw = _draw_bars if len(lane.bars) <= _MOST_BARS else _draw_density
        for kind, bars in lane.bars.groupby("kind", sort=False, observed=True):
            draw(ax, row, kind, bars.start.to_numpy() * scale, bars.end.to_numpy() * scale)
        if "queued" not in lane.bars:
            wide = lane.bars[lane.bars.end - lane.bars.start > trace.wall / 40]
            for kind, name, start, end in wide[["kind", "name", "start", "end"]].head(40).values:
                name = name if kind == "work" else kind
                texts = [f"{name} {format_seconds(end - start)}", name]
                label_if_it_fits(ax, texts, start * scale, end * scale, row, kind)
        elif len(lane.bars) <= _MOST_BARS:
            waits = lane.bars.queued * scale, lane.bars.start * scale
            ax.hlines(np.full(len(lane.bars), row + 0.42), *waits, color=FAINT, linewidth=0.7)

    kinds = {kind for lane in lanes for kind in lane.bars.kind.unique()}
    queued = Line2D([], [], color=FAINT, linewidth=0.7, label="queued")
    add_legend(ax, [cause for cause in (*CAUSES, *REMARK_KINDS) if cause in kinds], [queued])
    return ax


def _lanes(trace: Trace) -> list[_Lane]:
    spans = trace.spans[trace.spans.valid]
    host = spans.loc[spans.device == HOST, ["kind", "name", "start", "end"]]
    lanes = [_Lane("host", HOST, host[~host.kind.isin(REMARK_KINDS)])]
    for kind in REMARK_KINDS:
        if len(bars := host[host.kind == kind]):
            lanes.append(_Lane(f"host {kind}", HOST, bars))
    for device, record in enumerate(trace.devices):
        own = spans[spans.device == device]
        # Captured code has a lane for each of its queues, unless it has one or too many.
        key = "lane" if 1 < own.lane.nunique() <= _MOST_QUEUES else "kind"
        groups = dict(iter(own[["kind", "queued", "start", "end"]].groupby(own[key])))
        for name in sorted(groups, key=lambda name: (*DEVICE_KINDS, name).index(name)):
            lanes.append(_Lane(f"{record.label} {name}", device, groups[name]))
        edges, causes = stretches(trace, device)
        kinds = pd.Categorical.from_codes(causes, CAUSES)
        idle = pd.DataFrame({"kind": kinds, "name": kinds, "start": edges[:-1], "end": edges[1:]})
        lanes.append(_Lane(f"{record.label} idle", device, idle[~idle.kind.isin(DEVICE_KINDS)]))
    return lanes


def _draw_bars(ax: Axes, row: int, kind: str, starts: np.ndarray, ends: np.ndarray) -> None:
    top, bottom = row - _HALF_BAR, row + _HALF_BAR
    boxes = [
        [(a, top), (b, top), (b, bottom), (a, bottom)] for a, b in zip(starts, ends, strict=True)
    ]
    # A white edge parts chunks that touch. It would wipe out a thin bar, so that keeps its colour.
    colour = COLOURS.get(kind, COLOURS["other"])
    wide = (ends - starts) / ax.get_xlim()[1] * width_points(ax) > 3
    edges = np.where(wide & (kind in DEVICE_KINDS), "white", colour).tolist()
    bars = PolyCollection(boxes, facecolors=colour, edgecolors=edges, linewidths=0.4, snap=False)
    ax.add_collection(bars, autolim=False)


def _draw_density(ax: Axes, row: int, kind: str, starts: np.ndarray, ends: np.ndarray) -> None:
    """Bars thinner than a pixel would show gaps that are not there."""
    right = ax.get_xlim()[1]
    edges = np.linspace(0, right, _BINS + 1)

    def time_since(instants: np.ndarray) -> np.ndarray:
        """At each edge, the sum of the time passed since each of the instants before it."""
        ordered = np.sort(instants)
        count = np.searchsorted(ordered, edges)
        return np.asarray(count * edges - np.concatenate([[0], np.cumsum(ordered)])[count])

    pixels = np.tile(to_rgba(COLOURS.get(kind, COLOURS["other"])), (1, _BINS, 1))
    pixels[0, :, 3] = (np.diff(time_since(starts) - time_since(ends)) / edges[1]).clip(0, 1)
    extent = (0, right, row + _HALF_BAR, row - _HALF_BAR)
    ax.imshow(pixels, extent=extent, aspect="auto", interpolation="nearest")
