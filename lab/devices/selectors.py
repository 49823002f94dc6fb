"""Turning what the user wrote for `devices=` into devices, sub-devices and replicas."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from numbers import Integral

import pyopencl as cl

from lab.devices.discovery import (
    NO_DEVICE,
    Device,
    Devices,
    describe,
    discover,
)
from lab.devices.guard import driver_calls
from lab.devices.hints import hints
from lab.records.errors import LabError

MOST_REPLICAS = 256
_SPARE_CORES = 1
_KINDS = ("cpu", "gpu", "accelerator")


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


def devices(selector: object = None) -> Devices:
    """The devices that a selector names; with none, each device of each platform once.

    Selectors: "all", "pair", "cpu", "gpu", "accelerator", an index, part of a name, "cpu+gpu",
    "cpu/2", "gpu*10", or a list of these or of devices, pyopencl's included.
    """
    if selector is None:
        return discover()
    if isinstance(selector, str):
        return _select(selector.strip().lower())
    if isinstance(selector, Device | cl.Device):
        return Devices([selector if isinstance(selector, Device) else describe(selector)])
    if isinstance(selector, Integral) and not isinstance(selector, bool):
        return _select(str(selector))
    if isinstance(selector, Iterable):
        return _distinct([device for part in selector for device in devices(part)], selector)
    raise _refusal(f"{selector!r} is not a device or a selector.")


@cache
def _select(text: str) -> Devices:
    if not discover():
        raise LabError("\n".join([NO_DEVICE, *hints()]))
    if text == "all":
        return _physical()
    if text == "pair":
        return _pair()
    return _distinct([device for term in text.split("+") for device in _term(term.strip())], text)


def best_one(enqueues: bool) -> Device:
    """The device for work that is not split: a GPU if there is one, and able if one is."""
    present: list[Device] = [*_select("all"), *discover()]
    return max(present, key=lambda d: (enqueues and d.max_device_events > 0, d.kind == "gpu"))


def _term(term: str) -> tuple[Device, ...]:
    name, star, count = term.rpartition("*")
    if star and "*" not in name and _is_count(count):
        return tuple(each for part in _term(name.strip()) for each in replicate(part, int(count)))
    name, slash, parts = term.rpartition("/")
    if slash and _is_count(parts):
        return partition(_one(name.strip()), int(parts))
    return (_one(term),)


def _is_count(text: str) -> bool:
    return text.strip().isdecimal() and len(text) < 10


def _one(name: str) -> Device:
    present = discover()
    if name in _KINDS:
        matches = [device for device in present if device.kind == name]
    elif name.removeprefix("-").isdecimal() and len(name) < 3:  # longer is a model, such as 4090
        matches = [device for index, device in enumerate(present) if index == int(name)]
    else:
        # Platforms first: PoCL's device on a Xeon has "Intel" in its name too.
        matches = [d for d in present if name in f"{d.driver} {d.platform}".lower()]
        matches += [d for d in present if name in d.name.lower()]
    if not name or not matches:
        raise _refusal(f"No device matches {name!r}.", is_missing=True)
    return matches[0]


def _physical() -> Devices:
    """One driver for each piece of hardware. Two cards of one model under one driver are two.

    Drivers give one GPU different names, so each maker's GPUs are all taken from its first driver.
    """
    real = [device for device in discover() if device.kind != "simulator"] or list(discover())
    platforms: dict[str, str] = {}
    drivers: dict[object, str] = {}
    chosen: list[Device] = []
    for device in real:
        if device.kind == "cpu" and chosen:
            continue
        if drivers.setdefault((device.kind, device.vendor_id), device.driver) != device.driver:
            continue
        if platforms.setdefault(device.name, device.platform) == device.platform:
            chosen.append(device)
    return Devices(chosen)


def _pair() -> Devices:
    first = {device.kind: device for device in reversed(discover())}
    if "cpu" in first and "gpu" in first:
        return Devices(_select("cpu+gpu"), "pair is cpu+gpu here")
    if "cpu" in first and first["cpu"].max_parts >= 2:
        return Devices(_select("cpu/2"), "pair is cpu/2 here: no GPU, so two halves of the CPU")
    only = best_one(enqueues=False)
    return Devices(replicate(only, 2), f"pair is {only.kind}*2 here: two replicas on one device")


def _distinct(chosen: list[Device], selector: object) -> Devices:
    if not chosen:
        raise _refusal("The list of devices is empty.")
    if len(set(chosen)) < len(chosen):
        raise _refusal(f"{selector!r} names one device twice.")
    return Devices(chosen)


def _refusal(problem: str, is_missing: bool = False) -> LabError:
    causes = "".join(f"\n{each}" for each in hints()) if is_missing or not discover() else ""
    if not discover():
        return LabError(f"{problem} {NO_DEVICE}{causes}")
    present = "\n".join(
        f"  {index}: {device.name} ({device.kind}, {device.driver})"
        for index, device in enumerate(discover())
    )
    return LabError(
        f"{problem} This machine has:\n{present}\n"
        "Choose by kind ('cpu'), index (0) or part of a name; join with '+'; "
        f"halve with 'cpu/2'; replicate with 'gpu*4'; or use 'pair' or 'all'.{causes}"
    )
