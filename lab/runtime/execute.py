"""One run of one job, from the plan to the outputs."""

import threading
from dataclasses import dataclass, field
from time import perf_counter
from weakref import WeakKeyDictionary

import pyopencl as cl

from lab.records.errors import LabError, RunError, SplitError
from lab.records.plan import Plan
from lab.runtime import policies, selectors
from lab.runtime.binding import Binding, bind
from lab.runtime.buffer import Buffer
from lab.runtime.job import Job
from lab.runtime.merge import merge_outputs
from lab.runtime.pipeline import Decoys, Pipeline
from lab.runtime.recorder import Recorder
from lab.runtime.scheduler import Scheduler
from lab.runtime.workers import PROCESS_POOL, Worker, WorkerPool


@dataclass
class _Kept:
    """What a job keeps for its next run. It goes when the job does."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    bindings: dict[tuple[Worker, ...], Binding] = field(default_factory=dict)
    buffers: list[Buffer] | None = None


_kept: WeakKeyDictionary[Job, _Kept] = WeakKeyDictionary()


def execute(
    job: Job,
    plan: Plan,
    recorder: Recorder,
    pool: WorkerPool = PROCESS_POOL,
    decoys: Decoys | None = None,
) -> None:
    kept = _kept_for(job)
    try:
        with kept.lock:
            _execute(job, kept, plan, recorder, pool, decoys)
    except cl.Error as error:
        raise RunError(f"The OpenCL driver failed: {error}") from error
    finally:
        recorder.ended = perf_counter()


def prepare(job: Job, plan: Plan) -> Binding:
    """Build and check a job for all of a plan's devices, without running it."""
    recorder = Recorder()
    recorder.devices = selectors.devices(plan.devices)
    workers = _workers(list(range(len(recorder.devices))), plan, recorder, PROCESS_POOL)
    return _binding(job, _kept_for(job), workers, recorder)


def _kept_for(job: Job) -> _Kept:
    if not isinstance(job, Job):
        raise LabError(f"Expected a lab.Job, not a {type(job).__name__}.")
    return _kept.get(job) or _kept.setdefault(job, _Kept())


def _execute(
    job: Job, kept: _Kept, plan: Plan, recorder: Recorder, pool: WorkerPool, decoys: Decoys | None
) -> None:
    recorder.devices = selectors.devices(plan.devices)
    shares = plan.shares(len(recorder.devices))
    workers = _workers([d for d, share in enumerate(shares) if share], plan, recorder, pool)
    binding = _binding(job, kept, workers, recorder)
    recorder.title = binding.name
    alone = len(workers) == 1
    if not alone:
        _refuse_tickets(binding)

    if kept.buffers is None:
        kept.buffers = [Buffer(use.array, use.name, use.writes) for use in binding.uses]
    for buffer in kept.buffers:
        buffer.trust_host_only(recorder)
    pipelines = {
        index: Pipeline(
            index, worker, binding, kept.buffers, plan.transfer, alone, recorder, decoys
        )
        for index, worker in workers.items()
    }
    recorder.routes = {
        index: {held.use.name: held.copy.route for held in pipeline.arrays}
        for index, pipeline in pipelines.items()
    }
    scheduler = Scheduler(pipelines, binding, _policy(plan, shares), plan, recorder)
    recorder.prepared = perf_counter()
    scheduler.run()

    if not alone:
        worked = [pipelines[d] for d in sorted({chunk.device for chunk in recorder.chunks})]
        merge_outputs(worked, binding.traits.uses_atomics, recorder)
        for pipeline in worked:
            recorder.tighten_clock(pipeline.index, pipeline.worker.kernels)
    for use, buffer in zip(binding.uses, kept.buffers, strict=True):
        if use.is_merged and buffer.is_proxied:
            with recorder.phase("stage", f"scatter {use.name}", buffer.raw.size):
                buffer.publish(0, len(use.array))


def _workers(
    indices: list[int], plan: Plan, recorder: Recorder, pool: WorkerPool
) -> dict[int, Worker]:
    devices = recorder.devices
    shared = tuple(devices) if plan.context == "shared" else None
    return {i: pool.worker(devices[i], shared or (devices[i],), recorder) for i in indices}


def _binding(job: Job, kept: _Kept, workers: dict[int, Worker], recorder: Recorder) -> Binding:
    key = tuple(workers.values())
    if key not in kept.bindings:
        labels = recorder.devices.labels
        kept.bindings[key] = bind(job, {labels[i]: w for i, w in workers.items()}, recorder)
    return kept.bindings[key]


def _policy(plan: Plan, shares: tuple[float, ...]) -> policies.Policy:
    if callable(plan.policy):
        return plan.policy
    if plan.policy == "static":
        return policies.static(shares, plan.chunks)
    if plan.policy == "dynamic":
        return policies.dynamic(plan.chunks)
    return policies.guided(plan.chunks)


def _refuse_tickets(binding: Binding) -> None:
    merged = [use.name for use in binding.uses if use.merge]
    if merged and binding.traits.takes_tickets:
        raise SplitError(
            f"{binding.name} uses the value that a counting atomic returns, as tickets and "
            f"compaction do. Each device would count in its own copy of {merged[0]!r} and hand out "
            "the same numbers, which no merge= can mend. Run it on one device."
        )
