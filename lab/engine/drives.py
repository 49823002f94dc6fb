"""The completion queue, and the ways in which news of a finished command reaches it."""

import math
from collections import defaultdict, deque
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import NamedTuple

import pyopencl as cl

from lab.devices.threads import helper
from lab.engine.pipeline import Task
from lab.records.errors import LabError

_LOOK_SECONDS = 0.2


class Notice(NamedTuple):
    task: Task
    stage: str  # "kernel": it has ended; "read": the whole chunk has
    event: cl.Event | None = None  # the notice is due when this has ended
    error: Exception | None = None


class Threads:
    """A thread for each device and stage waits on the events in turn."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Notice] = SimpleQueue()

    def expect(self, notice: Notice) -> None:
        """Post the notice once it is due. Any thread may call this."""
        if notice.event is None:
            self._queue.put(notice)
        else:
            self._watch(notice)

    def next(self, timeout: float | None, in_any_order: bool) -> Notice:
        return self._queue.get(timeout=timeout)

    def _watch(self, notice: Notice) -> None:
        queue = self._queue
        waiter = helper(notice.task.worker.device, f"wait for {notice.stage}")
        waiter.submit(lambda: queue.put(_awaited(notice)))


class Callbacks(Threads):
    """The driver calls back. A callback must not block, so it does nothing but post."""

    def __init__(self) -> None:
        super().__init__()
        self._awaited: dict[Task, cl.Event] = {}

    def next(self, timeout: float | None, in_any_order: bool) -> Notice:
        """It asks too: for a failed command some drivers report success, and some nothing."""
        deadline = perf_counter() + (math.inf if timeout is None else timeout)
        while (left := deadline - perf_counter()) > 0:
            with suppress(Empty):
                notice = self._queue.get(timeout=min(left, _LOOK_SECONDS))
                event = self._awaited.pop(notice.task, None)
                return _with_status(notice, 0 if event is None else event.command_execution_status)
            for task, event in list(self._awaited.items()):
                if (status := event.command_execution_status) < 0:
                    return _with_status(Notice(task, "read"), status)
        raise Empty

    def _watch(self, notice: Notice) -> None:
        assert notice.event is not None
        self._awaited[notice.task] = notice.event
        post = partial(self._queue.put, notice._replace(event=None))
        notice.event.set_callback(cl.command_execution_status.COMPLETE, lambda _status: post())


class Direct(Threads):
    """Threads only while devices race. Otherwise the scheduler's own thread does the waiting.

    Waking a thread costs 50 to 200 µs. In the middle of a run the next chunk hides that, but at the
    end, and in a small run, nothing does. Such a wait cannot be interrupted or timed out, and only
    the scheduler's thread may call `expect`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[int, deque[Notice]] = defaultdict(deque)
        self._watched: set[int] = set()

    def expect(self, notice: Notice) -> None:
        self._held[notice.task.chunk.device].append(notice)

    def next(self, timeout: float | None, in_any_order: bool) -> Notice:
        if in_any_order and not self._watched:
            # The longest queue first, so that little is left to read when the last device ends.
            return _awaited(max(self._held.values(), key=len).popleft())
        for device, held in self._held.items():
            if held and not in_any_order and device not in self._watched:
                self._watched.add(device)
                super().expect(held.popleft())
        notice = self._queue.get()
        self._watched.remove(notice.task.chunk.device)
        return notice


def _awaited(notice: Notice) -> Notice:
    try:
        if notice.event is not None:
            notice.event.wait()
    except cl.Error as error:
        return notice._replace(error=error)
    return notice


def _with_status(notice: Notice, status: int) -> Notice:
    failure = LabError(f"a command ended with status {status}")
    return notice._replace(error=failure) if status < 0 else notice
