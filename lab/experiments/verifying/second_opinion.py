"""Holding the unsplit launch against another driver's, since a driver can be wrong too."""

from collections.abc import Sequence

from lab.binding.binding import Binding
from lab.devices import selectors
from lab.devices.discovery import Device
from lab.experiments.verifying.mismatch import Tolerance, find_mismatch
from lab.experiments.verifying.oracle import Expectation, compact_copies, unsplit
from lab.jobs.job import Job
from lab.records.errors import LabError, RunTimeout, WrongResult
from lab.records.plan import Plan


def second_opinion(
    job: Job,
    binding: Binding,
    plan: Plan,
    others: Sequence[Device],
    expected: Expectation,
    tolerance: Tolerance,
) -> str:
    """`expected` comes from the plan's first device. Returns any doubt that it leaves.

    Drivers may round differently, and a kernel may amplify that. So a driver that the plan does
    not use only fails the check where PoCL, which is known to get some wrong, compiled a barrier.
    """
    first = (devices := selectors.devices(plan.devices))[0]
    # Mesa's compiler can crash a process that has also loaded PoCL, so it is used only by choice.
    unasked = (device for device in others if not device.is_mesa)
    able = (device for device in (*devices, *unasked) if device.kind in ("cpu", "gpu"))
    other = next((device for device in able if device.driver != first.driver), None)
    depends_on_order = any(atomic.is_used for usage in binding.usages for atomic in usage.atomics)
    if other is None or binding.is_whole or (depends_on_order and other not in devices):
        return ""
    timeout = plan.timeout if other in devices else None  # it says nothing of another device
    try:
        unsplit(job, binding, arrays := compact_copies(expected.start)).launch(other, timeout)
    except RunTimeout:
        raise
    except LabError:  # the kernel may need what only the first device has
        return ""
    for argument, theirs, ours in zip(binding.arguments, arrays, expected.end, strict=True):
        if mismatch := find_mismatch(theirs, ours, argument.element, tolerance):
            index = mismatch.first
            doubt = (
                f"Two drivers disagree on {binding.name}, even unsplit, in {mismatch.wrong} of "
                f"{mismatch.total} elements of {argument.name!r}. {argument.name}{list(index)} is "
                f"{ours[index]!s} on {_named(first)} and {theirs[index]!s} on {_named(other)}. "
                "One miscompiles it, or the kernel has a race, undefined behaviour or rounding "
                "that grows. Give the job a reference= to settle it."
            )
            if other in devices or (first.driver == "PoCL" and binding.has_barrier):
                raise WrongResult(doubt)
            return doubt
    return ""


def _named(device: Device) -> str:
    return f"{device.driver} ({device.name})"
