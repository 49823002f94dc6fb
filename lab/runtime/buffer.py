"""The one mechanism through which an array's data reaches a device and comes back."""

import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from lab.records.errors import LabError
from lab.records.units import format_bytes
from lab.runtime import quirks
from lab.runtime.elements import Bytes, as_bytes
from lab.runtime.pinning import Pin
from lab.runtime.ranges import Ranges
from lab.runtime.recorder import Recorder
from lab.runtime.workers import Worker


@dataclass(eq=False)
class DeviceCopy:
    """An array as one worker holds it."""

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


class Buffer:
    """Owns an array's device memory and pins, and knows which of its bytes are current where.

    It decides what has to move; `transfer` does the moving.
    """

    def __init__(self, array: NDArray[Any], name: str, writes: bool) -> None:
        self.array, self.name = array, name
        # A device needs contiguous, native and (if it writes) writable memory, or else a proxy.
        self.is_proxied = not (
            array.flags.c_contiguous
            and array.dtype.isnative
            and (array.flags.writeable or not writes)
        )
        self.host = (
            np.empty(array.shape, array.dtype.newbyteorder("=")) if self.is_proxied else array
        )
        self.raw = as_bytes(self.host)
        self.address = self.host.ctypes.data
        self.can_be_pinned = self.raw.flags.writeable  # mapping may write, and would fault
        self.row_bytes = self.raw.size // len(array)
        self._on_host = Ranges(self.raw.size)
        self._copies: dict[tuple[Worker, bool], DeviceCopy] = {}
        self._lock = threading.Lock()

    def trust_host_only(self, recorder: Recorder) -> None:
        """The user may have changed the array since the last run."""
        if self.is_proxied:
            with recorder.phase("stage", f"gather {self.name}", self.raw.size):
                self.host[...] = self.array
        self._on_host = Ranges(self.raw.size)
        for copy in self._copies.values():
            copy.current = Ranges()

    def is_copied_to(self, worker: Worker) -> bool:
        return (worker, False) in self._copies

    def copy_on(self, worker: Worker, route: str, recorder: Recorder) -> DeviceCopy:
        """The worker's memory for this array, made on first use and ready for `route`."""
        key = worker, route == "zero-copy"
        copy = self._copies.get(key)
        if copy is None:
            with recorder.phase("alloc", self.name, self.raw.size):
                copy = self._copies[key] = DeviceCopy(self._allocate(*key), route)
        if route == "pinned" and copy.pin is None:
            copy.pin = worker.pin(self.raw, self.name, recorder)
        elif route != "pinned":
            copy.pin = None  # or a pageable copy would run at a pinned one's speed
        copy.route = route
        return copy

    def to_device(self, copy: DeviceCopy, start: int, end: int) -> list[Move]:
        """The uploads that make a range current on a device. The caller must carry them out."""
        with self._lock:
            return self._missing(copy, copy.current, start, end)

    def written(self, copy: DeviceCopy, start: int, end: int) -> None:
        """A kernel has changed a range, which leaves every other holder of it stale."""
        with self._lock:
            self._on_host.remove(start, end)
            for other in self._copies.values():
                other.current.remove(start, end)
            copy.current.add(start, end)

    def to_host(self, copy: DeviceCopy, start: int, end: int) -> list[Move]:
        """The downloads that make a range current on the host. The caller must carry them out."""
        with self._lock:
            return self._missing(copy, self._on_host, start, end)

    def publish(self, first_row: int, end_row: int) -> None:
        """Pass finished rows on from the proxy to the user's array."""
        if self.array.flags.writeable:
            self.array[first_row:end_row] = self.host[first_row:end_row]
        elif not np.array_equal(
            self.raw, as_bytes(np.array(self.array, self.host.dtype, order="C"))
        ):
            raise LabError(f"The kernel wrote to {self.name!r}, which is read-only. Pass a copy.")

    def _missing(self, copy: DeviceCopy, held: Ranges, start: int, end: int) -> list[Move]:
        gaps = held.gaps(start, end)
        held.add(start, end)
        return [Move(self.name, self.raw[a:b], copy.memory, a, copy.route) for a, b in gaps]

    def _allocate(self, worker: Worker, in_place: bool) -> cl.Buffer:
        flags, size, device = cl.mem_flags, self.raw.size, worker.device
        if size > device.max_allocation:
            raise LabError(
                f"Argument {self.name!r} takes {format_bytes(size)}, but {device.name} allows "
                f"{format_bytes(device.max_allocation)} in one array. Use a smaller size."
            )
        if in_place:
            access = flags.READ_WRITE if self.raw.flags.writeable else flags.READ_ONLY
            return cl.Buffer(worker.context.handle, access | flags.USE_HOST_PTR, hostbuf=self.raw)
        memory = cl.Buffer(worker.context.handle, flags.READ_WRITE, size)
        if not worker.in_host_memory:
            quirks.commit_allocation(worker.uploads, memory)
        return memory
