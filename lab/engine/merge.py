"""Combining the devices' copies of arrays that any of them may have written anywhere.

An element has changed on a device if its bits differ from the host's. The work goes block by
block, so memory stays bounded, and in two passes, so that a conflict in the last block of the last
array still leaves every array as it was.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.compiler.traits import Traits
from lab.devices.pinning import BLOCK_BYTES
from lab.devices.recorder import Log, Recorder
from lab.devices.threads import in_parallel
from lab.engine.station import Station
from lab.jobs.refusals import way_out
from lab.memory import transfer
from lab.memory.elements import Field, as_bits, fields_of
from lab.memory.store import Move
from lab.records.errors import SplitError
from lab.records.units import Bytes

_STEP_BYTES = 2 * 2**20


def merge_outputs(stations: Sequence[Station], traits: Traits, recorder: Recorder) -> None:
    """`stations` are those of the devices that did some of the work."""
    stations = list({station.worker.owner: station for station in stations}.values())
    places = [place for place, held in enumerate(stations[0].arrays) if held.argument.is_merged]
    merges = [_Merge(stations, place, traits, recorder) for place in places]
    for merge in merges:
        merge.store.written(None, *merge.extent)  # whatever comes of it, no device's copy is right
    for merge in merges:
        with recorder.phase("merge", f"compare {merge.argument.name}", merge.raw.size):
            merge.find_changes()
    for merge in merges:
        with recorder.phase("merge", f"combine {merge.argument.name}", merge.raw.size):
            merge.apply_changes()


class _Merge:
    def __init__(
        self, stations: Sequence[Station], place: int, traits: Traits, recorder: Recorder
    ) -> None:
        held = stations[0].arrays[place]
        self.argument, self.store, self.extent = held.argument, held.store, held.whole
        self.raw = self.store.raw[slice(*self.extent)]
        self._place, self._traits, self._recorder = place, traits, recorder
        self._uses_atomics = bool(traits.atomics_on(self.argument.parameters))
        self._element_size = self.argument.element.itemsize
        self._step = max(_STEP_BYTES // self._element_size, 1) * self._element_size
        starts = range(0, self.raw.size, self._step)
        self._changed_by = dict.fromkeys(starts, stations)  # who may have changed each block
        self._can_conflict = self.argument.merge is None and len(stations) > 1
        if self.raw.size >= transfer.SMALL_BYTES:
            for station in stations:
                station.worker.staging(recorder)  # made here, before threads race to make it

    def find_changes(self) -> None:
        if self._can_conflict:
            in_parallel(self._compare, list(self._changed_by))

    def apply_changes(self) -> None:
        in_parallel(self._combine, [start for start, who in self._changed_by.items() if who])

    def _compare(self, start: int) -> None:
        original = self.raw[start : start + self._step]
        with self._versions(start) as versions:
            changed = {p: raw for p, raw in versions.items() if not np.array_equal(raw, original)}
            for field in fields_of(self.argument.element):
                if len(changed) > 1 and not field.is_padding:
                    self._refuse_conflicts(start, field, original, changed)
        self._changed_by[start] = list(changed)

    def _refuse_conflicts(
        self, start: int, field: Field, original: Bytes, changed: dict[Station, Bytes]
    ) -> None:
        before = as_bits(field.view(original, self._element_size))
        earlier: list[tuple[Station, NDArray[Any], NDArray[np.bool]]] = []
        for station, raw in changed.items():
            values = field.view(raw, self._element_size)
            wrote = as_bits(values) != before
            for other, other_values, other_wrote in earlier:
                clash = wrote & other_wrote
                if not self._uses_atomics:
                    clash &= as_bits(values) != as_bits(other_values)
                if clash.any():
                    row, column = np.argwhere(clash)[0]
                    sides = {other: other_values[row, column], station: values[row, column]}
                    raise self._conflict(start + int(row) * self._element_size, sides)
            earlier.append((station, values, wrote))

    def _conflict(self, byte: int, sides: dict[Station, Any]) -> SplitError:
        name, host, labels = self.argument.name, self.argument.array, self._recorder.devices.labels
        index = ", ".join(map(str, np.unravel_index(byte // host.itemsize, host.shape)))
        wrote = " and ".join(f"to {value} on {labels[p.index]}" for p, value in sides.items())
        return SplitError(
            f"Two devices both changed {name}[{index}]: {wrote}. "
            f"{way_out(self.argument, self._traits)} Arrays without rows are as they were."
        )

    def _combine(self, start: int) -> None:
        target = self.raw[start : start + self._step]
        with self._versions(start) as versions:
            first, *others = versions.values()
            for raw in others:
                for field in fields_of(self.argument.element):
                    views = (field.view(each, self._element_size) for each in (first, raw, target))
                    _fold(self.argument.merge, *views)
            target[:] = first

    @contextmanager
    def _versions(self, start: int) -> Iterator[dict[Station, Bytes]]:
        """One block, as each device that may have changed it has it."""
        size = min(self._step, self.raw.size - start)
        with ExitStack() as stack:
            versions = {}
            for station in self._changed_by[start]:
                worker, memory = station.worker, station.arrays[self._place].copy.memory
                if transfer.SMALL_BYTES <= size <= BLOCK_BYTES:
                    staging = worker.staging(self._recorder)
                    block = staging.take()
                    stack.callback(staging.give_back, block)
                else:
                    block = np.empty(size, np.uint8)
                move = Move(
                    self.argument.name, block[:size], memory, self.argument.offset + start, "copy"
                )
                log = Log(self._recorder, station.index)
                transfer.fetch(move, worker, log)
                log.settle()
                versions[station] = move.host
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
