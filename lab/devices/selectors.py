"""Turning what the user wrote for `devices=` into devices."""

from collections.abc import Iterable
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
from lab.devices.parts import partition, replicate
from lab.records.errors import LabError

_KINDS = ("cpu", "gpu", "accelerator")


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
        raise LabError(NO_DEVICE)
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
        raise _refusal(f"No device matches {name!r}.")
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


def _refusal(problem: str) -> LabError:
    if not discover():
        return LabError(f"{problem} {NO_DEVICE}")
    present = "\n".join(
        f"  {index}: {device.name} ({device.kind}, {device.driver})"
        for index, device in enumerate(discover())
    )
    return LabError(
        f"{problem} This machine has:\n{present}\n"
        "Choose by kind ('cpu'), index (0) or part of a name; join with '+'; "
        "halve with 'cpu/2'; replicate with 'gpu*4'; or use 'pair' or 'all'."
    )
