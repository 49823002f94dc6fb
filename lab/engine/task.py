"""A task: a kernel, its range, and the bytes of each array that a piece of the range touches."""

from collections.abc import Sequence
from math import lcm
from typing import NamedTuple

from lab.binding.binding import Binding
from lab.binding.usage import Usage
from lab.compiler.patterns import Pattern, reach_of
from lab.memory.store import Store
from lab.records.boxes import Box, Ranges, hull_of

_WIDE_PITCH = 2**16  # with less, a lone device does better to copy the gaps between the rows too


class Touched(NamedTuple):
    """What one chunk may touch of one array, as boxes of bytes in its store."""

    read: Sequence[Box]
    written: Sequence[Box]

    @property
    def hull(self) -> Box:
        return hull_of([*self.read, *self.written])


class Access:
    """How a task uses one array. The engine knows no more of a kernel than its accesses.

    is_sliced: each chunk touches a part of the array, and no two may write the same bytes.
    is_merged: it is written and not sliced, so the copies must be merged if there are several.
    """

    def __init__(self, usage: Usage, store: Store, binding: Binding) -> None:
        self.usage, self.argument, self.store = usage, usage.argument, store
        geometry, offset = binding.geometry, usage.argument.offset
        self._group_size = geometry.group_size
        self._reads = [each.moved(offset) for each in usage.reads]
        self._writes = [each.moved(offset) for each in usage.writes]
        if usage.merge and usage.writes:  # an atomic's word is merged whole
            (start, end), word = reach_of(self._writes, geometry.groups), usage.element.itemsize
            skew = 0 if usage.atomics and word > usage.argument.element.itemsize else offset
            words = start - (start - skew) % word, min(end + (skew - end) % word, store.size)
            self._writes = [Pattern.fixed(words, geometry.groups)]
        self._last = (0, 0), Touched((), ())
        self.whole = self.touched(0, geometry.total)
        self.is_sliced = usage.is_sliced
        self.is_merged = bool(self.whole.written) and not usage.is_sliced
        self.reads_across = usage.is_sliced and usage.reads_across
        own = [binding.parameters[position] for position in usage.argument.positions]
        self.alignment = max(usage.argument.element.alignment, *(each.alignment for each in own))
        self._window_unit = lcm(self.alignment, *(each.size or 1 for each in own))
        # A first chunk claims all of an array that is not sliced, before another view has read it.
        is_own = self.is_sliced or sum(each.store is store for each in binding.arguments) < 2
        covered = usage.covered if is_own else ()
        self._covered = Ranges.of(Box(start + offset, end + offset) for start, end in covered)
        self._keeps_nothing = not any(self._covered.gaps(box) for box in self.whole.written)

    def touched(self, offset: int, size: int) -> Touched:
        piece, found = self._last
        if piece != (offset, size):
            groups = offset // self._group_size, -(-(offset + size) // self._group_size)
            found = Touched(_boxes(self._reads, *groups), _boxes(self._writes, *groups))
            self._last = (offset, size), found
        return found

    def inputs(self, touched: Touched) -> Sequence[Box]:
        """What must be current before a launch: what it reads, and what it might leave as it is."""
        if self._keeps_nothing or touched.written == touched.read:
            return touched.read
        gaps = self._covered.gaps
        return [*touched.read, *(gap for box in touched.written for gap in gaps(box))]

    def window(self, offset: int, size: int) -> Box:
        """The bytes that a piece needs at once, from where the kernel's pointers may start."""
        start, end, *_ = self.touched(offset, size).hull
        if start == end:
            return Box(self.argument.offset, self.argument.offset)
        return Box(start - (start - self.argument.offset) % self._window_unit, end)

    def widest_group(self) -> int:
        """The largest window that one work-group needs: at a pattern's ends or in its middle."""
        ranges = [each.groups for each in (*self._reads, *self._writes)]
        groups = {g for first, end in ranges for g in (first, (first + end) // 2, end - 1)}
        windows = (self.window(group * self._group_size, self._group_size) for group in groups)
        return max((window.size for window in windows), default=0)


class Task:
    """A bound job. `stores` has one store for each of its array arguments.

    unit: the items that a chunk must have a whole number of.
    """

    def __init__(self, binding: Binding, stores: Sequence[Store], is_whole: bool = False) -> None:
        self.binding, self.total = binding, binding.geometry.total
        self.can_be_cut = not (is_whole or binding.why_whole or binding.may_wait)
        self.unit = binding.geometry.group_size if self.can_be_cut else self.total
        is_alone = len({worker.owner for worker in binding.kernels}) == 1
        self.accesses = []
        for usage, store in zip(binding.usages, stores, strict=True):
            if is_alone and any(0 < p.pitch < _WIDE_PITCH for p in (*usage.reads, *usage.writes)):
                usage = usage.unsliced(binding.geometry.groups)
            self.accesses.append(Access(usage, store, binding))
        # A merge may end in a refusal, which must leave a job's plain arrays as they were.
        may_conflict = any(each.is_merged and not each.usage.merge for each in self.accesses)
        self.held_back = [
            each
            for each in self.accesses
            if may_conflict and self.can_be_cut and not is_alone
            if each.is_sliced and each.usage.writes
            if not (each.usage.is_declared or each.argument.store)
        ]


def _boxes(patterns: Sequence[Pattern], first: int, end: int) -> list[Box]:
    if len(patterns) == 1:
        return patterns[0].boxes(first, end)
    boxes = [box for each in patterns for box in each.boxes(first, end)]
    if len(boxes) < 2:
        return boxes
    found: list[Box] = []
    for box in sorted(boxes):
        if found and not (box.pitch or found[-1].pitch) and box.start <= found[-1].end:
            found[-1] = hull_of([found[-1], box])
        else:
            found.append(box)
    return found
