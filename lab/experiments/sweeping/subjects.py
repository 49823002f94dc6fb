"""The jobs that a sweep has made, with their copies, within a bound on memory."""

import sys
from ctypes import CDLL
from functools import cached_property
from typing import Any

from lab.binding.arguments import view_of
from lab.binding.counting import count_operations
from lab.engine.run import prepare
from lab.experiments.scratch import Scratch
from lab.experiments.sweeping.checking import (
    ExpectedAnswer,
    Rules,
    problem_of,
    without_references,
)
from lab.experiments.sweeping.fingerprint import fingerprint
from lab.experiments.sweeping.grid import Maker, Setting
from lab.experiments.sweeping.variants import Edits, edited, refuse_idle_macros
from lab.jobs.job import Job, data_of
from lab.jobs.work import Work, data_in, is_plain_job, jobs_of
from lab.records.plan import Plan

MOST_BYTES = 128 * 2**20  # of jobs' arrays, each of which is held twice or more; or else one job
_LEAST_BYTES = 2**19  # for what a job holds besides its arrays


class JobUnderTest:
    """One job as it was made, and its variants, which share one copy of its arrays."""

    def __init__(self, work: Work, meant: Edits, rules: Rules) -> None:
        """`meant` are the edits that change its answer."""
        self.work = without_references(edited(work, meant)) if meant else work
        self.problem = problem_of(work) + "".join(f" {name}={value}" for name, value in meant)
        arrays = {id(each): _bytes_of(each) for each in data_in(work)}
        self.bytes = max(sum(arrays.values()), _LEAST_BYTES)
        self.last_timed: int | None = None
        self._rules = rules
        self._standard: ExpectedAnswer | None = None
        self._counts: dict[str, Any] | None = None
        self._variants: dict[str, Work] = {}
        self._written: set[int] = set()  # the ids of arrays

    @cached_property
    def digest(self) -> str:
        references = [job.reference for job in jobs_of(self.work)]
        return fingerprint([self.work, references] if any(references) else self.work)

    def variant(self, edits: Edits) -> Work:
        """Each has device memory of its own, so only the latest are kept."""
        work = self._variants.pop(repr(edits), None)
        self._variants[repr(edits)] = work = work or edited(
            self._scratch.work, self._rules.tuning(edits)
        )
        for oldest in list(self._variants)[: -max(MOST_BYTES // self.bytes, 1)]:
            del self._variants[oldest]
        return work

    def standard(self, plan: Plan) -> ExpectedAnswer:
        self._standard = self._standard or ExpectedAnswer(self.work, plan, self._rules)
        return self._standard

    def counts(self, edits: Edits, plan: Plan) -> dict[str, Any]:
        """The job's operations and bytes. The first variant's counts serve for all."""
        if self._counts is None and isinstance(self.work, Job):
            job = edited(Scratch(self.work, as_arrays=True).work, self._rules.tuning(edits))
            counts = count_operations(prepare(job, plan))
            self._counts = {"flops": counts.flops, "bytes": counts.bytes}
        return self._counts or {}

    def restore(self, variant: Work, plan: Plan) -> None:
        """Put back the arrays that it reads, if any variant may have written them."""
        self.last_timed = None
        if not is_plain_job(variant):
            return self._scratch.restore()
        read = set()
        for usage in prepare(variant, plan).usages:
            arrays = {id(data_of(variant.args[i])) for i in usage.argument.positions}
            self._written |= arrays if usage.writes else set()
            read |= arrays if usage.reads else set()
        return self._scratch.restore(set(map(id, data_in(variant))) - (read & self._written))

    @cached_property
    def _scratch(self) -> Scratch:
        return Scratch(self.work)


def _bytes_of(data: Any) -> int:
    """A `lab.Buffer` need not be downloaded to be measured."""
    return getattr(view.array if (view := view_of(data)) else data, "nbytes", 0)


def name_of_job(setting: Setting, rules: Rules) -> str:
    """Equal for points that are variants of one job."""
    meant = dict(rules.meant(setting.edits))
    return repr([(name, setting.labels[name]) for name in (*setting.for_job, *meant)])


class JobsUnderTest:
    """A job that has been dropped is made again when it is next wanted."""

    def __init__(self, job: Maker, rules: Rules) -> None:
        self._job, self._rules = job, rules
        self._held: dict[str, JobUnderTest] = {}  # the latest last

    def of(self, setting: Setting) -> JobUnderTest:
        name = name_of_job(setting, self._rules)
        subject = self._held.pop(name, None)
        if subject is None:
            self._make_room(max((each.bytes for each in self._held.values()), default=0))
            refuse_idle_macros(work := setting.make(self._job), dict(setting.edits))
            subject = JobUnderTest(work, self._rules.meant(setting.edits), self._rules)
            self._make_room(subject.bytes)
        self._held[name] = subject
        return subject

    def clear(self) -> None:
        self._held.clear()

    def _make_room(self, size: int) -> None:
        while self._held and size + sum(each.bytes for each in self._held.values()) > MOST_BYTES:
            del self._held[next(iter(self._held))]
            if sys.platform == "linux" and (trim := getattr(CDLL(None), "malloc_trim", None)):
                trim(0)  # or glibc keeps the holes that arrays of unequal sizes leave
