"""Independent jobs, each given whole to the next free worker.

To the scheduler a list is a range with a work-item for each job.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from time import perf_counter

import numpy as np
import pyopencl as cl

from lab.devices.pool import Worker, WorkerPool
from lab.devices.recorder import Recorder
from lab.devices.throughput import Pace
from lab.engine.kept import Kept, kept_for
from lab.engine.pipeline import Pipeline, Task
from lab.engine.scheduler import Scheduler
from lab.jobs.arguments import ArrayArgument
from lab.jobs.binding import Binding
from lab.jobs.geometry import Geometry
from lab.jobs.job import Job
from lab.memory.regions import regions
from lab.records.errors import SplitError
from lab.records.plan import Plan
from lab.records.trace import Chunk


class _Server:
    """One worker, taking whichever job it is given through a pipeline of that job's."""

    depth = 1  # so that a job waits for no worker but the first to be free
    blocks_midway = True
    most_items: int | None = None

    def __init__(
        self, index: int, worker: Worker, jobs: Sequence[tuple[Kept, Binding]], plan: Plan
    ) -> None:
        self._index, self.worker, self._jobs, self._plan = index, worker, jobs, plan
        self._running: dict[int, tuple[Pipeline, Task]] = {}
        self.launch_blocks = not worker.in_host_memory or plan.transfer == "staged"
        self.pace = Pace(())

    def launch(self, task: Task) -> cl.Event:
        (kept, binding), recorder = self._jobs[task.chunk.offset], task.log.recorder
        binding = binding.only_on(self.worker)
        binding.give_device_queue(self._plan.queue_size)
        pipeline = Pipeline(
            self._index, self.worker, binding, kept.stores, self._plan.transfer, recorder
        )
        recorder.routes.setdefault(self._index, {}).update(pipeline.routes)
        whole = task.chunk._replace(offset=0, size=binding.geometry.total)
        inner = Task(whole, self.worker, task.log, is_last=True)
        self._running[whole.number] = pipeline, inner
        return pipeline.launch(inner)

    def collect_blocks(self, task: Task) -> bool:
        pipeline, inner = self._running[task.chunk.number]
        return pipeline.collect_blocks(inner)

    def collect(self, task: Task) -> cl.Event | None:
        pipeline, inner = self._running[task.chunk.number]
        return pipeline.collect(inner)

    def finish(self, task: Task) -> Chunk:
        pipeline, inner = self._running.pop(task.chunk.number)
        timed = pipeline.finish(inner)
        pipeline.publish_whole_outputs(task.log.recorder)
        return timed._replace(offset=task.chunk.offset, size=1)


def run_list(jobs: Sequence[Job], plan: Plan, recorder: Recorder, pool: WorkerPool) -> None:
    workers = pool.workers(dict(enumerate(recorder.devices)), plan, recorder)
    bound = [(kept_for(job), kept_for(job).binding(job, workers, recorder)) for job in jobs]
    _refuse_dependence([binding for _, binding in bound])
    names = dict.fromkeys(binding.name for _, binding in bound)
    recorder.title = f"{len(jobs)} job(s) of {', '.join(names)}"
    with ExitStack() as stack:
        # In one order for every list, or two threads could each hold a job that the other needs.
        for kept in sorted({kept for kept, _ in bound}, key=id):
            stack.enter_context(kept)
            kept.replay, kept.last = None, {}
            for store in kept.stores:
                store.begin_run(recorder)
        servers = {i: _Server(i, worker, bound, plan) for i, worker in workers.items()}
        whole = Geometry((len(jobs),), (1,), 0)
        recorder.prepared = perf_counter()
        Scheduler(servers, whole, lambda _: 1, plan, plan.depth, recorder, known_to_end=False).run()


def _refuse_dependence(bindings: Sequence[Binding]) -> None:
    users: dict[
        int, list[tuple[int, ArrayArgument]]
    ] = {}  # by array: the jobs' numbers, and their uses
    for number, binding in enumerate(bindings):
        for argument in binding.arguments:
            users.setdefault(id(argument.array), []).append((number, argument))
    for region in regions(argument.array for binding in bindings for argument in binding.arguments):
        arguments = [user for array in region.arrays for user in users[id(array)]]
        writers = [(number, argument) for number, argument in arguments if argument.writes]
        for (writer, written), (user, used) in product(writers, arguments):
            if writer != user and np.shares_memory(written.array, used.array):
                raise SplitError(
                    f"Job {writer} may write {written.name!r}, which job {user} uses as "
                    f"{used.name!r}, and a list runs in any order. Use lab.Chain, or lab.In if "
                    "it is only read."
                )
