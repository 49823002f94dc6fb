"""The host threads that wait, copy and compile for the devices."""

import atexit
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial
from math import inf
from queue import SimpleQueue
from time import monotonic
from typing import Any, TypeVar

from lab.devices import quirks
from lab.devices.guard import NAP_SECONDS, checkpoint

T = TypeVar("T")

COPY_THREADS = min(12, os.cpu_count() or 1)  # more only queue for the interpreter lock
_BACKGROUND = "splitlab background"
_unfinished = set[Future[Any]]()  # the work that is in the background


class Helper:
    """Does what it is given, in order. A daemon, so a kernel that never ends cannot block exit."""

    def __init__(self, name: str) -> None:
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.submit = self._inbox.put
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._inbox.get()()


_idle = defaultdict[str, list[Helper]](list)


@cache
def helper(device: object, role: str) -> Helper:
    return Helper(f"splitlab {role}")


@cache
def _copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(COPY_THREADS, thread_name_prefix="copy")


def in_background(function: Callable[..., T], *args: Any, driver: str = "") -> Future[T]:
    """Call it at once on another thread, which the process does not wait for when it exits.

    Each `driver` gets its earlier threads again: Intel's compiler takes 0.2 s to meet a new one.
    """
    future, idle = Future[T](), _idle[driver]
    try:
        own = idle.pop()
    except IndexError:
        own = Helper(_BACKGROUND)

    def call() -> None:
        try:
            end = partial(future.set_result, function(*args))
        except BaseException as error:
            end = partial(future.set_exception, error)
        idle.append(own)
        end()
        _unfinished.discard(future)

    _unfinished.add(future)
    own.submit(call)
    return future


@atexit.register
def _leave_background_work() -> None:
    if _unfinished and not quirks.exit_without_waiting(_unfinished):
        wait(list(_unfinished))  # a compiler crashes if its library is unloaded under it


def has_background_work() -> bool:
    return bool(_unfinished)


def is_background() -> bool:
    """Whether this is a thread of `in_background`."""
    return threading.current_thread().name == _BACKGROUND


def background_threads() -> frozenset[int]:
    """Their ids, as the system has them."""
    return frozenset(e.native_id or 0 for e in threading.enumerate() if e.name == _BACKGROUND)


def wait_for_background(seconds: float) -> None:
    if _unfinished:
        wait(list(_unfinished), seconds)


def finish_background() -> None:
    """Wait until no device is getting ready, so that what is timed next is not disturbed."""
    while _unfinished:
        first_done(list(_unfinished))


def first_done(futures: Collection[Future[T]]) -> Future[T]:
    """The first of them that has ended, after a wait that can be stopped."""
    while not (done := [future for future in futures if future.done()]):
        wait(futures, NAP_SECONDS, "FIRST_COMPLETED")
        checkpoint()
    return done[0]


def slices(timeout: float | None) -> Iterator[float]:
    """Short timeouts that add up to a long one. On Windows, Ctrl-C is seen only between waits."""
    deadline = inf if timeout is None else monotonic() + timeout
    while (left := deadline - monotonic()) > NAP_SECONDS:
        yield NAP_SECONDS
    yield max(left, 0)


def as_they_end(futures: Iterable[Future[T]]) -> Iterator[Future[T]]:
    """`as_completed`, in a wait that can be stopped."""
    pending = set(futures)
    while pending:
        done, pending = wait(pending, NAP_SECONDS, "FIRST_COMPLETED")
        yield from done
        checkpoint()


def in_parallel(function: Callable[[T], object], items: Sequence[T]) -> None:
    """Call it on every item, on the copy threads. None is at work when this returns or raises."""
    left = deque(items)

    def work() -> None:
        while True:
            try:
                item = left.popleft()
            except IndexError:
                return
            function(item)

    if len(left) <= 1:
        return work()
    futures = [_copiers().submit(work) for _ in range(min(COPY_THREADS, len(left)))]
    try:
        wait(futures, return_when="FIRST_EXCEPTION")
    finally:
        left.clear()
        wait(futures)
    for future in futures:
        future.result()
    return None
