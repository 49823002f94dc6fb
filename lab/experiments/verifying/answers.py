"""What a job ought to give: by its numpy reference, else by the plain unsplit launch."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.binding.arguments import LocalMemory
from lab.binding.binding import Binding
from lab.devices.discovery import Device
from lab.experiments.verifying.poison import other_data, poison
from lab.experiments.verifying.unsplit import Unsplit, plain_values
from lab.jobs.job import Job, data_of
from lab.jobs.work import Step, record_of, step_value
from lab.memory.blocks import are_equal, compact_copy
from lab.memory.elements import as_bytes
from lab.memory.mismatch import Tolerance, find_mismatch
from lab.records import progress
from lab.records.errors import LabError, RunTimeout, Stopped, WrongResult

Arrays = list[NDArray[Any]]  # one for each of a binding's arguments

_GLANCE_BYTES = 2**16


class NothingWritten(WrongResult):
    """A kernel that changes nothing would agree with itself."""


class Case(NamedTuple):
    start: Arrays
    end: Arrays
    is_made_up: bool = False  # its inputs are not the job's
    is_programs: bool = False  # its end is what a captured program's own launch gave


class Answer(NamedTuple):
    """is_idle: the job's own data proves little, since it stays as it is or gives only zeros."""

    cases: list[Case]
    is_idle: bool = False


def answer_of(job: Job, binding: Binding, device: Device, timeout: float | None) -> Answer:
    def case(start: Arrays, is_made_up: bool = False) -> Case:
        return Case(start, _outcome(job, binding, device, start, timeout), is_made_up)

    progress.tell("running the reference" if job.reference else f"running {binding.name} unsplit")
    given = [argument.array for argument in binding.arguments]
    if results := None if job.reference else _programs_results(job, binding):
        return _with_the_programs(Case(given, results, is_programs=True), binding, case)
    return _telling(case(given), job, binding, device, case)


def with_other_data(answer: Answer, job: Job, binding: Binding, device: Device) -> Answer:
    """The answer with a case of random data too, if the kernel can take that."""

    def case(start: Arrays, is_made_up: bool) -> Case:
        plain = replace(job, reference=None)  # which may be written for its own data alone
        return Case(start, _outcome(plain, binding, device, start, None), is_made_up)

    other = None if answer.cases[-1].is_made_up else _made_up(answer.cases[0], binding, case)
    return answer._replace(cases=[*answer.cases, other]) if other else answer


def _programs_results(job: Job, binding: Binding) -> Arrays | None:
    recorded = record_of(job)
    pieces = {piece.position: piece.data for piece in recorded.outputs} if recorded else {}
    if not all(each.positions[0] in pieces for each in binding.arguments):
        return None
    return [
        pieces[each.positions[0]].view(each.array.dtype).reshape(each.array.shape)
        for each in binding.arguments
    ]


def _with_the_programs(own: Case, binding: Binding, case: Callable[[Arrays, bool], Case]) -> Answer:
    """A launch that did little is tried on other data too, if that is safe."""
    if differ(own.start, own.end) and not _is_all_zeros(binding, own):
        return Answer([own])
    return Answer([own, *filter(None, [_made_up(own, binding, case)])], is_idle=True)


def _made_up(own: Case, binding: Binding, case: Callable[[Arrays, bool], Case]) -> Case | None:
    """The data may be a fixed point, as zeros are for `x *= 0.5f`."""
    if not binding.takes_any_data:
        return None
    start = [
        other_data(end, each.element, seed) if each.array.flags.writeable else each.array
        for seed, (each, end) in enumerate(zip(binding.arguments, own.end, strict=True))
    ]
    other = case(start, True)
    return other if differ(other.start, other.end) else None


def _telling(
    own: Case, job: Job, binding: Binding, device: Device, case: Callable[..., Case]
) -> Answer:
    """Cases that a wrong kernel would fail."""
    is_written = any(not each.reads for each in binding.arguments) or differ(own.start, own.end)

    # The arrays may hold the answer already, from an earlier run. Any kernel would then pass, so
    # look for a start from which there is something to do.
    for place, argument in enumerate(binding.arguments):
        if not is_written and argument.writes and argument.array.flags.writeable:
            wrong = poison(own.end[place], argument.element)
            spoiled = case([*own.start[:place], wrong, *own.start[place + 1 :]])
            is_written = differ([wrong], [spoiled.end[place]])
            own = spoiled if is_written else own
    if is_written and not _is_all_zeros(binding, own):
        return Answer([own])

    try:
        if other := _made_up(own, binding, case):
            return Answer([own, other], is_idle=True)
    except (RunTimeout, Stopped):
        raise
    except Exception:  # a reference may be written for its own data alone
        return Answer([own], is_idle=True)
    may_write = binding.reading and binding.reading.written
    if is_written or job.reference or (may_write and not binding.takes_any_data):
        return Answer([own], is_idle=True)
    raise NothingWritten(
        f"{binding.name} changed none of its arrays on {device.name}, even unsplit, so there "
        "is nothing to verify. Check its bounds tests, scalar arguments and -D options."
    )


def _is_all_zeros(binding: Binding, case: Case) -> bool:
    """Whether an input of zeros gives only zeros, as it would for many a wrong kernel too."""

    def is_zero(array: NDArray[Any]) -> bool:
        raw = as_bytes(np.ascontiguousarray(array))
        return not (raw[:_GLANCE_BYTES].any() or raw.any())

    outputs = (end for usage, end in zip(binding.usages, case.end, strict=True) if usage.writes)
    inputs = (usage.argument.array for usage in binding.usages if usage.reads)
    return all(map(is_zero, outputs)) and any(map(is_zero, inputs))


def second_opinion(
    job: Job,
    binding: Binding,
    devices: Sequence[Device],
    others: Sequence[Device],
    case: Case,
    tolerance: Tolerance,
    timeout: float | None,
) -> str:
    """Hold the unsplit launch on the first of the `devices` against another driver's.

    Drivers may round differently, and a kernel may amplify that. So one of the `others` only fails
    the check where PoCL, which is known to get some wrong, compiled a barrier. Otherwise the doubt
    is returned as a sentence.
    """
    first = devices[0]
    # Mesa's compiler can crash a process that has also loaded PoCL, so it is used only by choice.
    unasked = (device for device in others if not device.is_mesa)
    able = (device for device in (*devices, *unasked) if device.kind in ("cpu", "gpu"))
    other = next((device for device in able if device.driver != first.driver), None)
    if other is None or job.kernel.runs_whole or case.is_programs:
        return ""
    if binding.depends_on_order and (job.recorded or other not in devices):
        return ""
    progress.tell(f"running {binding.name} unsplit on a second driver")
    try:  # a timeout says nothing of a device outside the plan
        end = _outcome(job, binding, other, case.start, timeout if other in devices else None)
    except (RunTimeout, Stopped):
        raise
    except LabError:  # the kernel may need what only the first device has
        return ""
    for argument, theirs, ours in zip(binding.arguments, end, case.end, strict=True):
        if mismatch := find_mismatch(theirs, ours, argument.element, tolerance):
            index = mismatch.first
            doubt = (
                f"Two drivers disagree on {binding.name}, even unsplit, in {mismatch.wrong} of "
                f"{mismatch.total} elements of {argument.name!r}. {argument.name}{list(index)} is "
                f"{ours[index]!s} on {first.driver} ({first.name}) and {theirs[index]!s} on "
                f"{other.driver} ({other.name}). One miscompiles it, or the kernel has a race, "
                "undefined behaviour or rounding that grows. A reference= would settle it."
            )
            if other in devices or (first.driver == "PoCL" and binding.has_barrier):
                raise WrongResult(doubt)
            return doubt
    return ""


def plain_local_size(binding: Binding) -> tuple[int, ...] | None:
    """The one that the lab has chosen, unless one launch cannot have it."""
    geometry = binding.geometry
    pairs = zip(geometry.global_size, geometry.local_size, strict=True)
    return geometry.local_size if geometry.is_uneven or not any(n % k for n, k in pairs) else None


def unsplit(job: Job, binding: Binding, arrays: Arrays) -> Unsplit:
    return Unsplit(
        source=job.kernel.assembled,
        name=next(iter(binding.kernels.values())).function_name,  # a binary may have only copies
        global_size=binding.geometry.global_size,
        local_size=plain_local_size(binding),
        arrays={u.positions: as_bytes(a) for u, a in zip(binding.arguments, arrays, strict=True)},
        values=plain_values(binding.values),
        overrun=[usage.argument.positions for usage in binding.usages if usage.overruns],
        images={
            i: (own, binding.parameters[i].may_be_written) for i, own in binding.images.items()
        },
    )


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


def differ(start: Iterable[NDArray[Any]], end: Iterable[NDArray[Any]]) -> bool:
    """Whether any bit has changed."""
    return not all(
        are_equal(*(as_bytes(np.ascontiguousarray(each, after.dtype)) for each in (before, after)))
        for before, after in zip(start, end, strict=True)
    )


def _outcome(
    job: Job, binding: Binding, device: Device, start: Arrays, timeout: float | None
) -> Arrays:
    arrays = list(map(compact_copy, start))
    if job.reference is None:
        unsplit(job, binding, arrays).launch(device, timeout)
        return arrays
    args = list(job.args)
    for argument, array in zip(binding.arguments, arrays, strict=True):
        for position in argument.positions:  # one array may be passed in several shapes and types
            original = data_of(args[position])
            native = original.dtype.newbyteorder("=")
            args[position] = as_bytes(array).view(native).reshape(original.shape)
    call_reference(replace(job, args=tuple(args)), 0)
    return arrays
