"""What a dashboard computes: a job's runs and sweeps, for any values of its controls."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import pandas as pd

from lab.analysis.intervals import Speedup
from lab.devices import selectors
from lab.engine.run import plan_for
from lab.experiments.noise import LoadWatch, noisy
from lab.experiments.roofline import Roofline, roofline
from lab.experiments.scratch import Scratch, warm_run
from lab.experiments.sweeping.bench import Bench
from lab.experiments.sweeping.checking import Rules
from lab.experiments.sweeping.grid import PLAN_KEYWORDS, Maker, Setting, destination, setting_of
from lab.experiments.sweeping.rounds import Effort, measure
from lab.experiments.sweeping.variants import edited, refuse_idle_macros
from lab.jobs.job import Job
from lab.jobs.work import Work, at_step, jobs_of
from lab.records.finding import Finding
from lab.records.points import Point
from lab.records.trace import distinct_labels
from lab.records.units import format_seconds
from lab.results.run import Run
from lab.results.sweep import OWN_COLUMNS, Sweep

_MOST_RUNS, _RUNS_SECONDS = 5, 0.25
_QUICK_SWEEP = Effort(repeats=None, budget=0.2, seed=0)
_MOST_JOBS = 6  # of a chain or a list, for its arrays and its roofline
_STAGES = {"make": "making the job", "verify": "verifying", "run": "timing"}


class Choice(NamedTuple):
    """Values by the names of their controls. Choices with equal labels are the same."""

    values: dict[str, Any]
    labels: dict[str, str]

    def labels_of(self, is_wanted: Callable[[str], bool]) -> dict[str, str]:
        return {name: label for name, label in self.labels.items() if is_wanted(name)}

    @property
    def job_labels(self) -> dict[str, str]:
        return self.labels_of(lambda name: name not in PLAN_KEYWORDS)


class Measured(NamedTuple):
    choice: Choice
    run: Run  # the median one
    walls: list[float]  # of all the runs, fastest first
    caveats: list[str]

    @property
    def settings(self) -> str:
        """Its labels in words, with the policy that was in force even if that was only implied."""
        labels = self.choice.labels
        return spelled(labels | {"policy": labels.get("policy", self.run.plan.policy)})

    @property
    def caption(self) -> str:
        count = len(self.walls)
        runs = f"The median of {count} warm runs" if count > 1 else "One warm run"
        return " ".join([f"{runs} with {self.settings}.", *self.caveats])


def spelled(labels: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={label}" for name, label in labels.items()) or "the defaults"


def outcome_of(finding: Finding, before: Measured, after: Measured) -> str:
    """A fix's predicted saving beside the measured one."""
    saved, bound = before.run.wall - after.run.wall, finding.basis == "at most"
    predicted = f"{'at most' if bound else 'about'} {format_seconds(finding.seconds)}"
    change = f"{'saved' if saved >= 0 else 'cost'} {format_seconds(abs(saved))}"
    return (
        f"The fix {finding.fix_text} was predicted to save {predicted}. It {change}, from "
        f"{format_seconds(before.run.wall)} to {format_seconds(after.run.wall)}."
        + doubt_of(before, after)
    )


def doubt_of(one: Measured, other: Measured) -> str:
    """A sentence to follow a difference that may be only noise."""
    speedup = Speedup.of(one.walls, other.walls)
    if speedup.is_faster or speedup.is_slower:
        return ""
    if not speedup.low:
        return " That rests on too few runs to show their noise."
    return " That is within the noise of the runs."


class Exploration:
    """Runs a job for any choice of values. It keeps a copy of the last job, and runs on that."""

    def __init__(self, job: Maker, names: Iterable[str]) -> None:
        self.job = job
        self._goes_to = {name: destination(job, name) for name in names}
        self._made: tuple[dict[str, str], Scratch] | None = None

    def setting(self, choice: Choice) -> Setting:
        goes_to = dict.fromkeys(choice.values, "plan") | self._goes_to
        return setting_of(choice.labels, choice.values, goes_to, {})

    def make(self, **values: Any) -> Any:
        """The job for these values of the grid's names, with their macros and sizes."""
        setting = self.setting(Choice(values, {}))
        jobs_of(work := setting.make(self.job))
        refuse_idle_macros(work, dict(setting.edits))
        return edited(work, setting.edits)

    def work(self, choice: Choice) -> Work:
        return self._scratch(choice).work  # type: ignore[no-any-return]

    def forget(self) -> None:
        self._made = None

    def measure(self, choice: Choice) -> Measured:
        scratch, runs = self._scratch(choice), list[Run]()
        plan = plan_for(scratch.work, self.setting(choice).plan)
        runs.append(warm_run(scratch.work, plan, scratch.restore))
        watch = LoadWatch()  # only now, since a driver may build in a process of its own
        while len(runs) < _MOST_RUNS and sum(run.wall for run in runs) < _RUNS_SECONDS:
            runs.append(warm_run(scratch.work, plan, scratch.restore))
        runs.sort(key=lambda run: run.wall)
        run, walls = runs[(len(runs) - 1) // 2], [each.wall for each in runs]
        caveats = [*watch.caveats(), *noisy({"they": walls})]
        return Measured(choice, run, walls, [each for each in caveats if each not in run.notes])

    def accesses(self, choice: Choice) -> dict[str, pd.DataFrame]:
        return {name: job.accesses for name, job in self._jobs(choice).items()}

    def roofline(self, choice: Choice) -> Roofline:
        plan = plan_for(self.work(choice), self.setting(choice).plan)
        return roofline(self._jobs(choice), selectors.devices(plan.devices).physical)

    def sweep(
        self, name: str, choices: list[Choice], tell: Callable[[str], object]
    ) -> Iterator[Sweep]:
        """Yields the sweep whenever a point has changed. `tell` gets its progress in words."""
        column = f"job.{name}" if name in OWN_COLUMNS else name
        points = [Point({column: each.labels[name]}) for each in choices]
        settings, sweep, changes = list(map(self.setting, choices)), Sweep(points), 0
        rules = Rules(first_edits=tuple(each.edits for each in settings))

        def begins(stage: str) -> None:
            if changes < len(points):
                doing = _STAGES.get(stage, stage)
                tell(f"checking point {changes + 1} of {len(points)} ({doing})")
            else:
                tell(f"timing, with {sum(each.done for each in points)} of {len(points)} done")

        yield sweep
        with closing(Bench(self.job, settings, rules)) as bench:
            bench.begins = begins
            for _ in measure(bench, dict(enumerate(points)), {}, _QUICK_SWEEP):
                changes += 1
                yield sweep

    def _scratch(self, choice: Choice) -> Scratch:
        made, labels = self._made, choice.job_labels
        if not made or made[0] != labels:
            made = self._made = None  # or two sizes would be in memory at once
            work = self.make(**{name: choice.values[name] for name in labels})
            made = self._made = labels, Scratch(work)
        return made[1]

    def _jobs(self, choice: Choice) -> dict[str, Job]:
        """One for each of its first kernels, with the data that it starts from."""
        (scratch := self._scratch(choice)).restore()
        jobs = [*{id(job.kernel): job for job in reversed(jobs_of(scratch.work))}.values()][::-1]
        names = distinct_labels([job.kernel.name or "kernel" for job in jobs])
        return {name: at_step(job, 0) for name, job in zip(names[:_MOST_JOBS], jobs, strict=False)}
