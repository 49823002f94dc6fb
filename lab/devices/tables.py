"""Turning a recording into a trace, with every time on the host's clock."""

import os
import platform
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from itertools import product
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
import pyopencl as cl

from lab.analysis.clocks import has_real_queued, on_host_clock
from lab.analysis.kernels import compile_pauses
from lab.devices.discovery import Device
from lab.devices.events import CommandLabel, Recording, Timed
from lab.devices.guard import driver_calls
from lab.devices.timestamps import NANOSECOND
from lab.records.plan import Plan
from lab.records.trace import (
    HOST,
    NO_CHUNK,
    OVERLAPPED,
    Trace,
    WorkRecord,
    host_span,
    span_order,
    span_table,
    tidy_spans,
    wait_table,
)


@driver_calls()
def trace_of(recording: Recording, plan: Plan | None) -> Trace:
    commands = recording.resolve()
    devices, tables, records = recording.devices, [_host_spans(recording)], []
    sharing: dict[Device, dict[str, pd.DataFrame]] = defaultdict(dict)
    for index, (label, device) in enumerate(zip(devices.labels, devices, strict=True)):
        own, error = _device_spans(recording, [c for c in commands if c.label.device == index])
        tables.append(own)
        sharing[device.physical][label] = own
        records.append(device.record(label, error, recording.routes.get(index, {})))
    for by_label in sharing.values():  # a replica that waits for another is not compiling
        both = _joined([*by_label.values()]).sort_values("start")
        may_compile = both.chunk.isin(recording.first_launches)
        tables.append(compile_pauses(both, may_compile, next(iter(by_label))))
    spans = _joined(tables)
    spans = spans.take(span_order(spans)).reset_index(drop=True)
    whole = tuple(sorted({command.label.name for command in commands if command.label.is_whole}))
    overlapped = OVERLAPPED * recording.has_overlapped
    notes = [overlapped, devices.note, *recording.notes, *_detours(recording, plan)]
    return Trace(
        work=WorkRecord(recording.kind_of_work, whole, recording.is_streamed),
        waits=wait_table(_waits(spans[spans.device != HOST], recording.all_waits())),
        wall=recording.ended - recording.origin,
        spans=tidy_spans(spans),
        devices=tuple(records),
        chunks=tuple(recording.timed_chunks()),
        title=recording.title,
        machine=machine(),
        plan={name: _plain(value) for name, value in vars(plan).items()} if plan else {},
        notes=tuple(filter(None, notes)),
        has_overlapped=recording.has_overlapped,
        sources=recording.sources,
    )


def _joined(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """pandas 2 warns of empty tables, so only their columns are kept."""
    columns = list(dict.fromkeys(name for table in tables for name in table))
    filled = [table for table in tables if len(table)] or tables[:1]
    return pd.concat(filled, ignore_index=True).reindex(columns=columns)


def machine() -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "pyopencl": cl.VERSION_TEXT,
        "date": date.today().isoformat(),
    }


def _host_spans(recording: Recording) -> pd.DataFrame:
    phases, position, prepared = list(recording.phases), recording.origin, recording.prepared
    # Whatever the host does before the first chunk, between the named phases, is set-up.
    named = sorted((phase.start, phase.end) for phase in phases if phase.start < prepared)
    for start, end in [*named, (prepared, prepared)]:
        if start > position:
            phases.append(host_span("host", "setup", "prepare", position, start, 0, NO_CHUNK))
        position = max(position, end)
    table = span_table(phases)
    table[["queued", "submit", "start", "end"]] -= recording.origin
    return table


def _device_spans(recording: Recording, own: list[Timed]) -> tuple[pd.DataFrame, float | None]:
    """One device's spans, with each command's number and queue, and the error of its clock."""
    origin = recording.origin
    timestamps = np.array([command[-4:] for command in own], np.uint64).reshape(-1, 4)
    brackets = np.array([(c.before, c.after) for c in own]).reshape(-1, 2) - origin
    # A command that ended within the run cannot have been queued later than this.
    first = np.where(has_real_queued(timestamps), timestamps[:, 0], timestamps[:, 2])
    latest = recording.ended - origin - (timestamps[:, 3] - first) * NANOSECOND
    has_ended = [c.label.kind != "marker" and not recording.incomplete for c in own]
    np.copyto(brackets[:, 1], latest.clip(*brackets.T), where=np.array(has_ended, bool))
    now = perf_counter() - origin
    times, valid, error = on_host_clock(timestamps, brackets, now, recording.ended - origin)
    spans = pd.DataFrame([command.label for command in own], columns=CommandLabel._fields)
    spans[["queued", "submit", "start", "end"]] = times.clip(0, recording.ended - origin)
    kind = spans.kind.replace("parent", "kernel")
    spans = spans.assign(lane=kind, kind=kind, chunk=[c.chunk for c in own], valid=valid)
    spans = spans.assign(number=[c.number for c in own], content=0, place="")
    spans = spans[kind != "marker"].sort_values("start")
    return spans, error if len(spans) else None


def _waits(spans: pd.DataFrame, waits: Iterable[tuple[int, int, bool]]) -> Iterator[Sequence[Any]]:
    """Between spans. A staged copy is several spans, and a hook none of a device's."""
    rows, last_on, found = defaultdict(list), dict[int, int](), {}
    for row, number, queue in spans.reindex(columns=["number", "queue"]).astype(int).itertuples():
        rows[number].append(row)
        if queue and queue in last_on:
            found[row, last_on[queue]] = "queue"
        last_on[queue] = row
    inherited = defaultdict[int, set[int]](set)  # what a command with no span waited for
    for number, other, on_host in sorted(waits):
        afters = rows[other][-1:] or inherited[other]
        if not rows[number]:
            inherited[number].update(afters)
        for pair in product(rows[number], afters):
            found[pair] = "host" if on_host else "event"
    return ((*pair, via) for pair, via in found.items())


def _detours(recording: Recording, plan: Plan | None) -> Iterator[str]:
    for index, label in enumerate(recording.devices.labels):
        for name, route in recording.routes.get(index, {}).items():
            if plan and plan.transfer not in ("auto", route):
                yield f"{name} could not go {plan.transfer} to {label}, and went {route}"


def _plain(value: object) -> object:
    """A plan's value as JSON can hold it."""
    if isinstance(value, tuple):
        return [_plain(part) for part in value]
    if isinstance(value, str | int | float | None):
        return value
    return getattr(value, "__name__", None) or getattr(value, "name", None) or repr(value)
