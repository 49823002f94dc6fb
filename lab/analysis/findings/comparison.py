"""What the runs of each device alone add to the findings of their run together."""

from collections.abc import Iterable, Iterator, Sequence

from lab.analysis.breakdown import doubts
from lab.analysis.findings.evidence import LEAST_FRACTION
from lab.analysis.findings.explain import explain
from lab.analysis.findings.plans import only
from lab.analysis.losses import contenders, ideal_seconds, losses
from lab.records.finding import Finding, Findings
from lab.records.trace import Trace
from lab.records.units import format_seconds

_LEAST_GAIN = 0.05


def explain_comparison(
    alone: Sequence[Trace], together: Trace, caveats: Iterable[str] = ()
) -> Findings:
    found = explain(together)
    verdicts = list(_verdicts(alone, together)) if len(alone) > 1 else []
    kept = list(found)
    if measured := next((each for each in verdicts if each.fix), None):
        # The model's guess at one device gives way, unless its fix goes further.
        kept = [f for f in found if f.cause != "no-gain" or f.seconds > 1.2 * measured.seconds]
        if measured.cause == "no-gain":
            kept = [f for f in kept if f.cause != "imbalance" or f.seconds > 1.2 * measured.seconds]
    return Findings([*verdicts, *kept], [*found.caveats, *caveats], found.nothing)


def _verdicts(alone: Sequence[Trace], together: Trace) -> Iterator[Finding]:
    best = min(range(len(alone)), key=lambda device: alone[device].wall)
    label, seconds = together.devices[best].label, alone[best].wall
    excess, gain = together.wall - seconds, seconds / ideal_seconds(alone) - 1
    fix = only(together, best) if together.plan else {}
    is_blind = any(each.is_fatal for trace in (*alone, together) for each in doubts(trace))
    lost = losses(alone, together)
    slowed = contenders(lost[lost > 0])
    times = f"{label} alone takes {format_seconds(seconds)}"
    if gain < _LEAST_GAIN:
        others = " and ".join(each.label for each in together.devices if each.label != label)
        text = f"{times}, and {others} cannot add more than {gain:.1%} to its speed. Use it alone."
        if excess > 0:
            yield Finding("no-gain", excess, text, fix, "measured")
    elif slowed.sum() > max(lost.sum() / 2, 0) and not is_blind:
        each = ", ".join(f"{who} by {format_seconds(delay)}" for who, delay in slowed.items())
        text = (
            "The same work ran slower beside the other devices than alone, which delayed the run: "
            f"{each}. They share memory, caches or cores."
        )
        if excess > 0:
            yield Finding("contention", excess, f"{text} {times}. Use it alone.", fix, "measured")
        elif slowed.sum() >= LEAST_FRACTION * together.wall:
            text += " No plan can win that back."
            yield Finding("contention", float(slowed.sum()), text, basis="at most")
    elif excess > _LEAST_GAIN * together.wall:
        text = (
            f"{times}, so under this plan the devices together are {together.wall / seconds:.3g}× "
            "slower. Use it alone."
        )
        yield Finding("no-gain", excess, text, fix, "measured")
