"""The ledger keeps the stores in step with the commands that have been submitted.

What a request lowers to depends only on the state of memory: where each byte is current, and which
commands touched it last. So the ledger remembers, for a state and a request, the commands and the
state that they lead to. A warm run, or a chain's next repetition, lowers nothing. Either way the
stores count a command as done once it is lowered or submitted, and `revert` takes back any that
then did not run.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from lab.engine.commands import Channel, Command, CommandList
from lab.memory.store import Extent, Store
from lab.records.boxes import Box, Ranges

_MOST_LISTS = 64
_MOST_ENTRIES = 8  # for a channel in one memory; the oldest are joined, which can only add waits

Entry = tuple[Box, int]  # with the command's number
Table = dict[int, dict[tuple[Channel, bool], list[Entry]]]  # by memory, then channel and "it wrote"


class MemoryState(NamedTuple):
    stores: tuple[tuple[Ranges, ...], ...]
    hazards: frozenset[Any]


class Ledger:
    def __init__(self, stores: Sequence[Store]) -> None:
        self.hazards, self._stores = Hazards(), stores
        self._in_flight = frozenset[Any]()  # the hazards, except while commands are lowered
        self._lists: dict[tuple[MemoryState, Hashable], tuple[CommandList, MemoryState]] = {}

    @property
    def state(self) -> MemoryState:
        return MemoryState(tuple([store.state for store in self._stores]), self._in_flight)

    def begin_run(self) -> None:
        """The user may have changed any plain array since the last run."""
        self.all_ended()
        for store in self._stores:
            if not store.is_resident:
                store.state = store.at_rest

    def all_ended(self) -> None:
        self._in_flight = frozenset()

    def known(self, request: Hashable) -> CommandList | None:
        """The commands for a request, if they have been lowered before. They must be submitted."""
        if not (found := self._lists.get((self.state, request))):
            return None
        commands, (states, self._in_flight) = found
        for store, state in zip(self._stores, states, strict=True):
            store.state = state
        return commands

    @contextmanager
    def lowering(self) -> Iterator[MemoryState]:
        """Around the making of commands. It gives the state that they start from."""
        self.hazards.restore(self._in_flight)
        yield self.state
        self._in_flight = self.hazards.state()

    def keep(self, origin: MemoryState, request: Hashable, commands: CommandList) -> None:
        """Remember commands that have just been lowered from `origin`."""
        if origin.stores != self.state.stores:
            # Copies that happen once would stay among the hazards, and no state would ever repeat.
            self._in_flight, commands.needs_barrier = frozenset(), True
        commands.is_steady = self.state == origin
        if len(self._lists) == _MOST_LISTS:
            self._lists.clear()
        self._lists[origin, request] = commands, self.state

    def revert(self, commands: Iterable[Command]) -> None:
        """These commands, given the latest first, did not run."""
        for undo in (command.undo for command in commands if command.undo):
            for store, copy, box in undo.stale:
                store.lost(copy, box)
            for store, copy, box in undo.current:
                store.received(copy, box)
        self.all_ended()


class Hazards:
    """Which earlier commands a new one must wait for, because they touch the same bytes.

    A command that reads waits for those that wrote, and one that writes also for those that read.
    Each channel runs in order, so only its latest such command matters. The chunks of one task
    never wait for each other, so their kernels are tabled apart.
    """

    def __init__(self) -> None:
        self.count = 0  # of the commands so far, and so the number of the next
        self._earlier: Table = {}
        self._siblings: Table = {}

    def conflicts(
        self, reads: Sequence[Extent], writes: Sequence[Extent], is_kernel: bool
    ) -> dict[Channel, int]:
        """The latest command to wait for in each channel."""
        found: dict[Channel, int] = {}
        tables = [self._earlier] if is_kernel else [self._earlier, self._siblings]
        for is_write, extents in ((False, reads), (True, writes)):
            for memory, place in map(_located, extents):
                start, end, pitch, _ = place
                for table in tables:
                    for (channel, wrote), entries in table.get(memory, {}).items():
                        for old, number in reversed(entries) if wrote or is_write else ():
                            if (
                                old.start < end
                                and start < old.end
                                and (not (pitch or old.pitch) or _share_columns(old, place))
                            ):
                                found[channel] = max(number, found.get(channel, number))
                                break
        return found

    def record(
        self, channel: Channel, reads: Sequence[Extent], writes: Sequence[Extent], is_kernel: bool
    ) -> None:
        table = self._siblings if is_kernel else self._earlier
        for is_write, extents in ((False, reads), (True, writes)):
            for memory, place in map(_located, extents):
                _enter(table, memory, (channel, is_write), place, self.count)
        self.count += 1

    def close_task(self) -> None:
        for memory, channels in self._siblings.items():
            for key, entries in channels.items():
                for entry in entries:
                    _enter(self._earlier, memory, key, *entry)
        self._siblings = {}

    def state(self) -> frozenset[Any]:
        """Between tasks, a value that can be hashed and passed to `restore`."""
        return frozenset(
            (memory, key, tuple((place, self.count - n) for place, n in entries))
            for memory, channels in self._earlier.items()
            for key, entries in channels.items()
        )

    def restore(self, state: frozenset[Any]) -> None:
        self._earlier, self._siblings = {}, {}
        for memory, key, entries in state:
            own = [(place, self.count - age) for place, age in entries]
            self._earlier.setdefault(memory, {})[key] = own


def _located(extent: Extent) -> tuple[int, Box]:
    store, copy, box = extent
    if copy is None or copy.mode == "zero-copy":
        return id(store), box
    base = copy.base
    return id(copy.memory), Box(box.start - base, box.end - base, *box[2:]) if base else box


def _share_columns(one: Box, other: Box) -> bool:
    """Whether two boxes whose hulls overlap may meet. One of them is a rectangle."""
    pitch = one.pitch or other.pitch
    ours, theirs = (width or end - start for start, end, _, width in (one, other))
    distance = (other.start - one.start) % pitch
    return other.pitch not in (0, pitch) or distance < ours or pitch - distance < theirs


def _enter(table: Table, memory: int, key: tuple[Channel, bool], place: Box, number: int) -> None:
    channels, (start, end, pitch, _) = table.setdefault(memory, {}), place
    entries = [
        (old, own)
        for old, own in channels.get(key, ())
        if (old != place if pitch else old.start < start or end < old.end)
    ]
    if len(entries) == _MOST_ENTRIES:
        (one, _), (other, later) = entries[:2]
        entries[:2] = [(_around(one, other), later)]
    channels[key] = [*entries, (place, number)]


def _around(one: Box, other: Box) -> Box:
    """A box that holds both: a rectangle, if they are columns of the same rows."""
    start, end, pitch = min(one.start, other.start), max(one.end, other.end), one.pitch
    if pitch and pitch == other.pitch:
        width = max((own.start - start) % pitch + own.width for own in (one, other))
        if width < pitch:
            return Box(start, end, pitch, width)
    return Box(start, end)
