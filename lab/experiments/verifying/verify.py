"""Checking that a job, split, gives the right answer."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Unpack

from lab.binding.refusals import refuse_overruns
from lab.binding.usage import Usage
from lab.devices import selectors
from lab.devices.discovery import Device, discover
from lab.engine.run import plan_for, prepare
from lab.experiments.verifying import sanitizer
from lab.experiments.verifying.mismatch import Tolerance
from lab.experiments.verifying.oracle import compact_copies, expect, unsplit
from lab.experiments.verifying.poison import poison, quiet_poison
from lab.experiments.verifying.second_opinion import second_opinion
from lab.experiments.verifying.sequences import check_sequence
from lab.experiments.verifying.trial import Trial
from lab.jobs.job import Job, data_of
from lab.jobs.work import Chain, Work, is_plain_job, jobs_of
from lab.records.errors import SplitError, WrongResult
from lab.records.plan import Plan, PlanKeywords, takes_a_plan

_CHUNKS_PER_DEVICE = 3  # so that even one device has edges between chunks to read across


@dataclass(frozen=True, repr=False)
class Verified:
    """What a successful `verify` checked.

    devices: those that computed some of a result that was checked.
    planned: those of them that the plan itself gave work to.
    """

    kernel: str
    against: str
    devices: tuple[str, ...]
    sanitized: bool
    doubt: str = ""  # A warning, if a driver outside the plan disagrees with the unsplit launch.
    planned: tuple[str, ...] = ()

    def __repr__(self) -> str:
        clean = " Oclgrind found no bad access or race." if self.sanitized else ""
        verdict = f"Verified: {self.kernel} matches {self.against} on {' + '.join(self.devices)}."
        if self.planned and self.planned != self.devices:
            verdict += f" The plan itself used only {' + '.join(self.planned)}."
        return f"{verdict}{clean} {self.doubt}".rstrip()


@takes_a_plan
def verify(
    job: Work,
    plan: Plan | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    sanitize: bool = False,
    **keywords: Unpack[PlanKeywords],
) -> Verified:
    """Raise WrongResult unless the outputs match the reference, else the plain unsplit launch.

    It works on copies of the arrays, with outputs poisoned. Besides the plan as given, it makes
    passes in which every device works on copied slices, with poison all around them. The
    unsplit launch is also made on a second driver, if there is one, and must agree.

    rtol, atol: for floats. By default rtol follows the dtype, and atol is rtol × a typical value.
    sanitize: first run it under Oclgrind, to find bad accesses and races. Use a small size.
    """
    given = plan_for(job, keywords)
    return verify_under(job, given, Tolerance.checked(rtol, atol), sanitize, discover())


def verify_under(
    job: Work, given: Plan, tolerance: Tolerance, sanitize: bool, others: Sequence[Device]
) -> Verified:
    """`others` may give a second opinion, if the plan's devices all have one driver."""
    devices = selectors.devices(given.devices)
    given.shares(len(devices))
    if isinstance(job, Job):
        is_split = not job.kernel.runs_whole
    else:
        is_split = isinstance(job, Chain) and len(devices) > 1
    # Replicas share one memory, where one's poison would fall on another's rows.
    wholes = devices.physical if is_split else devices.physical[:1]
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
    check_alone = partial(
        _check_copied, copied=copied, tolerance=tolerance, sanitize=sanitize, others=others
    )
    if is_plain_job(job):
        trial = check_alone(job)
        runs = [*trial.runs, trial.check(given, None)]
        name, against, doubt = trial.binding.name, trial.against, trial.doubt
    else:
        against, whole = check_sequence(job, given, tolerance, check_alone)
        runs, doubt = [whole], ""
        name = ", ".join(dict.fromkeys(each.kernel.name or "kernel" for each in jobs_of(job)))
    ran = {run.devices[chunk.device] for run in runs for chunk in run.chunks}
    labels = tuple(
        label for label, each in zip(devices.labels, devices, strict=True) if each in ran
    )
    planned = tuple(devices.labels[index] for index in sorted({c.device for c in runs[-1].chunks}))
    return Verified(name, against, labels, sanitize, doubt, planned)


def _check_copied(
    job: Job, copied: Plan, tolerance: Tolerance, sanitize: bool, others: Sequence[Device]
) -> Trial:
    binding = prepare(job, copied)
    if sanitize:  # first, since on a real device the same fault may kill the process
        launch = unsplit(
            job, binding, compact_copies(argument.array for argument in binding.arguments)
        )
        if faults := sanitizer.sanitize(launch, copied.timeout):
            raise WrongResult("\n".join([f"Oclgrind found faults in {binding.name}:", *faults]))
    refuse_overruns(binding)
    against = "its reference" if job.reference else "the unsplit launch"
    expected, doubt = expect(job, binding, copied.devices[0], copied.timeout), ""
    if not job.reference:
        doubt = second_opinion(job, binding, copied, others, expected, tolerance)
    if doubt:
        warnings.warn(doubt, stacklevel=5)
    trial = Trial(job, binding, expected, tolerance, against, doubt)
    try:
        _check_isolated(trial, copied)
    except WrongResult as error:
        if culprits := _falsely_sliced(trial, copied):
            raise WrongResult(" ".join([error.mismatch, *culprits])) from None
        raise
    for usage in binding.usages:
        if usage.false_declaration:
            what, line = usage.false_declaration
            raise WrongResult(f"Argument {usage.argument.name!r} {what}. {line}".rstrip())
    return trial


def _check_isolated(trial: Trial, copied: Plan) -> None:
    trial.runs.append(trial.check(copied, poison))
    if copied.chunks != 1 and any(each.is_sliced and each.reads for each in trial.binding.usages):
        more = (_CHUNKS_PER_DEVICE + 2) * len(copied.devices)
        trial.check(replace(copied, chunks=more), quiet_poison)


def _falsely_sliced(trial: Trial, copied: Plan) -> list[str]:
    """A sentence for each input whose rows= has to go for the answer to be right."""

    def is_right_without(dropped: Sequence[Usage]) -> bool:
        places = {place for each in dropped for place in each.argument.positions}
        args = [data_of(arg) if i in places else arg for i, arg in enumerate(trial.job.args)]
        job = replace(trial.job, args=tuple(args), axis=trial.binding.geometry.axis)
        try:
            _check_isolated(replace(trial, job=job, binding=prepare(job, copied)), copied)
        except (SplitError, WrongResult):
            return False
        return True

    needed = [each for each in trial.binding.usages if each.argument.rows and not each.writes]
    if not (needed and is_right_without(needed)):
        return []
    for usage in list(needed):
        others = [each for each in needed if each is not usage]
        needed = others if others and is_right_without(others) else needed
    return [
        f"The cause is {each.argument.name!r}, which is read outside its rows= and halo="
        + (
            f" ({each.false_declaration[1]})"
            if each.false_declaration and each.false_declaration[1]
            else ""
        )
        + ". Without them the answer is right, so widen them, or pass the plain array."
        for each in needed
    ]
