"""Checking a sweep's point before it is timed, by itself or against the job as it was given."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.analysis.standings import answer_of
from lab.binding.arguments import LocalMemory
from lab.binding.refusals import refuse_overruns
from lab.devices import selectors
from lab.engine.run import prepare, run_work
from lab.experiments.scratch import Scratch
from lab.experiments.sweeping.fingerprint import fingerprint
from lab.experiments.sweeping.variants import Edits, edited, macros_in
from lab.experiments.verifying.mismatch import Tolerance, find_mismatch
from lab.experiments.verifying.oracle import compact_copies, expect
from lab.experiments.verifying.trial import Trial
from lab.experiments.verifying.verify import verify_under
from lab.jobs.work import Work, data_in, is_plain_job, jobs_of, with_jobs, written_in
from lab.memory.buffer import Resident, follow
from lab.memory.elements import as_bytes, fields_of
from lab.records.errors import LabError, WrongResult
from lab.records.plan import Plan


class Rules(NamedTuple):
    """What a whole sweep asks of its points.

    changes_answer: the grid's names whose edits make another job of it.
    first_edits: those of the grid's first points, for a job that does not build as it was given.
    """

    objective: str = "wall"
    tolerance: Tolerance = Tolerance()
    changes_answer: tuple[str, ...] = ()
    first_edits: tuple[Edits, ...] = ()

    def tuning(self, edits: Edits) -> Edits:
        """The edits of a point that must not change the answer."""
        return tuple(each for each in edits if each[0] not in self.changes_answer)

    def meant(self, edits: Edits) -> Edits:
        """The others."""
        return tuple(each for each in edits if each[0] in self.changes_answer)


class ExpectedAnswer:
    """What every variant of one job must compute."""

    def __init__(self, work: Work, plan: Plan, rules: Rules) -> None:
        self._work, self._tolerance = work, rules.tolerance
        self._is_plain = is_plain_job(work)
        self._expected: Any = None
        has_reference = self._is_plain and jobs_of(work)[0].reference  # which any variant can ask
        for edits in () if has_reference else ((), *rules.first_edits):
            given = edited(work, rules.tuning(edits))
            try:
                self._expected = self._expectation(given, plan)
            except LabError:  # the job may be only a frame for the grid's macros and sizes
                continue
            spelled = ", ".join(f"{name}={value}" for name, value in edits)
            self._name = f"the job with {spelled}" if edits else "the job as given"
            return

    def check(self, edits: Edits, plan: Plan) -> None:
        variant = edited(self._work, edits)
        if self._expected is None:  # then the first variant that builds gives the standard
            self._expected = self._expectation(variant, plan)
            self._name = "the first variant that ran"
        if not self._is_plain:
            return self._check_sequence(variant, plan)
        refuse_overruns(binding := prepare(variant, plan))
        against = "its reference" if variant.reference else self._name
        trial = Trial(variant, binding, self._expected, self._tolerance, against, "")
        advice = "If the macro is meant to change the answer, name it in changes_answer=."
        hint = advice * bool(macros_in(edits))
        trial.check(plan, None, hint, self._spare)
        return None

    @cached_property
    def _spare(self) -> Any:
        return Scratch(self._work).work

    def _expectation(self, work: Any, plan: Plan) -> Any:
        if self._is_plain:
            refuse_overruns(binding := prepare(work, plan))
            return expect(work, binding, selectors.devices(plan.devices)[0], plan.timeout)
        return _outcome(work, plan)

    def _check_sequence(self, variant: Work, plan: Plan) -> None:
        verify_under(variant, plan, self._tolerance, sanitize=False, others=())
        for ours, theirs in zip(_outcome(variant, plan), self._expected, strict=True):
            if mismatch := find_mismatch(ours, theirs, theirs.dtype, self._tolerance):
                raise WrongResult(
                    f"An array differs from that of {self._name} in {mismatch.wrong} of "
                    f"{mismatch.total} elements. At {list(mismatch.first)} it has "
                    f"{ours[mismatch.first]!s}, not {theirs[mismatch.first]!s}."
                )


def without_references(work: Work) -> Any:
    return with_jobs(work, [replace(job, reference=None) for job in jobs_of(work)])


def problem_of(work: Work) -> str:
    """Equal for jobs of one size that are to compute the same, whatever their kernels."""
    data = [each for each in data_in(work) if not isinstance(each, LocalMemory)]
    values = map(contents_of, data)
    shapes = [(each.dtype.str, each.size) if _is_array(each) else each for each in values]
    references = [getattr(job.reference, "__code__", None) for job in jobs_of(work)]
    return fingerprint([shapes, references, getattr(work, "repeat", 1)])[:16]


def inputs_and_answer(
    work: Work, plan: Plan, tolerance: Tolerance
) -> tuple[str, list[list[float]]]:
    """A digest of the arrays that it reads, and a sketch of what it writes."""
    read = [each for each in data_in(work) if _is_array(each)]
    if is_plain_job(work):  # an output may start as anything
        read = [usage.argument.array for usage in prepare(work, plan).usages if usage.reads]
    inputs = fingerprint([contents_of(each) for each in read])[:16]
    return inputs, answer_of(_numbers(_outcome(work, plan), tolerance))


def _outcome(work: Work, plan: Plan) -> list[NDArray[Any]]:
    copy = Scratch(work).work
    run_work(copy, plan)
    written = {id(each): each for each in written_in(copy) if _is_array(each)}
    return compact_copies(np.atleast_1d(contents_of(each)) for each in written.values())


def _numbers(
    arrays: Sequence[NDArray[Any]], tolerance: Tolerance
) -> Iterator[tuple[NDArray[Any], float, float]]:
    for array in arrays:
        for field in (each for each in fields_of(array.dtype) if not each.is_padding):
            values = field.view(as_bytes(array), array.itemsize)
            if values.dtype.kind != "f":
                yield values, 0, 0
            else:
                yield values, tolerance.relative(values.itemsize), tolerance.atol or 0


def _is_array(data: object) -> bool:
    return isinstance(data, np.ndarray | Resident)


def contents_of(data: Any) -> Any:
    """What a `lab.Buffer` holds. Anything else stands for itself."""
    return follow(data.path, data.snapshot()) if isinstance(data, Resident) else data
