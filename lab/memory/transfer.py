"""The routes between host and device: choosing one, and carrying bytes along it."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import pyopencl as cl

from lab.devices import quirks
from lab.devices.pinning import BLOCK_BYTES, Staging
from lab.devices.pool import Worker
from lab.devices.recorder import Call, Log, Recorder
from lab.devices.threads import COPY_THREADS, in_parallel
from lab.memory.store import DeviceCopy, Move, Store
from lab.records.units import Bytes

SMALL_BYTES = 256 * 2**10  # a pageable copy of less is over before a cleverer one has begun
_SMALLEST_BLOCK = 2 * 2**20  # less is not worth waking a thread for


def choose_route(wanted: str, worker: Worker, store: Store, may_share: bool) -> str:
    """The route asked for if it is possible, else the best that is.

    Staging costs little to start and pinning little to repeat, so an array is staged on its first
    trip to a device and pinned from its second.
    """
    if wanted in ("copy", "staged") or (wanted == "pinned" and store.can_be_pinned):
        return wanted
    if worker.in_host_memory and wanted != "pinned":
        return "zero-copy" if may_share else "copy"
    if store.raw.size < SMALL_BYTES:
        return "copy"
    return "pinned" if store.can_be_pinned and store.is_copied_to(worker) else "staged"


def is_final(wanted: str, store: Store, copy: DeviceCopy) -> bool:
    """Whether the next run would choose the same route."""
    return wanted == "staged" or copy.route != "staged" or not store.can_be_pinned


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


def bring_home(store: Store, start: int, end: int, recorder: Recorder) -> None:
    """Make a range current on the host, from whichever devices hold it. No kernel is writing it."""
    with store.lock:
        if not (missing := store.on_host.gaps(start, end)):
            return
        try:
            for copy in store.copies:
                held = copy.current.within(start, end)
                if moves := [move for span in held for move in store.to_host(copy, *span)]:
                    _download_now(moves, copy.worker, recorder)
        except BaseException:  # a download counts as done once planned
            for span in missing:
                store.on_host.remove(*span)
            raise


def gather_for(store: Store, copy: DeviceCopy, start: int, end: int, recorder: Recorder) -> None:
    """Bring home what a device lacks of a range, so that it can be uploaded."""
    with store.lock:
        for gap in copy.current.gaps(start, end):
            bring_home(store, *gap, recorder)


def _download_now(moves: Sequence[Move], worker: Worker, recorder: Recorder) -> None:
    owners = [device.physical for device in recorder.devices]
    is_in_run = worker.device in owners
    index = owners.index(worker.device) if is_in_run else 0
    log = Log(recorder if is_in_run else Recorder(), index)
    name = f"{moves[0].name} from {worker.device.name}"
    with nullcontext() if is_in_run else recorder.phase("stage", name):
        if event := carry("download", moves, worker, worker.uploads, log):
            event.wait()
    log.settle()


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
        Call(partial(copy, is_blocking=blocking), kind, move.name, host.size, waits, move.witness)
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
