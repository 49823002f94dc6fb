"""An evaluator in a child process, where an endless or crashing kernel can do no harm."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import partial
from math import inf
from queue import Empty, SimpleQueue
from time import monotonic
from typing import IO, Any

from lab.devices.guard import checkpoint
from lab.devices.threads import slices
from lab.experiments.children import calling, crash_of
from lab.experiments.shipping import shipped, unpacked
from lab.records import progress
from lab.records.errors import LabError, RunError, RunTimeout, message_of


class Crashed(RunError):
    """The child died, or its device's context did."""


class Stage(Enum):
    """What a child is doing, with the time allowed: a multiple of the timeout, and more seconds."""

    MAKE = 1, 120
    FIRST_RUN = 1, 2
    VERIFY = 10, 30
    RUN = 1, 0


class InChild:
    """Has the methods of `make(*arguments, watch)`. `watch` is told of each stage that begins.

    After a timeout or a crash, the next call starts a new child, in the environment of the first.

    deadline: by `monotonic`, when any call is given up.
    """

    def __init__(
        self,
        make: Callable[..., object],
        arguments: tuple[Any, ...],
        timeout: float | None,
        is_quiet: bool = False,
    ) -> None:
        self._cargo, self.timeout, self.deadline = shipped((make, arguments)), timeout, inf
        self._how = calling(serve)
        self._how["stderr"] = subprocess.DEVNULL if is_quiet else None
        self._child: subprocess.Popen[bytes] | None = None
        self._answers: SimpleQueue[tuple[str, Any]] = SimpleQueue()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def start(self) -> "subprocess.Popen[bytes]":
        """The child, which gets ready meanwhile if it is new."""
        if not (child := self._child):
            pipe = subprocess.PIPE
            # In a session of its own, a terminal's Ctrl-C does not make it print a traceback.
            child = subprocess.Popen(**self._how, stdin=pipe, stdout=pipe, start_new_session=True)
            self._child, self._answers = child, SimpleQueue()
            threading.Thread(target=_relay, args=(child.stdout, self._answers), daemon=True).start()
            _request(child, self._cargo)
        return child

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            child.wait()
            with suppress(OSError):  # what was not yet sent
                assert child.stdin
                child.stdin.close()

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            what, value = self._ask(method, arguments)
        except BaseException:
            self.close()
            raise
        if what == "raised":
            if isinstance(value, Crashed):
                self.close()
            raise value
        return value

    def _ask(self, method: str, arguments: tuple[Any, ...]) -> tuple[str, Any]:
        _request(child := self.start(), (method, arguments))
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
        for seconds in slices(None if self.timeout is None else times * self.timeout + extra):
            checkpoint()
            if monotonic() > self.deadline:
                raise RunTimeout("The budget ran out.")
            with suppress(Empty):
                what, value = self._answers.get(timeout=seconds)
                if what != "doing":
                    return what, value
                progress.tell(value)
        words = stage.name.lower().replace("_", " ")
        raise RunTimeout(f"It passed the timeout of {self.timeout:.3g} s ({words}).")


def serve() -> None:
    """The child's whole work. It ends with its parent, even inside a kernel that never does."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a kernel's printf must not get among the answers
    requests: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        _relay(sys.stdin.buffer, requests)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    make, given = unpacked(requests.get())
    evaluator = make(*given, lambda stage: _send(answers, ("stage", stage)))
    while True:
        method, arguments = requests.get()
        try:
            with progress.told_to(lambda doing: _send(answers, ("doing", doing))):
                _send(answers, ("returned", getattr(evaluator, method)(*arguments)))
        except Exception as error:
            plain = error if isinstance(error, LabError) else LabError(message_of(error))
            _send(answers, ("raised", plain))


def _request(child: "subprocess.Popen[bytes]", message: object) -> None:
    assert child.stdin
    with suppress(OSError):  # a broken pipe, which is EINVAL on Windows. Its death shows later
        _send(child.stdin, message)


def _send(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()


def _relay(stream: IO[bytes], queue: SimpleQueue[Any]) -> None:
    with stream, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            queue.put(pickle.load(stream))
    queue.put(("ended", None))
