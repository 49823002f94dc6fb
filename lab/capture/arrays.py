"""The arrays of a replay: one for each of a capture's buffers, seen in its kernels' types."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from lab.compiler.signature import SCALARS
from lab.jobs.job import Image
from lab.memory.buffer import Resident
from lab.memory.elements import PAGE, clusters, fields_of, page_aligned
from lab.memory.images import channel_dtype
from lab.records.launches import ImageLayout, View
from lab.records.units import Bytes

# half is left out because it needs an extension.
C_TYPES = {code: name for name, code in SCALARS.items() if name != "half"}


class Arrays:
    """Each byte starts as the first of the views that has a snapshot of it found it."""

    def __init__(self, views: Sequence[View], snapshots: Sequence[Bytes]) -> None:
        self._typed: dict[object, NDArray[Any]] = {}
        self._dtypes: dict[int, np.dtype[Any]] = {}  # as a kernel first saw each buffer
        self._extents: dict[int, tuple[int, int]] = {}
        for buffer, start, end, *_ in views:
            low, high = self._extents.get(buffer, (start, end))
            self._extents[buffer] = min(low, start), max(high, end)
        self._memories = {
            buffer: page_aligned(high - low + low % PAGE)[low % PAGE :]
            for buffer, (low, high) in self._extents.items()
        }
        earliest: dict[object, View] = {}
        for view in (view for view in views if view.snapshot is not None):
            earliest.setdefault(view[:3], view)
        for view in reversed(earliest.values()):
            self.bytes_of(view)[:] = snapshots[view.snapshot or 0]

    def bytes_of(self, view: View) -> Bytes:
        low, _ = self._extents[view.buffer]
        return self._memories[view.buffer][view.start - low : view.end - low]

    def starts_inside(self, view: View) -> bool:
        """Whether another view of its buffer may start before it."""
        return view.start > self._extents[view.buffer][0]

    def typed(self, view: View, dtype: np.dtype[Any], unit: int = 1) -> NDArray[Any]:
        """A pool's buffer may be longer than a whole number of elements."""
        self._dtypes.setdefault(view.buffer, dtype)
        raw = self.bytes_of(view)
        array = raw[: raw.size // unit * unit].view(dtype)
        return self._typed.setdefault((view[:2], dtype, array.size), array)

    def image(self, view: View, layout: ImageLayout) -> Image:
        flat, shape = self.typed(view, channel_dtype(layout.channel_type)), layout.sizes[::-1]
        pixels = flat.reshape(shape if flat.size == prod(shape) else (*shape, -1))
        return Image(pixels, (layout.order, layout.channel_type), layout.kind)

    def dtype_for(self, views: Sequence[View], sizes: Iterable[int] = ()) -> np.dtype[Any]:
        """The type to move them in, of which `sizes` too must be whole multiples.

        Floats are moved as floats, since `verify` holds anything else to every bit.
        """
        seen = next(
            (self._dtypes[v.buffer] for v in views if v.buffer in self._dtypes), np.dtype("u4")
        )
        numbers = [each.dtype for each in fields_of(seen) if not each.is_padding]
        floats = [each for each in numbers if each.kind == "f"]
        edges = [*sizes, *(edge for view in views for edge in (view.start, view.end))]
        for dtype in (*floats, *numbers, np.dtype("u2")):
            if dtype.str[1:] in C_TYPES and not any(edge % dtype.itemsize for edge in edges):
                return dtype
        return np.dtype("u1")


def with_overlaps_shared(args: Sequence[Any]) -> tuple[Any, ...]:
    """A job takes sub-buffers that overlap only as views of one `lab.Buffer`."""
    shared = {}
    for cluster in clusters(each for each in args if isinstance(each, np.ndarray)):
        spans = {(each.ctypes.data, each.nbytes) for each in cluster.arrays}
        if len(spans) > 1 and len({each.dtype for each in cluster.arrays}) == 1:
            first, size = cluster.arrays[0], cluster.arrays[0].itemsize
            whole = Resident(as_strided(first, ((cluster.high - cluster.low) // size,)))
            for each in cluster.arrays:
                start = (each.ctypes.data - cluster.low) // size
                shared[id(each)] = whole[start : start + each.size]
    return tuple(shared.get(id(arg), arg) for arg in args)
