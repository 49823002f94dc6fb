"""One run of a job on copies, held against what it ought to give, with a hint if it differs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.binding.arguments import ArrayArgument
from lab.binding.binding import Binding
from lab.binding.geometry import Geometry
from lab.devices.events import Recording
from lab.engine.request import RunOptions
from lab.engine.run import run_work
from lab.experiments.scratch import Scratch
from lab.experiments.verifying.mismatch import Mismatch, Tolerance, find_mismatch
from lab.experiments.verifying.oracle import Expectation
from lab.experiments.verifying.poison import poison
from lab.jobs.job import Job, data_of
from lab.jobs.work import afresh
from lab.memory.elements import as_bytes
from lab.records.errors import MergeConflict, WrongResult
from lab.records.plan import Plan


@dataclass(frozen=True)
class Trial:
    job: Job
    binding: Binding
    expected: Expectation
    tolerance: Tolerance
    against: str
    doubt: str  # A warning, if a second driver disagrees with the expected answer.
    runs: list[Recording] = field(default_factory=list)  # the passes on copied slices

    def check(
        self,
        plan: Plan,
        around: Callable[..., NDArray[Any]] | None,
        hint: str = "",
        spare: Job | None = None,
    ) -> Recording:
        """`around` makes the poison that each chunk finds outside its slices.

        hint: what to suggest if it is wrong, where the caller knows better.
        spare: the job on arrays that may be overwritten, which saves making new ones.
        """
        isolated = around is not None
        geometry = self.binding.geometry
        job = replace(self.job, axis=geometry.axis)
        if self.binding.whole_groups:  # the answer may depend on their size
            job = replace(job, local_size=geometry.local_size)
        scratch = afresh(replace(job, args=spare.args)) if spare else Scratch(job).work
        copies = [
            np.atleast_1d(data_of(scratch.args[argument.positions[0]]))
            for argument in self.binding.arguments
        ]
        arrays = list(zip(self.binding.arguments, copies, *self.expected, strict=True))
        canaries = {}
        for usage, (argument, array, start, end) in zip(self.binding.usages, arrays, strict=True):
            if start is not argument.array or (spare and array.flags.writeable):
                array[...] = start
            if not argument.reads:
                written = slice(geometry.rows_touched(argument))
                array[written] = poison(end, argument.element, is_read=False)[written]
            if around and usage.is_sliced and usage.reads:
                compact = np.ascontiguousarray(start, end.dtype)
                canaries[argument.name] = as_bytes(around(compact, argument.element))
            elif around and usage.is_sliced:
                canaries[argument.name] = as_bytes(poison(end, argument.element, is_read=False))

        try:
            options = RunOptions(canaries=canaries if isolated else None)
            recording = run_work(scratch, plan, options).recording
        except MergeConflict as error:
            suspects = ", ".join(each.name for each in self.binding.arguments if each.rows)
            if isolated and suspects:
                error.args = (f"{error} A false rows= on {suspects} could cause this too.",)
            raise

        for argument, array, start, end in arrays:
            actual = np.ascontiguousarray(array, end.dtype)
            if mismatch := find_mismatch(actual, end, argument.element, self.tolerance):
                where = _whose_work(argument, mismatch.first, geometry, recording)
                hint = hint or self._hint(argument, mismatch, (start, end, actual), isolated)
                index = mismatch.first
                told = (
                    f"Argument {argument.name!r} differs from {self.against} in {mismatch.wrong} "
                    f"of {mismatch.total} elements. The first is {argument.name}{list(index)}: "
                    f"{actual[index]!s}, not {end[index]!s}, {where}."
                )
                vars(wrong := WrongResult(f"{told} {hint}")).update(mismatch=told)
                raise wrong
        return recording

    def _hint(
        self,
        argument: ArrayArgument,
        mismatch: Mismatch,
        arrays: tuple[NDArray[Any], ...],
        isolated: bool,
    ) -> str:
        start, end, actual = (array[mismatch.first].tobytes() for array in arrays)
        sliced = [other.name for other in self.binding.arguments if other.rows]
        if argument.is_declared and not argument.writes:
            return "It is declared lab.In, but is written. Declare it lab.InOut."
        untouched = None if argument.reads else poison(arrays[1], argument.element, is_read=False)
        if untouched is not None and actual == untouched[mismatch.first].tobytes():
            return (
                "That is the poison put in outputs: the kernel did not write this element, or "
                "computed it from poison. lab.Out promises that all of it is written and none of "
                "it read (or else use lab.InOut); check that, and each rows= and halo=."
            )
        if argument.reads and start == actual:
            outside = ", or wrote outside its rows" if argument.rows else ""
            return f"It was left as it was: the kernel did not write it{outside}."
        if start == end and self.job.reference:
            return "The reference left it as it was. A reference writes in place: out[:] = ..."
        causes = ["the kernel and the reference disagree"] if self.job.reference else []
        if sliced and isolated:
            causes.append(f"the kernel reaches outside the rows= and halo= of {', '.join(sliced)}")
        if not argument.reads:
            causes.append(f"the kernel reads {argument.name}, which needs lab.InOut")
        if argument.merge:
            causes.append(f"merge={argument.merge!r} is not how the kernel combines values")
        causes.append("work-groups depend on each other")
        if argument.element.kind not in "iu":
            causes.append("rtol= and atol= are too tight")
        return f"Perhaps {'; or '.join(causes)}."


def _whose_work(
    argument: ArrayArgument, index: tuple[int, ...], geometry: Geometry, recording: Recording
) -> str:
    labels = recording.devices.labels
    if argument.merge:
        return f"merged from {' and '.join(sorted({labels[c.device] for c in recording.chunks}))}"
    if argument.rows:
        item = (
            index[0] * geometry.group_size
            if argument.rows == "group"
            else index[0] // argument.rows
        )
    else:  # nothing says who wrote it, so take the array to be laid out like the range
        place = int(np.ravel_multi_index(index, argument.array.shape))
        item = place * geometry.total // argument.array.size
    for chunk in recording.chunks:
        if chunk.offset <= item < chunk.offset + chunk.size:
            return (
                f"{'in' if argument.rows else 'by its position probably in'} chunk {chunk.number} "
                f"(items {chunk.offset} to {chunk.offset + chunk.size}) on device {chunk.device} "
                f"({labels[chunk.device]}: {recording.devices[chunk.device].name})"
            )
    return "beyond the rows that the range covers"
