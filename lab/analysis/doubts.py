"""What a timeline cannot tell, because it lacks commands or its timestamps cannot be trusted."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from lab.analysis.periods import Periods
from lab.records.trace import HOST, UNNAMED, Trace
from lab.records.units import format_seconds

_LARGE = 0.1  # of the run


class Doubt(NamedTuple):
    text: str
    is_fatal: bool  # no verdict on the devices' time can be given


def doubts(trace: Trace) -> list[Doubt]:
    commands = trace.spans[["device", "queued", "start", "valid"]][trace.spans.device != HOST]
    if commands.empty:
        return [Doubt("Unknown: no device command was recorded, so there is none to judge.", True)]
    found = []
    for device, own in commands.groupby("device"):
        record, invalid = trace.devices[device], int((~own.valid).sum())
        if invalid:
            is_fatal = untimed(own, trace.wall).seconds > _LARGE * trace.wall or not own.valid.any()
            text = (
                f"Unknown: the driver gave impossible timestamps for {invalid} of the {len(own)} "
                f"command(s) on {record.label}, so "
            )
            rest = "where its time went cannot be told." if is_fatal else "those are left out."
            found.append(Doubt(text + rest, is_fatal))
        if (error := record.clock_error or 0) > _LARGE * trace.wall:
            text = (
                f"Unknown: the clock of {record.label} could be placed only to within "
                f"{format_seconds(error)} in a run of {format_seconds(trace.wall)}, so what waited "
                "for what cannot be told."
            )
            found.append(Doubt(text, True))
        if record.name == UNNAMED:
            text = (
                "Unknown: the file does not say which device or queue ran each command, so all are "
                "shown as one, and nothing is said of how devices worked together."
            )
            found.append(Doubt(text, False))
    return found


def untimed(commands: pd.DataFrame, wall: float) -> Periods:
    """When one device may have been running its commands that have no valid timestamps."""
    if commands.valid.all():
        return Periods()
    queued, timed = commands.queued[~commands.valid], commands[commands.valid].sort_values("queued")
    following = np.searchsorted(timed.queued, queued)
    return Periods.between(queued, np.append(timed.start, wall)[following])
