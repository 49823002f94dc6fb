"""Getting devices ready in the background, so that no run of policy="auto" waits for one.

A run starts on its *lead*: a GPU if there is one, and else the device that is built first. Each
other device builds the kernel on a thread of its own. For a job it then *rehearses*: it runs a few
small pieces of the range on copies of their data, and the results are thrown away. That makes the
driver compile what it only compiles at a launch, and shows the device's speed, at no run's expense.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from copy import deepcopy
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from lab.binding.arguments import can_change
from lab.binding.binding import Binding, bind, start_builds
from lab.devices.events import Phases
from lab.devices.pool import Worker
from lab.devices.threads import first_done, in_background, in_parallel
from lab.devices.timestamps import device_seconds
from lab.engine.placement import Placement
from lab.engine.request import Request, workers_for
from lab.jobs.job import Job, data_of
from lab.jobs.work import with_stand_ins
from lab.memory.buffer import Resident
from lab.memory.elements import PAGE
from lab.memory.store import MARGIN
from lab.records.boxes import Box, Ranges
from lab.records.errors import message_of
from lab.records.trace import LARGE_GRID, model_of
from lab.records.units import Bytes
from lab.scheduling.costs import DeviceCost
from lab.scheduling.teams import Team

GETTING_READY = "it is still getting ready, and no run waits for that"
_SAMPLE_BYTES, _MOST_COPIED = 2**22, 2**29  # of the sliced arrays for a piece; of all arrays
_COPY_BYTES = 2**21  # for one thread at a time
_LONGEST_SAMPLE_SECONDS = 0.2
_COPIED_A_SECOND = 5e9  # bytes, where a device cannot use an array in place
_HIDES_A_TRIAL_SECONDS = 3.0  # a run so long can afford to time a CPU, compiles and all
_JOINING_SECONDS = 5e-3  # that a run spends on taking in a device that has rehearsed
_UNNOTICED = 0.1  # of a run

Workers = Callable[[Team], Mapping[int, Worker]]


def lead_of(jobs: Sequence[Job], request: Request) -> Team:
    """The device that starts, with any others of its model, which are ready as soon as it is."""
    devices, everyone = request.devices, tuple(range(len(request.devices)))
    models: dict[str, Team] = {}
    for index in [i for i in everyone if devices[i].kind == "gpu"] or everyone:
        models[model_of(devices[index])] = (*models.get(model_of(devices[index]), ()), index)
    if len(models) == 1:
        return next(iter(models.values()))
    workers, phases = _workers_of(request), request.recording.phases
    race = {
        f: t for t in models.values() for f in start_builds(jobs[0], workers(t).values()).values()
    }
    if any(future.done() for future in race):
        return race[first_done(race)]
    with phases.timing("build", f"{jobs[0].kernel.title} for the first device"):
        return race[first_done(race)]


def _workers_of(request: Request) -> Workers:
    own = request.devices, request.plan, request.options.pool
    return lambda team: workers_for(own[0], team, own[1], own[2], Phases())


class Newcomers:
    """The devices that have yet to join. A future gives the cost of one item, if it rehearsed."""

    def __init__(self) -> None:
        self.pending: dict[int, Future[DeviceCost | None]] = {}

    def arrived(
        self,
        request: Request,
        lead: Team,
        seconds_left: float,
        reasons: dict[int, str],
        items: int = 1,
    ) -> dict[int, DeviceCost | None]:
        """Those that can join now without slowing the run. `reasons` is told why others cannot."""
        found, devices, is_warm_up = {}, request.devices, request.options.is_warm_up
        for index, future in self.pending.items():
            if is_warm_up:
                first_done([future])
            is_cheap = devices[index].kind == devices[lead[0]].kind or is_warm_up
            if not future.done():
                reasons[index] = GETTING_READY
            elif error := future.exception():
                reasons[index] = " ".join(message_of(error).splitlines()[:2])
            elif is_cheap or _repays_joining(future.result(), items, seconds_left):
                found[index] = future.result()
                reasons.pop(index, None)
            else:
                reasons[index] = "timing it would slow so short a run; lab.compare times it"
        return found

    def admit(self, indices: Iterable[int]) -> None:
        for index in indices:
            del self.pending[index]


def _repays_joining(item_cost: DeviceCost | None, items: int, seconds_left: float) -> bool:
    if item_cost is None:
        return seconds_left > _HIDES_A_TRIAL_SECONDS
    part = seconds_left / (seconds_left + item_cost.scaled(items).alone)
    return (part + _UNNOTICED) * seconds_left > _JOINING_SECONDS


def start_building(
    jobs: Sequence[Job], lead: Team, index: int, request: Request
) -> Future[DeviceCost | None]:
    def build(workers: Workers, kernels: list[Job]) -> None:
        own = [workers(tuple(sorted({*lead, index})))[index]]
        for future in [f for job in kernels for f in start_builds(job, own).values()]:
            future.result()

    return in_background(
        build, _workers_of(request), [Job(j.kernel, j.global_size, []) for j in jobs]
    )


class _Sample(NamedTuple):
    """The start and the middle of a range, and its last group. The rest is left untouched."""

    size: int
    middle: int
    last: int
    arrays: list[Bytes]  # for each access, as long as its store
    written: list[list[Box]]
    seconds_to_copy: tuple[float, float]  # for a device in the host's memory, and for any other


def start_rehearsal(
    job: Job, placement: Placement, index: int, request: Request
) -> Future[DeviceCost | None]:
    """Call it when the lead's run is about to start, so that the host's arrays are its inputs."""
    lead, binding = tuple(placement.workers), placement.tasks[0].binding
    if not (sample := _sample_of(placement)):
        return start_building([job], lead, index, request)
    # The thread must not see what the user changes later, or keep a Buffer open.
    frozen = {
        id(job.args[i]): deepcopy(job.args[i]) for i in binding.given if can_change(job.args[i])
    }
    frozen |= {id(e): e.view for e in map(data_of, job.args) if isinstance(e, Resident)}
    own = with_stand_ins(job, frozen), binding, sample, lead, index, _workers_of(request)
    return in_background(_rehearse, *own)


def _sample_of(placement: Placement) -> _Sample | None:
    (task,), stores = placement.tasks, placement.stores
    reading, total, unit = task.binding.reading, task.total, task.unit
    if placement.streamed or not task.can_be_cut or task.binding.images:
        return None
    if reading and reading.prints:
        return None
    sliced = sum(each.whole.hull.size for each in task.accesses if each.is_sliced)
    affordable = total * _SAMPLE_BYTES // max(sliced, 1)
    is_large = total >= LARGE_GRID and affordable >= LARGE_GRID // 4  # PoCL compiles those apart
    size = max(min(affordable, total // 16), LARGE_GRID * is_large, 1)
    size = min(-(-size // unit) * unit, total)
    middle, last = min(total // 2, total - size) // unit * unit, (total - 1) // unit * unit
    pieces = (0, size), (middle, size), (last, total - last)
    touched = [(a, a.touched(*piece)) for a in task.accesses for piece in pieces]
    needed = {s: Ranges.of(t.hull for a, t in touched if a.store is s) for s in stores}
    boxes = [(s, box) for s, ranges in needed.items() for box in ranges.within(s.whole)]
    if sum(box.size for _, box in boxes) > _MOST_COPIED or any(
        s.current().gaps(b) for s, b in boxes
    ):
        return None
    arrays = {store: _untouched(store.size) for store in stores}
    blocks = [
        (
            arrays[store][at : min(at + _COPY_BYTES, box.end)],
            store.raw[at : min(at + _COPY_BYTES, box.end)],
        )
        for store, box in boxes
        for at in range(box.start, box.end, _COPY_BYTES)
    ]
    in_parallel(lambda pair: np.copyto(*pair), blocks)
    copied = sum(s.size for s in stores if not placement.may_share[s]), sum(s.size for s in stores)
    return _Sample(
        size,
        middle,
        last,
        [arrays[access.store] for access in task.accesses],
        [[t.hull for a, t in touched if a is access and t.written] for access in task.accesses],
        (copied[0] / _COPIED_A_SECOND, copied[1] / _COPIED_A_SECOND),
    )


def _untouched(size: int) -> Bytes:
    """Zeros that take no memory until they are used, with a margin on each side."""
    memory = np.zeros(size + 2 * MARGIN + PAGE, np.uint8)
    return memory[MARGIN + -memory.ctypes.data % PAGE :][:size]


def _rehearse(
    job: Job, led: Binding, sample: _Sample, lead: Team, index: int, workers: Workers
) -> DeviceCost | None:
    """Beside the lead, and then alone, since a CPU has other cores and work-groups then."""
    costs = []
    for team in tuple(sorted({*lead, index})), (index,):
        own = workers(team)
        binding = bind(job, own.values(), Phases())
        is_alike = binding.geometry.local_size == led.geometry.local_size or not led.whole_groups
        if not is_alike or binding.geometry.axis != led.geometry.axis:
            return None
        costs.append(_time_sample(binding, own[index], sample))
        if costs[0].seconds * sample.size / binding.geometry.total > _LONGEST_SAMPLE_SECONDS:
            break
    return min(costs).scaled(1 / prod(job.global_size))


def _time_sample(binding: Binding, worker: Worker, sample: _Sample) -> DeviceCost:
    kernel, geometry, flags = binding.kernels[worker], binding.geometry, cl.mem_flags
    queue = worker.kernels
    if not worker.owner.own_options:  # a run need not wait behind a rehearsal
        queue = cl.CommandQueue(queue.context, queue.device, queue.properties)
    how = flags.USE_HOST_PTR if worker.in_host_memory else flags.COPY_HOST_PTR
    memories = {id(raw): cl.Buffer(queue.context, how, hostbuf=raw) for raw in sample.arrays}
    before = []
    for argument, raw, boxes in zip(binding.arguments, sample.arrays, sample.written, strict=True):
        before += [(memories[id(raw)], box.start, raw[box.start : box.end].copy()) for box in boxes]
        for position in argument.positions:
            kernel.set_arg(position, memories[id(raw)])

    def timed(offset: int, size: int) -> float:
        seconds = 0.0
        for origin, sizes, local in geometry.launches(offset, size):
            binding.is_new_shape(worker, origin, sizes, local)
            launch = partial(cl.enqueue_nd_range_kernel, queue, kernel, sizes, local, origin)
            seconds += device_seconds(launch)
        for memory, start, raw in before:  # the kernel may need its inputs as they were
            cl.enqueue_copy(queue, memory, raw, dst_offset=start)
        return seconds

    size = fill = min(geometry.fill(worker.device), sample.size)
    latency = seconds = timed(sample.middle, size)
    while size < sample.size and seconds < _LONGEST_SAMPLE_SECONDS / 8:
        seconds = timed(sample.middle, size := min(8 * size, sample.size))
    if seconds < _LONGEST_SAMPLE_SECONDS:
        last = sample.last
        for piece in (
            (0, fill),
            (0, size),
            (last, geometry.total - last),
        ):  # each may be compiled for
            timed(*piece)
        seconds = min(seconds, timed(sample.middle, size), timed(sample.middle, size))
    once = sample.seconds_to_copy[not worker.in_host_memory]
    whole = seconds * geometry.total / size
    return DeviceCost(max(whole, 1e-6), min(latency, seconds), once)
