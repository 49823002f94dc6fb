"""Work on copies of its arrays, and running it until it has paid what is paid only once."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.engine.request import RunOptions
from lab.engine.run import run_work
from lab.jobs.job import Out, data_of
from lab.jobs.work import Work, afresh, data_in, jobs_of, written_in
from lab.memory.buffer import Resident, follow
from lab.memory.elements import Cluster, clusters
from lab.records.plan import Plan
from lab.results.run import Run

_WIDEST_ALIGNMENT = 128
_MOST_RUNS = 40


class Scratch:
    """`work` is the copy. Its arrays keep their strides, alignment and overlaps, so that they take
    the same routes. With `as_arrays`, a plain array stands in for each `lab.Buffer`.
    """

    def __init__(self, work: Work, as_arrays: bool = False) -> None:
        jobs, every = jobs_of(work), data_in(work)
        changing = set(map(id, written_in(work)))
        if len(jobs) == 1:  # and so nothing reads what a lab.Out held
            changing &= {id(data_of(arg)) for arg in jobs[0].args if not isinstance(arg, Out)}
        self._twins: dict[int, Any] = {}
        self._restorers: list[tuple[object, Callable[[], object]]] = []  # with what each sets
        for cluster in clusters(data for data in every if isinstance(data, np.ndarray)):
            self._copy_cluster(cluster, changing)
        wholes: dict[object, Any] = {}
        for buffer in (data for data in every if isinstance(data, Resident)):
            store = buffer.view.store
            if store not in wholes:
                start = buffer.snapshot()
                wholes[store] = start.copy() if as_arrays else type(buffer)(start.copy())
                put: Any = np.copyto if as_arrays else Resident.overwrite
                self._restorers.append((wholes[store], partial(put, wholes[store], start)))
            self._twins[id(buffer)] = follow(buffer.path, wholes[store])
        self.work = afresh(work, self._twins)

    def restore(self, except_for: Container[int] = ()) -> None:
        """Undo what a run did to its own inputs, so that the next does the same work.

        except_for: the ids of those of the copy's arrays that need no restoring.
        """
        for data, restorer in self._restorers:
            if id(data) not in except_for:
                restorer()

    def _copy_cluster(self, cluster: Cluster, changing: set[int]) -> None:
        memory = np.empty(cluster.high - cluster.low + _WIDEST_ALIGNMENT, np.uint8)
        origin = (cluster.low - memory.ctypes.data) % _WIDEST_ALIGNMENT - cluster.low
        for array in (each for each in cluster.arrays if not each.dtype.hasobject):
            twin: NDArray[Any] = np.ndarray(
                array.shape, array.dtype, memory, origin + array.ctypes.data, array.strides
            )
            twin[...] = array
            self._twins[id(array)] = view = twin.view()
            view.flags.writeable = array.flags.writeable
            if id(array) in changing and array.flags.writeable:
                self._restorers.append((view, partial(np.copyto, twin, array)))


def warm_run(job: Work, plan: Plan, restore: Callable[[], None]) -> Run:
    """The first run that had nothing to build, pin or tune. `restore` resets the job's inputs."""
    for _ in range(_MOST_RUNS):
        restore()
        recording, is_warm = run_work(job, plan, RunOptions(is_warm_up=True))
        if is_warm:
            break
    return Run(recording, plan)
