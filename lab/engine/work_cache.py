"""What a job or a chain keeps for its next run."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from time import perf_counter
from typing import Any, Self
from weakref import WeakKeyDictionary

from lab.devices.parts import leaving_cores_for
from lab.devices.pool import PROCESS_POOL, Worker, WorkerPool
from lab.devices.recorder import Recorder
from lab.engine.lowering import Canaries
from lab.engine.placement import Placement
from lab.engine.task import Task
from lab.engine.windows import stores_to_stream
from lab.jobs.binding import bind
from lab.jobs.job import Job
from lab.jobs.refusals import notes_on, refuse_overruns, refuse_unsplittable
from lab.jobs.usage import Usage
from lab.jobs.work import Chain
from lab.memory.store import Store, needs_proxy
from lab.records.errors import LabError
from lab.records.plan import Plan

# A run may spend this part of the first run's time on pinning, or else this many seconds.
_PINNING_SHARE, _PINNING_SECONDS = 0.12, 0.001


@dataclass(frozen=True)
class Circumstances:
    """How an experiment's run differs from a user's."""

    pool: WorkerPool = field(default=PROCESS_POOL)
    canaries: Canaries | None = None
    is_warm_up: bool = False  # nobody times it, so it pays at once what others would spread out


class WorkCache:
    """The cache for one job or chain. It must not refer to its owner, which would never be freed.

    A run holds it, as a context manager, so runs of one job take turns.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_running = False
        self._tasks: dict[object, Task] = {}
        self._stores: dict[object, Store] = {}
        self._last: dict[object, Placement] = {}  # only the last, as they share the kernels
        self._first_seconds = 0.0
        self.tuners: dict[object, Any] = {}
        self.resolved: Chain | None = None  # a chain, with its arrays in their stores

    def __enter__(self) -> Self:
        self._lock.acquire()
        if self._is_running:
            self._lock.release()
            raise LabError("This job is already running. A hook or policy may run only other jobs.")
        self._is_running = True
        return self

    def __exit__(self, *_: object) -> None:
        self._is_running = False
        self._lock.release()

    def task(
        self,
        job: Job,
        workers: Mapping[int, Worker],
        recorder: Recorder,
        in_chain: bool = False,
        windowed: tuple[int, ...] = (),
        trusts_declarations: bool = False,
    ) -> Task:
        key = *workers.values(), windowed, trusts_declarations
        with self._lock:
            if key not in self._tasks or self._tasks[key].binding.is_outdated:
                binding = bind(job, workers, recorder, in_chain, windowed, trusts_declarations)
                self._tasks[key] = Task(binding, list(map(self._store, binding.usages)))
            return self._tasks[key]

    def _store(self, usage: Usage) -> Store:
        argument, writes = usage.argument, bool(usage.writes)
        key = argument.positions, needs_proxy(argument.array, writes)
        if key not in self._stores:
            self._stores[key] = argument.store or Store(argument.array, argument.name, writes)
        return self._stores[key]

    def forget_placement(self) -> None:
        self._last.clear()

    def placement(
        self,
        work: Job | Chain,
        indices: tuple[int, ...],
        plan: Plan,
        recorder: Recorder,
        circumstances: Circumstances,
    ) -> Placement:
        """The work set up on those of the run's devices, as last time if nothing would change."""
        is_auto, pool = plan.policy == "auto", circumstances.pool
        key = recorder.devices, indices, is_auto, plan.transfer, plan.context, plan.how, pool
        if (placement := self._last.get(key)) and placement.is_final and not placement.is_outdated:
            return placement
        self._last.clear()
        chosen, notes = {index: recorder.devices[index] for index in indices}, []
        for index, whole in chosen.items() if is_auto else ():
            if (part := leaving_cores_for(list(chosen.values()), whole)) is not whole:
                chosen[index] = part
                notes.append(
                    f"auto gave {recorder.devices.labels[index]} {part.compute_units} of its "
                    f"{whole.compute_units} cores, and left the rest to drive the GPU"
                )
        workers = pool.workers(chosen, plan, recorder)
        placement = place(work, workers, plan, recorder, circumstances.canaries is not None)
        placement.notes += notes
        budget = max(_PINNING_SHARE * self._first_seconds, _PINNING_SECONDS)
        placement.pin_until = inf if circumstances.is_warm_up else perf_counter() + budget
        for task in placement.tasks:
            for index in indices:
                placement.bound(task, index, recorder)
        self._last[key] = placement
        return placement

    def note_run(self, recorder: Recorder) -> None:
        self._first_seconds = self._first_seconds or perf_counter() - recorder.origin


_caches: WeakKeyDictionary[Job | Chain, WorkCache] = WeakKeyDictionary()


def cache_for(owner: Job | Chain) -> WorkCache:
    return _caches.get(owner) or _caches.setdefault(owner, WorkCache())


def place(
    work: Job | Chain | Sequence[Job],
    workers: Mapping[int, Worker],
    plan: Plan,
    recorder: Recorder,
    trusts_declarations: bool = False,
) -> Placement:
    """Build and check the jobs for the workers. A chain's aliases have been resolved."""
    in_chain, is_list = isinstance(work, Chain), not isinstance(work, Job | Chain)
    jobs = work.jobs if isinstance(work, Chain) else [work] if isinstance(work, Job) else work

    def task_of(job: Job, windowed: tuple[int, ...] = ()) -> Task:
        return cache_for(job).task(job, workers, recorder, in_chain, windowed, trusts_declarations)

    tasks = [task_of(job) for job in jobs]
    streamed = stores_to_stream(tasks, [worker.device for worker in workers.values()], is_list)
    if streamed and plan.how == "device":
        raise LabError(
            "These arrays do not fit the device, and only the host can pass them through windows. "
            "Use how='ahead', or a smaller size."
        )
    merges = not is_list and len({worker.owner for worker in workers.values()}) > 1
    notes: list[str] = []
    for number, (job, task) in enumerate(zip(jobs, tasks, strict=True)):
        refuse_overruns(task.binding)
        is_split = len(workers) > 1 and not is_list
        notes += notes_on(task.binding, is_split)
        if is_split:
            refuse_unsplittable(task.binding, has_one_memory=not merges)
        moving = [each for each in task.accesses if each.store in streamed and each.is_sliced]
        if moving and not task.binding.is_whole:
            positions = tuple(position for each in moving for position in each.argument.positions)
            tasks[number] = task_of(job, positions)
        if task.binding.whole_groups and not job.local_size and isinstance(work, Job):
            notes.append(
                f"the job gives no local_size, so it is {task.binding.geometry.local_size}"
            )
    placement = Placement(tasks, workers, plan, streamed, merges)
    placement.notes += dict.fromkeys([*notes, *placement.misalignments(recorder.devices.labels)])
    if names := sorted({store.name for store in streamed}):
        placement.notes.append(f"{', '.join(names)} did not fit, and streamed through windows")
    return placement
