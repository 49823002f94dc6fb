"""Running one job, split across devices."""

from time import perf_counter

from lab.devices.recorder import Recorder
from lab.engine import policies
from lab.engine.auto import history
from lab.engine.auto.costs import DEEP, LONGEST_SECONDS
from lab.engine.auto.tuner import Tuner
from lab.engine.commands import CommandList
from lab.engine.execution import Execution
from lab.engine.lowering import Canaries, Launch
from lab.engine.scheduler import Scheduler
from lab.engine.work_cache import Circumstances, cache_for
from lab.jobs.job import Job
from lab.records.plan import Plan
from lab.records.trace import Chunk

_SHORT_SECONDS = 1.5 * LONGEST_SECONDS  # so much work may be queued at once, and Stop still works


def run_job(job: Job, plan: Plan, recorder: Recorder, circumstances: Circumstances) -> None:
    devices, tuner = recorder.devices, None
    with cache_for(job) as cache:
        if plan.policy == "auto":
            key = devices, plan.transfer, plan.depth, plan.drive, plan.context
            tuner = cache.tuners.get(key)
            if tuner is None:
                tuner = cache.tuners[key] = Tuner(devices, history.left_out([job], devices, True))
            indices = tuner.sets.chosen
            recorder.notes += tuner.sets.notes
        else:
            indices = tuple(i for i, share in enumerate(plan.shares(len(devices))) if share)
        placement = cache.placement(job, indices, plan, recorder, circumstances)
        (task,) = placement.tasks
        recorder.title = task.binding.name
        # What names the chunks, if they will be the same next time.
        request: object = tuner or (plan.policy, plan.share, plan.chunks, plan.depth)
        is_fixed = tuner.partitions if tuner else plan.policy == "static"
        is_fixed |= len(indices) == 1 and plan.policy in ("auto", "dynamic")
        if not is_fixed or plan.on_kernel or plan.on_read or circumstances.canaries is not None:
            request = None

        with Execution(placement, plan, recorder, task.total) as execution:
            origin = execution.cache.here()
            if request and (commands := execution.cache.follow(request)):
                _replay(execution, commands)
                if tuner and tuner.is_outdated(commands.seconds, perf_counter() - recorder.origin):
                    del origin.edges[request]
                return
            scheduler = _schedule(execution, tuner, circumstances.canaries)
            wall = perf_counter() - recorder.origin
            cache.note_run(recorder)
            with recorder.phase("setup", "plan the next run"):
                history.record(job, devices, scheduler.history, task.total, bool(tuner))
                if tuner:
                    cache.tuners[key] = _learn(job, execution, tuner, scheduler.history, wall)
            is_model = not tuner or (tuner.was_even and recorder.was_warm and wall < _SHORT_SECONDS)
            if request and is_model and placement.is_final and scheduler.lists:
                commands = CommandList.joined(scheduler.lists)
                commands.seconds = commands.backlog = wall
                execution.cache.add(origin, request, commands)


def _replay(execution: Execution, commands: CommandList) -> None:
    """Holding chunks back costs time, so it is done only if they would pile up on a device."""
    plan, placement, count = execution.plan, execution.placement, len(commands.chunks)
    depth = plan.depth or count
    if not plan.depth and (plan.timeout or commands.backlog > _SHORT_SECONDS):
        are_short = commands.backlog * DEEP / count < _SHORT_SECONDS and not plan.timeout
        depth = DEEP if are_short else max(map(placement.depth, placement.workers))
    execution.executor.submit(commands, depth=depth if depth < count else None)
    submitted = perf_counter()
    execution.finish()
    commands.backlog = perf_counter() - submitted


def _schedule(execution: Execution, tuner: Tuner | None, canaries: Canaries | None) -> Scheduler:
    placement, plan, builder = execution.placement, execution.plan, execution.builder
    (task,), workers, recorder = placement.tasks, placement.workers, execution.recorder
    launch = Launch(
        builder, task, recorder, dict.fromkeys(workers, (0, task.total)), True, canaries
    )

    def lower(chunk: Chunk) -> None:
        builder.is_serial = chunk.size == task.total and not workers[chunk.device].device.replicas
        builder.open_chunk(chunk)
        launch.compute(chunk.device, chunk.offset, chunk.size)
        if len(workers) == 1 and chunk.offset + chunk.size == task.total:
            launch.close()
        builder.close_chunk(plan.on_kernel)

    resting = tuner.resting(placement.unsettled) if tuner else ()
    for label in map(recorder.devices.labels.__getitem__, resting):
        recorder.notes.append(f"auto gives {label} no work until the arrays are pinned for it")
    units = {i: worker.device.compute_units for i, worker in workers.items() if i not in resting}
    depth = plan.depth or (DEEP if tuner and tuner.partitions else None)
    scheduler = Scheduler(execution, lower, {i: depth or placement.depth(i) for i in units})
    if tuner:
        waves = {index: task.binding.geometry.wave(count) for index, count in units.items()}
        policy = tuner.policy(task.total, waves)
    else:
        policy = policies.of(plan, len(recorder.devices))
    execution.cache.catch_up()
    scheduler.by_policy(policy, task.total, task)
    if len(workers) > 1:
        launch.close()
        builder.collect()
        execution.executor.submit(commands := builder.take())
        scheduler.lists = scheduler.lists and [*scheduler.lists, commands]
    execution.finish()
    return scheduler


def _learn(job: Job, execution: Execution, tuner: Tuner, chunks: list[Chunk], wall: float) -> Tuner:
    """The tuner for the next run: a new one, if the kernel's history had misled this one."""
    recorder, placement = execution.recorder, execution.placement
    seconds = wall if recorder.was_warm and placement.is_final else None
    recorder.is_tuning = tuner.sets.is_trial or not placement.is_final
    tuner.data_bytes = sum(store.size for store in placement.stores)
    tuner.learn(chunks, placement.tasks[0].total, seconds, placement.unsettled)
    recorder.is_tuning |= not tuner.is_settled
    presumed, tuner.presumed = tuner.presumed, set()
    if presumed and (now := history.left_out([job], recorder.devices, False)).keys() != presumed:
        tuner, recorder.is_tuning = Tuner(recorder.devices, now), True
    return tuner
