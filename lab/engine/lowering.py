"""Lowering a task, chunk by chunk, to kernel launches and the copies around them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pyopencl as cl

from lab.devices.events import CommandLabel, Recording
from lab.engine.builder import Builder
from lab.engine.commands import Command
from lab.engine.merge import Participant, merge_outputs
from lab.engine.placement import BoundImage, BoundKernel
from lab.engine.task import Access, Task
from lab.memory.images import image_copy
from lab.memory.store import DeviceCopy, Extent
from lab.memory.transfer import upload_now
from lab.records.boxes import Box, hull_of
from lab.records.units import Bytes

Canaries = Mapping[str, Bytes]  # by argument: wrong data to leave around each chunk's slice
Copies = Sequence[tuple[Access, DeviceCopy]]

_WORTH_OVERLAPPING = 2**20  # bytes in a chunk; a smaller kernel is shorter than one more launch


class TaskLowering:
    """One execution of a task: `compute` for each of its chunks, and then `close`.

    parts: for each device that may get a chunk, the piece of the range that its chunks lie in.
    delivers: its outputs go to the user's arrays as soon as they can.
    """

    def __init__(
        self,
        builder: Builder,
        task: Task,
        recording: Recording,
        parts: Mapping[int, tuple[int, int]],
        delivers: bool,
        canaries: Canaries | None = None,
    ) -> None:
        self._builder, self._placement, self._task = builder, builder.placement, task
        self._recording, self._delivers, self._canaries = recording, delivers, canaries
        owners = {self._placement.workers[index].owner for index in parts}
        self._merges = task.can_be_cut and len(owners) > 1
        self._has_images: set[int] = set()  # the devices that have filled theirs
        # These arrays stay in several memories from the first chunk to the last.
        staying = [
            access
            for access in task.accesses
            if self._merges and canaries is None and access.store not in self._placement.streamed
        ]
        # A chunk must not wait for another device because it may read what that one may write.
        self._early = {access for access in staying if access.reads_across}
        self._held_back = [access for access in staying if access in task.held_back]
        self._unfetched = dict(parts) if self._early else {}
        self._spoiled: dict[DeviceCopy, Box] = {}
        self._participants: dict[object, Participant] = {}  # the memories that have worked

    def compute(self, index: int, offset: int, size: int) -> None:
        builder, owner = self._builder, self._placement.workers[index].owner
        bound = self._placement.bound(self._task, index, self._recording.phases)
        streams = None in bound.copies
        while self._unfetched:
            self._fetch_early(*self._unfetched.popitem())
        windows = self._placement.windows.get(owner)
        for piece in windows.pieces(self._task, offset, size) if windows else [(offset, size)]:
            if streams:
                builder.collect()  # before a window is taken again
            copies, setters = self._copies(bound, index, *piece)
            for store, _, box in bound.values:
                builder.to_host(store.holders(box))
            for part in [piece] if streams or self._delivers else self._inside_out(copies, *piece):
                self._kernel(index, bound._replace(setters=setters), copies, *part)
            for access, copy in copies:
                store, is_window = access.store, access.store in self._placement.streamed
                for box in access.touched(*piece).written:
                    builder.outputs += [Extent(store, copy, box)] * is_window
                    if self._delivers and access.is_sliced and access not in self._held_back:
                        builder.deliver(store, box)
        self._participants.setdefault(owner, Participant(index, owner, dict(copies)))

    def close(self) -> None:
        """Merge, and deliver, the outputs that are not sliced."""
        builder, merged = self._builder, [each for each in self._task.accesses if each.is_merged]
        builder.hazards.close_task()
        if merged and self._merges:
            participants = list(self._participants.values())
            boxes = [(access, box) for access in merged for box in access.whole.written]
            reads = [Extent(a.store, r.copies[a], box) for a, box in boxes for r in participants]
            writes = [Extent(access.store, None, box) for access, box in boxes]
            reads += [Extent(each.store, None, each.whole.hull) for each in self._held_back]
            run = partial(merge_outputs, merged, participants, self._recording.devices.labels)
            channel = self._placement.channel(participants[0].index, "downloads", "host")
            label = CommandLabel(participants[0].index, "merge", "")
            builder.add(Command(channel, label, run, undo=builder.written(writes)), reads, writes)
        for access in [*merged, *self._held_back] if self._delivers else ():
            builder.deliver(access.store, hull_of(access.whole.written))

    def _fetch_early(self, index: int, part: tuple[int, int]) -> None:
        bound = self._placement.bound(self._task, index, self._recording.phases)
        held = zip(self._task.accesses, bound.copies, strict=True)
        early = [(access, copy) for access, copy in held if copy and access in self._early]
        self._builder.to_device(index, self._inputs(early, *part))

    def _copies(
        self, bound: BoundKernel, index: int, offset: int, size: int
    ) -> tuple[Copies, list[Callable[[int], None]]]:
        """Each array's copy for a piece of the range, and what points the kernel at windows."""
        owner, copies, setters = self._placement.workers[index].owner, [], list(bound.setters)
        for access, copy in zip(self._task.accesses, bound.copies, strict=True):
            store, argument = access.store, access.argument
            if copy is None:
                start, end, *_ = access.window(offset, size)
                mode = self._placement.window_mode(store, owner)
                copy = self._placement.windows[owner].open(store, start, end, mode)
                shifts = [self._task.binding.shift_of.get(each) for each in argument.positions]
                values = dict.fromkeys(argument.positions, copy.memory)
                values |= dict.fromkeys(filter(None, shifts), np.int64(argument.offset - start))
                setters.append(partial(_set_arguments, bound.kernel, values))
            elif self._canaries and argument.name in self._canaries and not access.is_merged:
                self._poison(access, copy, self._canaries[argument.name], offset, size)
            copies.append((access, copy))
        return copies, setters

    def _poison(
        self, access: Access, copy: DeviceCopy, wrong: Bytes, offset: int, size: int
    ) -> None:
        """Fill an idle device's copy. After the first chunk, only what the last one spoiled."""
        store, footprint = access.store, access.usage.footprint
        start, end, *_ = self._spoiled.get(copy, store.whole)
        upload_now(copy, wrong[start:end], start)
        store.lost(copy, store.whole)
        # The kernel may write outside a slice that was only declared.
        unit = self._task.binding.geometry.group_size
        groups = offset // unit, -(-(offset + size) // unit)
        strays = (
            [box for each in footprint.writes for box in each.boxes(*groups)]
            if footprint
            else [store.whole]
        )
        self._spoiled[copy] = hull_of([*strays, access.touched(offset, size).hull])

    def _inputs(self, copies: Copies, offset: int, size: int) -> list[Extent]:
        inputs = []
        for access, copy in copies:
            touched = access.touched(offset, size)
            boxes = access.inputs(touched)
            is_compared = self._merges or self._canaries is not None  # with what it held before
            if access.is_merged and (is_compared or access.store in self._placement.streamed):
                boxes = [touched.hull]
            inputs += [Extent(access.store, copy, box) for box in boxes]
        return inputs

    def _inside_out(self, copies: Copies, offset: int, size: int) -> list[tuple[int, int]]:
        """A chunk that lacks only its halos, as its interior and then its edges.

        The halos are then copied while the interior is computed.
        """

        def lacks(start: int, end: int) -> bool:
            inputs = self._inputs(copies, start, end - start)
            return any(store.current(copy).gaps(box) for store, copy, box in inputs)

        group, end = self._task.unit, offset + size
        if not self._merges or self._early:
            return [(offset, size)]
        touched = sum(extent.box.size for extent in self._inputs(copies, offset, size))
        if touched >= _WORTH_OVERLAPPING and lacks(offset, end):
            for edge in (group << power for power in range((size // group // 4).bit_length())):
                low, high = offset + edge, offset + (size - edge) // group * group
                for first, last in ((low, end), (offset, high), (low, high)):
                    if not lacks(first, last):
                        parts = [
                            (first, last - first),
                            (offset, first - offset),
                            (last, end - last),
                        ]
                        return [part for part in parts if part[1]]
        return [(offset, size)]

    def _kernel(
        self, index: int, bound: BoundKernel, copies: Copies, offset: int, size: int
    ) -> None:
        builder, binding = self._builder, self._task.binding
        writes, results = [], []  # a copy that is to be merged is written, but is no result
        for access, copy in copies:
            for box in access.touched(offset, size).written:
                writes.append(Extent(access.store, copy, box))
                if self._merges and access.is_merged:
                    builder.to_host(access.store.holders(box))
                else:
                    results.append(writes[-1])
        reads = self._inputs([each for each in copies if each[0] not in self._early], offset, size)
        builder.to_device(index, reads)
        if self._early:
            reads += self._inputs([each for each in copies if each[0] in self._early], offset, size)
        undo, (channel, queue) = builder.written(results), builder.queue_for(index, "kernels")
        label = CommandLabel(
            index, "parent" if binding.has_children else "kernel", binding.name, 0, queue
        )
        for each in () if index in self._has_images else bound.images:
            self._copy_image(index, each, is_back=False)
        self._has_images.add(index)
        for origin, sizes, local in binding.geometry.launches(offset, size):
            builder.may_compile |= binding.is_new_shape(channel.worker, origin, sizes, local)
            range_ = sizes, local, origin if any(origin) else None
            run = partial(cl.enqueue_nd_range_kernel, channel.queue, bound.kernel, *range_)
            sized = label._replace(global_size=sizes, local_size=local)
            builder.add(
                Command(channel, sized, run, bound.setters, undo), reads, writes, bound.values
            )
            undo = None
        for each in (each for each in bound.images if each.is_written):
            self._copy_image(index, each, is_back=True)

    def _copy_image(self, index: int, bound: BoundImage, is_back: bool) -> None:
        """It goes on the kernels' queue, whose order is all that guards the image."""
        store, copy, box = bound.extent
        channel, queue = self._builder.queue_for(index, "kernels")
        assert copy
        ends = (copy.memory, bound.image) if is_back else (bound.image, copy.memory)
        label = CommandLabel(index, "copy", f"image {store.name}", box.size, queue)
        command = Command(channel, label, image_copy(channel.queue, bound.layout, *ends, box.start))
        self._builder.add(command, [bound.extent], [bound.extent] * is_back)


def _set_arguments(kernel: cl.Kernel, values: Mapping[int, object], _repetition: int) -> None:
    for position, value in values.items():
        kernel.set_arg(position, value)
