"""A job on copies of its arrays."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from lab.runtime.binding import Binding
from lab.runtime.elements import as_bytes
from lab.runtime.job import Access, Job

_WIDEST_ALIGNMENT = 128


class Scratch:
    """`job` is the copy; `arrays` holds its data, one array for each of the binding's uses.

    The copies keep their originals' strides and alignment, so that they take the same routes,
    unless `compact` asks for plain C-ordered arrays.
    """

    def __init__(self, job: Job, binding: Binding, compact: bool = False) -> None:
        self.arrays: list[NDArray[Any]] = []
        args = list(job.args)
        for use in binding.uses:
            native = use.array.dtype.newbyteorder("=")
            copy = np.array(use.array, native, order="C") if compact else _twin(use.array)
            self.arrays.append(copy)
            for position in use.positions:
                args[position] = _standing_in(args[position], copy, keep_flags=not compact)
        self.job = replace(job, args=tuple(args))
        self._uses = binding.uses

    def restore(self) -> None:
        """Undo what a run did to its own inputs, so that the next does the same work."""
        for use, copy in zip(self._uses, self.arrays, strict=True):
            if use.writes and use.reads:
                copy[...] = use.array


def _twin(array: NDArray[Any]) -> NDArray[Any]:
    low, high = byte_bounds(array)
    memory = np.empty(high - low + _WIDEST_ALIGNMENT, np.uint8)
    offset = (low - memory.ctypes.data) % _WIDEST_ALIGNMENT + array.ctypes.data - low
    twin: NDArray[Any] = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    twin[...] = array
    return twin


def _standing_in(arg: Any, copy: NDArray[Any], keep_flags: bool) -> Any:
    """The argument with `copy` for its array. One array may be passed in several shapes."""
    original = arg.array if isinstance(arg, Access) else arg
    view = copy.view()
    if original.itemsize != copy.itemsize or original.dtype.kind != copy.dtype.kind:
        view = as_bytes(copy).view(original.dtype)
    view = view.reshape(original.shape)
    view.flags.writeable = original.flags.writeable or not keep_flags
    return replace(arg, array=view) if isinstance(arg, Access) else view
