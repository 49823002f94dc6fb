"""What one run of the lab's shows of the costs of its work, for simulating it under another plan.

Sizes along a job's range are fractions of the range. Work is a fraction of the job's cost, so an
item in a costly part of the range counts for more than one in a cheap part.
"""

from math import prod
from typing import NamedTuple

import numpy as np
import pandas as pd

from lab.analysis.model.graph import Graph
from lab.analysis.periods import Periods
from lab.records.trace import HOST, NO_CHUNK, Chunk, DeviceRecord, Trace, model_of
from lab.scheduling.costs import Profile

MOVES = ("upload", "download")
SLOW_ROUTES = ("copy", "staged")
MOST_FIXED = 0.95  # of a command's time
HOOKS = ("on_kernel", "on_read")
_LONGEST_LAUNCH_SECONDS = 200e-6  # a longer delay is a thread that waited for a core


class Traffic(NamedTuple):
    """Some copies in one direction."""

    bytes: float = 0
    seconds: float = 0
    copies: float = 0
    copying: float = 0  # the seconds without those of staging


class Piece(NamedTuple):
    device: int
    offset: float
    size: float


class DeviceWork(NamedTuple):
    """What one device did in one step. Its traffic is that of the arrays that are sliced."""

    size: float
    work: float
    chunks: float
    launches: float
    kernel: float  # seconds
    fixed: float  # the most that each launch may cost whatever its size
    least_kernel: float  # the seconds of its kernels without that
    upload: Traffic
    download: Traffic
    whole: Traffic  # of the other arrays, where a chain moves them again in each step


class StepRates(NamedTuple):
    """A job, or the mean of a chain's repetitions of one."""

    parts: dict[int, DeviceWork]
    pieces: list[Piece]  # the chunks of the last repetition
    profile: Profile
    groups: float  # work-groups in the range, or 0 if that is not known
    most_chunks: int
    merge: float  # seconds


class DeviceRates(NamedTuple):
    record: DeviceRecord
    launch: float  # seconds from an enqueue to its start, on an idle queue
    is_blocking: bool  # its copies hold up a thread of the host's
    link: float | None  # bytes a second by the best route, if that is known
    first: tuple[Traffic, Traffic]  # uploads before any step: of whole arrays, of sliced ones
    last: tuple[Traffic, Traffic]  # downloads after the last step

    @property
    def fixed(self) -> float:
        """The most of a command's time that does not grow with its size.

        A CPU's threads must be woken and then gathered, and they lose their cores to the host.
        """
        return self.launch * (3 if self.record.kind == "cpu" else 1)


class Rates(NamedTuple):
    steps: list[StepRates]
    repetitions: int
    devices: dict[int, DeviceRates]
    lead: float  # the host's seconds before the first enqueue
    tail: float  # and after the last command
    commands: int
    command: float  # the host's mean seconds for each command
    enqueue: float  # the same when it had nothing else to do
    hook: float  # seconds for each chunk


def rates_of(trace: Trace, graph: Graph, startup: Periods) -> Rates:
    spans, chunks = trace.spans, pd.DataFrame(trace.chunks, columns=Chunk._fields)
    host, commands = spans[spans.device == HOST], spans[spans.device != HOST]
    merges, stages = (host[host.kind == kind] for kind in ("merge", "stage"))
    chunks = chunks.set_index("number")
    repetitions = chunks.repetition.nunique()
    owned = commands.chunk.where(commands.chunk != NO_CHUNK).ffill().bfill()
    commands = commands.assign(
        seconds=commands.end - commands.start,
        copying=commands.end - commands.start,
        job=owned.map(chunks.job),
        repetition=owned.map(chunks.repetition),
        is_whole=commands.name.isin(trace.work.whole_arrays),
        in_merge=Periods.of(merges).hold((commands.start + commands.end) / 2),
    )
    commands["is_once"] = _moved_once(commands, trace.work.kind == "chain")
    devices = {}
    for device, own in commands.groupby("device"):
        its_stages = stages[stages.chunk.isin(own.chunk)]
        if len(moves := own[own.kind.isin(MOVES)]) and len(its_stages):
            # A staged copy takes as long as its threads do, of which the link sees only a part.
            busy = (Periods.of(moves) | Periods.of(its_stages)).seconds
            commands.loc[moves.index, "seconds"] *= busy / (moves.seconds.sum() or np.inf)
        devices[device] = _device(trace.devices[device], commands.loc[own.index])

    # A device with no part in some step has no rate for it.
    everywhere = chunks.groupby("device").job.nunique() == chunks.job.nunique()
    devices = {device: own for device, own in devices.items() if everywhere.get(device)}
    before_merge = np.searchsorted(commands.start, merges.start).clip(1) - 1
    merged = (merges.end - merges.start).groupby(commands.job.to_numpy()[before_merge]).sum()
    steps = [
        _step(trace, devices, own, commands[commands.job == job], merged.get(job, 0) / repetitions)
        for job, own in chunks.groupby("job")
    ]
    enqueued = np.sort(commands.queued[~commands.in_merge].to_numpy())
    first, last = enqueued[0], enqueued[-1]
    hooks = host[host.name.isin(HOOKS)]
    apart = startup | Periods.of(pd.concat([merges, stages, hooks]))
    busy = graph.host_seconds(first, last) - float(apart.shared_with(first, last))
    enqueue = float(np.quantile(np.diff(enqueued), 0.25)) if len(enqueued) > 2 else 0.0
    done = pd.concat([commands, merges, stages, hooks]).end.max()
    begun = min(first, stages.start.min()) if len(stages) else first
    lead = float(begun - startup.elapsed(begun))
    tail = float(trace.wall - done - startup.shared_with(done, trace.wall))
    command = max(float(busy) / len(enqueued), 0)
    hook = Periods.of(hooks).seconds / len(chunks)
    enqueue = min(enqueue, command)
    return Rates(steps, repetitions, devices, lead, tail, len(enqueued), command, enqueue, hook)


def _moved_once(commands: pd.DataFrame, is_chain: bool) -> pd.Series:
    """The copies that no step repeats. In a chain, each array's first upload and last download."""
    if not is_chain:
        return commands.is_whole
    step = commands.repetition * (commands.job.max() + 1) + commands.job
    downloads = step.where(commands.kind == "download").groupby(commands.name)
    uploads = step.where(commands.kind == "upload").groupby([commands.device, commands.name])
    is_first = (step == uploads.transform("min")) & ~(step > downloads.transform("min"))
    return is_first.where(commands.kind == "upload", step == downloads.transform("max"))


def _device(record: DeviceRecord, own: pd.DataFrame) -> DeviceRates:
    was_idle = own.queued >= own.end.cummax().shift(fill_value=0)
    delays = (own.start - own.queued)[was_idle | (not was_idle.any())]
    moves, once = own[own.kind.isin(MOVES)], own[own.is_once]
    routes = moves.name.map(record.routes)
    is_blocking = moves.bytes[routes.isin(SLOW_ROUTES)].sum() > moves.bytes.sum() / 2
    pinned = moves[(routes == "pinned") & (moves.seconds > 0)]
    link = max([*(pinned.bytes / pinned.seconds), record.limits.get("link", 0)]) or None
    first, last = (
        (_traffic(each[each.is_whole]), _traffic(each[~each.is_whole]))
        for each in (once[once.kind == kind] for kind in MOVES)
    )
    launch = min(float(delays.quantile(0.25)), record.limits.get("launch", _LONGEST_LAUNCH_SECONDS))
    return DeviceRates(record, launch, bool(is_blocking), link, first, last)


def _step(
    trace: Trace,
    devices: dict[int, DeviceRates],
    chunks: pd.DataFrame,
    commands: pd.DataFrame,
    merge: float,
) -> StepRates:
    repetitions, kernels = chunks.repetition.nunique(), commands[commands.kind == "kernel"]
    total = chunks["size"].sum() / repetitions
    seconds = kernels.seconds.groupby(kernels.chunk).sum().reindex(chunks.index, fill_value=0)
    chunks = chunks.assign(size=chunks["size"] / total, seconds=seconds.clip(lower=1e-9))
    # Equal devices differ by their work. Of unequal ones, the work must be taken to be even.
    models = chunks.device.map(dict(enumerate(map(model_of, trace.devices))))
    by_model = chunks.groupby(models)
    work = chunks.seconds * by_model["size"].transform("sum") / by_model.seconds.transform("sum")
    launches = kernels.chunk.value_counts().reindex(chunks.index, fill_value=1)
    chunks = chunks.assign(work=work, launches=launches)
    latest = chunks[chunks.repetition == chunks.repetition.max()]
    places = chunks.groupby(["offset", "size"]).work.mean()
    along = latest.sort_values("offset")
    costs = places[list(zip(along.offset, along["size"], strict=True))]
    parts = {}
    for device, own in chunks[chunks.device.isin(devices)].groupby("device"):
        its = commands[commands.device == device]
        again = its[~its.is_once & ~its.in_merge & (its.kind != "kernel")]
        sliced, whole = again[~again.is_whole], again[again.is_whole]
        is_down = sliced.kind == "download"
        sums = own["size"].sum(), own.work.sum(), len(own), (its.kind == "kernel").sum()
        alike = chunks[models == models[own.index[0]]]
        fixed = np.minimum(MOST_FIXED * alike.seconds, devices[device].fixed * alike.launches)
        least = (alike.seconds - fixed).sum() / alike.work.sum() * own.work.sum()
        size, effort, count, launched = (float(each) / repetitions for each in sums)
        parts[device] = DeviceWork(
            size,
            effort,
            count,
            launched,
            kernel=float(own.seconds.sum()) / repetitions,
            fixed=float(fixed.sum() / alike.launches.sum()),
            least_kernel=float(least) / repetitions,
            upload=_traffic(sliced[~is_down], repetitions),
            download=_traffic(sliced[is_down], repetitions),
            whole=_traffic(whole, repetitions),
        )
    sizes = kernels.groupby(["global_size", "local_size"]).size().items()
    groups = sum(prod(size) / prod(local) * count for (size, local), count in sizes) / repetitions
    local = max((max(local) for local in kernels.local_size.dropna().unique()), default=1)
    is_list = trace.work.kind == "list"
    return StepRates(
        parts,
        list(map(Piece, latest.device, latest.offset / total, latest["size"])),
        Profile.of(along["size"], costs),
        0 if is_list else groups,
        max(round(total if is_list else min(groups or total, total / local)), len(latest)),
        merge,
    )


def _traffic(moves: pd.DataFrame, repetitions: int = 1) -> Traffic:
    sums = moves.bytes.sum(), moves.seconds.sum(), len(moves), moves.copying.sum()
    return Traffic(*(float(each) / repetitions for each in sums))
