"""Sets of bytes, kept as sorted half-open ranges. They take and give boxes."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.records.boxes import Box, edges_of, from_edges

_MANY_EDGES = 16  # from which it pays to look for a rectangle


class Ranges:
    """A set of bytes, kept as edges that alternate between a start and an end.

    A byte is in the set if an odd number of edges lie at or before it.
    """

    __slots__ = ("_edges",)

    def __init__(self, end: int = 0) -> None:
        self._edges = [0, end] if end else []

    @property
    def edges(self) -> tuple[int, ...]:
        return tuple(self._edges)

    @edges.setter
    def edges(self, edges: tuple[int, ...]) -> None:
        self._edges = list(edges)

    def add(self, start: int, end: int, pitch: int = 0, width: int = 0) -> None:
        if pitch:
            self._edges = self._with_rows(np.logical_or, start, end, pitch, width).tolist()
        else:
            self._paint(start, end, inside=True)

    def remove(self, start: int, end: int, pitch: int = 0, width: int = 0) -> None:
        if pitch:
            self._edges = self._with_rows(np.greater, start, end, pitch, width).tolist()
        else:
            self._paint(start, end, inside=False)

    def gaps(self, start: int, end: int, pitch: int = 0, width: int = 0) -> list[Box]:
        """The parts of a box that are not in the set."""
        return self._parts(start, end, pitch, width, inside=False)

    def within(self, start: int, end: int, pitch: int = 0, width: int = 0) -> list[Box]:
        """The parts of a box that are in the set."""
        return self._parts(start, end, pitch, width, inside=True)

    def _parts(self, start: int, end: int, pitch: int, width: int, inside: bool) -> list[Box]:
        if start >= end:
            return []
        first, last = bisect_right(self._edges, start), bisect_left(self._edges, end)
        if first == last:
            box = (start, end, pitch, width) if pitch else (start, end)
            return [box] if first % 2 == inside else []
        if pitch:
            keeps = np.logical_and if inside else np.less
            return from_edges(self._with_rows(keeps, start, end, pitch, width))
        edges = [start, *self._edges[first:last], end][(first + inside) % 2 :]
        if len(edges) >= _MANY_EDGES:
            return from_edges(np.array(edges[: len(edges) // 2 * 2]))
        return list(zip(edges[::2], edges[1::2], strict=False))

    def _paint(self, start: int, end: int, inside: bool) -> None:
        if start < end:
            first, last = bisect_left(self._edges, start), bisect_right(self._edges, end)
            opening = [] if first % 2 == inside else [start]
            closing = [] if last % 2 == inside else [end]
            self._edges[first:last] = opening + closing

    def _with_rows(self, keeps: Callable[[Any, Any], Any], *box: int) -> NDArray[np.int64]:
        """The edges of the bytes for which `keeps(is in the set, is in the box)` is true."""
        both = np.array(self._edges, np.int64), edges_of(*box)
        points = np.sort(np.concatenate(both), kind="stable")
        is_kept = keeps(*(np.searchsorted(each, points, "right") % 2 for each in both))
        found: NDArray[np.int64] = points[np.diff(is_kept, prepend=False)]
        return found
