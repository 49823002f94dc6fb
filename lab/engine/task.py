"""A task: a kernel, its range, and the bytes of each array that a piece of the range touches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from lab.jobs.arguments import ArrayArgument
from lab.jobs.binding import Binding
from lab.memory.ranges import Ranges
from lab.memory.store import Store

Spans = Sequence[tuple[int, int]]


class Footprint(NamedTuple):
    """What one chunk touches of one array, as ranges of bytes in its store."""

    read: Spans
    may_write: Spans
    must_write: Spans

    @property
    def hull(self) -> tuple[int, int]:
        starts, ends = zip(*self.read, *self.may_write, strict=True)
        return min(starts), max(ends)


class Access:
    """How a task uses one array. The engine knows no more of a kernel than its accesses.

    footprint: a function of a chunk's offset and size.
    is_sliced: each chunk touches a part of the array, and no two may write the same bytes.
    """

    def __init__(
        self,
        argument: ArrayArgument,
        store: Store,
        footprint: Callable[[int, int], Footprint],
        is_sliced: bool,
        total: int,
    ) -> None:
        self.argument, self.store = argument, store
        self.footprint, self.is_sliced = footprint, is_sliced
        self.whole = footprint(0, total)
        self.is_merged = bool(self.whole.may_write) and not is_sliced  # if memories are several
        self._overwritten = Ranges()
        for span in self.whole.must_write:
            self._overwritten.add(*span)

    def inputs(self, footprint: Footprint) -> Spans:
        """What must be current before a launch: what it reads, and what it might leave as it is."""
        if footprint.may_write == footprint.read:
            return footprint.read
        gaps = self._overwritten.gaps
        return [*footprint.read, *(gap for span in footprint.may_write for gap in gaps(*span))]


class Task:
    """A bound job. `stores` has one store for each of its array arguments."""

    def __init__(self, binding: Binding, stores: Sequence[Store]) -> None:
        self.binding = binding
        self.total, self.group_size = binding.geometry.total, binding.geometry.group_size
        self.accesses = [
            Access(each, store, partial(_declared, binding, each), bool(each.rows), self.total)
            for each, store in zip(binding.arguments, stores, strict=True)
        ]


def _declared(binding: Binding, argument: ArrayArgument, offset: int, size: int) -> Footprint:
    """The footprint that `lab.In`, `lab.Out` or `lab.InOut` promises."""
    spans = (binding.bytes_touched(argument, offset, size),)
    if argument.reads:
        return Footprint(spans, spans if argument.writes else (), ())
    return Footprint((), spans, spans if argument.rows or size == binding.geometry.total else ())
