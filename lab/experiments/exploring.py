"""What a dashboard computes: a job's runs, sweeps and tunings, for any values of its controls."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import pandas as pd

from lab.analysis.verdict import Speedup, median_run
from lab.devices import selectors
from lab.devices.discovery import Device
from lab.engine.run import plan_for
from lab.experiments.bench import Bench
from lab.experiments.measuring import Budget, Candidate, LoadWatch, measure, noisy
from lab.experiments.roofline import Roofline, roofline
from lab.experiments.sweeping.evaluator import Rules
from lab.experiments.sweeping.fingerprint import fingerprint
from lab.experiments.sweeping.grid import PLAN_KEYWORDS, Maker, Setting, destination, setting_of
from lab.experiments.sweeping.transports import Effort, Here, Task
from lab.experiments.tuning.tune import tune
from lab.experiments.variants import edited, meant_edits, refuse_idle_macros
from lab.jobs.job import Job, Out, data_of
from lab.jobs.work import Work, at_step, jobs_of
from lab.records.finding import Finding
from lab.records.points import Point
from lab.records.trace import distinct_labels
from lab.records.tuningfolder import Attempt
from lab.records.units import format_seconds
from lab.results.diff import Diff
from lab.results.run import Run
from lab.results.sweep import OWN_COLUMNS, Sweep
from lab.results.tuning import Tuning

_ONE_MOVE, _FOR_A_VERDICT = Budget(0.06, fewest=1, most=6), Budget(0.2, fewest=3, most=20)
_QUICK_SWEEP = Effort(Budget(0.2))
_MOST_JOBS = 6  # of a chain or a list, for its arrays and its roofline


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
    rivals: Mapping[Run, list[float]]  # the seconds of other choices, timed in turn with this one
    version: int  # see `Exploration`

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


def unlike(own: Mapping[str, object], others: Mapping[str, object]) -> dict[str, object]:
    """Its labels where they differ from the others."""
    names = (name for name in {**own, **others} if own.get(name) != others.get(name))
    return {name: own.get(name, "default") for name in names}


def why_stale(shown: Mapping[str, object], wanted: Mapping[str, object]) -> str:
    return f"Out of date: this run had {spelled(then)}" if (then := unlike(shown, wanted)) else ""


def change_from(before: Measured, after: Measured) -> Diff:
    return Diff(
        before.run, after.run, Speedup.of(after.rivals.get(before.run, before.walls), after.walls)
    )


def outcome_of(finding: Finding, before: Measured, after: Measured) -> str:
    """A fix's predicted saving beside what was measured."""
    bound = "at most" if finding.basis == "at most" else "about"
    predicted = f"The fix {finding.fix_text} was predicted to save {bound}"
    return f"{predicted} {format_seconds(finding.seconds)}. {change_from(before, after).headline}."


class _Made(NamedTuple):
    labels: dict[str, str]
    bench: Bench
    digest: str  # of the job when the bench copied it


class Exploration:
    """Runs a job for any choice of values. It keeps a copy of the last job, and runs on that.

    version: goes up whenever the job turns out to have changed under the same controls.
    may_be_outdated: set it to have the job's function called again, as it may read any variable.
    """

    def __init__(
        self, job: Maker, names: Iterable[str], changes_answer: str | Sequence[str] = ()
    ) -> None:
        self.job, self.version, self.may_be_outdated = job, 0, False
        self._goes_to = {name: destination(job, name) for name in names}
        self._edits = [name for name, where in self._goes_to.items() if where == "edit"]
        self._meant = meant_edits(changes_answer, self._edits)
        self._made: _Made | None = None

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
        """The job as it now is. If it differs from the copy that runs, it is copied again."""
        labels, made = choice.job_labels, self._made
        has_changed = made is not None and made.digest != _digest(made.bench.given)
        must_call = self.may_be_outdated and callable(self.job)
        if made and made.labels == labels and not (has_changed or must_call):
            return made.bench.given
        self.version += has_changed
        expected = made.digest if made and made.labels == labels else None
        made = self._made = None  # or two sizes would be in memory at once
        self.may_be_outdated = False
        work = self.make(**{name: choice.values[name] for name in labels})
        self._made = _Made(labels, Bench(work), digest := _digest(work))
        self.version += not has_changed and expected not in (None, digest)
        return work  # type: ignore[no-any-return]

    def forget(self) -> None:
        self._made = None

    def measure(self, choice: Choice, rivals: Sequence[Measured] = ()) -> Measured:
        """Rivals of the same job are timed again, in turn with it, so that there is a verdict."""
        bench, runs, watches = self._bench(choice), list[Run](), list[LoadWatch]()
        plan = plan_for(bench.given, self.setting(choice).plan)

        def timed() -> float:
            runs.append(bench.run(plan))
            if not watches:  # not sooner: a driver may build in a process of its own
                watches.append(LoadWatch())
            return runs[-1].wall

        def again(rival: Measured) -> Candidate:
            return Candidate(rival.settings, lambda: bench.run(rival.run.plan).wall)

        same = self.version, choice.job_labels
        others = {e.run: again(e) for e in rivals if (e.version, e.choice.job_labels) == same}
        own = Candidate("these settings", timed)
        measure(
            [own, *others.values()],
            _FOR_A_VERDICT if rivals else _ONE_MOVE,
            baseline=own if others else None,
        )
        run, walls = median_run(runs), sorted(own.samples)
        caveats = [*watches[0].caveats(run.trace.has_overlapped), *noisy({"they": walls})]
        samples = {key: each.samples for key, each in others.items()}
        return Measured(choice, run, walls, caveats, samples, self.version)

    def accesses(self, choice: Choice) -> dict[str, pd.DataFrame]:
        return {name: job.accesses for name, job in self._jobs(choice).items()}

    def roofline(self, choice: Choice) -> Roofline:
        return roofline(self._jobs(choice), self._devices(choice))

    def device_to_tune(self, choice: Choice) -> Device:
        """A variant is for one device: the plan's GPU if it has one, or else its first."""
        return max(self._devices(choice), key=lambda each: each.kind == "gpu")

    def tune(self, choice: Choice, tried: Callable[[Sequence[Attempt]], object]) -> Tuning:
        # Not the copy: a captured job is known by its identity.
        return tune(self._bench(choice).given, self.device_to_tune(choice), on_tries=tried)

    def sweep(self, name: str, choices: list[Choice], changed: Callable[[Sweep], object]) -> None:
        """`changed` gets the sweep at its start, and whenever a point has changed."""
        column = f"job.{name}" if name in OWN_COLUMNS else name
        points = {i: Point({column: each.labels[name]}) for i, each in enumerate(choices)}
        settings = dict(enumerate(map(self.setting, choices)))
        # The other controls make the job that is swept, unless its reference says what is right.
        has_reference = self._made and all(e.reference for e in jobs_of(self._made.bench.given))
        others = [] if has_reference else [each for each in self._edits if each != name]
        firsts = tuple(each.edits for each in settings.values())
        rules = Rules(changes_answer=(*self._meant, *others), first_edits=firsts)
        changed(sweep := Sweep(list(points.values())))
        task = Task(self.job, settings, points, rules, None, {}, lambda _: changed(sweep))
        with closing(Here(task)) as here:
            here.measure(list(points), _QUICK_SWEEP)

    def _bench(self, choice: Choice) -> Bench:
        """It does not look for changes again, which means reading all the data."""
        if not (self._made and self._made.labels == choice.job_labels):
            self.work(choice)
        assert self._made
        return self._made.bench

    def _devices(self, choice: Choice) -> Sequence[Device]:
        plan = plan_for(self._bench(choice).given, self.setting(choice).plan)
        return selectors.devices(plan.devices).physical

    def _jobs(self, choice: Choice) -> dict[str, Job]:
        """One for each of its first kernels, with the data that it starts from."""
        firsts = {id(job.kernel): job for job in reversed(jobs_of(self._bench(choice).given))}
        jobs = list(reversed(firsts.values()))
        names = distinct_labels([job.kernel.title for job in jobs])
        return {name: at_step(job, 0) for name, job in zip(names[:_MOST_JOBS], jobs, strict=False)}


def _digest(work: Work) -> str:
    """Of all that its time depends on. What a declared output holds beforehand is not in it."""
    jobs = jobs_of(work)
    launches = [(job.kernel, job.global_size, job.local_size, job.axis) for job in jobs]
    inputs = {id(data_of(e)): data_of(e) for job in jobs for e in job.args if type(e) is not Out}
    return fingerprint([launches, list(inputs.values()), getattr(work, "repeat", 1)])
