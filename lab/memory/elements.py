"""The memory of numpy arrays: which of them share it, and any dtype as plain numbers."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from lab.records.units import Bytes

PAGE = 4096
_WIDEST_ALIGNMENT = 128


class Field(NamedTuple):
    """A run of scalars of one type inside an element."""

    offset: int
    dtype: np.dtype[Any]
    length: int
    is_padding: bool = False

    def view(self, raw: Bytes, element_size: int) -> NDArray[Any]:
        """This field of every element in `raw`, a row each."""
        end = self.offset + self.length * self.dtype.itemsize
        return raw.reshape(-1, element_size)[:, self.offset : end].view(self.dtype)


class Cluster(NamedTuple):
    low: int  # addresses
    high: int
    arrays: list[NDArray[Any]]  # the lowest first


class Layout(NamedTuple):
    """How a cluster's arrays lie in their memory, and that memory against an alignment."""

    size: int
    misalignment: int
    views: list[tuple[tuple[int, ...], np.dtype[Any], int, tuple[int, ...]]]

    @classmethod
    def of(cls, cluster: Cluster) -> "Layout":
        low = cluster.low
        views = [(a.shape, a.dtype, a.ctypes.data - low, a.strides) for a in cluster.arrays]
        return cls(cluster.high - low, low % _WIDEST_ALIGNMENT, views)

    def allocate(self) -> list[NDArray[Any]]:
        """Empty arrays that lie so, in new memory."""
        memory = np.empty(self.size + _WIDEST_ALIGNMENT, np.uint8)
        origin = (self.misalignment - memory.ctypes.data) % _WIDEST_ALIGNMENT
        return [
            np.ndarray(shape, dtype, memory, origin + offset, strides)
            for shape, dtype, offset, strides in self.views
        ]


def clusters(arrays: Iterable[NDArray[Any]]) -> list[Cluster]:
    """Arrays whose bounds overlap, directly or through others, are in one cluster."""
    found: list[Cluster] = []
    for array in sorted({id(each): each for each in arrays if each.size}.values(), key=byte_bounds):
        low, high = byte_bounds(array)
        if found and low < found[-1].high:
            found[-1].arrays.append(array)
            found[-1] = found[-1]._replace(high=max(high, found[-1].high))
        else:
            found.append(Cluster(low, high, [array]))
    return found


def as_bytes(array: NDArray[Any]) -> Bytes:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)


def page_aligned(size: int) -> Bytes:
    """Zeros that start on a page, as a driver's own buffers do. Every page has been touched."""
    memory = np.full(size + PAGE, 0, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:size]


def as_bits(values: NDArray[Any]) -> NDArray[Any]:
    """Compared as bits, NaN equals itself and -0.0 differs from 0.0."""
    return values.view(f"u{values.itemsize}")


@lru_cache(maxsize=256)
def fields_of(dtype: np.dtype[Any]) -> tuple[Field, ...]:
    """Fields that cover every byte of an element once."""
    fields: list[Field] = []
    position = 0
    end = Field(dtype.itemsize, np.dtype("u1"), 0, is_padding=True)
    for field in [*sorted(_scalars(dtype, 0), key=lambda field: field.offset), end]:
        if field.offset < position:  # another member of a union
            continue
        if field.offset > position:
            fields.append(Field(position, np.dtype("u1"), field.offset - position, True))
        last = fields[-1] if fields else None
        if last and (last.dtype, last.is_padding) == (field.dtype, field.is_padding):
            fields[-1] = last._replace(length=last.length + field.length)
        elif field.length:
            fields.append(field)
        position = field.offset + field.length * field.dtype.itemsize
    return tuple(fields)


def _scalars(dtype: np.dtype[Any], offset: int, is_padding: bool = False) -> Iterator[Field]:
    if dtype.names and dtype.fields:
        for name in dtype.names:
            member, start = dtype.fields[name][:2]
            # pyopencl.cltypes gives the unused fourth place of a float3 this name.
            yield from _scalars(member, offset + start, is_padding or name == "padding0")
    elif dtype.subdtype:
        for start in range(offset, offset + dtype.itemsize, dtype.base.itemsize):
            yield from _scalars(dtype.base, start, is_padding)
    elif dtype.kind == "c" and dtype.itemsize <= 16:
        yield Field(offset, np.dtype(f"f{dtype.itemsize // 2}"), 2, is_padding)
    elif dtype.kind in "iuf" and dtype.itemsize <= 8:
        yield Field(offset, dtype, 1, is_padding)
    else:
        yield Field(offset, np.dtype("u1"), dtype.itemsize, is_padding)
