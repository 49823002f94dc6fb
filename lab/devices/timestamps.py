"""Reading an event's timestamps in true nanoseconds, whatever its device's clock counts."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import repeat
from time import perf_counter, sleep

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from lab.analysis.clocks import FIRST_REAL_TIMESTAMP

NANOSECOND = 1e-9
_QUEUED, _SUBMIT, _START, _END = (
    getattr(cl.profiling_info, name) for name in ("QUEUED", "SUBMIT", "START", "END")
)
_GLANCE_SECONDS, _CLOSE_LOOK_SECONDS = 200e-6, 0.1

# Nanoseconds for each tick, only of the clocks that are far off. On Apple Silicon it is 41.67.
_ticks: dict[cl.Device, float] = {}


def read_timestamps(event: cl.Event, with_children: bool = False) -> tuple[int, int, int, int]:
    """A command's queued, submit, start and end times. All are 0 if it failed or is not done."""
    read, last = event.get_profiling_info, cl.profiling_info.COMPLETE if with_children else _END
    try:
        queued, submit, start, end = read(_QUEUED), read(_SUBMIT), read(_START), read(last)
    except cl.Error:
        return 0, 0, 0, 0
    if _ticks and (tick := _ticks.get(event.command_queue.device)):
        queued, submit, start, end = (int(t * tick) % 2**64 for t in (queued, submit, start, end))
    return queued, submit, start, end


def read_many(events: Sequence[cl.Event], in_full: int = 1) -> NDArray[np.uint64]:
    """A row for each. Only one in every `in_full` need give when it was queued and submitted."""
    rows, read = np.zeros((len(events), 4), np.uint64), cl.Event.get_profiling_info
    if not _ticks:
        with suppress(cl.Error):
            for column, key in enumerate((_QUEUED, _SUBMIT, _START, _END)):
                chosen = slice(None, None, in_full if column < 2 else 1)
                rows[chosen, column] = np.fromiter(
                    map(read, events[chosen], repeat(key)), np.uint64
                )
            return rows
    return np.array(list(map(read_timestamps, events)), np.uint64).reshape(-1, 4)


def calibrate(queue: cl.CommandQueue) -> None:
    """Time the clock of the queue's device against the host's, and correct it if it is far off."""
    if queue.device in _ticks:
        return
    memory = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4)

    def reading() -> tuple[float, int, float]:
        before = perf_counter()
        event = cl.enqueue_copy(queue, memory, np.zeros(4, np.uint8))
        event.wait()
        return before, read_timestamps(event)[3], perf_counter()

    for pause in (_GLANCE_SECONDS, _CLOSE_LOOK_SECONDS):
        before, first, after = reading()
        sleep(pause)
        next_before, second, next_after = reading()
        least, most, counted = (
            next_before - after,
            next_after - before,
            (second - first) * NANOSECOND,
        )
        if not first or counted <= 0 or least / 2 < counted < most * 2:
            return
    _ticks[queue.device] = (least + most) / 2 / counted


def device_seconds(launch: Callable[[], cl.Event]) -> float:
    """How long a launch took. The host's clock is used if the timestamps are not real."""
    before, event = perf_counter(), launch()
    event.wait()
    waited, (*_, start, end) = perf_counter() - before, read_timestamps(event)
    seconds = (end - start) * NANOSECOND
    return seconds if start >= FIRST_REAL_TIMESTAMP and 0 < seconds < 2 * waited else waited
