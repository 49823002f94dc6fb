"""Turning what a recorder took down into a trace, with every time on the host's clock."""

import os
import platform
from collections import defaultdict
from collections.abc import Iterator
from datetime import date
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
import pyopencl as cl

from lab.analysis.clocks import on_host_clock
from lab.analysis.pauses import compile_pauses
from lab.devices.discovery import Device
from lab.devices.recorder import Recorder
from lab.records.plan import Plan
from lab.records.trace import NO_CHUNK, Span, Trace, host_span, span_table, tidy_spans


def trace_of(recorder: Recorder, plan: Plan | None) -> Trace:
    recorder.settle()
    devices, tables, records = recorder.devices, [_host_spans(recorder)], []
    sharing: dict[Device, dict[str, pd.DataFrame]] = defaultdict(dict)
    for index, (label, device) in enumerate(zip(devices.labels, devices, strict=True)):
        own, error = _device_spans(recorder, index)
        tables.append(own)
        sharing[device.physical][label] = own
        records.append(device.record(label, error, recorder.routes.get(index, {})))
    for by_label in sharing.values():  # a replica that waits for another is not compiling
        both = pd.concat(by_label.values(), ignore_index=True).sort_values("start")
        may_compile = both.chunk.isin(recorder.first_launches)
        tables.append(compile_pauses(both, may_compile, next(iter(by_label))))
    return Trace(
        wall=recorder.ended - recorder.origin,
        spans=tidy_spans(pd.concat(tables)),
        devices=tuple(records),
        chunks=tuple(sorted(recorder.chunks, key=lambda chunk: chunk.number)),
        title=recorder.title,
        machine=machine(),
        plan={name: _plain(value) for name, value in vars(plan).items()} if plan else {},
        notes=tuple(filter(None, [devices.note, *recorder.notes, *_detours(recorder, plan)])),
    )


def machine() -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "pyopencl": cl.VERSION_TEXT,
        "date": date.today().isoformat(),
    }


def _host_spans(recorder: Recorder) -> pd.DataFrame:
    phases, position, prepared = list(recorder.phases), recorder.origin, recorder.prepared
    # Whatever the host does before the first chunk, between the named phases, is set-up.
    named = sorted((phase.start, phase.end) for phase in phases if phase.start < prepared)
    for start, end in [*named, (prepared, prepared)]:
        if start > position:
            phases.append(host_span("host", "setup", "prepare", position, start, 0, NO_CHUNK))
        position = max(position, end)
    table = span_table(phases)
    table[["queued", "submit", "start", "end"]] -= recorder.origin
    return table


def _device_spans(recorder: Recorder, device: int) -> tuple[pd.DataFrame, float | None]:
    """And the error of its clock."""
    own, origin = [each for each in recorder.commands if each.device == device], recorder.origin
    timestamps = np.array([(c.queued, c.submit, c.start, c.end) for c in own], np.uint64).reshape(
        -1, 4
    )
    brackets = np.array([(c.before, c.after) for c in own]).reshape(-1, 2) - origin
    times, valid, error = on_host_clock(timestamps, brackets, perf_counter() - origin)
    spans = span_table(
        Span._make((device, c.kind, c.kind, c.name, *when, c.bytes, c.chunk, is_valid))
        for c, when, is_valid in zip(
            own, times.clip(0, recorder.ended - origin), valid, strict=True
        )
        if c.kind != "marker"
    )
    return spans, error if len(spans) else None


def _detours(recorder: Recorder, plan: Plan | None) -> Iterator[str]:
    for index, label in enumerate(recorder.devices.labels):
        for name, route in recorder.routes.get(index, {}).items():
            if plan and plan.transfer not in ("auto", route):
                yield f"{name} could not go {plan.transfer} to {label}, and went {route}"


def _plain(value: object) -> object:
    """A plan's value as JSON can hold it."""
    if isinstance(value, tuple):
        return [_plain(part) for part in value]
    if isinstance(value, str | int | float | None):
        return value
    return getattr(value, "__name__", None) or getattr(value, "name", None) or repr(value)
