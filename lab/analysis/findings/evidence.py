"""A timeline laid out for the rules, and what a rule answers with."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from lab.analysis.kernels import shortened
from lab.analysis.model.graph import Edit
from lab.analysis.periods import Periods
from lab.records.trace import HOST, Trace
from lab.records.units import format_seconds

LEAST_FRACTION = 0.1  # of a run: a smaller saving is no finding
_MOST_PLACES = 3
LONG_GAP_SECONDS = 1e-3  # more than any launch costs, so the host was doing something else


class Proposal(NamedTuple):
    """A change to a program or a job, which no keyword of a plan can make.

    yields_to: more specific causes. If they account for half of its saving, it is not reported.
    about: the spans whose places in the code to give, if not those that the edit scales.
    """

    cause: str
    text: str
    edit: Edit
    yields_to: tuple[str, ...] = ()
    about: pd.DataFrame | None = None


class Evidence:
    """`commands` and `host` are the spans with valid times, in order of start."""

    def __init__(self, trace: Trace) -> None:
        self.trace, spans = trace, trace.spans
        self.is_program = not trace.work.kind  # and not a run of the lab's
        on_host = spans.device == HOST
        self.host, self.commands = spans[on_host], spans[~on_host & spans.valid]
        self.kernels = self.commands[self.commands.kind == "kernel"]
        self.devices: list[int] = sorted(self.commands.device.unique().tolist())

    def label(self, device: int) -> str:
        return self.trace.devices[device].label

    def on(self, device: int) -> pd.DataFrame:
        is_only = len(self.devices) == 1
        return self.commands if is_only else self.commands[self.commands.device == device]

    def host_spans(self, *kinds: str) -> pd.DataFrame:
        return self.host[self.host.kind.isin(kinds)]

    @cached_property
    def gaps(self) -> pd.DataFrame:
        """The time before each command in which no device worked. It had been enqueued at `fed`."""
        commands = self.commands
        start = commands.end.cummax().shift().fillna(commands.start).clip(upper=commands.start)
        fed = commands.queued.clip(start, commands.start)
        return pd.DataFrame({"start": start, "fed": fed, "end": commands.start})

    def without(self, commands: pd.DataFrame) -> Edit:
        """An edit in which the commands are never enqueued, so the host neither pays nor waits.

        The timeline does not show how long a call took. It is given the idle time on either side,
        up to the usual gap or the command's own length.
        """
        idle = (self.gaps.end - self.gaps.start).to_numpy()
        place = self.gaps.index.get_indexer(commands.index)
        usual = min(np.median(idle[idle > 0]), LONG_GAP_SECONDS) if idle.any() else 0
        call = np.maximum(commands.end - commands.start, 2 * usual)
        before = commands.start - np.minimum(idle[place], call)
        after = commands.end + np.minimum(np.append(idle, 0)[place + 1], call)
        calls = Periods.between(before, after) | Periods.between(
            commands.queued - usual, commands.queued
        )
        return Edit(calls, pd.Series(0.0, commands.index), calls)


def seconds_of(spans: pd.DataFrame) -> float:
    """How long at least one of them lasted."""
    return Periods.of(spans).seconds


def where(spans: pd.DataFrame) -> str:
    """A sentence with the lines of the user's code that took the most time, if they are known."""
    seconds = (spans.end - spans.start).groupby(spans.place).sum().drop("", errors="ignore")
    places = seconds[seconds >= seconds.max() / 10].nlargest(_MOST_PLACES).index
    return f" See {', '.join(places)}." if len(places) else ""


def costliest(spans: pd.DataFrame) -> pd.DataFrame:
    """The spans of the one name that took the most time."""
    return spans[spans.name == (spans.end - spans.start).groupby(spans.name).sum().idxmax()]


def longest(spans: pd.DataFrame) -> str:
    """The name that took the most time, with that time."""
    own = costliest(spans)
    return f"“{shortened(own.name.iloc[0])}” ({format_seconds(seconds_of(own))})"
