"""Beginning and ending the capture of this process's own pyopencl calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import pyopencl as cl

from lab.capture.interception import Interception, with_profiling
from lab.capture.log import CaptureLog
from lab.capture.patching import Patches
from lab.capture.snapshots import Snapshots
from lab.devices import loader, quirks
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
            _for_capture.apply(interception.wrappers())
            _for_capture.apply(snapshots)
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
