"""Data that is sure to be wrong, and unlikely to crash a kernel that reads it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.memory.elements import as_bits, as_bytes, fields_of

_PATTERN = 0xA5A5A5A5A5A5A5A5


def poison(array: NDArray[Any], element: np.dtype[Any], is_read: bool = True) -> NDArray[Any]:
    """An array that differs everywhere from the given C-ordered one.

    Floats become NaN, which spreads through arithmetic. Integers that are read may be indices, so
    each becomes the farther end of the array's own range. The rest become a pattern that no sum
    would start from.
    """
    wrong = array.copy()
    for field in fields_of(element):
        values = field.view(as_bytes(wrong), element.itemsize)
        if values.dtype.kind == "f":
            was_nan = np.isnan(values)
            values[...] = np.nan
            values[was_nan] = 1
            continue
        if not is_read:
            bits = as_bits(values)
            pattern = _PATTERN >> 64 - 8 * values.itemsize
            bits[...] = bits == pattern
            bits ^= pattern
            continue
        _to_the_far_end(values)
    return wrong


def quiet_poison(array: NDArray[Any], element: np.dtype[Any]) -> NDArray[Any]:
    """Poison for kernels that `poison` gets past.

    fmax and comparisons swallow NaN, and `x != 0` swallows either end of a range.
    """
    wrong = array.copy()
    for field in fields_of(element):
        values = field.view(as_bytes(wrong), element.itemsize)
        if values.dtype.kind == "f":
            np.nan_to_num(values, copy=False)
            _to_the_far_end(values)
        else:
            values[...] = values == 0
    return wrong


def _to_the_far_end(values: NDArray[Any]) -> None:
    low, high = values.min().item(), values.max().item()
    if low == high:
        values[...] = low == 0
    else:
        upper = values > ((low + high) // 2 if isinstance(low, int) else low / 2 + high / 2)
        values[...] = high
        values[upper] = low
