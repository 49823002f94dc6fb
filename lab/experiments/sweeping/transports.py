"""Measuring some of a sweep's points. The evaluator is here, in a child, or on an executor."""

import os
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from lab.devices.threads import as_they_end
from lab.experiments.isolated import Crashed, InChild
from lab.experiments.measuring import Budget, Candidate, measure
from lab.experiments.shipping import shipped, unpacked
from lab.experiments.sweeping.evaluator import Evaluator, Rules
from lab.experiments.sweeping.grid import Maker, Setting
from lab.records import progress
from lab.records.errors import RunTimeout, Stopped, WrongResult, message_of
from lab.records.points import Point

SCREENING_RUNS = 3
_FIRST_PROCESS = os.getpid()
_STATUSES = {WrongResult: "wrong", RunTimeout: "timeout", Crashed: "crashed"}


class Effort(NamedTuple):
    """screening: if it is given, the points take no turns, and each gets only a few runs. It has,
    by problem, the seconds beyond which a first run is the last.
    """

    budget: Budget
    seed: int = 0
    screening: Mapping[str, float] | None = None


class Task(NamedTuple):
    """points: one for each setting, to be filled in.
    known: those that have been measured already. See `remember`.
    changed: it is told of each point that has changed.
    """

    job: Maker
    settings: dict[int, Setting]
    points: Mapping[int, Point]
    rules: Rules
    timeout: float | None
    known: dict[Hashable, Point]
    changed: Callable[[Point], object] = lambda _: None

    def remember(self, points: Sequence[Point]) -> None:
        for point in points:
            if point.status == "ok" and point.samples:
                self.known[point.key] = self.known[point.key, point.place] = point

    def stored(self, point: Point) -> Point | None:
        """Two points may have one key. Each then gets its own timings back."""
        return self.known.get((point.key, point.place)) or self.known.get(point.key)


class Here:
    def __init__(self, task: Task) -> None:
        self._task, cargo = task, (task.job, task.settings, task.rules)
        # A driver's threads do not survive a fork, so a forked worker needs a child of its own.
        is_apart = task.timeout or os.getpid() != _FIRST_PROCESS
        self._evaluator: Any = (
            InChild(Evaluator, cargo, task.timeout) if is_apart else Evaluator(*cargo)
        )

    def measure(self, indices: Sequence[int], effort: Effort, together: bool = True) -> None:
        task, order = self._task, random.Random(effort.seed).sample(indices, len(indices))
        with failures_into(Point({})):  # they recur below, where it is clear whose they are
            self._evaluator.build(order, {point.key for point in task.known.values()})
        for number, index in enumerate(order, 1):
            with progress.within(f"point {number} of {len(order)}"):
                self._check(index)
        candidates = {self._candidate(i): i for i in order if task.points[i].status == "ok"}

        def changed(candidate: Candidate) -> None:
            with failures_into(point := task.points[candidates[candidate]]):
                point.spent = candidate.spent
                if candidate.is_done and not point.done:
                    point.trace = self._evaluator.finish(candidates[candidate])
                    point.done = True
            task.changed(point)

        if effort.screening is None:
            measure(list(candidates), effort.budget, seed=effort.seed, changed=changed)
        else:
            for each in candidates:
                _screen(each, effort.screening.get(str(each.group)), changed)
        task.remember([task.points[index] for index in indices])

    def close(self) -> None:
        self._evaluator.close()

    def _check(self, index: int) -> None:
        with failures_into(point := self._task.points[index]):
            vars(point).update(identity := self._evaluator.identify(index))
            if stored := self._task.stored(point):
                own = {"labels": point.labels, "order": point.order, "problem": identity["problem"]}
                vars(point).update(vars(stored), samples=[*stored.samples], **own)
            else:
                vars(point).update(self._evaluator.check(index))
        self._task.changed(point)

    def _candidate(self, index: int) -> Candidate:
        point = self._task.points[index]
        run = partial(self._sample, index)
        return Candidate(point.name, run, point.samples, point.problem, spent=point.spent)

    def _sample(self, index: int) -> float | None:
        with failures_into(point := self._task.points[index]):
            point.done = False
            return float(self._evaluator.sample(index))
        return None


class OnExecutor:
    def __init__(self, task: Task, executor: Any) -> None:
        self._task = task
        self._executor = executor.get_executor() if hasattr(executor, "get_executor") else executor

    def measure(self, indices: Sequence[int], effort: Effort, together: bool) -> None:
        """together: one worker measures them all, in turns."""
        task, futures = self._task, {}
        known = {key: replace(point, trace=None) for key, point in task.known.items()}
        settings = {index: task.settings[index] for index in indices}
        cargo = shipped((task.job, settings, task.rules, task.timeout, known))
        try:
            for group in [indices] if together else [[index] for index in indices]:
                future = self._executor.submit(_measured, cargo, group, effort, os.urandom(8))
                futures[future] = group
            progress.tell(f"waiting for the executor's first {'results' if together else 'point'}")
            for number, future in enumerate(as_they_end(futures), 1):
                for index in futures[future]:
                    self._fill_in(index, future)
                progress.tell(f"waiting for the executor, with {number} of {len(futures)} done")
        finally:
            for future in futures:
                future.cancel()
        task.remember([task.points[index] for index in indices])

    def close(self) -> None:
        """The executor is the user's."""

    def _fill_in(self, index: int, future: Any) -> None:
        point = self._task.points[index]
        try:
            vars(point).update(vars(future.result()[index]), order=point.order)
        except Exception as error:
            died = isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker"
            point.status, point.done = "crashed" if died else "error", True
            point.message, point.samples = message_of(error), []
        if not point.trace and point.status == "ok" and (stored := self._task.stored(point)):
            point.trace = stored.trace
        self._task.changed(point)


def _screen(each: Candidate, limit: float | None, changed: Callable[[Candidate], object]) -> None:
    measure([each], Budget(0, repeats=1))
    is_slow = limit and each.samples and each.samples[0] > limit
    each.is_done = False  # so that `changed` is told of its end, even if that run was its last
    measure([each], Budget(0, repeats=1 if is_slow else SCREENING_RUNS), changed=changed)


def _measured(
    cargo: bytes, group: Sequence[int], effort: Effort, _unique: bytes
) -> dict[int, Point]:
    """`_unique` keeps dask from answering with the result of an equal call."""
    job, settings, rules, timeout, known = unpacked(cargo)
    points = {index: Point(settings[index].labels) for index in group}
    task = Task(job, {index: settings[index] for index in group}, points, rules, timeout, known)
    with progress.told_to(lambda _: None), closing(Here(task)) as here:
        here.measure(group, effort)
    return points


@contextmanager
def failures_into(point: Point) -> Iterator[None]:
    try:
        yield
    except Stopped:
        raise
    except Exception as error:
        statuses = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
        point.status, point.message = next(statuses, "error"), message_of(error)
        point.samples, point.done = [], True
