"""The lab's work on each thread: whether it overlaps another thread's, and whether it must stop."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lab.records.errors import Stopped


class Activity:
    """A stretch of work on one thread, as a context manager. Stretches may be nested.

    has_overlapped: another thread was at work during some of it.
    """

    def __init__(self) -> None:
        self.has_overlapped, self._thread = False, threading.get_ident()

    def __enter__(self) -> "Activity":
        with _lock:
            for other in _under_way:
                if other._thread != self._thread:
                    self.has_overlapped = other.has_overlapped = True
            _under_way.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            _under_way.remove(self)
        _thread.overlaps += self.has_overlapped


class _Thread(threading.local):
    stop: threading.Event | None = None
    overlaps = 0


_lock, _under_way, _thread = threading.RLock(), list[Activity](), _Thread()


def overlaps_so_far() -> int:
    """How many of this thread's activities have overlapped another thread's."""
    return _thread.overlaps


@contextmanager
def stopped_by(stop: threading.Event) -> Iterator[None]:
    """Once the event is set, this thread's work raises `Stopped` at the next safe place."""
    outer, _thread.stop = _thread.stop, stop
    try:
        yield
    finally:
        _thread.stop = outer


def check_stop() -> None:
    if _thread.stop and _thread.stop.is_set():
        raise Stopped("Stopped.")
