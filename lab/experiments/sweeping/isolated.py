"""An evaluator in a child process, where an endless or crashing kernel can do no harm."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Container, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import IO, Any

from lab.devices.threads import slices
from lab.experiments.children import calling, crash_of
from lab.experiments.sweeping.evaluator import Evaluator, Stage
from lab.experiments.sweeping.shipping import shipped, unpacked
from lab.records import progress
from lab.records.errors import LabError, RunError, RunTimeout, message_of


class Crashed(RunError):
    """The child died."""


class InChild:
    """Has an evaluator's methods. After a timeout or a crash, the next call starts a new child."""

    def __init__(self, arguments: tuple[Any, ...], timeout: float | None) -> None:
        self._cargo, self._timeout = shipped(arguments), timeout
        self._child: subprocess.Popen[bytes] | None = None
        self._answers: SimpleQueue[tuple[str, Any]] = SimpleQueue()
        self.identify, self.check, self.sample, self.finish = (
            partial(self._call, method) for method in ("identify", "check", "sample", "finish")
        )

    def build(self, indices: Sequence[int], known: Container[str]) -> None:
        """Nothing is built ahead, so that a compiler's crash falls on the right point."""

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            child.wait()
            with suppress(OSError):  # what was not yet sent
                assert child.stdin
                child.stdin.close()

    def _call(self, method: str, index: int) -> Any:
        try:
            what, value = self._ask(method, index)
        except BaseException:
            self.close()
            raise
        if what == "raised":
            raise value
        return value

    def _ask(self, method: str, index: int) -> tuple[str, Any]:
        is_new = self._child is None
        child = self._child = self._child or self._start()
        assert child.stdin
        with suppress(OSError):  # a broken pipe, which is EINVAL on Windows. Its death shows below
            if is_new:
                _send(child.stdin, self._cargo)
            _send(child.stdin, (method, index))
        what, value = "stage", Stage.MAKE
        while what == "stage":
            what, value = self._answer_in(value)
        if what == "ended":
            crash = crash_of(status := child.wait()) or f"status {status}"
            raise Crashed(
                f"The process died with {crash}. A kernel's stray write does that; "
                "lab.verify(job, sanitize=True) finds the line."
            )
        return what, value

    def _answer_in(self, stage: Stage) -> tuple[str, Any]:
        times, extra = stage.value
        for seconds in slices(None if self._timeout is None else times * self._timeout + extra):
            with suppress(Empty):
                what, value = self._answers.get(timeout=seconds)
                if what != "doing":
                    return what, value
                progress.tell(value)
        words = stage.name.lower().replace("_", " ")
        raise RunTimeout(f"It passed the timeout of {self._timeout:g} s ({words}).")

    def _start(self) -> "subprocess.Popen[bytes]":
        child = subprocess.Popen(**calling(serve), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._answers = SimpleQueue()
        threading.Thread(target=_relay, args=(child.stdout, self._answers), daemon=True).start()
        return child


def serve() -> None:
    """The child's whole work. It ends with its parent, even inside a kernel that never does."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a kernel's printf must not get among the answers
    requests: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        _relay(sys.stdin.buffer, requests)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    job, settings, rules = unpacked(requests.get())
    evaluator = Evaluator(job, settings, rules, lambda stage: _send(answers, ("stage", stage)))
    while True:
        method, index = requests.get()
        try:
            with progress.told_to(lambda doing: _send(answers, ("doing", doing))):
                _send(answers, ("returned", getattr(evaluator, method)(index)))
        except Exception as error:
            plain = error if isinstance(error, LabError) else LabError(message_of(error))
            _send(answers, ("raised", plain))


def _send(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()


def _relay(stream: IO[bytes], queue: SimpleQueue[Any]) -> None:
    with stream, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            queue.put(pickle.load(stream))
    queue.put(("ended", None))
