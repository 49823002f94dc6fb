"""The one way to time candidates against each other.

They take turns in shuffled rounds, so that a machine's drift falls on all of them alike. A
candidate sits out once more runs would not change what is said of it:

1. Its verdict is clear, and it has had ten runs, or three and a third of its budget. Six runs are
   enough for a clear loser, whose fastest run took 1.5 times the best median.
2. It has spent its budget, and has had six runs.
3. It has taken a second, and two of its rivals are each four times as fast. It gets no verdict.

The verdict is clear if a rival beats it by the margin at the very least, or if it is the same as
each rival that none beats so. With a baseline, only the verdict against that counts. Alone, its
median must be known within the margin.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from time import perf_counter, process_time
from typing import NamedTuple

import numpy as np
import psutil

from lab.analysis.verdict import (
    CLEARLY_SLOW,
    FEWEST_RUNS,
    MARGIN,
    Speedup,
    Timing,
    leaders,
)
from lab.devices.guard import checkpoint, overlaps_so_far
from lab.records import progress
from lab.records.trace import OVERLAPPED
from lab.records.units import format_seconds

FAR_SLOWER = 4
_USUAL_RUNS, _LONG_SECONDS = 10, 1.0
_BUSY = 0.2  # of the cores
_SHORTEST_WATCH_SECONDS = 0.1  # the system counts its time in ticks of 10 ms
_NOISY = 1.25  # the upper quartile over the lower


class Budget(NamedTuple):
    """What each candidate may have. With `repeats`, it gets exactly so many runs."""

    seconds: float
    repeats: int | None = None
    fewest: int = 6
    most: int = 200


@dataclass(eq=False)
class Candidate:
    """run: makes one timed run and returns its seconds, or None if it has failed for good.
    group: only candidates of one group are rivals.
    spent: the seconds that its runs have cost, with all that is done between them.
    is_done: it needs no more runs, unless its rivals' next ones put that in doubt.
    """

    name: str
    run: Callable[[], float | None]
    samples: list[float] = field(default_factory=list)
    group: Hashable = None
    is_done: bool = False
    has_failed: bool = False
    spent: float = 0.0


def measure(
    candidates: Sequence[Candidate],
    budget: Budget,
    baseline: Candidate | None = None,
    seed: int = 0,
    changed: Callable[[Candidate], object] = lambda _: None,
) -> None:
    """Add to the candidates' samples. `changed` is told when one has a new sample, or is done."""
    shuffled = random.Random(seed).sample
    while True:
        alive = [each for each in candidates if not each.has_failed]
        waiting = set(_waiting(alive, budget, baseline))
        for each in alive:
            was_done, each.is_done = each.is_done, each not in waiting
            if each.is_done and not was_done:
                changed(each)
        if not waiting:
            return
        count = len(alive) - len(waiting)
        for each in shuffled([each for each in alive if each in waiting], len(waiting)):
            checkpoint()
            done = f", with {count} of {len(alive)} done" * (count > 0)
            progress.tell(f"timing {each.name} (run {len(each.samples) + 1}){done}")
            start, seconds = perf_counter(), each.run()
            if seconds is None:
                each.has_failed = True
            else:  # the first run's warm-up is paid only once, and so is not counted
                each.spent += max(seconds, (perf_counter() - start) * bool(each.samples))
                each.samples.append(seconds)
            changed(each)


def _waiting(
    candidates: Sequence[Candidate], budget: Budget, baseline: Candidate | None
) -> Iterator[Candidate]:
    groups = defaultdict[Hashable, dict[Candidate, Timing]](dict)
    for each in candidates:
        if not each.samples or len(each.samples) < (budget.repeats or 0):
            yield each
        elif not budget.repeats:
            groups[each.group][each] = Timing.of(each.samples)
    for timings in groups.values():
        best, second, *_ = [*sorted(each.median for each in timings.values()), inf]
        timings = {
            each: own
            for each, own in timings.items()
            if baseline or own.low <= FAR_SLOWER * second or each.spent < _LONG_SECONDS
        }
        clear = _clear_against(baseline, timings) if baseline in timings else _clear(timings)
        for each in timings:
            is_loser = not baseline and min(each.samples) > CLEARLY_SLOW * best
            if not _has_enough(each, budget, each in clear, is_loser):
                yield each


def _has_enough(each: Candidate, budget: Budget, is_clear: bool, is_loser: bool) -> bool:
    runs, spent = len(each.samples), each.spent
    if runs >= budget.most or (spent >= budget.seconds and runs >= budget.fewest):
        return True
    is_ample = spent >= budget.seconds / 3 or runs >= (budget.fewest if is_loser else _USUAL_RUNS)
    return is_clear and is_ample and runs >= FEWEST_RUNS


def _clear(timings: Mapping[Candidate, Timing]) -> set[Candidate]:
    if len(timings) == 1:
        return {each for each, own in timings.items() if own.high - own.low <= MARGIN * own.median}
    front = leaders(timings.values())
    beaten = {e for e, own in timings.items() if any(_is_far_behind(own, o) for o in front)}
    ahead = [own for each, own in timings.items() if each not in beaten]
    return beaten | {
        each
        for each, own in timings.items()
        if all(Speedup.between(own, other).is_same for other in ahead if other is not own)
    }


def _clear_against(baseline: Candidate, timings: Mapping[Candidate, Timing]) -> set[Candidate]:
    base, others = timings[baseline], {e: own for e, own in timings.items() if e is not baseline}
    clear = {
        each
        for each, own in others.items()
        if _is_far_behind(own, base)
        or _is_far_behind(base, own)
        or Speedup.between(base, own).is_same
    }
    return clear | {baseline} if clear == others.keys() else clear


def _is_far_behind(own: Timing, rival: Timing) -> bool:
    """It asks more than the verdict does, since one of many looks would soon be a lucky one."""
    return Speedup.between(own, rival).low > 1 + MARGIN


class LoadWatch:
    """Watches for other programs and for the lab's other threads, from when it is made."""

    def __init__(self) -> None:
        self._start, self._others = perf_counter(), _others_seconds()
        self._overlaps = overlaps_so_far()

    def caveats(self, is_overlap_told: bool = False) -> Iterator[str]:
        if overlaps_so_far() > self._overlaps and not is_overlap_told:
            yield OVERLAPPED
        seconds = perf_counter() - self._start
        part = (_others_seconds() - self._others) / seconds / (psutil.cpu_count() or 1)
        if seconds > _SHORTEST_WATCH_SECONDS and part > _BUSY:
            yield f"The machine was busy: other programs took {min(part, 1):.0%} of its cores."


def _others_seconds() -> float:
    times = psutil.cpu_times()
    busy = sum(getattr(times, name, 0.0) for name in ("user", "nice", "system", "steal"))
    return float(busy) - process_time()


def noisy(samples: Mapping[str, Sequence[float]]) -> Iterator[str]:
    """`samples` are seconds, by the name of what was timed."""
    ranges = [
        f"{name} took {format_seconds(min(own))} to {format_seconds(max(own))}"
        for name, own in samples.items()
        if np.quantile(own, 0.75) > _NOISY * np.quantile(own, 0.25)
    ]
    if ranges:
        yield f"The timings are noisy: {', '.join(ranges)}."
