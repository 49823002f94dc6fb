"""Which earlier commands a new one must wait for, because they touch the same bytes.

A command that reads waits for those that wrote, and one that writes also for those that read. Each
lane runs in order, so only its latest such command matters.
"""

from collections.abc import Sequence
from typing import Any

from lab.engine.commands import Lane
from lab.memory.store import Extent

_MOST_ENTRIES = 8  # for a lane in one memory; the oldest are joined, which can only add waits

Entry = tuple[int, int, int]  # start, end, and the command's number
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
            for memory, start, end in map(_located, extents):
                for table in tables:
                    for (lane, wrote), entries in table.get(memory, {}).items():
                        for low, high, number in reversed(entries) if wrote or is_write else ():
                            if low < end and start < high:
                                found[lane] = max(number, found.get(lane, number))
                                break
        return found

    def record(
        self, lane: Lane, reads: Sequence[Extent], writes: Sequence[Extent], is_kernel: bool
    ) -> None:
        table = self._siblings if is_kernel else self._earlier
        for is_write, extents in ((False, reads), (True, writes)):
            for memory, start, end in map(_located, extents):
                _enter(table, memory, (lane, is_write), (start, end, self.count))
        self.count += 1

    def close_task(self) -> None:
        for memory, lanes in self._siblings.items():
            for key, entries in lanes.items():
                for entry in entries:
                    _enter(self._earlier, memory, key, entry)
        self._siblings = {}

    def state(self) -> frozenset[Any]:
        """Between tasks, a value that can be hashed and passed to `restore`."""
        return frozenset(
            (memory, key, tuple((low, high, self.count - n) for low, high, n in entries))
            for memory, lanes in self._earlier.items()
            for key, entries in lanes.items()
        )

    def restore(self, state: frozenset[Any] = frozenset()) -> None:
        self._earlier, self._siblings = {}, {}
        for memory, key, entries in state:
            own = [(low, high, self.count - age) for low, high, age in entries]
            self._earlier.setdefault(memory, {})[key] = own


def _located(extent: Extent) -> tuple[int, int, int]:
    store, copy, start, end = extent
    if copy is None or copy.mode == "zero-copy":
        return id(store), start, end
    return id(copy.memory), start - copy.base, end - copy.base


def _enter(table: Table, memory: int, key: tuple[Lane, bool], entry: Entry) -> None:
    lanes, (start, end, _) = table.setdefault(memory, {}), entry
    entries = [old for old in lanes.get(key, ()) if old[0] < start or end < old[1]]
    if len(entries) == _MOST_ENTRIES:
        (a, b, _), (c, d, number) = entries[:2]
        entries[:2] = [(min(a, c), max(b, d), number)]
    lanes[key] = [*entries, entry]
