"""Workers, with the contexts, queues and page-locked memory that are kept for them."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any

import numpy as np
import pyopencl as cl

from lab.devices import quirks
from lab.devices.discovery import Device
from lab.devices.events import Phases
from lab.devices.threads import COPY_THREADS, in_parallel
from lab.devices.timestamps import calibrate
from lab.records.errors import LabError
from lab.records.units import Bytes

BLOCK_BYTES = 8 * 2**20
_DEVICE_QUEUE_BYTES = 2**22
_PROPERTIES = cl.command_queue_properties
# Equal in every pool, so that a cold run finds its binaries in the driver's cache.
_numbers = defaultdict[object, int](count().__next__)


class Pin:
    """Locks an array where it lies, so that a device can reach it at the link's full speed.

    It keeps a buffer over the array mapped, until it is collected.
    """

    def __init__(self, queue: cl.CommandQueue, raw: Bytes) -> None:
        memory = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=raw)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        mapped, _ = cl.enqueue_map_buffer(queue, memory, access, 0, raw.shape, raw.dtype)
        weakref.finalize(self, _unpin, queue, mapped, memory).atexit = False


def _unpin(queue: cl.CommandQueue, mapped: Any, _keep_alive: cl.Buffer) -> None:
    mapped.base.release(queue).wait()  # the driver may read the array until then


class Staging:
    """A pinned block for each copy thread to pass data through, to save pinning for one use."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        slab = np.empty((COPY_THREADS, BLOCK_BYTES), np.uint8)
        in_parallel(lambda block: block.fill(0), list(slab))  # pinning would fault pages in singly
        self._pin = Pin(queue, slab.reshape(-1))
        free: SimpleQueue[Bytes] = SimpleQueue()
        self.take, self.give_back = free.get, free.put
        for block in slab:
            free.put(block)


class Context:
    """An OpenCL context, with what may be shared by everything in it."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.handle = cl.Context([device.handle for device in devices])
        self.pins = weakref.WeakValueDictionary[tuple[int, int], Pin]()


class Worker:
    """A device with a queue each for uploads, kernels and downloads, so that they can overlap.

    own_options: to build with, on a driver where no other queue may run the same binary.
    """

    def __init__(self, device: Device, context: Context, owner: "Worker | None" = None) -> None:
        """A replica has one queue of its own, and the memory and the uploads of its `owner`."""
        self.device, self.context, self.owner = device, context, owner or self
        new_queue = partial(
            cl.CommandQueue, context.handle, device.handle, _PROPERTIES.PROFILING_ENABLE
        )
        self.kernels: cl.CommandQueue = new_queue()
        self.uploads: cl.CommandQueue = owner.uploads if owner else new_queue()
        self.downloads: cl.CommandQueue = self.kernels if owner else new_queue()
        self.alignment = quirks.alignment_in_place(self.kernels) if device.shares_host_memory else 0
        self.in_host_memory = bool(self.alignment)
        self.own_options: tuple[str, ...] = ()
        if not owner:
            calibrate(self.kernels)
            if quirks.confuses_launches_of_one_binary(device.handle):
                self.own_options = (f"-DLAB_WORKER={_numbers[device, context.handle.num_devices]}",)
        self._staging: Staging | None = None
        self._device_queue: tuple[int, cl.CommandQueue] | None = None

    def can_use_in_place(self, address: int, size: int) -> bool:
        unit = self.alignment
        return bool(unit) and address % unit == size % min(unit, quirks.CACHE_LINE) == 0

    def flush(self) -> None:
        for queue in (self.uploads, self.kernels, self.downloads):
            queue.flush()

    def staging(self, phases: Phases) -> Staging:
        owner = self.owner
        if owner._staging is None:
            with phases.timing("alloc", "staging blocks"):
                owner._staging = Staging(self.uploads)
        return owner._staging

    def device_queue_size(self, wanted: int | None) -> int:
        most = self.device.max_device_queue
        if wanted and wanted > most:
            raise LabError(
                f"queue_size={wanted} is over {self.device.name}'s limit of {most} bytes."
            )
        return wanted or min(most, _DEVICE_QUEUE_BYTES)

    def device_queue(self, wanted: int | None) -> cl.CommandQueue:
        """The default on-device queue. A context has one, so another size replaces it."""
        owner, size = self.owner, self.device_queue_size(wanted)
        if not owner._device_queue or owner._device_queue[0] != size:
            owner._device_queue = None  # or the driver would hand the old one back
            queue = new_device_queue(self.context.handle, self.device.handle, size)
            owner._device_queue = size, queue
        return owner._device_queue[1]

    def pin(self, raw: Bytes, name: str, phases: Phases) -> Pin:
        """Jobs that share an array share its pin: memory cannot be locked twice."""
        key = raw.ctypes.data, raw.nbytes
        pin = self.context.pins.get(key)
        if pin is None:
            with phases.timing("alloc", f"pin {name}", raw.nbytes):
                pin = self.context.pins[key] = Pin(self.uploads, raw)
        return pin


def new_device_queue(context: cl.Context, device: cl.Device, size: int = 0) -> cl.CommandQueue:
    flags = (
        _PROPERTIES.ON_DEVICE
        | _PROPERTIES.ON_DEVICE_DEFAULT
        | _PROPERTIES.OUT_OF_ORDER_EXEC_MODE_ENABLE
    )
    sized = [cl.queue_properties.SIZE, size] if size else []
    return cl.CommandQueue(context, device, [cl.queue_properties.PROPERTIES, flags, *sized])


class WorkerPool:
    """Makes each worker once. The process has one pool; a cold run gets a new one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._contexts: dict[tuple[cl.Device, ...], Context] = {}
        self._workers: dict[tuple[Device, tuple[Device, ...]], Worker] = {}

    def worker(self, device: Device, phases: Phases, among: tuple[Device, ...] = ()) -> Worker:
        """A worker for `device`, in a context that holds the devices `among`, or only that one."""
        among = among or (device.physical,)
        if worker := self._workers.get((device, among)):
            return worker
        owner = self.worker(device.whole, phases, among) if device.whole else None
        with self._lock, phases.timing("setup", f"context and queues for {device.name}"):
            if (device, among) not in self._workers:
                key = tuple(each.handle for each in among)  # a GPU allows only so many contexts
                context = self._contexts[key] = self._contexts.get(key) or Context(among)
                self._workers[device, among] = Worker(device, context, owner)
        return self._workers[device, among]


PROCESS_POOL = WorkerPool()
