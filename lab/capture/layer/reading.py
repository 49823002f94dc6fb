"""Filling in a log from the files that the layer wrote, which log.c describes."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lab.capture.log import CaptureLog, QueueLog, failed
from lab.capture.origins import Origins
from lab.capture.programs import Built, Unit
from lab.compiler.source import SPIRV_MAGIC, read_header
from lab.devices.discovery import Device, driver_of, kind_of
from lab.devices.timestamps import NANOSECOND
from lab.records.errors import LabError
from lab.records.units import Bytes

Note = dict[str, Any]
_BUILDS = ("build", "compile", "link", "found")


class Surroundings(NamedTuple):
    """What the lab knows of a process that is its own. All but `ignored` go by address or id.

    ignored: the threads whose calls are no part of the program.
    """

    devices: Mapping[int, Device] = {}
    places: Mapping[int, str] = {}
    threads: Mapping[int, str] = {}
    ignored: frozenset[int] = frozenset()


class Process:
    """The files of one process, with its devices, queues and programs.

    number: it is 0 if this is the only process. Its addresses mean nothing in another.
    """

    def __init__(self, log: CaptureLog, folder: Path, number: int, around: Surroundings) -> None:
        self.log, self.folder, self.number, self.around = log, folder, number, around
        self._main_thread, self._bytes_read = int(folder.name.partition("-")[0]), 0
        self.notes: list[Note] = []
        self.devices: dict[int, Device] = {}  # by handle
        self.queues: dict[int, tuple[QueueLog, int]] = {}  # by number, with its device's handle
        self._builds: dict[int, dict[int, Built]] = {}  # by number, then by device or 0 for any
        self._latest: dict[int, dict[int, Built]] = {}  # by program

    def read_objects(self, devices: dict[object, Device], origins: Origins) -> None:
        """Take in the notes that are new. `devices` has those of the processes so far."""
        *lines, _ = self._file("notes")[self._bytes_read :].tobytes().split(b"\n")
        self._bytes_read += sum(len(line) + 1 for line in lines)
        self._data = self._file("data")  # after the notes, which refer to it
        self.notes += (notes := list(map(json.loads, lines)))
        # A thread may note a device after its queue.
        for note in (each for each in notes if each["what"] == "device"):
            own = self.around.devices.get(note["handle"])
            self.devices[note["handle"]] = own or self._device(note, devices)
        for note in notes:
            if note["what"] == "queue" and (device := self.devices.get(note["device"])):
                lane = QueueLog(self._named(f"queue {note['number']}"), device, self.number)
                lane.is_profiled = bool(note["is_profiled"])
                self.queues[note["number"]] = lane, note["device"]
            elif note["what"] in _BUILDS:
                self._built(note, origins)
            elif note["what"] == "source":
                for key, built in (known := self._builds.get(note["build"], {})).items():
                    unit = built.units[0]._replace(text=self.text(note["source"]))
                    known[key] = built if built.has_source else Built([unit.with_files()])
            elif note["what"] == "fetched":
                for handle, offset in note["codes"]:
                    if (built := self.build(note["build"], handle)).has_source:
                        origins.remember(self.stored(offset).tobytes(), built.units)

    def kernel(self, name: int, build: int, queue: int) -> tuple[str, Built, str]:
        """The name that a launch is shown as, its program, and its own name there."""
        built = self.build(build, self.queues[queue][1] if queue in self.queues else 0)
        return self.log.programs.name_of(entry := self.text(name), built), built, entry

    def stored(self, offset: int) -> Bytes:
        size = int.from_bytes(self._data[offset : offset + 8].tobytes(), sys.byteorder)
        return self._data[offset + 8 : offset + 8 + size]

    def text(self, offset: int) -> str:
        return self.stored(offset).tobytes().decode(errors="replace")

    def lane_of(self, thread: int) -> str:
        own = self.around.threads.get(thread, f"thread {thread}")
        return self._named("host" if thread == self._main_thread else own)

    def _named(self, lane: str) -> str:
        return f"process {self.number} {lane}" if self.number else lane

    def _file(self, name: str) -> Bytes:
        path = self.folder / name
        has_any = path.exists() and path.stat().st_size
        return np.asarray(np.memmap(path, mode="r")) if has_any else np.empty(0, np.uint8)

    def _device(self, note: Note, known: dict[object, Device]) -> Device:
        platform, name, version = (
            self.text(note[k]).strip() for k in ("platform", "name", "version")
        )
        place = note["index"] if note["index"] >= 0 else (self.number, note["handle"])
        kind, driver = kind_of(platform, note["type"]), driver_of(platform)
        device = Device(name, kind, driver, version, note["units"], platform)
        return known.setdefault((platform, name, place), device)

    def build(self, number: int, device: int) -> Built:
        """A sub-device has the program of the device that it is part of."""
        known = self._builds.get(number, {})
        return known.get(device) or known.get(0) or next(iter(known.values()), Built([]))

    def _built(self, note: Note, origins: Origins) -> None:
        what, label = note["what"], failed(note["what"])
        if not note["has_failed"]:
            devices, codes = note["devices"], dict(note["codes"])
            unit = self._unit(note)
            own = {
                device: self._program(note, unit, device, codes, origins)
                for device in devices or [*codes] or [0]
            }
            # A program keeps what it has for the devices that this build was not for.
            own = (self._latest.get(note["program"], {}) if devices else {}) | own
            self._builds[note["build"]] = self._latest[note["program"]] = own
            label = self.log.built(what, [*own.values()][-1], self.text(note["names"]))
        if what != "found" and note["thread"] not in self.around.ignored:
            place = self.around.places.get(note["place"], "")
            label = label._replace(lane=self.lane_of(note["thread"]), place=place)
            self.log.phase(label, note["start"] * NANOSECOND, note["end"] * NANOSECOND)

    def _program(
        self, note: Note, unit: Unit, device: int, codes: dict[int, int], origins: Origins
    ) -> Built:
        offset = codes.get(device) or next(iter(codes.values()), 0)
        code = self.stored(offset).tobytes() if offset else b""
        if "inputs" in note:
            parts = (self.build(each, device).units or [Unit("")] for each in note["inputs"])
            units = [unit for part in parts for unit in part]
        else:
            is_binary = code and not code.startswith(SPIRV_MAGIC)
            units = (origins.recall(code, unit) if is_binary else []) or [unit]
        own = self.devices.get(device) or next(iter(self.devices.values()), None)
        name, driver = (own.name, own.driver) if own else ("", "")
        return Built([each.as_read_by(driver) for each in units], code, name)

    def _unit(self, note: Note) -> Unit:
        kept = {Path(self.text(path)): offset for path, offset in note["files"]}

        def read(path: Path) -> str | None:
            """A header that the layer did not keep will do, if it is older than the build."""
            if path in kept:
                return self.text(kept[path])
            if not path.is_file() or path.stat().st_mtime_ns <= note["date"]:
                return read_header(path)
            if any(each.name == path.name for each in kept):
                return None
            raise LabError(f"{path} has changed since the build")

        text, options, folder = (self.text(note[k]) for k in ("source", "options", "folder"))
        headers = {self.text(name): self.text(own) for name, own in note.get("headers", ())}
        return Unit(text, options, folder, headers).with_files(read)
