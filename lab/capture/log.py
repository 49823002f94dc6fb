"""What a capture takes down, from pyopencl or from the layer.

Commands are flat arrays of numbers, since there may be millions.
"""

import threading
from array import array
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from lab.capture.contents import Content, Contents
from lab.capture.journal import Journal
from lab.capture.programs import Built, Programs, kernels_in
from lab.devices.discovery import Device
from lab.records.trace import Sizes

BLOCKED_SECONDS = 50e-6  # an enqueue that took longer also waited
PATIENCE_SECONDS = 5.0  # for a command that has not even started, as behind a user event
UNPROFILED = (
    "A queue made before the capture has no profiling, so its commands are missing. Make it inside "
    "`with lab.capture():`, or with properties=cl.command_queue_properties.PROFILING_ENABLE."
)


class QueueLog:
    """One queue's commands. The lanes of one device and one process share a clock."""

    def __init__(self, name: str, device: Device, process: int = 0) -> None:
        self.name, self.device, self.process = name, device, process
        self.rows, self.brackets = array("Q"), array("d")  # 4 stamps, label, bytes; before, after
        self.is_profiled, self.unfinished = True, 0  # commands that were not seen to end

    def finish(self) -> None:
        """Complete its rows."""


Command = tuple[QueueLog, int]  # by its place among the queue's


class SpanLabel(NamedTuple):
    """What many spans have in common."""

    kind: str
    name: str
    lane: str = ""  # only of the spans that the host times
    global_size: Sizes = None
    local_size: Sizes = None
    content: Content | None = None
    device: Device | None = None  # of an upload that the host times
    place: str = ""

    @property
    def as_wait(self) -> str:
        """The name for the host's wait in such a command."""
        return " ".join(dict.fromkeys(self[:2]))


class SpanLabels(dict[SpanLabel, int]):
    """Numbers each label at its first use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __missing__(self, label: SpanLabel) -> int:
        with self._lock:
            return self.setdefault(label, len(self))


class CaptureLog:
    """All that one capture has seen. Its times are those of `perf_counter`.

    It has a journal only if the capture is to give jobs.

    finish: it takes in what the recorder still holds, once the capture has ended.
    hint: a note for the case that no command was seen.
    """

    def __init__(self, title: str, journal: Journal | None) -> None:
        self.title, self.is_on, self.is_cell, self.hint = title, False, False, ""
        self.finish: Callable[[CaptureLog], None] | None = None
        self.origin = self.ended = perf_counter()
        self.lanes: list[QueueLog] = []
        self.labels, self.contents, self.programs = SpanLabels(), Contents(), Programs()
        self.journal = journal
        self.waits: list[tuple[Command, Command]] = []  # a command, and one in its wait list
        self.phases = array("d")  # label, start, end, bytes
        self.notes: list[str] = []

    def phase(self, label: SpanLabel, start: float, end: float, size: int = 0) -> None:
        self.phases.extend((self.labels[label], start, end, size))

    def built(self, what: str, built: Built, names: str) -> SpanLabel:
        """Remember a program that a build, a compile or a link made. Returns that span's label."""
        self.programs.every.setdefault(built.identity, built)
        title = ", ".join(kernels_in(names)) or "a program"
        return _build_label(what, title)._replace(content=self.contents.built(what, built))


def failed(what: str) -> SpanLabel:
    return _build_label(what, "a program that failed")


def _build_label(what: str, title: str) -> SpanLabel:
    return SpanLabel("build", title if what == "build" else f"{what} {title}")
