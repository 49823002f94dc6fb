"""Findings about how several devices, or queues, work together."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lab.analysis.breakdown import busy_seconds
from lab.analysis.findings.evidence import LEAST_FRACTION, TO_AUTO, Evidence
from lab.analysis.losses import contenders, ideal_seconds, losses
from lab.records.finding import Finding
from lab.records.trace import NO_CHUNK, Trace
from lab.records.units import format_seconds

_LEAST_GAIN = 0.05


def serialized(evidence: Evidence) -> Iterator[Finding]:
    """Devices if there are several, else the queues of the one."""
    commands = pd.concat(_racing(evidence).values()).sort_values("start")
    by_device = len(evidence.devices) > 1
    commands = commands if by_device else commands[commands.kind == "kernel"]
    busy = {
        who: busy_seconds(own) for who, own in commands.groupby("device" if by_device else "lane")
    }
    if len(busy) < 2:
        return
    union, longest, total = busy_seconds(commands), max(busy.values()), sum(busy.values())
    overlapped = total - union > 0.25 * (total - longest)
    mostly_idle = union < (commands.end.max() - commands.start.min()) / 2
    lopsided = union - longest < LEAST_FRACTION * union
    if overlapped or mostly_idle or lopsided:
        return
    # The lab never waits for one device before it feeds another, so gaps there are the host's.
    unfed = (evidence.seconds(device, "host") for device in evidence.devices)
    if evidence.plan and sum(unfed) > union - longest:
        return
    # A device that waits for a compile or a hook is not waiting for its turn.
    held_up = evidence.host[(evidence.host.lane == "driver") | (evidence.host.kind == "hook")]
    for device in evidence.devices:
        others = commands[commands.device != device]
        evidence.claim_within(device, ["host", "launch"], others.start, others.end)
    evidence.claim_all("imbalance")
    names = [evidence.label(who) if by_device else who for who in busy]
    named = " and ".join(names if len(names) <= 4 else [*names[:4], "others"])
    caveat = "" if by_device else " One device overlaps kernels only while it has room for both."
    yield Finding(
        "serialized",
        union - longest - busy_seconds(held_up),
        f"{named} took turns: they were busy for {format_seconds(total)} in all, and at once for "
        f"{format_seconds(max(total - union, 0))}. If their work is independent, enqueue and flush "
        f"on each before you wait for any.{caveat}",
        evidence.fix(**TO_AUTO) if evidence.plan.get("policy") != "auto" else {},
    )


def imbalance(evidence: Evidence) -> Iterator[Finding]:
    idle = evidence.claim_all("imbalance")
    if not any(idle.values()):
        return
    racing = _racing(evidence)
    # When each would have been done, had it not waited for another between a chain's steps.
    finish = max(own.end.max() for own in racing.values())
    done = {d: min(own.end.max(), finish - idle.get(d, 0)) for d, own in racing.items()}
    took = {d: done[d] - own.start.min() for d, own in racing.items()}
    if not all(seconds > 0 for seconds in took.values()):
        return
    records = [evidence.trace.devices[device] for device in took]
    # Equal devices differ by their work. Of unequal ones, the work must be taken to be even.
    are_equal = len({(record.name, record.kind, record.driver) for record in records}) == 1
    rates = {d: 1.0 if are_equal else evidence.shares[d] / took[d] for d in took}
    work = sum(rates[device] * took[device] for device in took)
    first, last = max(idle, key=idle.__getitem__), max(done, key=done.__getitem__)
    fastest = max(rates, key=rates.__getitem__)
    gain = sum(rates.values()) / rates[fastest] - 1
    if gain < _LEAST_GAIN:
        saving = took[last] - work / rates[fastest]
        yield _no_gain(evidence.trace, fastest, gain, saving)
        return
    # A compile that held one device up is a finding of its own.
    saving = min(took[last] - work / sum(rates.values()), idle[first])
    is_auto = evidence.plan.get("policy") == "auto"
    if not is_auto or saving > evidence.trace.wall / 5:
        advice = "auto corrects this as it learns." if is_auto else "Give it more of the work."
        yield Finding(
            "imbalance",
            saving,
            f"{evidence.label(first)} waited {format_seconds(idle[first])} for "
            f"{evidence.label(last)}. {advice}",
            {} if is_auto else evidence.fix(**TO_AUTO),
        )


def compared(alone: Sequence[Trace], together: Trace, is_explained: bool) -> Iterator[Finding]:
    best = min(range(len(alone)), key=lambda device: alone[device].wall)
    excess = together.wall - alone[best].wall
    gain = alone[best].wall / ideal_seconds(alone) - 1
    if gain < _LEAST_GAIN:
        yield _no_gain(together, best, gain, max(excess, 0))
        return
    lost = losses(alone, together)
    slowed = contenders(lost[lost > 0])
    label = together.devices[best].label
    if slowed.sum() > max(lost.sum() / 2, 0):
        each = ", ".join(f"{who} by {format_seconds(seconds)}" for who, seconds in slowed.items())
        verdict = f"{label} alone is faster." if excess > 0 else "No plan can win that back."
        yield Finding(
            "contention",
            excess if excess > 0 else float(slowed.sum()),
            f"The same work ran slower beside the other devices than alone, which delayed the run: "
            f"{each}. They share memory, caches or cores. {verdict}",
            _only(together, best) if excess > 0 else {},
        )
    elif excess > 0 and not is_explained:
        yield Finding(
            "no-gain",
            excess,
            f"The job is too small: {label} alone takes {format_seconds(alone[best].wall)}, and "
            "running a second device costs more than the half of that which it could save.",
            _only(together, best),
        )


def _no_gain(trace: Trace, best: int, gain: float, saving: float) -> Finding:
    label = trace.devices[best].label
    others = " and ".join(each.label for each in trace.devices if each.label != label)
    text = f"{others} cannot add more than {gain:.1%} to the speed of {label}. Use {label} alone."
    return Finding("no-gain", saving, text, _only(trace, best) if trace.plan else {})


def _only(trace: Trace, device: int) -> dict[str, Any]:
    """By its kind or name if that is sure to pick it, since then any policy stays as it is."""
    record, others = trace.devices[device], [d for i, d in enumerate(trace.devices) if i != device]
    if all(other.kind != record.kind for other in others) and record.kind == "gpu":
        return {"devices": "gpu" if "+" in record.name else record.name, "share": None}
    share = tuple(float(index == device) for index in range(len(trace.devices)))
    return {"policy": "static", "share": share}


def _racing(evidence: Evidence) -> dict[int, pd.DataFrame]:
    """Reading back for a merge comes after the race between the devices."""
    return {
        device: own[own.chunk != NO_CHUNK] if (own.chunk != NO_CHUNK).any() else own
        for device, own in evidence.commands.items()
    }
