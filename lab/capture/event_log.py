"""Where a capture takes down commands: as flat arrays of numbers, since there may be millions."""

import threading
import warnings
from array import array
from collections import deque
from time import perf_counter, sleep
from typing import Any

import numpy as np
import pandas as pd
import pyopencl as cl

from lab.analysis.clocks import on_host_clock
from lab.analysis.pauses import compile_pauses
from lab.devices.discovery import Device, Devices, describe
from lab.devices.recorder import read_timestamps
from lab.devices.tables import machine
from lab.records.trace import HOST, NO_CHUNK, Trace, tidy_spans

# Reading stamps costs as much as enqueueing, so it is put off until after the capture if it can be.
# But an event takes up to a kilobyte. Each further queue holds half as many as the one before.
_MOST_EVENTS, _FEWEST_EVENTS = 2**16, 2**8
_MOST_ARRAYS = 10_000
_PATIENCE_SECONDS = 5.0  # for a command that has not even started, as behind a user event
_UNPROFILED = (
    "A queue made before the capture has no profiling, so its commands are missing. Make it inside "
    "`with lab.capture():`, or with properties=cl.command_queue_properties.PROFILING_ENABLE."
)


class Lane:
    """One queue's commands."""

    def __init__(self, queue: cl.CommandQueue, number: int) -> None:
        # A reference of our own: pyopencl retires the user's at the end of a `with`.
        self.queue = cl.CommandQueue.from_int_ptr(queue.int_ptr, retain=True)
        self.name, self.device = f"queue {number + 1}", describe(queue.device)
        self.is_profiled = bool(queue.properties & cl.command_queue_properties.PROFILING_ENABLE)
        self.pending: deque[tuple[cl.Event, float, float, int, int]] = deque()
        self.harvest_at = self._batch = max(_MOST_EVENTS >> number, _FEWEST_EVENTS)
        self.rows, self.brackets = array("Q"), array("d")  # 4 stamps, label, bytes; before, after
        self._lock = threading.Lock()

    def harvest(self, regardless: bool = False) -> None:
        with self._lock:
            pending, rows, brackets = self.pending, list[int](), list[float]()
            while pending:
                event, before, after, label, size = pending[0]
                timestamps = read_timestamps(event)
                if not timestamps[3]:  # only then is it worth asking whether it has ended
                    if not regardless and event.command_execution_status > 0:
                        break
                    timestamps = read_timestamps(event)
                pending.popleft()
                rows += timestamps
                rows += label, size
                brackets += before, after
            self.rows.fromlist(rows)
            self.brackets.fromlist(brackets)
            self.harvest_at = len(pending) + self._batch

    def finish(self) -> None:
        self.queue.flush()
        give_up, running = perf_counter() + _PATIENCE_SECONDS, cl.command_execution_status.RUNNING
        while self.pending and perf_counter() < give_up:
            count = len(self.pending)
            self.harvest()
            if len(self.pending) < count or self.pending[0][0].command_execution_status == running:
                give_up = perf_counter() + _PATIENCE_SECONDS
            sleep(0.001 if self.pending else 0)
        self.harvest(regardless=True)


class Labels(dict[tuple[str, ...], int]):
    """Numbers each tuple of words at its first use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __missing__(self, words: tuple[str, ...]) -> int:
        with self._lock:
            return self.setdefault(words, len(self))

    def column(self, place: int, numbers: Any) -> Any:
        return pd.array([words[place] for words in self], dtype="str").take(numbers.astype(np.intp))


class EventLog:
    def __init__(self, title: str) -> None:
        self.title, self.is_on = title, False
        self.origin = self.ended = perf_counter()
        self.lanes: dict[int, Lane] = {}  # by the queue's address, which the lane keeps in use
        self.labels = Labels()  # (kind, name), and for the host the lane too
        self._arrays: dict[int, str] = {}
        self._phases = array("d")  # label, start, end, bytes
        self._lock = threading.Lock()

    def lane(self, queue: cl.CommandQueue) -> Lane:
        with self._lock:
            if queue.int_ptr not in self.lanes:
                lane = self.lanes[queue.int_ptr] = Lane(queue, len(self.lanes))
                if not lane.is_profiled:
                    warnings.warn(_UNPROFILED, stacklevel=4)
            return self.lanes[queue.int_ptr]

    def phase(self, kind: str, name: str, start: float, size: int = 0) -> None:
        """Host work that ends now."""
        end, thread = perf_counter(), threading.current_thread()
        lane = "host" if thread is threading.main_thread() else thread.name
        self._phases.extend((self.labels[kind, name, lane], start, end, size))

    def array_name(self, host: np.ndarray) -> str:
        """By address, so that data which comes down and goes up again can be recognised."""
        address = host.__array_interface__["data"][0]
        if len(self._arrays) < _MOST_ARRAYS:
            self._arrays.setdefault(address, f"array {len(self._arrays) + 1}")
        return self._arrays.get(address, "another array")

    def trace(self) -> Trace:
        lanes = [lane for lane in self.lanes.values() if lane.is_profiled]
        for lane in lanes:
            lane.finish()
        devices = Devices(dict.fromkeys(lane.device for lane in lanes))
        tables, records = [self._host_spans()], []
        for index, (label, device) in enumerate(zip(devices.labels, devices, strict=True)):
            own, error = self._commands(index, [each for each in lanes if each.device is device])
            tables += [own, compile_pauses(own, own.valid & _compiles(device), label)]
            records.append(device.record(label, error, {}))
            del own
        spans = pd.concat(tables, ignore_index=True)
        tables.clear()  # so that `tidy_spans` can free each column as it goes
        wall = max(self.ended - self.origin, float(spans.end.max()) if len(spans) else 0)
        notes = (_UNPROFILED,) if len(lanes) < len(self.lanes) else ()
        return Trace(wall, tidy_spans(spans), tuple(records), (), self.title, machine(), {}, notes)

    def _host_spans(self) -> pd.DataFrame:
        label, start, end, size = np.array(self._phases).reshape(-1, 4).T
        words = list(self.labels)
        lane = [words[number][2] for number in label.astype(int).tolist()]
        times = np.stack([start, start, start, end], axis=1) - self.origin
        return self._table(HOST, pd.array(lane, dtype="str"), label, times, size, True)

    def _commands(self, index: int, lanes: list[Lane]) -> tuple[pd.DataFrame, float | None]:
        rows = np.concatenate([np.frombuffer(lane.rows, np.uint64) for lane in lanes])
        brackets = np.concatenate([np.frombuffer(lane.brackets) for lane in lanes])
        rows, brackets = rows.reshape(-1, 6), brackets.reshape(-1, 2)
        which = np.repeat(np.arange(len(lanes)), [len(lane.brackets) // 2 for lane in lanes])
        for lane in lanes:
            lane.rows, lane.brackets = array("Q"), array("d")
        brackets -= self.origin
        times, valid, error = on_host_clock(rows[:, :4], brackets, perf_counter() - self.origin)
        order = times[:, 2].argsort(kind="stable")
        names = pd.array([lane.name for lane in lanes], dtype="str").take(which[order])
        label, size = rows[order, 4], rows[order, 5]
        del rows, brackets, which  # a million commands' are 70 MB
        times = times[order]
        return self._table(index, names, label, times, size, valid[order]), error

    def _table(
        self, device: int, lane: Any, label: Any, times: Any, size: Any, valid: Any
    ) -> pd.DataFrame:
        columns = {
            "device": device,
            "lane": lane,
            "kind": self.labels.column(0, label),
            "name": self.labels.column(1, label),
            **dict(zip(("queued", "submit", "start", "end"), times.T, strict=True)),
            "bytes": size.astype(np.int64),
            "chunk": NO_CHUNK,
            "valid": valid,
        }
        return pd.DataFrame(columns, copy=False)


def _compiles(device: Device) -> bool:
    """Other drivers' pauses before a kernel have other causes."""
    return device.driver == "PoCL"
