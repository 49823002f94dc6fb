"""Results as plain text, for terminals and logs."""

import numpy as np
import pandas as pd

from lab.analysis.breakdown import CAUSES, breakdown, doubts, intervals
from lab.analysis.headlines import provenance, run_headline
from lab.analysis.kernels import as_text, hot_kernels
from lab.records.trace import Trace
from lab.records.units import format_seconds

_COLUMNS = 60
_MARKS = {
    "upload": "^",
    "kernel": "#",
    "download": "v",
    "copy": "=",
    "fill": "=",
    "map": "=",
    "imbalance": " ",
    "unused": " ",
    "unknown": "?",
}


def timeline_text(trace: Trace) -> str:
    labels = [device.label for device in trace.devices]
    width = max(map(len, labels), default=0)
    bars = [f"{label:<{width}} {_bar(trace, device)}" for device, label in enumerate(labels)]
    table = breakdown(trace).set_axis(labels)
    shown = table.loc[:, (table > trace.wall / 1000).any()]
    lines = [run_headline(trace), *(each.text for each in doubts(trace)), provenance(trace)]
    lines += [f"Note: {note}" for note in trace.notes]
    if labels:
        key = f"{'':<{width}}  ^ upload  # kernel  v download  = copy, fill or map  . waiting"
        lines += ["", *bars, key, "", seconds_table(shown)]
    if len(hot := hot_kernels(trace)):
        lines += ["", as_text(hot)]
    return "\n".join(lines)


def seconds_table(table: pd.DataFrame) -> str:
    return str(in_time_units(table).to_string())


def in_time_units(seconds: pd.DataFrame) -> pd.DataFrame:
    return seconds.map(lambda value: format_seconds(value) if value else "-")


def _bar(trace: Trace, device: int) -> str:
    edges, causes = intervals(trace, device)
    middles = (np.arange(_COLUMNS) + 0.5) * trace.wall / _COLUMNS
    if all(CAUSES[cause] == "unused" for cause in causes):
        return "took no part"
    shown = causes[np.searchsorted(edges, middles, side="right") - 1]
    return "|" + "".join(_MARKS.get(CAUSES[cause], ".") for cause in shown) + "|"
