"""One worker's part in a run: each chunk is uploaded, computed and downloaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pyopencl as cl

from lab.records.trace import Chunk
from lab.runtime import transfer
from lab.runtime.arguments import Use
from lab.runtime.binding import Binding
from lab.runtime.buffer import Buffer, DeviceCopy, Move
from lab.runtime.elements import Bytes
from lab.runtime.pace import Pace
from lab.runtime.ranges import Ranges
from lab.runtime.recorder import Call, Log, Recorder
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
    worker: Worker
    log: Log
    is_last: bool

    @property
    def is_only(self) -> bool:
        """With nothing to overlap, one queue serves, and saves the handing over between queues."""
        return self.is_last and self.chunk.offset == 0


class Pipeline:
    """Routes and memory are settled when it is made. It serves run after run if `is_final`."""

    def __init__(
        self,
        index: int,
        worker: Worker,
        binding: Binding,
        buffers: Sequence[Buffer],
        wanted_route: str,
        recorder: Recorder,
        decoys: Decoys | None = None,
    ) -> None:
        self.index, self.worker, self._binding, self._decoys = index, worker, binding, decoys
        self._kernel = binding.kernels[worker]
        self.pace = Pace({use.name for use in binding.uses if use.rows is None})
        alone = len(binding.kernels) == 1
        self.calls: dict[Chunk, list[Call]] | None = None  # kept only when asked for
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
        self.routes = {held.use.name: held.copy.route for held in self.arrays}
        self.is_final = wanted_route == "staged" or not any(
            held.copy.route == "staged" and held.buffer.can_be_pinned for held in self.arrays
        )

        copied = [held for held in self.arrays if held.copy.route != "zero-copy"]
        # Changes are found by comparing with the start, so a merged output is uploaded too.
        needs_start = decoys is not None or not alone
        self._inputs = [h for h in copied if h.use.reads or (h.use.is_merged and needs_start)]
        self._inputs.sort(key=lambda held: held.use.rows is not None)
        self._outputs = [h for h in copied if h.use.writes and (alone or h.use.rows)]
        self._sliced_outputs = [held for held in self._outputs if held.use.rows]
        self._proxied = [
            h for h in self.arrays if h.buffer.is_proxied and h.use.writes and h.use.rows
        ]

        # A chunk for each stage, and one more to hide the time that the host takes to react.
        self.depth = 4 if copied else 2
        large = [held for held in self._inputs if held.buffer.raw.size >= transfer.SMALL_BYTES]
        self.launch_blocks = self._blocks(large)
        self.blocks_midway = self.launch_blocks or self._blocks(self._sliced_outputs)

    def collect_blocks(self, task: Task) -> bool:
        return self._blocks(self._due(task))

    def launch(self, task: Task) -> cl.Event:
        """Enqueue a chunk's uploads and its kernel."""
        chunk, worker, binding, log = task.chunk, self.worker, self._binding, task.log
        if self._decoys:
            self._lay_decoys(self._decoys)
        moves: list[Move] = []
        for held in self._inputs:
            moves += held.buffer.to_device(held.copy, *self._bytes(held, chunk))
        waits = False
        if task.is_only:
            transfer.carry("upload", moves, worker, worker.kernels, log)
        elif moves and transfer.carry("upload", moves, worker, worker.uploads, log):
            waits = True
            worker.uploads.flush()

        for offset, size, local in binding.geometry.launches(chunk.offset, chunk.size):
            shape = worker, local, any(offset), max(size) < 2**16
            if shape not in binding.launched:
                binding.launched.add(shape)
                log.recorder.first_launches.add(chunk.number)
            where = worker.kernels, self._kernel, size, local, offset
            launch = partial(cl.enqueue_nd_range_kernel, *where)
            kernel = log.enqueue(Call(launch, "kernel", binding.name, 0, waits))
            waits = False
        worker.kernels.flush()
        return kernel

    def collect(self, task: Task) -> cl.Event | None:
        """Enqueue a chunk's downloads behind its kernel. None: nothing is left to wait for."""
        moves: list[Move] = []
        for held in self._due(task):
            start, end = self._bytes(held, task.chunk)
            held.buffer.written(held.copy, start, end)
            moves += held.buffer.to_host(held.copy, start, end)
        if not moves:
            return None
        worker = self.worker
        queue = worker.kernels if task.is_only else worker.downloads
        event = transfer.carry("download", moves, worker, queue, task.log, not task.is_only)
        queue.flush()
        return event

    def finish(self, task: Task) -> Chunk:
        """The chunk, timed. Its rows go on to any array that the device wrote by proxy."""
        chunk = task.chunk
        if self.calls is not None:
            self.calls[chunk] = [call for _, call, *_ in task.log.pending]
        for use, buffer, _ in self._proxied:
            with task.log.recorder.phase("stage", f"scatter {use.name}", chunk=chunk.number):
                buffer.publish(*self._binding.geometry.rows_touched(use, chunk.offset, chunk.size))
        return self.pace.measure(chunk, task.log.settle())

    def _blocks(self, arrays: Sequence[Held]) -> bool:
        return any(transfer.blocks_caller(held.copy.route, self.worker) for held in arrays)

    def _due(self, task: Task) -> list[Held]:
        """An output without rows comes down once, after the last chunk."""
        return self._outputs if task.is_last else self._sliced_outputs

    def _bytes(self, held: Held, chunk: Chunk) -> tuple[int, int]:
        first, end = self._binding.geometry.rows_touched(held.use, chunk.offset, chunk.size)
        return first * held.buffer.row_bytes, end * held.buffer.row_bytes

    def _lay_decoys(self, decoys: Decoys) -> None:
        for use, _, copy in self.arrays:
            if use.name in decoys:
                cl.enqueue_copy(self.worker.uploads, copy.memory, decoys[use.name])
                copy.current = Ranges()
