"""Recording pyopencl code that knows nothing of the lab."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from time import perf_counter

from lab.capture.event_log import EventLog
from lab.capture.interception import intercepting
from lab.capture.tables import trace_of
from lab.records.errors import LabError
from lab.results.timeline import Timeline

_running: list[EventLog] = []


class Capture:
    def __init__(self, log: EventLog) -> None:
        self._log = log

    @cached_property
    def timeline(self) -> Timeline:
        """The first use waits for any command that is still running."""
        if self._log.is_on:
            raise LabError("The capture is still running. Ask for its timeline after the `with`.")
        return Timeline(trace_of(self._log))


@contextmanager
def capture(title: str = "The captured code") -> Iterator[Capture]:
    """Record the kernels, copies, fills, maps, builds and waits of every thread.

    Queues made inside it have profiling turned on; older ones need it already.
    """
    if _running:
        raise LabError(
            "A capture is already running. Mark parts of it with `with lab.span(name):`."
        )
    log = EventLog(title)
    _running.append(log)
    try:
        with intercepting(log):
            log.is_on, log.origin = True, perf_counter()
            try:
                yield Capture(log)
            finally:
                log.is_on, log.ended = False, perf_counter()
    finally:
        _running.clear()


@contextmanager
def span(name: str) -> Iterator[None]:
    """Mark host work on the timeline of the running capture, if there is one."""
    start = perf_counter()
    try:
        yield
    finally:
        for log in _running:
            log.phase("work", str(name), max(start, log.origin))
