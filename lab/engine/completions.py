"""How the executor hears that a command has ended.

`event.wait()` cannot be interrupted, so the caller's thread never calls it on a running command.
It polls for a time, which is as prompt, and after that sleeps until a helper thread or a driver's
callback wakes it. Waking costs 20 to 200 µs. It polls for longer if it has a core to itself.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from queue import Empty, Queue
from time import perf_counter

import pyopencl as cl

from lab.devices.parts import leave_a_core
from lab.devices.pool import Worker
from lab.devices.threads import helper
from lab.engine.commands import Lane

_NAP_SECONDS = 0.05  # the longest that Ctrl-C, Stop or a failure with no callback goes unseen
_BRIEF_POLL_SECONDS = 300e-6  # when polling takes a core from a CPU device
_give_way = getattr(os, "sched_yield", lambda: None)

Outcome = tuple[int, Exception | None]  # of a command that ran on a helper thread


class Completions:
    def __init__(self, drive: str, workers: Collection[Worker]) -> None:
        self._by_callback = drive == "callbacks"
        self._has_core = leave_a_core([worker.device for worker in workers])
        # A SimpleQueue can lose its timeout, and wait for ever, if a signal lands as that expires.
        self._news: Queue[Outcome | None] = Queue()
        self.post = self._news.put
        self._watched: set[int] = set()

    def sleep(
        self, awaited: Mapping[int, tuple[cl.Event, Lane]], is_idle: bool, longest: float
    ) -> Iterator[Outcome]:
        """Wait until one of the commands may have ended.

        is_idle: no helper thread needs the interpreter.
        """
        fresh = [number for number in awaited if number not in self._watched]
        if fresh and is_idle and not self._by_callback and (len(awaited) == 1 or self._has_core):
            give_up = perf_counter() + (_NAP_SECONDS if self._has_core else _BRIEF_POLL_SECONDS)
            while perf_counter() < give_up:
                _give_way()
                for event, _ in awaited.values():
                    if event.command_execution_status <= 0:
                        return
        for number in fresh:
            self._watched.add(number)
            (event, lane), post = awaited[number], self.post
            if self._by_callback:  # which must not block, and so does nothing but post
                event.set_callback(cl.command_execution_status.COMPLETE, lambda _: post(None))  # noqa: B023
            else:
                waiter = helper(lane.worker.device, f"wait for {lane.role}")
                waiter.submit(partial(self._wake_after, event))
        self._watched.intersection_update(awaited)
        with suppress(Empty):
            if outcome := self._news.get(timeout=min(max(longest, 0), _NAP_SECONDS)):
                yield outcome

    def _wake_after(self, event: cl.Event) -> None:
        with suppress(cl.Error):  # the executor asks for the status itself
            event.wait()
        self.post(None)
