"""The routes between host and device: choosing one, and carrying bytes along it."""

import threading
from collections.abc import Sequence

import pyopencl as cl

from lab.runtime.buffer import Buffer, Move
from lab.runtime.pinning import BLOCK_BYTES
from lab.runtime.recorder import Log
from lab.runtime.threads import in_parallel
from lab.runtime.workers import Worker

SMALL_BYTES = 256 * 2**10  # a pageable copy of less is over before a cleverer one has begun


def choose_route(wanted: str, worker: Worker, buffer: Buffer, may_share: bool) -> str:
    """The route asked for if it is possible, else the best that is.

    Staging costs little to start and pinning little to repeat, so an array is staged on its first
    trip to a device and pinned from its second.
    """
    can_pin = buffer.raw.flags.writeable  # mapping may write, and read-only pages would fault
    if wanted in ("copy", "staged") or (wanted == "pinned" and can_pin):
        return wanted
    if worker.in_host_memory and wanted != "pinned":
        return "zero-copy" if may_share else "copy"
    if buffer.raw.size < SMALL_BYTES:
        return "copy"
    return "pinned" if can_pin and buffer.is_copied_to(worker) else "staged"


def blocks_caller(route: str, worker: Worker) -> bool:
    """A GPU driver's "non-blocking" copy from pageable memory blocks all the same."""
    return route == "staged" or (route == "copy" and not worker.in_host_memory)


def upload(worker: Worker, moves: Sequence[Move], log: Log) -> list[cl.Event]:
    """Start the moves; a kernel that needs them must wait for the events."""

    def stage(move: Move) -> cl.Event:
        with worker.staging(log.recorder).block() as block:
            pinned = block.raw[: move.host.size]
            with log.recorder.phase("stage", move.name, pinned.size, log.chunk, _lane()):
                pinned[:] = move.host
            block.upload = write(move._replace(host=pinned))
            worker.uploads.flush()
            return block.upload

    def write(move: Move) -> cl.Event:
        return log.enqueue(
            "upload", move.name, move.host.size, cl.enqueue_copy,
            worker.uploads, move.memory, move.host, dst_offset=move.offset, is_blocking=False,
        )  # fmt: skip

    events = [write(move) for move in moves if move.route != "staged"]
    worker.uploads.flush()
    return events + in_parallel(stage, _staged_blocks(moves))


def download(
    worker: Worker, moves: Sequence[Move], log: Log, after: list[cl.Event] | None = None
) -> cl.Event | None:
    """Start the moves once `after` has ended. They are done when the event is, or now if None."""

    def unstage(move: Move) -> None:
        with worker.staging(log.recorder).block() as block:
            pinned = block.raw[: move.host.size]
            read(move._replace(host=pinned)).wait()
            with log.recorder.phase("stage", move.name, pinned.size, log.chunk, _lane()):
                move.host[:] = pinned

    def read(move: Move) -> cl.Event:
        return log.enqueue(
            "download", move.name, move.host.size, cl.enqueue_copy,
            worker.downloads, move.host, move.memory,
            src_offset=move.offset, is_blocking=False, wait_for=after,
        )  # fmt: skip

    events = [read(move) for move in moves if move.route != "staged"]
    worker.downloads.flush()
    in_parallel(unstage, _staged_blocks(moves))
    return events[-1] if events else None


def _staged_blocks(moves: Sequence[Move]) -> list[Move]:
    return [
        move._replace(host=move.host[start : start + BLOCK_BYTES], offset=move.offset + start)
        for move in moves
        if move.route == "staged"
        for start in range(0, move.host.size, BLOCK_BYTES)
    ]


def _lane() -> str:
    name = threading.current_thread().name
    return name.replace("_", " ") if name.startswith("copy_") else "copy"
