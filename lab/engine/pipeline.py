"""One worker's part in a run: each chunk is uploaded, computed and downloaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import pyopencl as cl

from lab.devices.pool import Worker
from lab.devices.recorder import Call, Log, Recorder
from lab.devices.throughput import Pace
from lab.engine.station import Held, Station, copy_for, may_share
from lab.engine.windows import Windows
from lab.jobs.binding import Binding
from lab.memory import transfer
from lab.memory.ranges import Ranges
from lab.memory.store import Move, Store
from lab.records.errors import LabError
from lab.records.trace import Chunk
from lab.records.units import Bytes, format_bytes

Canaries = Mapping[str, Bytes]  # by argument: wrong data to leave around each chunk's slice


@dataclass(eq=False, slots=True)
class Task:
    """A chunk in flight."""

    chunk: Chunk
    worker: Worker
    log: Log
    is_last: bool
    windows: Sequence[cl.Buffer] = ()  # kept alive until the chunk is done
    from_windows: Sequence[Move] = ()

    @property
    def is_only(self) -> bool:
        """With nothing to overlap, one queue serves, and saves the handing over between queues."""
        return self.is_last and self.chunk.offset == 0 and not self.worker.device.replicas


class PipelineLike(Protocol):
    """What the scheduler needs of a worker's part in a run."""

    worker: Worker
    depth: int
    launch_blocks: bool
    blocks_midway: bool
    pace: Pace
    most_items: int | None  # in one chunk

    def launch(self, task: Task) -> cl.Event: ...
    def collect_blocks(self, task: Task) -> bool: ...
    def collect(self, task: Task) -> cl.Event | None: ...
    def finish(self, task: Task) -> Chunk: ...


class Pipeline(Station):
    """Routes and memory are settled when it is made. It serves run after run if `is_final`."""

    def __init__(
        self,
        index: int,
        worker: Worker,
        binding: Binding,
        stores: Sequence[Store],
        wanted_route: str,
        recorder: Recorder,
        canaries: Canaries | None = None,
    ) -> None:
        pairs = list(zip(binding.arguments, stores, strict=True))
        large = [(argument, store) for argument, store in pairs if binding.is_windowed(argument)]
        fitting = [pair for pair in pairs if pair not in large]
        _check_room(worker, [store for _, store in fitting])
        arrays = []
        for argument, store in fitting:
            shares = may_share(binding, argument, store)
            arrays.append(
                Held(argument, store, copy_for(store, worker, wanted_route, shares, recorder))
            )
        super().__init__(index, worker, binding, arrays)
        self._windows = Windows(worker, binding, large, wanted_route, recorder)
        self.most_items = self._windows.most_items
        self.routes |= self._windows.routes
        self._canaries = canaries
        self.pace = Pace({held.store.name for held in arrays if held.argument.rows is None})
        self.calls: dict[Chunk, list[Call]] | None = None  # kept only when asked for

        copied = [held for held in arrays if held.copy.route != "zero-copy"]
        poisoned = [held for held in copied if held.argument.is_merged and canaries is not None]
        self._inputs = [held for held in copied if held in self.inputs or held in poisoned]
        self._inputs.sort(key=lambda held: held.argument.rows is not None)
        self._resident_inputs = [held for held in self._inputs if held.store.is_resident]
        written = [held for held in copied if held in self.outputs]
        self._staying = [held for held in written if held.store.is_resident]
        self._sliced_outputs = [h for h in written if h.argument.rows and not h.store.is_resident]
        self.whole_outputs = [h for h in written if not (h.argument.rows or h.store.is_resident)]
        self._proxied = [
            (u, s) for u, s in pairs if s.is_proxied and u.writes and u.rows and not u.store
        ]

        # A chunk for each stage, and one more to hide the time that the host takes to react.
        self.depth = 4 if copied or large else 2
        slow = [held for held in self._inputs if held.store.raw.size >= transfer.SMALL_BYTES]
        self.launch_blocks = self._windows.blocks or self._blocks(slow)
        self.blocks_midway = self.launch_blocks or self._blocks(self._sliced_outputs)

    def collect_blocks(self, task: Task) -> bool:
        return self._windows.blocks or self._blocks(self._due(task))

    def launch(self, task: Task) -> cl.Event:
        """Enqueue a chunk's uploads and its kernel."""
        chunk, worker, log = task.chunk, self.worker, task.log
        if self._canaries:
            self._lay_decoys(self._canaries)
        moves, task.from_windows, task.windows = self._windows.open(chunk)
        self.gather(self._resident_inputs, chunk, log.recorder)
        moves += self.uploads(self._inputs, chunk)
        queue = worker.kernels if task.is_only else worker.uploads
        waits = bool(transfer.carry("upload", moves, worker, queue, log)) and not task.is_only
        if worker.device.replicas and self._inputs and not waits:
            # Another replica may have sent what this one reads, and it may not be there yet.
            log.enqueue(Call(partial(cl.enqueue_marker, queue), "marker", ""))
            waits = True
        if waits:
            queue.flush()
        for call in self.launches(chunk, log.recorder, waits):
            kernel = log.enqueue(call)
        worker.kernels.flush()
        self.mark_written(self._staying, chunk)
        return kernel

    def collect(self, task: Task) -> cl.Event | None:
        """Enqueue a chunk's downloads behind its kernel. None: nothing is left to wait for."""
        moves = list(task.from_windows)
        for held in self._due(task):
            start, end = self.extent(held, task.chunk)
            held.store.written(held.copy, start, end)
            moves += held.store.to_host(held.copy, start, end)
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
        for argument, store in self._proxied:
            with task.log.recorder.phase("stage", f"scatter {argument.name}", chunk=chunk.number):
                store.publish(
                    *self.binding.geometry.rows_touched(argument, chunk.offset, chunk.size)
                )
        return self.pace.measure(chunk, task.log.settle())

    def publish_whole_outputs(self, recorder: Recorder) -> None:
        """Once they are on the host. Those with rows have gone on chunk by chunk."""
        for held in self.arrays:
            if held.argument.is_merged:
                held.store.published.remove(*held.whole)  # a zero-copy write leaves no mark
                held.store.publish_changes(recorder)

    def _blocks(self, arrays: Sequence[Held]) -> bool:
        return any(transfer.blocks_caller(held.copy.route, self.worker) for held in arrays)

    def _due(self, task: Task) -> list[Held]:
        """An output without rows comes down once, after the last chunk. Replicas' come later."""
        is_the_end = task.is_last and len(self.binding.kernels) == 1
        return self._sliced_outputs + self.whole_outputs if is_the_end else self._sliced_outputs

    def _lay_decoys(self, canaries: Canaries) -> None:
        for argument, _, copy in self.arrays:
            if argument.name in canaries:
                cl.enqueue_copy(self.worker.uploads, copy.memory, canaries[argument.name])
                copy.current = Ranges()


def _check_room(worker: Worker, stores: Sequence[Store]) -> None:
    needed, device = sum(store.raw.size for store in set(stores)), worker.device
    if needed > device.memory:
        raise LabError(
            f"The arrays that must be whole take {format_bytes(needed)}, but {device.name} has "
            f"{format_bytes(device.memory)}. Declare rows=, so that they can stream, or use less."
        )
