"""Which earlier commands a new one must wait for, because they touch the same bytes.

A command that reads waits for those that wrote, and one that writes also for those that read. Each
lane runs in order, so only its latest such command matters.
"""

from collections.abc import Sequence
from typing import Any

from lab.engine.commands import Lane
from lab.memory.store import Extent

_MOST_ENTRIES = 8  # for a lane in one memory; the oldest are joined, which can only add waits

Rectangle = tuple[int, int, int, int]  # start, end, pitch and width
Entry = tuple[Rectangle, int]  # with the command's number
Table = dict[int, dict[tuple[Lane, bool], list[Entry]]]  # by memory, then lane and "it wrote"


class Hazards:
    """The chunks of one task never wait for each other, so their kernels are tabled apart."""

    def __init__(self) -> None:
        self.count = 0  # of the commands so far, and so the number of the next
        self._earlier: Table = {}
        self._siblings: Table = {}

    def conflicts(
        self, reads: Sequence[Extent], writes: Sequence[Extent], is_kernel: bool
    ) -> dict[Lane, int]:
        """The latest command to wait for in each lane."""
        found: dict[Lane, int] = {}
        tables = [self._earlier] if is_kernel else [self._earlier, self._siblings]
        for is_write, extents in ((False, reads), (True, writes)):
            for memory, place in map(_located, extents):
                start, end, pitch, _ = place
                for table in tables:
                    for (lane, wrote), entries in table.get(memory, {}).items():
                        for old, number in reversed(entries) if wrote or is_write else ():
                            if (
                                old[0] < end
                                and start < old[1]
                                and (not (pitch or old[2]) or _share_columns(old, place))
                            ):
                                found[lane] = max(number, found.get(lane, number))
                                break
        return found

    def record(
        self, lane: Lane, reads: Sequence[Extent], writes: Sequence[Extent], is_kernel: bool
    ) -> None:
        table = self._siblings if is_kernel else self._earlier
        for is_write, extents in ((False, reads), (True, writes)):
            for memory, place in map(_located, extents):
                _enter(table, memory, (lane, is_write), place, self.count)
        self.count += 1

    def close_task(self) -> None:
        for memory, lanes in self._siblings.items():
            for key, entries in lanes.items():
                for entry in entries:
                    _enter(self._earlier, memory, key, *entry)
        self._siblings = {}

    def state(self) -> frozenset[Any]:
        """Between tasks, a value that can be hashed and passed to `restore`."""
        return frozenset(
            (memory, key, tuple((place, self.count - n) for place, n in entries))
            for memory, lanes in self._earlier.items()
            for key, entries in lanes.items()
        )

    def restore(self, state: frozenset[Any] = frozenset()) -> None:
        self._earlier, self._siblings = {}, {}
        for memory, key, entries in state:
            own = [(place, self.count - age) for place, age in entries]
            self._earlier.setdefault(memory, {})[key] = own


def _located(extent: Extent) -> tuple[int, Rectangle]:
    store, copy, start, end, pitch, width = extent
    if copy is None or copy.mode == "zero-copy":
        return id(store), (start, end, pitch, width)
    return id(copy.memory), (start - copy.base, end - copy.base, pitch, width)


def _share_columns(one: Rectangle, other: Rectangle) -> bool:
    """Whether two boxes whose hulls overlap may meet. One of them is a rectangle."""
    pitch = one[2] or other[2]
    ours, theirs = (width or end - start for start, end, _, width in (one, other))
    distance = (other[0] - one[0]) % pitch
    return other[2] not in (0, pitch) or distance < ours or pitch - distance < theirs


def _enter(
    table: Table, memory: int, key: tuple[Lane, bool], place: Rectangle, number: int
) -> None:
    lanes, (start, end, pitch, _) = table.setdefault(memory, {}), place
    entries = [
        (old, own)
        for old, own in lanes.get(key, ())
        if (old != place if pitch else old[0] < start or end < old[1])
    ]
    if len(entries) == _MOST_ENTRIES:
        (one, _), (other, later) = entries[:2]
        entries[:2] = [(_around(one, other), later)]
    lanes[key] = [*entries, (place, number)]


def _around(one: Rectangle, other: Rectangle) -> Rectangle:
    """A box that holds both: a rectangle, if they are columns of the same rows."""
    start, end, pitch = min(one[0], other[0]), max(one[1], other[1]), one[2]
    if pitch and pitch == other[2]:
        width = max((own[0] - start) % pitch + own[3] for own in (one, other))
        if width < pitch:
            return start, end, pitch, width
    return start, end, 0, 0
