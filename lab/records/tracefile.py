"""Timelines on disk: Chrome trace JSON, which Perfetto opens. See docs/trace-format.md."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cache
from heapq import heappop, heappush
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from lab.records.errors import LabError
from lab.records.files import replacing
from lab.records.intercept import NeverWaited, read_intercept
from lab.records.jsonfile import OpenArray, read_text, refuse_if_newer
from lab.records.trace import (
    DISTURBED,
    HOST,
    OVERLAPPED,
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
_SIZES = ("global_size", "local_size")
_OPTIONAL = (*_SIZES, "content", "place")  # a span's fields that are written only if it has them
_ALWAYS = [key for key in Span._fields if key not in ("kind", "name", *_OPTIONAL)]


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
            "is_disturbed": trace.is_disturbed,
            "has_overlapped": trace.has_overlapped,
            "is_cell": trace.is_cell,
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


def trace_of(document: object, path: Path) -> Trace:
    """Raises a `ValueError` if it is damaged."""
    from lab.records import schemas  # which only a reader needs

    file = schemas.checked(document, schemas.TraceFile)
    refuse_if_newer(path, file.splitlab.get("version"), FORMAT_VERSION)
    header = schemas.checked(file.splitlab, schemas.Header)
    schemas.checked(header.plan, schemas.PlanCounts)
    drawn = [event for event in file.traceEvents if event.get("ph", "X") == "X"]
    rows = [
        Span(kind=event.cat, name=event.name, **schemas.fields(event.args))
        for event in schemas.checked(drawn, list[schemas.SpanEvent])
    ]
    table = pd.DataFrame(rows, columns=Span._fields)
    for key in _SIZES:  # equal launches share one tuple
        table[key] = pd.Series(map(cache(lambda sizes: sizes), table[key]), dtype=object)
    row_of = dict(zip(span_order(table).tolist(), range(len(table)), strict=True))
    spans, chunks = tidy_spans(table), tuple(Chunk(**schemas.fields(c)) for c in header.chunks)
    if not all(span in row_of and after in row_of for span, after, _ in header.waits):
        raise ValueError("a wait is for a span that it does not have")
    if any(
        each >= len(header.devices) for each in (spans.device.max(), *(c.device for c in chunks))
    ):
        raise ValueError("a span or a chunk is on a device that it does not list")
    # A file from before these fields existed has only a note, or a title, in their place.
    is_list = "job(s) of" in header.title
    kind = "chain" if header.plan.get("how") else "list" if is_list else "job" * bool(header.plan)
    return Trace(
        wall=header.wall,
        spans=spans,
        devices=tuple(DeviceRecord(**schemas.fields(each)) for each in header.devices),
        chunks=chunks,
        title=header.title,
        machine=header.machine,
        plan=header.plan,
        notes=header.notes,
        recorded=True,
        waits=wait_table((row_of[span], row_of[after], via) for span, after, via in header.waits),
        work=WorkRecord(**schemas.fields(header.work)) if header.work else WorkRecord(kind),
        elementwise=header.elementwise,
        is_window=header.is_window,
        is_disturbed=_flag(header.is_disturbed, DISTURBED in header.notes),
        has_overlapped=_flag(header.has_overlapped, OVERLAPPED in header.notes),
        is_cell=header.is_cell,
    )


def _flag(stored: bool | None, by_its_note: bool) -> bool:
    return by_its_note if stored is None else stored
