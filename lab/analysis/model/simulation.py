"""Simulating the lab's own run under another plan: the real scheduler, on a simulated clock.

The host enqueues one chunk after another, and waits when the scheduler does. Each device uploads,
computes and downloads, one chunk at a time in each of those stages.
"""

import math
from collections import deque

from lab.analysis.model.costs import CostModel, Fit, Schedule
from lab.analysis.model.rates import Rates, StepRates
from lab.records.trace import Chunk
from lab.scheduling.scheduler import Cut, Part, Range, Scheduler, cut_for

_MOST_CHUNKS = 128  # more are simulated in bundles
_MOST_REPETITIONS = 3  # later ones are like the last of these
_USUAL_DEPTH = 4
_ITEMS = 2**24  # that the range is taken to have


class Simulation:
    """`seconds` is the wall time, and `busy` how long each device works in a repetition."""

    def __init__(self, rates: Rates, fit: Fit, schedule: Schedule, hopeful: bool) -> None:
        self._rates, self._schedule = rates, schedule
        self._costs = costs = CostModel(rates, fit, schedule, hopeful)
        self._depth = schedule.depth or (math.inf if schedule.is_replayed else _USUAL_DEPTH)
        first, last = costs.before_steps(), costs.after_steps()
        self._host = 0.0
        self._free = {device: [first[device], 0.0, 0.0] for device in first}  # when each stage is
        self.busy = {device: (first[device] + last[device]) / rates.repetitions for device in first}

        simulated, ended = min(rates.repetitions, _MOST_REPETITIONS), 0.0
        for repetition in range(simulated):
            host_before, ended_before, self._is_counted = self._host, ended, not repetition
            for step in rates.steps:
                ended = self._run(step, ended)
        left = rates.repetitions - simulated
        ended += left * max(ended - ended_before, self._host - host_before)
        self.seconds = (costs.ends + ended + max(last.values())) * fit.scale

    def _run(self, step: StepRates, ready: float) -> float:
        """Returns when the step ends. The one before it ended at `ready`."""
        waits = self._schedule.how in ("wait", "roundtrip") or self._depth == 1
        if waits or not self._schedule.is_replayed:
            self._host = max(self._host, ready)
        for device, stages in self._free.items():
            if whole := self._costs.before_step(step, device):
                stages[0] = max(stages[0], ready) + whole
        self._step, self._ready, self._seen = step, ready, 0.0
        self._in_flight = {device: deque[tuple[float, Chunk]]() for device in self._free}
        cut, self._bundle = self._cut(step)
        depths = dict.fromkeys(self._free, self._depth)
        Scheduler(Range(_ITEMS), depths, max(self._rates.devices) + 1).run(self, cut)
        ended = max(ready, self._seen)
        if step.merge and len(self._free) > 1:
            ended = self._host = ended + step.merge
        return ended

    def _cut(self, step: StepRates) -> tuple[Cut, float]:
        """The cut, and how many chunks each of its own stands for."""
        schedule, devices = self._schedule, range(max(self._rates.devices) + 1)
        if not (schedule.shares or schedule.chunks):
            return _as_observed(step)
        chunks = min(schedule.chunks or 1, step.most_chunks)
        shares = [schedule.shares.get(device, 0.0) for device in devices] if schedule.shares else []
        shares = [share / sum(shares) for share in shares]
        whole, count = (
            Range(_ITEMS, 1, "chain" if schedule.how else "job"),
            min(chunks, _MOST_CHUNKS),
        )
        return cut_for("static" if shares else "dynamic", shares, count, whole), chunks / count

    def elapsed(self) -> float:
        return self._host

    def most_items(self, part: Part) -> int:
        return part.size

    def start(self, part: Part) -> Chunk:
        step, costs, count, device = self._step, self._costs, self._bundle, part.device
        own, stages = self._rates.devices[device], self._free[device]
        work = step.profile.work_in(part.offset, part.size, _ITEMS)
        each = costs.chunk(step, device, part.size / _ITEMS / count, work / count)
        host, upload, kernel, download = (seconds * count for seconds in each)
        self._host = max(self._host, self._seen)
        start = max(self._host + own.launch * (count if self._depth == 1 else 1), self._ready)
        self._host += host
        if own.record.compute_units == 1:  # its one core makes the copies too
            upload, kernel, download = 0, upload + kernel + download, 0
        stages[0] = max(stages[0], start) + upload
        stages[1] = max(stages[1], stages[0], self._host) + kernel
        stages[2] = max(stages[2], stages[1]) + download
        stages[0] += costs.duplex(device) * min(upload, download) if self._depth > 1 else 0
        self.busy[device] += (upload + kernel + download) * self._is_counted
        self._in_flight[device].append((stages[2], chunk := Chunk(0, *part)))
        return chunk

    def wait(self) -> Chunk:
        self._seen, chunk = min(own[0] for own in self._in_flight.values() if own)
        self._in_flight[chunk.device].popleft()
        return chunk


def _as_observed(step: StepRates) -> tuple[Cut, float]:
    """The run's own chunks. If they are many, neighbours on one device are bundled."""
    pieces, parts = [each for each in step.pieces if each.device in step.parts], []
    width = -(-len(pieces) // _MOST_CHUNKS)
    for first in range(0, len(pieces), width):
        for device in step.parts:
            if own := [each for each in pieces[first : first + width] if each.device == device]:
                size = max(round(sum(each.size for each in own) * _ITEMS), 1)
                parts.append(Part(device, round(own[0].offset * _ITEMS), size))
    return tuple(parts), len(pieces) / len(parts)


def fitted(rates: Rates, observed: Schedule, wall: float) -> Fit:
    """What makes the simulation of the run's own schedule take the run's own time."""

    def fit_at(place: float) -> Fit:
        """A fit along a scale: at -1 the host costs nothing, and at 1 its delay is the run's."""
        delay = max(place, 0) ** 3 * wall / rates.repetitions
        return Fit(observed, rates.command * min(1 + place, 1), delay)

    def seconds(fit: Fit) -> float:
        return Simulation(rates, fit, observed, hopeful=False).seconds

    low, high = (0.0, 1.0) if seconds(fit_at(0)) < wall else (-1.0, 0.0)
    for _ in range(9):
        middle = (low + high) / 2
        low, high = (middle, high) if seconds(fit_at(middle)) < wall else (low, middle)
    fit = fit_at(low)
    fit = fit._replace(command=max(fit.command, min(rates.enqueue, wall / rates.commands / 2)))
    return fit._replace(scale=wall / seconds(fit))
