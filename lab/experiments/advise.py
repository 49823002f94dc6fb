"""Trying the fixes that `explain` proposes, and timing them against the plan as it was given."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Unpack

from lab.analysis.verdict import MARGIN, Speedup, Timing, median_run
from lab.engine.run import plan_for
from lab.experiments.bench import Bench
from lab.experiments.measuring import Budget, Candidate, LoadWatch, measure, noisy
from lab.jobs.work import Work
from lab.records import progress
from lab.records.errors import LabError, message_of
from lab.records.finding import Finding, Findings
from lab.records.plan import Plan, PlanKeywords, takes_a_plan
from lab.records.units import format_seconds, whole_number
from lab.results.run import Run

_DEFAULTS = {"policy": "auto", "share": None, "chunks": None, "transfer": "auto", "depth": None}
_MOST_FIXES = 3  # to try at each step
_GLANCE, _BUDGET = Budget(0.05, fewest=1, most=3), Budget(0.8, most=60)
_DRIFT = 2  # a machine varies about twice as much over a minute as it does from round to round


class Advice(Findings):
    """Findings whose fixes were run and timed. Each fix is laid over the plan as it was given.

    run: a typical run of that plan.
    dropped: the findings whose fixes were not shown to help.
    """

    def __init__(
        self,
        helped: Iterable[Finding],
        dropped: Iterable[Finding],
        run: Run,
        caveats: Iterable[str],
        nothing: str,
    ) -> None:
        self.run, self.dropped = run, list(dropped)
        said = [
            f"The plan as given takes {format_seconds(run.wall)}.",
            *caveats,
            *(f"Tried, and dropped: {each.fix_text}. {each.text}" for each in self.dropped),
        ]
        super().__init__(helped, said, nothing)


class _Tried(Candidate):
    """The work under one plan. `runs` are those that its samples are of."""

    def __init__(self, bench: Bench, keywords: Mapping[str, Any], finding: Finding) -> None:
        super().__init__(finding.fix_text or "the plan as given", self._timed)
        self._bench, self.finding, self.runs = bench, finding, list[Run]()
        self.plan = plan_for(bench.given, {**keywords, **finding.fix})

    @property
    def typical(self) -> Run:
        return median_run(self.runs)

    def _timed(self) -> float:
        self.runs.append(self._bench.run(self.plan))
        return self.runs[-1].wall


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
    repeats: timings of each fix, interleaved with those of the plan as given. By default, until
        the verdict is clear.
    """
    steps = whole_number(steps, "steps", least=1)
    repeats = None if repeats is None else whole_number(repeats, "repeats", least=3)
    watch, dropped, bench = LoadWatch(), list[Finding](), Bench(job)
    with progress.shown("advise"):
        measure([given := _Tried(bench, keywords, Finding("", 0, ""))], _GLANCE)
        # They are timed afresh: what was chosen for being quick may have been lucky.
        fixes = [
            _Tried(bench, keywords, f) for f in _search(bench, keywords, given, steps, dropped)
        ]
        if fixes:
            given = _Tried(bench, keywords, given.finding)
            measure([given, *fixes], _BUDGET._replace(repeats=repeats), baseline=given)
    helped, nothing = [], "The lab has no fix to try on it."
    verdicts = {each: Speedup.of(given.samples, each.samples) for each in fixes}
    for each, speedup in verdicts.items():
        if speedup.is_faster:
            helped.append(
                _with_saving(each.finding, *map(Timing.of, (given.samples, each.samples)))
            )
        else:
            text = f"It took {format_seconds(each.typical.wall)}, which is {speedup}."
            dropped.append(replace(each.finding, text=text))
    if any(speedup.is_unknown for speedup in verdicts.values()):
        nothing = "It is not known whether a fix helps. More repeats= may tell."
    elif dropped:
        nothing = "No fix made it faster."
    caveats = [
        *given.typical.explain().caveats,
        *watch.caveats(),
        *noisy({given.name: given.samples}),
    ]
    return Advice(helped, dropped, given.typical, caveats, nothing)


def _search(
    bench: Bench, keywords: Mapping[str, Any], best: _Tried, steps: int, failed: list[Finding]
) -> Iterator[Finding]:
    """The findings that are worth a proper timing, each with all the fixes that lead up to it."""
    seen = [best.plan]
    for step in range(steps):
        progress.tell("looking for fixes")
        so_far, tried = best.finding, []
        proposed = [each for each in best.typical.explain() if each.fix][:_MOST_FIXES]
        for each in [*proposed, *([] if step else [_back_to_defaults(best.plan)])]:
            text = f"{so_far.text} After that: {each.text}" if step else each.text
            each = Finding(so_far.cause or each.cause, 0, text, so_far.fix | each.fix)
            try:
                if (candidate := _Tried(bench, keywords, each)).plan not in seen:
                    seen.append(candidate.plan)
                    measure([candidate], _GLANCE)
                    tried.append(candidate)
            except LabError as error:
                failed.append(replace(each, text=f"It failed: {message_of(error)}"))
        better = [each for each in tried if each.typical.wall * (1 + MARGIN) < best.typical.wall]
        yield from (each.finding for each in (better if step else tried))
        if not better:
            return
        best = min(better, key=lambda each: each.typical.wall)


def _back_to_defaults(plan: Plan) -> Finding:
    """The model cannot foresee all that auto would find by trying, so that is always tried."""
    fix = _DEFAULTS | ({"how": "ahead"} if plan.how in ("wait", "roundtrip") else {})
    fix = {name: value for name, value in fix.items() if getattr(plan, name) != value}
    return Finding("plan", 0, "Leave these choices to the lab.", fix)


def _with_saving(finding: Finding, given: Timing, fixed: Timing) -> Finding:
    """The interval is where a later measurement should fall, and so is wider than this one's."""
    seconds, least = given.median - fixed.median, MARGIN * given.median
    low = seconds - max(_DRIFT * (seconds - (given.low - fixed.high)), least)
    high = seconds + max(_DRIFT * (given.high - fixed.low - seconds), least)
    return replace(finding, seconds=seconds, basis="measured", low=low, high=high)
