"""What a job ought to give: by its numpy reference, else by the plain unsplit launch."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.binding.arguments import LocalMemory
from lab.binding.binding import Binding
from lab.devices.discovery import Device
from lab.experiments.verifying.poison import poison
from lab.experiments.verifying.unsplit import Unsplit, plain_values
from lab.jobs.job import Job, data_of
from lab.jobs.work import Step, step_value
from lab.memory.elements import as_bytes
from lab.records.errors import WrongResult


class NothingWritten(WrongResult):
    """A kernel that changes nothing would agree with itself."""


class Expectation(NamedTuple):
    """Each is a list with an array for each of the binding's uses."""

    start: list[NDArray[Any]]
    end: list[NDArray[Any]]


def expect(job: Job, binding: Binding, device: Device, timeout: float | None) -> Expectation:
    start = [argument.array for argument in binding.arguments]
    end = _outcome(job, binding, device, start, timeout)
    if any(not argument.reads for argument in binding.arguments) or _changed(start, end):
        return Expectation(start, end)

    # The arrays may hold the answer already, from an earlier run. Any kernel would then pass, so
    # look for a start from which there is something to do.
    for place, argument in enumerate(binding.arguments):
        if argument.writes and argument.array.flags.writeable:
            spoiled = [*start[:place], poison(end[place], argument.element), *start[place + 1 :]]
            repaired = _outcome(job, binding, device, spoiled, timeout)
            if _changed([spoiled[place]], [repaired[place]]):
                return Expectation(spoiled, repaired)
    if job.reference is None:
        raise NothingWritten(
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
        name=next(iter(binding.kernels.values())).function_name,  # a binary may have only copies
        global_size=geometry.global_size,
        local_size=geometry.local_size if whole else None,
        arrays={u.positions: as_bytes(a) for u, a in zip(binding.arguments, arrays, strict=True)},
        values=plain_values(binding.values),
        overrun=[usage.argument.positions for usage in binding.usages if usage.overruns],
    )


def _outcome(
    job: Job, binding: Binding, device: Device, start: list[NDArray[Any]], timeout: float | None
) -> list[NDArray[Any]]:
    arrays = compact_copies(start)
    if job.reference is None:
        unsplit(job, binding, arrays).launch(device, timeout)
        return arrays
    args = list(job.args)
    for argument, array in zip(binding.arguments, arrays, strict=True):
        for position in argument.positions:
            args[position] = _shaped_like(data_of(args[position]), array)
    call_reference(replace(job, args=tuple(args)), 0)
    return arrays


def compact_copies(arrays: Iterable[NDArray[Any]]) -> list[NDArray[Any]]:
    return [np.array(array, array.dtype.newbyteorder("="), order="C") for array in arrays]


def call_reference(job: Job, repetition: int) -> None:
    assert job.reference
    args = [
        step_value(arg, repetition) if isinstance(arg, Step) else data_of(arg) for arg in job.args
    ]
    if any(isinstance(arg, LocalMemory) for arg in args):
        try:
            inspect.signature(job.reference).bind(*args)
        except (TypeError, ValueError):  # a reference has no use for local memory, and may omit it
            args = [arg for arg in args if not isinstance(arg, LocalMemory)]
    job.reference(*args)


def _shaped_like(original: NDArray[Any], copy: NDArray[Any]) -> NDArray[Any]:
    """One array may be passed in several shapes and types."""
    return as_bytes(copy).view(original.dtype.newbyteorder("=")).reshape(original.shape)


def _changed(start: list[NDArray[Any]], end: list[NDArray[Any]]) -> bool:
    return any(
        not np.array_equal(as_bytes(np.ascontiguousarray(before, after.dtype)), as_bytes(after))
        for before, after in zip(start, end, strict=True)
    )
