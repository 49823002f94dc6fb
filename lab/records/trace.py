"""What happened during a run, as plain data. pandas is loaded only when a table is made."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, get_type_hints

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

HOST = -1
NO_CHUNK = -1
LARGE_GRID = 2**16  # items in a dimension, from which PoCL compiles a kernel anew

DEVICE_KINDS = ("upload", "kernel", "download", "copy", "fill", "map")
HOST_KINDS = ("setup", "build", "alloc", "stage", "merge", "hook")
REMARK_KINDS = ("wait", "work")  # what a captured host was doing; these hold no device up
WAIT_KINDS = ("queue", "event", "host")
NEW_BUFFERS = "new buffers"  # the lane of the uploads that COPY_HOST_PTR makes
NEW_BUFFER_LIMIT = "new buffer"  # seconds, for the buffers that a captured loop makes
REPLICAS = "replicas"  # among the limits of a replica: how many share its device
OTHER_ARRAY = "another array"  # stands for all that a long capture has stopped numbering
UNNAMED = "unnamed device"  # stands for all devices, in a file that does not tell them apart
DISTURBED = (  # a note
    "The snapshots for jobs made the host wait before each launch, so this timeline has more gaps "
    "and less overlap than the program does. The kernels' own times hold."
)
OVERLAPPED = (  # a note
    "Other work of the lab, such as a dashboard's, ran at the same time, so these times may be "
    "too long."
)

Sizes = tuple[int, ...] | None
Sources = Sequence[
    tuple[tuple[str, str], ...]
]  # for each job or program: its files' names and texts


class Span(NamedTuple):
    """One command or host phase. Times are seconds from the start, on the host's clock."""

    device: int
    lane: str
    kind: str
    name: str
    queued: float
    submit: float
    start: float
    end: float
    bytes: int = 0
    chunk: int = NO_CHUNK
    valid: bool = True  # False: the driver's stamps made no sense, so the span has no length
    global_size: Sizes = None  # of a kernel, where it is known
    local_size: Sizes = None
    content: int = 0  # captured uploads or builds with one number, other than 0, had the same input
    place: str = ""  # the file and line of the user's code, for captured Python


_SHARED = ("global_size", "local_size", "place")  # rows point to one object, to save memory
_TYPES = get_type_hints(Span) | dict.fromkeys(_SHARED, object) | {"content": np.int32}


class Chunk(NamedTuple):
    """A piece of the range, counted in work-items along the axis. Times are 0 until it is done."""

    number: int
    device: int
    offset: int
    size: int
    seconds: float = 0.0  # what it cost its device, with its stages overlapping other chunks'
    upload_seconds: float = 0.0
    kernel_seconds: float = 0.0
    download_seconds: float = 0.0
    once_seconds: float = 0.0  # for arrays that moved whole; no part of the others
    job: int = 0  # in a chain, the place of the job that it is a piece of
    repetition: int = 0

    @property
    def stages(self) -> tuple[float, float, float]:
        return self.upload_seconds, self.kernel_seconds, self.download_seconds


def wait_table(rows: Iterable[Sequence[Any]] = ()) -> pd.DataFrame:
    """`span` waited for the span `after`, `via` one of WAIT_KINDS. Both are rows of the spans."""
    import pandas as pd

    types = {"span": int, "after": int, "via": str}
    table = pd.DataFrame(list(rows), columns=list(types)).astype(types)
    return table.sort_values(["span", "after"], ignore_index=True)


@dataclass(frozen=True)
class DeviceRecord:
    """A device as a timeline remembers it."""

    label: str
    name: str = ""
    kind: str = ""
    driver: str = ""
    clock_error: float | None = None  # seconds, either way; None if it ran nothing
    routes: dict[str, str] = field(default_factory=dict)  # how each array travelled
    limits: dict[str, float] = field(default_factory=dict)  # as `lab.probe` measured them
    compute_units: int = 0  # 0 if it is not known
    unfinished: int = 0  # commands that a capture did not see end


class Hardware(Protocol):
    """What a device and its record have in common."""

    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def driver(self) -> str: ...
    @property
    def compute_units(self) -> int: ...


def model_of(device: Hardware) -> str:
    """Devices of one model are taken to be equally fast."""
    return f"{device.name} {device.kind} {device.driver} {device.compute_units}"


@dataclass(frozen=True)
class WorkRecord:
    """What the lab ran. `kind` is "job", "chain" or "list", and empty for any other timeline."""

    kind: str = ""
    whole_arrays: tuple[str, ...] = ()  # those that were copied, and not in slices
    is_streamed: bool = False  # through windows, which limit the size of a chunk


@dataclass(frozen=True, eq=False)
class Trace:
    """All that a timeline knows. Every analysis and chart is a function of this."""

    wall: float
    spans: pd.DataFrame
    devices: tuple[DeviceRecord, ...]
    chunks: tuple[Chunk, ...] = ()
    title: str = ""
    machine: Mapping[str, Any] = field(default_factory=dict)
    plan: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    recorded: bool = False  # read from a file, and so not measured here and now
    waits: pd.DataFrame = field(default_factory=wait_table)
    work: WorkRecord = WorkRecord()
    elementwise: tuple[str, ...] = ()  # kernels whose work-items each keep to one index
    is_window: bool = False  # cut from a longer timeline
    is_disturbed: bool = False  # by the snapshots of a capture with jobs
    has_overlapped: bool = False  # with other work of the lab's
    is_cell: bool = False  # of a notebook, which pays for its host's work each time that it is run
    sources: Sources = ()  # of its kernels. They are not saved, since a trace is made to be shared


def host_span(
    lane: str, kind: str, name: str, start: float, end: float, size: int, chunk: int
) -> Span:
    """Host work never waits in a queue."""
    return Span(HOST, lane, kind, name, start, start, start, end, size, chunk)


def span_table(spans: Iterable[Span]) -> pd.DataFrame:
    import pandas as pd

    return tidy_spans(pd.DataFrame(list(spans), columns=Span._fields))


def span_order(table: pd.DataFrame) -> Any:
    """The positions of its rows, in order of start."""
    return np.lexsort([table[key].to_numpy(float) for key in ("end", "device", "start")])


def tidy_spans(table: pd.DataFrame) -> pd.DataFrame:
    """The spans with their types, in order of start.

    It empties `table` a column at a time, so that both tables are never in memory whole.
    """
    import pandas as pd

    order, columns = span_order(table), {}
    for name, kind in _TYPES.items():
        if name not in table:
            table[name] = Span._field_defaults[name]
        columns[name] = pd.Series(
            table.pop(name).astype(kind).array.take(order), dtype=kind, copy=False
        )
    return pd.DataFrame(columns, copy=False)


def distinct_labels(names: Sequence[str]) -> list[str]:
    """Names that occur more than once get a number."""
    return [
        f"{name}.{names[:i].count(name)}" if names.count(name) > 1 else name
        for i, name in enumerate(names)
    ]
