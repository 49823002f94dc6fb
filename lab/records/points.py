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
from lab.records.jsonfile import GZIP_MAGIC, read_text, reading, refuse_if_newer
from lab.records.trace import Trace
from lab.records.tracefile import document_of, trace_of

STORE_VERSION = 1
_HEAD_BYTES = 4096
_MARK = "splitlab_sweep"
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
    spent: float = 0.0  # the seconds of its budget that it has used

    @property
    def name(self) -> str:
        return ", ".join(f"{name}={label}" for name, label in self.labels.items())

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
    with reading(f"{path} is a damaged sweep store, at line 1"):
        first = json.loads(header)
        refuse_if_newer(path, first.get(_MARK) if isinstance(first, dict) else None, STORE_VERSION)
    points = []
    for number, line in enumerate(lines, 2):
        with reading(f"{path} is a damaged sweep store, at line {number}"):
            try:
                points.append(point_of(json.loads(line), path))
            except json.JSONDecodeError as error:
                if line.strip() and not _was_torn(error):
                    raise ValueError(f"{error.msg}, at column {error.colno}") from error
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


def point_of(record: object, path: Path) -> Point:
    """Raises a `ValueError` if it is damaged."""
    from lab.records import schemas  # which only a reader needs

    fields = schemas.fields(stored := schemas.checked(record, schemas.Point))
    fields["trace"] = None if stored.trace is None else LazyTrace(trace_of(stored.trace, path))
    return Point(**fields)
