"""One run of a job on copies, held against what it ought to give, with a hint if it differs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.binding.arguments import ArrayArgument
from lab.binding.binding import Binding
from lab.binding.geometry import Geometry
from lab.devices.events import Recording
from lab.engine.request import RunOptions
from lab.engine.run import run_work
from lab.experiments.verifying.answers import Case
from lab.experiments.verifying.poison import poison
from lab.jobs.job import Job, data_of
from lab.memory.blocks import copy_into
from lab.memory.elements import as_bytes
from lab.memory.mismatch import Mismatch, Tolerance, find_mismatch
from lab.records.errors import MergeConflict, WrongResult
from lab.records.plan import Plan

_MADE_UP = "The job's own data proves little, so random data was tried. "


@dataclass(frozen=True)
class Trial:
    """job: on arrays that may be overwritten.
    against: where the case's end comes from, in words.
    hint: what to suggest if it is wrong, where the caller knows better.
    unordered: it gets the names of arrays whose contents were found to depend on atomics' order.
    """

    job: Job
    binding: Binding
    case: Case
    tolerance: Tolerance
    against: str
    hint: str = ""
    unordered: set[str] = field(default_factory=set)

    @property
    def copies(self) -> list[NDArray[Any]]:
        """The array that the job runs on, for each of the binding's arguments."""
        given = (self.job.args[argument.positions[0]] for argument in self.binding.arguments)
        return [np.atleast_1d(data_of(each)) for each in given]

    def check(self, plan: Plan, around: Callable[..., NDArray[Any]] | None = None) -> Recording:
        """`around` makes the poison that each chunk finds outside its slices."""
        isolated, geometry = bool(around), self.binding.geometry
        starts, ends, is_made_up, is_programs = self.case
        arrays = list(zip(self.binding.arguments, self.copies, starts, ends, strict=True))
        canaries = {}
        for usage, (argument, array, start, end) in zip(self.binding.usages, arrays, strict=True):
            if array.flags.writeable:
                copy_into(array, start)
            unwritten = None
            if not argument.reads:
                written = slice(geometry.rows_touched(argument))
                unwritten = poison(end, argument.element, is_read=False)
                copy_into(array[written], unwritten[written])
            if around and usage.is_sliced:
                if usage.reads:
                    unwritten = around(np.ascontiguousarray(start, end.dtype), argument.element)
                elif unwritten is None:
                    unwritten = poison(end, argument.element, is_read=False)
                canaries[argument.name] = as_bytes(unwritten)

        try:
            options = RunOptions(canaries=canaries if isolated else None)
            recording = run_work(self.job, plan, options).recording
        except MergeConflict as error:
            suspects = ", ".join(each.name for each in self.binding.arguments if each.rows)
            if isolated and suspects:
                error.args = (f"{error} A false rows= on {suspects} could cause this too.",)
            raise

        for argument, array, start, end in arrays:
            actual = np.ascontiguousarray(array, end.dtype)
            element = self.binding.compared_as(argument)
            mismatch = find_mismatch(actual, end, element, self.tolerance)
            if mismatch and not self._is_only_reordered(argument, actual, end):
                where = _whose_work(argument, mismatch.first, geometry, recording)
                hint = self.hint or self._hint(argument, mismatch, (start, end, actual), isolated)
                if is_programs and self.job.recorded and not self.hint:
                    hint = self.job.recorded.possible_causes
                index = mismatch.first
                told = _MADE_UP * is_made_up + (
                    f"Argument {argument.name!r} differs from {self.against} in {mismatch.wrong} "
                    f"of {mismatch.total} elements. The first is {argument.name}{list(index)}: "
                    f"{actual[index]!s}, not {end[index]!s}, {where}."
                )
                vars(wrong := WrongResult(f"{told} {hint}")).update(mismatch=told)
                raise wrong
        return recording

    def _is_only_reordered(self, argument: ArrayArgument, actual: Any, end: Any) -> bool:
        """In a captured kernel that takes tickets, only the counters must come out the same."""
        usage = self.binding.usages[self.binding.arguments.index(argument)]
        is_counter = usage.merge or not usage.writes
        if not (self.job.recorded and self.binding.depends_on_order) or is_counter:
            return False
        got, wanted = (np.sort(each, axis=None) for each in (actual, end))
        if find_mismatch(got, wanted, got.dtype, self.tolerance):
            self.unordered.add(argument.name)
        return True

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
