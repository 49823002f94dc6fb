"""Applying the rules, and ranking what they find."""

from collections.abc import Iterator

from lab.analysis.breakdown import doubts
from lab.analysis.findings import kernels, teamwork, transfers
from lab.analysis.findings.evidence import LEAST_FRACTION, Evidence, Proposal, where
from lab.analysis.findings.fixes import plan_findings
from lab.analysis.findings.marks import marks_of_proposal
from lab.analysis.findings.startup import Startup, repeated
from lab.analysis.model.model import Model
from lab.records.finding import NOTHING_TO_NAME, Finding, Findings
from lab.records.trace import OVERLAPPED, Trace

_LEAST_SECONDS = 100e-6  # less is the noise of a thread waking
_NOTHING_ELSE = "Apart from start-up, nothing that the lab can name would save a tenth of the rest."
_ABOUT_GAPS = ("host", "launch", "serialized", "no-overlap", "imbalance")
_NO_GAPS = "Unknown: whether gaps or overlap matter. To see that, capture it without jobs."


def explain(trace: Trace) -> Findings:
    doubted, evidence = doubts(trace), Evidence(trace)
    caveats, is_blind = [each.text for each in doubted], any(each.is_fatal for each in doubted)
    caveats += [_NO_GAPS] * trace.is_disturbed + [OVERLAPPED] * trace.has_overlapped
    startup = Startup(evidence, trusts_devices=not is_blind)
    if is_blind:  # the host's own clock still shows what its start-up took
        is_long = _matters(startup.periods.seconds, trace.wall)
        once = [startup.finding(startup.periods.seconds)] if is_long else []
        return Findings(once, caveats, "")

    model = Model(trace, startup.periods)
    has_plan = bool(trace.plan and trace.chunks) and not trace.is_window and trace.spans.valid.all()
    has_plan = has_plan and bool(model.rates.devices)
    found = plan_findings(evidence, model) if has_plan else []
    # What a program does after its last command is no part of its work with the devices.
    ending = (trace.wall - evidence.commands.end.max()) * (
        evidence.is_program and not trace.is_cell
    )
    steady = model.warm - ending
    found = [each for each in found if each.seconds >= _LEAST_SECONDS]
    for proposal in _proposals(evidence, startup, has_plan, bool(found)):
        cause, text, edit, yields_to, about = proposal
        if trace.is_disturbed and cause in _ABOUT_GAPS:
            continue
        explained = sum(each.seconds for each in found if each.cause in yields_to)
        seconds = model.saved_by_edit(edit) if explained < steady / 2 else 0.0
        if _matters(seconds, steady) and explained < seconds / 2:
            if about is None:
                about = trace.spans.loc[[] if edit.scaled is None else edit.scaled.index]
            marks = marks_of_proposal(evidence, proposal)
            found.append(Finding(cause, seconds, text + where(about), basis="at most", marks=marks))
    hot = "" if found else kernels.hottest(evidence, steady)
    if _matters(trace.wall - model.warm, trace.wall):
        found.append(startup.finding(trace.wall - model.warm))
        return Findings(found, caveats, _NOTHING_ELSE + hot)
    return Findings(found, caveats, NOTHING_TO_NAME + hot)


def _proposals(
    evidence: Evidence, startup: Startup, has_plan: bool, has_fixes: bool
) -> Iterator[Proposal]:
    """Specific causes come before the general ones that yield to them."""
    yield from transfers.merge(evidence)
    if evidence.is_program:
        yield from transfers.roundtrip(evidence)
        yield from transfers.reupload(evidence)
        yield from kernels.fuse(evidence)
        yield from repeated(evidence, startup)
    if has_fixes:  # the plan comes first, and what remains will show after it is fixed
        return
    yield from teamwork.serialized(evidence)
    if evidence.trace.work.kind != "list":
        yield from kernels.underfilled(evidence)
    if not has_plan:
        yield from transfers.no_overlap(evidence)
        yield from teamwork.imbalance(evidence)
        yield from teamwork.starved(evidence, startup.periods)
    if not has_plan or evidence.trace.work.kind == "chain":
        yield from teamwork.launch(evidence)
    yield from transfers.transfer(evidence)


def _matters(seconds: float, wall: float) -> bool:
    return seconds >= max(LEAST_FRACTION * wall, _LEAST_SECONDS)
