"""What each stored file may hold. docs/trace-format.md and docs/sweeps.md say what it means.

A field with a default is one that an earlier version of its format lacks, or that is optional.
"""

from math import prod
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta
from msgspec import Struct as Struct

from lab.records.launches import DRIVER_SETTING
from lab.records.trace import DEVICE_KINDS, HOST, HOST_KINDS, NO_CHUNK, REMARK_KINDS, WAIT_KINDS

T = TypeVar("T")

_LONGEST_SECONDS = 1e10
Seconds = Annotated[float, Meta(ge=0, le=_LONGEST_SECONDS)]
Instant = Annotated[float, Meta(ge=-_LONGEST_SECONDS, le=_LONGEST_SECONDS)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
ByteCount = Annotated[int, Meta(ge=0, le=2**44)]  # 16 TiB
Items = Annotated[int, Meta(ge=0, le=2**48)]
Positive = Annotated[int, Meta(ge=1, le=2**48)]
GlobalSize = Annotated[tuple[Items, ...], Meta(min_length=1, max_length=3)]
LocalSize = Annotated[tuple[Positive, ...], Meta(min_length=1, max_length=3)]
Hex = Annotated[str, Meta(pattern="^([0-9a-fA-F]{2})*$")]
Scalar = str | int | float | bool | None
SpanKind = Literal[(*DEVICE_KINDS, *HOST_KINDS, *REMARK_KINDS)]  # type: ignore[valid-type]
WaitKind = Literal[WAIT_KINDS]  # type: ignore[valid-type]


def checked(value: object, schema: type[T]) -> T:
    """Parsed JSON as the schema's type. Raises a `ValueError` that says where it differs."""
    return msgspec.convert(value, schema, strict=False)  # another tool may write 4 as 4.0


def fields(struct: Struct) -> dict[str, Any]:
    return msgspec.structs.asdict(struct)


# A trace


class SpanArgs(Struct, forbid_unknown_fields=True, gc=False):
    device: Annotated[int, Meta(ge=HOST, le=2**31 - 1)]
    lane: str
    queued: Instant
    submit: Instant
    start: Instant
    end: Instant
    bytes: ByteCount = 0
    chunk: Annotated[int, Meta(ge=NO_CHUNK, le=2**48)] = NO_CHUNK
    valid: bool = True
    global_size: GlobalSize | None = None
    local_size: LocalSize | None = None
    content: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] = 0
    place: str = ""

    def __post_init__(self) -> None:
        if self.end < self.start:
            raise ValueError("a span ends before it starts")


class SpanEvent(Struct, gc=False):
    cat: SpanKind
    name: str
    args: SpanArgs


class Device(Struct):
    label: str
    name: str
    kind: str
    driver: str
    clock_error: Instant | None
    routes: dict[str, str]
    limits: dict[str, Amount] = {}
    compute_units: Count = 0
    unfinished: Count = 0


class Chunk(Struct):
    number: Items
    device: Count
    offset: Items
    size: Positive
    seconds: Seconds
    upload_seconds: Seconds
    kernel_seconds: Seconds
    download_seconds: Seconds
    once_seconds: Seconds
    job: Count = 0
    repetition: Items = 0


class Work(Struct):
    kind: Literal["", "job", "chain", "list"]
    whole_arrays: tuple[str, ...]
    is_streamed: bool


class PlanCounts(Struct):
    depth: Positive | None = None
    chunks: Positive | None = None


class Header(Struct):
    title: str
    wall: Annotated[float, Meta(gt=0, le=_LONGEST_SECONDS)]
    machine: dict[str, Scalar]
    plan: dict[str, Scalar | list[Scalar | list[Scalar]]]
    notes: tuple[str, ...]
    devices: list[Device]
    chunks: list[Chunk]
    waits: list[tuple[Count, Count, WaitKind]] = []
    work: Work | None = None
    elementwise: tuple[str, ...] = ()
    is_window: bool = False
    is_disturbed: bool | None = None
    has_overlapped: bool | None = None
    is_cell: bool = False


class TraceFile(Struct):
    splitlab: dict[str, Any]
    traceEvents: list[dict[str, Any]]


# A line of a sweep's or a report's store


class Point(Struct):
    status: Literal["ok", "wrong", "error", "timeout", "crashed"]
    labels: dict[str, Scalar]
    key: str
    message: str
    host: str
    device: str
    samples: list[Seconds]
    done: bool
    trace: dict[str, Any] | None
    order: Count | None = None
    objective: Literal["wall", "kernel"] = "wall"
    problem: str = ""
    inputs: str = ""
    answer: list[Annotated[list[float], Meta(min_length=2, max_length=2)]] = []
    flops: Amount | None = None
    bytes: Amount | None = None
    spent: Seconds = 0.0


# A capture's folder


class ImageLayout(Struct):
    kind: Literal[
        "image1d_t", "image1d_buffer_t", "image1d_array_t", "image2d_t", "image2d_array_t",
        "image3d_t",
    ]  # fmt: skip
    order: Count
    channel_type: Count
    sizes: LocalSize


class SamplerModes(Struct, tag_field="kind", tag="sampler"):
    normalized: bool
    addressing: Annotated[int, Meta(ge=0x1130, le=0x1134)]
    filter: Annotated[int, Meta(ge=0x1140, le=0x1141)]


class View(Struct, tag_field="kind", tag="view"):
    buffer: Annotated[int, Meta(ge=0)]
    start: ByteCount
    end: ByteCount
    snapshot: Count | None
    uploads: tuple[tuple[ByteCount, ByteCount], ...]
    result: Count | None = None
    offset: ByteCount = 0
    image: ImageLayout | None = None

    def __post_init__(self) -> None:
        start, end = self.start, self.end
        if start > end or not all(start <= first < last <= end for first, last in self.uploads):
            raise ValueError("a view or one of its uploads is out of range")
        if self.offset > end - start or (self.image and (end - start) % prod(self.image.sizes)):
            raise ValueError("a view does not have room for its offset, or for its image's pixels")


class Launch(Struct, tag_field="kind", tag="launch"):
    name: str
    device: str
    program: Count | None
    global_size: tuple[Items, ...] | None
    local_size: tuple[Items, ...] | None
    offset: tuple[Items, ...] | None
    args: list[View | SamplerModes | Hex | Count | None]
    refusal: str
    lack: str
    entry: str = ""


class Fill(Struct, tag_field="kind", tag="fill"):
    target: View
    pattern: Annotated[str, Meta(pattern="^([0-9a-fA-F]{2})+$")]


class Rectangle(Struct):
    region: tuple[Positive, Positive, Positive]
    source_pitches: tuple[ByteCount, ByteCount]
    target_pitches: tuple[ByteCount, ByteCount]

    def extents(self) -> list[int]:
        """From the first byte to the last, of the source and of the target."""
        (width, rows, slices), both = self.region, (self.source_pitches, self.target_pitches)
        return [width + (rows - 1) * row + (slices - 1) * slice_ for row, slice_ in both]


class Copy(Struct, tag_field="kind", tag="copy"):
    source: View
    target: View
    rectangle: Rectangle | None = None

    def __post_init__(self) -> None:
        sizes = [view.end - view.start for view in (self.source, self.target)]
        if sizes != (self.rectangle.extents() if self.rectangle else sizes[::-1]):
            raise ValueError("a copy's source or target does not have the size that it moves")


class ProgramText(Struct):
    text: str
    options: tuple[str, ...]
    files: tuple[tuple[str, str], ...]
    libraries: tuple["ProgramText", ...] = ()
    binary: Count | None = None
    device: str = ""


class CaptureSteps(Struct):
    steps: list[Launch | Fill | Copy]
    programs: list[ProgramText]
    gap: str
    settings: dict[Annotated[str, Meta(pattern=DRIVER_SETTING)], str] = {}


# A tuning's folder

Word = Annotated[str, Meta(pattern=r"^[^\0]*$")]
Position = Annotated[int, Meta(ge=0, le=4095)]
Sides = Annotated[tuple[Positive, ...], Meta(max_length=3)]
Timing = tuple[Seconds, Seconds, Seconds, Count]


class Conditions(Struct, forbid_unknown_fields=True):
    values: dict[Position, Hex]
    apart: tuple[tuple[Position, Position], ...]
    global_size: LocalSize | None
    local_size: Sides | None
    allows_offset: bool
    aligned: tuple[Position, ...] = ()


class Reshaping(Struct, forbid_unknown_fields=True):
    order: Annotated[tuple[Count, ...], Meta(max_length=3)]
    items: Sides
    local_size: Sides
    global_size: Sides

    def __post_init__(self) -> None:
        count = len(self.global_size or self.order)
        is_order = sorted(self.order) == [*range(len(self.items))]
        if not is_order or len(self.local_size) not in (0, count):
            raise ValueError("a launch's order, items and sizes do not have the same dimensions")


class Variant(Struct):
    file: Annotated[str, Meta(pattern=r"^[\w.-]+\.cl$")]
    saved: str
    kernel: Annotated[str, Meta(pattern=r"^[\w$]+$")]
    original: str
    device: str
    options: tuple[Word, ...]
    conditions: Conditions
    launch: Reshaping


class TunedKernel(Struct):
    name: str
    launches: Count
    replaced: Count
    before: Timing | None
    after: Timing | None
    changes: str
    remarks: tuple[str, ...]


class Attempt(Struct):
    kernel: str
    changes: str
    status: str
    seconds: Seconds | None
    error: Amount | None
    message: str


class Tuning(Struct):
    variants: list[Variant]
    kernels: list[TunedKernel]
    tries: list[Attempt]
    runs: tuple[tuple[Seconds, ...], tuple[Seconds, ...]] | None
    notes: tuple[str, ...]
