"""Following a program's buffers, so that its launches can be replayed.

A buffer is read just before each launch that uses it, and just after. An upload or a map only marks
bytes as changed, and the next snapshot shows what they became. Bytes also count as uploaded if a
snapshot finds them other than the last step left them. That covers every way to write a buffer that
a recorder does not see, such as a native kernel, or the host's own memory.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple
from zlib import crc32

import numpy as np

from lab.compiler.source import Source
from lab.records.boxes import Box, Ranges
from lab.records.launches import (
    DRIVER_SETTING,
    Argument,
    Copy,
    Fill,
    ImageLayout,
    Launch,
    ProgramText,
    Rectangle,
    Steps,
    View,
)
from lab.records.units import Bytes, format_bytes

SNAPSHOTS = "the lab's snapshots"  # the name of their spans
SNAPSHOT_LIMIT = 2**30
_WIDEST_NUMBER = 8  # bytes
_LACKS = {
    "limit": "the snapshots had used their share of the limit of {}. Raise snapshot_limit, or name "
    "the kernels that you want with kernels= or --kernel",
    "filter": "it is not among the kernels that were asked for",
    "user event": "a user event had not been set, so waiting for its data might have hung the "
    "program",
    "callback": "it was enqueued from a callback, where waiting for its data might have hung the "
    "program",
    "driver": "the driver would not read one of its buffers",
}


class BufferRange(NamedTuple):
    """Bytes of a buffer, which is known by its address and its whole size."""

    address: object
    size: int
    start: int
    end: int

    @property
    def box(self) -> Box:
        return Box(self.start, self.end)


class Taken(NamedTuple):
    """A region with its snapshot's number, or else with a key of `_LACKS`.

    has_changed: since the last step, by the recorder's own digests; None if it cannot tell.
    The other fields are those of a `View`.
    """

    region: BufferRange
    snapshot: int | None = None
    lack: str = ""
    result: int | None = None
    has_changed: bool | None = None
    offset: int = 0
    image: ImageLayout | None = None


class Unusable(NamedTuple):
    """An argument that no job can have. `what` completes "argument 2 …"."""

    what: str


UNSET = Unusable("was not set, or was set before the capture began")


class _Left(NamedTuple):
    """What a step left in some bytes: `data`, which starts at `origin` and repeats."""

    box: Box
    origin: int
    data: Bytes

    def at(self, box: Box) -> Bytes:
        first = (box.start - self.origin) % self.data.size
        if first + box.size <= self.data.size:
            return self.data[first : first + box.size]
        return np.resize(np.roll(self.data, -first), box.size)


class ReadBack(NamedTuple):
    """Data that the program read, after so many steps. A digest of 0 means that it was not seen."""

    steps: int
    view: View
    digest: int
    data: Bytes | None


class Journal:
    """kernels: the names of those to take snapshots for, or nothing for all.
    read_limit: the most bytes to keep of what the program reads back. Only the layer does that.
    """

    def __init__(self, limit: int, kernels: Sequence[str] = (), read_limit: int = 0) -> None:
        self.read_limit, self.reads = read_limit, list[ReadBack]()
        self.limit, self.kernels, self.steps, self.lacks = limit, kernels, Steps(), set[str]()
        self._lock, self._used = threading.RLock(), 0
        self._numbers, self._count = dict[tuple[object, int], int](), count()
        self._by_checksum = defaultdict[tuple[int, int], list[int]](list)
        self._programs: dict[Source, int] = {}
        self._changed = defaultdict[int, Ranges](Ranges)  # by the host, since their last use
        self._known = defaultdict[int, Ranges](Ranges)  # what replaying the steps would reproduce
        self._left = defaultdict[int, list[_Left]](list)

    def has_room(self, region: BufferRange, is_first_launch: bool, is_result: bool = False) -> bool:
        """Part of the limit is kept for each kernel's first launch, and part for the chain."""
        is_needed = not is_result and self._known[self._number(region)].gaps(region.box)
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
            return self.add(data)

    def add(self, data: Bytes) -> int:
        """The same for one that is known to be new."""
        self._used += data.size
        self.steps.snapshots.append(data)
        return len(self.steps.snapshots) - 1

    def made(self, region: BufferRange) -> None:
        """A new buffer may have the address of an old one."""
        self._numbers[region[:2]] = next(self._count)

    def changed(self, region: BufferRange) -> None:
        with self._lock:
            number = self._number(region)
            self._changed[number] = self._changed[number].plus(region.box)
            self._known[number] = self._known[number].minus(region.box)

    def saw_setting(self, name: str, value: str) -> None:
        if re.match(DRIVER_SETTING, name):
            self.steps.settings[name] = value

    def read_back(self, region: BufferRange, digest: int, data: Bytes | None) -> None:
        view = View(self._number(region), region.start, region.end)
        self.reads.append(ReadBack(len(self.steps.steps), view, digest, data))

    def filled(self, region: BufferRange, pattern: bytes) -> None:
        with self._lock:
            view = View(self._number(region), region.start, region.end)
            self._wrote(view, np.frombuffer(pattern, np.uint8))
            self.steps.steps.append(Fill(view, pattern))

    def copied(self, source: Taken, target: Taken, rectangle: Rectangle | None = None) -> None:
        """Only a rectangle's target has snapshots, as it keeps what lies between its rows."""
        with self._lock:
            read = self._read(source)._replace(result=source.snapshot)
            if rectangle:
                written = self._read(target)
            else:
                written = View(self._number(target.region), *target.region[2:], result=read.result)
            for view in read, written:
                self._wrote(view, self._snapshot(view.result))
            self.steps.steps.append(Copy(read, written, rectangle))

    def launched(
        self, launch: Launch, source: Source | str, args: Sequence[Argument | Taken | Unusable]
    ) -> None:
        """`launch` has its names and sizes. `source` may be the reason that there is none."""
        if not min(launch.global_size, default=0):  # an empty range launches nothing
            return
        refusals = [f"argument {i} {a.what}" for i, a in enumerate(args) if isinstance(a, Unusable)]
        refusals += [source] if isinstance(source, str) else []
        lack = next((self._words(a.lack) for a in args if isinstance(a, Taken) and a.lack), "")
        with self._lock:
            kept = tuple(
                self._read(each) if isinstance(each, Taken) else each
                for each in args
                if not isinstance(each, Unusable)
            )
            for view in (each for each in kept if isinstance(each, View)):
                self._wrote(view, self._snapshot(view.result))
            if refusals or isinstance(source, str):
                launch = launch._replace(refusal=refusals[0])
            else:
                launch = launch._replace(program=self._program(source), args=kept, lack=lack)
            self.steps.steps.append(launch)

    def _program(self, source: Source) -> int:
        def text_of(own: Source) -> ProgramText:
            binary = self.keep(np.frombuffer(own.binary, np.uint8)) if own.binary else None
            libraries = tuple(map(text_of, own.libraries))
            options = tuple(each for each in own.options if not each.startswith("-I"))
            return ProgramText(own.text, options, own.files, libraries, binary, own.device)

        if self._programs.setdefault(source, len(self._programs)) == len(self.steps.programs):
            self.steps.programs.append(text_of(source))
        return self._programs[source]

    def _words(self, lack: str) -> str:
        words = _LACKS[lack].format(format_bytes(self.limit))
        self.lacks |= set() if lack == "filter" else {words}
        return words

    def _number(self, region: BufferRange) -> int:
        with self._lock:
            if region[:2] not in self._numbers:
                self.made(region)
            return self._numbers[region[:2]]

    def _snapshot(self, number: int | None) -> Bytes | None:
        return None if number is None else self.steps.snapshots[number]

    def _read(self, taken: Taken) -> View:
        number, box = self._number(taken.region), taken.region.box
        uploads, found = self._changed[number].within(box), self._snapshot(taken.snapshot)
        is_comparable = not Ranges.of(each.box for each in self._left[number]).gaps(box)
        if taken.has_changed and (found is None or not is_comparable):
            uploads = [box]
        elif found is not None:
            uploads = Ranges.of([*uploads, *self._surprises(number, box, found)]).within(box)
        elif taken.has_changed is not None:
            uploads, self._known[number] = [], self._known[number].plus(box)
        if taken.lack and (uploads or self._known[number].gaps(box)):
            self.steps.gap = self.steps.gap or self._words(taken.lack)
        parts, details = tuple(each[:2] for each in uploads), (taken.offset, taken.image)
        return View(number, box.start, box.end, taken.snapshot, parts, taken.result, *details)

    def _surprises(self, number: int, box: Box, found: Bytes) -> Iterator[Box]:
        """Where a snapshot differs from what the steps left, other than by the known uploads."""
        for left in self._left[number]:
            if left.data is found and left.origin == box.start:
                continue
            for shared in left.box.clipped(box.start, box.end):
                for part in self._changed[number].gaps(shared):
                    differs = left.at(part) != found[part.start - box.start : part.end - box.start]
                    if differs.any():
                        first = part.start + int(differs.argmax())
                        end = part.end - int(differs[::-1].argmax())
                        yield Box(first - first % _WIDEST_NUMBER, end + -end % _WIDEST_NUMBER)

    def _wrote(self, view: View, data: Bytes | None) -> None:
        number, box = view.buffer, view.box
        self._changed[number] = self._changed[number].minus(box)
        self._known[number] = self._known[number].plus(box)
        self._left[number] = [
            left._replace(box=part)
            for left in self._left[number]
            for part in Ranges.of([box]).gaps(left.box)
        ] + ([] if data is None or not box.size else [_Left(box, box.start, data)])
