"""Arrays that stay on the devices from one run to the next."""

import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from time import perf_counter
from typing import Any, Self

import numpy as np
import pyopencl as cl
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from lab.devices.discovery import Device, Devices
from lab.devices.events import Timed
from lab.devices.guard import driver_calls, holding
from lab.memory import transfer
from lab.memory.elements import as_bytes
from lab.memory.store import BufferView, Store
from lab.records.boxes import Box
from lab.records.errors import LabError, RunError

_MOST_TRANSFERS = 100_000
_STEP_BYTES = 2**20  # that are compared at once


class _BufferStore(Store):
    """`seen` is the user's array as the buffer last knew it, which shows up a direct write."""

    def __init__(self, array: NDArray[Any]) -> None:
        super().__init__(array, "", writes=True, is_resident=True)
        self.host[...] = array
        self.seen, self.is_superseded = self.raw.copy(), False
        self._supersede_earlier_buffers()

    def download(self, box: Box) -> None:
        try:
            with driver_calls() if self.current().gaps(box) else nullcontext():
                for extent in self.holders(box):
                    transfer.download_now(extent)
        except cl.Error as error:
            raise RunError(f"Reading a Buffer back failed: {error}") from error

    def bring_back(self, box: Box, kernels_win: bool = False) -> int | None:
        """Join what the devices wrote with what was written directly to the array.

        Returns the first element that both changed. There the direct write stays, unless
        `kernels_win`.
        """
        self.download(box)
        item, clash = self.host.itemsize, None
        theirs = as_bytes(np.ascontiguousarray(self.array, self.host.dtype))
        step = max(_STEP_BYTES // item, 1) * item
        for start in range(box.start, box.end, step) if not self.is_superseded else ():
            part = slice(start, min(start + step, box.end))
            own, direct, seen = (
                each[part].view(f"V{item}") for each in (self.raw, theirs, self.seen)
            )
            if not np.array_equal(theirs[part], self.seen[part]):
                is_direct = direct != seen
                both = np.flatnonzero(is_direct & (own != seen) & (own != direct))
                clash = start // item + int(both[0]) if clash is None and both.size else clash
                np.copyto(
                    own, direct, where=is_direct & (own == seen) if kernels_win else is_direct
                )
                self.written(None, Box(part.start, part.stop))
        self.write_back(box.start, box.end)
        self.agrees(box)
        return clash

    def agrees(self, box: Box) -> None:
        """The host's memory and the user's array now hold the same there."""
        self.seen[box.start : box.end] = self.raw[box.start : box.end]
        self.written_back = self.written_back.plus(box)

    def clash_message(self, element: int, winner: str) -> str:
        index = ", ".join(map(str, np.unravel_index(element, self.array.shape)))
        return (
            f"A kernel wrote element [{index}] of a Buffer, and so did a direct write to its "
            f"array. The array now has the value of {winner}. "
            "Write to it inside `with buf.host():`, so that the two come in order."
        )

    def _supersede_earlier_buffers(self) -> None:
        """What an earlier buffer of the array has not written back, it now must not by itself."""
        new = self.array
        for earlier in list(_stores):
            if np.may_share_memory(old := earlier.array, new):
                (low, high), origin = byte_bounds(new), old.ctypes.data
                taken = Box(max(low - origin, 0), min(high - origin, earlier.size))
                if old.__array_interface__ == new.__array_interface__:
                    taken, earlier.is_superseded = earlier.whole, True
                elif not (old.flags.c_contiguous and new.flags.c_contiguous):
                    continue
                earlier.written_back = earlier.written_back.plus(taken)
        _stores.add(self)


_stores = weakref.WeakSet[_BufferStore]()  # of every buffer


class Resident:
    """A buffer's state and rules. `lab.Buffer` is its front, and adds the tables.

    Its store has host memory of its own, through which data passes between devices, so the user's
    array changes only when asked to.
    """

    def __init__(self, x: NDArray[Any], wipe: bool = False) -> None:
        if not isinstance(x, np.ndarray) or not x.size or not x.ndim or x.dtype.hasobject:
            raise LabError("lab.Buffer takes a numeric numpy array with at least one row.")
        if x.flags.f_contiguous and not x.flags.c_contiguous:
            raise LabError(
                "lab.Buffer takes a C-ordered array: pass np.ascontiguousarray(x) or x.T."
            )
        self.store = store = _BufferStore(x)
        self.whole: Resident | None = None  # for a view, the buffer, which it keeps alive
        self.path: tuple[slice | tuple[int, ...], ...] = ()  # the slices and shapes that made it
        self._view = BufferView(store, store.host)
        self._transfers = transfers = deque[tuple[Device, Timed]](maxlen=_MOST_TRANSFERS)
        self._origin = perf_counter()
        store.on_transfer = lambda device, command: transfers.append((device, command))
        self._release = weakref.finalize(self, _release, store, wipe)
        self._release.atexit = wipe

    def __len__(self) -> int:
        return len(self._view.array)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.array.shape

    def __getitem__(self, rows: slice) -> Self:
        """A view: a kernel gets a pointer to its first row."""
        chosen = range(len(self))[rows] if isinstance(rows, slice) else None
        if not chosen or chosen.step != 1:
            raise LabError(f"A view of a Buffer is buf[start:end], with 1 to {len(self)} rows.")
        rows = slice(chosen.start, chosen.stop)
        return self._derived(rows, self._view.array[rows])

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """A view of the same data in another shape, as in numpy. `rows=` counts its rows."""
        try:
            array = np.atleast_1d(self._view.array.reshape(*shape))  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise LabError(f"Cannot reshape a Buffer of shape {self.shape}: {error}.") from error
        return self._derived(array.shape, array)

    def _derived(self, step: slice | tuple[int, ...], array: NDArray[Any]) -> Self:
        self.store.check_usable()
        view, own = object.__new__(type(self)), BufferView(self.store, array)
        vars(view).update(vars(self), whole=self.whole or self, path=(*self.path, step), _view=own)
        return view

    @property
    def view(self) -> BufferView:
        self.store.check_usable()
        return self._view

    def _holders(self) -> list[tuple[int, int, str]]:
        """Each range of the array's rows, with who has its current data."""
        store, (first, last, *_) = self.store, self._view.box
        store.check_open()
        held = {"array": store.written_back, "host": store.current()}
        labels = Devices(copy.worker.device for copy in store.copies).labels
        held |= zip(labels, map(store.current, store.copies), strict=True)
        row = (last - first) // len(self)
        # Another view may have cut a row in two, and that row is then listed by itself.
        cuts = [e - first for each in held.values() for e in each.edges if first < e < last]
        edges = {0, len(self), *(cut // row for cut in cuts), *(-(-cut // row) for cut in cuts)}
        found = []
        for start, end in pairwise(sorted(edges)):
            box = Box(first + start * row, first + end * row)
            who = ", ".join(name for name, ranges in held.items() if not ranges.gaps(box))
            found.append((start, end, who or "several"))
        return found

    def get(self) -> NDArray[Any]:
        """Bring the data back into the array, and return that."""
        with holding((store := self.store).lock):
            store.check_open()
            # With a host view open, the array is the user's to write.
            if not store.open_views and (clash := store.bring_back(self._view.box)) is not None:
                raise LabError(store.clash_message(clash, "the direct write"))
        array: NDArray[Any] = follow(self.path, store.array)
        return array

    @contextmanager
    def host(self) -> Iterator[NDArray[Any]]:
        """The array, current, to read or change. The devices get it anew afterwards."""
        with holding((store := self.store).lock):
            array, box = self.get(), self._view.box
            store.open_views += 1
            try:
                yield array
            finally:
                store.open_views -= 1
                self._view.array[...] = array
                store.written(None, box)
                store.agrees(box)
                if not np.may_share_memory(array, store.array):  # a strided array was reshaped
                    store.write_back(box.start, box.end)

    def snapshot(self) -> NDArray[Any]:
        """A copy of the whole buffer's current data. The array stays as it is."""
        with holding(self.store.lock):
            self.store.download(self.store.whole)
            return self.store.host.copy()

    def overwrite(self, values: NDArray[Any]) -> None:
        """Replace this buffer's or view's data, wherever it is current, so that it stays there."""
        store, box = self.store, self.view.box
        self._view.array[...] = values
        store.written_back = store.written_back.minus(box)
        with driver_calls():
            for _, copy, held in store.holders(box):
                for start, end, *_ in held.spans():
                    if copy:
                        part = store.raw[start:end]
                        cl.enqueue_copy(copy.worker.uploads, copy.memory, part, dst_offset=start)

    def close(self) -> None:
        """Bring the data back, and release the devices' memory. A view only does the first."""
        with holding(self.store.lock):
            if self.store.open_views and not self.whole:
                raise LabError("A Buffer cannot be closed inside its own `with buf.host():`.")
            try:
                if not self.store.is_closed:
                    self.get()
            finally:
                if not self.whole:
                    self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        title = f"Buffer of {self.store.array.dtype}{list(self.shape)}"
        if self.store.is_closed:
            return f"{title}, closed"
        lines = (f"  [{start}:{end}] is current on: {who}" for start, end, who in self._holders())
        return "\n".join([title, *lines])


def follow(path: Sequence[slice | tuple[int, ...]], whole: Any) -> Any:
    """The view of another array or buffer that a view's `path` leads to."""
    for step in path:
        whole = whole[step] if isinstance(step, slice) else whole.reshape(step)
    return whole


def _release(store: _BufferStore, wipe: bool) -> None:
    """Collection comes at a time that nobody chose, so it writes only what would be lost."""
    with driver_calls() if store.copies else nullcontext():
        try:
            for gap in store.written_back.gaps(store.whole):
                for span in gap.spans():
                    if (clash := store.bring_back(span, kernels_win=True)) is not None:
                        warnings.warn(store.clash_message(clash, "the kernel"), stacklevel=1)
        finally:
            store.release(wipe)
