"""One run of one job, from the plan to the outputs."""

import threading
from collections.abc import Mapping
from time import perf_counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

import pyopencl as cl

from lab.records.errors import LabError, RunError
from lab.records.plan import Plan
from lab.runtime import policies, selectors
from lab.runtime.auto import allotment
from lab.runtime.auto.tuner import Tuner
from lab.runtime.binding import Binding, bind
from lab.runtime.buffer import Buffer
from lab.runtime.devices import Device, leaving_cores_for
from lab.runtime.job import Job
from lab.runtime.merge import merge_outputs
from lab.runtime.pipeline import Decoys, Pipeline
from lab.runtime.recorder import Recorder
from lab.runtime.refusals import refuse_unsplittable
from lab.runtime.replay import Replay
from lab.runtime.scheduler import Scheduler
from lab.runtime.workers import PROCESS_POOL, Worker, WorkerPool


class _Crew(NamedTuple):
    """A job set up on some of a run's devices."""

    binding: Binding
    pipelines: dict[int, Pipeline]
    waves: dict[int, int]
    notes: list[str]


class _Kept:
    """What a job keeps for its next run. It goes when the job does, so must not refer to it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_running = False
        self.has_run = False
        self.replay: Replay | None = None
        self.bindings: dict[tuple[Worker, ...], Binding] = {}
        self.buffers: list[Buffer] = []
        self.tuners: dict[object, Tuner] = {}
        self.last_crew: dict[object, _Crew] = {}  # only the last: crews share kernels and buffers


_kept: WeakKeyDictionary[Job, _Kept] = WeakKeyDictionary()


def execute(
    job: Job,
    plan: Plan,
    recorder: Recorder,
    pool: WorkerPool = PROCESS_POOL,
    decoys: Decoys | None = None,
) -> None:
    kept = _kept_for(job)
    with kept.lock:
        if kept.is_running:
            raise LabError("This job is already running. A hook or policy may run only other jobs.")
        kept.is_running = True
        try:
            replay, kept.replay = kept.replay, None
            if replay and replay.plan == plan and decoys is None:
                kept.replay = replay if replay.run(recorder) else None
            else:
                _execute(job, kept, plan, recorder, pool, decoys)
        except cl.Error as error:
            raise RunError(f"The OpenCL driver failed: {error}") from error
        finally:
            kept.is_running = False
            recorder.ended = perf_counter()


def prepare(job: Job, plan: Plan) -> Binding:
    """Build and check a job for all of a plan's devices, without running it."""
    recorder = Recorder()
    recorder.devices = selectors.devices(plan.devices)
    workers = _workers(dict(enumerate(recorder.devices)), plan, recorder, PROCESS_POOL)
    return _binding(job, _kept_for(job), workers, recorder)


def _kept_for(job: Job) -> _Kept:
    if not isinstance(job, Job):
        raise LabError(f"Expected a lab.Job, not a {type(job).__name__}.")
    return _kept.get(job) or _kept.setdefault(job, _Kept())


def _execute(
    job: Job, kept: _Kept, plan: Plan, recorder: Recorder, pool: WorkerPool, decoys: Decoys | None
) -> None:
    devices = recorder.devices = selectors.devices(plan.devices)
    tuner = None
    if plan.policy == "auto":
        key = devices, plan.transfer, plan.depth, plan.drive, plan.context
        tuner = kept.tuners.get(key) or kept.tuners.setdefault(key, Tuner(devices))
        team = tuner.team
        recorder.notes += tuner.notes()
    else:
        team = tuple(device for device, share in enumerate(plan.shares(len(devices))) if share)

    setting = devices, team, tuner is None, plan.transfer, plan.context, pool
    crew = kept.last_crew.pop(setting, None) if decoys is None else None
    kept.last_crew.clear()
    crew = crew or _crew(job, kept, team, plan, recorder, pool, decoys)
    binding, pipelines = crew.binding, crew.pipelines
    recorder.title = binding.name
    recorder.notes += crew.notes
    for buffer in kept.buffers:
        buffer.trust_host_only(recorder)
    for index, pipeline in pipelines.items():
        pipeline.pace.reset()
        is_model = tuner and len(team) == 1 and decoys is None
        pipeline.calls = {} if is_model and Replay.could_follow(plan, pipeline) else None
        recorder.routes[index] = pipeline.routes

    total = binding.geometry.total
    policy = tuner.policy(total, crew.waves) if tuner else policies.of(plan, len(devices))
    depth = plan.depth or (allotment.DEPTH if tuner and tuner.allots else None)
    scheduler = Scheduler(pipelines, binding.geometry, policy, plan, depth, recorder, kept.has_run)
    recorder.prepared = perf_counter()
    scheduler.run()
    _gather(crew, kept.buffers, recorder)

    kept.has_run = True
    unsettled = [index for index, pipeline in pipelines.items() if not pipeline.is_final]
    if not unsettled and decoys is None:
        kept.last_crew[setting] = crew
    if tuner:
        wall = perf_counter() - recorder.origin if recorder.was_warm and not unsettled else None
        recorder.is_tuning = tuner.is_trial
        with recorder.phase("setup", "plan the next run"):
            tuner.data_bytes = sum(buffer.raw.size for buffer in kept.buffers)
            tuner.learn(recorder.chunks, total, wall, unsettled)
        recorder.is_tuning |= not tuner.is_settled
        if wall is not None and not recorder.is_tuning:
            kept.replay = Replay.of(plan, pipelines[team[0]], recorder)


def _crew(
    job: Job,
    kept: _Kept,
    team: tuple[int, ...],
    plan: Plan,
    recorder: Recorder,
    pool: WorkerPool,
    decoys: Decoys | None,
) -> _Crew:
    chosen = {index: recorder.devices[index] for index in team}
    notes = []
    for index, whole in chosen.items() if plan.policy == "auto" else ():
        part = chosen[index] = leaving_cores_for(list(chosen.values()), whole)
        if part is not whole:
            notes.append(
                f"auto gave {recorder.devices.labels[index]} {part.compute_units} of its "
                f"{whole.compute_units} cores, and left the rest to drive the GPU"
            )
    workers = _workers(chosen, plan, recorder, pool)
    binding = _binding(job, kept, workers, recorder)
    if len(team) > 1:
        refuse_unsplittable(binding)
    if binding.whole_groups and not job.local_size:
        notes.append(f"the job gives no local_size, so it is {binding.geometry.local_size}")
    kept.buffers = kept.buffers or [Buffer(use.array, use.name, use.writes) for use in binding.uses]
    pipelines = {
        index: Pipeline(index, worker, binding, kept.buffers, plan.transfer, recorder, decoys)
        for index, worker in workers.items()
    }
    waves = {index: binding.geometry.wave(device.compute_units) for index, device in chosen.items()}
    return _Crew(binding, pipelines, waves, notes)


def _gather(crew: _Crew, buffers: list[Buffer], recorder: Recorder) -> None:
    """Bring back the outputs that have no rows."""
    if len(crew.pipelines) > 1 and any(use.is_merged for use in crew.binding.uses):
        worked = [crew.pipelines[d] for d in sorted({chunk.device for chunk in recorder.chunks})]
        merge_outputs(worked, crew.binding.traits, recorder)
    for use, buffer in zip(crew.binding.uses, buffers, strict=True):
        if buffer.is_proxied and use.is_merged:
            with recorder.phase("stage", f"scatter {use.name}", buffer.raw.size):
                buffer.publish(0, len(use.array))


def _workers(
    devices: Mapping[int, Device], plan: Plan, recorder: Recorder, pool: WorkerPool
) -> dict[int, Worker]:
    shared = tuple(devices.values()) if plan.context == "shared" else None
    return {i: pool.worker(device, shared or (device,), recorder) for i, device in devices.items()}


def _binding(job: Job, kept: _Kept, workers: dict[int, Worker], recorder: Recorder) -> Binding:
    key = tuple(workers.values())
    if key not in kept.bindings:
        labels = recorder.devices.labels
        kept.bindings[key] = bind(job, {labels[i]: w for i, w in workers.items()}, recorder)
    return kept.bindings[key]
