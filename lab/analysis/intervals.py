"""How well a set of timings pins down their median."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import median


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
