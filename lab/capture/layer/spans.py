"""Turning the layer's records into a log's commands, host phases and wait lists."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lab.capture.contents import HostData
from lab.capture.layer.reading import Process
from lab.capture.log import BLOCKED_SECONDS, Command, SpanLabel
from lab.devices.timestamps import NANOSECOND
from lab.records.trace import NEW_BUFFERS

_RECORD = np.dtype(
    [
        ("kind", "S8"), ("name", "u8"), ("place", "u8"), ("thread", "u4"), ("queue", "u4"),
        ("before", "u8"), ("after", "u8"), ("stamps", "u8", 4), ("bytes", "u8"), ("event", "u8"),
        ("details", "u8", 7),
    ]
)  # fmt: skip
_AT_ONCE = 2**15  # records, of which there may be millions
_NO_SPANS = [b"", b"marker", b"after"]  # the first was never written, or was torn by a crash
_OPAQUE = (
    "A command buffer holds more than launches, so its launches are not among the jobs. A chain "
    "takes what it wrote from the snapshots."
)


def first_instant(folder: Path) -> int:
    """When a process made its first call, or 0 if it made none."""
    return next(
        (int(own["before"].min()) for each in _blocks(folder) if len(own := _spans(each))), 0
    )


def read_spans(process: Process) -> None:
    log, has_waits = process.log, False
    for records in _blocks(process.folder):
        has_waits |= bool((records["kind"] == b"after").any())
        if len(records := _spans(records, process)):
            _add(process, records)
    log.lanes += [lane for lane, _ in process.queues.values() if lane.rows]
    log.waits += _waits(process) if has_waits else []


def _blocks(folder: Path) -> Iterator[Any]:
    path = folder / "records"
    count = path.stat().st_size // _RECORD.itemsize if path.exists() else 0
    for first in range(0, count, _AT_ONCE):
        yield np.fromfile(
            path, _RECORD, min(_AT_ONCE, count - first), offset=first * _RECORD.itemsize
        )


def _spans(records: Any, process: Process | None = None) -> Any:
    is_kept = ~np.isin(records["kind"], _NO_SPANS)
    if process:
        is_kept &= ~np.isin(records["thread"], list(process.around.ignored))
        is_kept &= np.isin(records["queue"], [0, *process.queues])
    return records[is_kept]


def _add(process: Process, records: Any) -> None:
    log, numbers = process.log, _label_numbers(process, records)
    times = np.stack([records["before"], records["after"]], axis=1) * NANOSECOND
    on_host, labels = records["queue"] == 0, list(log.labels)
    phases = np.column_stack([numbers[on_host], times[on_host], records["bytes"][on_host]])
    log.phases.frombytes(phases.astype(float).tobytes())
    is_launch = np.isin(records["kind"], [b"kernel", b"batch"])
    for row in np.flatnonzero(
        (times[:, 1] - times[:, 0] > BLOCKED_SECONDS) & ~is_launch & ~on_host
    ):
        own, thread = labels[numbers[row]], process.lane_of(int(records["thread"][row]))
        log.phase(SpanLabel("wait", own.as_wait, thread, place=own.place), *times[row])
    rows = np.column_stack([records["stamps"], numbers.astype(np.uint64), records["bytes"]])
    for queue, own in pd.Series(records["queue"]).groupby(records["queue"]).indices.items():
        if queue:
            lane, _ = process.queues[queue]
            lane.rows.frombytes(rows[own].tobytes())
            lane.brackets.frombytes(times[own].tobytes())
            lane.unfinished += int((~rows[own, :4].any(axis=1)).sum())


def _label_numbers(process: Process, records: Any) -> Any:
    """A label is made once for all the records that are alike, but for host data's."""
    has_data = np.isin(records["kind"], [b"upload", b"download"]) & (records["details"][:, 0] > 0)
    keys = [records["kind"].copy().view(np.uint64), *(records[k] for k in _RECORD.names[1:5])]  # type: ignore[index]
    keys += [*records["details"].T, np.cumsum(has_data) * has_data]
    table = pd.DataFrame(dict(enumerate(keys)))
    groups = table.groupby(list(table), sort=False).ngroup()
    firsts = groups.drop_duplicates().index
    return np.array([process.log.labels[_label(process, records[row])] for row in firsts])[groups]


def _label(process: Process, record: Any) -> SpanLabel:
    kind, name, queue = record["kind"].decode(), int(record["name"]), int(record["queue"])
    details, log = record["details"].tolist(), process.log
    label = SpanLabel(
        kind, process.text(name), place=process.around.places.get(int(record["place"]), "")
    )
    if kind == "batch":
        launches = (map(int, each.split()) for each in label.name.split(";")[:-1])
        names = dict.fromkeys(process.kernel(name, build, queue)[0] for name, build in launches)
        log.notes += [_OPAQUE] * bool(log.journal and names)
        return label._replace(kind="kernel", name=", ".join(names) or "a command buffer")
    if kind == "kernel":
        if (
            not (dimensions := max((d + 1 for d in range(3) if details[d]), default=0))
            and not details[6]
        ):
            return label  # a native one
        sizes, local = tuple(details[: dimensions or 1]), tuple(details[3 : 3 + (dimensions or 1)])
        shown, *_ = process.kernel(name, details[6], queue)
        return label._replace(
            name=shown, global_size=sizes, local_size=local if all(local) else None
        )
    address, sample, digest, device, *_ = details
    if not address:
        return label if queue else label._replace(lane=process.lane_of(int(record["thread"])))
    own, size = process.number, int(record["bytes"])
    host = HostData((own, address), size, sample and (own, sample), lambda: digest or None)
    if kind == "download":
        return label._replace(name=log.contents.downloaded(host))
    array, content = log.contents.uploaded(host)
    lane = NEW_BUFFERS if device else ""
    return label._replace(
        name=array, lane=lane, content=content, device=process.devices.get(device)
    )


def _waits(process: Process) -> list[tuple[Command, Command]]:
    """Each command, with one in its wait list. A marker there stands for all that it waits for."""
    found, counts = list[tuple[Command, Command]](), defaultdict[int, int](int)
    standing_for: dict[int, list[Command]] = {}  # by event
    last: dict[int, list[Command]] = {}  # by queue
    held = defaultdict[int, list[Command]](list)  # by queue: what a marker makes its next wait for
    latest: dict[int, tuple[int, Command | None, int]] = {}  # by thread: an event, whose, and where
    for records in _blocks(process.folder):
        awaited = iter(records["details"][records["kind"] == b"after"].tolist())
        for kind, thread, queue, event in records[["kind", "thread", "queue", "event"]].tolist():
            if kind == b"after":
                earlier = [
                    each for own in next(awaited) if own for each in standing_for.get(own, ())
                ]
                own_event, command, queue = latest.get(thread, (None, None, 0))
                if own_event == event and command:
                    found += [(command, each) for each in earlier]
                elif own_event == event:
                    standing_for[event] += earlier
                    held[queue] += earlier
            elif kind == b"marker":
                standing_for[event] = [*last.get(queue, ()), *held[queue]]
                latest[thread] = event, None, queue
            elif kind and queue in process.queues and thread not in process.around.ignored:
                command, counts[queue] = (
                    (process.queues[queue][0], counts[queue]),
                    counts[queue] + 1,
                )
                found += [(command, each) for each in held.pop(queue, ())]
                standing_for[event] = last[queue] = [command]
                latest[thread] = event, command, queue
    return found
