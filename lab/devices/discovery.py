"""Finding the machine's devices, and what each can do."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING

import pyopencl as cl

from lab.devices import loader, quirks
from lab.devices.guard import driver_calls
from lab.records.trace import REPLICAS, DeviceRecord, distinct_labels
from lab.records.units import counted, format_bytes

if TYPE_CHECKING:
    import pandas as pd

quirks.help_devices_overlap()  # now, in case the program loads a driver before the lab does

_DRIVERS = {"portable computing": "PoCL", "intel": "Intel", "nvidia": "NVIDIA", "amd": "AMD"}
undescribed: list[str] = []  # a sentence for each device that `discover` had to leave out


@dataclass(frozen=True, eq=False)
class Device:
    """An OpenCL device or sub-device. Sizes are in bytes."""

    name: str
    kind: str  # "cpu", "gpu", "accelerator" or "simulator"
    driver: str
    driver_version: str
    compute_units: int
    platform: str = field(repr=False)
    # A device that only another process has used is known by the fields above alone.
    memory: int = field(repr=False, default=0)
    max_allocation: int = field(repr=False, default=0)
    local_memory: int = field(repr=False, default=0)
    max_group_size: int = field(repr=False, default=0)
    max_parts: int = field(repr=False, default=1)  # how many sub-devices it can be cut into
    shares_host_memory: bool = field(repr=False, default=False)
    has_double: bool = field(repr=False, default=False)
    max_device_events: int = field(repr=False, default=0)  # 0: it has no device-side enqueue
    max_device_queue: int = field(repr=False, default=0)
    handle: cl.Device = field(repr=False, default=None)
    whole: "Device | None" = field(repr=False, default=None)  # for a replica, what it runs on
    replica: int = field(repr=False, default=0)
    replicas: int = field(repr=False, default=0)
    limits: dict[str, float] = field(repr=False, default_factory=dict)  # once it has been probed
    vendor_id: int = field(repr=False, default=0)
    constant_memory: int = field(repr=False, default=0)  # for one argument

    @property
    def physical(self) -> "Device":
        """The device that it runs on, which is itself unless it is a replica."""
        return self.whole or self

    @property
    def is_mesa(self) -> bool:
        """Mesa's drivers serve hardware that usually has another driver too."""
        return self.platform.lower() in ("rusticl", "clover")

    def record(self, label: str, clock_error: float | None, routes: dict[str, str]) -> DeviceRecord:
        driver, limits = f"{self.driver} {self.driver_version}", dict(self.limits)
        limits |= {REPLICAS: self.replicas} if self.replicas else {}
        return DeviceRecord(
            label, self.name, self.kind, driver, clock_error, routes, limits, self.compute_units
        )


class Devices(tuple[Device, ...]):
    """A sequence of devices that shows as a table."""

    note: str  # what a selector such as "pair" came to mean

    def __new__(cls, devices: Iterable[Device], note: str = "") -> "Devices":
        self = super().__new__(cls, devices)
        self.note = note
        return self

    @cached_property
    def labels(self) -> list[str]:
        """Short names that tell these devices apart."""
        drivers = Counter(kind for kind, _ in {(device.kind, device.driver) for device in self})
        names = [
            f"{device.driver.lower()} {device.kind}" if drivers[device.kind] > 1 else device.kind
            for device in self
        ]
        return distinct_labels(names)

    @cached_property
    def physical(self) -> tuple[Device, ...]:
        """Replicas of one device count once."""
        return tuple(dict.fromkeys(device.physical for device in self))

    @property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            {
                "name": device.name,
                "kind": device.kind,
                "driver": f"{device.driver} {device.driver_version}",
                "units": device.compute_units,
                "memory": format_bytes(device.memory),
                "max array": format_bytes(device.max_allocation),
                "max group": device.max_group_size,
                "can do": ", ".join(_abilities(device)),
            }
            for device in self
        )

    def __repr__(self) -> str:
        """A few lines for each, since the table is too wide for a terminal."""
        entries = [
            f"{index}  {row['name']} ({row.kind}, {row.driver})\n"
            f"   {counted(row.units, 'compute unit')}, {row.memory} of memory, arrays up to "
            f"{row['max array']}, groups up to {row['max group']}\n   {row['can do']}".rstrip()
            for index, row in self.table.iterrows()
        ]
        return "\n".join([*entries, self.note]).rstrip() if self else NO_DEVICE

    def _repr_html_(self) -> str:
        return f"{self.table.to_html()}<p>{self.note}</p>" if self else f"<p>{NO_DEVICE}</p>"


NO_DEVICE = (
    "No OpenCL device was found. Install a driver: your GPU maker's, or PoCL for the CPU "
    "(conda-forge's pocl-cpu, which `make run` sets up, or Debian's pocl-opencl-icd). On x86-64 "
    "Linux, `pip install 'splitlab[cpu]'` brings one too. `splitlab devices` looks for the cause."
)


@cache
@driver_calls()
def discover() -> Devices:
    """Each device of each platform once: CPUs first, and of those PoCL's."""
    quirks.help_devices_overlap()
    try:
        with loader.wheel_driver_registered():
            platforms = cl.get_platforms()
    except cl.Error:  # the loader reports "no platforms" as an error
        platforms = []
    found: dict[tuple[str, ...], list[Device]] = {}
    for platform in platforms:
        with suppress(cl.Error):  # a driver without its hardware
            own = list(_described(platform))
            # A driver that is registered twice is listed twice, but two may also share a name.
            found.setdefault((platform.name, platform.version, *(each.name for each in own)), own)
    devices = [device for own in found.values() for device in own]
    for device in devices:
        quirks.make_pocl_barriers_safe(device.handle)
    order = ["cpu", "gpu", "accelerator", "simulator"]
    return Devices(sorted(devices, key=lambda d: (order.index(d.kind), _driver_rank(d))))


def _described(platform: cl.Platform) -> Iterator[Device]:
    for number, handle in enumerate(platform.get_devices()):
        try:
            yield describe(handle)
        except (cl.Error, IndexError, ValueError) as error:  # the last two, from a garbled answer
            undescribed.append(
                f"Device {number} of {platform.name} is left out, as it failed a query: {error}"
            )


@cache
@driver_calls()
def describe(handle: cl.Device) -> Device:
    platform = handle.platform.name
    enqueues = quirks.has_device_enqueue(handle)
    return Device(
        name=handle.name.strip(),
        kind=kind_of(platform, handle.type),
        driver=driver_of(platform),
        driver_version=handle.driver_version.strip(),
        compute_units=handle.max_compute_units,
        platform=platform,
        memory=handle.global_mem_size,
        max_allocation=handle.max_mem_alloc_size,
        local_memory=handle.local_mem_size,
        max_group_size=handle.max_work_group_size,
        max_parts=_max_parts(handle),
        shares_host_memory=bool(handle.host_unified_memory),
        has_double="cl_khr_fp64" in handle.extensions,
        max_device_events=handle.max_on_device_events if enqueues else 0,
        max_device_queue=handle.queue_on_device_max_size if enqueues else 0,
        handle=handle,
        vendor_id=handle.vendor_id,
        constant_memory=handle.max_constant_buffer_size,
    )


def _driver_rank(device: Device) -> tuple[bool, bool]:
    """PoCL is the first choice for a CPU, and its maker's driver for anything else."""
    return device.is_mesa, (device.driver == "PoCL") != (device.kind == "cpu")


def driver_of(platform: str) -> str:
    return next((name for key, name in _DRIVERS.items() if key in platform.lower()), platform)


def kind_of(platform: str, device_type: int) -> str:
    if "oclgrind" in platform.lower():  # it claims to be of every kind
        return "simulator"
    if device_type & cl.device_type.GPU:
        return "gpu"
    return "cpu" if device_type & cl.device_type.CPU else "accelerator"


def _max_parts(handle: cl.Device) -> int:
    try:
        equally = cl.device_partition_property.EQUALLY in handle.partition_properties
        return min(handle.partition_max_sub_devices, handle.max_compute_units) if equally else 1
    except cl.LogicError:  # OpenCL 1.1 has no such query
        return 1


def _abilities(device: Device) -> list[str]:
    events, queue = device.max_device_events, format_bytes(device.max_device_queue)
    abilities = {
        "zero-copy": device.shares_host_memory,
        "sub-devices": device.max_parts > 1,
        "double": device.has_double,
        f"device enqueue ({events} events, {queue} queue)": device.max_device_events > 0,
    }
    return [ability for ability, present in abilities.items() if present]
