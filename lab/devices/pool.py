"""Workers, and the contexts, queues and programs that are kept for them."""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import pyopencl as cl

from lab.devices import quirks
from lab.devices.discovery import Device
from lab.devices.parts import are_parts_of_one
from lab.devices.pinning import Pin, Staging
from lab.devices.recorder import Phases, Recorder
from lab.devices.timestamps import calibrate
from lab.records.errors import LabError
from lab.records.plan import Plan
from lab.records.units import Bytes

_DEVICE_QUEUE_BYTES = 2**22
_PROPERTIES = cl.command_queue_properties


class Context:
    """An OpenCL context, with what may be shared by everything in it."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.handle = cl.Context([device.handle for device in devices])
        self.pins: WeakValueDictionary[tuple[int, int], Pin] = WeakValueDictionary()
        self.programs: dict[object, Any] = {}  # the compiler's cache


class Worker:
    """A device with a queue each for uploads, kernels and downloads, so that they can overlap."""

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
        if not owner:
            calibrate(self.kernels)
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

    def pin(self, raw: Bytes, name: str, recorder: Recorder) -> Pin:
        """Jobs that share an array share its pin: memory cannot be locked twice."""
        key = raw.ctypes.data, raw.nbytes
        pin = self.context.pins.get(key)
        if pin is None:
            with recorder.phase("alloc", f"pin {name}", raw.nbytes):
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
        self._contexts: dict[tuple[Device, ...], Context] = {}
        self._workers: dict[tuple[Device, Context], Worker] = {}

    def workers(
        self, devices: Mapping[int, Device], plan: Plan, recorder: Recorder
    ) -> dict[int, Worker]:
        """Workers for some of the recorder's devices, by their index among those."""
        shared: tuple[Device, ...] = ()
        if plan.context == "shared":
            shared = tuple(dict.fromkeys(device.physical for device in devices.values()))
        elif plan.context == "auto" and are_parts_of_one(recorder.devices.physical):
            shared = recorder.devices.physical
        return {i: self.worker(d, shared or (d.physical,), recorder) for i, d in devices.items()}

    def worker(self, device: Device, among: tuple[Device, ...], recorder: Recorder) -> Worker:
        """A worker for `device`, in a context that holds the devices `among`."""
        owner = self.worker(device.whole, among, recorder) if device.whole else None
        with self._lock:
            context = self._contexts.get(among)
            if context is None or (device, context) not in self._workers:
                if len({member.handle.platform for member in among}) > 1:
                    drivers = " and ".join(dict.fromkeys(member.driver for member in among))
                    raise LabError(
                        f"context='shared' needs devices of one platform, but these are {drivers}. "
                        "Use context='separate'."
                    )
                with recorder.phase("setup", f"context and queues for {device.name}"):
                    context = self._contexts[among] = context or Context(among)
                    self._workers[device, context] = Worker(device, context, owner)
            return self._workers[device, context]


PROCESS_POOL = WorkerPool()
