"""The one verdict on two timings: faster, slower, the same within a margin, or unknown.

Each timing is a median with its 95% interval. Their ratio lies between the ratios of the intervals'
far ends. With a margin of 5%, a ratio of 1.3 (1.2 to 1.4) is faster, 1.01 (0.98 to 1.04) is the
same, and 1.3 (0.9 to 1.8) is unknown. Unknown has no cause, and does not mean "no gain".
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from statistics import median
from typing import NamedTuple, Protocol, TypeVar

MARGIN = 0.05
CLEARLY_SLOW = 1.5  # times the best median: what takes so long is not worth many more runs
FEWEST_RUNS = 3  # fewer show nothing of their noise
# The range of so few runs often misses the true median, so each end moves out by a part of it.
_WIDENING = {3: 0.5, 4: 0.15}
_SHORTEST_SECONDS = 1e-9


class _Timed(Protocol):
    @property
    def wall(self) -> float: ...


_Run = TypeVar("_Run", bound=_Timed)


def median_run(runs: Sequence[_Run]) -> _Run:
    """Of two in the middle, the faster."""
    return sorted(runs, key=lambda run: run.wall)[(len(runs) - 1) // 2]


class Timing(NamedTuple):
    """A median and its 95% interval, from ranks alone, since timings are far from normal.

    Under six runs no such interval exists, and the fastest and slowest stand in.
    """

    median: float
    low: float
    high: float
    runs: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        if not samples:
            return cls(math.nan, math.nan, math.nan, 0)
        ordered, rank = sorted(samples), _outer_rank(len(samples))
        return cls(median(ordered), ordered[rank], ordered[-1 - rank], len(samples))

    @property
    def bounds(self) -> tuple[float, float]:
        """Where the true median can be taken to lie."""
        if self.runs < FEWEST_RUNS:
            return 0.0, math.inf
        low, high = max(self.low, _SHORTEST_SECONDS), max(self.high, _SHORTEST_SECONDS)
        factor = (high / low) ** _WIDENING.get(self.runs, 0)
        return low / factor, high * factor


class Speedup(NamedTuple):
    """How many times faster one thing is than another: `ratio`, between `low` and `high`.

    Exactly one of `is_faster`, `is_slower`, `is_same` and `is_unknown` is true.
    runs: how many the less measured of the two had.
    """

    ratio: float
    low: float
    high: float
    runs: int
    margin: float = MARGIN

    @classmethod
    def between(cls, before: Timing, after: Timing, margin: float = MARGIN) -> "Speedup":
        ratio = max(before.median, _SHORTEST_SECONDS) / max(after.median, _SHORTEST_SECONDS)
        if (runs := min(before.runs, after.runs)) < FEWEST_RUNS:
            return cls(ratio, 0.0, math.inf, runs, margin)
        (least, most), (own_least, own_most) = before.bounds, after.bounds
        return cls(ratio, least / own_most, most / own_least, runs, margin)

    @classmethod
    def of(cls, before: Sequence[float], after: Sequence[float]) -> "Speedup":
        return cls.between(Timing.of(before), Timing.of(after))

    @property
    def is_faster(self) -> bool:
        return bool(self.low > 1 and self.ratio > 1 + self.margin)

    @property
    def is_slower(self) -> bool:
        return bool(self.high < 1 and 1 / self.ratio > 1 + self.margin)

    @property
    def is_same(self) -> bool:
        return bool(self.low * (1 + self.margin) >= 1 and self.high <= 1 + self.margin)

    @property
    def is_unknown(self) -> bool:
        return not (self.is_faster or self.is_slower or self.is_same)

    def than(self, other: str) -> str:
        """Words to follow "is", such as "2.1× faster than the CPU"."""
        than = f" than {other}" * bool(other)
        if self.is_same:
            return f"the same{f' as {other}' * bool(other)}, within {100 * self.margin:g}%"
        if not self.is_unknown:
            return _in_words(self.ratio) + than
        why = f"the timings allow anything from {_in_words(self.low)} to {_in_words(self.high)}"
        if self.runs < FEWEST_RUNS:
            why = f"{'one run is' if self.runs == 1 else 'two runs are'} too few to say"
        way, over = "faster or slower", f"over {100 * self.margin:g}%"
        if self.low > 1 or self.high < 1:  # only the size of the difference is in doubt
            way = f"{over} {'faster' if self.low > 1 else 'slower'}"
        return f"not known to be {way}{than} ({why})"

    def remark(self, *, faster: str = "", slower: str = "", same: str = "") -> str:
        """The words for its outcome, as a conclusion to draw. From unknown there is none."""
        return faster * self.is_faster + slower * self.is_slower + same * self.is_same

    def __str__(self) -> str:
        return self.than("")


def leaders(timings: Iterable[Timing]) -> list[Timing]:
    """Those that none beats in both median and upper bound. Whatever any beats, one of these does.

    So a noisy best point cannot hide that steadier ones are clearly faster than some other.
    """
    found: list[Timing] = []
    for each in sorted(timings):
        if not found or each.bounds[1] < found[-1].bounds[1]:
            found.append(each)
    return found


def is_beaten(timing: Timing, rivals: Iterable[Timing]) -> bool:
    return any(Speedup.between(timing, rival).is_faster for rival in rivals)


def _in_words(ratio: float) -> str:
    factor = max(ratio, 1 / ratio) if ratio else math.inf
    return f"{factor:.{1 + (factor < 1.5)}f}× {'faster' if ratio > 1 else 'slower'}"


@cache
def _outer_rank(count: int) -> int:
    """How many samples can be left off each end, with at most 2.5% of missing the median there."""
    rank, ways = 0, 1 + count
    while 40 * ways <= 2**count:
        rank += 1
        ways += math.comb(count, rank + 1)
    return rank
