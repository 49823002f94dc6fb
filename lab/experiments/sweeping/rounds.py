"""Timing points in shuffled rounds, so that a machine's drift falls on all of them alike."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from lab.analysis.intervals import median_interval
from lab.experiments.sweeping.isolated import Crashed
from lab.records.errors import RunTimeout, Stopped, WrongResult, message_of
from lab.records.points import Point

_FEWEST, _USUAL, _MOST = 6, 10, 200
_TIGHT = 0.04  # the interval's width, as a fraction of the median
_STATUSES = {WrongResult: "wrong", RunTimeout: "timeout", Crashed: "crashed"}


class Effort(NamedTuple):
    repeats: int | None
    budget: float  # seconds of timed runs for each point
    seed: int
    interleaves: bool = True
    give_up: Mapping[str, float] = {}  # by problem, the seconds of a first run that is the last

    def is_enough(self, samples: list[float], problem: str = "") -> bool:
        count = len(samples)
        if count and samples[0] > self.give_up.get(problem, math.inf):
            return True
        if self.repeats or count < _FEWEST:
            return count >= (self.repeats or _FEWEST)
        middle, low, high = median_interval(samples)
        is_tight = count >= _USUAL and high - low <= _TIGHT * middle
        return is_tight or count >= _MOST or sum(samples) >= self.budget


def measure(
    bench: Any, points: Mapping[int, Point], known: Mapping[str, Point], effort: Effort
) -> Iterator[Point]:
    """Fill in the points, yielding each whenever it has changed. `known` are stored, by key."""
    shuffle = random.Random(effort.seed).sample
    order = shuffle(list(points), len(points))
    with _failures_into(Point({})):  # they recur below, where it is clear whose they are
        bench.build(order, set(known))
    for index in order:
        with _failures_into(point := points[index]):
            identity = bench.identify(index)
            vars(point).update(identity)
            if stored := known.get(point.key):
                own = {"labels": point.labels, "order": point.order, "problem": identity["problem"]}
                vars(point).update(vars(stored), samples=[*stored.samples], **own)
                point.done &= effort.is_enough(point.samples, point.problem)
            else:
                vars(point).update(bench.check(index))
        yield point
    for together in [order] if effort.interleaves else [[index] for index in order]:
        yield from _rounds(bench, {index: points[index] for index in together}, effort, shuffle)


def _rounds(
    bench: Any, points: Mapping[int, Point], effort: Effort, shuffle: Callable[..., list[int]]
) -> Iterator[Point]:
    while waiting := [index for index, point in points.items() if not point.done]:
        for index in shuffle(waiting, len(waiting)):
            with _failures_into(point := points[index]):
                if not effort.is_enough(point.samples, point.problem):
                    point.samples.append(bench.sample(index))
                if effort.is_enough(point.samples, point.problem):
                    point.trace, point.done = bench.finish(index), True
            yield point


@contextmanager
def _failures_into(point: Point) -> Iterator[None]:
    try:
        yield
    except Stopped:
        raise
    except Exception as error:
        statuses = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
        point.status, point.message = next(statuses, "error"), message_of(error)
        point.samples, point.done = [], True
