"""Sets of periods of time, and cutting such a set out of a timeline."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from lab.records.errors import LabError, listed
from lab.records.trace import HOST, Trace, span_order, tidy_spans, wait_table
from lab.records.units import format_seconds, is_number

Times = NDArray[np.float64]


class Periods(NamedTuple):
    """Stretches of time, in order, of which none touches another."""

    starts: Times = np.empty(0)
    ends: Times = np.empty(0)

    @classmethod
    def between(cls, starts: ArrayLike, ends: ArrayLike) -> "Periods":
        """The union of periods that may overlap, or be empty."""
        starts, ends = np.ravel(starts).astype(float), np.ravel(ends).astype(float)
        starts, ends = starts[ends > starts], ends[ends > starts]
        if not len(starts):
            return cls()
        starts, ends = np.sort(starts, kind="stable"), np.sort(ends, kind="stable")
        is_apart = starts[1:] > ends[:-1]
        return cls(starts[np.append(True, is_apart)], ends[np.append(is_apart, True)])

    @classmethod
    def of(cls, spans: pd.DataFrame) -> "Periods":
        return cls.between(spans.start, spans.end)

    @property
    def seconds(self) -> float:
        return float((self.ends - self.starts).sum())

    def __or__(self, other: "Periods") -> "Periods":
        return Periods.between(*map(np.append, self, other))

    def __and__(self, other: "Periods") -> "Periods":
        edges = np.unique(np.concatenate([*self, *other]))
        is_shared = self.hold(edges[:-1]) & other.hold(edges[:-1])
        return Periods.between(edges[:-1][is_shared], edges[1:][is_shared])

    def elapsed(self, instants: ArrayLike) -> Times:
        """How many of their seconds have passed at each instant."""
        if not len(self.starts):
            return np.zeros(np.shape(instants))
        passed = np.append(0, (self.ends - self.starts).cumsum()).repeat(2)[1:-1]
        return np.asarray(np.interp(np.asarray(instants), np.ravel(self, order="F"), passed))

    def shared_with(self, starts: ArrayLike, ends: ArrayLike) -> Times:
        """How many of their seconds lie between each start and its end."""
        return self.elapsed(ends) - self.elapsed(starts)

    def hold(self, instants: ArrayLike) -> NDArray[np.bool]:
        begun = np.searchsorted(self.starts, instants, side="right")
        return np.asarray(begun > np.searchsorted(self.ends, instants, side="right"))


def between(trace: Trace, start: float | None, end: float | None) -> Trace:
    start, end = 0 if start is None else start, trace.wall if end is None else end
    if not (is_number(start) and (is_number(end) or end == np.inf)):
        raise LabError(f"between takes seconds from the start, not {start!r} and {end!r}.")
    window = Periods.between(max(start, 0), min(end, trace.wall))
    if not window.seconds:
        raise LabError(
            f"There is no time between {start:g} s and {end:g} s in a timeline that lasts "
            f"{trace.wall:g} s. Give a start and a later end, both in seconds."
        )
    first, last = (format_seconds(float(each[0])) for each in window)
    return _cut(trace, window, pd.Series(True, trace.spans.index), f"from {first} to {last}")


def within(trace: Trace, name: str) -> Trace:
    """A command belongs to the span that enqueued it, and the window lasts until it ends."""
    spans = trace.spans
    marks = spans[spans.kind == "work"]
    marked = Periods.of(marks[marks.name == name])
    if not marked.seconds:
        known = f"It has {listed(marks.name.unique())}." if len(marks) else "It has none."
        raise LabError(f"This timeline has no lab.span named {name!r}. {known}")
    is_command = spans.device != HOST
    is_own = is_command & marked.hold(spans.queued)
    window = marked | Periods.between(spans.queued[is_own], spans.end[is_own])
    return _cut(trace, window, is_own | ~is_command, f"within “{name}”")


def _cut(trace: Trace, window: Periods, may_stay: pd.Series, words: str) -> Trace:
    """The periods of the window are put end to end."""
    spans = trace.spans
    is_inside = (window.shared_with(spans.start, spans.end) > 0) | window.hold(spans.start)
    table = spans[may_stay & is_inside].copy()
    for key in ("queued", "submit", "start", "end"):
        table[key] = window.elapsed(table[key])
    row_of = pd.Series(np.arange(len(table)), table.index[span_order(table)])
    waits = trace.waits.assign(
        span=trace.waits.span.map(row_of), after=trace.waits.after.map(row_of)
    )
    numbers = set(table.chunk.unique())
    return replace(
        trace,
        wall=window.seconds,
        spans=tidy_spans(table),
        chunks=tuple(chunk for chunk in trace.chunks if chunk.number in numbers),
        title=f"{trace.title or 'The run'}, {words},",
        waits=wait_table(waits.dropna().itertuples(index=False)),
        is_window=True,
    )
