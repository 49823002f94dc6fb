"""The guard around every stretch of code that calls an OpenCL driver.

Python raises KeyboardInterrupt wherever the main thread happens to be. Between an enqueue and its
being recorded, that would leave a device writing to the user's array after the run has raised, and
inside a pyopencl call it can abort the interpreter. So the guard holds Ctrl-C back, and guarded
code calls `check` at the places where it is safe to stop.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from lab.devices import loader
from lab.records.errors import LabError, RunError


class _Deferral:
    """The SIGINT handler of one guarded stretch. It passes signals on to the one it replaced."""

    def __init__(self, previous: Callable[[int, FrameType | None], object]) -> None:
        self.previous, self.is_pending, self.is_open = previous, False, False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_open:
            self.is_open = False  # the lab's own code runs next, to clean up
            self.previous(number, frame)
            self.is_open = True
        else:
            self.is_pending = True

    def deliver(self) -> None:
        if self.is_pending:
            self.is_pending = False
            self.previous(signal.SIGINT, None)


class _Thread(threading.local):
    deferral: _Deferral | None = None  # only the main thread gets signals, and so has one


_thread = _Thread()
_is_forked = _had_driver = False


@contextmanager
def driver_calls() -> Iterator[None]:
    """Defer Ctrl-C until `check` or the end, and refuse a process in which a driver would hang."""
    if _is_forked:
        raise LabError(
            "This process was forked from one that had used OpenCL, and a driver does not survive "
            "a fork. Start workers with multiprocessing.get_context('spawn')."
        )
    outer, previous = _thread.deferral, signal.getsignal(signal.SIGINT)
    is_deferred = outer is not None and not outer.is_open
    if (
        is_deferred
        or not callable(previous)
        or threading.current_thread() != threading.main_thread()
    ):
        yield
        return
    signal.signal(signal.SIGINT, deferral := _Deferral(previous))
    _thread.deferral = deferral
    try:
        yield
    finally:
        _thread.deferral = outer
        if (current := signal.signal(signal.SIGINT, previous)) is not deferral:
            signal.signal(signal.SIGINT, current)  # a hook has set a handler of its own
        deferral.deliver()


def check() -> None:
    """Act on a deferred Ctrl-C now, which usually raises KeyboardInterrupt."""
    if deferral := _thread.deferral:
        deferral.deliver()


def call_user(what: str, function: Callable[[Any], Any], argument: object) -> Any:
    """Call a hook, a policy or a test of the user's, which Ctrl-C may interrupt at any point."""
    deferral = _thread.deferral or _Deferral(signal.default_int_handler)
    deferral.deliver()
    try:
        deferral.is_open = True
        return function(argument)
    except Exception as error:
        raise RunError(f"{what} raised {type(error).__name__}: {error}") from error
    finally:
        deferral.is_open = False


def _before_fork() -> None:
    global _had_driver
    _had_driver = loader.has_loaded_a_driver()


def _after_fork() -> None:
    global _is_forked
    _is_forked = _had_driver


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
