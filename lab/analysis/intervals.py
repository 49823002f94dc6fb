"""How well a set of timings pins down their median, and whether it differs from another's.

The runs of one measurement share a process and a minute, so they agree better than two measurements
of the same code do. One slow measurement is therefore only a suspicion. It is a slowdown if two
more are slow too, by more than those measurements differ from each other.
"""

import math
from collections.abc import Sequence
from functools import cache
from statistics import median
from typing import NamedTuple

_LEAST_CHANGE = 1.03  # a machine drifts by this much between two measurements
_FEWEST_RUNS = 3

Timing = tuple[float, float, float, int]  # a median, its interval, and the number of runs
Samples = Sequence[float]

MEASUREMENTS = 3  # that must all be slow
_LEAST_DRIFT = 0.05  # between two measurements. The baseline may have been a lucky one
_LEAST_DRIFT_OF_ONE_RUN = 0.10
_MOST_DRIFT = 0.25  # so that noise cannot excuse any slowdown at all


class Speedup(NamedTuple):
    """The ratio of two medians, between the ratios of their intervals' far ends.

    It reads as "2.1× faster", as "1.3× slower", or as "the same, within the noise".
    """

    ratio: float
    low: float
    high: float

    @classmethod
    def between(cls, before: Timing, after: Timing) -> "Speedup":
        """Under three runs show nothing of their noise, so the interval then has no bounds."""
        if min(before[3], after[3]) < _FEWEST_RUNS:
            return cls(before[0] / after[0], 0, math.inf)
        return cls(before[0] / after[0], before[1] / after[2], before[2] / after[1])

    @classmethod
    def of(cls, before: Sequence[float], after: Sequence[float]) -> "Speedup":
        return cls.between(*((*median_interval(each), len(each)) for each in (before, after)))

    @property
    def is_faster(self) -> bool:
        return bool(self.low > 1 and self.ratio > _LEAST_CHANGE)

    @property
    def is_slower(self) -> bool:
        return bool(self.high < 1 and self.ratio < 1 / _LEAST_CHANGE)

    def than(self, other: str) -> str:
        """Words to follow "is", such as "2.1× faster than the CPU"."""
        factor = max(self.ratio, 1 / self.ratio)
        words = f"{factor:.{1 + (factor < 1.5)}f}× {'faster' if self.ratio > 1 else 'slower'}"
        words += f" than {other}" * bool(other)
        if self.is_faster or self.is_slower:
            return words
        if math.isinf(self.high):
            return f"{words}, in too few runs to be sure"
        if factor > 1.25:  # to call that the same would claim too much
            return f"perhaps {words}, but the timings are too noisy to say"
        return f"the same{f' as {other}' * bool(other)}, within the noise"

    def __str__(self) -> str:
        return self.than("")


def median_interval(samples: Sequence[float]) -> tuple[float, float, float]:
    """The median and its 95% interval, from ranks alone, since timings are far from normal.

    Under six samples no such interval exists, and the fastest and slowest stand in.
    """
    if not samples:
        return math.nan, math.nan, math.nan
    ordered, rank = sorted(samples), _outer_rank(len(samples))
    return median(ordered), ordered[rank], ordered[-1 - rank]


@cache
def _outer_rank(count: int) -> int:
    """How many samples can be left off each end, with at most 2.5% of missing the median there."""
    rank, ways = 0, 1 + count
    while 40 * ways <= 2**count:
        rank += 1
        ways += math.comb(count, rank + 1)
    return rank


def seems_slower(baseline: Samples, measurements: Sequence[Samples], tolerance: float) -> bool:
    """Whether the measurements so far all point to a slowdown."""
    # Other programs only ever add time, so a true slowdown shows in the fastest runs too.
    ratios = sorted(
        min(median(each) / median(baseline), min(each) / min(baseline)) for each in measurements
    )
    is_single = min(map(len, [baseline, *measurements])) < 3
    drift = _LEAST_DRIFT_OF_ONE_RUN if is_single else _LEAST_DRIFT
    if len(ratios) >= MEASUREMENTS:
        drift = min(max(drift, ratios[1] / ratios[0] - 1), _MOST_DRIFT)
    return ratios[0] > 1 + tolerance + drift
