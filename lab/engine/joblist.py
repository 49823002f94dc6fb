"""Running independent jobs, each whole on one device.

To the scheduler a list is a range with an item for each job.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.devices.recorder import Recorder
from lab.engine import policies
from lab.engine.execution import Execution
from lab.engine.lowering import Launch
from lab.engine.scheduler import Scheduler
from lab.engine.task import Task
from lab.engine.work_cache import Circumstances, cache_for, place
from lab.jobs.job import Job
from lab.jobs.values import memory_of
from lab.memory.regions import regions
from lab.records.errors import SplitError
from lab.records.plan import Plan
from lab.records.trace import Chunk


class _User(NamedTuple):
    job: int
    name: str
    array: NDArray[Any]
    writes: bool = False
    is_const: bool = False  # its parameter is
    is_value: bool = False


def run_list(
    jobs: Sequence[Job], plan: Plan, recorder: Recorder, circumstances: Circumstances
) -> None:
    shares = plan.shares(len(recorder.devices))
    chosen = {index: device for index, device in enumerate(recorder.devices) if shares[index]}
    workers, depth = circumstances.pool.workers(chosen, plan, recorder), plan.depth or 1
    with ExitStack() as stack:
        # In one order for every list, or two threads could each hold a job that the other needs.
        for cache in sorted(set(map(cache_for, jobs)), key=id):
            stack.enter_context(cache).forget_placement()
        placement = place(jobs, workers, plan, recorder)
        tasks = placement.tasks
        _refuse_dependence(tasks)
        names = dict.fromkeys(task.binding.name for task in tasks)
        recorder.title = f"{len(jobs)} job(s) of {', '.join(names)}"
        execution = stack.enter_context(Execution(placement, plan, recorder, len(jobs)))
        builder = execution.builder

        def lower(chunk: Chunk) -> None:
            overlaps = depth > 1 or chunk.size > 1 or placement.streamed
            builder.is_serial = not (overlaps or workers[chunk.device].device.replicas)
            builder.open_chunk(chunk)
            for task in tasks[chunk.offset : chunk.offset + chunk.size]:
                launch = Launch(
                    builder, task, recorder, {chunk.device: (0, task.total)}, delivers=True
                )
                launch.compute(chunk.device, 0, task.total)
                launch.close()
                if not plan.on_kernel:
                    builder.collect()
            builder.close_chunk(plan.on_kernel)

        one_by_one = plan.policy in ("auto", "dynamic") and not plan.chunks
        policy = (lambda _: 1) if one_by_one else policies.of(plan, len(recorder.devices))
        Scheduler(execution, lower, dict.fromkeys(workers, depth)).by_policy(
            policy, len(jobs), None
        )
        execution.finish()


def _refuse_dependence(tasks: Sequence[Task]) -> None:
    users: dict[int, list[_User]] = {}  # by array
    for job, task in enumerate(tasks):
        parameters = task.binding.parameters
        own = []
        for usage in task.binding.usages:
            each = usage.argument
            is_const = parameters[each.positions[0]].is_const
            own.append(_User(job, each.name, each.array, bool(usage.writes), is_const))
        for position, value in task.binding.changing.items():
            own.append(_User(job, parameters[position].name, memory_of(value), is_value=True))
        for user in own:
            users.setdefault(id(user.array), []).append(user)
    for region in regions(each[0].array for each in users.values()):
        sharing = [user for array in region.arrays for user in users[id(array)]]
        for writer, user in product([each for each in sharing if each.writes], sharing):
            is_harmless = writer.job == user.job or (user.is_value and writer.is_const)
            if not is_harmless and np.shares_memory(writer.array, user.array):
                raise SplitError(
                    f"Job {writer.job} may write {writer.name!r}, which job {user.job} uses as "
                    f"{user.name!r}, and a list runs in any order. Use lab.Chain."
                )
