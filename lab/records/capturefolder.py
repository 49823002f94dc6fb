"""A capture on disk: a timeline, its steps and their snapshots. See docs/trace-format.md."""

import json
import zipfile
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lab.records.errors import LabError, trying_to
from lab.records.jsonfile import read_text, reading, refuse_if_newer
from lab.records.launches import Copy, Fill, Launch, ProgramText, Steps, View
from lab.records.trace import Trace
from lab.records.tracefile import read_trace, write_trace
from lab.records.units import Bytes

FORMAT_VERSION = 1
_MARK = "splitlab_capture"
_INDEX, _TIMELINE, _SNAPSHOTS = "capture.json", "timeline.json", "snapshots.npz"


def is_capture(folder: Path) -> bool:
    return (folder / _INDEX).is_file()


def make_folder(folder: Path) -> None:
    """An earlier capture may be replaced, but none of the user's other files."""
    with trying_to("make the folder", folder):
        folder.mkdir(parents=True, exist_ok=True)
    is_ours = is_capture(folder) and _MARK in read_text(folder / _INDEX)
    for name in () if is_ours else (_INDEX, _TIMELINE, _SNAPSHOTS):
        if (folder / name).exists():
            raise LabError(f"{folder} holds a {name} that is no capture's. Choose another folder.")


def write_capture(trace: Trace, steps: Steps | None, folder: Path) -> None:
    make_folder(folder)
    document: dict[str, Any] = {_MARK: FORMAT_VERSION, "steps": None}
    if steps:
        programs = [program._asdict() for program in steps.programs]
        document |= {"steps": list(map(_written, steps.steps)), "programs": programs}
        document |= {"gap": steps.gap}
    # Written beside the old files first, so that a full disk leaves those whole.
    with trying_to("write", folder), TemporaryDirectory(dir=folder) as draft:
        write_trace(trace, Path(draft, _TIMELINE))
        np.savez(Path(draft, _SNAPSHOTS), *(steps.snapshots if steps else ()))
        Path(draft, _INDEX).write_text(json.dumps(document) + "\n", encoding="utf-8")
        for name in (_SNAPSHOTS, _TIMELINE, _INDEX):
            Path(draft, name).replace(folder / name)


def read_capture(folder: Path) -> tuple[Trace, Steps | None]:
    with reading(f"{folder} is a damaged capture"):
        document = json.loads(read_text(folder / _INDEX))
        index = document if isinstance(document, dict) else {}
        refuse_if_newer(folder, index.get(_MARK), FORMAT_VERSION)
        steps = None if index.get("steps", ()) is None else _steps(index, folder / _SNAPSHOTS)
    return read_trace(folder / _TIMELINE), steps


def _written(value: Any) -> Any:
    if isinstance(value, Launch | Fill | Copy | View):
        fields = {key: _written(each) for key, each in value._asdict().items()}
        return {"kind": type(value).__name__.lower(), **fields}
    if isinstance(value, tuple):
        return list(map(_written, value))
    return value.hex() if isinstance(value, bytes) else value


def _steps(document: object, snapshots: Path) -> Steps:
    from lab.records import schemas  # which only a reader needs

    stored = schemas.checked(document, schemas.CaptureSteps)
    programs = [ProgramText(**schemas.fields(each)) for each in stored.programs]
    steps = Steps([], programs, _snapshots(snapshots), stored.gap)
    shapes = {number: each.shape for number, each in enumerate(steps.snapshots)}

    def read(value: Any) -> Any:
        if isinstance(value, schemas.View):
            if value.snapshot is not None and shapes.get(value.snapshot) != (
                value.end - value.start,
            ):
                raise ValueError(f"snapshot {value.snapshot} does not have the size of its view")
            return View(**schemas.fields(value))
        return bytes.fromhex(value) if isinstance(value, str) else value

    for each in stored.steps:
        if not isinstance(each, schemas.Launch):
            kind = Fill if isinstance(each, schemas.Fill) else Copy
            steps.steps.append(kind(*map(read, schemas.fields(each).values())))
        elif each.refusal or each.program in range(len(programs)):
            args, sizes = tuple(map(read, each.args)), each.global_size or ()
            steps.steps.append(
                Launch(**schemas.fields(each))._replace(args=args, global_size=sizes)
            )
        else:
            raise ValueError("a launch is of a program that it does not list")
    return steps


def _snapshots(path: Path) -> list[Bytes]:
    found = []
    try:
        with trying_to("read", path), zipfile.ZipFile(path) as archive:
            for number in range(len(archive.namelist())):
                with archive.open(f"arr_{number}.npy") as file:
                    found.append(np.lib.format.read_array(file, allow_pickle=False))
    except (EOFError, KeyError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"its snapshots cannot be read ({error})") from error
    if any(each.dtype != np.uint8 for each in found):
        raise ValueError("a snapshot does not hold bytes")
    return found
