"""The host threads that wait and copy for the devices. They last as long as the process."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

COPY_THREADS = min(8, os.cpu_count() or 1)  # more do not add memory bandwidth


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


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map over the copy threads. None is still at work when this returns or raises."""
    if len(items) <= 1:
        return [function(item) for item in items]
    futures = [_copiers().submit(function, item) for item in items]
    try:
        return [future.result() for future in futures]
    except BaseException:
        wait([future for future in futures if not future.cancel()])
        raise
