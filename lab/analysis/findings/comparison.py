"""What the runs of each device alone add to the findings of their run together."""

from collections.abc import Iterable, Iterator, Sequence

from lab.analysis.breakdown import doubts
from lab.analysis.findings.evidence import LEAST_FRACTION
from lab.analysis.findings.explain import explain
from lab.analysis.findings.plans import only
from lab.analysis.losses import ideal_seconds, losses_of
from lab.analysis.verdict import MARGIN, Speedup
from lab.records.finding import Finding, Findings
from lab.records.trace import Trace
from lab.records.units import format_seconds


def explain_comparison(
    alone: Sequence[Trace], together: Trace, speedup: Speedup, caveats: Iterable[str] = ()
) -> Findings:
    """`speedup` is the verdict on the runs together, against those of the best device."""
    found, has_rivals = explain(together), len(alone) > 1
    caveats, kept = [*found.caveats, *caveats], list(found)
    # A plan that used one device is no rival of that device.
    if speedup.is_unknown and len({chunk.device for chunk in together.chunks}) > 1:
        caveats.insert(0, f"Unknown: together is {speedup.than('the best device alone')}.")
        return Findings([each for each in kept if each.cause != "no-gain"], caveats, "")
    measured = list(_measured(alone, together, speedup)) if has_rivals else []
    if best := next((each for each in measured if each.fix), None):
        # The model's guess at one device gives way, unless its fix goes further.
        kept = [f for f in found if f.cause != "no-gain" or f.seconds > 1.2 * best.seconds]
        if best.cause == "no-gain":
            kept = [f for f in kept if f.cause != "imbalance" or f.seconds > 1.2 * best.seconds]
    return Findings([*measured, *kept], caveats, found.nothing)


def _measured(alone: Sequence[Trace], together: Trace, speedup: Speedup) -> Iterator[Finding]:
    best = min(range(len(alone)), key=lambda device: alone[device].wall)
    label, seconds = together.devices[best].label, alone[best].wall
    excess, gain = together.wall - seconds, seconds / ideal_seconds(alone) - 1
    fix = only(together, best) if together.plan else {}
    is_blind = any(each.is_fatal for trace in (*alone, together) for each in doubts(trace))
    lost = losses_of(alone, together)
    slowed = lost.contention[lost.contention > 0].sort_values(ascending=False)
    times = f"{label} alone takes {format_seconds(seconds)}"
    if gain < MARGIN:
        others = " and ".join(each.label for each in together.devices if each.label != label)
        text = f"{times}, and {others} cannot add more than {gain:.1%} to its speed. Use it alone."
        if speedup.is_slower:
            yield Finding("no-gain", excess, text, fix, "measured")
    elif slowed.sum() > max(lost.table.sum() / 2, 0) and not is_blind:
        each = ", ".join(f"{who} by {format_seconds(delay)}" for who, delay in slowed.items())
        text = (
            "The same work ran slower beside the other devices than alone, which delayed the run: "
            f"{each}. They share memory, caches or cores."
        )
        if speedup.is_slower:
            yield Finding("contention", excess, f"{text} {times}. Use it alone.", fix, "measured")
        elif slowed.sum() >= LEAST_FRACTION * together.wall:
            text += " No plan can win that back."
            yield Finding("contention", float(slowed.sum()), text, basis="at most")
    elif speedup.is_slower:
        text = f"{times}, so under this plan the devices together are {speedup}. Use it alone."
        yield Finding("no-gain", excess, text, fix, "measured")
