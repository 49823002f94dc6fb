"""Each device alone, then together, and why the two differ."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Unpack

import pandas as pd

from lab.analysis.breakdown import doubts
from lab.analysis.findings.comparison import explain_comparison
from lab.analysis.headlines import comparison_headline, provenance
from lab.analysis.intervals import Speedup
from lab.analysis.losses import ideal_seconds, losses, work_fractions
from lab.devices import selectors
from lab.devices.pool import PROCESS_POOL, WorkerPool
from lab.engine.request import RunOptions
from lab.engine.run import plan_for, run_work
from lab.experiments.noise import LoadWatch, noisy
from lab.experiments.scratch import Scratch, warm_run
from lab.jobs.work import Work, afresh
from lab.records.finding import Findings
from lab.records.plan import Plan, PlanKeywords, takes_a_plan
from lab.records.units import format_seconds, whole_number
from lab.results.display import Shown
from lab.results.run import Run
from lab.results.text import seconds_table

_SUSPICIOUS = 1.05  # an efficiency above it needs a word


class Comparison(Shown):
    """Every figure is that of a real run: the median one of its kind.

    alone: each device's run by itself.
    run: the run together.
    samples: all the runs, for each device and then together, fastest first.
    caveats: why a figure may not be trusted, if there is a reason.
    """

    def __init__(
        self, samples: Sequence[Sequence[Run]], cold: bool, caveats: Iterable[str] = ()
    ) -> None:
        self.samples = [sorted(runs, key=lambda run: run.wall) for runs in samples]
        *self.alone, self.run = (runs[(len(runs) - 1) // 2] for runs in self.samples)
        self.cold = cold
        self._labels = [device.label for device in self.run.devices]
        self._traces = [run.trace for run in self.alone]
        names = [*self._labels, "together"]
        walls = {
            name: [run.wall for run in runs] for name, runs in zip(names, samples, strict=True)
        }
        self.caveats = (*caveats, *noisy(walls))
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
    def efficiency(self) -> float:
        return self.ideal / self.together

    @cached_property
    def losses(self) -> pd.Series:
        """Seconds by cause, largest first. They sum to together − ideal."""
        return losses(self._traces, self.run.trace)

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
        best = int(self.table.seconds.iloc[:-1].argmin())
        walls = ([run.wall for run in self.samples[each]] for each in (best, -1))
        speedup = Speedup.of(*walls)._replace(ratio=self.speedup)
        if len(self.alone) > 1 and self.table.share.iloc[best] == 1 and not speedup.is_slower:
            return f"The plan gave all the work to {self._labels[best]}, which is the best alone"
        losses = self.losses[:0] if self._unknowns else self.losses
        return comparison_headline(speedup, self._labels[best], losses)

    @cached_property
    def _unknowns(self) -> list[str]:
        """The times are the host's own, but their causes need the devices' timestamps."""
        traces = *self._traces, self.run.trace
        return [each.text for trace in traces for each in doubts(trace) if each.is_fatal][:1]

    def explain(self) -> Findings:
        """The findings of the run together, and what the runs alone add to them."""
        return explain_comparison(self._traces, self.run.trace, self.caveats)

    def plot(self, ax: Any = None) -> Any:
        """Draw the waterfall from ideal to measured, on `ax` or a new figure. Returns the axes."""
        return self._draw(ax, managed=True)

    def figure(self) -> Any:
        return self._draw(None, managed=False).figure

    def _draw(self, ax: Any, managed: bool) -> Any:
        from lab.charts.waterfall import draw_waterfall

        alone = dict(self.table.seconds.iloc[:-1])
        titles = self.headline, self._method(" (noisy)" * bool(self.caveats))
        unknown = pd.Series({"unknown": self.together - self.ideal})
        losses = unknown if self._unknowns else self.losses
        return draw_waterfall(alone, self.ideal, losses, titles, ax, managed)

    def _method(self, remark: str = "") -> str:
        runs = f"{'cold' if self.cold else 'warm'}, median of {len(self.samples[0])}"
        trace = self.run.trace
        efficiency = f"efficiency {self.efficiency:.2f}{remark}"
        return f"{trace.title}, {runs}, {efficiency} · {provenance(trace)}"

    def __repr__(self) -> str:
        times = self.table.drop(columns="share").rename(columns={"seconds": "median"})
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
                seconds_table(times),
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
    repeats: timed runs of each, interleaved. By default 5, or 3 if cold.
    """
    together = plan_for(job, {"devices": "all", **keywords})
    if repeats is None:
        repeats = 3 if cold else 5
    repeats = whole_number(repeats, "repeats", least=1)
    devices = selectors.devices(together.devices)
    together.shares(len(devices))
    plans = [*(replace(together, devices=(device,), share=None) for device in devices), together]
    scratch = Scratch(job)

    # Each plan has work of its own over the same arrays, so none undoes another's set-up.
    subjects = [afresh(scratch.work) for _ in plans]

    def measure(subject: Work, plan: Plan) -> Run:
        scratch.restore()
        subject, pool = (afresh(subject), WorkerPool()) if cold else (subject, PROCESS_POOL)
        return Run(run_work(subject, plan, RunOptions(pool)).recording, plan)

    if not cold:
        for subject, each in zip(subjects, plans, strict=True):
            warm_run(subject, each, scratch.restore)
    watch = LoadWatch()
    rounds = [list(map(measure, subjects, plans)) for _ in range(repeats)]
    return Comparison(list(zip(*rounds, strict=True)), cold, list(watch.caveats()))
