"""The one evaluator: it checks and times a sweep's points, in whichever process this is."""

import socket
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from ctypes import CDLL
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.analysis.standings import answer_of
from lab.binding.arguments import LocalMemory, view_of
from lab.binding.counting import count_operations
from lab.devices import selectors
from lab.devices.threads import as_they_end
from lab.engine.run import plan_for, prepare, run_work
from lab.experiments.bench import Bench
from lab.experiments.isolated import Stage
from lab.experiments.sweeping.fingerprint import fingerprint
from lab.experiments.sweeping.grid import Maker, Setting
from lab.experiments.variants import Edits, edited, macros_in, refuse_idle_macros
from lab.experiments.verifying.expectation import Checks, expectation_of
from lab.jobs.job import Job
from lab.jobs.scratch import Scratch
from lab.jobs.work import Work, at_step, data_in, is_plain_job, jobs_of, with_jobs, written_in
from lab.memory.blocks import compact_copy
from lab.memory.buffer import Resident, follow
from lab.memory.elements import as_bytes, fields_of
from lab.memory.mismatch import Tolerance
from lab.records import progress
from lab.records.plan import Plan
from lab.records.points import LazyTrace
from lab.results.run import Run

MOST_BYTES = 128 * 2**20  # of jobs' arrays, each of which is held twice or more; or else one job
_LEAST_BYTES = 2**19  # for what a job holds besides its arrays
_BUILDERS = 4  # the others can read while one builds


class Rules(NamedTuple):
    """What a whole sweep asks of its points.

    changes_answer: the grid's names whose edits make another job of it.
    first_edits: those of the grid's first points, for a job that does not build as it was given.
    """

    objective: str = "wall"
    tolerance: Tolerance = Tolerance()
    changes_answer: tuple[str, ...] = ()
    first_edits: tuple[Edits, ...] = ()

    def tuning(self, edits: Edits) -> Edits:
        """The edits of a point that must not change the answer."""
        return tuple(each for each in edits if each[0] not in self.changes_answer)

    def meant(self, edits: Edits) -> Edits:
        """The others."""
        return tuple(each for each in edits if each[0] in self.changes_answer)

    def job_of(self, job: Maker, setting: Setting) -> Work:
        """A point's job without its tuning. If its answer is changed, it has no reference."""
        refuse_idle_macros(work := setting.make(job), dict(setting.edits))
        if not (meant := self.meant(setting.edits)):
            return work
        jobs = [
            replace(each, reference=None, recorded=None) for each in jobs_of(edited(work, meant))
        ]
        return with_jobs(work, jobs)  # type: ignore[no-any-return]


class JobUnderTest:
    """One job as it was made. Its plans and variants share one copy, and one expected answer."""

    def __init__(self, work: Work, meant: Edits, rules: Rules) -> None:
        self.work = work
        self.problem = _problem_of(work) + "".join(f" {name}={value}" for name, value in meant)
        arrays = {id(each): _array_of(each) for each in data_in(work)}
        self.bytes = max(sum(getattr(each, "nbytes", 0) for each in arrays.values()), _LEAST_BYTES)
        self.bench = Bench(work, most_variants=max(MOST_BYTES // self.bytes, 1))
        # No driver outside the plan is asked: a slow CPU would redo each of a GPU's jobs.
        checks = Checks(rules.tolerance, first_edits=list(map(rules.tuning, rules.first_edits)))
        self.expectation = expectation_of(self.bench, checks)
        self._counts: dict[str, Any] | None = None

    @cached_property
    def digest(self) -> str:
        return fingerprint([self.work, [job.reference for job in jobs_of(self.work)]])

    def counts(self, edits: Edits, plan: Plan) -> dict[str, Any]:
        """The job's operations and bytes. The first variant's counts serve for all."""
        if self._counts is None and isinstance(self.work, Job):
            job = edited(Scratch(self.work, as_arrays=True).work, edits)
            counts = count_operations(prepare(job, plan))
            self._counts = {"flops": counts.flops, "bytes": counts.bytes}
        return self._counts or {}

    def sketch(self, edits: Edits, plan: Plan, tolerance: Tolerance) -> dict[str, Any]:
        """A digest of the arrays that it reads, and sums of those that it writes."""
        read = [each for each in data_in(self.work) if _is_array(each)]
        if is_plain_job(variant := edited(self.work, edits)):  # an output may start as anything
            read = [usage.argument.array for usage in prepare(variant, plan).usages if usage.reads]
        self.bench.restore(plan, edits)
        run_work(copy := self.bench.work(plan, edits), plan)
        written = {id(each): _contents_of(each) for each in written_in(copy) if _is_array(each)}
        outputs = [compact_copy(np.atleast_1d(each)) for each in written.values()]
        inputs = fingerprint(list(map(_contents_of, read)))[:16]
        return {"inputs": inputs, "answer": answer_of(_numbers(outputs, tolerance))}


class Evaluator:
    """Points go by their indices. `watch`, if it is given, is told of each stage that begins."""

    def __init__(
        self,
        job: Maker,
        settings: dict[int, Setting],
        rules: Rules,
        watch: Callable[[Stage], object] | None = None,
    ) -> None:
        self._job, self._settings, self._rules, self._watch = job, settings, rules, watch
        self._held: dict[str, JobUnderTest] = {}  # the latest last
        self._runs: dict[int, list[tuple[float, Run]]] = {}
        self._builders, self._builds = ThreadPoolExecutor(_BUILDERS), dict[int, Future[None]]()

    def identify(self, index: int) -> dict[str, Any]:
        """The fields of its `Point` that are known before it runs."""
        subject, plan, _ = self._point(index)
        devices, rules = selectors.devices(plan.devices), self._rules
        plan, edits = (
            replace(plan, devices=tuple(devices), timeout=None),
            self._settings[index].edits,
        )
        return {
            "key": fingerprint([subject.digest, plan, dict(edits), *rules[:2]]),
            "host": socket.gethostname(),
            "device": " + ".join(dict.fromkeys(device.name for device in devices)),
            "problem": subject.problem,
            "objective": rules.objective,
        }

    def build(self, indices: Sequence[int], known: Container[str]) -> None:
        """Start to build and read the variants whose keys are not known. `check` reports errors.

        A driver builds one program at a time, but meanwhile the lab can read and check another.
        """
        if self._watch:
            return  # in a child, a compiler's crash must fall on the right point
        if len(set(map(self._name_of_job, indices))) > 1:
            return  # several jobs may not all fit in memory
        seen = set[str]()
        for index in indices:
            macros = macros_in(self._settings[index].edits)
            if macros and repr(macros) not in seen and self.identify(index)["key"] not in known:
                seen.add(repr(macros))
                subject, plan, edits = self._point(index)
                self._builds[index] = self._builders.submit(_prepare, subject.work, plan, edits)

    def check(self, index: int) -> dict[str, Any]:
        """Returns the fields of its `Point` that say what it computes."""
        subject, plan, edits = self._point(index)
        # A build beside its first run would mislead `auto` about a CPU's speed.
        needed = list(self._builds) if plan.policy == "auto" else self._builds.keys() & {index}
        list(as_they_end(map(self._builds.pop, needed)))
        if self._watch:  # the check would give an endless kernel more time
            _prepare(subject.work, plan, edits)
            subject.bench.restore(plan, edits)
            self._watch(Stage.FIRST_RUN)
            run_work(subject.bench.work(plan, edits), plan)
            self._watch(Stage.VERIFY)
        found: dict[str, Any] = {"message": subject.expectation.check(plan, edits).doubt}
        if self._rules.objective == "kernel":
            found |= subject.counts(edits, plan)
        if self._settings[index].for_job and not all(e.reference for e in jobs_of(subject.work)):
            found |= subject.sketch(edits, plan, self._rules.tolerance)
        return found

    def sample(self, index: int) -> float:
        (subject, plan, edits), watch = self._point(index), self._watch or (lambda _: None)
        stage = Stage.RUN if index in self._runs else Stage.FIRST_RUN
        subject.bench.work(plan, edits)  # which may copy the job, and that is not a run's time
        run = subject.bench.run(plan, edits, before_each=lambda: watch(stage))
        seconds = run.kernel_seconds if self._rules.objective == "kernel" else run.wall
        self._runs.setdefault(index, []).append((seconds, run))
        return seconds

    def finish(self, index: int) -> LazyTrace:
        """The trace of its median run. The other runs are let go."""
        if index not in self._runs:
            self.sample(index)
        runs = sorted(self._runs[index], key=lambda pair: pair[0])
        ((_, median_run),) = self._runs[index] = [runs[len(runs) // 2]]
        if self._watch:
            self._watch(Stage.MAKE)
        return LazyTrace(lambda: median_run.trace)

    def close(self) -> None:
        self._builders.shutdown(wait=False, cancel_futures=True)
        self._held.clear()

    def _point(self, index: int) -> tuple[JobUnderTest, Plan, Edits]:
        """A job that has been dropped is made again."""
        setting, name, rules = self._settings[index], self._name_of_job(index), self._rules
        if (subject := self._held.pop(name, None)) is None:
            progress.tell("making the job")
            self._make_room(max((each.bytes for each in self._held.values()), default=0))
            subject = JobUnderTest(
                rules.job_of(self._job, setting), rules.meant(setting.edits), rules
            )
            self._make_room(subject.bytes)
        self._held[name] = subject
        plan = plan_under(subject.work, setting.plan, rules.objective)
        return subject, plan, rules.tuning(setting.edits)

    def _name_of_job(self, index: int) -> str:
        """Equal for points that are variants of one job."""
        setting = self._settings[index]
        meant = dict(self._rules.meant(setting.edits))
        return repr([(name, setting.labels[name]) for name in (*setting.for_job, *meant)])

    def _make_room(self, size: int) -> None:
        while self._held and size + sum(each.bytes for each in self._held.values()) > MOST_BYTES:
            del self._held[next(iter(self._held))]
            if sys.platform == "linux" and (trim := getattr(CDLL(None), "malloc_trim", None)):
                trim(0)  # or glibc keeps the holes that arrays of unequal sizes leave


def plan_under(work: Work, keywords: dict[str, Any], objective: str) -> Plan:
    """A kernel is timed in one launch on one device, unless the plan says otherwise."""
    plan = plan_for(work, keywords)
    if objective == "kernel" and not plan.names_devices:
        plan = replace(plan, devices=selectors.best_one(enqueues=False))
    if objective == "kernel" and plan.policy == "auto" and "policy" not in keywords:
        is_split = not any(job.kernel.runs_whole for job in jobs_of(work))
        plan = replace(plan, policy="static") if is_split else plan
    return plan


def _prepare(work: Work, plan: Plan, edits: Edits) -> None:
    for job in jobs_of(edited(work, edits)):
        prepare(at_step(job, 0), plan)


def _problem_of(work: Work) -> str:
    """Equal for jobs of one size that are to compute the same, whatever their kernels."""
    values = [_array_of(each) for each in data_in(work) if not isinstance(each, LocalMemory)]
    shapes = [(each.dtype.str, each.size) if _is_array(each) else each for each in values]
    references = [getattr(job.reference, "__code__", None) for job in jobs_of(work)]
    return fingerprint([shapes, references, getattr(work, "repeat", 1)])[:16]


def _numbers(
    arrays: Sequence[NDArray[Any]], tolerance: Tolerance
) -> Iterator[tuple[NDArray[Any], float, float]]:
    for array in arrays:
        for field in (each for each in fields_of(array.dtype) if not each.is_padding):
            values = field.view(as_bytes(array), array.itemsize)
            if values.dtype.kind != "f":
                yield values, 0, 0
            else:
                yield values, tolerance.relative(values.itemsize), tolerance.atol or 0


def _is_array(data: object) -> bool:
    return isinstance(data, np.ndarray | Resident)


def _array_of(data: Any) -> Any:
    """An array of the size and type that a `lab.Buffer` has, with no download."""
    return view.array if (view := view_of(data)) else data


def _contents_of(data: Any) -> Any:
    return follow(data.path, data.snapshot()) if isinstance(data, Resident) else data
