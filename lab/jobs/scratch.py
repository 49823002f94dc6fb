"""Work on copies of its arrays."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import numpy as np

from lab.jobs.work import Work, afresh, data_in, written_in
from lab.memory.blocks import copy_into
from lab.memory.buffer import Resident, follow
from lab.memory.elements import Layout, clusters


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
