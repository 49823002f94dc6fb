"""The one expectation: a job's right answer, made once, and held against every plan and variant.

The passes that look for a false split do not depend on a plan's shares or chunks, so they too are
made once for each set of devices.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from lab.binding.arguments import Overlap
from lab.binding.binding import Binding
from lab.binding.refusals import refuse_overruns, why_unsplit
from lab.binding.usage import Usage
from lab.devices import selectors
from lab.devices.discovery import Device
from lab.devices.events import Recording
from lab.engine.run import prepare, refuse_beforehand, run_work
from lab.experiments.bench import Bench
from lab.experiments.variants import Edits, edited, macros_in
from lab.experiments.verifying import sanitizer
from lab.experiments.verifying.answers import (
    Answer,
    NothingWritten,
    answer_of,
    call_reference,
    differ,
    second_opinion,
    unsplit,
)
from lab.experiments.verifying.poison import poison, quiet_poison
from lab.experiments.verifying.trial import Trial
from lab.jobs.job import Job, data_of
from lab.jobs.recorded import NO_RESULTS, OWN_RESULT
from lab.jobs.scratch import Scratch
from lab.jobs.work import Chain, Work, afresh, at_step, is_plain_job, jobs_of, record_of
from lab.memory.blocks import compact_copy, copy_into
from lab.memory.buffer import Resident
from lab.memory.mismatch import Tolerance, find_mismatch
from lab.records import progress
from lab.records.errors import LabError, RunTimeout, SplitError, Stopped, WrongResult, listed
from lab.records.plan import Plan
from lab.results.oracle import doubt_about, one_by_one

T = TypeVar("T")

_CHUNKS_PER_DEVICE = 3  # so that even one device has edges between chunks to read across
_LARGE_ITEMS, _GPU_WEIGHT = 2**20, 7
_MACRO_HINT = "If the macro is meant to change the answer, name it in changes_answer=."


class Checks(NamedTuple):
    """others: devices that may give a second opinion, if the plan's all have one driver.
    first_edits: variants that may set the standard, if the work does not run as it was given.
    """

    tolerance: Tolerance = Tolerance()
    sanitize: bool = False
    others: Sequence[Device] = ()
    first_edits: Sequence[Edits] = ()


class Checked(NamedTuple):
    """runs: those whose results were right. The last is the plan's own.
    doubt: a warning, if a second driver disagrees, or if no telling data could be tried.
    is_idle: the work's own data proves little.
    nothing_written: of a step of a chain. That is a fault only if no step does anything.
    """

    against: str
    runs: list[Recording]
    doubt: str = ""
    is_idle: bool = False
    nothing_written: NothingWritten | None = None
    depends_on_order: bool = False  # of atomics, in one of a chain's steps


def expectation_of(bench: Bench, checks: Checks) -> "Expectation[Any]":
    return (_OfJob if is_plain_job(bench.given) else _OfSequence)(bench, checks)


class Expectation(ABC, Generic[T]):
    """It runs the work on the bench's copy. `T` is the form that an answer has."""

    def __init__(self, bench: Bench, checks: Checks) -> None:
        self._bench, self._work, self._checks = bench, bench.given, checks
        self._has_reference = all(job.reference for job in jobs_of(bench.given))
        self._answers: dict[Hashable, tuple[T, Edits]] = {}
        self._splits: dict[Hashable, Checked | LabError] = {}

    @abstractmethod
    def check(self, plan: Plan, edits: Edits = ()) -> Checked:
        """Raise `WrongResult` unless the work, with these edits, is right under the plan."""

    @abstractmethod
    def _make(self, edits: Edits, plan: Plan, key: Any) -> T: ...

    @abstractmethod
    def check_slices(self, copied: Plan) -> Checked:
        """The passes on copied slices, which look for a false split."""

    def _answer(self, key: Hashable, plan: Plan, edits: Edits) -> tuple[T, str]:
        """The answer, and where it comes from. The work may be only a frame for its variants."""
        standards = [(), *self._checks.first_edits] if edits and not self._has_reference else []
        for each in standards if key not in self._answers else ():
            try:
                self._answers[key] = self._make(each, plan, key), each
                break
            except (RunTimeout, Stopped):
                raise
            except LabError:
                continue
        if key not in self._answers:
            self._answers[key] = self._make(edits, plan, key), edits
        answer, own = self._answers[key]
        spelled = ", ".join(f"{name}={value}" for name, value in own)
        return answer, f"the job with {spelled}" if own else "the job as given"

    def _split_checked(self, plan: Plan) -> Checked:
        copied = self._copied(plan)
        if (key := (selectors.devices(copied.devices), plan.context)) not in self._splits:
            try:
                self._splits[key] = self.check_slices(copied)
            except (SplitError, WrongResult) as error:
                self._splits[key] = error
        if isinstance(found := self._splits[key], LabError):
            raise found
        return found

    def _copied(self, plan: Plan) -> Plan:
        """The plan under which every device works on copied slices."""
        devices, work = selectors.devices(plan.devices), self._work
        if isinstance(work, Job):
            is_split = not work.kernel.runs_whole
        else:
            is_split = isinstance(work, Chain) and len(devices) > 1
        # Replicas share one memory, where one's poison would fall on another's rows.
        wholes = devices.physical if is_split else devices.physical[:1]
        return Plan(
            devices=wholes,
            policy="static",
            share=_shares_to_check(wholes, work),
            chunks=_CHUNKS_PER_DEVICE * len(wholes) if is_split else 1,
            transfer="copy",
            depth=1,
            context=plan.context,
            timeout=plan.timeout,
            queue_size=plan.queue_size,
        )


class _OfJob(Expectation[Answer]):
    """Of one job on plain arrays."""

    _work: Job

    def check(self, plan: Plan, edits: Edits = ()) -> Checked:
        if not self._checks.sanitize:  # or a refusal would hide what Oclgrind has to say
            refuse_beforehand(edited(self._work, edits), plan)
        split = Checked("", []) if edits else self._split_checked(plan)
        binding = prepare(edited(self._work, edits), plan if edits else self._copied(plan))
        trials, is_idle = self._trials(binding, plan, edits)
        progress.tell("checking the plan")
        runs = [self._checked(trial, plan) for trial in trials]
        doubt = split.doubt or _unproven(trials, is_idle)
        return Checked(trials[0].against, [*split.runs, *runs], doubt, is_idle)

    def _make(self, edits: Edits, plan: Plan, key: Any) -> Answer:
        job = edited(self._work, edits)
        refuse_overruns(binding := prepare(job, plan if edits else self._copied(plan)))
        return answer_of(job, binding, selectors.devices(plan.devices)[0].physical, plan.timeout)

    def _trials(self, binding: Binding, plan: Plan, edits: Edits) -> tuple[list[Trial], bool]:
        job, first = self._bench.work(plan, edits), selectors.devices(plan.devices)[0]
        local = binding.geometry.local_size if binding.whole_groups and not job.local_size else None
        if local:  # the answer may depend on it
            job = afresh(replace(job, local_size=local))
        # Drivers round differently, so without a reference each has its own unsplit launch.
        key = None if self._has_reference else (first.driver, None if edits else local)
        (cases, is_idle), source = self._answer(key, plan, edits)
        against = "its reference" if job.reference else source if edits else "the unsplit launch"
        hint, tolerance = _MACRO_HINT * bool(macros_in(edits)), self._checks.tolerance
        named = ((case, OWN_RESULT if case.is_programs else against) for case in cases)
        return [Trial(job, binding, case, tolerance, own, hint) for case, own in named], is_idle

    def _checked(self, trial: Trial, plan: Plan, around: Any = None) -> Recording:
        """It leaves the bench's inputs as they were given, for the runs that are timed."""
        starts, is_clean = zip(trial.case.start, trial.binding.arguments, strict=True), False
        try:
            recording = trial.check(plan, around)
            is_clean = all(np.may_share_memory(start, own.array) for start, own in starts)
        finally:
            for argument, array in zip(trial.binding.arguments, trial.copies, strict=True):
                if not is_clean and array.flags.writeable:
                    copy_into(array, argument.array)
        return recording

    def check_slices(self, copied: Plan) -> Checked:
        job, checks, binding = self._work, self._checks, prepare(self._work, copied)
        if checks.sanitize:  # first, since on a real device the same fault may kill the process
            progress.tell("running Oclgrind")
            arrays = [compact_copy(argument.array) for argument in binding.arguments]
            if faults := sanitizer.sanitize(unsplit(job, binding, arrays), copied.timeout):
                raise WrongResult("\n".join([f"Oclgrind found faults in {binding.name}:", *faults]))
        refuse_beforehand(job, copied)
        trials, is_idle = self._trials(binding, replace(copied, transfer="auto"), ())
        doubt, runs = "", []
        if not job.reference:
            asked = copied.devices, checks.others, trials[-1].case, checks.tolerance, copied.timeout
            doubt = second_opinion(job, binding, *asked)
        for trial in trials:
            trial = replace(trial, job=afresh(replace(trial.job, axis=binding.geometry.axis)))
            try:
                runs.append(self._isolated(trial, copied))
            except WrongResult as error:
                if culprits := list(self._falsely_sliced(trial, copied)):
                    raise WrongResult(" ".join([error.mismatch, *culprits])) from None
                raise
        for usage in binding.usages:
            if usage.false_declaration:
                what, line = usage.false_declaration
                raise WrongResult(f"Argument {usage.argument.name!r} {what}. {line}".rstrip())
        doubt = doubt or _unproven(trials, is_idle)
        return Checked(trials[0].against, runs, doubt, is_idle, None, binding.depends_on_order)

    def _isolated(self, trial: Trial, copied: Plan) -> Recording:
        progress.tell("checking the split, with poison around each slice")
        recording = self._checked(trial, copied, poison)
        if copied.chunks != 1 and any(e.is_sliced and e.reads for e in trial.binding.usages):
            progress.tell("checking the split, with other poison")
            more = (_CHUNKS_PER_DEVICE + 2) * len(copied.devices)
            self._checked(trial, replace(copied, chunks=more), quiet_poison)
        return recording

    def _falsely_sliced(self, trial: Trial, copied: Plan) -> Iterator[str]:
        """A sentence for each input whose rows= has to go for the answer to be right."""

        def is_right_without(dropped: Sequence[Usage]) -> bool:
            places = {place for each in dropped for place in each.argument.positions}
            given, copy = (
                replace(
                    job,
                    args=tuple(data_of(a) if i in places else a for i, a in enumerate(job.args)),
                    axis=trial.binding.geometry.axis,
                    local_size=trial.job.local_size,
                )
                for job in (self._work, trial.job)
            )
            try:
                binding = prepare(given, copied)
                self._isolated(replace(trial, job=afresh(copy), binding=binding), copied)
            except (SplitError, WrongResult):
                return False
            return True

        needed = [each for each in trial.binding.usages if each.argument.rows and not each.writes]
        if not (needed and is_right_without(needed)):
            return
        for usage in list(needed):
            others = [each for each in needed if each is not usage]
            needed = others if others and is_right_without(others) else needed
        for each in needed:
            line = each.false_declaration.line if each.false_declaration else ""
            yield (
                f"The cause is {each.argument.name!r}, which is read outside its rows= and halo="
                + f" ({line})" * bool(line)
                + ". Without them the answer is right, so widen them, or pass the plain array."
            )


class _OfSequence(Expectation[Chain]):
    """Of a chain, a list, or a job with buffers: each job is checked, and then the whole."""

    def check(self, plan: Plan, edits: Edits = ()) -> Checked:
        refuse_beforehand(edited(self._work, edits), plan)
        each = self._each_job(self._copied(plan), edits) if edits else self._split_checked(plan)
        progress.tell("checking the plan")
        self._bench.restore(plan, edits)
        recording = run_work(actual := self._bench.work(plan, edits), plan).recording

        doubt = ""
        if recorded := None if edits or self._has_reference else record_of(self._work):
            if not (doubt := doubt_about(actual, recorded, plan, self._checks.tolerance)):
                return Checked(OWN_RESULT, [recording])
            if each.depends_on_order:  # then no two runs need agree
                return Checked(f"{OWN_RESULT}, launch by launch", [recording], doubt)

        # Rounding may move a convergence test by a repetition, so it does not decide twice.
        driver = not self._has_reference and selectors.devices(plan.devices)[0].driver
        wanted, source = self._answer((recording.repetitions, driver), plan, edits)
        against = source if edits else "its jobs run one by one"
        against = "its references" if self._has_reference else against
        for number, pair in enumerate(zip(jobs_of(actual), wanted.jobs, strict=True)):
            for position, args in enumerate(zip(*(job.args for job in pair), strict=True)):
                where = f"Argument {position} of job {number} ({pair[0].kernel.title})"
                self._compare(data_of(args[0]), data_of(args[1]), f"{where} differs from {against}")

        # One step of a chain may have nothing to do, and so may its whole first repetition.
        if not each.is_idle or (isinstance(self._work, Chain) and self._has_changed(wanted)):
            return Checked(against, [recording], doubt)
        if each.nothing_written:
            raise each.nothing_written
        return Checked(against, [recording], doubt or each.doubt, is_idle=True)

    def _make(self, edits: Edits, plan: Plan, key: Any) -> Chain:
        chain = Chain(jobs_of(edited(Scratch(self._work, as_arrays=True).work, edits)), key[0])
        if not self._has_reference:
            progress.tell("running the jobs one by one")
            run_work(chain, one_by_one(plan))
        for repetition in range(chain.repeat) if self._has_reference else ():
            progress.tell(f"running the references, repetition {repetition + 1} of {chain.repeat}")
            for job in chain.jobs:
                call_reference(job, repetition)
        return chain

    def check_slices(self, copied: Plan) -> Checked:
        return self._each_job(copied, ())

    def _each_job(self, copied: Plan, edits: Edits) -> Checked:
        """The first repetition, each job on the data that those before it leave."""
        given = jobs_of(Scratch(self._work, as_arrays=True).work)
        if getattr(self._work, "recorded", None):  # which lets each be checked as a captured job
            given = tuple(replace(job, recorded=NO_RESULTS) for job in given)
        jobs, plainly, alone = edited(given, edits), one_by_one(copied), dict[int, Plan]()
        for number, step in enumerate(at_step(job, 0) for job in jobs):
            # Views of one buffer, and kernels that share variables, can only be checked together.
            with suppress(Overlap):
                if len(jobs) == 1 or not prepare(step, plainly).program_variables:
                    alone[number] = self._plan_for_step(step, copied)
        found = Checked("", [])
        for number, job in enumerate(jobs):
            try:
                if number in alone:
                    own = _OfJob(Bench(at_step(job, 0)), self._checks).check_slices(alone[number])
                    found = found._replace(
                        depends_on_order=found.depends_on_order or own.depends_on_order
                    )
                    if own.is_idle:
                        found = found._replace(is_idle=True, doubt=found.doubt or own.doubt)
                    if own.is_idle and edits:  # on its own data, any variant would agree
                        _OfJob(Bench(at_step(given[number], 0)), self._checks).check(
                            alone[number], edits
                        )
            except NothingWritten as error:
                found = found._replace(is_idle=True, nothing_written=found.nothing_written or error)
            except WrongResult as error:
                raise WrongResult(f"In job {number}: {error}" if len(jobs) > 1 else error) from None
            run_work(Chain([job]), plainly)
        return found

    def _plan_for_step(self, step: Job, copied: Plan) -> Plan:
        """A step that a chain runs whole is checked whole."""
        whole = replace(copied, devices=copied.devices[:1], share=None, chunks=1)
        if step.kernel.runs_whole:
            return whole
        try:
            refuse_beforehand(step, copied)
        except SplitError:
            if not isinstance(self._work, Chain):
                raise
            return whole
        is_split = len(copied.devices) > 1 and isinstance(self._work, Chain)
        return whole if is_split and why_unsplit(prepare(step, copied), False) else copied

    def _has_changed(self, after: Chain) -> bool:
        start = Scratch(self._work, as_arrays=True).work
        pairs = (
            (data_of(one), data_of(other))
            for jobs in zip(jobs_of(start), after.jobs, strict=True)
            for one, other in zip(*(job.args for job in jobs), strict=True)
        )
        return any(isinstance(one, np.ndarray) and differ([one], [other]) for one, other in pairs)

    def _compare(self, got: Any, wanted: Any, what: str) -> None:
        if not isinstance(wanted, np.ndarray) or not wanted.size:
            return
        got = got.get() if isinstance(got, Resident) else got
        native = wanted.dtype.newbyteorder("=")
        got, wanted = np.ascontiguousarray(got, native), np.ascontiguousarray(wanted, native)
        if mismatch := find_mismatch(got, wanted, wanted.dtype, self._checks.tolerance):
            raise WrongResult(
                f"{what} in {mismatch.wrong} of {mismatch.total} elements. The first is at "
                f"{list(mismatch.first)}: {got[mismatch.first]!s}, not {wanted[mismatch.first]!s}. "
                "Check each rows= and halo=, and what the later repetitions do."
            )


def _shares_to_check(devices: Sequence[Device], work: Work) -> tuple[float, ...] | None:
    """Beside a GPU, a CPU would take seconds over half of a large job, so its chunks are smaller.

    There are as many edges between chunks either way, and every element is checked.
    """
    weights = [_GPU_WEIGHT if each.kind == "gpu" else 1 for each in devices]
    if len({*weights}) == 1 or min(prod(job.global_size) for job in jobs_of(work)) < _LARGE_ITEMS:
        return None
    return tuple(each / sum(weights) for each in weights)


def _unproven(trials: Sequence[Trial], is_idle: bool) -> str:
    if unordered := sorted({name for trial in trials for name in trial.unordered}):
        return (
            f"What {trials[0].binding.name} writes to {listed(unordered)} depends on the order of "
            "its atomics, so only its other arrays were compared."
        )
    return (is_idle and len(trials) == 1) * (
        f"{trials[0].binding.name} changes nothing or gives zeros, so this data proves little. "
        "The lab cannot safely make up other data for it, so give it some yourself."
    )
