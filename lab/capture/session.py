"""Beginning and ending a capture of this process: by the layer, or else of pyopencl's calls."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter

import pyopencl as cl

from lab.capture.interception import Interception, with_profiling
from lab.capture.layer.running import LayerRecorder
from lab.capture.layer.standby import layer_in_process
from lab.capture.log import CaptureLog, SpanLabel
from lab.capture.patching import Function, Patches, Wrappers
from lab.capture.places import Places
from lab.capture.snapshots import Snapshots
from lab.devices import loader, quirks
from lab.devices.guard import interrupts_deferred
from lab.devices.threads import has_background_work, is_background, wait_for_background
from lab.records.errors import LabError

_COMPILE_SECONDS = 2.0
_ONLY_PYOPENCL = (
    "Only pyopencl's calls could be seen here. To see another library's, import lab before "
    "anything uses OpenCL, or run the program with `splitlab capture python script.py`. Both need "
    "Linux, and a loader that honours OPENCL_LAYERS."
)
_for_profiling = Patches()
_running: list[tuple[CaptureLog, Places, ExitStack]] = []


@contextmanager
def recording(log: CaptureLog) -> Iterator[None]:
    _refuse_if_running("Mark parts of it with `with lab.span(name):`.")
    wait_for_background(_COMPILE_SECONDS)  # it needs the drivers' settings, which are about to go
    try:
        with interrupts_deferred():
            _start(log)
        yield
    finally:
        log.is_on = False  # before any call, since Ctrl-C can land in one
        try:
            log.ended = perf_counter()
            _stop()
        finally:  # again, after a Ctrl-C that came just before that could defer it
            _stop()


def _start(log: CaptureLog) -> None:
    _stop()  # what two Ctrl-Cs in a row may have left
    _running.append((log, places := Places(), stack := ExitStack()))
    stack.enter_context(quirks.users_own_environment())
    stack.enter_context(loader.wheel_driver_registered())
    if layer := layer_in_process():
        recorder = LayerRecorder(layer, log, places)
        stack.callback(recorder.stop)
        log.origin = perf_counter()
        recorder.start(log)
    else:
        stack.callback((patches := Patches()).undo)
        interception, log.hint = Interception(log, places), _ONLY_PYOPENCL
        if log.journal:
            for setting in os.environ.items():
                log.journal.saw_setting(*setting)
        snapshots = Snapshots(log.journal, interception).wrappers() if log.journal else {}
        for wrappers in interception.wrappers(), snapshots:
            patches.apply(_in_foreground(wrappers) if has_background_work() else wrappers)
        log.origin = perf_counter()
    log.is_on = True


def _stop() -> None:
    with interrupts_deferred():
        while _running:
            _running.pop()[2].close()


def _in_foreground(wrappers: Wrappers) -> Wrappers:
    """A device that an earlier `lab.run` left getting ready is no part of the captured program."""

    def wrap(make: Callable[[Function], Function], original: Function) -> Function:
        stand_in = make(original)
        return lambda *args, **named: (original if is_background() else stand_in)(*args, **named)

    return {place: partial(wrap, make) for place, make in wrappers.items()}


def mark(name: str, start: float, kind: str = "work") -> None:
    """Host work that ends now."""
    end, thread = perf_counter(), threading.current_thread()
    lane = "host" if thread is threading.main_thread() else thread.name
    for log, places, _ in (each for each in _running[:] if each[0].is_on):
        log.phase(SpanLabel(kind, name, lane, place=places.here()), max(start, log.origin), end)


def profile_new_queues(is_wanted: bool) -> None:
    """So that a later capture can see their commands."""
    _refuse_if_running("Change this before it or after it.")
    _stop()
    _for_profiling.undo()
    if layer := layer_in_process():
        layer.splitlab_profile_queues(is_wanted)
    elif is_wanted:
        _for_profiling.apply({(cl.CommandQueue, "__init__"): with_profiling})


def _refuse_if_running(advice: str) -> None:
    if any(log.is_on for log, *_ in _running):
        raise LabError(f"A capture is already running. {advice}")
