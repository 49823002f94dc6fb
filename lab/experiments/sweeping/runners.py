"""Measuring some of a sweep's points: here, in a child process or on an executor."""

import os
import pickle
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from lab.devices.threads import as_they_end
from lab.experiments.sweeping.bench import Bench
from lab.experiments.sweeping.checking import Rules
from lab.experiments.sweeping.grid import Maker, Setting
from lab.experiments.sweeping.isolated import IsolatedBench
from lab.experiments.sweeping.rounds import Effort, measure
from lab.experiments.sweeping.shipping import shipped
from lab.records.errors import message_of
from lab.records.points import Point

_FIRST_PROCESS = os.getpid()


class SweepInput(NamedTuple):
    job: Maker
    wanted: Sequence[Setting]
    points: Sequence[Point]  # one for each of those, to be filled in
    known: dict[str, Point]  # by key, those that have been measured already
    rules: Rules
    timeout: float | None


class Here:
    def __init__(self, task: SweepInput) -> None:
        self._task, self._bench = task, _bench_for(task)

    def measure(self, indices: Sequence[int], effort: Effort, together: bool) -> Iterator[Point]:
        points = {index: self._task.points[index] for index in indices}
        yield from measure(self._bench, points, self._task.known, effort)
        _remember(self._task, indices)

    def close(self) -> None:
        self._bench.close()


class Elsewhere:
    def __init__(self, task: SweepInput, executor: Any) -> None:
        self._task, self._job = task, shipped(task.job)
        self._executor = executor.get_executor() if hasattr(executor, "get_executor") else executor

    def measure(self, indices: Sequence[int], effort: Effort, together: bool) -> Iterator[Point]:
        task, futures = self._task, {}
        known = shipped({key: replace(point, trace=None) for key, point in task.known.items()})
        try:
            for group in [indices] if together else [[index] for index in indices]:
                rest = shipped(([task.wanted[i] for i in group], task.rules, task.timeout, effort))
                future = self._executor.submit(_measured, self._job, known, rest, os.urandom(8))
                futures[future] = [task.points[index] for index in group]
            for future in as_they_end(futures):
                for place, point in enumerate(futures[future]):
                    self._fill_in(point, future, place)
                    yield point
        finally:
            for future in futures:
                future.cancel()
        _remember(task, indices)

    def close(self) -> None:
        """The executor is the user's."""

    def _fill_in(self, point: Point, future: Any, place: int) -> None:
        try:
            vars(point).update(vars(future.result()[place]), order=point.order)
        except Exception as error:
            died = isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker"
            point.status, point.done = "crashed" if died else "error", True
            point.message, point.samples = message_of(error), []
        if point.status == "ok" and not point.trace:
            point.trace = self._task.known[point.key].trace


def _bench_for(task: SweepInput) -> Bench | IsolatedBench:
    # A driver's threads do not survive a fork, so a forked worker needs a child of its own.
    if task.timeout or os.getpid() != _FIRST_PROCESS:
        return IsolatedBench(task.job, task.wanted, task.rules, task.timeout)
    return Bench(task.job, task.wanted, task.rules)


def _remember(task: SweepInput, indices: Sequence[int]) -> None:
    points = (task.points[index] for index in indices)
    task.known.update({each.key: each for each in points if each.status == "ok" and each.samples})


def _measured(job: bytes, known: bytes, rest: bytes, _unique: bytes) -> list[Point]:
    """`_unique` keeps dask from answering with the result of an equal call."""
    wanted, rules, timeout, effort = pickle.loads(rest)
    points = [Point(setting.labels) for setting in wanted]
    task = SweepInput(pickle.loads(job), wanted, points, pickle.loads(known), rules, timeout)
    with closing(Here(task)) as runner:
        for _ in runner.measure(range(len(points)), effort, together=True):
            pass
    return points
