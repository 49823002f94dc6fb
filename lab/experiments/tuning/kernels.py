"""The kernels of a job, a chain or a capture, each with all of its launches."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from math import prod
from typing import NamedTuple

import numpy as np

from lab.binding.arguments import view_of
from lab.capture.replay import Replay, origin_of
from lab.compiler.source import Source
from lab.compiler.variants.draft import Steady
from lab.devices import selectors
from lab.devices.discovery import Device, discover
from lab.engine.run import prepare, run_work
from lab.experiments.verifying.answers import plain_local_size
from lab.jobs.job import Job, data_of
from lab.jobs.scratch import Scratch
from lab.jobs.work import Chain, Step, Work, at_step, jobs_of
from lab.records.launches import Launch, View
from lab.records.names import numbered
from lab.records.plan import Plan
from lab.records.variants import ALIGNMENT, Call, Sizes
from lab.results.capture import Capture
from lab.results.oracle import one_by_one

MOST_FORMS = 4


class Use(NamedTuple):
    """A launch. `job` makes it a job, if its data was kept. `place` is its job's in a chain."""

    call: Call
    job: Callable[[], Job] | None
    place: int = 0


class Launched(NamedTuple):
    """A kernel with its launches.

    source: as the program built it, with all of its options.
    settings: a captured program's variables for its driver.
    seconds: that its launches took in a capture.
    refusal: why it cannot be tuned.
    """

    name: str
    uses: list[Use]
    source: Source | None = None
    device: Device | None = None
    settings: Mapping[str, str] | None = None
    seconds: float | None = None
    repeat: int = 1
    refusal: str = ""


class Form(NamedTuple):
    """Launches that are alike enough to share a variant with their constants in it."""

    steady: Steady
    uses: list[Use]


def items_by_sizes(uses: Sequence[Use]) -> Counter[tuple[Sizes, Sizes]]:
    launches = Counter(each.call[:2] for each in uses)
    return Counter({sizes: count * prod(sizes[0]) for sizes, count in launches.items()})


def kernels_of_work(work: Work, device: Device | None) -> list[Launched]:
    if isinstance(work, Job) and (origin := origin_of(work)):
        return [_of_captured_job(work, *origin, device)]
    jobs, found = jobs_of(work), defaultdict[Hashable, list[Use]](list)
    device = device or selectors.best_one(enqueues=False)
    for place, job in enumerate(jobs):
        maker = partial(_at_its_turn, work, place, device)
        found[job.kernel.assembled, job.kernel.name].append(Use(call_of(job, device), maker, place))
    firsts = [jobs[uses[0].place] for uses in found.values()]
    names = [prepare(_alone(job), Plan(devices=device)).name for job in firsts]
    repeat = work.repeat if isinstance(work, Chain) else 1
    return [
        Launched(
            numbered(name, names[:i].count(name) + 1),
            uses,
            job.kernel.assembled,
            device,
            repeat=repeat,
        )
        for i, (name, job, uses) in enumerate(zip(names, firsts, found.values(), strict=True))
    ]


def _alone(job: Job) -> Job:
    return at_step(job, 0) if any(isinstance(each, Step) for each in job.args) else job


def call_of(job: Job, device: Device) -> Call:
    binding = prepare(_alone(job), Plan(devices=device))
    values = {
        position: value
        for position, value in binding.values.items()
        if isinstance(value, bytes) and not isinstance(job.args[position], Step)
    }
    data = (view.array if (view := view_of(each)) else data_of(each) for each in job.args)
    arrays = {i: each for i, each in enumerate(data) if isinstance(each, np.ndarray)}
    overlaps = (
        p for p in combinations(arrays, 2) if np.may_share_memory(arrays[p[0]], arrays[p[1]])
    )
    views = enumerate(map(view_of, job.args))
    misaligned = frozenset(i for i, each in views if each and each.offset % ALIGNMENT)
    local = plain_local_size(binding) or ()
    return Call(job.global_size, local, values, frozenset(overlaps), misaligned=misaligned)


def _at_its_turn(work: Work, place: int, device: Device) -> Job:
    """A chain's job is on the data that the jobs before it leave."""
    if not (place and isinstance(work, Chain)):
        return _alone(jobs_of(work)[place])
    jobs = Scratch(work, as_arrays=True).work.jobs
    run_work(Chain(jobs[:place]), one_by_one(Plan(devices=device)))
    return replace(_alone(jobs[place]), recorded=None)


def kernels_of_capture(
    capture: Capture, seconds: Mapping[str, float], device: Device | None
) -> list[Launched]:
    """`seconds` names the kernels that are wanted, with their times."""
    found, replay = [], capture.replay
    for name, own in seconds.items():
        launches = [each for each in replay.steps.launches if each.name == name]
        able = [(i, each) for i, each in enumerate(launches) if not each.refusal]
        if not able:
            why = launches[0].refusal if launches else "its launches were not kept"
            found.append(Launched(name, [], seconds=own, refusal=why))
            continue
        kept = [call for call, each in able if not each.lack] or [able[0][0]]
        makers = {call: partial(capture.job, name, call) for call in kept}
        uses = [Use(_call_in(each), makers.get(call)) for call, each in able]
        found.append(_captured(replay, able[0][1], uses, device)._replace(seconds=own))
    return found


def _of_captured_job(job: Job, replay: Replay, launch: Launch, device: Device | None) -> Launched:
    """The kernel's other launches say which scalars vary, and give more data to check on."""
    others = [
        Use(_call_in(each), None if each.lack else partial(replay.job, each, each.name))
        for each in replay.steps.launches
        if each.name == launch.name and each is not launch and not each.refusal
    ]
    return _captured(replay, launch, [Use(_call_in(launch), lambda: job), *others], device)


def _captured(replay: Replay, launch: Launch, uses: list[Use], device: Device | None) -> Launched:
    device = device or next((each for each in discover() if each.name == launch.device), None)
    missing = f"it ran on {launch.device}, which is not here. Name another in devices="
    source, settings = replay.source_of(launch), replay.steps.settings
    return Launched(launch.name, uses, source, device, settings, refusal="" if device else missing)


def _call_in(launch: Launch) -> Call:
    values = {i: each for i, each in enumerate(launch.args) if isinstance(each, bytes)}
    views = {i: each for i, each in enumerate(launch.args) if isinstance(each, View)}
    overlaps = frozenset(
        (i, j)
        for (i, one), (j, other) in combinations(views.items(), 2)
        if one.buffer == other.buffer and max(one.start, other.start) < min(one.end, other.end)
    )
    offset = launch.offset if launch.offset and any(launch.offset) else ()
    misaligned = frozenset(i for i, each in views.items() if (each.start + each.offset) % ALIGNMENT)
    return Call(launch.global_size, launch.local_size or (), values, overlaps, offset, misaligned)


def forms_of(uses: Sequence[Use], integers: Collection[int]) -> list[Form]:
    """The launches, parted by those sizes and integers that take only a few values.

    A value that hardly recurs, such as a loop's counter, parts nothing and is no constant.
    """
    calls = [each.call for each in uses]
    positions = sorted(set.intersection(*({*each.values} for each in calls)))
    traits: dict[object, list[object]] = {
        "global": [each.global_size for each in calls],
        "local": [each.local_size for each in calls],
        **{i: [each.values[i] for each in calls] for i in positions},
    }
    keys: list[tuple[object, ...]] = [(len(each.global_size),) for each in calls]
    steady = set[object]()
    for trait, values in traits.items():
        finer = [(*key, value) for key, value in zip(keys, values, strict=True)]
        most = min(MOST_FORMS, len(calls) // 2) * (isinstance(trait, str) or trait in integers)
        if len({*finer}) <= max(most, len({*keys})):
            keys = finer
            steady.add(trait)
    alike = defaultdict[object, list[Use]](list)
    for key, use in zip(keys, uses, strict=True):
        alike[key].append(use)
    fixed = [i for i in positions if i in steady], "global" in steady, "local" in steady
    return [Form(Steady(own[0].call, *fixed), own) for own in alike.values()]
