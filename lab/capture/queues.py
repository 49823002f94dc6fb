"""A pyopencl queue's commands, which are held as events until their timestamps are read."""

import threading
from collections import deque
from time import perf_counter, sleep

import pyopencl as cl

from lab.capture.log import Lane
from lab.devices.discovery import describe
from lab.devices.timestamps import read_timestamps

# Reading stamps costs as much as enqueueing, so it is put off until after the capture if it can be.
# But an event takes up to a kilobyte. Each further queue holds half as many as the one before.
_MOST_EVENTS, _FEWEST_EVENTS = 2**16, 2**8
_FULLY_READ = 16  # while the program runs, the others give only their start and end
_PATIENCE_SECONDS = 5.0  # for a command that has not even started, as behind a user event


class QueueLane(Lane):
    def __init__(self, queue: cl.CommandQueue, number: int) -> None:
        super().__init__(f"queue {number + 1}", describe(queue.device))
        # A reference of our own: pyopencl retires the user's at the end of a `with`.
        self.queue = cl.CommandQueue.from_int_ptr(queue.int_ptr, retain=True)
        self.is_profiled = bool(queue.properties & cl.command_queue_properties.PROFILING_ENABLE)
        self.pending: deque[tuple[cl.Event, float, float, int, int]] = deque()
        self.harvest_at = self._batch = max(_MOST_EVENTS >> number, _FEWEST_EVENTS)
        self._lock = threading.Lock()

    def harvest(self, fully_read: int = _FULLY_READ, regardless: bool = False) -> None:
        with self._lock:
            pending, rows, brackets = self.pending, list[int](), list[float]()
            for count in range(len(pending)):
                event, before, after, label, size = pending[0]
                timestamps = read_timestamps(event, briefly=count % fully_read > 0)
                if not timestamps[3]:  # only then is it worth asking whether it has ended
                    if not regardless and event.command_execution_status > 0:
                        break
                    timestamps = read_timestamps(event)
                pending.popleft()
                rows += timestamps
                rows += label, size
                brackets += before, after
            self.rows.fromlist(rows)
            self.brackets.fromlist(brackets)
            self.harvest_at = len(pending) + self._batch

    def finish(self) -> None:
        self.queue.flush()
        give_up, running = perf_counter() + _PATIENCE_SECONDS, cl.command_execution_status.RUNNING
        while self.pending and perf_counter() < give_up:
            count = len(self.pending)
            self.harvest(fully_read=1)
            if len(self.pending) < count or self.pending[0][0].command_execution_status == running:
                give_up = perf_counter() + _PATIENCE_SECONDS
            sleep(0.001 if self.pending else 0)
        self.harvest(fully_read=1, regardless=True)
