"""A capture on disk: a timeline, its steps and their snapshots. See docs/trace-format.md."""

import json
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lab.records.errors import LabError, trying_to
from lab.records.jsonfile import read_text, refuse_if_newer
from lab.records.launches import Argument, Copy, Fill, Launch, ProgramText, Step, Steps, View
from lab.records.trace import Sizes, Trace
from lab.records.tracefile import read_trace, write_trace
from lab.records.units import whole_number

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
    try:
        document = json.loads(read_text(folder / _INDEX))
        refuse_if_newer(folder, _count(document[_MARK]), FORMAT_VERSION)
        steps = None if document["steps"] is None else _steps(document, folder / _SNAPSHOTS)
    except KeyError as error:
        raise LabError(f"{folder} is a damaged capture: {error} is missing.") from error
    except (
        AttributeError,
        EOFError,
        IndexError,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
    ) as error:
        raise LabError(f"{folder} is a damaged capture: {error}.") from error
    return read_trace(folder / _TIMELINE), steps


def _written(value: Any) -> Any:
    if isinstance(value, Launch | Fill | Copy | View):
        fields = {key: _written(each) for key, each in value._asdict().items()}
        return {"kind": type(value).__name__.lower(), **fields}
    if isinstance(value, tuple):
        return list(map(_written, value))
    return value.hex() if isinstance(value, bytes) else value


def _steps(document: dict[str, Any], snapshots: Path) -> Steps:
    steps = Steps(gap=_text(document["gap"]))
    with trying_to("read", snapshots), zipfile.ZipFile(snapshots) as archive:
        for number in range(len(archive.namelist())):
            with archive.open(f"arr_{number}.npy") as file:
                steps.snapshots.append(np.lib.format.read_array(file, allow_pickle=False))
    for each in document["programs"]:
        files = tuple((_text(name), _text(text)) for name, text in each["files"])
        steps.programs.append(
            ProgramText(_text(each["text"]), tuple(map(_text, each["options"])), files)
        )
    steps.steps = [_step(each, steps) for each in document["steps"]]
    return steps


def _step(record: dict[str, Any], steps: Steps) -> Step:
    if record["kind"] == "fill":
        if not (pattern := bytes.fromhex(record["pattern"])):
            raise ValueError("a fill has no pattern")
        return Fill(_view(record["target"], steps), pattern)
    if record["kind"] == "copy":
        return Copy(_view(record["source"], steps), _view(record["target"], steps))
    if record["kind"] != "launch":
        raise ValueError(f"a step is of the unknown kind {record['kind']!r}")
    if not record["refusal"] and record["program"] not in range(len(steps.programs)):
        raise ValueError("a launch is of a program that it does not list")
    return Launch(
        name=_text(record["name"]),
        device=_text(record["device"]),
        program=None if record["program"] is None else int(record["program"]),
        global_size=_sizes(record["global_size"]) or (),
        local_size=_sizes(record["local_size"]),
        offset=_sizes(record["offset"]),
        args=tuple(_argument(each, steps) for each in record["args"]),
        refusal=_text(record["refusal"]),
        lack=_text(record["lack"]),
    )


def _sizes(sizes: Any) -> Sizes:
    return None if sizes is None else tuple(map(_count, sizes))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not text")
    return value


def _count(value: Any) -> int:
    try:
        return whole_number(value, "a size or a number", least=0)
    except LabError as error:
        raise ValueError(str(error).rstrip(".")) from None


def _argument(record: Any, steps: Steps) -> Argument:
    if isinstance(record, dict):
        return _view(record, steps)
    if isinstance(record, str):
        return bytes.fromhex(record)
    return None if record is None else _count(record)


def _view(record: dict[str, Any], steps: Steps) -> View:
    buffer, start, end = (_count(record[key]) for key in ("buffer", "start", "end"))
    uploads = tuple((_count(first), _count(last)) for first, last in record["uploads"])
    snapshot = None if record["snapshot"] is None else _count(record["snapshot"])
    if start > end or not all(start <= first < last <= end for first, last in uploads):
        raise ValueError("a view or one of its uploads is out of range")
    if snapshot is not None:
        data = steps.snapshots[snapshot]
        if data.dtype != np.uint8 or data.shape != (end - start,):
            raise ValueError(f"snapshot {snapshot} does not have the size of its view")
    return View(buffer, start, end, snapshot, uploads)
