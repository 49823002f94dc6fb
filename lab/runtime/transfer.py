"""The routes between host and device: choosing one, and carrying bytes along it."""

import threading
from collections.abc import Sequence
from functools import partial

import pyopencl as cl

from lab.runtime import quirks
from lab.runtime.buffer import Buffer, Move
from lab.runtime.elements import Bytes
from lab.runtime.pinning import BLOCK_BYTES, Staging
from lab.runtime.recorder import Call, Log
from lab.runtime.threads import COPY_THREADS, in_parallel
from lab.runtime.workers import Worker

SMALL_BYTES = 256 * 2**10  # a pageable copy of less is over before a cleverer one has begun
_SMALLEST_BLOCK = 2 * 2**20  # less is not worth waking a thread for


def choose_route(wanted: str, worker: Worker, buffer: Buffer, may_share: bool) -> str:
    """The route asked for if it is possible, else the best that is.

    Staging costs little to start and pinning little to repeat, so an array is staged on its first
    trip to a device and pinned from its second.
    """
    if wanted in ("copy", "staged") or (wanted == "pinned" and buffer.can_be_pinned):
        return wanted
    if worker.in_host_memory and wanted != "pinned":
        return "zero-copy" if may_share else "copy"
    if buffer.raw.size < SMALL_BYTES:
        return "copy"
    return "pinned" if buffer.can_be_pinned and buffer.is_copied_to(worker) else "staged"


def blocks_caller(route: str, worker: Worker) -> bool:
    """A GPU driver's "non-blocking" copy from pageable memory blocks all the same."""
    return route == "staged" or (route == "copy" and not worker.in_host_memory)


def carry(
    kind: str,
    moves: Sequence[Move],
    worker: Worker,
    queue: cl.CommandQueue,
    log: Log,
    waits: bool = False,
) -> cl.Event | None:
    """Start an "upload" or a "download" of the moves, behind the log's last command if `waits`.

    They are done when the event is, or already if there is none.
    """
    event, staged = None, []
    for move in moves:
        if move.route == "staged":
            staged.append(move)
        else:
            event = _enqueue(kind, move, move.host, queue, log, waits and not event, blocking=False)
    if staged:
        queue.flush()
        stage = partial(_stage, kind, worker.staging(log.recorder), queue, log, waits)
        in_parallel(stage, _in_blocks(staged))
    return event


def fetch(move: Move, worker: Worker, log: Log) -> None:
    """Download now, straight into the move's host memory."""
    _enqueue("download", move, move.host, worker.downloads, log, False, blocking=True)


def _enqueue(
    kind: str,
    move: Move,
    host: Bytes,
    queue: cl.CommandQueue,
    log: Log,
    waits: bool,
    blocking: bool,
) -> cl.Event:
    if kind == "upload":
        copy = partial(cl.enqueue_copy, queue, move.memory, host, dst_offset=move.offset)
    else:
        copy = partial(cl.enqueue_copy, queue, host, move.memory, src_offset=move.offset)
    event = log.enqueue(
        Call(partial(copy, is_blocking=blocking), kind, move.name, host.size, waits)
    )
    if blocking:
        quirks.see_through(event)
    return event


def _stage(
    kind: str,
    staging: Staging,
    queue: cl.CommandQueue,
    log: Log,
    waits: bool,
    move: Move,
) -> None:
    """One blocking copy and one memcpy: every further call would wait for the interpreter lock."""
    block = staging.take()
    try:
        pinned = block[: move.host.size]
        if kind == "download":
            _enqueue(kind, move, pinned, queue, log, waits, blocking=True)
        source, target = (move.host, pinned) if kind == "upload" else (pinned, move.host)
        with log.recorder.phase("stage", move.name, pinned.size, log.chunk, _lane()):
            target[:] = source
        if kind == "upload":
            _enqueue(kind, move, pinned, queue, log, waits, blocking=True)
    finally:
        staging.give_back(block)


def _in_blocks(moves: Sequence[Move]) -> list[Move]:
    each = sum(move.host.size for move in moves) // COPY_THREADS
    size = min(max(each, _SMALLEST_BLOCK), BLOCK_BYTES)
    return [
        move._replace(host=move.host[start : start + size], offset=move.offset + start)
        for move in moves
        for start in range(0, move.host.size, size)
    ]


def _lane() -> str:
    name = threading.current_thread().name
    return name.replace("_", " ") if name.startswith("copy_") else "copy"
