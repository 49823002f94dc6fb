"""Checking a chain, a list, or a job with buffers: each job by itself, and then the whole."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from lab.binding.arguments import Overlap
from lab.devices import selectors
from lab.devices.events import Recording
from lab.engine.run import prepare, run_work
from lab.experiments.scratch import Scratch
from lab.experiments.verifying.mismatch import Tolerance, find_mismatch
from lab.experiments.verifying.oracle import NothingWritten, call_reference
from lab.jobs.job import Job, data_of
from lab.jobs.work import Chain, Work, at_step, data_in, jobs_of
from lab.memory.buffer import Resident
from lab.records.errors import WrongResult
from lab.records.plan import Plan


def check_sequence(
    work: Work, plan: Plan, tolerance: Tolerance, check_job: Callable[[Job], object]
) -> tuple[str, Recording]:
    """Returns what the whole was compared with, and the run that was."""
    first = selectors.devices(plan.devices)[0]
    plainly = Plan(devices=first.physical, how="wait", transfer="copy", timeout=plan.timeout)
    idle = _check_each(Scratch(work, as_arrays=True).work, plainly, check_job)

    actual = Scratch(work).work
    recording = run_work(actual, plan).recording

    # Rounding may move a convergence test by a repetition, so it does not decide twice.
    chain = Chain(jobs_of(Scratch(work, as_arrays=True).work), recording.repetitions)
    if all(job.reference for job in chain.jobs):
        against = "its references"
        for repetition in range(chain.repeat):
            for job in chain.jobs:
                call_reference(job, repetition)
    else:
        against = "its jobs run one by one"
        run_work(chain, plainly)

    # One step of a chain may have nothing to do, and so may its whole first repetition.
    if idle and not (isinstance(work, Chain) and _has_changed(work, chain)):
        raise idle[0]

    for number, (got, wanted) in enumerate(zip(jobs_of(actual), chain.jobs, strict=True)):
        for position, (one, other) in enumerate(zip(got.args, wanted.args, strict=True)):
            where = f"Argument {position} of job {number} ({got.kernel.name or 'kernel'})"
            _compare(data_of(one), data_of(other), tolerance, f"{where} differs from {against}")
    return against, recording


def _check_each(
    work: Work, plainly: Plan, check_job: Callable[[Job], object]
) -> list[NothingWritten]:
    """The first repetition, each job on the data that those before it leave. Some may be idle."""
    idle = []
    for number, job in enumerate(jobs := jobs_of(work)):
        try:
            # Views of one buffer, and kernels that share variables, can only be checked together.
            with suppress(Overlap):
                if len(jobs) == 1 or not prepare(at_step(job, 0), plainly).program_variables:
                    check_job(at_step(job, 0))
        except NothingWritten as error:
            idle.append(error)
        except WrongResult as error:
            raise WrongResult(f"In job {number}: {error}" if len(jobs) > 1 else error) from None
        run_work(Chain([job]), plainly)
    return idle


def _has_changed(original: Work, after_running: Work) -> bool:
    start = data_in(jobs_of(Scratch(original, as_arrays=True).work))
    return any(
        isinstance(before, np.ndarray) and before.tobytes() != after.tobytes()
        for before, after in zip(start, data_in(after_running), strict=True)
    )


def _compare(got: Any, wanted: Any, tolerance: Tolerance, what: str) -> None:
    if not isinstance(wanted, np.ndarray) or not wanted.size:
        return
    got = got.get() if isinstance(got, Resident) else got
    native = wanted.dtype.newbyteorder("=")
    got, wanted = np.ascontiguousarray(got, native), np.ascontiguousarray(wanted, native)
    if mismatch := find_mismatch(got, wanted, wanted.dtype, tolerance):
        raise WrongResult(
            f"{what} in {mismatch.wrong} of {mismatch.total} elements. The first is at "
            f"{list(mismatch.first)}: {got[mismatch.first]!s}, not {wanted[mismatch.first]!s}. "
            "Check each rows= and halo=, and what the later repetitions do."
        )
