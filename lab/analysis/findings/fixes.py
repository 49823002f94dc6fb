"""Choosing among the changes to a plan: one at a time, and together where that saves more."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from lab.analysis.findings.evidence import LEAST_FRACTION, Evidence
from lab.analysis.findings.marks import marks_of_causes
from lab.analysis.findings.plans import Change, PlanRules
from lab.analysis.model.model import Fix, Model
from lab.records.finding import Finding

_WORTH_A_KEYWORD = 0.05  # of the time that would be left
_DOUBT = 0.125  # of a saving: if its two simulations are further from their mean, it is not known
_RIVAL = 0.8  # of the best saving
_MOST_SPLITS = 2


def plan_findings(evidence: Evidence, model: Model) -> list[Finding]:
    """The changes to the plan that are worth making."""

    def saving(each: Change | Finding) -> float:
        return model.saved_by_fix(each.fix).middle

    rules = PlanRules(evidence, model)
    steps = _all_together(model, rules)
    ranked = sorted(steps, key=saving, reverse=True)
    changes = sorted([*rules.settings(), *rules.splits({})], key=saving, reverse=True)
    if len(steps) > 1:
        text, is_safe = " ".join(step.text for step in ranked), all(step.is_safe for step in steps)
        whole = Change(
            ranked[0].cause, text, _joined(steps), is_safe, tuple(e.cause for e in steps)
        )
        is_needed = saving(whole) - saving(changes[0]) > LEAST_FRACTION * (
            model.warm - saving(whole)
        )
        if is_needed or any(step.is_safe for step in ranked[1:]):
            # While a safe change is left undone, it distorts what any other would do.
            is_distorted = any(step.is_safe for step in steps)
            changes = [whole, *(each for each in changes if each.is_safe or not is_distorted)]

    found: list[Finding] = []
    for change in changes:
        is_new = all(change.cause != each.cause and change.fix != each.fix for each in found)
        # A lesser change would only lead away from the best one, unless it is a safe part of it.
        is_part = change.is_safe and change in steps
        if is_new and (not found or is_part or saving(change) > _RIVAL * saving(found[0])):
            causes = {change.cause, *change.also}
            found += [
                replace(e, marks=marks_of_causes(evidence, causes)) for e in _priced(model, change)
            ]
    return [replace(each, seconds=min(each.seconds, found[0].seconds)) for each in found]


def _priced(model: Model, change: Change) -> Iterator[Finding]:
    saving, worthwhile = model.saved_by_fix(change.fix), LEAST_FRACTION * model.warm
    if (saving.middle if change.is_safe else saving.least) < worthwhile:
        return
    cause, text, fix, *_ = change
    if saving.most - saving.middle <= _DOUBT * max(saving.middle, model.warm / 4):
        yield Finding(cause, saving.middle, text, dict(fix), "modelled")
    else:
        yield Finding(cause, saving.most, text, dict(fix), "at most")


def _all_together(model: Model, rules: PlanRules) -> list[Change]:
    """Every setting put right and then the best split, less any step that adds next to nothing."""

    def left(steps: Sequence[Change]) -> float:
        return model.warm - model.saved_by_fix(_joined(steps)).middle

    steps = rules.settings()
    for _ in range(_MOST_SPLITS):
        longer = [[*steps, change] for change in rules.splits(_joined(steps))]
        steps = min([steps, *longer], key=left)
    target = left(steps) * (1 + _WORTH_A_KEYWORD)
    # Small pageable copies look quicker than large ones will be: a driver copies them unseen.
    hides_copies = any(
        d.is_blocking and d.record.kind != "cpu" for d in model.rates.devices.values()
    )
    for step in list(steps):
        shorter = [each for each in steps if each is not step]
        is_recut = step.cause == "transfer" and any("chunks" in each.fix for each in shorter)
        if left(shorter) <= target and not (is_recut and hides_copies):
            steps = shorter
    return steps


def _joined(steps: Sequence[Change]) -> Fix:
    return {name: value for step in steps for name, value in step.fix.items()}
