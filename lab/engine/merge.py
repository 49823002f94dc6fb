"""Combining the devices' copies of arrays that any of them may have written anywhere.

An element has changed on a device if its bits differ from the host's. The work goes block by
block, so memory stays bounded, and in two passes, so that a conflict in the last block of the last
array still leaves every array as it was.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.binding.refusals import way_out
from lab.devices.events import CommandLabel, EventLog
from lab.devices.pool import BLOCK_BYTES, Worker
from lab.devices.threads import in_parallel
from lab.engine.task import Access
from lab.memory import transfer
from lab.memory.elements import Field, as_bits, fields_of
from lab.memory.store import DeviceCopy
from lab.records.errors import MergeConflict
from lab.records.units import Bytes

_STEP_BYTES = 2 * 2**20


@dataclass(frozen=True, eq=False)
class Participant:
    """One memory that did some of a task's work."""

    index: int  # among the run's devices
    worker: Worker
    copies: Mapping[Access, DeviceCopy]


def merge_outputs(
    accesses: Sequence[Access],
    participants: Sequence[Participant],
    labels: Sequence[str],
    log: EventLog,
    number: int,
) -> None:
    """A host command. The host's arrays hold what every participant began with."""
    merges = [_Merge(access, participants, labels, log, number) for access in accesses]
    for merge in merges:
        with log.phases.timing("merge", f"compare {merge.argument.name}", merge.raw.size):
            merge.find_changes()
    for merge in merges:
        with log.phases.timing("merge", f"combine {merge.argument.name}", merge.raw.size):
            merge.apply_changes()


class _Merge:
    def __init__(
        self,
        access: Access,
        participants: Sequence[Participant],
        labels: Sequence[str],
        log: EventLog,
        number: int,
    ) -> None:
        self._access, self.argument = access, access.argument
        self._usage, (self._first, end, *_) = access.usage, access.whole.written[0]
        self.raw = access.store.raw[self._first : end]
        self._labels, self._log, self._number = labels, log, number
        size, item = self.raw.size, self._usage.element.itemsize
        # Bytes after the last whole word of some atomics are a block of their own.
        starts = range(0, size - size % item, max(_STEP_BYTES // item, 1) * item)
        edges = sorted({*starts, starts.stop, size})
        self._ends = dict(pairwise(edges))
        self._changed_by = dict.fromkeys(
            self._ends, participants
        )  # who may have changed each block
        self._can_conflict = self._usage.merge is None and len(participants) > 1
        if self.raw.size >= transfer.SMALL_BYTES:
            for participant in participants:
                participant.worker.staging(log.phases)  # made here, before threads race to make it

    def find_changes(self) -> None:
        if self._can_conflict:
            in_parallel(self._compare, list(self._changed_by))

    def apply_changes(self) -> None:
        in_parallel(self._combine, [start for start, who in self._changed_by.items() if who])

    def _block(self, start: int) -> tuple[Bytes, np.dtype[Any]]:
        block, element = self.raw[start : self._ends[start]], self._usage.element
        return block, block.dtype if block.size % element.itemsize else element

    def _compare(self, start: int) -> None:
        original, element = self._block(start)
        with self._versions(start) as versions:
            changed = {p: raw for p, raw in versions.items() if not np.array_equal(raw, original)}
            for field in fields_of(element):
                if len(changed) > 1 and not field.is_padding:
                    self._refuse_conflicts(start, field, original, changed)
        self._changed_by[start] = list(changed)

    def _refuse_conflicts(
        self, start: int, field: Field, original: Bytes, changed: dict[Participant, Bytes]
    ) -> None:
        size = self._block(start)[1].itemsize
        before = as_bits(field.view(original, size))
        earlier: list[tuple[Participant, NDArray[Any], NDArray[np.bool]]] = []
        for participant, raw in changed.items():
            values = field.view(raw, size)
            wrote = as_bits(values) != before
            for other, other_values, other_wrote in earlier:
                clash = wrote & other_wrote
                if not self._usage.may_have_atomics:
                    clash &= as_bits(values) != as_bits(other_values)
                if clash.any():
                    row, column = np.argwhere(clash)[0]
                    sides = {other: other_values[row, column], participant: values[row, column]}
                    raise self._conflict(start + int(row) * size, sides)
            earlier.append((participant, values, wrote))

    def _conflict(self, byte: int, sides: dict[Participant, Any]) -> MergeConflict:
        name, host, labels = self.argument.name, self.argument.array, self._labels
        byte += self._first - self.argument.offset
        index = ", ".join(map(str, np.unravel_index(byte // host.itemsize, host.shape)))
        wrote = " and ".join(f"to {value} on {labels[p.index]}" for p, value in sides.items())
        return MergeConflict(
            f"Two devices both changed {name}[{index}]: {wrote}. "
            f"{way_out(self._usage)} Arrays without rows are as they were."
        )

    def _combine(self, start: int) -> None:
        target, element = self._block(start)
        with self._versions(start) as versions:
            first, *others = versions.values()
            for raw in others:
                for field in fields_of(element):
                    views = (field.view(each, element.itemsize) for each in (first, raw, target))
                    _fold(self._usage.merge, *views)
            target[:] = first

    @contextmanager
    def _versions(self, start: int) -> Iterator[dict[Participant, Bytes]]:
        """One block, as each device that may have changed it has it."""
        size = self._ends[start] - start
        with ExitStack() as stack:
            versions = {}
            for participant in self._changed_by[start]:
                worker, memory = participant.worker, participant.copies[self._access].memory
                if transfer.SMALL_BYTES <= size <= BLOCK_BYTES:
                    staging = worker.staging(self._log.phases)
                    block = staging.take()
                    stack.callback(staging.give_back, block)
                else:
                    block = np.empty(size, np.uint8)
                label = CommandLabel(participant.index, "download", self.argument.name, size)
                offset = self._first + start
                move = transfer.Move(label, block[:size], memory, offset, "copy")
                transfer.copy_now([move], worker, worker.downloads, self._log, self._number)
                versions[participant] = move.host
            yield versions


def _fold(how: str | None, merged: NDArray[Any], new: NDArray[Any], start: NDArray[Any]) -> None:
    """Take one device's changes from `start` into `merged`."""
    changed = as_bits(new) != as_bits(start)
    if how:
        both = changed & (as_bits(merged) != as_bits(start))
        changed &= ~both
        if how == "sum":
            with np.errstate(all="ignore"):  # integers wrap, as they do on the device
                np.add(merged, new - start, out=merged, where=both)
        elif how in ("min", "max"):
            (np.fmin if how == "min" else np.fmax)(merged, new, out=merged, where=both)
        else:
            bits = as_bits(new) ^ as_bits(start) if how == "xor" else as_bits(new)
            getattr(np, f"bitwise_{how}")(as_bits(merged), bits, out=as_bits(merged), where=both)
    np.copyto(as_bits(merged), as_bits(new), where=changed)
