"""Timelines on disk: Chrome trace JSON, which Perfetto opens. See docs/trace-format.md."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import lru_cache
from heapq import heappop, heappush
from itertools import count
from pathlib import Path
from typing import Any, get_type_hints

import pandas as pd

from lab.records.errors import LabError
from lab.records.files import replacing
from lab.records.intercept import NeverWaited, read_intercept
from lab.records.jsonfile import OpenArray, read_text, refuse_if_newer
from lab.records.trace import (
    DEVICE_KINDS,
    HOST,
    HOST_KINDS,
    REMARK_KINDS,
    WAIT_KINDS,
    Chunk,
    DeviceRecord,
    Span,
    Trace,
    WorkRecord,
    span_order,
    tidy_spans,
    wait_table,
)

FORMAT_VERSION = 4
_MICROSECONDS = 1e6
_LONGEST_SECONDS = 1e10
_SIZES = ("global_size", "local_size")
_OPTIONAL = (*_SIZES, "content", "place")  # a span's fields that are written only if it has them
_ALWAYS = [key for key in Span._fields if key not in ("kind", "name", *_OPTIONAL)]
_CHUNK_TYPES = get_type_hints(Chunk)


def document_of(trace: Trace) -> dict[str, Any]:
    return {
        "displayTimeUnit": "ms",
        "splitlab": {
            "version": FORMAT_VERSION,
            "title": trace.title,
            "wall": trace.wall,
            "machine": trace.machine,
            "plan": trace.plan,
            "notes": trace.notes,
            "devices": [asdict(device) for device in trace.devices],
            "chunks": [chunk._asdict() for chunk in trace.chunks],
            "waits": trace.waits.to_numpy().tolist(),
            "work": asdict(trace.work),
            "elementwise": trace.elementwise,
            "is_window": trace.is_window,
        },
        "traceEvents": list(_events(trace)),
    }


def write_trace(trace: Trace, path: Path) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(document_of(trace)) + "\n", encoding="utf-8")


def read_trace(path: Path) -> Trace:
    """One of the lab's own, or one of the OpenCL Intercept Layer's."""
    text = read_text(path)
    what = "is not a timeline of the lab's or of the OpenCL Intercept Layer's"
    try:
        if text.startswith("["):
            events = OpenArray(text)
            trace = read_intercept(events)
            return replace(trace, notes=("the file was cut short",)) if events.was_cut else trace
        document = json.loads(text)
        if not isinstance(document, dict) or "splitlab" not in document:
            return read_intercept(document["traceEvents"])
        what = "is a damaged timeline"
        return trace_of(document, path)
    except json.JSONDecodeError as error:
        raise LabError(f"{path} is not a timeline: it is not complete JSON ({error}).") from error
    except NeverWaited as error:
        raise LabError(f"{path} has no device times: {error}.") from error
    except KeyError as error:
        raise LabError(f"{path} {what}: {error} is missing.") from error
    except (AttributeError, TypeError) as error:
        raise LabError(f"{path} {what}: a value is of the wrong type ({error}).") from error
    except (OverflowError, RecursionError, ValueError) as error:
        raise LabError(f"{path} {what}: {error}.") from error


def _events(trace: Trace) -> Iterator[dict[str, Any]]:
    names = ["host", *(f"{device.label}: {device.name}" for device in trace.devices)]
    for process, name in enumerate(names, start=1):
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}

    # Perfetto drops spans that overlap on one track, so a lane takes as many as it needs.
    free: dict[tuple[int, str], list[int]] = defaultdict(list)  # heaps of tracks, by lane
    busy: dict[tuple[int, str], list[tuple[float, int]]] = defaultdict(list)  # with their ends
    new_tracks = count(len(names) + 1)
    for span in map(Span._make, trace.spans.itertuples(index=False)):
        process, lane = span.device - HOST + 1, (span.device, span.lane)
        while busy[lane] and busy[lane][0][0] <= span.start:
            heappush(free[lane], heappop(busy[lane])[1])
        if free[lane]:
            track = heappop(free[lane])
        else:
            track = next(new_tracks)
            label = {"name": span.lane}
            yield {"ph": "M", "name": "thread_name", "pid": process, "tid": track, "args": label}
        heappush(busy[lane], (span.end, track))
        yield {
            "ph": "X",
            "pid": process,
            "tid": track,
            "cat": span.kind,
            "name": span.name,
            "ts": span.start * _MICROSECONDS,
            "dur": (span.end - span.start) * _MICROSECONDS,
            "args": {key: getattr(span, key) for key in _ALWAYS}
            | {key: value for key in _OPTIONAL if (value := getattr(span, key))},
        }


def trace_of(document: dict[str, Any], path: Path) -> Trace:
    header = document["splitlab"]
    refuse_if_newer(path, header["version"], FORMAT_VERSION)
    devices = tuple(map(_device, header["devices"]))
    events = [event for event in document["traceEvents"] if event["ph"] == "X"]
    rows = [Span(kind=event["cat"], name=event["name"], **event["args"]) for event in events]
    table = pd.DataFrame(rows, columns=Span._fields)
    for key in _SIZES:
        least = int(key == "local_size")
        sizes = [None if each is None else _sizes(least, *each) for each in table[key]]
        table[key] = pd.Series(sizes, dtype=object)
    row_of = dict(zip(span_order(table).tolist(), range(len(table)), strict=True))
    spans = tidy_spans(table)
    waits = header["waits"] if header["version"] > 1 else []
    if not all(
        span in row_of and after in row_of and via in WAIT_KINDS for span, after, via in waits
    ):
        raise ValueError("a wait is for a span that it does not have, or of an unknown kind")
    wall = float(header["wall"])
    if not 0 < wall < math.inf:
        raise ValueError(f"its wall time is {wall}")
    if not spans.device.between(HOST, len(devices) - 1).all():
        raise ValueError("a span is on a device that it does not list")
    if not (spans.end.between(spans.start, _LONGEST_SECONDS) & spans.queued.notna()).all():
        raise ValueError("a span ends before it starts, or has no time")
    if spans[["lane", "kind", "name", "place"]].isna().any(axis=None):
        raise ValueError("a span has no lane, kind or name")
    if unknown := set(spans.kind.unique()) - {*DEVICE_KINDS, *HOST_KINDS, *REMARK_KINDS}:
        raise ValueError(f"a span is of the unknown kind {min(unknown)!r}")
    counts = [dict(header["plan"]).get(name) for name in ("depth", "chunks")]
    if not all(each is None or (isinstance(each, int) and each > 0) for each in counts):
        raise ValueError("its plan's depth or chunks is not a positive whole number")
    added = {"job": 0, "repetition": 0} if header["version"] == 1 else {}
    chunks = tuple(
        Chunk(**{key: kind((added | chunk)[key]) for key, kind in _CHUNK_TYPES.items()})
        for chunk in header["chunks"]
    )
    if not all(0 <= chunk.device < len(devices) and 0 < chunk.size < 2**63 for chunk in chunks):
        raise ValueError("a chunk is empty, or on a device that it does not list")
    return Trace(
        wall=wall,
        spans=spans,
        devices=devices,
        chunks=chunks,
        title=str(header["title"]),
        machine=dict(header["machine"]),
        plan=dict(header["plan"]),
        notes=tuple(map(str, header["notes"])),
        recorded=True,
        waits=wait_table((row_of[span], row_of[after], via) for span, after, via in waits),
        work=_work(header),
        elementwise=tuple(map(str, header.get("elementwise", ()))),
        is_window=bool(header.get("is_window")),
    )


def _work(header: dict[str, Any]) -> WorkRecord:
    if work := header.get("work"):
        arrays = tuple(map(str, work["whole_arrays"]))
        return WorkRecord(str(work["kind"]), arrays, bool(work["is_streamed"]))
    if not header["plan"]:
        return WorkRecord()
    is_list = "job(s) of" in str(header["title"])
    return WorkRecord("chain" if header["plan"].get("how") else "list" if is_list else "job")


@lru_cache(maxsize=1024)  # so that equal launches share one tuple
def _sizes(least: int, *sizes: int) -> tuple[int, ...]:
    if not (0 < len(sizes) <= 3 and all(isinstance(n, int) and least <= n < 2**64 for n in sizes)):
        raise ValueError(f"a kernel has the impossible size {list(sizes)}")
    return sizes


def _device(record: dict[str, Any]) -> DeviceRecord:
    label, name, kind, driver = (str(record[key]) for key in ("label", "name", "kind", "driver"))
    error = None if record["clock_error"] is None else float(record["clock_error"])
    routes = {array: str(route) for array, route in record["routes"].items()}
    limits = {key: float(value) for key, value in record.get("limits", {}).items()}
    if not all(0 <= value < math.inf for value in limits.values()):
        raise ValueError("a device has a limit that is negative or not a number")
    units = int(record.get("compute_units", 0))
    return DeviceRecord(label, name, kind, driver, error, routes, limits, units)
