"""Applying the rules, and ranking what they find."""

from collections.abc import Iterable, Sequence

from lab.analysis.findings import host, overlap, teamwork, transfers
from lab.analysis.findings.evidence import LEAST_FRACTION, Evidence
from lab.records.finding import Finding, Findings
from lab.records.trace import Trace

_LEAST_SECONDS = 0.5e-3  # less is the noise of a thread waking
_PAID_ONCE = ("setup", "build")

# Specific causes come before the general ones that would otherwise take their time.
_RULES = (
    host.setup, host.build, transfers.merge, host.hook, transfers.roundtrip, teamwork.serialized,
    host.starved, host.launch, overlap.no_overlap, transfers.transfer, teamwork.imbalance,
)  # fmt: skip


def explain(trace: Trace) -> Findings:
    evidence = Evidence(trace)
    found = [finding for rule in _RULES if evidence.devices for finding in rule(evidence)]
    # What is paid once must not hide what is paid every time.
    warm = trace.wall - sum(each.seconds for each in found if each.cause in _PAID_ONCE)
    return _ranked(
        each for each in found if _matters(each, trace.wall if each.cause in _PAID_ONCE else warm)
    )


def explain_comparison(alone: Sequence[Trace], together: Trace) -> Findings:
    """With each device's time alone, what a second one adds is measured and not inferred."""
    found = [each for each in explain(together) if each.cause != "no-gain"]
    if len(alone) > 1:
        verdicts = list(teamwork.compared(alone, together, is_explained=bool(found)))
        if any(each.cause == "no-gain" for each in verdicts):
            found = [each for each in found if each.cause != "imbalance"]
        found += [each for each in verdicts if each.fix or _matters(each, together.wall)]
    return _ranked(found)


def _matters(finding: Finding, wall: float) -> bool:
    return finding.seconds >= max(LEAST_FRACTION * wall, _LEAST_SECONDS)


def _ranked(findings: Iterable[Finding]) -> Findings:
    return Findings(sorted(findings, key=lambda finding: -finding.seconds))
