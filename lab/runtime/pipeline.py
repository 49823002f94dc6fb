"""One worker's part in one run: each chunk is uploaded, computed and downloaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyopencl as cl

from lab.records.trace import Chunk
from lab.runtime import transfer
from lab.runtime.arguments import Use
from lab.runtime.binding import Binding
from lab.runtime.buffer import Buffer, DeviceCopy, Move
from lab.runtime.elements import Bytes
from lab.runtime.ranges import Ranges
from lab.runtime.recorder import Log, Recorder
from lab.runtime.workers import Worker

Decoys = Mapping[str, Bytes]  # by argument: wrong data to leave around each chunk's slice


class Held(NamedTuple):
    """An array of the job, and this worker's copy of it."""

    use: Use
    buffer: Buffer
    copy: DeviceCopy


@dataclass(eq=False, slots=True)
class Task:
    """A chunk in flight."""

    chunk: Chunk
    log: Log
    is_last: bool
    kernel: cl.Event | None = None


class Pipeline:
    def __init__(
        self,
        index: int,
        worker: Worker,
        binding: Binding,
        buffers: Sequence[Buffer],
        wanted_route: str,
        alone: bool,
        recorder: Recorder,
        decoys: Decoys | None = None,
    ) -> None:
        self.index, self.worker, self._binding, self._alone = index, worker, binding, alone
        self._decoys = decoys
        self._kernel = binding.kernels[worker]
        self.arrays = []
        for use, buffer in zip(binding.uses, buffers, strict=True):
            aligned = buffer.address % max(binding.traits.alignment, use.element.alignment) == 0
            may_share = aligned and (alone or not use.is_merged)
            route = transfer.choose_route(wanted_route, worker, buffer, may_share)
            if route == "staged":
                worker.staging(recorder)
            copy = buffer.copy_on(worker, route, recorder)
            for position in use.positions:
                self._kernel.set_arg(position, copy.memory)
            self.arrays.append(Held(use, buffer, copy))

        copied = [held for held in self.arrays if held.copy.route != "zero-copy"]
        # Changes are found by comparing with the start, so a merged output is uploaded too.
        self._inputs = [
            held for held in copied
            if held.use.reads or (held.use.is_merged and (decoys is not None or not alone))
        ]  # fmt: skip
        self._inputs.sort(key=lambda held: held.use.rows is not None)
        self._outputs = [h for h in copied if h.use.writes and (alone or h.use.rows)]
        self._proxied = [
            h for h in self.arrays if h.buffer.is_proxied and h.use.writes and h.use.rows
        ]
        self.copies_data = bool(copied)
        self.launch_blocks = any(
            transfer.blocks_caller(held.copy.route, worker)
            and held.buffer.raw.size >= transfer.SMALL_BYTES
            for held in self._inputs
        )

    def collect_blocks(self, task: Task) -> bool:
        return any(transfer.blocks_caller(h.copy.route, self.worker) for h in self._due(task))

    def launch(self, task: Task) -> cl.Event:
        """Enqueue a chunk's uploads and its kernel."""
        chunk, worker, binding = task.chunk, self.worker, self._binding
        if self._decoys:
            self._lay_decoys(self._decoys)
        moves: list[Move] = []
        for held in self._inputs:
            moves += held.buffer.to_device(held.copy, *self._bytes(held, chunk))
        uploads = transfer.upload(worker, moves, task.log) if moves else None

        for offset, size, local in binding.geometry.launches(chunk.offset, chunk.size):
            shape = worker, local, any(offset), max(size) < 2**16
            if shape not in binding.launched:
                binding.launched.add(shape)
                task.log.recorder.first_launches.add(chunk.number)
            task.kernel = task.log.enqueue(
                "kernel", binding.name, 0, cl.enqueue_nd_range_kernel,
                worker.kernels, self._kernel, size, local, offset, uploads,
            )  # fmt: skip
        worker.kernels.flush()
        assert task.kernel is not None
        return task.kernel

    def collect(self, task: Task) -> cl.Event | None:
        """Enqueue a chunk's downloads behind its kernel. None: nothing is left to wait for."""
        moves: list[Move] = []
        for held in self._due(task):
            start, end = self._bytes(held, task.chunk)
            held.buffer.written(held.copy, start, end)
            moves += held.buffer.to_host(held.copy, start, end)
        assert task.kernel is not None
        return transfer.download(self.worker, moves, task.log, [task.kernel]) if moves else None

    def publish(self, task: Task) -> None:
        """Bring a finished chunk's rows to arrays that the device could not write directly."""
        chunk = task.chunk
        for use, buffer, _ in self._proxied:
            with task.log.recorder.phase("stage", f"scatter {use.name}", chunk=chunk.number):
                buffer.publish(*self._binding.geometry.rows_touched(use, chunk.offset, chunk.size))

    def _due(self, task: Task) -> list[Held]:
        """An output without rows comes down once, after the last chunk."""
        return [held for held in self._outputs if held.use.rows or task.is_last]

    def _bytes(self, held: Held, chunk: Chunk) -> tuple[int, int]:
        first, end = self._binding.geometry.rows_touched(held.use, chunk.offset, chunk.size)
        return first * held.buffer.row_bytes, end * held.buffer.row_bytes

    def _lay_decoys(self, decoys: Decoys) -> None:
        for use, _, copy in self.arrays:
            if use.name in decoys:
                cl.enqueue_copy(self.worker.uploads, copy.memory, decoys[use.name])
                copy.current = Ranges()
