"""Taking down what happens in a run, at the least cost to the run itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import Event
from time import perf_counter
from typing import NamedTuple

import pyopencl as cl

from lab.devices.discovery import Devices
from lab.records.errors import Stopped
from lab.records.trace import (
    NO_CHUNK,
    Chunk,
    Span,
    host_span,
)

_QUEUED, _SUBMIT, _START, _END = (
    getattr(cl.profiling_info, name) for name in ("QUEUED", "SUBMIT", "START", "END")
)
NANOSECOND = 1e-9
_MOST_EVENTS = 2**16
_CLOCK_GOAL = 15e-6
_CLOCK_READINGS = 4
_NO_DEVICES = Devices([])


class Command(NamedTuple):
    """A finished command. Its stamps are nanoseconds on its device's clock, or 0 if impossible."""

    device: int
    chunk: int
    kind: str
    name: str
    bytes: int
    before: float  # the host's clock on either side of the enqueue
    after: float
    queued: int
    submit: int
    start: int
    end: int

    @property
    def is_sane(self) -> bool:
        return self.end > 0


class Call(NamedTuple):
    """How to enqueue a command, and what to call it."""

    enqueue: Callable[..., cl.Event]  # takes wait_for=
    kind: str  # a span's; or "marker", which makes none; or "parent", a kernel that has children
    name: str
    bytes: int = 0
    waits: bool = False  # for the command before it in its log, which is on another queue
    witness: Callable[[Command], None] | None = None


class Log:
    """The commands that one device is given for one purpose, such as a chunk."""

    __slots__ = ("chunk", "device", "pending", "recorder")

    def __init__(self, recorder: "Recorder", device: int, chunk: int = NO_CHUNK) -> None:
        self.recorder, self.device, self.chunk = recorder, device, chunk
        # With the host's clock before and after. Plain tuples, as a chain adds one every 5 µs.
        self.pending: list[tuple[cl.Event, Call, float, float]] = []

    def enqueue(self, call: Call) -> cl.Event:
        after = [self.pending[-1][0]] if call.waits else None
        before = perf_counter()
        event = call.enqueue(wait_for=after)
        self.pending.append((event, call, before, perf_counter()))
        return event

    def settle_oldest(self, keep: int) -> None:
        """Stamps are best read after a run, but an event takes half a kilobyte until then."""
        if len(self.pending) > _MOST_EVENTS + keep:
            self.settle(-max(keep, _MOST_EVENTS // 2) if keep else None)

    def settle(self, count: int | None = None) -> list[Command]:
        """Read the stamps of the first commands, which have ended, and let go of their events."""
        now, commands = perf_counter(), []
        for event, call, before, after in self.pending[:count]:
            is_parent = call.kind == "parent"
            queued, submit, start, end = timestamps = read_timestamps(event, is_parent)
            longest = 2 * (now - before) / NANOSECOND
            if not (0 < queued <= submit <= start <= end and end - queued < longest):
                timestamps = 0, 0, 0, 0
            what = "kernel" if is_parent else call.kind, call.name, call.bytes
            commands.append(Command(self.device, self.chunk, *what, before, after, *timestamps))
            if call.witness:
                call.witness(commands[-1])
        del self.pending[:count]
        self.recorder.commands += commands
        return commands

    def is_running(self) -> bool:
        return any(event.command_execution_status > 0 for event, *_ in self.pending[::-1])


def read_timestamps(event: cl.Event, with_children: bool = False) -> tuple[int, int, int, int]:
    read, last = event.get_profiling_info, cl.profiling_info.COMPLETE if with_children else _END
    try:
        return read(_QUEUED), read(_SUBMIT), read(_START), read(last)
    except cl.Error:  # it failed, or has not ended
        return 0, 0, 0, 0


class Recorder:
    """Collects tuples during a run; `tables.trace_of` makes a table of them if somebody asks."""

    def __init__(self, stop: Event | None = None) -> None:
        self.origin = perf_counter()
        self._stop = stop
        self.prepared = self.ended = self.origin
        self.title = ""
        self.devices = _NO_DEVICES
        self.commands: list[Command] = []
        self.chunks: list[Chunk] = []
        self.unfinished: list[Chunk] = []  # in flight when the run failed
        self.notes: list[str] = []
        self.routes: dict[int, dict[str, str]] = {}  # by device and argument
        self.first_launches: set[int] = set()  # chunks that a driver may have compiled for
        self.is_tuning = False  # auto has yet to settle on its devices
        self.phases: list[Span] = []  # the host's, with times not yet counted from the origin
        self._unread: list[Log] = []

    @contextmanager
    def phase(
        self, kind: str, name: str, size: int = 0, chunk: int = NO_CHUNK, lane: str = "host"
    ) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.phases.append(host_span(lane, kind, name, start, perf_counter(), size, chunk))

    def check_stop(self) -> None:
        if self._stop and self._stop.is_set():
            raise Stopped("Stopped.")

    @property
    def was_warm(self) -> bool:
        paid_once = any(phase.kind in ("build", "alloc") for phase in self.phases)
        return not (paid_once or self.first_launches or self.is_tuning)

    def read_later(self, *logs: Log) -> None:
        """Their kernels' stamps, when the trace is asked for. A transfer would hold its array."""
        for log in logs:
            kernels = Log(self, log.device, log.chunk)
            entries, log.pending = log.pending, []
            for entry in entries:
                _, call, _, _ = entry
                (log if call.bytes else kernels).pending.append(entry)
            log.settle()
            self._unread.append(kernels)

    def read_clock(self, device: int, queue: cl.CommandQueue) -> None:
        """Enqueue markers until one is quick enough to place the device's clock closely."""
        log = Log(self, device)
        self._unread.append(log)
        for _ in range(_CLOCK_READINGS):
            log.enqueue(Call(partial(cl.enqueue_marker, queue), "marker", ""))
            *_, before, after = log.pending[-1]
            if after - before < 2 * _CLOCK_GOAL:
                break
        queue.flush()

    def settle(self) -> None:
        """Read every stamp that was left for later."""
        for log in self._unread:
            for event, *_ in log.pending[-1:]:
                if event.command_execution_status > 0 and not self.unfinished:
                    event.wait()
            log.settle()
        self._unread.clear()
