"""Stopping safely: Ctrl-C, a dashboard's Stop and timeouts.

Python raises KeyboardInterrupt wherever the main thread happens to be. Between an enqueue and its
being recorded, that would leave a device writing to the user's array after the run has raised, and
inside a pyopencl call it can abort the interpreter. So `driver_calls` holds Ctrl-C back, and code
inside it calls `checkpoint` at the places where it is safe to stop.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` spends 10 µs on enums
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from math import inf
from time import perf_counter
from types import FrameType
from typing import Any, Self

from lab.devices import loader
from lab.records.errors import LabError, RunError, RunTimeout, Stopped

NAP_SECONDS = 0.05  # the longest that any wait goes without a checkpoint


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
    stop: threading.Event | None = None
    deadline = inf
    overlaps = 0


_thread, _under_way, _activities = _Thread(), list["Activity"](), threading.RLock()
_is_forked = _had_driver = False


@contextmanager
def driver_calls(may_be_forked: bool = False) -> Iterator[None]:
    """Defer Ctrl-C until a checkpoint or the end. Refuse a process where a driver would hang."""
    if _is_forked and not may_be_forked:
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


def interrupts_deferred() -> AbstractContextManager[None]:
    return driver_calls(may_be_forked=True)


def checkpoint() -> None:
    """Raise if this thread's work must end now."""
    check_interrupt()
    if _thread.stop and _thread.stop.is_set():
        raise Stopped("Stopped.")
    if perf_counter() > _thread.deadline:
        raise RunTimeout()


def check_interrupt() -> None:
    """Act on a deferred Ctrl-C now, which usually raises KeyboardInterrupt."""
    if deferral := _thread.deferral:
        deferral.deliver()


@contextmanager
def stopped_by(stop: threading.Event) -> Iterator[None]:
    """Once the event is set, this thread's next checkpoint raises `Stopped`."""
    outer, _thread.stop = _thread.stop, stop
    try:
        yield
    finally:
        _thread.stop = outer


def take_turn(lock: "threading.RLock") -> None:
    """Acquire a lock, in a wait that can be stopped."""
    while not lock.acquire(timeout=NAP_SECONDS):
        checkpoint()


@contextmanager
def holding(lock: "threading.RLock") -> Iterator[None]:
    """`with lock:`, but the wait for it can be stopped."""
    take_turn(lock)
    try:
        yield
    finally:
        lock.release()


class Activity:
    """A stretch of work on one thread, as a context manager. Stretches may be nested.

    deadline: when a checkpoint inside it begins to raise `RunTimeout`.
    has_overlapped: another thread was at work during some of it.
    """

    def __init__(self, deadline: float = inf) -> None:
        self.has_overlapped, self._thread, self._deadline = False, threading.get_ident(), deadline

    def __enter__(self) -> Self:
        self._outer_deadline, _thread.deadline = _thread.deadline, self._deadline
        with _activities:
            for other in _under_way:
                if other._thread != self._thread:
                    self.has_overlapped = other.has_overlapped = True
            _under_way.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _thread.deadline = self._outer_deadline
        with _activities:
            _under_way.remove(self)
        _thread.overlaps += self.has_overlapped


def overlaps_so_far() -> int:
    """How many of this thread's activities have overlapped another thread's."""
    return _thread.overlaps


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
