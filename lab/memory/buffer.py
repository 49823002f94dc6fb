"""Arrays that stay on the devices from one run to the next."""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from time import perf_counter
from typing import Any, Self

import numpy as np
import pandas as pd
import pyopencl as cl
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from lab.devices.discovery import Device, Devices
from lab.devices.guard import driver_calls
from lab.devices.recorder import Recorder, Timed
from lab.devices.tables import trace_of
from lab.memory import transfer
from lab.memory.store import BufferView, Store
from lab.records.boxes import spans_of
from lab.records.errors import LabError, RunError
from lab.records.trace import NO_CHUNK, Trace

_MOST_TRANSFERS = 100_000
_stores = weakref.WeakSet[Store]()  # of every buffer


class Resident:
    """A buffer's state and rules. `lab.Buffer` is its front, and adds the timeline.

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
        self.store = store = Store(x, "", writes=True, is_resident=True)
        store.host[...] = x
        _supersede_earlier_buffers(store)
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

    @property
    def holders(self) -> pd.DataFrame:
        """Who has the current data, a row for each range of the array's rows."""
        store, (first, last) = self.store, self._view.span
        store.check_open()
        held = {"array": store.written_back, "host": store.on_host}
        labels = Devices(copy.worker.device for copy in store.copies).labels
        held |= {label: copy.current for label, copy in zip(labels, store.copies, strict=True)}
        row = (last - first) // len(self)
        # Another view may have cut a row in two, and that row is then listed by itself.
        cuts = [
            edge - first for each in held.values() for edge in each.edges if first < edge < last
        ]
        edges = sorted(
            {0, len(self), *(cut // row for cut in cuts), *(-(-cut // row) for cut in cuts)}
        )
        table = pd.DataFrame({"start": edges[:-1], "end": edges[1:]})
        table["current on"] = [
            ", ".join(name for name, ranges in held.items() if not ranges.gaps(start, end))
            or "several"
            for start, end in first + table.values * row
        ]
        return table

    def get(self) -> NDArray[Any]:
        """Bring the data back into the array, and return that."""
        self.store.check_open()
        if not self.store.open_views:  # or it would undo what the user is writing
            _write_back(self.store, *self._view.span)
        array: NDArray[Any] = follow(self.path, self.store.array)
        return array

    @contextmanager
    def host(self) -> Iterator[NDArray[Any]]:
        """The array, current, to read or change. The devices get it anew afterwards."""
        store, array = self.store, self.get()
        store.open_views += 1
        try:
            yield array
        finally:
            store.open_views -= 1
            self._view.array[...] = array
            store.written(None, *self._view.span)
            store.written_back.add(*self._view.span)
            if not np.may_share_memory(array, store.array):  # reshaping a strided array copies it
                store.write_back(*self._view.span)

    def snapshot(self) -> NDArray[Any]:
        """A copy of the whole buffer's current data. The array stays as it is."""
        _download(self.store, 0, self.store.size)
        return self.store.host.copy()

    def overwrite(self, values: NDArray[Any]) -> None:
        """Replace this buffer's or view's data, wherever it is current, so that it stays there."""
        store, span = self.store, self.view.span
        self._view.array[...] = values
        store.written_back.remove(*span)
        with driver_calls():
            for _, copy, *box in store.holders(*span):
                for start, end in spans_of(*box):
                    if copy:
                        part = store.raw[start:end]
                        cl.enqueue_copy(copy.worker.uploads, copy.memory, part, dst_offset=start)

    def close(self) -> None:
        """Bring the data back, and release the devices' memory. A view only does the first."""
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
        lines = (
            f"  [{start}:{end}] is current on: {who}" for start, end, who in self.holders.values
        )
        return "\n".join([title, *lines])

    def _trace(self) -> Trace:
        recorder, transfers = Recorder(), list(self._transfers)
        recorder.title = "The buffer"
        recorder.origin = min((command.before for _, command in transfers), default=self._origin)
        recorder.prepared = recorder.origin
        recorder.devices = Devices(dict.fromkeys(device for device, _ in transfers))
        log = recorder.side_log()
        for device, command in transfers:
            label = command.label._replace(device=recorder.devices.index(device), queue=0)
            log.timed.append(command._replace(label=label, number=-1, chunk=NO_CHUNK))
        return trace_of(recorder, None)


def follow(path: Sequence[slice | tuple[int, ...]], whole: Any) -> Any:
    """The view of another array or buffer that a view's `path` leads to."""
    for step in path:
        whole = whole[step] if isinstance(step, slice) else whole.reshape(step)
    return whole


def _supersede_earlier_buffers(store: Store) -> None:
    """What an earlier buffer of the same array has not written back, it now must not by itself."""
    new = store.array
    for earlier in list(_stores):
        if np.may_share_memory(old := earlier.array, new):
            (low, high), origin = byte_bounds(new), old.ctypes.data
            if old.flags.c_contiguous and new.flags.c_contiguous:
                earlier.written_back.add(max(low - origin, 0), min(high - origin, earlier.size))
            elif old.__array_interface__ == new.__array_interface__:
                earlier.written_back.add(0, earlier.size)
    _stores.add(store)


def _download(store: Store, *box: int) -> None:
    try:
        with driver_calls() if store.on_host.gaps(*box) else nullcontext():
            for extent in store.holders(*box):
                transfer.download_now(extent)
    except cl.Error as error:
        raise RunError(f"Reading a Buffer back failed: {error}") from error


def _write_back(store: Store, *box: int) -> None:
    _download(store, *box)
    for span in spans_of(*box):
        store.write_back(*span)
    store.written_back.add(*box)


def _release(store: Store, wipe: bool) -> None:
    """Collection comes at a time that nobody chose, so it writes only what would be lost."""
    with driver_calls() if store.copies else nullcontext():
        try:
            for gap in store.written_back.gaps(0, store.size):
                _write_back(store, *gap)
        finally:
            store.release(wipe)
