"""A sweep's points as plain data, and the store that they are saved in. See docs/sweeps.md."""

import json
import os
import re
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lab.records.errors import LabError, trying_to
from lab.records.jsonfile import GZIP_MAGIC, read_text, refuse_if_newer
from lab.records.trace import Trace
from lab.records.tracefile import document_of, trace_of

STORE_VERSION = 1
_HEAD_BYTES = 4096
_MARK = "splitlab_sweep"
STATUSES = ("ok", "wrong", "error", "timeout", "crashed")
OBJECTIVES = ("wall", "kernel")
_START_OF_A_VALUE = re.compile(r"[\w.+\-\\]*\s*")  # such as tru, 1e- or u00


class LazyTrace:
    """Calling it gives the trace. Building one takes longer than timing most points does."""

    def __init__(self, trace: Trace | Callable[[], Trace]) -> None:
        self._trace = trace

    def __call__(self) -> Trace:
        if callable(self._trace):
            self._trace = self._trace()
        return self._trace

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyTrace, (self(),)


@dataclass
class Point:
    labels: dict[str, Any]  # its place in the grid
    key: str = ""  # stands for everything that its time depends on
    status: str = "ok"
    message: str = ""
    host: str = ""
    device: str = ""
    samples: list[float] = field(default_factory=list)
    done: bool = False
    trace: LazyTrace | None = None  # of its median run
    order: int | None = None  # of its place among the grid's
    objective: str = "wall"  # what its samples are the seconds of
    problem: str = ""  # equal for points that can be ranked against each other
    inputs: str = ""  # a digest of the arrays that it read, if `answer` is to be compared
    answer: list[list[float]] = field(default_factory=list)  # a sketch of those that it wrote
    flops: float | None = None  # of its job, where its kernel was timed and they are known
    bytes: float | None = None

    @property
    def place(self) -> str:
        """Equal for points with the same labels, in any order."""
        return repr(sorted(self.labels.items()))


def store_file(path: Path) -> Path:
    return path / "sweep.jsonl" if path.is_dir() else path


def is_store(path: Path) -> bool:
    try:
        head = _head(store_file(path))
        if head.startswith(GZIP_MAGIC):
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
        return _MARK.encode() in head[:256].replace(b"\0", b"")
    except (OSError, zlib.error):
        return False


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def read_points(path: Path) -> list[Point]:
    """Every record in the order written. A line that a kill tore is left out."""
    path = store_file(path)
    if not is_store(path):
        raise LabError(f"{path} is not a sweep store. Choose another path; this one is untouched.")
    header, *lines = re.split(r"\r\n?|\n", read_text(path))
    points, number = [], 1
    try:
        refuse_if_newer(path, json.loads(header)[_MARK], STORE_VERSION)
        for line in lines:
            number += 1
            try:
                points.append(point_of(json.loads(line), path))
            except json.JSONDecodeError as error:
                if line.strip() and not _was_torn(error):
                    raise ValueError(f"{error.msg}, at column {error.colno}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        why = f"{error} is missing" if isinstance(error, KeyError) else error
        raise LabError(f"{path} is a damaged sweep store, at line {number}: {why}.") from error
    return points


def append_points(path: Path, points: Iterable[Point]) -> None:
    """Each write starts a new line, so that one which was torn harms no other."""
    path = store_file(path)
    with trying_to("write", path):
        if path.exists() and _head(path).startswith(GZIP_MAGIC):
            raise LabError(f"{path} is gzipped. Unpack it to add to it.")
        if path.exists() and b"\0" in _head(path):
            raise LabError(f"{path} has been saved as UTF-16. Save it as UTF-8 to add to it.")
        with path.open("a", encoding="utf-8") as file:
            if file.tell() == 0:
                file.write(json.dumps({_MARK: STORE_VERSION}))
            for point in points:
                file.write("\n" + json.dumps(record_of(point)))
            file.flush()
            os.fsync(file.fileno())


def _was_torn(error: json.JSONDecodeError) -> bool:
    """Whether all that is wrong with the line is that it ends too soon."""
    if not error.doc.startswith("{") or error.msg == "Extra data":
        return False
    rest = error.doc[error.pos :]
    return error.msg.startswith("Unterminated") or bool(_START_OF_A_VALUE.fullmatch(rest))


def record_of(point: Point) -> dict[str, Any]:
    return {**vars(point), "trace": point.trace and document_of(point.trace())}


def point_of(record: dict[str, Any], path: Path) -> Point:
    if record["status"] not in STATUSES:
        raise ValueError(f"{record['status']!r} is no status")
    names = "key", "status", "message", "host", "device"
    words: dict[str, Any] = {name: str(record[name]) for name in names}
    counts: dict[str, Any] = {
        name: float(record[name]) for name in ("flops", "bytes") if record.get(name) is not None
    }
    return Point(
        labels=dict(record["labels"]),
        samples=[float(seconds) for seconds in record["samples"]],
        done=bool(record["done"]),
        trace=record["trace"] and LazyTrace(trace_of(record["trace"], path)),
        order=None if record.get("order") is None else int(record["order"]),
        objective=str(record.get("objective", "wall")),
        problem=str(record.get("problem", "")),
        inputs=str(record.get("inputs", "")),
        answer=[[float(total), float(slack)] for total, slack in record.get("answer", ())],
        **words,
        **counts,
    )
