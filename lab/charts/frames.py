"""A part of a timeline as plain lists, for a browser to draw. Its size has a bound."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lab.charts.lanes import Bars, Lane, layout
from lab.records.finding import Marks
from lab.records.trace import Trace

_DETAILS = ("name", "queued", "bytes", "chunk", "place")  # idle time has only a name
_SHADES = 100


def outline(trace: Trace) -> dict[str, Any]:
    """What stays the same at any zoom."""
    chart = layout(trace)
    return {
        "title": chart.title,
        "subtitle": chart.subtitle,
        "wall": trace.wall,
        "kinds": chart.kinds,
        "hasPath": chart.has_path,
        "lanes": [
            {"label": lane.label, "device": lane.device, "hasCommands": lane.has_commands}
            for lane in chart.lanes
        ],
    }


def frame(
    trace: Trace, left: float, right: float, pixels: int, marked: Sequence[Bars] = ()
) -> list[dict[str, Any]]:
    """Each lane from `left` to `right`: its bars, or if they are many, how busy each pixel is.

    marked: for each lane, the stretches to highlight.
    """
    lanes, edges = [], np.linspace(left, right, pixels + 1)
    for number, lane in enumerate(layout(trace).lanes):
        is_dense = lane.is_dense(left, right)
        kinds = [_shades(b, edges) if is_dense else _bars(b, left, right) for b in lane.kinds]
        stretches = {"critical": lane.critical, "marked": marked[number] if marked else None}
        lanes.append(
            {"isDense": is_dense, "kinds": kinds}
            | {
                name: [each.tolist() for each in bars.joined(left, right, pixels)]
                for name, bars in stretches.items()
                if bars
            }
        )
    return lanes


def marked_lanes(trace: Trace, part: Trace, offset: float, marks: Marks) -> list[Bars]:
    """The stretches to highlight in each lane of the trace.

    The marks are about `part`, which is a window that begins `offset` seconds into the trace.
    """
    commands = part.spans.loc[marks.commands, ["device", "lane", "kind", "start", "end"]]
    periods = pd.DataFrame({"start": marks.starts, "end": marks.ends})

    def own(lane: Lane) -> pd.DataFrame:
        return lane.commands_among(commands) if lane.has_commands else periods

    return [Bars("marked", own(lane)[["start", "end"]] + offset) for lane in layout(trace).lanes]


def positions(trace: Trace, spans: pd.DataFrame) -> list[dict[str, Any]]:
    """Where some of the trace's commands are drawn."""
    return [
        {"lane": number, "row": row, "start": start, "end": end}
        for number, lane in enumerate(layout(trace).lanes)
        if lane.has_commands
        for row, start, end in lane.commands_among(spans)[["start", "end"]].itertuples()
    ]


def _bars(bars: Bars, left: float, right: float) -> dict[str, Any]:
    shown = bars.table.iloc[bars.within(left, right)]
    columns = {name: shown[name].tolist() for name in ("start", "end", *_DETAILS) if name in shown}
    rows = {"row": shown.index.tolist()} if "queued" in shown else {}
    return {"kind": bars.kind, **columns, **rows}


def _shades(bars: Bars, edges: Any) -> dict[str, Any]:
    busy = np.ceil(bars.busy_fractions(edges) * _SHADES - 1e-3).astype(int)
    return {"kind": bars.kind, "busy": busy.tolist()}
