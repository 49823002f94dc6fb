"""A timeline as a graph of what waited for what, which can be replayed with changes.

There is a node for the end of each command, and one for each instant at which the host did
something. An edge says that its target came at least so long after its source:

- the host goes from instant to instant, taking as long as it did unless it was only waiting;
- a command follows its enqueue, the command before it on its queue, and those in its wait list;
- the host goes on from a wait when the command that it waited for has ended.

Replayed as it is, the graph gives the timeline's own times. With some work taken out, it shows
what the run would wait for next.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lab.analysis.periods import Periods, Times
from lab.records.trace import HOST, NEW_BUFFERS, Trace

Indices = NDArray[np.intp]

_HOST_STEP, _WAKE, _ENQUEUE, _KNOWN, _INFERRED = range(5)  # the kinds of edge
_ROUNDING = 1e-9


class Edit(NamedTuple):
    """A change to what a timeline did.

    skipped: in these periods neither the host's work nor a launch's delay takes any time.
    scaled: a factor for the duration of some commands, by their rows in the spans.
    unblocked: in these periods the host does not wait, and queues do not wait for each other.
    """

    skipped: Periods = Periods()
    scaled: pd.Series | None = None
    unblocked: Periods = Periods()


class Graph:
    def __init__(self, trace: Trace) -> None:
        spans, self._wall = trace.spans, trace.wall
        self._error = max((device.clock_error or 0 for device in trace.devices), default=0)
        on_host = ((spans.device == HOST) | (spans.lane == NEW_BUFFERS)).to_numpy()
        host = spans[on_host]
        self._rows = np.flatnonzero(spans.valid.to_numpy() & ~on_host)
        self._queued, self._start, self._end = (
            spans[key].to_numpy()[self._rows] for key in ("queued", "start", "end")
        )
        self._by_end = np.argsort(self._end, kind="stable")
        self._places = np.full(len(spans), -1)  # of each row among the commands
        self._places[self._rows] = np.arange(len(self._rows))

        # Nodes are numbered with the commands first, and the host's instants after them.
        edges = self._host_edges(trace, host[host.lane != "driver"])
        self._times = np.append(self._end, self._instants)
        edges += self._command_edges(trace)
        # By its device's clock a command may seem to end just after the host saw it end.
        ends = np.maximum(self._end - self._error, np.nextafter(self._queued, np.inf))
        order = np.argsort(np.append(ends, self._instants), kind="stable")
        rank = np.empty(len(order), np.int32)
        rank[order] = np.arange(len(order))
        source, target, lag, kind = (
            np.concatenate([np.broadcast_to(each[i], len(each[0])) for each in edges], dtype=dtype)
            for i, dtype in enumerate((np.int32, np.int32, float, np.int8))
        )
        arrival = rank[target]
        kept = np.argsort(arrival, kind="stable")
        kept = kept[(rank[source] < arrival)[kept]]
        self._source, self._target, self._lag, self._kind = (
            each[kept] for each in (source, target, lag, kind)
        )

    def host_seconds(self, start: float, end: float) -> float:
        """How long the host worked, and did not wait, between two instants."""
        return float(end - start - self._waiting.shared_with(start, end))

    def finish(self, edit: Edit) -> float:
        """The wall time after the edit."""
        durations, lag = (
            np.append(self._end - self._start, np.zeros_like(self._instants)),
            self._lag,
        )
        if len(edit.skipped.starts):
            # An edge's lag lies just before its target begins. Most edges have none.
            slow = np.flatnonzero(lag > 0)
            begins, lag = (self._times - durations)[self._target[slow]], lag.copy()
            lag[slow] -= edit.skipped.shared_with(begins - lag[slow], begins)
        if edit.scaled is not None:
            places = self._places[edit.scaled.index]
            durations[places[places >= 0]] *= edit.scaled.to_numpy()[places >= 0]
        weights = lag + durations[self._target]
        if len(edit.unblocked.starts):
            is_wait = (self._kind == _WAKE) | (self._kind == _INFERRED)
            is_wait &= self._target < len(durations) - 1
            weights[is_wait & edit.unblocked.hold(self._times)[self._source]] = -np.inf
        times = [0.0] * len(durations)
        edges = zip(self._source.data, self._target.data, weights.data, strict=True)
        for source, target, weight in edges:
            if (time := times[source] + weight) > times[target]:
                times[target] = time
        return max(times)

    def critical_path(self) -> pd.DataFrame:
        """From the start to the wall: each `span` that held the run up, or -1 for the host."""
        has_waited = (self._kind == _HOST_STEP) & (self._lag == 0)
        arrival = self._times[self._source] - has_waited * self._wall
        latest = np.full(len(self._times), -np.inf)
        np.maximum.at(latest, self._target, arrival)
        is_binding = arrival == latest[self._target]
        causes = np.full(len(self._times), -1)
        causes[self._target[is_binding]] = self._source[is_binding]
        path, node, cause_of = [], len(causes) - 1, causes.data
        while node >= 0:
            path.append(node)
            node = cause_of[node]
        nodes = np.array(path[::-1])
        rows = np.append(self._rows, np.full(len(self._instants), -1))[nodes]
        is_last = np.diff(rows, append=-2) != 0  # the host's steps are joined
        ends = np.maximum.accumulate(self._times[nodes])[is_last].clip(0, self._wall)
        table = pd.DataFrame({"span": rows[is_last], "start": np.append(0, ends[:-1]), "end": ends})
        return table[table.end > table.start].reset_index(drop=True)

    def _host_edges(self, trace: Trace, host: pd.DataFrame) -> list[tuple[Any, ...]]:
        calls, work = host[host.kind == "wait"], host[~host.kind.isin(["wait", "work"])]
        marks = np.sort(np.concatenate([[0], self._queued, work.start, work.end]), kind="stable")
        if len(calls):
            resumed = calls.end.to_numpy()
            awaited, since = self._last_ended(resumed), calls.start.to_numpy()
        else:
            waits = trace.waits[trace.waits.via == "host"]
            awaited, resumed = self._places[waits.after], trace.spans.queued.to_numpy()[waits.span]
            # If nothing says when the host waited, it is taken to have.
            if trace.waits.empty or not trace.work.kind:
                resumed = marks
                awaited = self._last_ended(marks)
            since = marks[(np.searchsorted(marks, resumed) - 1).clip(0)]
        if len(self._rows):  # whatever else it did, the run lasted until its last command had ended
            last = self._by_end[-1]
            awaited, resumed = np.append(awaited, last), np.append(resumed, self._wall)
            since = np.append(since, marks[np.searchsorted(marks, self._end[last]) - 1])
        awaited, resumed, since = (each[awaited >= 0] for each in (awaited, resumed, since))
        was_held = self._end[awaited] > since
        woken = np.where(was_held, np.minimum(self._end[awaited], resumed), resumed)
        self._waiting = Periods.between(since[was_held], woken[was_held])
        instants = np.concatenate([marks, since, woken, [self._wall]])
        self._instants = np.unique(instants.clip(0, self._wall))
        steps = np.diff(self._instants)
        middles = self._instants[:-1] + steps / 2
        steps[self._waiting.hold(middles) & ~Periods.of(work).hold(middles)] = 0
        nodes = len(self._rows) + np.arange(len(steps))
        early = (woken - self._end[awaited]).clip(max=0)
        return [
            (nodes, nodes + 1, steps, _HOST_STEP),
            (awaited, self._node_at(woken), early, _WAKE),
        ]

    def _command_edges(self, trace: Trace) -> list[tuple[Any, ...]]:
        """An edge that held its command up keeps its delay. Any other gets the usual one."""
        commands, start = np.arange(len(self._rows)), self._start
        after, later = self._dependencies(trace)
        ready = self._queued.copy()
        np.maximum.at(ready, later, self._end[after])
        # A command that was ready long before it started, and started as another ended, waited.
        rival = self._last_ended(start)
        has_waited = (rival >= 0) & (rival != commands) & (self._end[rival] > (ready + start) / 2)
        has_waited &= self._end[rival] > ready
        ready[has_waited] = self._end[rival[has_waited]]
        edges = []
        for source, target, kind in (
            (self._node_at(self._queued), commands, _ENQUEUE),
            (after, later, _KNOWN),
            (rival[has_waited], commands[has_waited], _INFERRED),
        ):
            lag, is_binding = (
                start[target] - self._times[source],
                self._times[source] >= ready[target],
            )
            usual = np.median(lag[is_binding]) if is_binding.sum() > 2 else 0
            edges.append((source, target, np.where(is_binding, lag, lag.clip(max=usual)), kind))
        return edges

    def _dependencies(self, trace: Trace) -> tuple[Indices, Indices]:
        """Pairs of commands, of which the second could not start before the first had ended."""
        if len(trace.waits):
            waits = trace.waits[trace.waits.via != "host"]
            pairs = self._places[waits[["after", "span"]].to_numpy().T]
        else:
            queues = trace.spans.groupby(["device", "lane"]).indices.values()
            pairs = self._places[
                np.hstack([[own[:-1], own[1:]] for own in queues] or [[[], []]]).astype(int)
            ]
        after, later = pairs[:, (pairs >= 0).all(axis=0)]
        is_in_order = self._end[after] <= self._start[later] + self._error + _ROUNDING
        return after[is_in_order], later[is_in_order]

    def _last_ended(self, instants: Times) -> Indices:
        """At each instant, the command that had ended most recently, or -1."""
        count = np.searchsorted(self._end[self._by_end], instants + self._error + _ROUNDING)
        found = np.append(-1, self._by_end)[count]
        is_to_come = np.append(self._queued, -np.inf)[found] >= instants
        return np.where(is_to_come, np.append(-1, self._by_end)[(count - 1).clip(0)], found)

    def _node_at(self, instants: Times) -> Indices:
        places = np.searchsorted(self._instants, instants).clip(max=len(self._instants) - 1)
        return np.asarray(len(self._rows) + places)
