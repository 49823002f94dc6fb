"""The host threads that wait and copy for the devices. They last as long as the process."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from math import inf
from queue import SimpleQueue
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

COPY_THREADS = min(12, os.cpu_count() or 1)  # more only queue for the interpreter lock
_SLICE_SECONDS = 0.2


class Helper:
    """Does what it is given, in order. A daemon, so a kernel that never ends cannot block exit."""

    def __init__(self, name: str) -> None:
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.submit = self._inbox.put
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._inbox.get()()


@cache
def helper(device: object, role: str) -> Helper:
    return Helper(f"splitlab {role}")


@cache
def _copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(COPY_THREADS, thread_name_prefix="copy")


def slices(timeout: float | None) -> Iterator[float]:
    """Short timeouts that add up to a long one. On Windows, Ctrl-C is seen only between waits."""
    deadline = inf if timeout is None else monotonic() + timeout
    while (left := deadline - monotonic()) > _SLICE_SECONDS:
        yield _SLICE_SECONDS
    yield max(left, 0)


def as_they_end(futures: Iterable[Future[T]]) -> Iterator[Future[T]]:
    """`as_completed`, but Ctrl-C can interrupt it on Windows too."""
    pending = set(futures)
    while pending:
        done, pending = wait(pending, _SLICE_SECONDS, "FIRST_COMPLETED")
        yield from done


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
