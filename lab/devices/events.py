"""Taking down what happens in a run, at the least cost to the run itself.

A run keeps only each command's event. Timestamps are read when somebody asks for them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from operator import attrgetter
from time import perf_counter
from typing import NamedTuple

import pyopencl as cl

from lab.analysis.clocks import FIRST_REAL_TIMESTAMP
from lab.devices.discovery import Devices
from lab.devices.timestamps import NANOSECOND, read_timestamps
from lab.records.trace import NO_CHUNK, Chunk, Sizes, Sources, Span, host_span

_CLOCK_GOAL = 15e-6
_CLOCK_READINGS = 4
_LONG_PAUSE_SECONDS = 0.005  # as when a driver compiles
_BY_START = attrgetter("start")
_STAGES = {"upload": 0, "copy": 0, "kernel": 1, "parent": 1, "download": 2}


class CommandLabel(NamedTuple):
    """What a timeline says of a command. It refers to no array, so a `Run` keeps none alive."""

    device: int
    kind: str  # a span's; or "marker", which makes none; or "parent", a kernel that has children
    name: str
    bytes: int = 0
    queue: int = 0  # tells the run's in-order queues apart
    is_whole: bool = False  # it copies an array that is not sliced, and so is paid for once
    callback: "Callable[[Timed], None] | None" = None  # told of the timestamps
    global_size: Sizes = None
    local_size: Sizes = None


class Timed(NamedTuple):
    """A finished command. Its times are nanoseconds on its device's clock, or 0 if impossible."""

    label: CommandLabel
    number: int
    chunk: int
    before: float  # the host's clock on either side of the enqueue
    after: float
    queued: int
    submit: int
    start: int
    end: int


class Phases(list[Span]):
    """The host's work, with times not yet counted from the start of the run."""

    @contextmanager
    def timing(
        self, kind: str, name: str, size: int = 0, chunk: int = NO_CHUNK, lane: str = "host"
    ) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.append(host_span(lane, kind, name, start, perf_counter(), size, chunk))


class EventLog:
    """The events of commands that were submitted together, once for each repetition.

    Commands and chunks are numbered through the whole run, from `first` and `first_chunk` here.
    `owners` gives each command's place in `chunks`.
    """

    def __init__(
        self,
        phases: Phases,
        first: int = -1,
        owners: Sequence[int] = (NO_CHUNK,),
        first_chunk: int = 0,
        chunks: Sequence[Chunk] = (),
        repetitions: range = range(1),
    ) -> None:
        self.phases, self.first, self.owners = phases, first, owners
        self.first_chunk, self._chunks, self.repetitions = first_chunk, chunks, repetitions
        # With the number, and the host's clock before and after. Plain tuples, for speed.
        self.events: list[tuple[cl.Event, CommandLabel, int, float, float]] = []
        self.timed: list[Timed] = []
        # In each repetition: a command's position, how far back it waited, and if on the host.
        self.waits: Sequence[tuple[int, int, bool]] = ()

    def enqueue(self, label: CommandLabel, number: int, call: Callable[[], cl.Event]) -> cl.Event:
        before = perf_counter()
        event = call()
        self.events.append((event, label, number, before, perf_counter()))
        return event

    def chunk_of(self, number: int) -> int:
        repeats, position = divmod(number - self.first, len(self.owners))
        if (owner := self.owners[position]) == NO_CHUNK:
            return NO_CHUNK
        return self.first_chunk + repeats * len(self._chunks) + owner

    def chunks(self) -> Iterator[Chunk]:
        number = self.first_chunk
        for repetition in self.repetitions:
            for chunk in self._chunks:
                yield chunk._replace(number=number, repetition=repetition)
                number += 1

    def resolve(self) -> list[Timed]:
        """Read the timestamps, once the commands have ended, and let go of the events."""
        now = perf_counter()
        for event, label, number, before, after in self.events:
            _, _, start, end = times = read_timestamps(event, label.kind == "parent")
            longest = 2 * (now - before) / NANOSECOND
            if not (FIRST_REAL_TIMESTAMP <= start <= end and end - start < longest):
                times = 0, 0, 0, 0
            self.timed.append(Timed(label, number, self.chunk_of(number), before, after, *times))
            if label.callback:
                label.callback(self.timed[-1])
        self.events.clear()
        return self.timed


class Stopwatch:
    """Times one device's chunks by its own timestamps, so neither the host nor queueing counts.

    A chunk costs the time by which it extends the device's busy period. In a full pipeline that
    is the time of its slowest stage. Arrays that move whole are paid for once, and are counted
    apart. A pause in which the driver compiles is not counted at all.
    """

    def __init__(self) -> None:
        self._busy_until = 0

    def measure(self, chunk: Chunk, commands: Iterable[Timed]) -> Chunk:
        busy, once, stages, ready = 0, 0, [0, 0, 0], None
        for command in sorted(commands, key=_BY_START):
            label, start, end = command.label, command.start, command.end
            if not end or label.device != chunk.device:
                continue
            if label.is_whole:
                once += end - start
            else:
                stages[_STAGES[label.kind]] += end - start
                start = max(start, self._busy_until)
                # A short gap inside a chunk is the price of its transfer mode, such as staging.
                if ready is not None and (start - ready) * NANOSECOND < _LONG_PAUSE_SECONDS:
                    start = min(start, ready)
                busy += max(end - start, 0)
                ready = max(end, self._busy_until)
            self._busy_until = max(self._busy_until, end)
        # A CPU may run this chunk's kernel before the last one's download, and so inside its time.
        busy = max(busy, *stages)
        times = [time * NANOSECOND for time in (busy, *stages, once)]
        return Chunk._make((*chunk[:4], *times, chunk.job, chunk.repetition))


class Recording:
    """All that one run's timeline is made from. `tables.trace_of` makes it, if somebody asks."""

    def __init__(self) -> None:
        self.origin = self.prepared = self.ended = perf_counter()
        self.devices, self.title, self.kind_of_work = Devices(()), "", ""
        self.sources: Sources = ()
        self.has_overlapped = False  # with another thread's work
        self.is_streamed = False
        self.kept_whole: Sequence[str] = ()  # a sentence for each job that could not be split
        self.repetitions = 1
        self.total = 0  # a job's items, or a list's jobs, once that is known
        self.notes: list[str] = []
        self.routes: dict[int, dict[str, str]] = {}  # transfer modes, by device and argument
        self.phases, self.logs = Phases(), list[EventLog]()
        self.command_count = self.chunk_count = 0
        self.waits: list[tuple[int, int, bool]] = []  # a command, what it waited for, on the host?
        self.first_launches: set[int] = set()  # chunks that a driver may have compiled for
        self.incomplete: set[int] = set()  # chunks that did not end

    @property
    def chunks(self) -> list[Chunk]:
        """The chunks that ended, without their times."""
        return [c for log in self.logs for c in log.chunks() if c.number not in self.incomplete]

    @property
    def has_set_up(self) -> bool:
        """Whether it paid for something that later runs will not."""
        return bool(self.first_launches) or any(p.kind in ("build", "alloc") for p in self.phases)

    def timed_chunks(self) -> list[Chunk]:
        by_chunk, watches = defaultdict(list), defaultdict[int, Stopwatch](Stopwatch)
        for log in self.logs:
            for command in log.resolve() if log.first >= 0 else ():
                by_chunk[command.chunk].append(command)
        return [watches[each.device].measure(each, by_chunk[each.number]) for each in self.chunks]

    def all_waits(self) -> Iterator[tuple[int, int, bool]]:
        yield from self.waits
        for log in self.logs:
            for repeats, (position, back, on_host) in product(
                range(len(log.repetitions)), log.waits
            ):
                number = log.first + repeats * len(log.owners) + position
                yield number, number - back, on_host

    def side_log(self) -> EventLog:
        """A log for commands that belong to no chunk, and that no other waits for."""
        self.logs.append(log := EventLog(self.phases))
        return log

    def read_clock(self, device: int, queue: cl.CommandQueue) -> None:
        """Enqueue markers until one is quick enough to place the device's clock closely."""
        log = self.side_log()
        for _ in range(_CLOCK_READINGS):
            log.enqueue(CommandLabel(device, "marker", ""), -1, lambda: cl.enqueue_marker(queue))
            *_, before, after = log.events[-1]
            if after - before < 2 * _CLOCK_GOAL:
                break
        queue.flush()

    def resolve(self) -> list[Timed]:
        """Every command of the run."""
        for log in self.logs:
            for event, label, *_ in log.events[-1:]:
                if label.kind == "marker" and not self.incomplete:
                    event.wait()
        return [command for log in self.logs for command in log.resolve()]
