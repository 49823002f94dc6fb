"""Sets of bytes, kept as sorted half-open ranges."""

from bisect import bisect_left, bisect_right


class Ranges:
    """Its edges alternate start, end: a byte is in the set if an odd number lie at or before it."""

    __slots__ = ("_edges",)

    def __init__(self, end: int = 0) -> None:
        self._edges = [0, end] if end else []

    @property
    def edges(self) -> tuple[int, ...]:
        return tuple(self._edges)

    @edges.setter
    def edges(self, edges: tuple[int, ...]) -> None:
        self._edges = list(edges)

    def add(self, start: int, end: int) -> None:
        self._paint(start, end, inside=True)

    def remove(self, start: int, end: int) -> None:
        self._paint(start, end, inside=False)

    def gaps(self, start: int, end: int) -> list[tuple[int, int]]:
        """The parts of a range that are not in the set."""
        return self._parts(start, end, inside=False)

    def within(self, start: int, end: int) -> list[tuple[int, int]]:
        """The parts of a range that are in the set."""
        return self._parts(start, end, inside=True)

    def _parts(self, start: int, end: int, inside: bool) -> list[tuple[int, int]]:
        if start >= end:
            return []
        first, last = bisect_right(self._edges, start), bisect_left(self._edges, end)
        edges = [start, *self._edges[first:last], end][(first + inside) % 2 :]
        return list(zip(edges[::2], edges[1::2], strict=False))

    def _paint(self, start: int, end: int, inside: bool) -> None:
        if start < end:
            first, last = bisect_left(self._edges, start), bisect_right(self._edges, end)
            opening = [] if first % 2 == inside else [start]
            closing = [] if last % 2 == inside else [end]
            self._edges[first:last] = opening + closing
