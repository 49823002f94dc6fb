"""The one way in: any work, under any plan."""

from collections.abc import Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

import pyopencl as cl

from lab.devices import selectors
from lab.devices.pool import PROCESS_POOL, WorkerPool
from lab.devices.recorder import Recorder
from lab.engine.chain import run_chain
from lab.engine.joblist import run_list
from lab.engine.kept import kept_for
from lab.engine.pipeline import Canaries
from lab.engine.split import run_split
from lab.jobs.binding import Binding
from lab.jobs.job import Job
from lab.jobs.work import Chain, Work, data_in, jobs_of
from lab.memory.buffer import Resident
from lab.records.errors import LabError, RunError, SplitError
from lab.records.plan import Plan


def plan_for(work: Work, keywords: Mapping[str, Any]) -> Plan:
    """The plan, checked against the kind of work, and with the devices that suit that kind."""
    plan = Plan.from_keywords(keywords)
    if isinstance(work, Job) and not (work.kernel.runs_whole or plan.how or plan.batch):
        return plan
    jobs, is_chain = jobs_of(work), isinstance(work, Chain)
    if not is_chain and (plan.how or plan.batch):
        raise LabError("how= and batch= are for a lab.Chain.")
    if plan.batch and plan.how != "device":
        raise LabError("batch= is for how='device'.")
    _refuse_keywords(work, plan)
    plan = replace(plan, how=plan.how or "ahead") if is_chain else plan
    on_device = plan.how == "device" or any(job.kernel.assembled.enqueues for job in jobs)
    if keywords.get("devices") is None and (isinstance(work, Job | Chain) or on_device):
        return replace(plan, devices=selectors.best_one(on_device))
    return plan


def _refuse_keywords(work: Work, plan: Plan) -> None:
    if isinstance(work, Chain):
        why, policy = "A chain keeps one cut throughout", "static"
        unfit = ["chunks", "depth", "on_kernel", "on_read"]
    else:
        why, policy, unfit = "Each job of a list runs whole", "dynamic", ["share", "chunks"]
    if plan.policy != policy:
        unfit.append("policy")  # last, since another keyword may have implied it
    if refused := next((name for name in unfit if name in plan.keywords()), None):
        if isinstance(work, Job):
            raise SplitError(
                f"A binary, or a kernel that enqueues others, is never split. Drop {refused}=."
            )
        raise LabError(f"{why}. Drop {refused}=.")


def execute(
    work: Work,
    plan: Plan,
    recorder: Recorder,
    pool: WorkerPool = PROCESS_POOL,
    canaries: Canaries | None = None,
) -> None:
    try:
        recorder.devices = selectors.devices(plan.devices)
        if isinstance(work, Chain):
            run_chain(work, plan, recorder, pool)
        elif isinstance(work, Job) and not work.kernel.runs_whole:
            run_split(work, plan, recorder, pool, canaries)
        else:
            run_list(jobs_of(work), plan, recorder, pool)
    except BaseException as error:
        for data in data_in(work):
            if isinstance(data, Resident):
                data.store.distrust_uploads()
        if isinstance(error, cl.MemoryError | MemoryError):
            raise RunError(
                f"Memory ran out ({error}). Use a smaller size, or drop jobs and buffers that you "
                "keep."
            ) from error
        if isinstance(error, cl.Error):
            raise RunError(f"The OpenCL driver failed: {error}") from error
        raise
    finally:
        recorder.ended = perf_counter()


def prepare(job: Job, plan: Plan) -> Binding:
    """Build and check a job for all of a plan's devices, without running it."""
    recorder = Recorder()
    recorder.devices = selectors.devices(plan.devices)
    workers = PROCESS_POOL.workers(dict(enumerate(recorder.devices)), plan, recorder)
    return kept_for(job).binding(job, workers, recorder)
