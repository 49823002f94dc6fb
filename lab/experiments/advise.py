"""Trying the fixes that `explain` proposes, and timing them against the plan as it was given."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import Any, Unpack

from lab.engine.run import plan_for
from lab.experiments.noise import LoadWatch, noisy
from lab.experiments.scratch import Scratch, warm_run
from lab.jobs.work import Work, afresh
from lab.records.errors import LabError, message_of
from lab.records.finding import Finding, Findings
from lab.records.plan import Plan, PlanKeywords, takes_a_plan
from lab.records.units import format_seconds, whole_number
from lab.results.run import Run, run

_DEFAULTS = {"policy": "auto", "share": None, "chunks": None, "transfer": "auto", "depth": None}
_MOST_FIXES = 3  # to try at each step
_SETS_OF_COPIES = 3  # where arrays happen to lie, and what auto settles on, differ between them
_BURST, _BURST_SECONDS = 3, 0.15  # a sample is the median of that many runs, if they are quick
_REPEATS = 12
_LEAST_GAIN = 0.03  # of a run
_LEAST_WINS = 0.8  # of the rounds: by chance alone, 10 of 12 are won one time in fifty
_DRIFT = 2  # a machine varies about twice as much over a minute as it does from round to round


class Advice(Findings):
    """Findings whose fixes were run and timed. Each fix is laid over the plan as it was given.

    run: a typical run of that plan.
    dropped: the findings whose fixes did not help.
    """

    def __init__(
        self,
        helped: Iterable[Finding],
        dropped: Iterable[Finding],
        run: Run,
        caveats: Iterable[str],
    ) -> None:
        self.run, self.dropped = run, list(dropped)
        said = [
            f"The plan as given takes {format_seconds(run.wall)}.",
            *caveats,
            *(f"Tried, and dropped: {each.fix_text}. {each.text}" for each in self.dropped),
        ]
        nothing = "No fix made it faster." if self.dropped else "The lab has no fix to try on it."
        super().__init__(helped, said, nothing)


class _Bench:
    """The work under several plans, each warm, on copies of its arrays."""

    def __init__(self, work: Work, keywords: Mapping[str, Any]) -> None:
        self._work, self._keywords = work, keywords
        self._scratches: dict[bool, Scratch] = {}
        self._subjects: dict[str, Work] = {}

    def plan(self, fix: Mapping[str, Any]) -> Plan:
        return plan_for(self._work, {**self._keywords, **fix})

    def sample(self, fix: Mapping[str, Any]) -> Run:
        plan = self.plan(fix)
        # A pageable copy of an array that another plan has pinned runs at a pinned one's speed.
        if (is_pageable := plan.transfer == "copy") not in self._scratches:
            self._scratches[is_pageable] = Scratch(self._work)
        scratch, runs = self._scratches[is_pageable], list[Run]()
        if (subject := self._subjects.get(repr(fix))) is None:
            subject = self._subjects[repr(fix)] = afresh(scratch.work)
            warm_run(subject, plan, scratch.restore)
        while len(runs) < _BURST and sum(each.wall for each in runs) < _BURST_SECONDS:
            scratch.restore()
            runs.append(run(subject, **{**self._keywords, **fix}))
        return _typical(runs)


@takes_a_plan
def advise(
    job: Work,
    steps: int = 3,
    repeats: int | None = None,
    *,
    plan: Plan | None = None,
    **keywords: Unpack[PlanKeywords],
) -> Advice:
    """Try the fixes that `explain` proposes, on copies, and report what each really saves.

    steps: how many times at most to go on from the best fix so far to the fixes of that run.
    repeats: timings of each fix, interleaved with those of the plan as given. By default 12, or 6
        if that plan is slow.
    """
    steps = whole_number(steps, "steps", least=1)
    repeats = None if repeats is None else whole_number(repeats, "repeats", least=3)
    watch, dropped, bench = LoadWatch(), list[Finding](), _Bench(job, keywords)
    first = bench.sample({})
    candidates = list(_search(bench, first, steps, dropped))
    del bench  # and its copies
    repeats = repeats or (_REPEATS if first.wall < _BURST_SECONDS else _REPEATS // 2)
    given, *fixed = _race(job, keywords, [{}, *(each.fix for each in candidates)], repeats)
    helped = []
    for finding, runs in zip(candidates, fixed, strict=True):
        if _is_faster(runs, given):
            helped.append(_measured(finding, given, runs))
        else:
            text = (
                f"It took {format_seconds(_typical(runs).wall)}, and was quicker in "
                f"{_wins(runs, given)} of {len(given)} rounds."
            )
            dropped.append(replace(finding, text=text))
    typical = _typical(given)
    caveats = [*watch.caveats(), *noisy({"the plan as given": [each.wall for each in given]})]
    return Advice(helped, dropped, typical, [*typical.explain().caveats, *caveats])


def _search(bench: _Bench, best: Run, steps: int, failed: list[Finding]) -> Iterator[Finding]:
    """The findings that are worth a proper timing, each with all the fixes that lead up to it."""
    so_far, seen = Finding("", 0, ""), [best.plan]
    for step in range(steps):
        proposed = [each for each in best.explain() if each.fix][:_MOST_FIXES]
        tried = []
        for each in [*proposed, *([] if step else [_back_to_defaults(best.plan)])]:
            text = f"{so_far.text} After that: {each.text}" if step else each.text
            each = Finding(so_far.cause or each.cause, 0, text, so_far.fix | each.fix)
            try:
                if (plan := bench.plan(each.fix)) not in seen:
                    seen.append(plan)
                    tried.append((bench.sample(each.fix), each))
            except LabError as error:
                failed.append(replace(each, text=f"It failed: {message_of(error)}"))
        better = [pair for pair in tried if pair[0].wall < (1 - _LEAST_GAIN) * best.wall]
        yield from (finding for _, finding in (better if step else tried))
        if not better:
            return
        best, so_far = min(better, key=lambda pair: pair[0].wall)


def _back_to_defaults(plan: Plan) -> Finding:
    """The model cannot foresee all that auto would find by trying, so that is always tried."""
    fix = _DEFAULTS | ({"how": "ahead"} if plan.how in ("wait", "roundtrip") else {})
    fix = {name: value for name, value in fix.items() if getattr(plan, name) != value}
    return Finding("plan", 0, "Leave these choices to the lab.", fix)


def _race(
    job: Work, keywords: Mapping[str, Any], fixes: Sequence[Mapping[str, Any]], repeats: int
) -> list[list[Run]]:
    """For each fix, a run from each round. Each round is in a new order."""
    samples: list[list[Run]] = [[] for _ in fixes]
    shuffled, rounds = random.Random(0).sample, repeats if fixes[1:] else 1
    for number in range(rounds):
        if number % -(-repeats // _SETS_OF_COPIES) == 0:
            bench = _Bench(job, keywords)
        for place in shuffled(range(len(fixes)), len(fixes)):
            samples[place].append(bench.sample(fixes[place]))
    return samples


def _wins(fixed: Sequence[Run], given: Sequence[Run]) -> int:
    return sum(one.wall < other.wall for one, other in zip(fixed, given, strict=True))


def _is_faster(fixed: Sequence[Run], given: Sequence[Run]) -> bool:
    after, before = (median(each.wall for each in runs) for runs in (fixed, given))
    return _wins(fixed, given) >= _LEAST_WINS * len(given) and after < (1 - _LEAST_GAIN) * before


def _measured(finding: Finding, given: Sequence[Run], fixed: Sequence[Run]) -> Finding:
    """The interval is where a later measurement should fall, and so is wider than the rounds."""
    wall = median(each.wall for each in given)
    seconds, margin = wall - median(each.wall for each in fixed), _LEAST_GAIN * wall
    rounds = sorted(one.wall - other.wall for one, other in zip(given, fixed, strict=True))
    extreme = len(rounds) // 10
    low = seconds - _DRIFT * max(seconds - rounds[extreme], margin)
    high = seconds + _DRIFT * max(rounds[-1 - extreme] - seconds, margin)
    return replace(finding, seconds=seconds, basis="measured", low=low, high=high)


def _typical(runs: Sequence[Run]) -> Run:
    return sorted(runs, key=lambda each: each.wall)[(len(runs) - 1) // 2]
