"""What a capture takes down, from pyopencl or from the layer.

Commands are flat arrays of numbers, since there may be millions.
"""

import threading
from array import array
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from lab.capture.contents import Content, Contents
from lab.capture.journal import Journal
from lab.capture.programs import Programs, Unit, kernels_in
from lab.devices.discovery import Device
from lab.records.trace import Sizes

BLOCKED_SECONDS = 50e-6  # an enqueue that took longer also waited


class QueueLog:
    """One queue's commands. The lanes of one device and one process share a clock."""

    def __init__(self, name: str, device: Device, process: int = 0) -> None:
        self.name, self.device, self.process = name, device, process
        self.rows, self.brackets = array("Q"), array("d")  # 4 stamps, label, bytes; before, after

    def finish(self) -> None:
        """Complete its rows."""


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
    """

    def __init__(self, title: str, snapshot_limit: int | None) -> None:
        self.title, self.is_on = title, False
        self.origin = self.ended = perf_counter()
        self.lanes: list[QueueLog] = []
        self.labels, self.contents, self.programs = SpanLabels(), Contents(), Programs()
        self.journal = None if snapshot_limit is None else Journal(snapshot_limit)
        self.phases = array("d")  # label, start, end, bytes
        self.notes: list[str] = []

    def phase(self, label: SpanLabel, start: float, end: float, size: int = 0) -> None:
        self.phases.extend((self.labels[label], start, end, size))

    def built(self, what: str, address: object, units: Sequence[Unit], names: str) -> SpanLabel:
        """Remember a program that a build, a compile or a link made. Returns that span's label."""
        self.programs.add(address, units, names)
        title = ", ".join(kernels_in(names)) or "a program"
        return _build_label(what, title)._replace(content=self.contents.built(what, units))


def failed(what: str) -> SpanLabel:
    return _build_label(what, "a program that failed")


def _build_label(what: str, title: str) -> SpanLabel:
    return SpanLabel("build", title if what == "build" else f"{what} {title}")
