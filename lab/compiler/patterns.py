"""A pattern: the bytes of an array that a run of work-groups along one axis may touch.

It is worked out once for a launch, so that a chunk costs a few multiplications.
"""

from collections.abc import Iterable, Iterator
from itertools import combinations_with_replacement, product
from typing import NamedTuple

from lab.compiler.budget import affords
from lab.compiler.linear import Number
from lab.records.boxes import Box, hull_of

Interval = tuple[int, int]  # from a start up to an end

_MOST_APART = 24  # patterns of one array; any more are joined by slope alone


class Pattern(NamedTuple):
    """Group g touches bytes slope·g + low to slope·g + high, but none outside `within`.

    That is repeated in `rows` rows, `pitch` bytes apart, and all of it lies in `hull`.
    """

    groups: Interval  # that do so
    slope: Number
    low: Number
    high: Number
    within: Interval
    hull: Interval
    pitch: int = 0
    rows: int = 1

    @classmethod
    def fixed(cls, span: Interval, groups: int) -> "Pattern":
        return cls((0, groups), 0, *span, span, span)

    def boxes(self, first: int, end: int) -> list[Box]:
        """What groups `first` to `end` touch."""
        if first >= self.groups[1] or end <= self.groups[0] or first >= end:
            return []
        groups, slope, low, high, (least, most), hull, pitch, rows = self
        first, last = max(first, groups[0]), min(end, groups[1]) - 1
        if slope < 0:
            first, last = last, first
        start, stop = -((-slope * first - low) // 1), (slope * last + high) // 1
        if rows == 1:  # the usual case, quickly
            start, stop = max(start, least, hull[0]), min(stop, most, hull[1])
            return [Box(start, stop)] if start < stop else []
        start, stop = max(start, least), min(stop, most)
        return Box.of_rows(start, stop - start, pitch, rows).clipped(*hull) if start < stop else []

    def moved(self, by: int) -> "Pattern":
        within, hull = ((start + by, end + by) for start, end in (self.within, self.hull))
        return self._replace(low=self.low + by, high=self.high + by, within=within, hull=hull)

    def unstrided(self) -> "Pattern":
        """The pattern widened to take in the gaps between its rows."""
        more = self.pitch * (self.rows - 1)
        within = self.within[0], self.within[1] + more
        return self._replace(high=self.high + more, within=within, pitch=0, rows=1)

    def inside(self, size: int, unit: int) -> "Pattern":
        """Widened to whole units, and cut to an array of that size."""

        def outward(start: Number, end: Number) -> Interval:
            return start // unit * unit, -(-end // unit) * unit

        low, high = outward(self.low, self.high)
        floor, ceiling = outward(*self.hull)
        hull = max(floor, 0), min(ceiling, size)
        return self._replace(low=low, high=high, within=outward(*self.within), hull=hull)


def around(one: Interval, other: Interval) -> Interval:
    return min(one[0], other[0]), max(one[1], other[1])


def reach_of(patterns: Iterable[Pattern], groups: int) -> Interval:
    """The hull of what a whole launch of so many groups may touch."""
    return hull_of(box for each in patterns for box in each.boxes(0, groups))[:2]


def joined(patterns: Iterable[Pattern]) -> list[Pattern]:
    """Fewer patterns that cover them all, such as one for the five reads of a stencil."""
    distinct = [each for each in dict.fromkeys(patterns) if each.hull[0] < each.hull[1]]
    found = _joined(distinct, is_exact=True)
    return found if len(found) <= _MOST_APART else _joined(found, is_exact=False)


def _joined(patterns: list[Pattern], is_exact: bool) -> list[Pattern]:
    def kind(pattern: Pattern) -> tuple[Number, ...]:
        return pattern.slope, pattern.pitch, pattern.rows, *(pattern.groups if is_exact else ())

    found: list[Pattern] = []
    for new in sorted(patterns, key=lambda each: (kind(each), each.low)):
        if found and kind(old := found[-1]) == kind(new) and (new.low <= old.high or not is_exact):
            found[-1] = old._replace(
                groups=around(old.groups, new.groups),
                high=max(old.high, new.high),
                within=around(old.within, new.within),
                hull=around(old.hull, new.hull),
            )
        else:
            found.append(new)
    return found


def any_collide(writes: list[Pattern], reads: list[Pattern] | None = None) -> bool:
    """Whether a piece of the range may write what another reads or, with no `reads`, writes."""
    pairs = combinations_with_replacement(writes, 2) if reads is None else product(writes, reads)
    return any(_collide(one, other) or _collide(other, one) for one, other in pairs)


def _collide(before: Pattern, after: Pattern) -> bool:
    """Whether for some cut c, `before` for the groups below c meets `after` for those from c on."""
    if before.hull[0] >= after.hull[1] or after.hull[0] >= before.hull[1]:
        return False
    if before.pitch and after.pitch and before.pitch != after.pitch:
        before, after = before.unstrided(), after.unstrided()
    shifts: Iterable[int] = [0]
    if pitch := before.pitch or after.pitch:  # how far `after` may lie from its first row
        least = max((before.within[0] - after.within[1]) // pitch + 1, 1 - before.rows)
        most = min(-((after.within[0] - before.within[1]) // pitch), after.rows)
        shifts = range(least * pitch, most * pitch, pitch)
    for shift in shifts:
        if not affords(3):
            return True
        starts, ends = zip(_edges(before, True, 0), _edges(after, False, shift), strict=True)
        first, last = before.groups[0] + 1, after.groups[1] - 1
        # Each start must lie below each end, and each of those is a linear inequality in c.
        for (a, b), (c, d) in product(_flat(starts), _flat(ends)):
            factor, room = a - c, d - b - 1
            if factor > 0:
                last = min(last, room // factor)
            elif factor < 0:
                first = max(first, -(room // -factor))
            elif room < 0:
                last = -1
        if first <= last:
            return True
    return False


Line = tuple[Number, Number]  # a slope in the cut, and a constant


def _edges(pattern: Pattern, is_below: bool, shift: int) -> tuple[list[Line], list[Line]]:
    """Lines whose greatest is where the groups on one side of a cut start, and least they end."""
    slope, (first, end) = pattern.slope, pattern.groups
    firsts: list[Line] = [(0, slope * first), *([] if is_below else [(slope, 0)])]
    lasts: list[Line] = [(0, slope * (end - 1)), *([(slope, -slope)] if is_below else [])]
    lows, highs = (firsts, lasts) if slope >= 0 else (lasts, firsts)
    starts = [(0, pattern.within[0] + shift), *((a, b + pattern.low + shift) for a, b in lows)]
    ends = [(0, pattern.within[1] + shift), *((a, b + pattern.high + shift) for a, b in highs)]
    return starts, ends


def _flat(lists: Iterable[list[Line]]) -> Iterator[Line]:
    return (line for lines in lists for line in lines)
