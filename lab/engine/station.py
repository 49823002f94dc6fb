"""A job set up on one worker: its kernel, with that worker's copies of the arrays as arguments."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import pyopencl as cl

from lab.devices.pool import Worker
from lab.devices.recorder import Call, Recorder
from lab.jobs.arguments import ArrayArgument
from lab.jobs.binding import Binding
from lab.memory import transfer
from lab.memory.store import DeviceCopy, Move, Store
from lab.records.trace import Chunk


class Held(NamedTuple):
    """An array of the job, and this worker's copy of it."""

    argument: ArrayArgument
    store: Store
    copy: DeviceCopy

    @property
    def whole(self) -> tuple[int, int]:
        """Its bytes in the store."""
        return self.argument.offset, self.argument.offset + self.argument.array.nbytes


def may_share(binding: Binding, argument: ArrayArgument, store: Store) -> bool:
    """Whether the kernel could work on the host's own memory for this array."""
    alignment = max(binding.traits.alignment, argument.element.alignment)
    is_alone = binding.has_one_memory or not argument.is_merged
    return is_alone and not store.is_resident and (store.address + argument.offset) % alignment == 0


def copy_for(
    store: Store, worker: Worker, wanted: str, shares: bool, recorder: Recorder
) -> DeviceCopy:
    route = transfer.choose_route(wanted, worker, store, shares)
    if route == "staged":
        worker.staging(recorder)
    return store.copy_on(worker, route, recorder)


class Station:
    """`inputs` must be current before a launch, and `outputs` are current only here after it.

    An array that is merged from several memories is an input, since its changes are found by
    comparing with the start, and no output, since no one copy of it is right.
    """

    def __init__(
        self, index: int, worker: Worker, binding: Binding, arrays: Sequence[Held]
    ) -> None:
        self.index, self.worker, self.binding, self.arrays = index, worker, binding, arrays
        self.kernel = binding.kernels[worker]
        for held in arrays:
            for position in held.argument.positions:
                self.kernel.set_arg(position, held.copy.memory)
        self.routes = {held.store.name: held.copy.route for held in arrays}
        merged = [held for held in arrays if held.argument.is_merged and not binding.has_one_memory]
        self.inputs = [held for held in arrays if held.argument.reads or held in merged]
        self.outputs = [held for held in arrays if held.argument.writes and held not in merged]

    def is_final(self, wanted_route: str) -> bool:
        """Whether the next run would choose the same routes."""
        return all(transfer.is_final(wanted_route, h.store, h.copy) for h in self.arrays)

    def extent(self, held: Held, chunk: Chunk) -> tuple[int, int]:
        """The bytes of a store that a chunk touches."""
        return self.binding.bytes_touched(held.argument, chunk.offset, chunk.size)

    def gather(self, arrays: Iterable[Held], chunk: Chunk, recorder: Recorder) -> None:
        """Bring home what a chunk needs, and only other devices have."""
        for held in arrays:
            transfer.gather_for(held.store, held.copy, *self.extent(held, chunk), recorder)

    def uploads(self, arrays: Iterable[Held], chunk: Chunk) -> list[Move]:
        return [move for h in arrays for move in h.store.to_device(h.copy, *self.extent(h, chunk))]

    def mark_written(self, arrays: Iterable[Held], chunk: Chunk) -> None:
        for held in arrays:
            held.store.written(held.copy, *self.extent(held, chunk))

    def launches(self, chunk: Chunk, recorder: Recorder, waits: bool = False) -> list[Call]:
        binding, worker, calls = self.binding, self.worker, list[Call]()
        for offset, size, local in binding.geometry.launches(chunk.offset, chunk.size):
            shape = worker, local, any(offset), max(size) < 2**16
            if shape not in binding.launched:
                binding.launched.add(shape)
                recorder.first_launches.add(chunk.number)
            launch = partial(
                cl.enqueue_nd_range_kernel, worker.kernels, self.kernel, size, local, offset
            )
            kind = "parent" if binding.has_children else "kernel"
            calls.append(Call(launch, kind, binding.name, 0, waits and not calls))
        return calls
