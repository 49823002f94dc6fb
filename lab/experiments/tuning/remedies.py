"""Trying a roofline's findings with variants, before they are given."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory

from lab.analysis.findings.inside import Cause
from lab.analysis.verdict import Speedup
from lab.compiler.variants.draft import Changes, Impossible, Steady
from lab.devices.discovery import Device
from lab.experiments.measuring import Budget
from lab.experiments.tuning import moves
from lab.experiments.tuning.edits import Edited
from lab.experiments.tuning.kernels import call_of
from lab.experiments.tuning.trials import Children, Example, Try, example_of
from lab.jobs.job import Job
from lab.memory.mismatch import Tolerance
from lab.records.errors import LabError, Stopped
from lab.records.variants import Call

# The variant is all that these advise, so one that gains nothing disproves them.
_DECISIVE = ("group-size", "global-sum", "invariant", "double")
TESTABLE = (*_DECISIVE, "strided", "division", "special")
_BUDGET = Budget(0.4, fewest=6, most=30)
_CHILDREN = 3


def _remedies(cause: str, call: Call, device: Device) -> Iterator[Changes]:
    shapes = moves.shapes(Changes(), call, device)
    match cause:
        case "group-size":
            yield from (each for each in shapes if not each.swap)
        case "strided":
            yield from shapes if call.global_size[1:] else ()
        case "global-sum" | "invariant":
            yield Changes(restrict=True)
        case "double":
            yield Changes(single=True)
        case "division":
            yield Changes(integers=True)
        case "special":
            yield Changes(native=True)


def tried(causes: Sequence[Cause], job: Job, device: Device) -> list[Cause]:
    """The causes that stand, each with what its best variant gained."""
    try:
        with (
            closing(Children(device.physical, None, _CHILDREN)) as children,
            TemporaryDirectory(prefix="splitlab-") as folder,
        ):
            example = example_of(job, call_of(job, device), device, Path(folder))
            text = Edited(job.kernel.assembled, example, device)
            return [own for each in causes for own in _after_trial(each, text, example, children)]
    except Stopped:
        raise
    except LabError:  # such as a kernel that changes nothing, by which no variant can be checked
        return list(causes)


def _after_trial(
    cause: Cause, text: Edited, example: Example, children: Children
) -> Iterator[Cause]:
    steady, tries = Steady(example.call, [*example.call.values], True, True), []
    for changes in _remedies(cause.cause, example.call, children.device):
        with suppress(Impossible):
            tries.append(Try("", changes, text.rewritten(steady, changes)))
    children.check(tries, example, Tolerance())
    children.glance(tries, example, inf)
    if not (timed := [each for each in tries if each.is_ok]):
        yield cause
        return
    original, best = (
        Try("", Changes(), text.rewritten(steady, Changes())),
        min(timed, key=lambda e: e.seconds),
    )
    children.time([original, best], example, _BUDGET, baseline=original)
    yield from judged(
        cause, best.words, Speedup.of(original.point.samples, best.point.samples), original.seconds
    )


def judged(cause: Cause, change: str, gain: Speedup, seconds: float) -> Iterator[Cause]:
    """`seconds` is what the original took."""
    is_decisive = cause.cause in _DECISIVE
    if gain.is_faster or (is_decisive and gain.is_unknown):
        cause = cause._replace(text=f"{cause.text}\n  Tried with {change}, it was {gain}.")
    if is_decisive and gain.is_faster:
        cause = cause._replace(seconds=seconds * (1 - 1 / gain.ratio), is_measured=True)
    if not (is_decisive and (gain.is_same or gain.is_slower)):
        yield cause
