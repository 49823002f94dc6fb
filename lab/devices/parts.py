"""Making several devices of one: sub-devices and replicas, and naming any of them by numbers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import pyopencl as cl

from lab.devices.discovery import Device, describe, discover
from lab.devices.guard import driver_calls
from lab.records.errors import LabError

MOST_REPLICAS = 256
_SPARE_CORES = 1


def partition(device: Device, parts: int) -> tuple[Device, ...]:
    """Equal sub-devices."""
    if parts == 1:
        return (device,)
    if not 1 < parts <= device.max_parts:
        limit = f"at most {device.max_parts}" if device.max_parts > 1 else "no"
        raise LabError(
            f"{device.name} cannot be cut in {parts}: it allows {limit} sub-devices. "
            "Ask for fewer, or use it whole."
        )
    return _sub_devices(device, device.compute_units // parts)[:parts]


@cache
def replicate(device: Device, count: int) -> tuple[Device, ...]:
    """Places for copies of a kernel, with a queue each and one memory."""
    if not 1 <= count <= MOST_REPLICAS:
        raise LabError(f"A device takes 1 to {MOST_REPLICAS} replicas, not {count}.")
    return tuple(replace(device, whole=device, replica=i, replicas=count) for i in range(count))


def are_parts_of_one(devices: Sequence[Device]) -> bool:
    """Whether they are all sub-devices of one CPU, which lose nothing by sharing a context."""
    wholes = [device.handle for device in discover()]
    is_part = all(device.kind == "cpu" and device.handle not in wholes for device in devices)
    return is_part and len({device.platform for device in devices}) == 1


def leaving_cores_for(devices: Sequence[Device], device: Device) -> Device:
    """A whole CPU beside a GPU gives up a core, or the GPU would starve for commands."""
    spare = min(device.compute_units // 4, _SPARE_CORES)
    is_whole_cpu = device.kind == "cpu" and device.max_parts > 1 and device in discover()
    if spare and is_whole_cpu and any(other.kind != "cpu" for other in devices):
        return _sub_devices(device, device.compute_units - spare)[0]
    return device


@cache
def leave_a_core(devices: tuple[Device, ...]) -> bool:
    """Whether the host has a core to itself while these devices work."""
    used = sum(device.compute_units for device in devices if device.kind == "cpu")
    return not used or used < max(each.compute_units for each in discover() if each.kind == "cpu")


@cache
@driver_calls()
def _sub_devices(device: Device, units: int) -> tuple[Device, ...]:
    """Cached, since partitioning twice gives sub-devices that are unequal."""
    equally = [cl.device_partition_property.EQUALLY, units]
    return tuple(map(describe, device.handle.create_sub_devices(equally)))


def address_of(value: object) -> tuple[int, ...] | None:
    """For a device, the numbers by which `at_address` finds it in another process."""
    device = describe(value) if isinstance(value, cl.Device) else value
    if not isinstance(device, Device):
        return None
    part = device.physical
    is_cut = part not in discover()
    units = part.compute_units if is_cut else 0
    for index, root in enumerate(discover()):
        if (root.name, root.platform) == (part.name, part.platform):
            parts = _sub_devices(root, units) if is_cut else (root,)
            if part in parts:
                return index, units, parts.index(part), device.replicas, device.replica
    return None


def at_address(index: int, units: int, part: int, replicas: int, replica: int) -> Device:
    device = _sub_devices(discover()[index], units)[part] if units else discover()[index]
    return replicate(device, replicas)[replica] if replicas else device
