"""The one way in: any work, under any plan."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import inf
from time import perf_counter
from typing import Any, NamedTuple

import pyopencl as cl

from lab.binding.binding import Binding, bind, read_ahead
from lab.binding.geometry import has_uneven_groups
from lab.devices import quirks, selectors
from lab.devices.discovery import Device, Devices, discover
from lab.devices.events import Phases, Recording
from lab.devices.guard import Activity, checkpoint, driver_calls
from lab.devices.pool import PROCESS_POOL
from lab.engine.chains import refuse_chain, run_chain
from lab.engine.jobs import run_job, run_list
from lab.engine.request import Progress, Request, RunOptions, workers_for
from lab.engine.setup import refuse_dependence
from lab.engine.workspace import Tenancy, in_workspace
from lab.jobs.job import Job
from lab.jobs.work import Chain, Work, afresh, jobs_of
from lab.records import progress
from lab.records.errors import LabError, RunError, RunTimeout, SplitError
from lab.records.plan import Plan

Action = Callable[[Tenancy, Request], None]

_USUAL = RunOptions()
_TRUSTING = RunOptions(canaries={})  # a false declaration is for `verify` to find


def plan_for(work: Work, keywords: Mapping[str, Any]) -> Plan:
    """The plan, checked against the work, and with the devices that suit that kind of work."""
    plan = Plan.from_keywords(keywords)
    if isinstance(work, Job) and not (plan.how or plan.batch or _is_choosy(work)):
        return plan
    jobs, is_chain = jobs_of(work), isinstance(work, Chain)
    if not is_chain and (plan.how or plan.batch):
        raise LabError("how= and batch= say how steps follow each other, so are for a lab.Chain.")
    if plan.batch and plan.how != "device":
        raise LabError("batch= is for how='device'.")
    if plan.how == "device":
        why = "With how='device' a kernel launches the steps, each whole and unseen by the host"
        _refuse(plan, LabError, why, "static", "chunks", "on_kernel", "on_read")
    runs_whole = isinstance(work, Job) and work.kernel.runs_whole
    if runs_whole and not jobs[0].recorded:
        why = "A binary, or a kernel that enqueues others, is never split"
        _refuse(plan, SplitError, why, "dynamic", "share", "chunks")
    plan = replace(plan, how="ahead") if is_chain and not plan.how else plan
    on_device = plan.how == "device" or any(job.kernel.assembled.enqueues for job in jobs)
    choosy = [job for job in jobs if _is_choosy(job)]
    takes_one = not plan.names_devices and (is_chain or runs_whole or on_device)
    asked = selectors.devices(plan.devices) if choosy else Devices(())

    def is_fit(device: Device) -> bool:
        return not any(_unfit(job, device) for job in choosy)

    able = list(filter(is_fit, asked))
    if choosy and not able and not plan.names_devices:
        able = list(filter(is_fit, discover()))[:1]
    if takes_one:
        best = selectors.best_one(on_device)
        return replace(plan, devices=best if is_fit(best) or not able else able[0])
    if able and able != list(asked):
        return replace(plan, devices=able, share=None)
    return plan


def left_out(work: Work, plan: Plan, keywords: Mapping[str, Any]) -> list[str]:
    """A note for each device that was asked for, and that `plan_for` took out of the plan."""
    if not (isinstance(plan.devices, tuple) and any(map(_is_choosy, jobs_of(work)))):
        return []
    asked = selectors.devices(Plan.from_keywords(keywords).devices)
    return [
        f"{label} was left out, as {next(filter(None, (_unfit(j, own) for j in jobs_of(work))))}"
        for label, own in zip(asked.labels, asked, strict=True)
        if own not in plan.devices
    ]


def _is_choosy(job: Job) -> bool:
    source = job.kernel.assembled
    return bool(source.binary) or source.enqueues or has_uneven_groups(job)


def _unfit(job: Job, device: Device) -> str:
    """Why a plan leaves a device out, if there is a reason. It does not leave out all."""
    source, name = job.kernel.assembled, job.kernel.title
    if source.is_spirv and not quirks.takes_spirv(device.handle):
        return f"{name} is SPIR-V, which it does not take"
    if has_uneven_groups(job) and not quirks.takes_uneven_groups(device.handle):
        return f"the groups of {name} do not divide its range, which it does not allow"
    return f"{name} is a binary for {source.device}" * (source.device not in ("", device.name))


def _refuse(plan: Plan, error: type[LabError], why: str, policy: str, *unfit: str) -> None:
    # The policy is last, since another keyword may have implied it.
    for name in unfit if plan.policy == policy else (*unfit, "policy"):
        if name in plan.keywords():
            raise error(f"{why}. Drop {name}=.")


class Outcome(NamedTuple):
    recording: Recording
    is_warm: bool  # it had nothing to build, pin or tune


def run_work(work: Work, plan: Plan, options: RunOptions = _USUAL) -> Outcome:
    """A run that ends early raises an error with `recording`, `written` and `partly_written`."""
    return _guarded(work, plan, options, _run_in)


def refuse_beforehand(work: Work, plan: Plan) -> None:
    """Raise what a run would raise before its first command, without running anything."""
    progress.tell("building the kernels")
    _guarded(afresh(work), replace(plan, timeout=None), _TRUSTING, _place_in)


def _guarded(work: Work, plan: Plan, options: RunOptions, act: Action) -> Outcome:
    recording, jobs = Recording(), jobs_of(work)
    so_far = Progress(steps=(0, 0) if isinstance(work, Chain) else None)
    request = Request(plan, options, recording.devices, recording, so_far)
    recording.sources = [job.kernel.assembled.files for job in jobs]
    activity = Activity(recording.origin + (plan.timeout or inf))
    try:
        try:
            with driver_calls(), activity, quirks.labs_own_environment():
                checkpoint()
                _run(work, request, act)
        except (cl.MemoryError, MemoryError) as error:
            raise RunError(
                f"Memory ran out ({error}). Use a smaller size, or drop jobs and buffers that you "
                "keep."
            ) from error
        except cl.Error as error:
            raise RunError(f"The OpenCL driver failed: {error}") from error
    except (RunError, KeyboardInterrupt) as error:
        if isinstance(error, RunTimeout) and not error.args:
            error.args = (request.timeout_message(),)
        written, partly = request.written()
        vars(error).update(recording=recording, written=written, partly_written=partly)
        raise
    finally:
        recording.ended, recording.has_overlapped = perf_counter(), activity.has_overlapped
    return Outcome(recording, not (request.is_tuning or recording.has_set_up))


def _run(work: Work, request: Request, act: Action) -> None:
    plan, recording, jobs = request.plan, request.recording, jobs_of(work)
    if not discover.cache_info().currsize:  # the first search for devices outlasts a reading
        read_ahead(jobs[0])
    devices = request.devices = recording.devices = selectors.devices(plan.devices)
    is_split = isinstance(work, Job) and not work.kernel.runs_whole
    kind = recording.kind_of_work = (
        "chain" if isinstance(work, Chain) else "job" if is_split else "list"
    )
    if plan.policy == "auto" and kind != "list" and any(each.replicas for each in devices):
        # Replicas are asked for to be seen at work, so none is dropped.
        is_even = len(devices.physical) == 1 or kind == "chain"
        request.plan = replace(plan, policy="static" if is_even else "guided")
        recording.notes.append(f"on replicas, auto is {request.plan.policy}")
    if (
        plan.queue_size
        and plan.how != "device"
        and not any(j.kernel.assembled.enqueues for j in jobs)
    ):
        recording.notes.append("queue_size= had no use, as no kernel here enqueues others")
    in_workspace(work, request, act)


def _run_in(tenancy: Tenancy, request: Request) -> None:
    setup, kind = tenancy.setup(request), request.recording.kind_of_work
    if kind == "list":
        run_list(tenancy.jobs, setup, request)
    else:
        (run_chain if kind == "chain" else run_job)(tenancy.work, setup, request)


def _place_in(tenancy: Tenancy, request: Request) -> None:
    kind = request.recording.kind_of_work
    placement = tenancy.setup(request).placement(kind, tenancy.jobs, request.team, request)
    if kind == "list":
        refuse_dependence(placement.tasks, tenancy.jobs)
    elif kind == "chain":
        refuse_chain(tenancy.work, placement, request)


@driver_calls()
def prepare(job: Job, plan: Plan) -> Binding:
    """Build and check a job for all of a plan's devices, as it is declared, without running it."""
    devices: Devices = selectors.devices(plan.devices)
    whole = replace(plan, policy="static") if plan.policy == "auto" else plan
    workers = workers_for(devices, tuple(range(len(devices))), whole, PROCESS_POOL, Phases())
    return bind(job, workers.values(), Phases(), trusts_declarations=True)
