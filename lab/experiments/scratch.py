"""Work on copies of its arrays, and runs of it that have paid what is paid only once."""

from collections.abc import Callable, Container, Hashable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from lab.devices.guard import driver_calls
from lab.engine.request import RunOptions
from lab.engine.run import prepare, run_work
from lab.experiments.variants import Edits, edited
from lab.jobs.job import Job, data_of
from lab.jobs.work import Work, afresh, data_in, is_plain_job, written_in
from lab.memory.blocks import copy_into
from lab.memory.buffer import Resident, follow
from lab.memory.elements import Layout, clusters
from lab.records.errors import LabError
from lab.records.plan import Plan
from lab.results.run import Run

_MOST_RUNS = 40
_FORGETS_CACHES_SECONDS = 0.005  # a shorter run is slowed by whatever ran before it
_WARM_UP = RunOptions(is_warm_up=True)


class Scratch:
    """`work` is the copy. Its arrays keep their strides, alignment and overlaps, so that they take
    the same routes. With `as_arrays`, a plain array stands in for each `lab.Buffer`.
    """

    def __init__(self, work: Work, as_arrays: bool = False) -> None:
        every, changing = data_in(work), set(map(id, written_in(work)))
        twins: dict[int, Any] = {}
        self._restorers: list[tuple[object, Callable[[], object]]] = []  # with what each sets
        arrays = (each for each in every if isinstance(each, np.ndarray))
        for cluster in clusters(each for each in arrays if not each.dtype.hasobject):
            for array, twin in zip(cluster.arrays, Layout.of(cluster).allocate(), strict=True):
                copy_into(twin, array)
                twins[id(array)] = view = twin.view()
                view.flags.writeable = array.flags.writeable
                if id(array) in changing and array.flags.writeable:
                    self._restorers.append((view, partial(copy_into, twin, array)))
        wholes: dict[object, Any] = {}
        for buffer in (data for data in every if isinstance(data, Resident)):
            store = buffer.view.store
            if store not in wholes:
                start = buffer.snapshot()
                wholes[store] = start.copy() if as_arrays else type(buffer)(start.copy())
                put: Any = copy_into if as_arrays else Resident.overwrite
                self._restorers.append((wholes[store], partial(put, wholes[store], start)))
            twins[id(buffer)] = follow(buffer.path, wholes[store])
        self.work = afresh(work, twins)

    def restore(self, except_for: Container[int] = ()) -> None:
        """Undo what a run did to its own inputs, so that the next does the same work.

        except_for: the ids of those of the copy's arrays that need no restoring.
        """
        for data, restorer in self._restorers:
            if id(data) not in except_for:
                restorer()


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
