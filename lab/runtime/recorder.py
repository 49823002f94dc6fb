"""Taking down what happens in a run, at the least cost to the run itself."""

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from lab.analysis.clocks import align
from lab.records.plan import Plan
from lab.records.trace import NO_CHUNK, Chunk, DeviceRecord, Span, Trace, host_span, span_table
from lab.runtime.devices import Devices
from lab.runtime.quirks import COMPILE_PAUSE_SECONDS

_INFO = cl.profiling_info
NANOSECOND = 1e-9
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
    kind: str
    name: str
    bytes: int = 0
    waits: bool = False  # for the command before it in its log, which is on another queue


class Log:
    """The commands that one device is given for one purpose, such as a chunk."""

    __slots__ = ("chunk", "device", "pending", "recorder")

    def __init__(self, recorder: "Recorder", device: int, chunk: int = NO_CHUNK) -> None:
        self.recorder, self.device, self.chunk = recorder, device, chunk
        self.pending: list[tuple[cl.Event, Call, float, float]] = []

    def enqueue(self, call: Call) -> cl.Event:
        after = [self.pending[-1][0]] if call.waits else None
        before = perf_counter()
        event = call.enqueue(wait_for=after)
        self.pending.append((event, call, before, perf_counter()))
        return event

    def settle(self) -> list[Command]:
        """Read the stamps of the commands, which have finished, and let go of their events."""
        now, commands = perf_counter(), []
        for event, call, before, after in self.pending:
            queued, submit, start, end = stamps = _stamps(event)
            longest = 2 * (now - before) / NANOSECOND
            if not (0 < queued <= submit <= start <= end and end - queued < longest):
                stamps = 0, 0, 0, 0
            commands.append(Command(self.device, self.chunk, *call[1:4], before, after, *stamps))
        self.pending.clear()
        self.recorder.commands += commands
        return commands

    def is_running(self) -> bool:
        return any(event.command_execution_status > 0 for event, *_ in self.pending)


def _stamps(event: cl.Event) -> tuple[int, int, int, int]:
    read = event.get_profiling_info
    try:
        return read(_INFO.QUEUED), read(_INFO.SUBMIT), read(_INFO.START), read(_INFO.END)
    except cl.Error:  # a failed command has none
        return 0, 0, 0, 0


class Recorder:
    """Collects tuples during a run; `trace` turns them into a table when somebody asks."""

    def __init__(self) -> None:
        self.origin = perf_counter()
        self.prepared = self.ended = self.origin
        self.title = ""
        self.devices = _NO_DEVICES
        self.commands: list[Command] = []
        self.chunks: list[Chunk] = []
        self.notes: list[str] = []
        self.routes: dict[int, dict[str, str]] = {}  # by device and argument
        self.first_launches: set[int] = set()  # chunks that a driver may have compiled for
        self.is_tuning = False  # auto has yet to settle on its devices
        self._markers: list[Log] = []
        self._phases: list[tuple[str, str, str, float, float, int, int]] = []

    @contextmanager
    def phase(
        self, kind: str, name: str, size: int = 0, chunk: int = NO_CHUNK, lane: str = "host"
    ) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self._phases.append((lane, kind, name, start, perf_counter(), size, chunk))

    @property
    def was_warm(self) -> bool:
        paid_once = any(phase[1] in ("build", "alloc") for phase in self._phases)
        return not (paid_once or self.first_launches or self.is_tuning)

    def read_clock(self, device: int, queue: cl.CommandQueue) -> None:
        """Enqueue markers until one is quick enough to place the device's clock closely."""
        log = Log(self, device)
        self._markers.append(log)
        for _ in range(_CLOCK_READINGS):
            log.enqueue(Call(partial(cl.enqueue_marker, queue), "clock", ""))
            *_, before, after = log.pending[-1]
            if after - before < 2 * _CLOCK_GOAL:
                break
        queue.flush()

    def trace(self, plan: Plan) -> Trace:
        for log in self._markers:
            cl.wait_for_events([event for event, *_ in log.pending])
            log.settle()
        self._markers.clear()
        spans = self._host_spans()
        records = []
        notes = [self.devices.note, *self.notes]
        for index, (label, device) in enumerate(
            zip(self.devices.labels, self.devices, strict=True)
        ):
            own, error = self._device_spans(index)
            spans += own + self._compile_pauses(own, label)
            driver = f"{device.driver} {device.driver_version}"
            routes = self.routes.get(index, {})
            notes += [
                f"{name} could not go {plan.transfer} to {label}, and went {route}"
                for name, route in routes.items()
                if plan.transfer not in ("auto", route)
            ]
            records.append(DeviceRecord(label, device.name, device.kind, driver, error, routes))
        return Trace(
            wall=self.ended - self.origin,
            spans=span_table(spans),
            devices=tuple(records),
            chunks=tuple(sorted(self.chunks, key=lambda chunk: chunk.number)),
            title=self.title,
            machine=_machine(),
            plan={name: _plain(value) for name, value in vars(plan).items()},
            notes=tuple(filter(None, notes)),
        )

    def _host_spans(self) -> list[Span]:
        phases = list(self._phases)
        # Whatever the host does before the first chunk, between the named phases, is set-up.
        named = sorted(phase[3:5] for phase in phases if phase[3] < self.prepared)
        position = self.origin
        for start, end in [*named, (self.prepared, self.prepared)]:
            if start > position:
                phases.append(("host", "setup", "prepare", position, start, 0, NO_CHUNK))
            position = max(position, end)
        return [
            host_span(lane, kind, name, start - self.origin, end - self.origin, size, chunk)
            for lane, kind, name, start, end, size, chunk in phases
        ]

    def _device_spans(self, device: int) -> tuple[list[Span], float | None]:
        own = [command for command in self.commands if command.device == device]
        wall = self.ended - self.origin
        sane = [c for c in own if c.is_sane]
        times, error = {}, None
        if any(command.kind != "clock" for command in sane):
            zero = sane[0].queued  # subtracted as integers: a float cannot hold a date in ns
            stamps = np.array([[stamp - zero for stamp in c[-4:]] for c in sane]) * NANOSECOND
            before, after = np.array([(c.before, c.after) for c in sane]).T - self.origin
            alignment = align(before, stamps[:, 0], after)
            on_host = alignment.to_host(stamps).clip(0, wall).tolist()
            times, error = dict(zip(sane, on_host, strict=True)), alignment.error
        spans = []
        for c in own:
            if c.kind != "clock":
                queued, submit, start, end = times.get(c, [c.after - self.origin] * 4)
                when = queued, submit, start, end
                spans.append(
                    Span(device, c.kind, c.kind, c.name, *when, c.bytes, c.chunk, c in times)
                )
        return spans, error

    def _compile_pauses(self, spans: list[Span], label: str) -> list[Span]:
        pauses = []
        free = 0.0
        uploaded = {span.chunk: span.end for span in spans if span.kind == "upload"}
        for span in sorted((s for s in spans if s.kind == "kernel"), key=lambda s: s.start):
            ready = max(span.submit, free, uploaded.get(span.chunk, 0.0))
            if span.chunk in self.first_launches and span.start - ready > COMPILE_PAUSE_SECONDS:
                name = f"{span.name}, at its first launch on {label}"
                pauses.append(host_span("driver", "build", name, ready, span.start, 0, span.chunk))
            free = span.end
        return pauses


def _machine() -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "pyopencl": cl.VERSION_TEXT,
        "date": date.today().isoformat(),
    }


def _plain(value: object) -> object:
    """A plan's value as JSON can hold it."""
    if isinstance(value, tuple):
        return [_plain(part) for part in value]
    if isinstance(value, str | int | float | None):
        return value
    return getattr(value, "__name__", None) or getattr(value, "name", None) or repr(value)
