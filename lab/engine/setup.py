"""Work set up under one plan: built and checked for each team of devices that has run it."""

from collections.abc import Hashable, Sequence
from itertools import cycle, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.binding import refusals
from lab.binding.arguments import can_change, memory_of
from lab.binding.binding import Binding, bind, read_ahead
from lab.engine.newcomers import Newcomers
from lab.engine.placement import Placement
from lab.engine.request import Request, workers_for
from lab.engine.task import Task
from lab.engine.windows import stores_to_stream
from lab.jobs.job import Job
from lab.memory.elements import clusters
from lab.memory.store import Store, needs_proxy
from lab.records.errors import LabError, SplitError
from lab.scheduling.auto import AutoJob
from lab.scheduling.balancer import Balancer
from lab.scheduling.teams import Team

Stores = dict[Hashable, Store]


class Setup:
    """`auto` is what that policy has learned, and `newcomers` are the devices that it waits for."""

    def __init__(self, jobs: Sequence[Job], stores: Stores) -> None:
        self._stores, self._sizes = stores, _sizes_of(jobs)
        self._placements: dict[Team, Placement] = {}
        self._latest: Sequence[Job] | None = None  # if the kernels still have their scalars
        self.auto: AutoJob | Balancer | None = None
        self.newcomers = Newcomers()

    def takes(self, jobs: Sequence[Job]) -> bool:
        """Give the kernels these jobs' scalars. Returns False if they need a setup of their own."""
        if jobs is self._latest:
            return True
        bindings = [each.binding for own in self._placements.values() for each in own.tasks]
        self._latest = None
        if _sizes_of(jobs) != self._sizes or not all(
            map(Binding.take_values, bindings, cycle(jobs))
        ):
            return False
        if not any(
            can_change(job.args[i]) for b, job in zip(bindings, jobs, strict=False) for i in b.given
        ):
            self._latest = jobs if bindings else None
        return True

    def placement(self, kind: str, jobs: Sequence[Job], team: Team, request: Request) -> Placement:
        """The jobs built and checked for a team. No memory is made until it is prepared."""
        if team not in self._placements:
            self._placements[team] = self._place(kind, jobs, team, request)
        return self._placements[team]

    def _place(self, kind: str, jobs: Sequence[Job], team: Team, request: Request) -> Placement:
        plan, devices, phases = request.plan, request.devices, request.recording.phases
        for job in jobs:
            read_ahead(job)
        workers = workers_for(devices, team, plan, request.options.pool, phases)

        def task_of(number: int, windowed: Sequence[int] = ()) -> Task:
            trusts, stores = request.options.canaries is not None, []
            binding = bind(
                jobs[number], workers.values(), phases, kind == "chain", windowed, trusts
            )
            for usage in binding.usages:
                argument, writes = usage.argument, bool(usage.writes)
                key = argument.store or (
                    number,
                    argument.positions,
                    needs_proxy(argument.array, writes),
                )
                if key not in self._stores:
                    self._stores[key] = argument.store or Store(
                        argument.array, argument.name, writes
                    )
                stores.append(self._stores[key])
            return Task(binding, stores)

        tasks = list(map(task_of, range(len(jobs))))
        streamed = stores_to_stream(tasks, [w.device for w in workers.values()], kind == "list")
        if streamed and plan.how == "device":
            raise LabError(
                "These arrays do not fit the device, and only the host can pass them through "
                "windows. Use how='ahead', or a smaller size."
            )
        # What auto refuses must not depend on which devices happen to be ready.
        asked = devices if plan.policy == "auto" else [devices[index] for index in team]
        is_split, notes = len(asked) > 1 and kind != "list", list[str]()
        wholes = list[str]()
        for number, (job, task) in enumerate(zip(jobs, tasks, strict=True)):
            refusals.refuse_overruns(task.binding)
            binding, has_one_memory = task.binding, len({d.physical for d in asked}) == 1
            if binding.why_whole and (is_split or job.recorded):
                wholes.append(f"{binding.name} runs whole on one device, as {binding.why_whole}.")
            elif is_split and kind == "job" and not job.recorded:
                refusals.refuse_unsplittable(binding, has_one_memory)
            elif is_split and (reason := refusals.why_unsplit(binding, has_one_memory)):
                wholes.append(f"{binding.name} runs whole on one device. {reason}")
                task = tasks[number] = Task(binding, [each.store for each in task.accesses], True)
            notes += refusals.notes_on(binding, is_split and task.can_be_cut)
            moving = [each for each in task.accesses if each.store in streamed and each.is_sliced]
            if moving and task.can_be_cut:
                tasks[number] = task_of(number, [i for a in moving for i in a.argument.positions])
            refusals.refuse_lost_variables(tasks[number].binding)
            if task.binding.whole_groups and not job.local_size and kind == "job":
                local = task.binding.geometry.local_size
                notes.append(f"the job gives no local_size, so it is {local}")
        placement = Placement(kind, tasks, workers, plan, streamed)
        placement.kept_whole += dict.fromkeys(wholes)
        notes += [each.removesuffix(".") for each in wholes]
        placement.notes += dict.fromkeys([*notes, *placement.misalignments(devices.labels)])
        if names := sorted({store.name for store in streamed}):
            placement.notes.append(f"{', '.join(names)} did not fit, and streamed through windows")
        for index, worker in workers.items():
            if (units := worker.device.compute_units) < devices[index].compute_units:
                placement.notes.append(
                    f"auto gave {devices.labels[index]} {units} of its "
                    f"{devices[index].compute_units} cores, and left the rest to drive the GPU"
                )
        return placement


def _sizes_of(jobs: Sequence[Job]) -> list[object]:
    return [(job.global_size, job.local_size, job.axis) for job in jobs]


class _User(NamedTuple):
    job: int
    name: str
    array: NDArray[Any]
    writes: bool = False
    is_const: bool = False  # its parameter is
    is_value: bool = False


def refuse_dependence(tasks: Sequence[Task], jobs: Sequence[Job]) -> None:
    """Refuse a list in which one job may write what another uses."""
    users: dict[int, list[_User]] = {}  # by array
    for job, task in enumerate(tasks):
        parameters = task.binding.parameters
        own = []
        for usage in task.binding.usages:
            each = usage.argument
            is_const = parameters[each.positions[0]].is_const
            own.append(_User(job, each.name, each.array, bool(usage.writes), is_const))
        for position in task.binding.given:
            if can_change(value := jobs[job].args[position]):
                own.append(_User(job, parameters[position].name, memory_of(value), is_value=True))
        for user in own:
            users.setdefault(id(user.array), []).append(user)
    for cluster in clusters(each[0].array for each in users.values()):
        sharing = [user for array in cluster.arrays for user in users[id(array)]]
        for writer, user in product([each for each in sharing if each.writes], sharing):
            is_harmless = writer.job == user.job or (user.is_value and writer.is_const)
            if not is_harmless and np.shares_memory(writer.array, user.array):
                raise SplitError(
                    f"Job {writer.job} may write {writer.name!r}, which job {user.job} uses as "
                    f"{user.name!r}, and a list runs in any order. Use lab.Chain."
                )
