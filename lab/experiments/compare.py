"""Each device alone, then together, and why the two differ."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from lab.analysis.breakdown import doubts
from lab.analysis.findings.comparison import explain_comparison
from lab.analysis.headlines import comparison_headline, provenance
from lab.analysis.losses import Losses, ideal_seconds, losses_of, work_fractions
from lab.analysis.verdict import Speedup, median_run
from lab.devices import selectors
from lab.devices.pool import WorkerPool
from lab.devices.threads import finish_background
from lab.engine.request import RunOptions
from lab.engine.run import plan_for, refuse_beforehand, run_work
from lab.experiments.bench import Bench
from lab.experiments.measuring import FAR_SLOWER, Budget, Candidate, LoadWatch, measure, noisy
from lab.jobs.job import Job
from lab.jobs.work import Work, afresh
from lab.records import progress
from lab.records.errors import LabError
from lab.records.finding import Findings
from lab.records.plan import Plan, PlanKeywords, takes_a_plan
from lab.records.trace import Trace, model_of
from lab.records.units import format_seconds, whole_number
from lab.results.display import Caption, Shown
from lab.results.run import Run
from lab.results.text import in_time_units, seconds_table

_SUSPICIOUS = 1.05  # an efficiency above it needs a word
_BUDGET, _COLD_RUNS = Budget(0.5, most=40), 3
_SMALLEST_PART, _LARGEST_PART, _PART_SECONDS = 1 / 512, 1 / 8, 0.15


class Estimate(Run):
    """A run of a part of the range, whose times are scaled up to the whole."""

    def __init__(self, run: Run) -> None:
        super().__init__(run._recording, run.plan)
        chunks, self._run = self._recording.timed_chunks(), run
        self.part = sum(chunk.size for chunk in chunks) / self._recording.total
        busy = min(sum(chunk.seconds for chunk in chunks) / run.wall, 1) or 1
        self._factor = 1 + busy * (1 / self.part - 1)

    @property
    def wall(self) -> float:
        return self._run.wall * self._factor

    @property
    def method(self) -> str:
        return f"was timed on {100 * self.part:.2g}% of the range, and its times are scaled up"

    @cached_property
    def trace(self) -> Trace:
        trace, factor = self._run.trace, self._factor
        times = {key: trace.spans[key] * factor for key in ("queued", "submit", "start", "end")}
        spans = trace.spans.assign(**times, bytes=(trace.spans.bytes / self.part).astype(int))
        chunks = tuple(
            each._replace(size=round(each.size / self.part), seconds=each.seconds * factor)
            for each in trace.chunks
        )
        notes = (f"this is an estimate: it {self.method}", *trace.notes)
        return replace(trace, wall=self.wall, spans=spans, chunks=chunks, notes=notes)


class Comparison(Shown):
    """Every figure is that of one run: the median one of its kind.

    alone: each device's run by itself. That of a very slow device is scaled up from a part.
    run: the run together.
    samples: all the runs, for each device and then together, fastest first.
    caveats: why a figure may not be trusted, if there is a reason.
    """

    def __init__(
        self, samples: Sequence[Sequence[Run]], cold: bool, caveats: Iterable[str] = ()
    ) -> None:
        self.samples = [sorted(runs, key=lambda run: run.wall) for runs in samples]
        *self.alone, self.run = map(median_run, self.samples)
        self.cold = cold
        self._labels = [device.label for device in self.run.devices]
        self._traces = [run.trace for run in self.alone]
        names = [*self._labels, "together"]
        walls = {
            name: [run.wall for run in runs] for name, runs in zip(names, samples, strict=True)
        }
        self._best = int(np.argmin([run.wall for run in self.alone]))
        self._walls = walls[names[self._best]], walls["together"]
        self._estimates = [
            f"{label} alone would take long, so it {run.method}."
            for label, run in zip(self._labels, self.alone, strict=False)
            if isinstance(run, Estimate)
        ]
        self.caveats = (*self._estimates, *caveats, *noisy(walls))
        if len(self.alone) > 1 and self.efficiency > _SUSPICIOUS:
            self.caveats += (
                f"An efficiency of {self.efficiency:.2f} is more than the devices' speeds add up "
                "to: either the runs alone were disturbed, or each part fits a cache that the "
                "whole does not.",
            )

    @property
    def together(self) -> float:
        """Seconds."""
        return self.run.wall

    @property
    def ideal(self) -> float:
        """Seconds if the devices' speeds simply added up: 1 / Σ(1/Tᵢ)."""
        return ideal_seconds(self._traces)

    @property
    def speedup(self) -> float:
        """Over the best single device."""
        return min(run.wall for run in self.alone) / self.together

    @property
    def verdict(self) -> Speedup:
        """Together against the best single device, as far as the noise lets anyone say."""
        return Speedup.of(*self._walls)

    @property
    def efficiency(self) -> float:
        return self.ideal / self.together

    @property
    def losses(self) -> pd.Series:
        """Seconds by cause, largest first. They sum to together − ideal."""
        return self._losses.table

    @cached_property
    def _losses(self) -> Losses:
        return losses_of(self._traces, self.run.trace)

    @property
    def table(self) -> pd.DataFrame:
        """Median, fastest and slowest seconds, and each device's share of the work together."""
        return pd.DataFrame(
            {
                "seconds": [run.wall for run in (*self.alone, self.run)],
                "fastest": [runs[0].wall for runs in self.samples],
                "slowest": [runs[-1].wall for runs in self.samples],
                "share": [*work_fractions(self._traces, self.run.trace), 1.0],
            },
            index=[*self._labels, "together"],
        )

    @property
    def headline(self) -> str:
        label, verdict = self._labels[self._best], self.verdict
        if len(self.alone) == 1:
            return f"{label} is the only device, and takes {format_seconds(self.together)}"
        for own, share in zip(self._labels, self.table.share, strict=False):
            if share == 1 and own == label and not verdict.is_slower:
                return f"The plan gave all the work to {label}, which is the best alone"
            if share == 1:
                against = verdict.than(f"{label} alone")
                return f"The plan gave all the work to {own}, and is {against}"
        return comparison_headline(verdict, label, None if self._unknowns else self._losses)

    @cached_property
    def _unknowns(self) -> list[str]:
        """Why the losses have no causes. The times are the host's, but causes need the devices'."""
        traces = *self._traces, self.run.trace
        if fatal := [each.text for trace in traces for each in doubts(trace) if each.is_fatal]:
            return fatal[:1]
        best, together = self._walls
        ideals = [each * self.ideal / self.alone[self._best].wall for each in best]
        is_unknown = len(self.alone) > 1 and self.verdict.is_unknown
        is_unknown &= not Speedup.of(ideals, together).is_slower
        return ["The runs are too few or too noisy to show that any time was lost."] * is_unknown

    def explain(self) -> Findings:
        """The findings of the run together, and what the runs alone add to them."""
        return explain_comparison(self._traces, self.run.trace, self.verdict, self.caveats)

    def plot(self, ax: Any = None) -> Any:
        """Draw the waterfall from ideal to measured, on `ax` or a new figure. Returns the axes."""
        return self._draw(ax, managed=True)

    def figure(self) -> Any:
        return self._draw(None, managed=False).figure

    def _draw(self, ax: Any, managed: bool) -> Any:
        from lab.charts.waterfall import draw_waterfall

        alone = {
            f"{label} alone{' (estimated)' * isinstance(run, Estimate)}": run.wall
            for label, run in zip(self._labels, self.alone, strict=True)
        }
        titles = (
            self.headline,
            self._method(" (noisy)" * (len(self.caveats) > len(self._estimates))),
        )
        unknown = pd.Series({"unknown": self.together - self.ideal})
        losses = unknown if self._unknowns else self.losses
        return draw_waterfall(alone, self.ideal, losses, titles, ax, managed)

    def _caption(self) -> Caption:
        times = in_time_units(self._times()).reset_index(names="wall time")
        return Caption(self.headline, [self._method(), *self.caveats], [times, *self._unknowns])

    def _times(self) -> pd.DataFrame:
        return self.table.drop(columns="share").rename(columns={"seconds": "median"})

    def _method(self, remark: str = "") -> str:
        runs = f"{'cold' if self.cold else 'warm'}, median of {len(self.samples[-1])}"
        trace = self.run.trace
        efficiency = f"efficiency {self.efficiency:.2f}{remark}"
        return f"{trace.title}, {runs}, {efficiency} · {provenance(trace)}"

    def __repr__(self) -> str:
        visible = self.losses[self.losses.abs() > self.together / 1000]
        lost = [
            "Lost to:",
            *(f"  {cause:<24}{format_seconds(s):>10}" for cause, s in visible.items()),
        ]
        return "\n".join(
            [
                self.headline,
                self._method(),
                *self.caveats,
                "",
                seconds_table(self._times()),
                "",
                f"The ideal is {format_seconds(self.ideal)}. " + "\n".join(self._unknowns or lost),
            ]
        )


@takes_a_plan
def compare(
    job: Work,
    cold: bool = False,
    repeats: int | None = None,
    *,
    plan: Plan | None = None,
    **keywords: Unpack[PlanKeywords],
) -> Comparison:
    """Run a job on each device alone, then on all together, under one plan.

    cold: every run pays for new contexts, programs and memory, as in a new process.
    repeats: timed runs of each, interleaved. By default, until the verdict is clear; 3 if cold.
    """
    if not isinstance(cold, bool | np.bool_ | int):
        raise LabError(f"cold={cold!r} must be True or False. Give devices as devices=.")
    together = plan_for(job, {"devices": "all", **keywords})
    repeats = _COLD_RUNS if repeats is None and cold else repeats
    repeats = None if repeats is None else whole_number(repeats, "repeats", least=1)
    devices = selectors.devices(together.devices)
    together.shares(len(devices))
    plans = [*(replace(together, devices=(device,), share=None) for device in devices), together]
    names, bench = [*(f"{label} alone" for label in devices.labels), "all together"], Bench(job)
    samples, parts = [list[Run]() for _ in plans], dict[int, float]()

    def timed(place: int) -> float:
        if cold:
            finish_background()  # what the last run left to build
            bench.restore(plan := plans[place])
            fresh = afresh(bench.work(plan)), plan, RunOptions(WorkerPool())
            run = Run(run_work(*fresh).recording, plan)
        elif place in parts:
            run = _on_part(bench, plans[place], parts[place])
        else:
            run = bench.run(plans[place])
        samples[place].append(run)
        return run.wall

    with progress.shown("compare"):
        refuse_beforehand(job, together)
        if not cold:
            progress.tell("warming up")
            parts = _parts_to_time(bench, plans, bench.run(together))
        candidates = [Candidate(name, partial(timed, place)) for place, name in enumerate(names)]
        watch = LoadWatch()
        if len(devices) == 1:  # then the run together is the run alone
            candidates, samples[-1] = candidates[:1], samples[0]
        measure(candidates, _BUDGET._replace(repeats=repeats))
        return Comparison(samples, cold, list(watch.caveats()))


def _parts_to_time(bench: Bench, plans: Sequence[Plan], together: Run) -> dict[int, float]:
    """For each device that would take far too long alone, the part of the range to time it on."""
    if not isinstance(bench.given, Job) or together.trace.work.kind != "job":
        return {}
    chunks, records = together.chunks, together.devices
    sums = chunks.groupby("device")[["seconds", "size"]].sum()
    guesses = sums.seconds * chunks["size"].sum() / sums["size"]
    limit, parts = max(FAR_SLOWER * guesses.min(), _PART_SECONDS / _LARGEST_PART), {}
    fastest = model_of(records[guesses.idxmin()])
    for place, record in enumerate(records):
        if guesses.get(place, np.inf) < limit or model_of(record) == fastest:
            continue
        progress.tell(f"trying {record.label} on a part of the range")
        run = _on_part(bench, plans[place], part := _SMALLEST_PART)
        while part < _LARGEST_PART and limit < run.wall < _PART_SECONDS / run.part:
            run = _on_part(bench, plans[place], part := min(4 * run.part, _LARGEST_PART))
        if run.part < 1 and run.wall > limit:
            parts[place] = part
    return parts


def _on_part(bench: Bench, plan: Plan, part: float) -> Estimate:
    plan = replace(plan, policy="static", chunks=None)
    return Estimate(bench.run(plan, options=RunOptions(is_warm_up=True, part=part)))
