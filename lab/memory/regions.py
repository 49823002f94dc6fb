"""Telling which arrays lie in the same memory."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray


class Region(NamedTuple):
    low: int  # addresses
    high: int
    arrays: list[NDArray[Any]]  # the lowest first


def regions(arrays: Iterable[NDArray[Any]]) -> list[Region]:
    """Arrays whose bounds overlap, directly or through others, share a region."""
    found: list[Region] = []
    for array in sorted({id(each): each for each in arrays if each.size}.values(), key=byte_bounds):
        low, high = byte_bounds(array)
        if found and low < found[-1].high:
            found[-1].arrays.append(array)
            found[-1] = found[-1]._replace(high=max(high, found[-1].high))
        else:
            found.append(Region(low, high, [array]))
    return found
