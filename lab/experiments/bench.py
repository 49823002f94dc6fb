"""Runs of a copy of some work, which have paid what is paid only once."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from lab.devices.guard import driver_calls
from lab.engine.request import RunOptions
from lab.engine.run import prepare, run_work
from lab.experiments.variants import Edits, edited
from lab.jobs.job import Job, data_of
from lab.jobs.scratch import Scratch
from lab.jobs.work import Work, afresh, data_in, is_plain_job
from lab.records.errors import LabError
from lab.records.plan import Plan
from lab.results.run import Run

_MOST_RUNS = 40
_FORGETS_CACHES_SECONDS = 0.005  # a shorter run is slowed by whatever ran before it
_WARM_UP = RunOptions(is_warm_up=True)


class Bench:
    """One copy of some work, which runs under any plan and with any edits, from the same inputs.

    most_variants: how many edited forms to keep. Each has device memory of its own.
    """

    def __init__(self, work: Work, most_variants: int = 1) -> None:
        self.given, self._most_variants = work, most_variants
        self._scratches: dict[bool, Scratch] = {}
        self._variants: dict[tuple[str, str], Work] = {}  # the latest last
        self._reads = WeakKeyDictionary[Job, set[int]]()  # the ids of arrays
        self._written: set[int] = set()
        self._latest: Hashable = None

    def work(self, plan: Plan, edits: Edits = ()) -> Any:
        """The copy that runs under a plan. Its arrays hold what the last run left in them."""
        # A change of transfer mode would unpin the arrays, so each mode has a form of its own.
        key = repr(edits), plan.transfer
        work = self._variants.pop(key, None) or afresh(edited(self._scratch(plan).work, edits))
        self._variants[key] = work
        for oldest in [each for each in self._variants if each[1] == key[1]][
            : -self._most_variants
        ]:
            del self._variants[oldest]
        return work

    def restore(self, plan: Plan, edits: Edits = ()) -> None:
        """Put back the arrays that it reads, if any run may have written them."""
        work, needless = self.work(plan, edits), set[int]()
        if is_plain_job(work):
            with suppress(LabError):  # the run will say why, unless it can do without that device
                if work not in self._reads:
                    self._reads[work] = self._arrays_read(work, plan)
                needless = set(map(id, data_in(work))) - (self._reads[work] & self._written)
        self._scratch(plan).restore(needless)

    def run(
        self,
        plan: Plan,
        edits: Edits = (),
        options: RunOptions = _WARM_UP,
        before_each: Callable[[], object] = lambda: None,
    ) -> Run:
        """A warm run."""

        def restore() -> None:
            before_each()
            self.restore(plan, edits)

        run = warm_run(work := self.work(plan, edits), plan, restore, options)
        latest, self._latest = self._latest, (id(work), plan)
        if latest != self._latest and run.wall < _FORGETS_CACHES_SECONDS:
            return warm_run(work, plan, restore, options)
        return run

    def _arrays_read(self, job: Job, plan: Plan) -> set[int]:
        """Those that it may write are added to `_written`."""
        read = set[int]()
        for usage in prepare(job, plan).usages:
            arrays = {id(data_of(job.args[i])) for i in usage.argument.positions}
            self._written |= arrays if usage.writes else set()
            read |= arrays if usage.reads else set()
        return read

    def _scratch(self, plan: Plan) -> Scratch:
        # A pageable copy of an array that another plan has pinned runs at a pinned one's speed.
        if (is_pageable := plan.transfer == "copy") not in self._scratches:
            self._scratches[is_pageable] = Scratch(self.given)
        return self._scratches[is_pageable]


def warm_run(
    job: Work, plan: Plan, restore: Callable[[], None], options: RunOptions = _WARM_UP
) -> Run:
    """The first run that had nothing to build, pin or tune. `restore` resets the job's inputs."""
    for _ in range(_MOST_RUNS):
        restore()
        recording, is_warm = run_work(job, plan, options)
        if is_warm:
            break
    with driver_calls():
        recording.resolve()  # an event may keep its buffers alive
    return Run(recording, plan)
