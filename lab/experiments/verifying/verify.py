"""Checking that a job, split, gives the right answer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.experiments.scratch import Scratch
from lab.experiments.verifying.mismatch import Mismatch, Tolerance, find_mismatch
from lab.experiments.verifying.oracle import Expectation, compact_copies, expect, unsplit
from lab.experiments.verifying.poison import poison, quiet_poison
from lab.experiments.verifying.sequences import check_sequence
from lab.records.errors import LabError, SplitError, WrongResult
from lab.records.plan import Plan
from lab.runtime.arrays.elements import as_bytes
from lab.runtime.checks import sanitizer
from lab.runtime.hardware import selectors
from lab.runtime.jobs.arguments import Use
from lab.runtime.jobs.binding import Binding
from lab.runtime.jobs.geometry import Geometry
from lab.runtime.jobs.job import Job, data_of
from lab.runtime.jobs.work import Chain, Work, jobs_of
from lab.runtime.memory.buffer import Resident
from lab.runtime.recording.recorder import Recorder
from lab.runtime.running.execute import execute, plan_for, prepare

_CHUNKS_PER_DEVICE = 3  # so that even one device has edges between chunks to read across


@dataclass(frozen=True, repr=False)
class Verified:
    """What a successful `verify` checked."""

    kernel: str
    against: str
    devices: tuple[str, ...]
    sanitized: bool

    def __repr__(self) -> str:
        clean = " Oclgrind found no bad access or race." if self.sanitized else ""
        return (
            f"Verified: {self.kernel} matches {self.against} on {' + '.join(self.devices)}.{clean}"
        )


def verify(
    job: Work,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    sanitize: bool = False,
    **plan: Any,
) -> Verified:
    """Raise WrongResult unless the outputs match the reference, else the plain unsplit launch.

    It works on copies of the arrays, with outputs poisoned. Besides the plan as given, it makes
    passes in which every device works on copied slices, with poison all around them.

    rtol, atol: for floats. By default rtol follows the dtype, and atol is rtol × a typical value.
    sanitize: first run it under Oclgrind, to find bad accesses and races. Use a small size.
    """
    given = plan_for(job, plan)
    if any(limit is not None and not limit >= 0 for limit in (rtol, atol)):
        raise LabError("rtol and atol must be 0 or more.")
    devices, tolerance = selectors.devices(given.devices), Tolerance(rtol, atol)
    given.shares(len(devices))
    is_split = (
        not job.kernel.runs_whole
        if isinstance(job, Job)
        else isinstance(job, Chain) and len(devices) > 1
    )
    # Replicas share one memory, where one's poison would fall on another's rows.
    wholes = tuple(dict.fromkeys(device.whole or device for device in devices))
    wholes = wholes if is_split else wholes[:1]
    copied = Plan(
        devices=wholes,
        policy="static",
        chunks=_CHUNKS_PER_DEVICE * len(wholes) if is_split else 1,
        transfer="copy",
        depth=1,
        context=given.context,
        timeout=given.timeout,
        queue_size=given.queue_size,
    )
    check_alone = partial(_check_copied, copied=copied, tolerance=tolerance, sanitize=sanitize)
    if isinstance(job, Job) and not any(isinstance(data_of(arg), Resident) for arg in job.args):
        trial = check_alone(job)
        trial.check(given, None)
        name, against = trial.binding.name, trial.against
    else:
        against = check_sequence(job, given, tolerance, check_alone)
        name = ", ".join(dict.fromkeys(each.kernel.name or "kernel" for each in jobs_of(job)))
    return Verified(name, against, tuple(devices.labels), sanitize)


def _check_copied(job: Job, copied: Plan, tolerance: Tolerance, sanitize: bool) -> "_Trial":
    binding = prepare(job, copied)
    if sanitize:  # first, since on a real device the same fault may kill the process
        launch = unsplit(job, binding, compact_copies(use.array for use in binding.uses))
        if faults := sanitizer.sanitize(launch, copied.timeout):
            raise WrongResult("\n".join([f"Oclgrind found faults in {binding.name}:", *faults]))
    against = "its reference" if job.reference else "the unsplit launch"
    trial = _Trial(job, binding, expect(job, binding, copied.devices[0]), tolerance, against)
    trial.check(copied, poison)
    if copied.chunks != 1 and any(use.rows and use.reads for use in binding.uses):
        more = (_CHUNKS_PER_DEVICE + 2) * len(copied.devices)
        trial.check(replace(copied, chunks=more), quiet_poison)
    return trial


@dataclass(frozen=True)
class _Trial:
    job: Job
    binding: Binding
    expected: Expectation
    tolerance: Tolerance
    against: str

    def check(self, plan: Plan, around: Callable[..., NDArray[Any]] | None) -> None:
        """`around` makes the poison that each chunk finds outside the rows declared for it."""
        isolated = around is not None
        geometry = self.binding.geometry
        job = self.job
        if self.binding.whole_groups:  # the answer may depend on their size
            job = replace(job, local_size=geometry.local_size)
        scratch = Scratch(job).work
        copies = [
            np.atleast_1d(data_of(scratch.args[use.positions[0]])) for use in self.binding.uses
        ]
        arrays = list(zip(self.binding.uses, copies, *self.expected, strict=True))
        decoys = {}
        for use, array, start, end in arrays:
            if start is not use.array:
                array[...] = start
            if not use.reads:
                written = slice(*geometry.rows_touched(use, 0, geometry.total))
                array[written] = poison(end, use.element, is_read=False)[written]
            if around and use.rows and use.reads:
                decoys[use.name] = as_bytes(
                    around(np.ascontiguousarray(start, end.dtype), use.element)
                )
            elif around and use.rows:
                decoys[use.name] = as_bytes(poison(end, use.element, is_read=False))

        recorder = Recorder()
        try:
            execute(scratch, plan, recorder, decoys=decoys if isolated else None)
        except SplitError as error:
            if decoys and recorder.chunks:
                error.args = (
                    f"{error} A false rows= on {', '.join(decoys)} could cause this too.",
                )
            raise

        for use, array, start, end in arrays:
            actual = np.ascontiguousarray(array, end.dtype)
            if mismatch := find_mismatch(actual, end, use.element, self.tolerance):
                where = _whose_work(use, mismatch.first, geometry, recorder)
                hint = self._hint(use, mismatch, (start, end, actual), isolated)
                index = mismatch.first
                raise WrongResult(
                    f"Argument {use.name!r} differs from {self.against} in {mismatch.wrong} of "
                    f"{mismatch.total} elements. The first is {use.name}{list(index)}: "
                    f"{actual[index]!s}, not {end[index]!s}, {where}. {hint}"
                )

    def _hint(
        self, use: Use, mismatch: Mismatch, arrays: tuple[NDArray[Any], ...], isolated: bool
    ) -> str:
        start, end, actual = (array[mismatch.first].tobytes() for array in arrays)
        sliced = [other.name for other in self.binding.uses if other.rows]
        if not use.writes:
            return "It is declared lab.In, but is written. Declare it lab.InOut."
        untouched = None if use.reads else poison(arrays[1], use.element, is_read=False)
        if untouched is not None and actual == untouched[mismatch.first].tobytes():
            return (
                "That is the poison put in outputs: the kernel did not write this element, or "
                "computed it from poison. lab.Out promises that all of it is written and none of "
                "it read (or else use lab.InOut); check that, and each rows= and halo=."
            )
        if use.reads and start == actual:
            return "It was left as it was: the kernel did not write it, or wrote outside its rows."
        if start == end and self.job.reference:
            return "The reference left it as it was. A reference writes in place: out[:] = ..."
        causes = ["the kernel and the reference disagree"] if self.job.reference else []
        if sliced and isolated:
            causes.append(f"the kernel reaches outside the rows= and halo= of {', '.join(sliced)}")
        if not use.reads:
            causes.append(f"the kernel reads {use.name}, which needs lab.InOut")
        if use.merge:
            causes.append(f"merge={use.merge!r} is not how the kernel combines values")
        causes.append("work-groups depend on each other")
        if use.element.kind not in "iu":
            causes.append("rtol= and atol= are too tight")
        return f"Perhaps {'; or '.join(causes)}."


def _whose_work(use: Use, index: tuple[int, ...], geometry: Geometry, recorder: Recorder) -> str:
    labels = recorder.devices.labels
    if use.merge:
        return f"merged from {' and '.join(sorted({labels[c.device] for c in recorder.chunks}))}"
    if use.rows:
        item = index[0] * geometry.group_size if use.rows == "group" else index[0] // use.rows
    else:  # nothing says who wrote it, so take the array to be laid out like the range
        place = int(np.ravel_multi_index(index, use.array.shape))
        item = place * geometry.total // use.array.size
    for chunk in recorder.chunks:
        if chunk.offset <= item < chunk.offset + chunk.size:
            return (
                f"{'in' if use.rows else 'by its position probably in'} chunk {chunk.number} "
                f"(items {chunk.offset} to {chunk.offset + chunk.size}) on device {chunk.device} "
                f"({labels[chunk.device]}: {recorder.devices[chunk.device].name})"
            )
    return "beyond the rows that the range covers"
