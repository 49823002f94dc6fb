"""Arrays too large for a device: each chunk gets a window, and a pointer moved to match."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import pyopencl as cl

from lab.devices.discovery import Device
from lab.devices.pool import Worker
from lab.engine.task import Access, Task
from lab.memory.store import DeviceCopy, Store, allocate
from lab.records.errors import LabError
from lab.records.units import format_bytes

_LARGEST_BYTES = 2**28  # more would only make the pipeline slow to fill
_IN_FLIGHT = 4  # windows for each array of a task
_FULL = 0.9  # of a device's memory


def stores_to_stream(tasks: Sequence[Task], devices: Sequence[Device], is_list: bool) -> set[Store]:
    """The arrays over a device's largest allocation and, if it would be full, the next largest.

    An array can stream if it is sliced wherever it is used. In a list, where each job is on one
    device, an array that is not sliced can take a window for as long as its job runs.
    """
    largest, memory = min(d.max_allocation for d in devices), min(d.memory for d in devices)
    able: dict[Store, bool] = {}
    held = sum(store.size for store in {each.store for task in tasks for each in task.accesses})
    is_full = held > _FULL * memory
    for task in tasks:
        for access in task.accesses:
            store = access.store
            fits = is_list and len(tasks) > 1 and store.size <= largest and not store.is_resident
            is_sliced = access.is_sliced and task.can_be_cut
            if is_sliced and not access.usage.is_declared and (is_full or store.size > largest):
                is_sliced = 2 * access.widest_group() <= store.size
            able[store] = able.get(store, True) and (is_sliced or fits)
    room, streamed = memory / 2 if is_full else memory, set()
    for store in sorted(able, key=lambda store: -store.size):
        if able[store] and (store.size > largest or held > room):
            streamed.add(store)
            held -= store.size
    if held > memory and (not is_list or len(tasks) == 1):
        smallest = min(devices, key=lambda device: device.memory)
        raise LabError(
            f"The arrays that must be whole take {format_bytes(held)}, but {smallest.name} has "
            f"{format_bytes(memory)}. Use less, or declare rows= so that they can stream: "
            "job.accesses says why each is whole."
        )
    return streamed


class Windows:
    """One device's ring of equal allocations, which the streamed arrays take in turn."""

    def __init__(
        self, worker: Worker, tasks: Sequence[Task], streamed: set[Store], held: int
    ) -> None:
        self._worker, self._streamed, device = worker, streamed, worker.device
        self._ring: dict[int, cl.Buffer] = {}
        self.turn, least = 0, 1
        self._has_margin = any(a.usage.overruns for task in tasks for a in self._accesses(task))
        for task in tasks:
            for access in self._accesses(task):
                needed = access.widest_group() if access.is_sliced else access.whole.hull.end
                least = max(least, needed)
                if needed > device.max_allocation:
                    raise LabError(
                        f"One work-group touches {format_bytes(needed)} of {access.store.name!r}, "
                        f"but {device.name} allows {format_bytes(device.max_allocation)}. Give a "
                        "smaller local_size."
                    )
        at_once = max(len(self._accesses(task)) for task in tasks)
        room = int(_FULL * device.memory) - held
        fair = min(room // (_IN_FLIGHT * at_once), device.max_allocation, _LARGEST_BYTES)
        self._size = max(min(fair, max(store.size for store in streamed)), least)
        self._count = min(max(room // self._size, at_once), _IN_FLIGHT * at_once)

    def most_items(self, task: Task, offset: int, size: int) -> int:
        """How much of a piece of the range fits in one set of windows."""

        def widest(items: int) -> int:
            return max((_width(each, offset, items) for each in self._accesses(task)), default=0)

        sizes = range(task.unit, size + task.unit, task.unit)
        return min(max(bisect_right(sizes, self._size, key=widest), 1) * task.unit, size)

    def pieces(self, task: Task, offset: int, size: int) -> Iterator[tuple[int, int]]:
        end = offset + size
        while offset < end:
            yield offset, (size := self.most_items(task, offset, end - offset))
            offset += size

    def open(self, store: Store, start: int, end: int, mode: str) -> DeviceCopy:
        """A window on those bytes. The hazards keep it from being filled while still in use."""
        if mode == "zero-copy" and start < end:
            return DeviceCopy(self._worker, store.in_place(self._worker, start, end), mode, start)
        if end - start > self._size:
            raise LabError(
                f"One work-group touches {format_bytes(end - start)} of {store.name!r}, which is "
                "too much to stream. Give a smaller local_size."
            )
        slot, self.turn = self.turn % self._count, self.turn + 1
        if slot not in self._ring:
            self._ring[slot] = allocate(self._worker, self._size, self._has_margin)
        return DeviceCopy(self._worker, self._ring[slot], mode, start)

    def _accesses(self, task: Task) -> list[Access]:
        return [access for access in task.accesses if access.store in self._streamed]


def _width(access: Access, offset: int, size: int) -> int:
    start, end, *_ = access.window(offset, size)
    return end - (start if access.is_sliced else 0)
