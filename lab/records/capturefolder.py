"""A capture on disk: a timeline, its steps and their snapshots. See docs/trace-format.md."""

import json
import zipfile
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lab.records import launches
from lab.records.errors import LabError, trying_to
from lab.records.jsonfile import read_text, reading, refuse_if_newer
from lab.records.launches import Copy, Fill, Launch, SamplerModes, Steps, View, views_of
from lab.records.trace import Trace
from lab.records.tracefile import read_trace, write_trace
from lab.records.units import Bytes

FORMAT_VERSION = 2
_MARK = "splitlab_capture"
_INDEX, _TIMELINE, _SNAPSHOTS = "capture.json", "timeline.json", "snapshots.npz"
_KINDS = {Launch: "launch", Fill: "fill", Copy: "copy", View: "view", SamplerModes: "sampler"}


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
        programs = list(map(_written, steps.programs))
        document |= {"steps": list(map(_written, steps.steps)), "programs": programs}
        document |= {"gap": steps.gap, "settings": steps.settings}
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
    if hasattr(value, "_asdict"):
        fields = {key: _written(each) for key, each in value._asdict().items()}
        return {"kind": _KINDS[type(value)], **fields} if type(value) in _KINDS else fields
    if isinstance(value, tuple):
        return list(map(_written, value))
    return value.hex() if isinstance(value, bytes) else value


def _steps(document: object, snapshots: Path) -> Steps:
    from lab.records import schemas  # which only a reader needs

    def read(value: Any) -> Any:
        """Each schema has the name and the fields of its record."""
        if isinstance(value, list | tuple):
            return tuple(map(read, value))
        if not isinstance(value, schemas.Struct):
            return value
        fields = {key: read(each) for key, each in schemas.fields(value).items()}
        if isinstance(value, schemas.Launch):
            args = (bytes.fromhex(e) if isinstance(e, str) else e for e in fields["args"])
            fields |= {"args": tuple(args), "global_size": value.global_size or ()}
        if isinstance(value, schemas.Fill):
            fields["pattern"] = bytes.fromhex(value.pattern)
        return getattr(launches, type(value).__name__)(**fields)

    stored = schemas.checked(document, schemas.CaptureSteps)
    steps = Steps(
        [*read(stored.steps)],
        [*read(stored.programs)],
        _snapshots(snapshots),
        stored.gap,
        stored.settings,
    )
    shapes = {number: each.shape for number, each in enumerate(steps.snapshots)}
    for view in (view for step in steps.steps for view in views_of(step)):
        for number in {view.snapshot, view.result} - {None}:
            if shapes.get(number or 0) != (view.box.size,):
                raise ValueError(f"snapshot {number} does not have the size of its view")
    if not all(e.refusal or e.program in range(len(steps.programs)) for e in steps.launches):
        raise ValueError("a launch is of a program that it does not list")
    if not all(each.binary is None or each.binary in shapes for each in steps.programs):
        raise ValueError("a program's binary is not among the snapshots")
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
