"""Building a command list: the copies that bring data where it is needed, and what each waits for.

It works inside `Ledger.lowering`, and tells the stores of each command as if it had already run.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import pyopencl as cl

from lab.devices.events import CommandLabel, EventLog
from lab.devices.guard import call_user
from lab.engine.commands import Channel, Command, CommandList, Undo, tails
from lab.engine.placement import Placement
from lab.memory import transfer
from lab.memory.store import Extent, Store
from lab.records.boxes import Box
from lab.records.plan import Hook
from lab.records.trace import NO_CHUNK, Chunk


class Builder:
    def __init__(self, placement: Placement) -> None:
        self.placement, self.hazards = placement, placement.ledger.hazards
        # Only for these does it still matter where the data is, if the run fails.
        self._keeps_undo = placement.kind == "chain" or bool(placement.residents)
        self.is_serial = False  # nothing can overlap, so one queue saves the handing over
        self.job, self.may_compile = 0, False
        self.outputs: list[Extent] = []  # for `collect` to download
        self.for_user: list[Extent] = []  # and for it to copy from proxies to the user's arrays
        self.commands: list[Command] = []
        self._owners: list[int] = []
        self._chunks: list[Chunk] = []
        self._chunk: Chunk | None = None
        self._hook: int | None = None  # the command that this chunk's downloads wait for
        self._opened_at = 0

    def take(self) -> CommandList:
        """The commands so far."""
        taken = CommandList(self.commands, self._owners, self._chunks, self.may_compile)
        self.commands, self._owners, self._chunks, self.may_compile = [], [], [], False
        return taken

    def open_chunk(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        self._chunk, self._opened_at = chunk, len(self.commands)

    def close_chunk(self, on_kernel: Hook | None = None) -> None:
        """Add what follows a chunk's kernels: its hook, and then its downloads."""
        assert self._chunk
        device = self._chunk.device
        if on_kernel:
            channel, label = (
                self.placement.channel(device, "kernels", "host"),
                CommandLabel(device, "hook", ""),
            )
            self.add(Command(channel, label, partial(_call_hook, on_kernel), host_waits=[1]))
            self._hook = self.hazards.count - 1
        self.collect()
        own, channels = self.commands[self._opened_at :], set()
        own[0].opens = device, tails(own)
        for position, command in enumerate(own):
            is_free = min(*command.waits, *command.host_waits, position + 1, len(own)) > position
            command.is_root = is_free and command.channel not in channels
            channels.add(command.channel)
        self._chunk = self._hook = None

    def add(
        self,
        command: Command,
        reads: Sequence[Extent] = (),
        writes: Sequence[Extent] = (),
        values: Sequence[Extent] = (),
    ) -> None:
        """Append a command. `values` are read by the host, as it enqueues the command."""
        channel, count, is_kernel = (
            command.channel,
            self.hazards.count,
            command.label.kind == "kernel",
        )
        waits, host_waits = list[int](), [*command.host_waits]
        for other, number in self.hazards.conflicts(reads, writes, is_kernel).items():
            # A helper can wait for any event, and a queue for those of its own context.
            is_near = channel.place == "device" and other.worker.context is channel.worker.context
            if other is not channel:
                by_event = other.place == "device" and (is_near or channel.place == "helper")
                (waits if by_event else host_waits).append(count - number)
        if values:
            host_waits += [count - n for n in self.hazards.conflicts(values, (), True).values()]
        if self._hook is not None:
            host_waits.append(count - self._hook)
        command.waits, command.host_waits, command.job = waits, host_waits, self.job
        self.hazards.record(channel, [*reads, *values], writes, is_kernel)
        self.commands.append(command)
        self._owners.append(len(self._chunks) - 1 if self._chunk else NO_CHUNK)

    def written(self, extents: Sequence[Extent]) -> Undo | None:
        """Make them the only current copies of their bytes."""
        undo = None
        if self._keeps_undo:
            undo = Undo(extents, [each for store, _, box in extents for each in store.holders(box)])
        for store, copy, box in extents:
            store.written(copy, box)
        return undo

    def to_device(self, index: int, extents: Iterable[Extent]) -> None:
        """Make them current. Data on another device passes through the host, if it must."""
        uploads = []
        for store, copy, box in extents:
            for gap in store.current(copy).gaps(box):
                for source in store.holders(gap) if store.current().gaps(gap) else ():
                    self._from_device(index, source, Extent(store, copy, source.box))
                if copy and copy.mode != "zero-copy":
                    uploads += [Extent(store, copy, part) for part in store.current(copy).gaps(gap)]
                    store.received(copy, gap)
        uploads.sort(key=lambda extent: extent.store in self.placement.sliced)
        self._transfer("upload", index, uploads)

    def to_host(self, extents: Iterable[Extent]) -> None:
        """Download what the host lacks of some devices' extents."""
        by_device: dict[int, list[Extent]] = {}
        for store, copy, box in extents:
            for gap in store.current().gaps(box) if copy else ():
                assert copy
                index = self.placement.index_of[copy.worker]
                if self._chunk and self.placement.workers[self._chunk.device].owner is copy.worker:
                    index = self._chunk.device
                by_device.setdefault(index, []).append(Extent(store, copy, gap))
                store.received(None, gap)
        for index, downloads in by_device.items():
            self._transfer("download", index, downloads)

    def deliver(self, store: Store, box: Box) -> None:
        """Have `collect` put these bytes in the user's array. A Buffer's stay where they are."""
        if not store.is_resident:
            self.outputs += store.holders(box)
            self.for_user += [Extent(store, None, Box(box.start, box.end))] * store.is_proxied

    def collect(self) -> None:
        self.to_host(self.outputs)
        index = self._chunk.device if self._chunk else min(self.placement.workers)
        for extent in self.for_user:
            channel, label = (
                self.placement.channel(index, "downloads", "host"),
                CommandLabel(index, "stage", ""),
            )
            self.add(Command(channel, label, partial(_scatter, extent)), reads=[extent])
        self.outputs, self.for_user = [], []

    def queue_for(self, index: int, role: str) -> tuple[Channel, int]:
        """The channel of a device's queue, and the number by which a label names that queue."""
        channel = self.placement.channel(index, "kernels" if self.is_serial else role, "device")
        return channel, id(channel)

    def _from_device(self, index: int, source: Extent, target: Extent) -> None:
        """Copy directly if both are in the host's memory and one context, or else download."""
        store, theirs, (start, end, pitch, _) = source
        ours = target.copy
        if not (theirs and ours) or not store.current().gaps(source.box):
            return
        is_near = theirs.worker.context is ours.worker.context and ours.mode == "copy"
        if pitch or not (is_near and theirs.worker.in_host_memory and ours.worker.in_host_memory):
            self.to_host([source])
            return
        channel, queue = self.queue_for(index, "uploads")
        spans = {"byte_count": end - start, "src_offset": start, "dst_offset": start - ours.base}
        call = partial(cl.enqueue_copy, channel.queue, ours.memory, theirs.memory, **spans)
        label = CommandLabel(index, "copy", store.name, end - start, queue)
        self.add(Command(channel, label, call, undo=Undo([target])), [source], [target])
        store.received(ours, source.box)

    def _transfer(self, kind: str, index: int, extents: Sequence[Extent]) -> None:
        """A command for each move, except that those which block the caller share one."""
        if not extents:
            return
        (channel, queue), blocking = self.queue_for(index, f"{kind}s"), []

        def add(
            channel: Channel, label: CommandLabel, run: Callable[..., object], parts: list[Extent]
        ) -> None:
            on_host = [Extent(store, None, box) for store, _, box in parts]
            sources, targets = (on_host, parts) if kind == "upload" else (parts, on_host)
            self.add(Command(channel, label, run, undo=Undo(targets)), sources, targets)

        for extent in extents:
            label = CommandLabel(
                index, kind, "", 0, queue, extent.store not in self.placement.sliced
            )
            for part, move in transfer.moves(label, extent):
                if move.blocks_caller(channel.worker):
                    blocking.append((part, move))
                else:
                    add(channel, move.label, move.call(channel.queue, is_blocking=False), [part])
        if blocking:
            moves = [move for _, move in blocking]
            is_alone = self.is_serial and len(self.placement.workers) == 1
            channel = self.placement.channel(index, channel.role, "host" if is_alone else "helper")
            run = partial(transfer.copy_now, moves, channel.worker, channel.queue)
            add(channel, moves[0].label, run, [part for part, _ in blocking])


def _call_hook(hook: Hook, log: EventLog, _number: int) -> None:
    (chunk,) = log.chunks()
    with log.phases.timing("hook", "on_kernel", chunk=chunk.number):
        call_user("The on_kernel hook", hook, chunk)


def _scatter(extent: Extent, log: EventLog, number: int) -> None:
    store, _, (start, end, *_) = extent
    with log.phases.timing("stage", f"scatter {store.name}", end - start, log.chunk_of(number)):
        store.write_back(start, end)
