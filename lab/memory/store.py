"""An array's memory on the host and the devices, and which of its bytes are current where."""

from collections.abc import Callable, Iterable
from ctypes import c_ubyte
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from mmap import PAGESIZE
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from lab.devices import quirks
from lab.devices.discovery import Device
from lab.devices.pinning import Pin
from lab.devices.pool import Worker
from lab.devices.recorder import Recorder, Timed
from lab.memory.elements import as_bytes
from lab.memory.ranges import Ranges
from lab.records.errors import LabError
from lab.records.units import Bytes, format_bytes

_MOST_PINS, _SMALLEST_PIN = 8, 2**24


@dataclass(eq=False)
class DeviceCopy:
    """An array as one worker holds it. A window is a copy that starts at byte `base`."""

    worker: Worker
    memory: cl.Buffer
    mode: str  # of its transfers: "copy", "staged", "pinned" or "zero-copy"
    base: int = 0
    current: Ranges = field(default_factory=Ranges)
    pins: list[Pin] = field(default_factory=list)  # of the array's first pieces


class Extent(NamedTuple):
    """Some bytes of an array, in one memory: a device's copy or, with None, the host's."""

    store: "Store"
    copy: DeviceCopy | None
    start: int
    end: int
    pitch: int = 0  # these two make it a rectangle, as `boxes` has it
    width: int = 0


class BufferView(NamedTuple):
    """An argument that lies in a store which outlasts its job: a chain's, or a `lab.Buffer`'s."""

    store: "Store"
    array: NDArray[Any]  # in the store's host memory
    original: NDArray[Any] | None = None  # the user's, if that is a proxy for it

    @property
    def offset(self) -> int:
        return self.array.ctypes.data - self.store.address

    @property
    def span(self) -> tuple[int, int]:
        return self.offset, self.offset + self.array.nbytes


def needs_proxy(array: NDArray[Any], writes: bool) -> bool:
    """A device needs memory that is contiguous, native and, if it writes, writable."""
    is_plain = array.flags.c_contiguous and array.dtype.isnative
    return not is_plain or (writes and not array.flags.writeable)


class Store:
    """Owns an array's device memory and pins, and knows which of its bytes are current where.

    `host` is the user's array or, if devices cannot use that, a compact proxy for it.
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
        self.on_host = Ranges(self.size)
        self.written_back = Ranges(self.size)  # the user's array lacks nothing there
        self.on_transfer: Callable[[Device, Timed], None] | None = None
        self.open_views, self.is_closed = 0, False
        self._copies: dict[tuple[Worker, bool], DeviceCopy] = {}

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

    def current(self, copy: DeviceCopy | None) -> Ranges:
        """The bytes that are current in a device's copy or, with None, on the host."""
        return copy.current if copy and copy.mode != "zero-copy" else self.on_host

    def written(self, copy: DeviceCopy | None, *box: int) -> None:
        """A kernel, or with None the host, has changed a box: every other holder is stale."""
        self.on_host.remove(*box)
        self.written_back.remove(*box)
        for each in self._copies.values():
            each.current.remove(*box)
        self.current(copy).add(*box)

    def holders(self, *box: int) -> list[Extent]:
        """Everywhere that some of a box is current, the host first."""
        copies = [None, *(copy for copy in self.copies if copy.mode != "zero-copy")]
        return [Extent(self, c, *part) for c in copies for part in self.current(c).within(*box)]

    def state(self) -> Any:
        """Where the data is current, as a value that can be hashed and passed to `restore`."""
        on_devices = tuple((copy, edges) for copy in self.copies if (edges := copy.current.edges))
        return self.on_host.edges, self.written_back.edges, on_devices

    def restore(self, state: Any = None) -> None:
        """Go back to a `state`. With none, trust only the user's array, which may have changed."""
        whole = 0, self.size
        self.on_host.edges, self.written_back.edges, held = state or (whole, whole, ())
        for copy in self.copies:
            copy.current.edges = dict(held).get(copy, ())

    def forget_devices(self) -> None:
        """Count the devices' copies as stale wherever the host has the data too."""
        for span in self.on_host.within(0, self.size):
            for copy in self.copies:
                copy.current.remove(*span)

    def is_copied_to(self, worker: Worker) -> bool:
        return (worker.owner, False) in self._copies

    def copy_on(
        self, worker: Worker, mode: str, recorder: Recorder, pin_until: float = np.inf
    ) -> DeviceCopy:
        """The worker's memory for this array, made on first use and ready for a transfer mode.

        What has not been pinned when the clock reaches `pin_until` stays staged.
        """
        worker = worker.owner
        key = worker, mode == "zero-copy"
        copy = self._copies.get(key)
        if copy is None:
            with recorder.phase("alloc", self.name, self.size):
                copy = self._copies[key] = DeviceCopy(worker, self._allocate(*key), mode)
        if mode == "pinned":
            while len(copy.pins) < len(self.pieces) and perf_counter() < pin_until:
                piece = self.raw[slice(*self.pieces[len(copy.pins)])]
                copy.pins.append(worker.pin(piece, self.name, recorder))
            mode = mode if len(copy.pins) == len(self.pieces) else "staged"
        else:
            copy.pins.clear()  # or a pageable copy would run at a pinned one's speed
        copy.mode = mode
        return copy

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

    def _allocate(self, worker: Worker, in_place: bool) -> cl.Buffer:
        if self.size > worker.device.max_allocation:
            raise LabError(
                f"Argument {self.name!r} takes {format_bytes(self.size)}, but {worker.device.name} "
                f"allows {format_bytes(worker.device.max_allocation)} in one array. Use a smaller "
                "size. It would stream if each piece of the range kept to a part of it: see "
                "job.accesses, and declare rows= where the lab cannot tell."
            )
        return self.in_place(worker, 0, self.size) if in_place else allocate(worker, self.size)


def allocate(worker: Worker, size: int) -> cl.Buffer:
    memory = cl.Buffer(worker.context.handle, cl.mem_flags.READ_WRITE, size)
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
