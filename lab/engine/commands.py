"""Commands, and the lists of them that the executor runs and the ledger keeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import pyopencl as cl

from lab.devices.events import CommandLabel
from lab.devices.pool import Worker
from lab.memory.store import Extent
from lab.records.trace import NO_CHUNK, Chunk

Place = Literal["device", "helper", "host"]


@dataclass(frozen=True, eq=False)
class Channel:
    """Commands that run in order: on a device's queue, a helper thread or the caller's thread."""

    place: Place
    worker: Worker
    role: str  # the name of the worker's queue that it uses
    queue: cl.CommandQueue


class Undo(NamedTuple):
    """What the stores must be told if a command does not run, since lowering assumed it would."""

    stale: Sequence[Extent] = ()
    current: Sequence[Extent] = ()


@dataclass(eq=False, slots=True)
class Command:
    """One enqueue, or one piece of host work, and the commands that it waits for.

    Those are given by how far back they lie in the order of submission, so that the same command
    can be submitted again, in a later repetition or run.
    """

    channel: Channel
    label: CommandLabel
    run: Callable[..., Any]  # on a device it takes wait_for=; elsewhere, its log and its number
    setters: Sequence[Callable[[int], None]] = ()  # of kernel arguments, given the repetition
    undo: Undo | None = None
    waits: Sequence[int] = ()  # by their events
    host_waits: Sequence[int] = ()  # the host must see these end first
    job: int = 0  # in a chain, the place of the job that it serves
    # The first command of a chunk has its device, and how far ahead its last commands lie.
    opens: tuple[int, Sequence[int]] | None = None
    is_root: bool = False  # it waits for nothing else of its chunk
    flushes: bool = True


class CommandList:
    """Commands in their order of submission. `owners` gives each one's place in `chunks`."""

    def __init__(
        self, commands: list[Command], owners: list[int], chunks: list[Chunk], may_compile: bool
    ) -> None:
        self.commands, self.owners, self.chunks = commands, owners, chunks
        self.may_compile = may_compile  # it has a launch of a shape that the driver has not met
        self.is_steady = False  # it leaves memory as it finds it, and so can follow itself
        self.needs_barrier = False  # later lists do not know what to wait for in it
        self.backlog = 0.0  # seconds of work that were left when it had last been submitted
        self.tails = tails(commands)
        # A Buffer's timeline wants the times, and a parent's event keeps its children's alive.
        self.is_read_at_once = any(c.label.callback or c.label.kind == "parent" for c in commands)
        for command, following in pairwise(commands):
            may_be_held = following.opens or following.host_waits or following.waits
            command.flushes = following.channel is not command.channel or bool(may_be_held)
        channels = {command.channel for command in commands}
        self.waits = [
            (position, back, on_host or command.channel.place != "device")
            for position, command in enumerate(commands)
            for on_host, backs in ((False, command.waits), (True, command.host_waits))
            for back in backs
        ]
        self.reach = max((back - position for position, back, _ in self.waits), default=0)
        self.needs_host = any(c.host_waits or c.channel.place != "device" for c in commands)
        self.only_channel = channels.pop() if len(channels) == 1 and not self.needs_host else None

    @cached_property
    def calls(self) -> list[tuple[Any, ...]]:
        """What the executor's tightest loop needs of each command."""
        return [
            (
                c.setters,
                c.run,
                c.label,
                c.waits,
                c.flushes and not self.only_channel and c.channel.queue.flush,
            )
            for c in self.commands
        ]

    @classmethod
    def joined(cls, lists: Sequence["CommandList"]) -> "CommandList":
        commands, owners, chunks = [], [], list[Chunk]()
        for each in lists:
            commands += each.commands
            owners += [NO_CHUNK if own == NO_CHUNK else own + len(chunks) for own in each.owners]
            chunks += each.chunks
        return cls(commands, owners, chunks, may_compile=False)


def tails(commands: Sequence[Command]) -> list[int]:
    """The positions of the commands whose end means that all of these have ended."""
    last = {command.channel: position for position, command in enumerate(commands)}
    awaited = {p - back for p, c in enumerate(commands) for back in (*c.waits, *c.host_waits)}
    return sorted(set(last.values()) - awaited, reverse=True)
