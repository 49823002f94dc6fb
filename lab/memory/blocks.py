"""Working through large arrays a block at a time, on many threads. Stop acts between blocks."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from lab.devices.guard import checkpoint
from lab.devices.threads import COPY_THREADS, in_parallel

T = TypeVar("T")

_BLOCK_BYTES = 2**21  # temporaries stay in a cache, and Python's own cost stays small
_BLOCKS_AT_ONCE = 16 * COPY_THREADS


def by_block(function: Callable[[slice], T], rows: int, row_bytes: int) -> list[T]:
    """What the function gives for each block of so many rows, in order."""
    step = max(_BLOCK_BYTES // max(row_bytes, 1), 1)
    results: dict[int, T] = {}

    def work(start: int) -> None:
        results[start] = function(slice(start, min(start + step, rows)))

    starts = range(0, rows, step)
    for first in range(0, len(starts), _BLOCKS_AT_ONCE):
        checkpoint()
        in_parallel(work, starts[first : first + _BLOCKS_AT_ONCE])
    return [results[start] for start in starts]


def fill_by_rows(
    array: NDArray[Any], function: Callable[[slice], object], row_bytes: int = 0
) -> None:
    """Fill an array with what the function gives for each block of its rows.

    row_bytes: how far apart the rows lie, if there are gaps between them.
    """

    def fill(rows: slice) -> None:
        array[rows] = function(rows)

    by_block(fill, len(array), row_bytes or array[:1].nbytes)


def copy_into(target: NDArray[Any], source: NDArray[Any]) -> None:
    """`target[...] = source`, for arrays of one shape."""
    if not target.ndim or (target.flags.c_contiguous and source.flags.c_contiguous):
        target, source = target.reshape(-1), source.reshape(-1)
    by_block(lambda rows: np.copyto(target[rows], source[rows]), len(target), target[:1].nbytes)


def compact_copy(array: NDArray[Any]) -> NDArray[Any]:
    """A copy in C order and in the machine's byte order."""
    copy_into(copy := np.empty(array.shape, array.dtype.newbyteorder("=")), array)
    return copy


def are_equal(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """Whether two flat arrays of integers are."""
    return all(by_block(lambda b: np.array_equal(one[b], other[b]), len(one), one.itemsize))
