"""Results in a sentence, for chart titles and terminals."""

import pandas as pd

from lab.analysis.breakdown import breakdown, concurrency, doubts, overlap
from lab.analysis.losses import Losses
from lab.analysis.periods import Periods
from lab.analysis.verdict import Speedup
from lab.records.trace import Trace
from lab.records.units import counted, format_bytes, format_seconds

_MEANINGS = {
    "setup": "set-up",
    "build": "compiling",
    "alloc": "allocating and pinning",
    "stage": "copies on the host",
    "upload": "uploads",
    "kernel": "the kernel",
    "download": "downloads",
    "copy": "copies on the device",
    "fill": "fills",
    "map": "mapping",
    "transfer": "extra transfers",
    "merge": "merging",
    "hook": "hooks",
    "launch": "launch delays",
    "occupied": "waiting for a free compute unit",
    "host": "waiting for the host",
    "imbalance": "waiting for another device",
    "unused": "a device left out",
    "other": "wrapping up",
    "unknown": "commands with no valid timestamps",
}


def meaning(cause: str) -> str:
    """A cause in words that fit after "goes to"."""
    return _MEANINGS[cause]


def run_headline(trace: Trace) -> str:
    table = breakdown(trace)
    working = table[table.unused == 0]
    sentence = f"{trace.title or 'The run'} took {format_seconds(trace.wall)}"
    if working.empty:
        return sentence
    if any(each.is_fatal for each in doubts(trace)):
        return f"{sentence}; where the time went is unknown"
    commands = trace.spans[trace.spans.device >= 0]
    if commands.kind.isin(["upload", "download"]).all():
        moves = commands.groupby("kind").bytes.agg(["count", "sum"]).itertuples()
        told = " and ".join(
            f"{counted(n, kind)} ({format_bytes(size)}{' in all' * (n > 1)})"
            for kind, n, size in moves
        )
        busy = format_seconds(Periods.of(commands).seconds)
        return f"{trace.title or 'The run'}: {told}, which took {busy}"
    shares = working / trace.wall
    device, cause = shares.drop(columns="kernel").stack().idxmax()
    if shares.at[device, cause] >= 0.2:
        label, share = trace.devices[device].label, shares.at[device, cause]
        sentence += f": {share:.0%} of {label}'s time went to {meaning(cause)}"
    else:
        sentence += f": {shares.kernel.mean():.0%} of it was the kernel"
    if len(working) > 2:
        sentence += f"; on average {concurrency(trace):.1f} of {len(working)} ran at once"
    elif len(working) > 1:
        sentence += f"; devices overlapped for {overlap(trace) / trace.wall:.0%}"
    return sentence


def comparison_headline(speedup: Speedup, best_label: str, losses: Losses | None) -> str:
    sentence = f"Together is {speedup.than(f'{best_label} alone')}"
    if speedup.is_unknown or losses is None or losses.table.sum() <= 0:
        return sentence
    cause = meaning(losses.causes.idxmax())
    if losses.contention.max() > losses.causes.max():
        cause = f"{losses.contention.idxmax()} running slower beside the others"
    return f"{sentence}; the largest loss is {cause}"


def diff_headline(before: float, after: float, speedup: Speedup, change: pd.Series) -> str:
    times = f"From {format_seconds(before)} to {format_seconds(after)}"
    if speedup.is_unknown and speedup.runs == 1:
        return f"{times}, which rests on one run each and so may be only noise"
    if speedup.is_faster:
        return f"{times}: {speedup}; most came off {meaning(change.idxmin())}"
    if speedup.is_slower:
        return f"{times}: {speedup}; the most went to {meaning(change.idxmax())}"
    return f"{times}: {speedup}"


def provenance(trace: Trace) -> str:
    """Where the figures come from. A recording always says that it is one."""
    hardware = " + ".join(dict.fromkeys(f"{each.name} ({each.driver})" for each in trace.devices))
    how = f"Recorded {trace.machine.get('date', 'earlier')}" if trace.recorded else "Measured"
    return f"{how} on {hardware}" if hardware else f"{how}, with no device command"
