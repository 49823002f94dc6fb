"""Checking that a job, split, gives the right answer."""

import warnings
from dataclasses import dataclass
from typing import Unpack

from lab.devices import selectors
from lab.devices.discovery import discover
from lab.engine.run import left_out, plan_for
from lab.experiments.bench import Bench
from lab.experiments.verifying.expectation import Checks, expectation_of
from lab.jobs.job import Job
from lab.jobs.work import Work, is_plain_job, jobs_of
from lab.memory.mismatch import Tolerance
from lab.records import progress
from lab.records.plan import Plan, PlanKeywords, takes_a_plan

_MOST_LIMITS = 3


@dataclass(frozen=True, repr=False)
class Verified:
    """What a successful `verify` checked.

    devices: those that computed some of a result that was checked.
    planned: those of them that the plan itself gave work to.
    limits: a sentence for each kernel that had to run whole, and each device that was left out.
    """

    kernel: str
    against: str
    devices: tuple[str, ...]
    sanitized: bool
    doubt: str = ""  # Why the check says less than it seems to, if there is a reason.
    planned: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()

    def __repr__(self) -> str:
        clean = " Oclgrind found no bad access or race." if self.sanitized else ""
        verdict = f"Verified: {self.kernel} matches {self.against} on {' + '.join(self.devices)}."
        if self.planned and self.planned != self.devices:
            verdict += f" The plan itself used only {' + '.join(self.planned)}."
        more = [f"And {len(self.limits) - _MOST_LIMITS} more."] * (len(self.limits) > _MOST_LIMITS)
        return " ".join([verdict + clean, *self.limits[:_MOST_LIMITS], *more, self.doubt]).rstrip()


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

    A captured job or chain must give what the program gave, while its inputs are unchanged.
    It works on copies of the arrays, with outputs poisoned. Besides the plan as given, it makes
    passes in which every device works on copied slices, with poison all around them. The
    unsplit launch is also made on a second driver, if there is one, and must agree.

    rtol, atol: for floats. By default rtol follows the dtype, and atol is rtol × a typical value.
    sanitize: first run it under Oclgrind, to find bad accesses and races. Use a small size.
    """
    given = plan_for(job, keywords)
    checks = Checks(Tolerance.checked(rtol, atol), sanitize, discover())
    devices = selectors.devices(given.devices)
    given.shares(len(devices))
    with progress.shown("verify"):
        against, runs, doubt, is_idle, *_ = expectation_of(Bench(job), checks).check(given)
    if doubt:
        warnings.warn(doubt, stacklevel=3)
    elif is_idle:
        doubt = "Its own data proves little, so random data was tried too."
    ran = {run.devices[chunk.device] for run in runs for chunk in run.chunks}
    labels = tuple(
        label for label, each in zip(devices.labels, devices, strict=True) if each in ran
    )
    planned = tuple(devices.labels[index] for index in sorted({c.device for c in runs[-1].chunks}))
    name = ", ".join(dict.fromkeys(each.kernel.title for each in jobs_of(job)))
    if not isinstance(job, Job):
        name = f"the {runs[0].kind_of_work} of {name}"
    elif is_plain_job(job) and runs[0].kind_of_work == "job":
        name = runs[0].title
    absent = [f"{note}." for note in left_out(job, given, keywords)]
    return Verified(
        name, against, labels, sanitize, doubt, planned, (*runs[-1].kept_whole, *absent)
    )
