"""The one mechanism through which an array's data reaches a device and comes back."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from lab.devices import quirks
from lab.devices.discovery import Device
from lab.devices.pinning import Pin
from lab.devices.pool import Worker
from lab.devices.recorder import Command, Recorder
from lab.memory.elements import as_bytes
from lab.memory.ranges import Ranges
from lab.records.errors import LabError
from lab.records.units import Bytes, format_bytes


@dataclass(eq=False)
class DeviceCopy:
    """An array as one worker holds it."""

    worker: Worker
    memory: cl.Buffer
    route: str  # "copy", "staged", "pinned" or "zero-copy"
    current: Ranges = field(default_factory=Ranges)
    pin: Pin | None = None


class Move(NamedTuple):
    """Bytes to carry between the host and a device, in either direction."""

    name: str
    host: Bytes
    memory: cl.Buffer
    offset: int
    route: str
    witness: Callable[[Command], None] | None = None


class BufferView(NamedTuple):
    """An argument that lies in a store which outlasts its job: a chain's, or a `lab.Buffer`'s."""

    store: "Store"
    array: NDArray[Any]  # in the store's host memory
    original: NDArray[Any] | None = None  # the user's, if that is a proxy for it

    @property
    def offset(self) -> int:
        return self.array.ctypes.data - self.store.address


def needs_proxy(array: NDArray[Any], writes: bool) -> bool:
    """A device needs memory that is contiguous, native and, if it writes, writable."""
    is_plain = array.flags.c_contiguous and array.dtype.isnative
    return not is_plain or (writes and not array.flags.writeable)


class Store:
    """Owns an array's device memory and pins, and knows which of its bytes are current where.

    It decides what has to move; `transfer` does the moving.
    """

    def __init__(
        self, array: NDArray[Any], name: str, writes: bool, is_resident: bool = False
    ) -> None:
        self.array, self.name, self.is_resident = array, name, is_resident
        self.is_proxied = is_resident or needs_proxy(array, writes)
        native = array.dtype.newbyteorder("=")
        self.host = np.empty(array.shape, native) if self.is_proxied else array
        self.raw = as_bytes(self.host)
        self.address = self.host.ctypes.data
        self.can_be_pinned = self.raw.flags.writeable  # mapping may write, and would fault
        self.row_bytes = self.raw.size // len(array)
        self.on_host = Ranges(self.raw.size)
        self.published = Ranges(self.raw.size)  # the user's array is current there
        self.lock = threading.RLock()
        self.witness: Callable[[Device, Command], None] | None = None  # of its transfers
        self.open_views, self.is_closed = 0, False
        self._copies: dict[tuple[Worker, bool], DeviceCopy] = {}

    @property
    def copies(self) -> list[DeviceCopy]:
        return list(self._copies.values())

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

    def begin_run(self, recorder: Recorder) -> None:
        """The user may have changed a plain array since the last run, so only that is trusted."""
        if self.is_resident:
            self.check_usable()
            return
        if self.is_proxied:
            with recorder.phase("stage", f"gather {self.name}", self.raw.size):
                self.host[...] = self.array
        self.on_host, self.published = Ranges(self.raw.size), Ranges(self.raw.size)
        self.forget_devices()

    def forget_devices(self) -> None:
        for copy in self._copies.values():
            copy.current = Ranges()

    def distrust_uploads(self) -> None:
        """After a failure: an upload counts as done once planned, so what may be one goes again."""
        with self.lock:
            for span in self.on_host.within(0, self.raw.size):
                for copy in self._copies.values():
                    copy.current.remove(*span)

    def is_copied_to(self, worker: Worker) -> bool:
        return (worker.owner, False) in self._copies

    def copy_on(self, worker: Worker, route: str, recorder: Recorder) -> DeviceCopy:
        """The worker's memory for this array, made on first use and ready for `route`."""
        worker = worker.owner
        key = worker, route == "zero-copy"
        with self.lock:
            copy = self._copies.get(key)
            if copy is None:
                with recorder.phase("alloc", self.name, self.raw.size):
                    copy = self._copies[key] = DeviceCopy(worker, self._allocate(*key), route)
            if route == "pinned" and copy.pin is None:
                copy.pin = worker.pin(self.raw, self.name, recorder)
            elif route != "pinned":
                copy.pin = None  # or a pageable copy would run at a pinned one's speed
            copy.route = route
        return copy

    def to_device(self, copy: DeviceCopy, start: int, end: int) -> list[Move]:
        """The uploads that make a range current on a device. The caller must carry them out."""
        if copy.route == "zero-copy":
            return []
        with self.lock:
            return self._missing(copy, copy.current, start, end)

    def written(self, copy: DeviceCopy | None, start: int, end: int) -> None:
        """A kernel, or with None the host, has changed a range: every other holder is stale."""
        with self.lock:
            on_devices = [each.current for each in self._copies.values()]
            for ranges in (self.on_host, self.published, *on_devices):
                ranges.remove(start, end)
            (copy.current if copy and copy.route != "zero-copy" else self.on_host).add(start, end)

    def to_host(self, copy: DeviceCopy, start: int, end: int) -> list[Move]:
        """The downloads that make a range current on the host. The caller must carry them out."""
        with self.lock:
            return self._missing(copy, self.on_host, start, end)

    def publish(self, first_row: int, end_row: int) -> None:
        """Pass finished rows on from the proxy to the user's array."""
        own, theirs = self.host[first_row:end_row], self.array[first_row:end_row]
        if theirs.flags.writeable:
            theirs[...] = own
        elif not np.array_equal(as_bytes(own), as_bytes(np.array(theirs, own.dtype, order="C"))):
            raise LabError(f"The kernel wrote to {self.name!r}, which is read-only. Pass a copy.")

    def publish_changes(self, recorder: Recorder) -> None:
        """At the end of a run. A `lab.Buffer`'s array changes only when its user asks."""
        if self.is_proxied and not self.is_resident and self.published.gaps(0, self.raw.size):
            with recorder.phase("stage", f"scatter {self.name}", self.raw.size):
                self.publish(0, len(self.array))

    def release(self, wipe: bool) -> None:
        self.is_closed = True
        for copy in self.copies:
            if wipe:
                zero, size = np.uint8(0), self.raw.size
                cl.enqueue_fill_buffer(copy.worker.uploads, copy.memory, zero, 0, size).wait()
            copy.pin = None
            copy.memory.release()
        self._copies.clear()
        if wipe:
            self.raw.fill(0)

    def _missing(self, copy: DeviceCopy, held: Ranges, start: int, end: int) -> list[Move]:
        gaps = held.gaps(start, end)
        held.add(start, end)
        witness = partial(self.witness, copy.worker.device) if self.witness else None
        return [
            Move(self.name, self.raw[a:b], copy.memory, a, copy.route, witness) for a, b in gaps
        ]

    def _allocate(self, worker: Worker, in_place: bool) -> cl.Buffer:
        flags, size, device = cl.mem_flags, self.raw.size, worker.device
        if size > device.max_allocation:
            raise LabError(
                f"Argument {self.name!r} takes {format_bytes(size)}, but {device.name} allows "
                f"{format_bytes(device.max_allocation)} in one array. Use a smaller size; or "
                "declare rows= on a plain array of a single job, and it will stream."
            )
        if in_place:
            access = flags.READ_WRITE if self.raw.flags.writeable else flags.READ_ONLY
            return cl.Buffer(worker.context.handle, access | flags.USE_HOST_PTR, hostbuf=self.raw)
        memory = cl.Buffer(worker.context.handle, flags.READ_WRITE, size)
        if not worker.in_host_memory:
            quirks.commit_allocation(worker.uploads, memory)
        return memory


def name_stores(arguments: Iterable[tuple[Store, str]]) -> list[Store]:
    """Each store once. One with no name yet takes its first parameter's, made unlike the others."""
    parameters: dict[Store, str] = {}
    for store, parameter in arguments:
        parameters.setdefault(store, parameter)
    taken: set[str] = set()
    for store, parameter in parameters.items():
        store.name = store.name or parameter
        while store.name in taken:
            store.name += "'"
        taken.add(store.name)
    return list(parameters)
