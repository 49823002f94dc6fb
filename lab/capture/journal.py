"""Following a program's buffers, so that its launches can be replayed.

A buffer is read just before each launch that uses it, and at no other time. An upload or a map only
marks bytes as changed, and the next snapshot of those bytes shows what they became.
"""

import threading
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple
from zlib import crc32

import numpy as np

from lab.compiler.source import Source
from lab.records.boxes import Box, Ranges
from lab.records.launches import Argument, Copy, Fill, Launch, ProgramText, Step, Steps, View
from lab.records.units import Bytes, format_bytes

SNAPSHOTS = "the lab's snapshots"  # the name of their spans
SNAPSHOT_LIMIT = 2**30
_LACKS = {
    "limit": "the snapshots had used their share of the limit of {}. Raise snapshot_limit, or "
    "capture less of the program",
    "user event": "a user event had not been set, so waiting for its data might have hung the "
    "program",
    "driver": "the driver would not read one of its buffers",
}


class BufferRange(NamedTuple):
    """Bytes of a buffer, which is known by its address and its whole size."""

    address: object
    size: int
    start: int
    end: int


class Taken(NamedTuple):
    """A region with its snapshot's number, or else with a key of `_LACKS`."""

    region: BufferRange
    snapshot: int | None
    lack: str = ""


class Unusable(NamedTuple):
    """An argument that no job can have. `what` completes "argument 2 …"."""

    what: str


IMAGE, SVM = Unusable("is an image or a pipe"), Unusable("is shared virtual memory (SVM)")
SAMPLER, UNSET = Unusable("is a sampler"), Unusable("was set before the capture began")


class Journal:
    def __init__(self, limit: int) -> None:
        self.limit, self.steps, self.lacks = limit, Steps(), set[str]()
        self._lock, self._used = threading.RLock(), 0
        self._numbers, self._count = dict[tuple[object, int], int](), count()
        self._by_checksum = defaultdict[tuple[int, int], list[int]](list)
        self._programs: dict[ProgramText, int] = {}
        self._changed = defaultdict[int, Ranges](Ranges)  # by the host, since their last use
        self._known = defaultdict[int, Ranges](Ranges)  # what replaying the steps would reproduce

    def has_room(self, region: BufferRange, is_first_launch: bool) -> bool:
        """Part of the limit is kept for each kernel's first launch, and part for the chain."""
        is_needed = self._known[self._number(region)].gaps(Box(region.start, region.end))
        quarters = 4 if is_first_launch else 3 if is_needed else 2
        return self._used + region.end - region.start <= self.limit // 4 * quarters

    def keep(self, data: Bytes) -> int:
        """Returns a snapshot's number. Equal ones are kept once."""
        snapshots, key = self.steps.snapshots, (data.size, crc32(data.data))
        with self._lock:
            for number in self._by_checksum[key]:
                if np.array_equal(snapshots[number], data):
                    return number
            self._by_checksum[key].append(len(snapshots))
            self._used += data.size
            snapshots.append(data)
            return len(snapshots) - 1

    def made(self, region: BufferRange) -> None:
        """A new buffer may have the address of an old one."""
        self._numbers[region[:2]] = next(self._count)

    def changed(self, region: BufferRange) -> None:
        with self._lock:
            number, box = self._number(region), Box(region.start, region.end)
            self._changed[number] = self._changed[number].plus(box)
            self._known[number] = self._known[number].minus(box)

    def filled(self, region: BufferRange, pattern: bytes) -> None:
        with self._lock:
            self._add(Fill(self._overwritten(region), pattern))

    def copied(self, source: Taken, target: BufferRange) -> None:
        with self._lock:
            self._add(Copy(self._read(source), self._overwritten(target)))

    def launched(
        self, launch: Launch, source: Source | str, args: Sequence[Argument | Taken | Unusable]
    ) -> None:
        """`launch` has its name and sizes. `source` may be the reason that there is none."""
        if not min(launch.global_size, default=0):  # an empty range launches nothing
            return None
        refusals = [f"argument {i} {a.what}" for i, a in enumerate(args) if isinstance(a, Unusable)]
        refusals += [source] if isinstance(source, str) else []
        lack = next((self._words(a.lack) for a in args if isinstance(a, Taken) and a.lack), "")
        with self._lock:
            kept = tuple(
                self._read(each) if isinstance(each, Taken) else each
                for each in args
                if not isinstance(each, Unusable)
            )
            if refusals or isinstance(source, str):
                return self._add(launch._replace(refusal=refusals[0]))
            program = ProgramText(source.text, source.options, source.files)
            if self._programs.setdefault(program, len(self._programs)) == len(self.steps.programs):
                self.steps.programs.append(program)
            return self._add(launch._replace(program=self._programs[program], args=kept, lack=lack))

    def _add(self, step: Step) -> None:
        self.steps.steps.append(step)

    def _words(self, lack: str) -> str:
        self.lacks.add(words := _LACKS[lack].format(format_bytes(self.limit)))
        return words

    def _number(self, region: BufferRange) -> int:
        with self._lock:
            if region[:2] not in self._numbers:
                self.made(region)
            return self._numbers[region[:2]]

    def _read(self, taken: Taken) -> View:
        number, (*_, start, end) = self._number(taken.region), taken.region
        if taken.lack and self._known[number].gaps(Box(start, end)):
            self.steps.gap = self.steps.gap or self._words(taken.lack)
        uploads = tuple(box[:2] for box in self._changed[number].within(Box(start, end)))
        return self._overwritten(taken.region)._replace(snapshot=taken.snapshot, uploads=uploads)

    def _overwritten(self, region: BufferRange) -> View:
        number, box = self._number(region), Box(region.start, region.end)
        self._changed[number] = self._changed[number].minus(box)
        self._known[number] = self._known[number].plus(box)
        return View(number, region.start, region.end)
