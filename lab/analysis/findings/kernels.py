"""Findings about the launches themselves."""

from collections.abc import Iterator
from math import prod

import numpy as np
import pandas as pd

from lab.analysis.findings.evidence import Evidence, Proposal, costliest, longest, seconds_of, where
from lab.analysis.model.graph import Edit
from lab.records.trace import NEW_BUFFERS, DeviceRecord, Sizes
from lab.records.units import counted, format_seconds, times

_LONGEST_RUN = 8  # of kernels to fuse; a longer one is taken to be several
_LANES = 32  # the fewest work-items that any GPU's compute unit runs at once


def hottest(evidence: Evidence, steady: float) -> str:
    """A sentence to follow "no finding", if what is left is the kernels' own work."""
    if evidence.kernels.empty or seconds_of(evidence.kernels) < steady / 2:
        return ""
    hot = costliest(evidence.kernels)
    text = f" The time goes to the kernels themselves, most of all {longest(hot)}.{where(hot)}"
    return text + " lab.roofline says how near a job's kernel is to the device's limits."


def fuse(evidence: Evidence) -> Iterator[Proposal]:
    if not evidence.trace.elementwise:
        return
    commands = evidence.commands[evidence.commands.lane != NEW_BUFFERS]
    commands = commands.sort_values(["device", "lane", "queued"])
    is_simple = (commands.kind == "kernel") & commands.name.isin(evidence.trace.elementwise)
    joins = is_simple & is_simple.shift(fill_value=False)
    for key in ("device", "lane", "global_size"):
        joins &= commands[key] == commands[key].shift()
    kernels, runs = commands[is_simple], (~joins).cumsum()[is_simple]
    # A loop's iterations stay apart: a run ends when its first kernel comes round again.
    is_first = kernels.name == kernels.name.groupby(runs).transform("first")
    runs += (is_first & ~is_first.shift(fill_value=True)).cumsum()
    runs += (runs.groupby(runs).cumcount() % _LONGEST_RUN == 0).cumsum()
    by_run = kernels.groupby(runs)
    # One kernel that is launched over and over is a loop, unless each launch makes a temporary.
    made = np.sort(evidence.host_spans("alloc").start)
    first, last = (np.searchsorted(made, by_run.queued.transform(end)) for end in ("min", "max"))
    kernels = kernels[(by_run.name.transform("nunique") > 1) | (last > first)]
    if kernels.empty:
        return
    seconds, runs = kernels.end - kernels.start, runs[kernels.index]
    example = kernels.name[runs == seconds.groupby(runs).sum().idxmax()]
    text = (
        f"{times(runs.nunique())}, elementwise kernels ran one after another over the same range, "
        f"such as {', '.join(example)}. Each is a launch and a pass over memory. Fuse each such "
        "run into one kernel."
    )
    # With no temporaries to read, the fused kernel may be as quick as the quickest of them.
    yield Proposal("fuse", text, evidence.without(kernels.drop(seconds.groupby(runs).idxmin())))


def underfilled(evidence: Evidence) -> Iterator[Proposal]:
    for device in evidence.devices:
        record = evidence.trace.devices[device]
        kernels = evidence.kernels[evidence.kernels.device == device].dropna(subset="global_size")
        if kernels.empty or not record.compute_units:
            continue
        shapes = kernels.groupby(["global_size", "local_size"], dropna=False, sort=False).ngroup()
        firsts = kernels[~shapes.duplicated()]
        filled = list(map(_filled, [record] * len(firsts), firsts.global_size, firsts.local_size))
        fills = pd.Series(np.array(filled)[shapes], kernels.index)
        small = kernels[fills <= 0.5]
        seconds = small.end - small.start
        if small.empty or seconds_of(small) < 0.75 * seconds.sum():  # they ran side by side
            continue
        name = seconds.groupby(small.name).sum().idxmax()
        worst = small.loc[seconds[small.name == name].idxmax()]
        items = prod(worst.global_size)
        groups = (
            f" in {counted(items // prod(worst.local_size), 'work-group')}"
            if worst.local_size
            else ""
        )
        text = (
            f"For {format_seconds(seconds.sum())}, in {counted(len(small), 'launch')}, the range "
            f"was too small to fill {record.label}, which has {record.compute_units} compute "
            f"units. The costliest, “{name}”, has {counted(items, 'work-item')}{groups}. Spread "
            "the work over more work-groups, or put several launches into one."
        )
        yield Proposal("underfilled", text, Edit(scaled=fills[small.index]))


def _filled(record: DeviceRecord, global_size: Sizes, local_size: Sizes) -> float:
    """The most of a device that a launch can keep busy."""
    items = prod(global_size or ())
    groups = items / prod(local_size) if local_size else items
    if record.kind == "gpu":
        groups = min(groups, items / _LANES)
    return min(groups / record.compute_units, 1)
