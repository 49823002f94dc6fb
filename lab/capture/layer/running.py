"""Recording with the layer: of a program that the lab starts, or of the lab's own process."""

import atexit
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from time import perf_counter, sleep
from typing import Any
from weakref import ref

import pyopencl as cl

from lab.capture.layer.applying import IGNORED, Applier
from lab.capture.layer.building import built_layer
from lab.capture.layer.reading import Process, Surroundings
from lab.capture.layer.standby import layers_with, lent_loader
from lab.capture.layer.steps import read_steps
from lab.capture.log import PATIENCE_SECONDS, UNPROFILED, CaptureLog
from lab.capture.origins import Origins
from lab.capture.patching import Function, Patches
from lab.capture.places import Places
from lab.devices import loader, quirks
from lab.devices.discovery import Device, discover
from lab.devices.threads import background_threads, has_background_work
from lab.records.errors import LabError, trying_to
from lab.records.names import unnumbered

_FAILED = "The layer could not write all of its log, so the end is missing. The disk may be full."
_HELD_UP = 2  # as splitlab_harvest says it


def run_under_layer(
    command: Sequence[str],
    log: CaptureLog | None,
    applier: Applier | None = None,
    is_quiet: bool = False,
) -> int:
    """Fill in the log, if there is one, and return the exit status as a shell would give it."""
    if sys.platform != "linux":
        raise LabError(
            "A program can be run under the lab's layer only on Linux. Here, a Python script can "
            "still be captured with `splitlab capture script.py`."
        )
    command = _runnable(*command)
    with TemporaryDirectory(prefix="splitlab-") as folder, TemporaryDirectory() as links:
        variables = {"OPENCL_LAYERS": layers_with(built_layer()), "SPLITLAB_LOG": folder}
        variables |= _variables_for(log)
        with ExitStack() as stack:
            stack.enter_context(quirks.users_own_environment())
            stack.enter_context(loader.wheel_driver_registered())
            variables |= lent_loader(Path(links))
            variables |= stack.enter_context(applier.serving(Path(folder))) if applier else {}
            origin = perf_counter()  # on Linux, the layer's clock too
            status = _status_of(command, {**os.environ, **variables}, is_quiet)
            ended = perf_counter()
        if log:
            log.origin, log.ended = origin, ended
            log.notes += [] if any(Path(folder).iterdir()) else [IGNORED]
            _read(log, Path(folder), Surroundings())
    if status < 0 and log:
        log.notes.append(
            f"The program was ended by signal {-status} ({signal.strsignal(-status)})."
        )
    return 128 - status if status < 0 else status


def _runnable(name: str, *arguments: str) -> list[str]:
    """A file in this folder needs no "./", and a Python script or module runs in this Python."""
    if name == "-m":
        return [sys.executable, name, *arguments]
    path = os.path.expanduser(name)
    if not (found := os.path.abspath(path) if Path(path).is_file() else shutil.which(path)):
        raise LabError(f"There is no file {name}.")
    runner = [sys.executable] if Path(found).suffix.lower() == ".py" else []
    return [*runner, path if os.sep in path else found, *arguments]


def _variables_for(log: CaptureLog | None) -> dict[str, str]:
    if not (log and log.journal):
        return {} if log else {"SPLITLAB_NO_TIMELINE": "1"}
    return {
        "SPLITLAB_SNAPSHOT_LIMIT": str(log.journal.limit),
        "SPLITLAB_READ_LIMIT": str(log.journal.read_limit),
        "SPLITLAB_KERNELS": _wanted(log),
    }


class LayerRecorder:
    """One capture of the lab's own process. Its files are read when the capture is first used."""

    def __init__(self, layer: ctypes.CDLL, log: CaptureLog, places: Places) -> None:
        self._layer, self._log, self._places, self._patches = layer, ref(log), places, Patches()
        self._folder, self._number = Path(mkdtemp(dir=_folder_of_logs())), 0
        self._here, self._has_background = places.here, has_background_work()

    def start(self, log: CaptureLog) -> None:
        for abandoned in [each for each in _unread if not each._log()]:
            abandoned._discard()  # here, and not in a finalizer, which would swallow a Ctrl-C
        _unread.append(self)
        self._patches.apply({(cl.Program, "build"): self._telling_source})
        limit, wanted = log.journal.limit if log.journal else 0, _wanted(log).encode()
        self._number = self._layer.splitlab_start(bytes(self._folder), limit, wanted, self._here)
        log.finish = self._finish

    def stop(self) -> None:
        has_unprofiled = self._layer.splitlab_stop()
        self._patches.undo()
        self._places.threads.update((e.native_id or 0, e.name) for e in threading.enumerate())
        if has_unprofiled:
            warnings.warn(UNPROFILED, stacklevel=6)

    def _telling_source(self, original: Function) -> Function:
        """A program from pyopencl's cache has a source only on the Python side."""

        def build(program: cl.Program, *args: Any, **keywords: Any) -> Any:
            source, built = vars(program).get("_source"), original(program, *args, **keywords)
            if source and isinstance(source, str):
                self._layer.splitlab_note_source(built.int_ptr, source.encode(errors="replace"))
            return built

        return build

    def _finish(self, log: CaptureLog) -> None:
        give_up = perf_counter() + PATIENCE_SECONDS
        while (state := self._layer.splitlab_harvest(self._number)) and perf_counter() < give_up:
            give_up = give_up if state == _HELD_UP else perf_counter() + PATIENCE_SECONDS
            sleep(0.001)
        log.finish = None
        self._layer.splitlab_release(self._number)
        known = discover() if discover.cache_info().currsize else ()
        ignored = background_threads() if self._has_background else frozenset[int]()
        devices = {each.handle.int_ptr: each for each in known}
        _read(
            log,
            self._folder,
            Surroundings(devices, self._places.by_id, self._places.threads, ignored),
        )
        self._discard()

    def _discard(self) -> None:
        self._layer.splitlab_drop(self._number)
        self._layer.splitlab_release(self._number)
        shutil.rmtree(self._folder, ignore_errors=True)
        _unread.remove(self)


_unread: list[LayerRecorder] = []


@cache
def _folder_of_logs() -> str:
    folder, owner = mkdtemp(prefix="splitlab-"), os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(folder, ignore_errors=True))
    return folder


def _wanted(log: CaptureLog) -> str:
    """What the layer looks for in a kernel's name, which may be a mangled one."""
    names = map(unnumbered, log.journal.kernels if log.journal else ())
    return "\n".join(re.split("<", name)[0] for name in names)


def _read(log: CaptureLog, folder: Path, around: Surroundings) -> None:
    from lab.capture.layer.spans import first_instant, read_spans  # which loads pandas

    starts = {each: first_instant(each) for each in folder.iterdir()}
    active, origins = sorted(filter(starts.get, starts), key=starts.__getitem__), Origins()
    devices: dict[object, Device] = {}
    for number, own in enumerate(active, 1):
        process = Process(log, own, number if len(active) > 1 else 0, around)
        process.read_objects(devices, origins)
        if log.journal:
            read_steps(process, log.journal)
        read_spans(process)
        log.notes += [UNPROFILED for lane, _ in process.queues.values() if not lane.is_profiled]
    if any(folder.glob("*/*.failed")):
        log.notes.append(_FAILED)


def _status_of(command: Sequence[str], environment: dict[str, str], is_quiet: bool) -> int:
    """A terminal sends Ctrl-C to the program too. The lab outlives it, to show what it did."""
    with trying_to("run", command[0]):
        output = subprocess.DEVNULL if is_quiet else None
        program = subprocess.Popen(
            command, env=environment, close_fds=False, stdout=output, stderr=output
        )

    handlers: dict[int, Any] = {
        signal.SIGINT: signal.SIG_IGN,
        signal.SIGTERM: lambda *_: program.terminate(),
    }
    with ExitStack() as stack:
        for number in handlers if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, handlers[number]))
        return program.wait()
