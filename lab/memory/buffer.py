"""Arrays that stay on the devices from one run to the next."""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, Self

import numpy as np
import pandas as pd
import pyopencl as cl
from numpy.typing import NDArray

from lab.devices.discovery import Device, Devices
from lab.devices.recorder import Command, Recorder
from lab.devices.tables import trace_of
from lab.memory import transfer
from lab.memory.store import BufferView, Store
from lab.records.errors import LabError, RunError
from lab.records.trace import NO_CHUNK, Trace

_TRANSFERS_KEPT = 100_000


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
        self.rows = slice(0, len(x))
        self.viewed: Resident | None = None  # which a view keeps alive
        self._transfers = transfers = deque[tuple[Device, Command]](maxlen=_TRANSFERS_KEPT)
        self._origin = perf_counter()
        store.witness = lambda device, command: transfers.append((device, command))
        self._release = weakref.finalize(self, _release, store, wipe)
        self._release.atexit = wipe

    def __len__(self) -> int:
        return int(self.rows.stop - self.rows.start)

    def __getitem__(self, rows: slice) -> Self:
        """A view: a kernel gets a pointer to its first row."""
        chosen = range(self.rows.start, self.rows.stop)[rows] if isinstance(rows, slice) else None
        if not chosen or chosen.step != 1:
            raise LabError(f"A view of a Buffer is buf[start:end], with 1 to {len(self)} rows.")
        self.store.check_usable()
        view = object.__new__(type(self))
        vars(view).update(vars(self), rows=slice(chosen.start, chosen.stop), viewed=self)
        return view

    @property
    def place(self) -> BufferView:
        self.store.check_usable()
        return BufferView(self.store, self.store.host[self.rows])

    @property
    def holders(self) -> pd.DataFrame:
        """Who has the current data, a row for each range of the array's rows."""
        store, row = self.store, self.store.row_bytes
        store.check_open()
        held = {"array": store.published, "host": store.on_host}
        labels = Devices(copy.worker.device for copy in store.copies).labels
        held |= {label: copy.current for label, copy in zip(labels, store.copies, strict=True)}
        first, last = self.rows.start * row, self.rows.stop * row
        gaps = [gap for ranges in held.values() for gap in ranges.gaps(first, last)]
        edges = sorted({first, last}.union(*gaps))
        table = pd.DataFrame({"start": edges[:-1], "end": edges[1:]})
        table["current on"] = [
            ", ".join(name for name, ranges in held.items() if not ranges.gaps(start, end))
            for start, end in table.values
        ]
        table[["start", "end"]] = (table[["start", "end"]] - first) // row
        return table

    def get(self) -> NDArray[Any]:
        """Bring the data back into the array, and return that."""
        self.store.check_open()
        if not self.store.open_views:  # or it would undo what the user is writing
            _publish(self.store, self.rows)
        return self.store.array if self.viewed is None else self.store.array[self.rows]

    @contextmanager
    def host(self) -> Iterator[NDArray[Any]]:
        """The array, current, to read or change. The devices get it anew afterwards."""
        store, view = self.store, self.get()
        store.open_views += 1
        try:
            yield view
        finally:
            store.open_views -= 1
            store.host[self.rows] = view
            span = self.rows.start * store.row_bytes, self.rows.stop * store.row_bytes
            store.written(None, *span)
            store.published.add(*span)

    def snapshot(self) -> NDArray[Any]:
        """A copy of the whole buffer's current data. The array stays as it is."""
        transfer.bring_home(self.store, 0, self.store.raw.size, Recorder())
        return self.store.host.copy()

    def overwrite(self, values: NDArray[Any]) -> None:
        """Replace the whole buffer's data, wherever it is current, so that it stays there."""
        store = self.store
        store.host[...] = values
        for copy in store.copies:
            for start, end in copy.current.within(0, store.raw.size):
                part = store.raw[start:end]
                cl.enqueue_copy(copy.worker.uploads, copy.memory, part, dst_offset=start)

    def close(self) -> None:
        """Bring the data back, and release the devices' memory."""
        if self.store.open_views:
            raise LabError("A Buffer cannot be closed inside its own `with buf.host():`.")
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        x = self.store.array[self.rows]
        title = f"Buffer of {x.dtype}{list(x.shape)}"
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
        recorder.commands = [
            command._replace(device=recorder.devices.index(device), chunk=NO_CHUNK)
            for device, command in transfers
        ]
        return trace_of(recorder, None)


def _publish(store: Store, rows: slice) -> None:
    span = rows.start * store.row_bytes, rows.stop * store.row_bytes
    try:
        transfer.bring_home(store, *span, Recorder())
    except cl.Error as error:
        raise RunError(f"Reading a Buffer back failed: {error}") from error
    store.publish(rows.start, rows.stop)
    store.published.add(*span)


def _release(store: Store, wipe: bool) -> None:
    try:
        _publish(store, slice(0, len(store.array)))
    finally:
        store.release(wipe)
