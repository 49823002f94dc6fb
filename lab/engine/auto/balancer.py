"""How policy="auto" cuts a chain.

Each device keeps one part of each job's range, so that its data stays where it is. Now and then a
repetition is timed in small pieces. That gives a table: for each job and device, the seconds that
the device would take over the range up to any point. From the table comes the cut at which all
devices end a step together, either one cut for all jobs or one for each. The partition moves if the
repetitions that remain would save more than moving the data costs, and otherwise at the next run.
"""

from collections.abc import Sequence
from itertools import pairwise
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.devices.discovery import Devices
from lab.engine.auto import history
from lab.engine.auto.costs import SHORTEST_SECONDS
from lab.engine.auto.device_sets import LEAST_SHARE, DeviceSet, DeviceSets, slowdown
from lab.engine.placement import Placement
from lab.jobs.work import Chain
from lab.records.trace import Chunk, model_of

Shares = tuple[tuple[float, ...], ...]  # for each job, one for each device
Array = NDArray[Any]

MEASURED_PIECES = 4  # for each device
_POINTS = np.linspace(0, 1, 513)  # along a range
_CPU_BESIDE_GPU = 1 / 16  # its speed, until that has been measured
_WORTH_MOVING = 0.015  # of a repetition
_CALM, _MOST_TIMINGS = 3, 10  # it has settled after so many timings in a row, or in all
_RETIME_SECONDS = 0.5
_STEP_SECONDS = 30e-6  # what a second device adds to each step, until the clock says better
_LOWERING_SECONDS = 1e-3  # to make the commands for a new partition
_BYTES_A_SECOND = 5e9  # from one device to another, through the host


class Balancer:
    """What is known of one chain on one set of devices."""

    def __init__(self, devices: Devices, jobs: int, left_out: dict[int, str]) -> None:
        self._devices, self.sets = devices, DeviceSets(devices, left_out)
        has_gpu = any(device.kind == "gpu" for device in devices)
        guess = [_CPU_BESIDE_GPU if has_gpu and each.kind == "cpu" else 1.0 for each in devices]
        self._speeds = np.tile(guess, (jobs, 1))
        self._table = _POINTS / self._speeds[:, :, None]  # by job, device and point
        self._cuts = self._best = self._balanced(self._table)  # by job: where each part starts
        self._timings = self._calm = self._data_bytes = 0
        self._best_alone = np.full(len(devices), np.inf)  # for a repetition, by any timing
        self._has_outlier = False
        self._doubted: dict[int, str] = {}
        self._since = 0, perf_counter()  # the last timing: repetitions done, and when
        self._running: DeviceSet = ()
        self.shares: Shares = ()
        self.notes: list[str] = []

    @property
    def is_settled(self) -> bool:
        return len(self.sets.full) == 1 or self._calm >= _CALM or self._timings >= _MOST_TIMINGS

    def begin_run(self) -> DeviceSet:
        self._running, self._since = self.sets.chosen, (0, perf_counter())
        self.notes = list(self.sets.notes)
        self._move_to(self._best)
        return self._running

    def wants_times(self, done: int) -> bool:
        is_due = done > self._since[0] and perf_counter() - self._since[1] > _RETIME_SECONDS
        return len(self._running) > 1 and (is_due or not self.is_settled)

    def learn(
        self,
        chain: Chain,
        placement: Placement,
        steps: Sequence[list[Chunk]],
        done: int,
        began: float,
    ) -> None:
        """Take in the timed chunks of repetition `done` - 1, and choose the next partition."""
        table = np.array([self._seconds_up_to(job, chunks) for job, chunks in enumerate(steps)])
        if not self._accept(table):
            self._since = done, perf_counter()
            return
        for job, own in zip(chain.jobs, self._table[..., -1].tolist(), strict=True):
            history.record_times(
                job, {self._devices[d]: history.Times(own[d], own[d], 1) for d in self._running}
            )

        # By job, the seconds that it takes to move all of its sliced arrays, and its merged ones.
        copies = any(set(modes.values()) - {"zero-copy"} for modes in placement.routes.values())
        sizes = [
            [
                (each.store.size * each.is_sliced, each.store.size * each.is_merged)
                for each in task.accesses
            ]
            for task in placement.tasks
        ]
        sliced, merged = np.array([np.sum(own or [(0, 0)], axis=0) for own in sizes]).T
        self._data_bytes = int(sliced.sum() + merged.sum())
        moving = sliced * copies / _BYTES_A_SECOND
        overhead = len(steps) * _STEP_SECONDS + merged.sum() / _BYTES_A_SECOND
        if (untimed := done - 1 - self._since[0]) > 0 and began - self._since[1] > _RETIME_SECONDS:
            overhead = (began - self._since[1]) / untimed - self._seconds(self._cuts, moving)

        common = self._balanced(self._table.sum(axis=0, keepdims=True)).repeat(len(steps), axis=0)
        best = min(
            common, self._balanced(self._table), key=lambda cuts: self._seconds(cuts, moving)
        )
        together = self._seconds(best, moving)
        is_better = self._seconds(self._best, moving) - together > _WORTH_MOVING * together
        self._best, self._calm = (best, 0) if is_better else (self._best, self._calm + 1)
        if self._drop_the_useless(best, together + overhead, done):
            self._best = self._balanced(self._table.sum(axis=0, keepdims=True)).repeat(
                len(steps), axis=0
            )
            self._move_to(self._best)
        saving = self._seconds(self._cuts, moving) - self._seconds(self._best, moving)
        cost = (np.abs(self._best - self._cuts).sum(axis=1) * moving).max() + _LOWERING_SECONDS
        if saving * (chain.repeat - done) > cost:
            self._move_to(self._best)
            self.notes = [
                *self.sets.notes,
                f"auto last moved the partition after repetition {done}",
            ]
        self._since = done, perf_counter()

    def end_run(self, seconds: float | None) -> bool:
        """`seconds` for a repetition, if the run was warm. Returns whether it is still tuning."""
        sets = self.sets
        was_trial = sets.is_trial
        if seconds is not None and self.is_settled:
            sets.walls[self._running].append(seconds)
            if len(self._running) > 1:
                limit = seconds * slowdown(self._data_bytes, seconds)
                sets.try_alone(d for d in sets.full if self._best_alone[d] < limit)
        sets.choose()
        return was_trial or sets.is_trial or not self.is_settled

    def _accept(self, table: Array) -> bool:
        """Other programs only slow a kernel, so a much slower timing counts once it is repeated."""
        now, known, is_first = table[..., -1], self._table[..., -1], not self._timings
        agrees = not is_first and np.allclose(now, known, rtol=0.5, atol=0)
        self._timings += 1
        self._best_alone = np.minimum(self._best_alone, now.sum(axis=0))
        is_slower = not (is_first or agrees) and now.sum() > known.sum()
        self._has_outlier = is_slower and not self._has_outlier
        if not self._has_outlier:
            self._table = (table + 2 * self._table) / 3 if agrees else table
        return not self._has_outlier

    def _seconds_up_to(self, job: int, chunks: list[Chunk]) -> Array:
        """Neighbouring pieces cost about the same, so they show how two devices' speeds compare."""
        chunks, speeds = sorted(chunks, key=lambda chunk: chunk.offset), self._speeds[job]
        seconds = [max(chunk.kernel_seconds, SHORTEST_SECONDS) for chunk in chunks]
        for (one, its), (other, others) in pairwise(zip(chunks, seconds, strict=True)):
            is_alike = model_of(self._devices[one.device]) == model_of(self._devices[other.device])
            ratio = 1 if is_alike else (its / one.size) / (others / other.size)
            speeds[other.device] = speeds[one.device] * ratio
        work = np.cumsum([0, *(speeds[c.device] * s for c, s in zip(chunks, seconds, strict=True))])
        ends = np.array([0, *(chunk.offset + chunk.size for chunk in chunks)])
        table: Array = np.interp(_POINTS, ends / ends[-1], work) / speeds[:, None]
        return table

    def _balanced(self, table: Array) -> Array:
        """For each job of a table, the cut at which all devices take equally long."""
        cuts = np.zeros((len(table), len(self._devices) + 1))
        for own, edges in zip(table, cuts, strict=True):
            limits = np.linspace(0, own[list(self.sets.full), -1].min(), 2 * len(_POINTS))
            reached = [np.zeros_like(limits)]  # by each device in turn, for each limit on its time
            for device, seconds in enumerate(own):
                spent = np.interp(reached[-1], _POINTS, seconds) + limits
                is_used = device in self.sets.full
                reached.append(np.interp(spent, seconds, _POINTS) if is_used else reached[-1])
            edges[:] = np.array(reached)[:, np.argmax(reached[-1] >= reached[-1][-1])]
            edges[max(self.sets.full) + 1 :] = 1
        return cuts

    def _seconds(self, cuts: Array, moving: Array) -> float:
        """The time of one repetition. Data must move between jobs whose cuts differ."""
        total = (np.abs(cuts - np.roll(cuts, 1, axis=0)).sum(axis=1) * moving).sum()
        for own, edges in zip(self._table, cuts, strict=True):
            total += max(
                np.ptp(np.interp(edges[d : d + 2], _POINTS, own[d])) for d in range(len(own))
            )
        return float(total)

    def _drop_the_useless(self, cuts: Array, together: float, done: int) -> bool:
        """One timing cannot tell a slow device from a costly part, unless it is a CPU by a GPU."""
        full, shares = self.sets.full, np.diff(cuts).max(axis=0)
        fastest = min(full, key=lambda device: self._table[:, device, -1].sum())
        reasons = {}
        for device in set(full) - {fastest}:
            is_alike = model_of(self._devices[device]) == model_of(self._devices[fastest])
            if shares[device] < LEAST_SHARE and not is_alike:
                reasons[device] = f"it would do only {shares[device]:.1%} of the work"
            elif self._table[:, fastest, -1].sum() < together:
                reasons[device] = "keeping the devices in step costs more than it would save"
        kind = self._devices[fastest].kind
        sure = {
            d: why
            for d, why in reasons.items()
            if d in self._doubted or self._devices[d].kind != kind
        }
        self._doubted = reasons
        if sure:
            self.sets.leave_out(sure)
            self.sets.choose()
            self._running = self.sets.full
            self.notes = [f"after repetition {done}, {note}" for note in self.sets.notes]
        return bool(sure)

    def _move_to(self, cuts: Array) -> None:
        self._cuts, shares = cuts, np.diff(cuts)
        if len(self._running) == 1:
            shares = np.eye(len(self._devices))[[self._running[0]] * len(cuts)]
        self.shares = tuple(map(tuple, shares.tolist()))
