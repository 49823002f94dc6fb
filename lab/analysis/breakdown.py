"""Giving every instant of every device to exactly one cause, and what a timeline cannot tell."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from lab.analysis.periods import Periods
from lab.records.trace import DEVICE_KINDS, HOST, HOST_KINDS, NO_CHUNK, REPLICAS, UNNAMED, Trace
from lab.records.units import counted, format_seconds

_LARGE = 0.1  # of the run
IDLE_CAUSES = ("launch", "host", "imbalance", "unused", "other", "unknown", "occupied")
CAUSES = ("setup", "build", "alloc", "stage", *DEVICE_KINDS, "merge", "hook", *IDLE_CAUSES)


class Doubt(NamedTuple):
    text: str
    is_fatal: bool  # no verdict on the devices' time can be given


def doubts(trace: Trace) -> list[Doubt]:
    commands = trace.spans[["device", "queued", "start", "valid"]][trace.spans.device != HOST]
    if commands.empty:
        return [Doubt("Unknown: no device command was recorded, so there is none to judge.", True)]
    found = []
    for device, own in commands.groupby("device"):
        record, invalid = trace.devices[device], int((~own.valid).sum())
        if invalid:
            is_fatal = untimed(own, trace.wall).seconds > _LARGE * trace.wall or not own.valid.any()
            cut = min(record.unfinished, invalid)
            odd, of_all = invalid - cut, f"of the {counted(len(own), 'command')} on {record.label}"
            causes = {
                f"{cut} {of_all} had not ended when the program stopped": cut,
                f"the driver gave impossible timestamps for {odd} {of_all}": odd,
            }
            text = f"Unknown: {', and '.join(filter(causes.get, causes))}, so "
            rest = "where its time went cannot be told." if is_fatal else "those are left out."
            found.append(Doubt(text + rest, is_fatal))
        if (error := record.clock_error or 0) > _LARGE * trace.wall:
            text = (
                f"Unknown: the clock of {record.label} could be placed only to within "
                f"{format_seconds(error)} in a run of {format_seconds(trace.wall)}, so what waited "
                "for what cannot be told."
            )
            found.append(Doubt(text, True))
        if record.name == UNNAMED:
            text = (
                "Unknown: the file does not say which device or queue ran each command, so all are "
                "shown as one, and nothing is said of how devices worked together."
            )
            found.append(Doubt(text, False))
    return found


def untimed(commands: pd.DataFrame, wall: float) -> Periods:
    """When one device may have been running its commands that have no valid timestamps."""
    if commands.valid.all():
        return Periods()
    queued, timed = commands.queued[~commands.valid], commands[commands.valid].sort_values("queued")
    following = np.searchsorted(timed.queued, queued)
    return Periods.between(queued, np.append(timed.start, wall)[following])


class Intervals(NamedTuple):
    """A device's time from 0 to the wall, cut wherever its cause changes."""

    edges: NDArray[np.float64]
    causes: NDArray[np.intp]  # indices into CAUSES, one between each pair of edges


_MOST_SPANS_KEPT = 100_000
_known: WeakKeyDictionary[Trace, dict[int, Intervals]] = WeakKeyDictionary()


class _Claim(NamedTuple):
    cause: str
    starts: ArrayLike
    ends: ArrayLike


def breakdown(trace: Trace) -> pd.DataFrame:
    """Seconds by cause, a row per device. Each row sums to the wall time."""
    rows = []
    for device in range(len(trace.devices)):
        edges, causes = intervals(trace, device)
        rows.append(np.bincount(causes, weights=np.diff(edges), minlength=len(CAUSES)))
    return pd.DataFrame(rows, columns=CAUSES, dtype=float).rename_axis("device")


def intervals(trace: Trace, device: int) -> Intervals:
    """Each view of a timeline needs them, so those of a small one are kept."""
    known = _known.setdefault(trace, {}) if len(trace.spans) <= _MOST_SPANS_KEPT else {}
    if device not in known:
        known[device] = _intervals(trace, device)
    return known[device]


def _intervals(trace: Trace, device: int) -> Intervals:
    claims = _claims(trace, device)
    times = [np.ravel(times) for claim in claims for times in (claim.starts, claim.ends)]
    edges = np.unique(np.concatenate([[0.0, trace.wall], *times]).clip(0, trace.wall))
    causes = np.full(len(edges) - 1, CAUSES.index("other"), dtype=np.intp)
    for claim in reversed(claims):
        causes[covered(edges[:-1], claim.starts, claim.ends)] = CAUSES.index(claim.cause)
    changes = np.flatnonzero(np.diff(causes, prepend=-1))
    return Intervals(np.append(edges[changes], trace.wall), causes[changes])


def overlap(trace: Trace) -> float:
    """Seconds during which two or more devices were busy at once."""
    spans = trace.spans[trace.spans.device != HOST]
    edges = np.unique(np.concatenate([spans.start, spans.end]))
    busy = np.zeros_like(edges[:-1])
    for _, own in spans.groupby("device"):
        busy += covered(edges[:-1], own.start, own.end)
    return float(np.diff(edges)[busy >= 2].sum())


def concurrency(trace: Trace) -> float:
    """How many kernels ran at once, on average, while any did."""
    kernels = trace.spans[trace.spans.kind == "kernel"]
    union = Periods.of(kernels).seconds
    return float((kernels.end - kernels.start).sum() / union) if union else 0.0


def covered(instants: NDArray[np.float64], starts: ArrayLike, ends: ArrayLike) -> NDArray[np.bool]:
    begun = np.searchsorted(np.sort(np.ravel(starts)), instants, side="right")
    ended = np.searchsorted(np.sort(np.ravel(ends)), instants, side="right")
    return begun > ended


def _claims(trace: Trace, device: int) -> list[_Claim]:
    """The rules, strongest first: an instant goes to the first claim that covers it."""
    spans = trace.spans
    commands = spans[spans.device == device]
    if commands.empty:
        return [_Claim("unused", 0.0, trace.wall)]

    def of_kinds(table: pd.DataFrame, kinds: tuple[str, ...]) -> list[_Claim]:
        tables = {kind: table[table.kind == kind] for kind in kinds}
        return [_Claim(kind, rows.start, rows.end) for kind, rows in tables.items()]

    # Host work on one chunk holds up only that chunk's device. A hook holds up the scheduler.
    host = spans[spans.device == HOST]
    for_a_chunk = (host.chunk != NO_CHUNK) & (host.kind != "hook")
    for_this_device = host[for_a_chunk & host.chunk.isin(commands.chunk)]

    # Reading back for a merge comes after the race between the devices, and is no part of it.
    racing = pd.concat([spans[spans.device != HOST], host[for_a_chunk]])
    if (racing.chunk != NO_CHUNK).any():
        racing = racing[racing.chunk != NO_CHUNK]
    own = racing[(racing.device == device) | racing.index.isin(for_this_device.index)]
    done = (commands if own.empty else own).end.max()

    # In a chain, a device that is free may have to wait for another's step.
    waits = trace.waits[trace.waits.span.isin(commands.index)]
    waits = waits[~waits.after.isin(commands.index)]
    free = commands.end.cummax().shift(fill_value=0.0).loc[waits.span].to_numpy()
    released = np.maximum(spans.end.loc[waits.after].to_numpy(), free)
    is_one_step = not any(chunk.job or chunk.repetition for chunk in trace.chunks[-1:])

    return [
        *of_kinds(commands, ("kernel", *(kind for kind in DEVICE_KINDS if kind != "kernel"))),
        *of_kinds(for_this_device, HOST_KINDS),
        *of_kinds(host[~for_a_chunk & (host.lane == "driver")], ("build",)),
        _Claim("unknown", *untimed(commands, trace.wall)),
        *([] if is_one_step else [_Claim("imbalance", free, released)]),
        *_occupied(trace, device, commands),
        _Claim("launch", commands.queued, commands.start),
        _Claim("imbalance", done, max(done, racing.end.max())),
        *of_kinds(host[~for_a_chunk], HOST_KINDS),
        _Claim("host", 0.0, max(done, commands.end.max())),
    ]


def _occupied(trace: Trace, device: int, commands: pd.DataFrame) -> Iterator[_Claim]:
    """When a replica's kernel was queued, and the other replicas had every compute unit."""
    record = trace.devices[device]
    if not (REPLICAS in record.limits and record.compute_units):
        return
    others = [d for d, own in enumerate(trace.devices) if own.name == record.name and d != device]
    running = trace.spans[trace.spans.device.isin(others) & (trace.spans.kind == "kernel")]
    sizes = zip(running.global_size, running.local_size, strict=True)
    groups = np.array([prod(size) / prod(local) if size and local else 1 for size, local in sizes])
    instants = np.concatenate([running.start, running.end])
    order = np.argsort(instants, kind="stable")
    is_full = np.append(groups, -groups)[order].cumsum()[:-1] >= record.compute_units
    full = Periods.between(instants[order][:-1][is_full], instants[order][1:][is_full])
    kernels = commands[commands.kind == "kernel"]
    yield _Claim("occupied", *(full & Periods.between(kernels.queued, kernels.start)))
