"""A pyopencl queue's commands, which are held as events until their timestamps are read."""

import threading
from bisect import bisect_left
from time import perf_counter, sleep
from typing import Any

import numpy as np
import pyopencl as cl

from lab.capture.log import PATIENCE_SECONDS, QueueLog
from lab.devices.discovery import describe
from lab.devices.timestamps import read_many, read_timestamps

# Reading timestamps costs as much as enqueueing, so it is put off for as long as it can be.
# But an event takes up to a kilobyte. Each further queue holds half as many as the one before.
_MOST_EVENTS, _FEWEST_EVENTS = 2**16, 2**8
_IN_FULL = 16  # while the program runs, only one in so many gives more than its start and end
_AT_ONCE, _FIELDS = 1024, 5


class QueueLane(QueueLog):
    def __init__(self, queue: cl.CommandQueue, number: int) -> None:
        super().__init__(f"queue {number + 1}", describe(queue.device))
        # A reference of our own: pyopencl retires the user's at the end of a `with`.
        self.queue = cl.CommandQueue.from_int_ptr(queue.int_ptr, retain=True)
        self.is_profiled = bool(queue.properties & cl.command_queue_properties.PROFILING_ENABLE)
        # Each command's event, before, after, label and bytes. Tuples would wake the collector.
        self.pending: list[Any] = []
        self.harvest_at = self._batch = _FIELDS * max(_MOST_EVENTS >> number, _FEWEST_EVENTS)
        self._lock = threading.Lock()

    def harvest(self, in_full: int = _IN_FULL, regardless: bool = False) -> None:
        """Take the timestamps of the commands that have ended, up to the first that has not."""
        with self._lock:
            while batch := self.pending[: _AT_ONCE * _FIELDS]:
                events, *others = (batch[field::_FIELDS] for field in range(_FIELDS))
                count = len(events) if regardless else bisect_left(events, True, key=_is_unfinished)
                timestamps = read_many(events[:count], in_full)
                # On a queue that runs out of order, an earlier one may not have ended.
                for place in () if regardless else np.flatnonzero(timestamps[:, 3] == 0):
                    if _is_unfinished(events[place]):
                        count = int(place)
                        break
                    timestamps[place] = read_timestamps(events[place])
                before, after, labels, sizes = (each[:count] for each in others)
                details = np.array([labels, sizes], np.uint64).T
                self.rows.frombytes(np.hstack([timestamps[:count], details]).tobytes())
                self.brackets.frombytes(np.array([before, after], float).T.tobytes())
                del self.pending[: count * _FIELDS]
                if count < len(events):
                    break
            self.harvest_at = len(self.pending) + self._batch

    def finish(self) -> None:
        self.queue.flush()
        give_up, running = perf_counter() + PATIENCE_SECONDS, cl.command_execution_status.RUNNING
        while self.pending and perf_counter() < give_up:
            count = len(self.pending)
            self.harvest(in_full=1)
            if len(self.pending) < count or self.pending[0].command_execution_status == running:
                give_up = perf_counter() + PATIENCE_SECONDS
            sleep(0.001 if self.pending else 0)
        self.unfinished = sum(map(_is_unfinished, self.pending[::_FIELDS]))
        self.harvest(in_full=1, regardless=True)


def _is_unfinished(event: cl.Event) -> bool:
    return bool(event.command_execution_status > 0)
