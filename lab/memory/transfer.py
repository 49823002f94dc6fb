"""The transfer modes between host and device: choosing one, and copying bytes by it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import pyopencl as cl
from numpy.lib.stride_tricks import as_strided

from lab.devices.events import CommandLabel, EventLog, Phases
from lab.devices.pool import BLOCK_BYTES, Staging, Worker
from lab.devices.threads import COPY_THREADS, in_parallel
from lab.memory.blocks import copy_into
from lab.memory.store import DeviceCopy, Extent, Store
from lab.records.boxes import Box
from lab.records.units import Bytes

SMALL_BYTES = 256 * 2**10  # a pageable copy of less is over before a cleverer one has begun
_SMALLEST_BLOCK = 2 * 2**20  # less is not worth waking a thread for


class Move(NamedTuple):
    """One upload or download, as its label says. With a pitch, `host` has the rectangle's rows."""

    label: CommandLabel
    host: Bytes
    memory: cl.Buffer
    offset: int
    mode: str
    pitch: int = 0

    def call(self, queue: cl.CommandQueue, is_blocking: bool) -> Callable[..., cl.Event]:
        is_upload, host = self.label.kind != "download", self.host
        place: dict[str, object] = {"dst_offset" if is_upload else "src_offset": self.offset}
        if self.pitch:
            (rows, width), own_pitch = host.shape, host.strides[0]
            host = as_strided(host, ((rows - 1) * own_pitch + width,), (1,))
            place = {"buffer_origin": divmod(self.offset, self.pitch)[::-1], "host_origin": (0, 0)}
            place |= {"buffer_pitches": (self.pitch,), "host_pitches": (own_pitch,)}
            place |= {"region": (width, rows)}
        ends = (self.memory, host) if is_upload else (host, self.memory)
        return partial(cl.enqueue_copy, queue, *ends, is_blocking=is_blocking, **place)

    def blocks_caller(self, worker: Worker) -> bool:
        """A GPU driver's "non-blocking" copy from pageable memory blocks all the same."""
        if self.mode != "copy" or worker.in_host_memory:
            return self.mode == "staged"
        return self.label.kind == "download" or self.host.size >= SMALL_BYTES


def choose_mode(wanted: str, worker: Worker, store: Store, may_share: bool) -> str:
    """The mode asked for if it is possible, else the best that is.

    Staging costs little to start and pinning little to repeat, so an array is staged on its first
    trip to a device, and pinning begins with its second.
    """
    if wanted in ("copy", "staged") or (wanted == "pinned" and store.can_be_pinned):
        return wanted
    if worker.in_host_memory and wanted != "pinned":
        is_aligned = worker.can_use_in_place(store.address, store.size)
        return "zero-copy" if may_share and is_aligned else "copy"
    if store.size < SMALL_BYTES:
        return "copy"
    return "pinned" if store.can_be_pinned and store.is_copied_to(worker) else "staged"


def is_final(wanted: str, store: Store, copy: DeviceCopy) -> bool:
    """Whether the next run would choose the same mode."""
    return wanted == "staged" or copy.mode != "staged" or not store.can_be_pinned


def moves(label: CommandLabel, extent: Extent) -> Iterator[tuple[Extent, Move]]:
    """An extent's upload or download, cut where pins end: a copy across two runs as if pageable."""
    store, copy, box = extent
    assert copy
    callback = store.on_transfer and partial(store.on_transfer, copy.worker.device)
    pinned, low = [(edge, "pinned") for _, edge in store.pieces[: len(copy.pins)]], 0
    for high, mode in [*pinned, (store.size, copy.mode)]:
        for whole in box.clipped(low, high):
            for part in _copyable(whole, copy) if whole.pitch else [whole]:
                host = store.borrowed[part.start : part.end]
                if part.pitch:
                    host = as_strided(host, (part.rows, part.width), (part.pitch, 1))
                own = label._replace(name=store.name, bytes=host.size, callback=callback)
                move = Move(own, host, copy.memory, part.start - copy.base, mode, part.pitch)
                yield Extent(store, copy, part), move
        low = high


def _copyable(box: Box, copy: DeviceCopy) -> list[Box]:
    """A rectangle as parts that lie within the whole rows of the device's memory.

    NVIDIA's driver refuses one that reaches into a last, incomplete row.
    """
    start, end, pitch, width = box
    if width > _SMALLEST_BLOCK:  # a row must fit in a staging block, and gains nothing from others
        return list(box.spans())
    left = min(width, pitch - (start - copy.base) % pitch)
    columns = [(start, left), (start + left, width - left)][: 1 + (left < width)]
    limit = copy.base + copy.memory.size // pitch * pitch
    return [
        part
        for at, own in columns
        for low, high in ((0, limit), (limit, end))
        for part in Box.of_rows(at, own, pitch, box.rows).clipped(low, high)
    ]


def copy_now(
    which: Sequence[Move], worker: Worker, queue: cl.CommandQueue, log: EventLog, number: int = -1
) -> None:
    """Make the moves, and return when they are done. They are logged as command `number`."""

    def copy(move: Move) -> None:
        # On NVIDIA's driver, blocking copies from several threads hold each other up.
        log.enqueue(move.label, number, move.call(queue, is_blocking=False)).wait()

    def stage(staging: Staging, move: Move) -> None:
        """One copy and one memcpy: every further call would wait for the interpreter lock."""
        label, block = move.label, staging.take()
        try:
            pinned = move._replace(host=block[: move.host.size].reshape(move.host.shape))
            source, target = (move, pinned) if label.kind == "upload" else (pinned, move)
            if label.kind == "download":
                copy(pinned)
            chunk = log.chunk_of(number)
            with log.phases.timing("stage", label.name, label.bytes, chunk, _lane()):
                target.host[:] = source.host
            if label.kind == "upload":
                copy(pinned)
        finally:
            staging.give_back(block)

    for move in which:
        if move.mode != "staged":
            copy(move)
    if staged := [move for move in which if move.mode == "staged"]:
        in_parallel(partial(stage, worker.staging(log.phases)), _in_blocks(staged))


def download_now(extent: Extent) -> None:
    """Bring to the host what it lacks of one device's extent, outside any run's timeline."""
    store, copy, box = extent
    if copy is None:
        return
    log = EventLog(Phases())
    for gap in store.current().gaps(box):
        found = moves(CommandLabel(0, "download", ""), Extent(store, copy, gap))
        copy_now([move for _, move in found], copy.worker, copy.worker.kernels, log)
        store.received(None, gap)
    log.resolve()


def upload_now(copy: DeviceCopy, host: Bytes, offset: int) -> None:
    """Put any bytes in a device's memory, on many threads and outside any run's timeline."""
    worker, queue, is_large = copy.worker, copy.worker.uploads, host.size > BLOCK_BYTES
    if is_large and worker.in_host_memory:
        flags = cl.map_flags.WRITE
        mapped, _ = cl.enqueue_map_buffer(queue, copy.memory, flags, offset, host.shape, host.dtype)
        try:
            copy_into(mapped, host)
        finally:
            mapped.base.release(queue).wait()
    elif host.size:
        mode = "staged" if is_large else "copy"
        move = Move(CommandLabel(0, "upload", ""), host, copy.memory, offset, mode)
        copy_now([move], worker, queue, EventLog(Phases()))


def _in_blocks(staged: Sequence[Move]) -> list[Move]:
    """Equal blocks, as many for each thread, so that none works on alone at the end."""
    total = sum(move.host.size for move in staged)
    turns = -(-total // (COPY_THREADS * BLOCK_BYTES))
    size, blocks = max(-(-total // (COPY_THREADS * turns)), _SMALLEST_BLOCK), []
    for move in staged:
        rows = size * len(move.host) // move.host.size
        for first in range(0, len(move.host), rows):
            part, offset = move.host[first : first + rows], move.offset + first * (move.pitch or 1)
            label = move.label._replace(bytes=part.size)
            blocks.append(move._replace(label=label, host=part, offset=offset))
    return blocks


def _lane() -> str:
    name = threading.current_thread().name
    return name.replace("_", " ") if name.startswith("copy_") else "copy"
