"""Recording pyopencl code that knows nothing of the lab."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from time import perf_counter

from lab.records.errors import LabError
from lab.results.timeline import Timeline
from lab.runtime.capturing.interception import intercepting
from lab.runtime.capturing.tape import Tape

_running: list[Tape] = []


class Capture:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    @cached_property
    def timeline(self) -> Timeline:
        """The first use waits for any command that is still running."""
        if self._tape.is_on:
            raise LabError("The capture is still running. Ask for its timeline after the `with`.")
        return Timeline(self._tape.trace())


@contextmanager
def capture(title: str = "The captured code") -> Iterator[Capture]:
    """Record the kernels, copies, fills, maps, builds and waits of every thread.

    Queues made inside it have profiling turned on; older ones need it already.
    """
    if _running:
        raise LabError(
            "A capture is already running. Mark parts of it with `with lab.span(name):`."
        )
    tape = Tape(title)
    _running.append(tape)
    try:
        with intercepting(tape):
            tape.is_on, tape.origin = True, perf_counter()
            try:
                yield Capture(tape)
            finally:
                tape.is_on, tape.ended = False, perf_counter()
    finally:
        _running.clear()


@contextmanager
def span(name: str) -> Iterator[None]:
    """Mark host work on the timeline of the running capture, if there is one."""
    start = perf_counter()
    try:
        yield
    finally:
        for tape in _running:
            tape.phase("work", str(name), max(start, tape.origin))
