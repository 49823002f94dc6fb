"""Simulating the lab's own run under another plan, chunk by chunk, from measured rates.

The host enqueues one chunk after another, and waits when `depth` says so. Each device uploads,
computes and downloads, one chunk at a time in each of those stages.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np

from lab.analysis.model.costs import CostModel, Fit, Schedule
from lab.analysis.model.rates import Piece, Rates, StepRates

_MOST_CHUNKS = 128  # more are simulated in bundles
_MOST_REPETITIONS = 3  # later ones are like the last of these
_USUAL_DEPTH = 4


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
            host_before, ended_before = self._host, ended
            for step in rates.steps:
                ended = self._step(step, ended, is_counted=not repetition)
        left = rates.repetitions - simulated
        ended += left * max(ended - ended_before, self._host - host_before)
        self.seconds = (costs.ends + ended + max(last.values())) * fit.scale

    def _step(self, step: StepRates, ready: float, is_counted: bool) -> float:
        """Returns when it ends. The step before it ended at `ready`."""
        costs, depth, ended = self._costs, self._depth, ready
        if self._schedule.how in ("wait", "roundtrip") or not self._schedule.is_replayed:
            self._host = max(self._host, ready)
        for device, stages in self._free.items():
            if whole := costs.before_step(step, device):
                stages[0] = max(stages[0], ready) + whole
        flying = {device: deque[float]() for device in self._free}  # when each chunk will end
        for (device, offset, size), count in self._bundles(step, flying):
            own, stages = self._rates.devices[device], self._free[device]
            first, last = np.interp([offset, offset + size], step.offsets, step.work)
            each = costs.chunk(step, device, size / count, (last - first) / count)
            host, upload, kernel, download = (seconds * count for seconds in each)
            if len(flying[device]) >= depth:
                self._host = max(self._host, flying[device].popleft())
            start = max(self._host + own.launch * (count if depth == 1 else 1), ready)
            self._host += host
            if own.record.compute_units == 1:  # its one core makes the copies too
                upload, kernel, download = 0, upload + kernel + download, 0
            stages[0] = max(stages[0], start) + upload
            stages[1] = max(stages[1], stages[0], self._host) + kernel
            stages[2] = max(stages[2], stages[1]) + download
            stages[0] += costs.duplex(device) * min(upload, download) if depth > 1 else 0
            flying[device].append(stages[2])
            self.busy[device] += (upload + kernel + download) * is_counted
            ended = max(ended, stages[2])
        if step.merge and len(self._free) > 1:
            ended = self._host = ended + step.merge
        return ended

    def _bundles(
        self, step: StepRates, flying: Mapping[int, deque[float]]
    ) -> Iterator[tuple[Piece, float]]:
        """The pieces of the range in their order, each with how many chunks it stands for."""
        shares, chunks = self._schedule.shares, min(self._schedule.chunks or 0, step.most_chunks)
        if shares:
            yield from self._static(shares, chunks)
        elif chunks:
            count = min(chunks, _MOST_CHUNKS)
            for number in range(count):
                turns = {
                    d: (q[0] if len(q) >= self._depth else 0, len(q)) for d, q in flying.items()
                }
                device = min(turns, key=turns.__getitem__)
                yield Piece(device, number / count, 1 / count), chunks / count
        else:
            width = -(-len(step.pieces) // _MOST_CHUNKS)
            for first in range(0, len(step.pieces), width):
                for device in flying:
                    if own := [p for p in step.pieces[first : first + width] if p.device == device]:
                        yield own[0]._replace(size=sum(piece.size for piece in own)), len(own)

    def _static(self, shares: Mapping[int, float], chunks: int) -> Iterator[tuple[Piece, float]]:
        """A job's chunks are dealt in turn. In a chain, each device's lie together."""
        spare = max(chunks - len(shares), 0)
        counts = {device: 1 + round(spare * share) for device, share in shares.items()}
        bundles = {device: min(count, _MOST_CHUNKS) for device, count in counts.items()}
        turns = [(turn, device) for device in shares for turn in range(bundles[device])]
        offset = 0.0
        for _, device in turns if self._schedule.how else sorted(turns):
            size = shares[device] / bundles[device]
            yield Piece(device, offset, size), counts[device] / bundles[device]
            offset += size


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
