"""What a job ought to give: by its numpy reference, else by the plain unsplit launch."""

import inspect
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.experiments.poison import poison
from lab.experiments.scratch import Scratch
from lab.records.errors import WrongResult
from lab.runtime.binding import Binding
from lab.runtime.devices import Device
from lab.runtime.elements import as_bytes
from lab.runtime.job import Access, Job
from lab.runtime.unsplit import Unsplit, plain_values
from lab.runtime.values import LocalMemory


class Expectation(NamedTuple):
    """Each is a list with an array for each of the binding's uses."""

    start: list[NDArray[Any]]
    end: list[NDArray[Any]]


def expect(job: Job, binding: Binding, device: Device) -> Expectation:
    start = [use.array for use in binding.uses]
    end = _outcome(job, binding, device, start)
    if any(not use.reads for use in binding.uses) or _changed(start, end):
        return Expectation(start, end)

    # The arrays may hold the answer already, from an earlier run. Any kernel would then pass, so
    # look for a start from which there is something to do.
    for place, use in enumerate(binding.uses):
        if use.writes and use.array.flags.writeable:
            spoiled = [*start[:place], poison(end[place], use.element), *start[place + 1 :]]
            repaired = _outcome(job, binding, device, spoiled)
            if _changed([spoiled[place]], [repaired[place]]):
                return Expectation(spoiled, repaired)
    if job.reference is None:
        raise WrongResult(
            f"{binding.name} changed none of its arrays on {device.name}, even unsplit, so there "
            "is nothing to verify. Check its bounds tests, scalar arguments and -D options."
        )
    return Expectation(start, end)


def unsplit(job: Job, binding: Binding, arrays: list[NDArray[Any]]) -> Unsplit:
    geometry = binding.geometry
    whole = all(
        n % size == 0 for n, size in zip(geometry.global_size, geometry.local_size, strict=True)
    )
    return Unsplit(
        source=job.kernel.assembled,
        name=binding.name,
        global_size=geometry.global_size,
        local_size=geometry.local_size if whole else None,
        arrays={u.positions: as_bytes(a) for u, a in zip(binding.uses, arrays, strict=True)},
        values=plain_values(binding.values),
    )


def _outcome(
    job: Job, binding: Binding, device: Device, start: list[NDArray[Any]]
) -> list[NDArray[Any]]:
    scratch = Scratch(job, binding, compact=True)
    for use, copy, values in zip(binding.uses, scratch.arrays, start, strict=True):
        if values is not use.array:
            copy[...] = values
    if job.reference is None:
        unsplit(job, binding, scratch.arrays).launch(device)
        return scratch.arrays

    args = [arg.array if isinstance(arg, Access) else arg for arg in scratch.job.args]
    try:
        inspect.signature(job.reference).bind(*args)
    except (TypeError, ValueError):  # a reference has no use for local memory, and may omit it
        args = [arg for arg in args if not isinstance(arg, LocalMemory)]
    job.reference(*args)
    return scratch.arrays


def _changed(start: list[NDArray[Any]], end: list[NDArray[Any]]) -> bool:
    return any(
        not np.array_equal(as_bytes(np.ascontiguousarray(before, after.dtype)), as_bytes(after))
        for before, after in zip(start, end, strict=True)
    )
