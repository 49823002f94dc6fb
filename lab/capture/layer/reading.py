"""Filling in a log from the files that the layer wrote, which log.c describes."""

import json
import sys
from array import array
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lab.capture.contents import HostData
from lab.capture.journal import IMAGE, SAMPLER, SVM, UNSET, BufferRange, Journal, Taken
from lab.capture.log import BLOCKED_SECONDS, CaptureLog, QueueLog, SpanLabel, failed
from lab.capture.programs import Built, Unit
from lab.devices.discovery import Device, driver_of, kind_of
from lab.devices.timestamps import NANOSECOND
from lab.records.launches import Launch
from lab.records.trace import NEW_BUFFERS
from lab.records.units import Bytes

_RECORD = np.dtype(
    [
        ("kind", "S8"), ("name", "u8"), ("thread", "u4"), ("queue", "u4"), ("before", "u8"),
        ("after", "u8"), ("stamps", "u8", 4), ("bytes", "u8"), ("details", "u8", 6),
    ]
)  # fmt: skip
_UNUSABLE = {"unset": UNSET, "svm": SVM, "image": IMAGE, "sampler": SAMPLER}
_FAILED = "The layer could not write all of its log, so the end is missing. The disk may be full."
_UNFINISHED = "{} command(s) were not seen to end before the program did, so they have no times."


def read_logs(log: CaptureLog, folder: Path) -> int:
    """Returns how many processes took the layer."""
    devices: dict[object, Device] = {}
    processes = [_Process(log, each, devices) for each in folder.iterdir()]
    active = sorted((each for each in processes if len(each.records)), key=lambda each: each.start)
    for number, process in enumerate(active, 1):
        process.read(number if len(active) > 1 else 0)
    if any(folder.glob("*/*.failed")):
        log.notes.append(_FAILED)
    if unfinished := sum(each.unfinished for each in active):
        log.notes.append(_UNFINISHED.format(unfinished))
    return len(processes)


class _Process:
    """The log of one process. Its addresses mean nothing in another, so each gets its number."""

    def __init__(self, log: CaptureLog, folder: Path, devices: dict[object, Device]) -> None:
        self._log, self._folder, self._all_devices = log, folder, devices
        self._main_thread, self._number = int(folder.name.partition("-")[0]), 0
        raw = self._file("records")
        records = raw[: raw.size // _RECORD.itemsize * _RECORD.itemsize].view(_RECORD)
        self.records = records[records["kind"] != b""]
        self.start = self.records["before"].min(initial=2**63)
        self.unfinished = int(
            ((self.records["queue"] > 0) & ~self.records["stamps"].any(axis=1)).sum()
        )
        self._data = self._file("data")
        self._devices: dict[int, Device] = {}  # by handle
        self._lanes: dict[int, QueueLog] = {}
        self._snapshots: dict[int, int] = {}  # their numbers, by offset

    def read(self, number: int) -> None:
        """`number` is 0 if it is the only process."""
        self._number = number
        lines = self._file("notes").tobytes().split(b"\n")[:-1]
        for note in _without_withdrawn(list(map(json.loads, lines))):
            if note["what"] in ("build", "compile", "link"):
                self._built(note)
            elif note["what"] == "device":
                self._devices[note["handle"]] = self._device(note)
            elif note["what"] == "queue":
                name, device = self._named(f"queue {note['number']}"), self._devices[note["device"]]
                self._lanes[note["number"]] = QueueLog(name, device, number)
            elif self._log.journal:
                self._step(self._log.journal, note)
        self._spans()

    def _file(self, name: str) -> Bytes:
        path = self._folder / name
        has_any = path.exists() and path.stat().st_size
        return np.asarray(np.memmap(path, mode="r")) if has_any else np.empty(0, np.uint8)

    def _stored(self, offset: int) -> Bytes:
        size = int.from_bytes(self._data[offset : offset + 8].tobytes(), sys.byteorder)
        return self._data[offset + 8 : offset + 8 + size]

    def _text(self, offset: int) -> str:
        return self._stored(offset).tobytes().decode(errors="replace")

    def _named(self, lane: str) -> str:
        return f"process {self._number} {lane}" if self._number else lane

    def _thread(self, thread: int) -> str:
        return self._named("host" if thread == self._main_thread else f"thread {thread}")

    def _device(self, note: dict[str, Any]) -> Device:
        platform, name, version = (
            self._text(note[k]).strip() for k in ("platform", "name", "version")
        )
        place = note["index"] if note["index"] >= 0 else (self._number, note["handle"])
        kind, driver = kind_of(platform, note["type"]), driver_of(platform)
        device = Device(name, kind, driver, version, note["units"], platform)
        return self._all_devices.setdefault((platform, name, place), device)

    def _built(self, note: dict[str, Any]) -> None:
        log, what, names = self._log, note["what"], self._text(note["names"])
        if what == "link":
            units = log.programs.units_of([(self._number, each) for each in note["inputs"]])
        else:
            headers = {self._text(name): self._text(text) for name, text in note.get("headers", ())}
            text, options, folder = (self._text(note[k]) for k in ("source", "options", "folder"))
            units = [Unit(text, options, folder, headers)]
        address = self._number, note["program"]
        label = failed(what) if note["has_failed"] else log.built(what, address, units, names)
        times = note["start"] * NANOSECOND, note["end"] * NANOSECOND
        log.phase(label._replace(lane=self._thread(note["thread"])), *times)

    def _step(self, journal: Journal, note: dict[str, Any]) -> None:
        def region(address: int, *rest: int) -> BufferRange:
            return BufferRange((self._number, address), *rest)

        def taken(view: dict[str, Any]) -> Taken:
            if (offset := view["snapshot"]) and offset not in self._snapshots:
                self._snapshots[offset] = journal.keep(self._stored(offset).copy())
            return Taken(region(*view["region"]), self._snapshots.get(offset), view["lack"])

        def argument(sort: str, value: Any) -> Any:
            if sort == "buffer":
                return taken(value)
            if sort == "value":
                return self._stored(value).tobytes()
            return value if sort == "local" else _UNUSABLE[sort]

        match note["what"]:
            case "made":
                journal.made(region(*note["target"]))
            case "changed":
                journal.changed(region(*note["target"]))
            case "fill":
                journal.filled(region(*note["target"]), self._stored(note["pattern"]).tobytes())
            case "copy":
                journal.copied(taken(note["source"]), region(*note["target"]))
            case "launch":
                args = [argument(*each) for each in note["args"]]
                local, offset = (tuple(note[key]) or None for key in ("local", "offset"))
                device = self._lanes[note["queue"]].device.name if note["queue"] else ""
                launch = Launch(
                    self._text(note["name"]), device, None, tuple(note["global"]), local, offset, ()
                )
                built = self._log.programs.by_address.get((self._number, note["program"]))
                journal.launched(launch, (built or Built([])).source, args)

    def _spans(self) -> None:
        log, records = self._log, self.records
        numbers = self._label_numbers()
        times = np.stack([records["before"], records["after"]], axis=1) * NANOSECOND
        on_host, labels = records["queue"] == 0, list(log.labels)
        phases = np.column_stack([numbers[on_host], times[on_host], records["bytes"][on_host]])
        log.phases.frombytes(phases.astype(float).tobytes())
        is_slow = (times[:, 1] - times[:, 0] > BLOCKED_SECONDS) & (records["kind"] != b"kernel")
        for row in np.flatnonzero(is_slow & ~on_host):
            wait = SpanLabel(
                "wait", labels[numbers[row]].as_wait, self._thread(records["thread"][row])
            )
            log.phase(wait, *times[row])
        rows = np.column_stack([records["stamps"], numbers.astype(np.uint64), records["bytes"]])
        for queue, own in pd.Series(records["queue"]).groupby(records["queue"]).indices.items():
            if lane := self._lanes.get(queue):
                lane.rows, lane.brackets = (
                    array("Q", rows[own].tobytes()),
                    array("d", times[own].tobytes()),
                )
                log.lanes.append(lane)

    def _label_numbers(self) -> Any:
        """A label is made once for all the records that are alike, but for host data's."""
        records = self.records
        has_data = np.isin(records["kind"], [b"upload", b"download"]) & (
            records["details"][:, 0] > 0
        )
        keys = [records["kind"].view(np.uint64), records["name"], records["thread"]]
        keys += [*records["details"].T, np.cumsum(has_data) * has_data]
        groups = (
            pd.DataFrame(dict(enumerate(keys))).groupby(list(range(len(keys))), sort=False).ngroup()
        )
        firsts = groups.drop_duplicates().index
        return np.array([self._log.labels[self._label(records[row])] for row in firsts])[groups]

    def _label(self, record: Any) -> SpanLabel:
        kind, name = record["kind"].decode(), self._text(int(record["name"]))
        details, contents = record["details"].tolist(), self._log.contents
        if kind == "kernel":
            dimensions = max((d + 1 for d in range(3) if details[d]), default=1)
            sizes, local = tuple(details[:dimensions]), tuple(details[3 : 3 + dimensions])
            return SpanLabel(kind, name, "", sizes, local if all(local) else None)
        address, sample, has_sum, total, device, _ = details
        if not address:
            return SpanLabel(kind, name, "" if record["queue"] else self._thread(record["thread"]))
        own, size = self._number, int(record["bytes"])
        host = HostData(
            (own, address), size, sample and (own, sample), lambda: total if has_sum else None
        )
        if kind == "download":
            return SpanLabel(kind, contents.downloaded(host))
        name, content = contents.uploaded(host)
        lane = NEW_BUFFERS if device else ""
        return SpanLabel(kind, name, lane, content=content, device=self._devices.get(device))


def _without_withdrawn(notes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A withdrawal is of its thread's latest launch or copy, which the driver refused."""
    latest: dict[int, int] = {}
    dropped = set()
    for place, note in enumerate(notes):
        if note["what"] in ("launch", "copy"):
            latest[note["thread"]] = place
        elif note["what"] == "withdrawn":
            dropped |= {place, latest[note["thread"]]}
    return [note for place, note in enumerate(notes) if place not in dropped]
