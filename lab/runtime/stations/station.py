"""A job set up on one worker: its kernel, with that worker's copies of the arrays as arguments."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import pyopencl as cl

from lab.records.trace import Chunk
from lab.runtime.jobs.arguments import Use
from lab.runtime.jobs.binding import Binding
from lab.runtime.memory import transfer
from lab.runtime.memory.store import DeviceCopy, Store
from lab.runtime.recording.recorder import Call, Recorder
from lab.runtime.workers.pool import Worker


class Held(NamedTuple):
    """An array of the job, and this worker's copy of it."""

    use: Use
    store: Store
    copy: DeviceCopy

    @property
    def whole(self) -> tuple[int, int]:
        """Its bytes in the store."""
        return self.use.offset, self.use.offset + self.use.array.nbytes


def may_share(binding: Binding, use: Use, store: Store) -> bool:
    """Whether the kernel could work on the host's own memory for this array."""
    alignment = max(binding.traits.alignment, use.element.alignment)
    is_alone = binding.has_one_memory or not use.is_merged
    return is_alone and not store.is_resident and (store.address + use.offset) % alignment == 0


def copy_for(
    store: Store, worker: Worker, wanted: str, shares: bool, recorder: Recorder
) -> DeviceCopy:
    route = transfer.choose_route(wanted, worker, store, shares)
    if route == "staged":
        worker.staging(recorder)
    return store.copy_on(worker, route, recorder)


class Station:
    def __init__(
        self, index: int, worker: Worker, binding: Binding, arrays: Sequence[Held]
    ) -> None:
        self.index, self.worker, self.binding, self.arrays = index, worker, binding, arrays
        self.kernel = binding.kernels[worker]
        for held in arrays:
            for position in held.use.positions:
                self.kernel.set_arg(position, held.copy.memory)
        self.routes = {held.store.name: held.copy.route for held in arrays}

    def extent(self, held: Held, chunk: Chunk) -> tuple[int, int]:
        """The bytes of a store that a chunk touches."""
        return self.binding.bytes_touched(held.use, chunk.offset, chunk.size)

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
