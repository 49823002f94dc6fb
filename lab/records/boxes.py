"""Boxes of bytes, and sets of them."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOST_IN_A_ROW = 4  # spans, for `_from_edges` to find their pitch
_MANY_EDGES = 16  # from which it pays to look for a rectangle


class Box(NamedTuple):
    """A plain span of bytes, or equal rows at a fixed distance, as a matrix's columns are.

    With a pitch, it has rows of `width` bytes, of which the first begins at `start` and the last
    ends at `end`.
    """

    start: int
    end: int
    pitch: int = 0
    width: int = 0

    @classmethod
    def of_rows(cls, start: int, width: int, pitch: int, rows: int) -> "Box":
        end = start + pitch * (rows - 1) + width
        return cls(start, end, pitch, width) if rows > 1 and width < pitch else cls(start, end)

    @property
    def rows(self) -> int:
        return (self.end - self.start) // self.pitch + 1 if self.pitch else 1

    @property
    def size(self) -> int:
        return self.rows * self.width if self.pitch else self.end - self.start

    def spans(self) -> Iterator["Box"]:
        """Each row by itself."""
        start, end, pitch, width = self
        return (Box(at, at + width) for at in range(start, end, pitch)) if pitch else iter([self])

    def clipped(self, low: int, high: int) -> list["Box"]:
        """The part that lies from `low` to `high`."""
        start, end, pitch, width = self
        if not pitch:
            start, end = max(start, low), min(end, high)
            return [Box(start, end)] if start < end else []
        # Where the first and the last of the rows that stay whole begin.
        first = start - min((start - low) // pitch, 0) * pitch
        last = end - width + min((high - end) // pitch, 0) * pitch
        found = [Box.of_rows(first, width, pitch, (last - first) // pitch + 1)] * (first <= last)
        for cut in sorted({first - pitch, last + pitch}):
            found += Box(cut, cut + width).clipped(low, high) if start <= cut < end else []
        return found


def hull_of(boxes: Iterable[Box]) -> Box:
    starts, ends, *_ = zip(*(list(boxes) or [Box(0, 0)]), strict=True)
    return Box(min(starts), max(ends))


class Ranges:
    """A set of bytes that never changes, kept as edges that alternate between a start and an end.

    A byte is in the set if an odd number of edges lie at or before it.
    """

    __slots__ = ("_hash", "edges")

    def __init__(self, edges: Iterable[int] = ()) -> None:
        self.edges, self._hash = tuple(edges), 0

    @classmethod
    def of(cls, boxes: Iterable[Box]) -> "Ranges":
        ranges, spans = cls(), list[int]()
        for box in sorted(boxes):
            if box.pitch:
                ranges = ranges.plus(box)
            elif spans and box.start <= spans[-1]:
                spans[-1] = max(spans[-1], box.end)
            elif box.start < box.end:
                spans += box[:2]
        return ranges._with(np.logical_or, np.array(spans, int)) if ranges.edges else cls(spans)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ranges) and self.edges == other.edges

    def __hash__(self) -> int:
        self._hash = self._hash or hash(self.edges)
        return self._hash

    @property
    def size(self) -> int:
        return sum(self.edges[1::2]) - sum(self.edges[::2])

    def plus(self, box: Box) -> "Ranges":
        return self._with(np.logical_or, _edges_of(box)) if box.pitch else self._painted(box, True)

    def minus(self, box: Box) -> "Ranges":
        if not self.edges:
            return self
        return self._with(np.greater, _edges_of(box)) if box.pitch else self._painted(box, False)

    def gaps(self, box: Box) -> list[Box]:
        """The parts of a box that are not in the set."""
        return self._parts(box, inside=False)

    def within(self, box: Box) -> list[Box]:
        """The parts of a box that are in the set."""
        return self._parts(box, inside=True)

    def _parts(self, box: Box, inside: bool) -> list[Box]:
        start, end, pitch, _ = box
        if start >= end:
            return []
        first, last = bisect_right(self.edges, start), bisect_left(self.edges, end)
        if first == last:
            return [box] if first % 2 == inside else []
        if pitch:
            return _from_edges(self._kept(np.logical_and if inside else np.less, _edges_of(box)))
        edges = [start, *self.edges[first:last], end][(first + inside) % 2 :]
        if len(edges) >= _MANY_EDGES:
            return _from_edges(np.array(edges[: len(edges) // 2 * 2]))
        return list(map(Box, edges[::2], edges[1::2]))

    def _painted(self, box: Box, inside: bool) -> "Ranges":
        start, end, edges = box.start, box.end, self.edges
        if start >= end:
            return self
        first, last = bisect_left(edges, start), bisect_right(edges, end)
        new = (start,) * (first % 2 != inside) + (end,) * (last % 2 != inside)
        return Ranges(edges[:first] + new + edges[last:])

    def _with(self, keeps: Callable[[Any, Any], Any], edges: NDArray[np.int64]) -> "Ranges":
        return Ranges(self._kept(keeps, edges).tolist())

    def _kept(self, keeps: Callable[[Any, Any], Any], edges: NDArray[np.int64]) -> NDArray[Any]:
        """The edges of the bytes for which `keeps(is in the set, is between those edges)`."""
        both = np.array(self.edges, np.int64), edges
        points = np.sort(np.concatenate(both), kind="stable")
        is_kept = keeps(*(np.searchsorted(each, points, "right") % 2 for each in both))
        return np.asarray(points[np.diff(is_kept, prepend=False)])


def _edges_of(box: Box) -> NDArray[np.int64]:
    """The start and the end of each row, in order."""
    starts = np.arange(box.start, box.end, box.pitch)
    return (starts[:, None] + [0, box.width]).ravel().astype(np.int64, copy=False)


def _from_edges(edges: NDArray[np.int64]) -> list[Box]:
    """The spans between alternate edges, as few boxes."""
    starts, widths = edges[::2], edges[1::2] - edges[::2]
    if len(starts) < 2:
        return [Box(*edges.tolist())] if len(starts) else []
    middle = (len(starts) - 1) // 2
    guesses = (starts[middle + 1 :][:_MOST_IN_A_ROW] - starts[middle]).tolist()
    pitch = max(guesses, key=lambda each: np.isin(starts + each, starts, assume_unique=True).sum())
    order = np.lexsort((starts, widths, starts % pitch))
    starts, widths = starts[order], widths[order]
    breaks = np.flatnonzero((np.diff(starts) != pitch) | (np.diff(widths) != 0)) + 1
    return sorted(
        Box.of_rows(int(starts[first]), int(widths[first]), pitch, end - first)
        for first, end in pairwise([0, *breaks.tolist(), len(starts)])
    )
