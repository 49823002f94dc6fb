"""An array's memory on the host and the devices, and which of its bytes are current where."""

import threading
from collections.abc import Callable, Iterable
from ctypes import c_ubyte
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from mmap import PAGESIZE
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from lab.devices import quirks
from lab.devices.discovery import Device
from lab.devices.events import Phases, Timed
from lab.devices.pool import Pin, Worker
from lab.memory.elements import as_bytes
from lab.records.boxes import Box, Ranges
from lab.records.errors import LabError
from lab.records.units import Bytes, format_bytes

MARGIN = 2**20  # bytes on each side of an array that a kernel reads slightly outside of
_MOST_PINS, _SMALLEST_PIN = 8, 2**24
_HOST, _ARRAY = range(2)  # the first slots of a store's state; the devices' copies follow
_NOTHING = Ranges()


@dataclass(eq=False)
class DeviceCopy:
    """An array as one worker holds it.

    A window is a copy that starts at byte `base`. It serves one chunk, so it has no slot in its
    store's state, and `filled` is what it holds.
    """

    worker: Worker
    memory: cl.Buffer
    mode: str  # of its transfers: "copy", "staged", "pinned" or "zero-copy"
    base: int = 0
    slot: int | None = None
    filled: Ranges = _NOTHING
    pins: list[Pin] = field(default_factory=list)  # of the array's first pieces


class Extent(NamedTuple):
    """Some bytes of an array, in one memory: a device's copy or, with None, the host's."""

    store: "Store"
    copy: DeviceCopy | None
    box: Box


class BufferView(NamedTuple):
    """An argument that lies in a store which outlasts its job: a chain's, or a `lab.Buffer`'s."""

    store: "Store"
    array: NDArray[Any]  # in the store's host memory
    original: NDArray[Any] | None = None  # the user's, if that is a proxy for it

    @property
    def offset(self) -> int:
        return self.array.ctypes.data - self.store.address

    @property
    def box(self) -> Box:
        return Box(self.offset, self.offset + self.array.nbytes)


def needs_proxy(array: NDArray[Any], writes: bool) -> bool:
    """A device needs memory that is contiguous, native and, if it writes, writable."""
    is_plain = array.flags.c_contiguous and array.dtype.isnative
    return not is_plain or (writes and not array.flags.writeable)


class Store:
    """Owns an array's device memory and pins, and knows which of its bytes are current where.

    host: the user's array or, if devices cannot use that, a compact proxy for it.
    state: the current bytes of each memory, as a value that can be hashed, kept and put back.
    lock: a `lab.Buffer`'s store is used by one thread at a time.
    """

    def __init__(
        self, array: NDArray[Any], name: str, writes: bool, is_resident: bool = False
    ) -> None:
        self.array, self.name, self.is_resident = array, name, is_resident
        self.is_proxied = is_resident or needs_proxy(array, writes)
        native = array.dtype.newbyteorder("=")
        self.host = np.empty(array.shape, native) if self.is_proxied else array
        self.raw = as_bytes(self.host)
        self.size, self.address = self.raw.size, self.host.ctypes.data
        self.can_be_pinned = self.raw.flags.writeable  # mapping may write, and would fault
        self.whole, self.lock = Box(0, self.size), threading.RLock()
        self.at_rest = (Ranges((0, self.size)),) * 2  # only the host is trusted
        self.state: tuple[Ranges, ...] = self.at_rest
        self.on_transfer: Callable[[Device, Timed], None] | None = None
        self.open_views, self.is_closed = 0, False
        self._copies: dict[tuple[Worker, bool, bool], DeviceCopy] = {}

    @property
    def copies(self) -> Iterable[DeviceCopy]:
        return self._copies.values()

    @cached_property
    def borrowed(self) -> Bytes:
        """`raw`, for a copy's event to refer to: a `Run` must not keep the user's array alive."""
        return np.frombuffer((c_ubyte * self.size).from_address(self.address), np.uint8)

    @cached_property
    def pieces(self) -> list[tuple[int, int]]:
        """The parts in which it is pinned. No two share a page, as a page is locked only once."""
        count = min(max(self.size // _SMALLEST_PIN, 1), _MOST_PINS)
        cuts = [self.size * i // count for i in range(1, count)]
        return list(pairwise([0, *(c - (self.address + c) % PAGESIZE for c in cuts), self.size]))

    def check_open(self) -> None:
        if self.is_closed:
            raise LabError(
                "This Buffer is closed: after close(), or the end of its `with`, its data is in "
                "the array and no longer on the devices. Make a new lab.Buffer of the array."
            )

    def check_usable(self) -> None:
        self.check_open()
        if self.open_views:
            raise LabError(
                "This Buffer has a host view open: inside `with buf.host():` the host owns the "
                "data, and no kernel may use it. Run after the `with`."
            )

    @property
    def written_back(self) -> Ranges:
        """The bytes in which the user's array lacks nothing."""
        return self.state[_ARRAY]

    @written_back.setter
    def written_back(self, ranges: Ranges) -> None:
        self.state = self.state[_HOST], ranges, *self.state[_ARRAY + 1 :]

    def current(self, copy: DeviceCopy | None = None) -> Ranges:
        """The bytes that are current in a device's copy or, with None, on the host."""
        if copy is None or copy.mode == "zero-copy":
            return self.state[_HOST]
        if copy.slot is None:
            return copy.filled
        return self.state[copy.slot] if copy.slot < len(self.state) else _NOTHING

    def holders(self, box: Box) -> list[Extent]:
        """Everywhere that some of a box is current, the host first."""
        copies = [None, *(copy for copy in self.copies if copy.mode != "zero-copy")]
        return [Extent(self, c, part) for c in copies for part in self.current(c).within(box)]

    def received(self, copy: DeviceCopy | None, box: Box) -> None:
        self._set(copy, self.current(copy).plus(box))

    def lost(self, copy: DeviceCopy | None, box: Box) -> None:
        self._set(copy, self.current(copy).minus(box))

    def written(self, copy: DeviceCopy | None, box: Box) -> None:
        """A kernel, or with None the host, has changed a box: every other holder is stale."""
        self.state = tuple(ranges.minus(box) for ranges in self.state)
        self.received(copy, box)

    def forget_devices(self) -> None:
        """Count the devices' copies as stale wherever the host has the data too."""
        for box in self.current().within(self.whole):
            for copy in (each for each in self.copies if each.mode != "zero-copy"):
                self.lost(copy, box)

    def _set(self, copy: DeviceCopy | None, ranges: Ranges) -> None:
        if copy and copy.slot is None and copy.mode != "zero-copy":
            copy.filled = ranges
            return
        slot = copy.slot if copy and copy.slot and copy.mode != "zero-copy" else _HOST
        state = [*self.state, *[_NOTHING] * (slot + 1 - len(self.state))]
        state[slot] = ranges
        self.state = tuple(state)

    def is_copied_to(self, worker: Worker) -> bool:
        return any(own is worker.owner and not in_place for own, in_place, _ in self._copies)

    def copy_on(self, worker: Worker, mode: str, phases: Phases, has_margin: bool) -> DeviceCopy:
        """The worker's memory for this array, made on first use. If it is to be pinned, it counts
        as staged until `pin` has done all of it.
        """
        key = worker.owner, mode == "zero-copy", has_margin
        copy = self._copies.get(key)
        if copy is None:
            with phases.timing("alloc", self.name, self.size):
                memory, slot = self._allocate(*key), _ARRAY + 1 + len(self._copies)
            copy = self._copies[key] = DeviceCopy(worker.owner, memory, mode, slot=slot)
        if mode != "pinned":
            copy.pins.clear()  # or a pageable copy would run at a pinned one's speed
        copy.mode = "staged" if mode == "pinned" and len(copy.pins) < len(self.pieces) else mode
        return copy

    def pin(self, copy: DeviceCopy, phases: Phases, allowance: float) -> float:
        """Pin further pieces until so many bytes have been. Returns what is left of those."""
        for start, end in self.pieces[len(copy.pins) :]:
            is_pinned = (self.address + start, end - start) in copy.worker.context.pins
            if allowance <= 0 and not is_pinned:
                return allowance
            copy.pins.append(copy.worker.pin(self.raw[start:end], self.name, phases))
            allowance -= 0 if is_pinned else end - start
        copy.mode = "pinned"
        return allowance

    def write_back(self, start: int, end: int) -> None:
        """Copy some bytes from the proxy to the user's array."""
        unit, own, theirs = self.size // len(self.array), self.host, self.array
        if start % unit or end % unit:  # a reshaped view may end inside a row
            unit, own = own.itemsize, own.reshape(-1)
            theirs = theirs.reshape(-1) if theirs.flags.c_contiguous else theirs.flat  # type: ignore[assignment]
        part = slice(start // unit, end // unit)
        if self.array.flags.writeable:
            theirs[part] = own[part]
        elif own[part].tobytes() != theirs[part].astype(own.dtype).tobytes():
            raise LabError(f"The kernel wrote to {self.name!r}, which is read-only. Pass a copy.")

    def release(self, wipe: bool) -> None:
        self.is_closed = True
        for copy in self.copies:
            if wipe:
                zero = np.uint8(0)
                cl.enqueue_fill_buffer(copy.worker.uploads, copy.memory, zero, 0, self.size).wait()
            copy.pins.clear()
            copy.memory.release()
        self._copies.clear()
        if wipe:
            self.raw.fill(0)

    def in_place(self, worker: Worker, start: int, end: int) -> cl.Buffer:
        """Device memory that is these bytes of the host's."""
        flags, raw = cl.mem_flags, self.raw[start:end]
        access = flags.READ_WRITE if raw.flags.writeable else flags.READ_ONLY
        return cl.Buffer(worker.context.handle, access | flags.USE_HOST_PTR, hostbuf=raw)

    def _allocate(self, worker: Worker, in_place: bool, has_margin: bool) -> cl.Buffer:
        if self.size > worker.device.max_allocation:
            raise LabError(
                f"Argument {self.name!r} takes {format_bytes(self.size)}, but {worker.device.name} "
                f"allows {format_bytes(worker.device.max_allocation)} in one array. Use a smaller "
                "size. It would stream if each piece of the range kept to a part of it: see "
                "job.accesses, and declare rows= where the lab cannot tell."
            )
        if in_place:
            return self.in_place(worker, 0, self.size)
        return allocate(worker, self.size, has_margin)


def allocate(worker: Worker, size: int, has_margin: bool) -> cl.Buffer:
    memory = cl.Buffer(
        worker.context.handle, cl.mem_flags.READ_WRITE, size + 2 * MARGIN * has_margin
    )
    if has_margin:  # zeros, since what is read there may be used as an index
        for start in (0, MARGIN + size):
            cl.enqueue_fill_buffer(worker.uploads, memory, np.uint8(0), start, MARGIN).wait()
        return memory.get_sub_region(MARGIN, size)
    if not worker.in_host_memory:
        quirks.commit_allocation(worker.uploads, memory)
    return memory


def name_stores(uses: Iterable[tuple[Store, str]]) -> None:
    """A store with no name yet takes its first parameter's, made unlike the others."""
    parameters: dict[Store, str] = {}
    for store, parameter in uses:
        parameters.setdefault(store, parameter)
    taken: set[str] = set()
    for store, parameter in parameters.items():
        store.name = store.name or parameter
        while store.name in taken:
            store.name += "'"
        taken.add(store.name)
