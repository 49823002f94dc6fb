"""Beginning and ending the capture of this process's own pyopencl calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter

import pyopencl as cl

from lab.capture.interception import Interception, with_profiling
from lab.capture.log import CaptureLog
from lab.capture.patching import Function, Patches, Wrappers
from lab.capture.snapshots import Snapshots
from lab.devices import loader, quirks
from lab.devices.threads import has_background_work, is_background
from lab.records.errors import LabError

_for_capture, _for_profiling = Patches(), Patches()
_latest: list[Interception] = []


@contextmanager
def recording(log: CaptureLog) -> Iterator[None]:
    _refuse_if_running("Mark parts of it with `with lab.span(name):`.")
    _for_capture.undo()  # what two Ctrl-Cs in a row may have left
    _latest[:] = [interception := Interception(log)]
    snapshots = Snapshots(log.journal, interception).wrappers() if log.journal else {}
    try:
        with quirks.users_own_environment(), loader.wheel_driver_registered():
            for wrappers in interception.wrappers(), snapshots:
                _for_capture.apply(_in_foreground(wrappers) if has_background_work() else wrappers)
            log.is_on, log.origin = True, perf_counter()
            try:
                yield
            finally:
                log.is_on, log.ended = False, perf_counter()
    finally:
        log.is_on = False
        try:
            _for_capture.undo()
        finally:  # again, after a Ctrl-C
            _for_capture.undo()
            _latest.clear()


def _in_foreground(wrappers: Wrappers) -> Wrappers:
    """A device that an earlier `lab.run` left getting ready is no part of the captured program."""

    def wrap(make: Callable[[Function], Function], original: Function) -> Function:
        stand_in = make(original)
        return lambda *args, **named: (original if is_background() else stand_in)(*args, **named)

    return {place: partial(wrap, make) for place, make in wrappers.items()}


def mark(name: str, start: float) -> None:
    for interception in _latest[:]:
        interception.phase("work", name, max(start, interception.log.origin))


def profile_new_queues(is_wanted: bool) -> None:
    """So that a later capture can see their commands."""
    _refuse_if_running("Change this before it or after it.")
    _for_capture.undo()
    _for_profiling.undo()
    _for_profiling.apply({(cl.CommandQueue, "__init__"): with_profiling} if is_wanted else {})


def _refuse_if_running(advice: str) -> None:
    if any(each.log.is_on for each in _latest):
        raise LabError(f"A capture is already running. {advice}")
