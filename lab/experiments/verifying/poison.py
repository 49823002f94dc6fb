"""Data that is sure to be wrong, and unlikely to crash a kernel that reads it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.memory.blocks import by_block, fill_by_rows
from lab.memory.elements import as_bits, as_bytes, fields_of

Array = NDArray[Any]
Spoiler = Callable[[Array], object]  # gives the wrong values for some rows of a field

_PATTERN = 0xA5A5A5A5A5A5A5A5


def poison(array: Array, element: np.dtype[Any], is_read: bool = True) -> Array:
    """An array that differs everywhere from the given C-ordered one.

    Floats become NaN, which spreads through arithmetic. Integers that are read may be indices, so
    each becomes the farther end of the array's own range. The rest become a pattern that no sum
    would start from.
    """

    def spoiler(values: Array) -> Spoiler:
        if values.dtype.kind == "f":
            return _not_a_number
        return _to_the_far_end(values, np.asarray) if is_read else _patterned

    return _spoiled(array, element, spoiler)


def quiet_poison(array: Array, element: np.dtype[Any]) -> Array:
    """Poison for kernels that `poison` gets past.

    fmax and comparisons swallow NaN, and `x != 0` swallows either end of a range.
    """

    def spoiler(values: Array) -> Spoiler:
        return _to_the_far_end(values, _finite) if values.dtype.kind == "f" else np.logical_not

    return _spoiled(array, element, spoiler)


def other_data(array: Array, element: np.dtype[Any], seed: int) -> Array:
    """Small random numbers, in an array like the given one.

    Integers that vary may be codes or counts, so they only change places.
    """
    random = np.random.default_rng(seed)

    def spoiler(values: Array) -> Spoiler:
        is_float = values.dtype.kind == "f"
        if not is_float and values.min() < values.max():
            return lambda rows: rows[::-1]
        drawn = random.uniform(-2, 2, 10_007) if is_float else random.integers(1, 10, 10_007)
        return lambda rows: np.resize(drawn, rows.shape)

    return _spoiled(array, element, spoiler)


def _spoiled(array: Array, element: np.dtype[Any], spoiler: Callable[[Array], Spoiler]) -> Array:
    def fill(target: Array, source: Array) -> None:
        spoil = spoiler(source)
        fill_by_rows(target, lambda rows: spoil(source[rows]), element.itemsize)

    wrong = np.empty_like(array)
    for field in fields_of(element):
        fill(*(field.view(as_bytes(each), element.itemsize) for each in (wrong, array)))
    return wrong


def _not_a_number(rows: Array) -> object:
    was_nan = np.isnan(rows)
    return np.where(was_nan, 1, np.nan) if was_nan.any() else np.nan


def _patterned(rows: Array) -> Array:
    bits = as_bits(rows)
    pattern = bits.dtype.type(_PATTERN >> 64 - 8 * rows.itemsize)
    return ((bits == pattern) ^ pattern).view(rows.dtype)  # type: ignore[no-any-return]


def _finite(rows: Array) -> Array:
    return rows if np.isfinite(rows).all() else np.nan_to_num(rows)


def _to_the_far_end(values: Array, cleaned: Callable[[Array], Array]) -> Spoiler:
    def extremes(rows: slice) -> tuple[Any, Any]:
        return (own := cleaned(values[rows])).min(), own.max()

    lows, highs = zip(*by_block(extremes, len(values), values[:1].nbytes), strict=True)
    ends = np.array([max(highs), min(lows)])
    high, low = ends.tolist()
    if low == high:
        return lambda _: low == 0
    middle = (low + high) // 2 if isinstance(low, int) else low / 2 + high / 2
    return lambda rows: ends.take((cleaned(rows) > middle).view(np.uint8))
