"""Enqueueing far ahead of a device, and still stopping soon when told to."""

from time import perf_counter, sleep

import pyopencl as cl

from lab.devices.recorder import Recorder
from lab.engine.auto.costs import LONGEST_SECONDS
from lab.records.errors import RunTimeout

_WIDEST = 1024


class Throttle:
    """Keeps two windows of steps in the queue, each as wide as lasts some 50 ms.

    known_to_end: the work has run before, so a wait need not be open to Ctrl-C.
    """

    def __init__(
        self, recorder: Recorder, timeout: float | None, known_to_end: bool, width: int
    ) -> None:
        self.width, self._check_stop = width, recorder.check_stop
        self._timeout, self._deadline = timeout, recorder.origin + (timeout or float("inf"))
        self._may_block = known_to_end and not timeout
        self._previous: cl.Event | None = None
        self._since = perf_counter()

    def window_ends(self, event: cl.Event) -> None:
        previous, self._previous = self._previous, event
        if previous is not None:
            self.wait(previous)
            took = perf_counter() - self._since
            if took < LONGEST_SECONDS / 4:
                self.width = min(2 * self.width, _WIDEST)
            elif took > LONGEST_SECONDS:
                self.width = max(self.width // 2, 1)
        self._since = perf_counter()

    def wait(self, event: cl.Event) -> None:
        self._check_stop()
        if not self._may_block and not _ends_by(event, self._deadline):
            raise RunTimeout(
                f"The chain passed its timeout of {self._timeout:g} s, so its arrays are "
                "incomplete. Raise timeout=, or repeat less."
            )
        event.wait()  # which raises if it failed


def _ends_by(event: cl.Event, deadline: float) -> bool:
    start = now = perf_counter()
    while now < deadline and event.command_execution_status > 0:
        sleep(min((now - start) / 20, 0.005))
        now = perf_counter()
    return now < deadline
