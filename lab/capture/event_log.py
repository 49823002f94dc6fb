"""Where a capture takes down commands: as flat arrays of numbers, since there may be millions."""

import threading
import warnings
from array import array
from collections import deque
from contextlib import suppress
from time import perf_counter, sleep
from typing import NamedTuple

import pyopencl as cl

from lab.capture.contents import Content, Contents
from lab.devices.discovery import Device, describe
from lab.devices.timestamps import read_timestamps
from lab.records.trace import Sizes

# Reading stamps costs as much as enqueueing, so it is put off until after the capture if it can be.
# But an event takes up to a kilobyte. Each further queue holds half as many as the one before.
_MOST_EVENTS, _FEWEST_EVENTS = 2**16, 2**8
_PATIENCE_SECONDS = 5.0  # for a command that has not even started, as behind a user event
UNPROFILED = (
    "A queue made before the capture has no profiling, so its commands are missing. Make it inside "
    "`with lab.capture():`, or with properties=cl.command_queue_properties.PROFILING_ENABLE."
)


class Lane:
    """One queue's commands."""

    def __init__(self, queue: cl.CommandQueue, number: int) -> None:
        # A reference of our own: pyopencl retires the user's at the end of a `with`.
        self.queue = cl.CommandQueue.from_int_ptr(queue.int_ptr, retain=True)
        self.name, self.device = f"queue {number + 1}", describe(queue.device)
        self.is_profiled = bool(queue.properties & cl.command_queue_properties.PROFILING_ENABLE)
        self.pending: deque[tuple[cl.Event, float, float, int, int]] = deque()
        self.harvest_at = self._batch = max(_MOST_EVENTS >> number, _FEWEST_EVENTS)
        self.rows, self.brackets = array("Q"), array("d")  # 4 stamps, label, bytes; before, after
        self._lock = threading.Lock()

    def harvest(self, regardless: bool = False) -> None:
        with self._lock:
            pending, rows, brackets = self.pending, list[int](), list[float]()
            while pending:
                event, before, after, label, size = pending[0]
                timestamps = read_timestamps(event)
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
            self.harvest()
            if len(self.pending) < count or self.pending[0][0].command_execution_status == running:
                give_up = perf_counter() + _PATIENCE_SECONDS
            sleep(0.001 if self.pending else 0)
        self.harvest(regardless=True)


class Label(NamedTuple):
    """What many spans have in common."""

    kind: str
    name: str
    lane: str = ""  # only of the spans that the host times
    global_size: Sizes = None
    local_size: Sizes = None
    content: Content | None = None
    device: Device | None = None  # of an upload that the host times


class Labels(dict[Label, int]):
    """Numbers each label at its first use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __missing__(self, label: Label) -> int:
        with self._lock:
            return self.setdefault(label, len(self))


class EventLog:
    def __init__(self, title: str) -> None:
        self.title, self.is_on = title, False
        self.origin = self.ended = perf_counter()
        self.lanes: dict[int, Lane] = {}  # by the queue's address, which the lane keeps in use
        self.labels, self.contents = Labels(), Contents()
        self.phases = array("d")  # label, start, end, bytes
        self.sources: dict[str, tuple[str, str]] = {}  # a kernel's text and options, by its name
        self._lock = threading.Lock()

    def lane(self, queue: cl.CommandQueue) -> Lane:
        with self._lock:
            if queue.int_ptr not in self.lanes:
                lane = self.lanes[queue.int_ptr] = Lane(queue, len(self.lanes))
                if not lane.is_profiled:
                    warnings.warn(UNPROFILED, stacklevel=4)
            return self.lanes[queue.int_ptr]

    def phase(
        self, kind: str, name: str, start: float, size: int = 0, content: Content | None = None
    ) -> None:
        """Host work that ends now."""
        end, thread = perf_counter(), threading.current_thread()
        lane = "host" if thread is threading.main_thread() else thread.name
        self.phases.extend(
            (self.labels[Label(kind, name, lane, content=content)], start, end, size)
        )

    def note_source(self, program: cl._Program, names: list[str], text: object = None) -> None:
        """`text` is what was to be built, since a program from pyopencl's cache has no source."""
        with suppress(cl.Error, UnicodeError):
            text = text if isinstance(text, str) else program.get_info(cl.program_info.SOURCE)
            device = program.get_info(cl.program_info.DEVICES)[0]
            options = program.get_build_info(device, cl.program_build_info.OPTIONS)
            self.sources |= dict.fromkeys(names, (text, options))
