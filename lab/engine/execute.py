"""The one way in: any work, under any plan."""

from collections.abc import Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

import pyopencl as cl

from lab.devices import selectors
from lab.devices.activity import Activity, check_stop
from lab.devices.guard import driver_calls
from lab.devices.pool import PROCESS_POOL
from lab.devices.recorder import Recorder
from lab.engine.chain import run_chain
from lab.engine.job import run_job
from lab.engine.joblist import run_list
from lab.engine.work_cache import Circumstances, cache_for
from lab.jobs.binding import Binding
from lab.jobs.job import Job
from lab.jobs.work import Chain, Work, jobs_of
from lab.records.errors import LabError, RunError, SplitError
from lab.records.plan import Plan

_USUAL = Circumstances()


def plan_for(work: Work, keywords: Mapping[str, Any]) -> Plan:
    """The plan, checked against the work, and with the devices that suit that kind of work."""
    plan = Plan.from_keywords(keywords)
    if isinstance(work, Job) and not (work.kernel.runs_whole or plan.how or plan.batch):
        return plan
    jobs, is_chain = jobs_of(work), isinstance(work, Chain)
    if not is_chain and (plan.how or plan.batch):
        raise LabError("how= and batch= say how steps follow each other, so are for a lab.Chain.")
    if plan.batch and plan.how != "device":
        raise LabError("batch= is for how='device'.")
    if plan.how == "device":
        why = "With how='device' a kernel launches the steps, each whole and unseen by the host"
        _refuse(plan, LabError, why, "static", "chunks", "on_kernel", "on_read")
    if any(job.kernel.runs_whole for job in jobs) and isinstance(work, Job | Chain):
        why = "A binary, or a kernel that enqueues others, is never split"
        unfit = ["chunks"] if is_chain else ["share", "chunks"]
        _refuse(plan, SplitError, why, "static" if is_chain else "dynamic", *unfit)
    plan = replace(plan, how="ahead") if is_chain and not plan.how else plan
    on_device = plan.how == "device" or any(job.kernel.assembled.enqueues for job in jobs)
    if not plan.names_devices and (isinstance(work, Job | Chain) or on_device):
        return replace(plan, devices=selectors.best_one(on_device))
    return plan


def _refuse(plan: Plan, error: type[LabError], why: str, policy: str, *unfit: str) -> None:
    # The policy is last, since another keyword may have implied it.
    for name in unfit if plan.policy == policy else (*unfit, "policy"):
        if name in plan.keywords():
            raise error(f"{why}. Drop {name}=.")


def execute(
    work: Work, plan: Plan, recorder: Recorder, circumstances: Circumstances = _USUAL
) -> None:
    check_stop()
    recorder.steps = (0, 0) if isinstance(work, Chain) else None
    recorder.sources = [job.kernel.assembled.files for job in jobs_of(work)]
    activity = Activity()
    try:
        with driver_calls(), activity:
            devices = recorder.devices = selectors.devices(plan.devices)
            is_list = not isinstance(work, Job | Chain)
            if plan.policy == "auto" and not is_list and any(each.replicas for each in devices):
                # Replicas are asked for to be seen at work, so none is dropped.
                is_even = len(devices.physical) == 1 or isinstance(work, Chain)
                even = replace(plan, policy="static" if is_even else "guided")
                recorder.notes.append(f"on replicas, auto is {even.policy}")
            else:
                even = plan
            if (
                plan.queue_size
                and plan.how != "device"
                and not any(job.kernel.assembled.enqueues for job in jobs_of(work))
            ):
                recorder.notes.append("queue_size= had no use, as no kernel here enqueues others")
            if isinstance(work, Chain):
                recorder.kind_of_work = "chain"
                run_chain(work, even, recorder, circumstances)
            elif isinstance(work, Job) and not work.kernel.runs_whole:
                recorder.kind_of_work = "job"
                run_job(work, even, recorder, circumstances)
            else:
                recorder.kind_of_work = "list"
                run_list(jobs_of(work), plan, recorder, circumstances)
    except (cl.MemoryError, MemoryError) as error:
        raise RunError(
            f"Memory ran out ({error}). Use a smaller size, or drop jobs and buffers that you keep."
        ) from error
    except cl.Error as error:
        raise RunError(f"The OpenCL driver failed: {error}") from error
    finally:
        recorder.ended, recorder.has_overlapped = perf_counter(), activity.has_overlapped


@driver_calls()
def prepare(job: Job, plan: Plan) -> Binding:
    """Build and check a job for all of a plan's devices, as it is declared, without running it."""
    recorder = Recorder()
    recorder.devices = selectors.devices(plan.devices)
    workers = PROCESS_POOL.workers(dict(enumerate(recorder.devices)), plan, recorder)
    with cache_for(job) as cache:
        binding = cache.task(job, workers, recorder, trusts_declarations=True).binding
        binding.read_values()
    return binding
