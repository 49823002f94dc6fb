"""Running a job, split across devices, or a list of jobs, each whole on one."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from functools import lru_cache
from math import prod
from typing import NamedTuple

from lab.engine.newcomers import GETTING_READY, lead_of, start_rehearsal
from lab.engine.placement import Placement
from lab.engine.request import Request
from lab.engine.setup import Setup, refuse_dependence
from lab.engine.steps import StepRunner
from lab.jobs.job import Job
from lab.records.units import counted
from lab.scheduling.auto import SECOND_DEVICE_SECONDS, AutoJob
from lab.scheduling.costs import Costs, DeviceCost
from lab.scheduling.scheduler import State, cut_for, spread
from lab.scheduling.teams import UNTIMED_CPU

_MERGED_A_SECOND = 2e9  # bytes
_STAGING_SLOWDOWN = 5  # of a run whose arrays are not yet pinned, at most


def run_list(jobs: Sequence[Job], setup: Setup, request: Request) -> None:
    placement = setup.placement("list", jobs, request.team, request)
    refuse_dependence(placement.tasks, jobs)
    names = dict.fromkeys(task.binding.name for task in placement.tasks)
    request.recording.title = f"{counted(len(jobs), 'job')} of {', '.join(names)}"
    _run_as_planned(placement, request)


def run_job(job: Job, setup: Setup, request: Request) -> None:
    if request.plan.policy == "auto":
        _AutoRun(job, setup, request).to_the_end()
        return
    placement = setup.placement("job", [job], request.team, request)
    request.recording.title = placement.tasks[0].binding.name
    _run_as_planned(placement, request)


def _run_as_planned(placement: Placement, request: Request) -> None:
    plan = request.plan
    with StepRunner(placement, request) as runner:
        cut = cut_for(plan.policy, request.shares, plan.chunks, placement.ranges[0])
        if part := request.options.part:
            ((device, fill),) = placement.fills[0].items()
            cut = spread(part, device, fill, placement.ranges[0])
        runner.run_job(cut, placement.workers)
    request.is_tuning = bool(placement.unsettled)


class _Family(NamedTuple):
    """What jobs of one kernel, and of about one size, share. A cost is that of one item."""

    costs: dict[int, DeviceCost]
    rehearsals: dict[int, Future[DeviceCost | None]]


@lru_cache(maxsize=256)
def _family(_key: Hashable) -> _Family:
    return _Family({}, {})


def _family_of(job: Job, placement: Placement, request: Request) -> _Family:
    """Sizes and deciding scalars within a factor of four count as alike, if the launches are."""
    binding, plan = placement.tasks[0].binding, request.plan
    scalars = (int.from_bytes(binding.values[i], "little", signed=True) for i in binding.deciding)
    sizes, local = job.global_size, binding.geometry.local_size
    return _family((
        job.kernel.assembled, binding.name, request.devices, request.options.pool,
        plan.transfer, plan.context, local, binding.geometry.axis, len(placement.residents),
        *(bool(size % own) for size, own in zip(sizes, local, strict=True)),
        *((abs(number).bit_length() - 1) // 2 for number in (*sizes, *scalars)),
    ))  # fmt: skip


class _AutoRun:
    def __init__(self, job: Job, setup: Setup, request: Request) -> None:
        self._job, self._setup, self._request = job, setup, request
        self._newcomers, self._items = setup.newcomers, prod(job.global_size)
        self._has_invited = False
        self._auto = setup.auto if isinstance(setup.auto, AutoJob) else self._begin()

    def _begin(self) -> AutoJob:
        job, request = self._job, self._request
        lead = lead_of([job], request)
        placement = self._setup.placement("job", [job], lead, request)
        merged = sum(a.whole.hull.size for a in placement.tasks[0].accesses if a.is_merged)
        overhead = SECOND_DEVICE_SECONDS + merged / _MERGED_A_SECOND
        data_bytes = sum(store.size for store in placement.stores)
        auto = AutoJob(request.devices, lead, placement.ranges[0], data_bytes, overhead)
        self._setup.auto, family = auto, _family_of(job, placement, request)
        auto.admit({device: cost.scaled(self._items) for device, cost in family.costs.items()})
        return auto

    def to_the_end(self) -> None:
        auto, request, recording, done = self._auto, self._request, self._request.recording, 0
        while not done or done < recording.total:
            self._admit()
            placement = self._setup.placement("job", [self._job], auto.teams.chosen, request)
            recording.title = placement.tasks[0].binding.name
            with StepRunner(placement, request) as runner:
                if len(auto.known) < len(request.devices):
                    self._invite(placement)
                team, cut = auto.cut(placement.fills[0], placement.unsettled, is_resumed=done > 0)
                notes = auto.notes
                # Outputs that are not sliced would have to be merged before their time.
                is_sliced = self._newcomers.pending and not any(
                    a.is_merged for a in placement.tasks[0].accesses
                )
                chunks = runner.run_job(cut, team, done, self._would_regroup if is_sliced else None)
            is_warm = not (done or placement.unsettled or recording.has_set_up)
            wall = request.elapsed() if is_warm else None
            done = done + sum(each.size for each in chunks) if chunks else recording.total
            if not (wall and auto.repeated(wall)):
                with recording.phases.timing("setup", "plan the next run"):
                    auto.learn(chunks or recording.timed_chunks(), wall)
                    costs = {d: cost.scaled(1 / self._items) for d, cost in auto.known.items()}
                    self._family().costs.update(costs)
        recording.notes += notes
        request.is_tuning = self._has_invited or not auto.is_settled

    def _family(self) -> _Family:
        lead = self._setup.placement("job", [self._job], self._auto.teams.lead, self._request)
        return _family_of(self._job, lead, self._request)

    def _invite(self, placement: Placement) -> None:
        """Have each device that is neither at work nor on its way get ready."""
        auto, pending = self._auto, self._newcomers.pending
        for index in {*range(len(self._request.devices))} - {
            *auto.known,
            *pending,
            *placement.workers,
        }:
            rehearsals = self._family().rehearsals
            if index not in rehearsals:
                with self._request.recording.phases.timing("setup", "copy a sample of the data"):
                    rehearsals[index] = start_rehearsal(self._job, placement, index, self._request)
            pending[index], self._has_invited = rehearsals[index], True
            auto.teams.reasons[index] = GETTING_READY

    def _arrived(self, lead_seconds: float, seconds_left: float) -> dict[int, DeviceCost]:
        teams, devices = self._auto.teams, self._request.devices
        found = self._newcomers.arrived(
            self._request, teams.lead, seconds_left, teams.reasons, self._items
        )
        kind = devices[teams.lead[0]].kind
        return {
            d: cost.scaled(self._items)
            if cost
            else DeviceCost(lead_seconds * (1 if devices[d].kind == kind else UNTIMED_CPU))
            for d, cost in found.items()
        }

    def _admit(self) -> None:
        if not (self._newcomers.pending and (seconds := self._auto.seconds)):
            return
        warm = seconds / _STAGING_SLOWDOWN if self._auto.is_pinning else seconds
        if arrived := self._arrived(seconds, warm):
            self._newcomers.admit(arrived)
            self._auto.admit(arrived)

    def _would_regroup(self, state: State) -> bool:
        if not state.history or not any(each.done() for each in self._newcomers.pending.values()):
            return False
        so_far = Costs(Costs({}).extrapolated(state.history, state.total))
        seconds = so_far.together(so_far.devices)
        arrived = self._arrived(seconds, seconds * state.remaining / state.total)
        return bool(arrived) and self._auto.would_regroup(
            Costs({**so_far.devices, **arrived}), state
        )
