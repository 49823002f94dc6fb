"""One job, split across devices: from the plan to the outputs."""

from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

from lab.devices.parts import leaving_cores_for
from lab.devices.pool import WorkerPool
from lab.devices.recorder import Recorder
from lab.engine import policies
from lab.engine.auto import partition as allotment
from lab.engine.auto.tuner import Tuner
from lab.engine.kept import Kept, kept_for
from lab.engine.merge import merge_outputs
from lab.engine.pipeline import Canaries, Pipeline
from lab.engine.replay import Replay
from lab.engine.scheduler import Scheduler
from lab.jobs.binding import Binding
from lab.jobs.job import Job
from lab.jobs.refusals import refuse_unsplittable
from lab.memory import transfer
from lab.records.plan import Plan


class _Crew(NamedTuple):
    """A job set up on some of a run's devices."""

    binding: Binding
    pipelines: dict[int, Pipeline]
    waves: dict[int, int]
    notes: list[str]


def run_split(
    job: Job, plan: Plan, recorder: Recorder, pool: WorkerPool, canaries: Canaries | None
) -> None:
    with kept_for(job) as kept:
        replay, kept.replay = kept.replay, None
        if replay and replay.plan == plan and canaries is None:
            kept.replay = replay if replay.run(recorder) else None
        else:
            _run(job, kept, plan, recorder, pool, canaries)


def _run(
    job: Job,
    kept: Kept,
    plan: Plan,
    recorder: Recorder,
    pool: WorkerPool,
    canaries: Canaries | None,
) -> None:
    devices = recorder.devices
    if plan.policy == "auto" and any(device.replicas for device in devices):
        # Replicas are asked for to be seen at work, so none is dropped.
        plan = replace(plan, policy="static" if len({d.whole for d in devices}) == 1 else "guided")
    tuner = None
    if plan.policy == "auto":
        key = devices, plan.transfer, plan.depth, plan.drive, plan.context
        tuner = kept.tuners.get(key) or kept.tuners.setdefault(key, Tuner(devices))
        team = tuner.team
        recorder.notes += tuner.notes()
    else:
        team = tuple(device for device, share in enumerate(plan.shares(len(devices))) if share)

    setting = devices, team, tuner is None, plan.transfer, plan.context, pool
    crew = kept.last.pop(setting, None) if canaries is None else None
    kept.last.clear()
    crew = crew or _crew(job, kept, team, plan, recorder, pool, canaries)
    binding, pipelines = crew.binding, crew.pipelines
    recorder.title = binding.name
    recorder.notes += crew.notes
    for argument, store in zip(binding.arguments, kept.stores, strict=True):
        store.begin_run(recorder)
        if store.is_resident and argument.is_merged and not binding.has_one_memory:
            transfer.bring_home(store, 0, store.raw.size, recorder)  # to compare the copies with
    for index, pipeline in pipelines.items():
        pipeline.pace.reset()
        is_model = tuner and len(team) == 1 and canaries is None
        pipeline.calls = {} if is_model and Replay.could_follow(plan, pipeline) else None
        recorder.routes[index] = pipeline.routes

    total = binding.geometry.total
    policy = tuner.policy(total, crew.waves) if tuner else policies.of(plan, len(devices))
    depth = plan.depth or (allotment.DEPTH if tuner and tuner.allots else None)
    scheduler = Scheduler(pipelines, binding.geometry, policy, plan, depth, recorder, kept.has_run)
    recorder.prepared = perf_counter()
    scheduler.run()
    if any(argument.is_merged for argument in binding.arguments):
        _gather(crew, recorder)

    kept.has_run = True
    unsettled = [index for index, each in pipelines.items() if not each.is_final(plan.transfer)]
    if not unsettled and canaries is None:
        kept.last[setting] = crew
    if tuner:
        wall = perf_counter() - recorder.origin if recorder.was_warm and not unsettled else None
        recorder.is_tuning = tuner.is_trial
        with recorder.phase("setup", "plan the next run"):
            tuner.data_bytes = sum(store.raw.size for store in kept.stores)
            tuner.learn(recorder.chunks, total, wall, unsettled)
        recorder.is_tuning |= not tuner.is_settled
        if wall is not None and not recorder.is_tuning:
            kept.replay = Replay.of(plan, pipelines[team[0]], recorder)


def _crew(
    job: Job,
    kept: Kept,
    team: tuple[int, ...],
    plan: Plan,
    recorder: Recorder,
    pool: WorkerPool,
    canaries: Canaries | None,
) -> _Crew:
    chosen = {index: recorder.devices[index] for index in team}
    notes = []
    for index, whole in chosen.items():
        part = leaving_cores_for(list(chosen.values()), whole) if plan.policy == "auto" else whole
        if part is not whole:
            chosen[index] = part
            notes.append(
                f"auto gave {recorder.devices.labels[index]} {part.compute_units} of its "
                f"{whole.compute_units} cores, and left the rest to drive the GPU"
            )
    workers = pool.workers(chosen, plan, recorder)
    binding = kept.binding(job, workers, recorder)
    if len(team) > 1:
        refuse_unsplittable(binding)
    if binding.whole_groups and not job.local_size:
        notes.append(f"the job gives no local_size, so it is {binding.geometry.local_size}")
    pipelines = {
        index: Pipeline(index, worker, binding, kept.stores, plan.transfer, recorder, canaries)
        for index, worker in workers.items()
    }
    waves = {index: binding.geometry.wave(device.compute_units) for index, device in chosen.items()}
    return _Crew(binding, pipelines, waves, notes)


def _gather(crew: _Crew, recorder: Recorder) -> None:
    """Bring back the outputs that have no rows."""
    worked = [crew.pipelines[d] for d in sorted({chunk.device for chunk in recorder.chunks})]
    if not crew.binding.has_one_memory:
        merge_outputs(worked, crew.binding.traits, recorder)
    elif len(crew.pipelines) > 1:
        for held in worked[0].whole_outputs:
            held.store.written(held.copy, *held.whole)
            transfer.bring_home(held.store, *held.whole, recorder)
    worked[0].publish_whole_outputs(recorder)
