"""Findings about how the devices, their queues and the host work together."""

from collections.abc import Iterator
from math import prod

import numpy as np
import pandas as pd

from lab.analysis.findings.evidence import (
    LEAST_FRACTION,
    LONG_GAP_SECONDS,
    Evidence,
    Proposal,
    longest,
    seconds_of,
)
from lab.analysis.model.graph import Edit
from lab.analysis.periods import Periods
from lab.records.trace import NO_CHUNK, model_of
from lab.records.units import counted, format_seconds

_MANY_KERNELS = 16
_OUTLIER = 8  # times the median: such a gap is no cost of a launch
_SPECIFIC = ("roundtrip", "reupload", "build", "setup", "alloc", "fuse", "serialized")


def serialized(evidence: Evidence) -> Iterator[Proposal]:
    """Devices if there are several, else the queues of the one."""
    by = "device" if len(evidence.devices) > 1 else "lane"
    commands = evidence.commands if by == "device" else evidence.kernels
    if commands[by].nunique() < 2 or evidence.trace.work.kind == "chain":
        return
    if not evidence.is_program:  # reading back for a merge comes after the race
        commands = commands[commands.chunk != NO_CHUNK]
    turns = [own for own in _eras(evidence, commands, by) if _took_turns(evidence, own, by)]
    if not turns:
        return
    both = pd.concat(turns)
    names = [evidence.label(who) if by == "device" else who for who in sorted(both[by].unique())]
    named = " and ".join(names if len(names) <= 4 else [*names[:4], "others"])
    total = sum(seconds_of(own) for _, own in both.groupby(by))
    text = (
        f"{named} took turns: they were busy for {format_seconds(total)} in all, and at once for "
        f"{format_seconds(max(total - seconds_of(both), 0))}. "
    )
    if evidence.is_program:
        text += "If their work is independent, enqueue and flush on each before you wait for any."
    else:
        text += "Both had work queued, so they share a core, or their driver runs one at a time."
    text += " One device overlaps kernels only while it has room for both." * (by == "lane")
    eras = Periods.between([own.start.min() for own in turns], [own.end.max() for own in turns])
    yield Proposal("serialized", text, Edit(unblocked=eras), about=both)


def _eras(evidence: Evidence, commands: pd.DataFrame, by: str) -> Iterator[pd.DataFrame]:
    """Queues belong to different eras if one's work was over before the other was made."""
    lives = commands.groupby(by).agg(start=("queued", "min"), end=("end", "max"))
    made = evidence.host_spans("setup").start.to_numpy() if evidence.is_program else np.empty(0)
    cuts = made[~Periods.of(lives).hold(made)]
    return (own for _, own in commands.groupby(np.searchsorted(cuts, commands.queued)))


def _took_turns(evidence: Evidence, commands: pd.DataFrame, by: str) -> bool:
    busy = [seconds_of(own) for _, own in commands.groupby(by)]
    union, longest, total = seconds_of(commands), max(busy), sum(busy)
    overlapped = total - union > 0.25 * (total - longest)
    mostly_idle = union < (commands.end.max() - commands.start.min()) / 2
    if overlapped or mostly_idle or union - longest < LEAST_FRACTION * union / 2:
        return False
    if not evidence.is_program:  # the lab waits for no device before it feeds another
        everyone_queued = commands.groupby(by).queued.min().max()
        return bool(
            (commands.queued <= everyone_queued).all() and everyone_queued < commands.end.min()
        )
    units = evidence.trace.devices[commands.device.iloc[0]].compute_units
    costliest = commands.loc[(commands.end - commands.start).idxmax()]
    if by == "lane" and units and costliest.global_size and costliest.local_size:
        return bool(prod(costliest.global_size) / prod(costliest.local_size) < units)
    return True


def imbalance(evidence: Evidence) -> Iterator[Proposal]:
    if len(evidence.devices) < 2:
        return
    busy = {device: seconds_of(evidence.on(device)) for device in evidence.devices}
    first, last = min(busy, key=busy.__getitem__), max(busy, key=busy.__getitem__)
    if sum(busy.values()) - seconds_of(evidence.commands) < busy[first] / 2 or not busy[last]:
        return  # they did not work side by side
    # Nothing says how fast an unlike device would be at the other's work.
    are_alike = len({model_of(evidence.trace.devices[device]) for device in busy}) == 1
    even = sum(busy.values()) / len(busy) if are_alike else busy[first]
    factors = evidence.commands.device.map({d: even / (own or even) for d, own in busy.items()})
    text = (
        f"{evidence.label(first)} was busy for {format_seconds(busy[first])}, and "
        f"{evidence.label(last)} for {format_seconds(busy[last])}. Move work to the first."
    )
    yield Proposal("imbalance", text, Edit(scaled=factors), ("serialized",))


def starved(evidence: Evidence, startup: Periods) -> Iterator[Proposal]:
    gaps = evidence.gaps.copy()
    if evidence.trace.is_cell:  # a program's first gap is its start-up
        gaps.loc[gaps.index[0], ["start", "fed"]] = 0.0, evidence.commands.queued.iloc[0]
        last = evidence.commands.end.max()
        gaps.loc[-1] = last, evidence.trace.wall, evidence.trace.wall
    gaps = gaps[gaps.fed - gaps.start > LONG_GAP_SECONDS]
    seconds = gaps.fed - gaps.start - startup.shared_with(gaps.start, gaps.fed)
    gaps, seconds = gaps[seconds > LONG_GAP_SECONDS], seconds[seconds > LONG_GAP_SECONDS]
    if gaps.empty:
        return
    idle, marked = Periods.between(gaps.start, gaps.fed), evidence.host_spans("work")
    marked = marked[idle.shared_with(marked.start, marked.end) > (marked.end - marked.start) / 2]
    total = format_seconds(seconds.sum())
    work = f" The longest marked work in them was {longest(marked)}." if len(marked) else ""
    after = gaps.assign(place=evidence.commands.place).dropna()  # the commands that ended them
    text = (
        f"No device had anything to do for {total}, in {counted(len(gaps), 'gap')} in which the "
        f"host worked.{work} Unless that work needs the device's results, do it while the device "
        "is still busy."
    )
    yield Proposal("host", text, Edit(unblocked=idle), _SPECIFIC, after)
    text = (
        f"The host's own code took {total}, in {counted(len(gaps), 'gap')} that the devices have "
        f"too little work to hide.{work} Profile that code, and shorten it."
    )
    yield Proposal("host", text, Edit(idle), ("host", *_SPECIFIC), after)


def launch(evidence: Evidence) -> Iterator[Proposal]:
    kernels, gaps = evidence.kernels, evidence.gaps
    if len(kernels) < _MANY_KERNELS:
        return
    idle = gaps.end - gaps.start
    idle = idle.where(gaps.fed - gaps.start <= LONG_GAP_SECONDS, gaps.end - gaps.fed)
    usual = float(idle[kernels.index].median())
    idle = np.minimum(idle, _OUTLIER * usual)
    waits = len(evidence.host_spans("wait")) > len(kernels) / 2
    text = (
        f"{len(kernels)} kernels ran for {format_seconds((kernels.end - kernels.start).median())} "
        f"each, after an idle gap of {format_seconds(usual)} (both are medians). Launch fewer, "
        f"larger kernels{', and do not wait after each' * waits}."
    )
    edit = Edit(Periods.between(gaps.end - idle, gaps.end))
    yield Proposal("launch", text, edit, _SPECIFIC, kernels)
