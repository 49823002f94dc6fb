"""Turning a capture's log into a trace."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import attrgetter
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from lab.analysis.clocks import on_host_clock
from lab.analysis.kernels import compile_pauses, first_of_their_shape
from lab.analysis.loops import back_to_back, repeated_allocations
from lab.capture.allocation import new_buffer_limit
from lab.capture.log import CaptureLog, QueueLog, SpanLabel
from lab.compiler.elementwise import is_elementwise
from lab.devices.discovery import Devices
from lab.devices.tables import machine
from lab.records.errors import listed
from lab.records.names import unnumbered
from lab.records.trace import DISTURBED, HOST, NO_CHUNK, Span, Trace, tidy_spans, wait_table

_MOST_KERNELS_READ = 24  # each takes a few hundredths of a second
_MOST_SPANS_RANKED = 100_000


def trace_of(log: CaptureLog) -> Trace:
    for lane in log.lanes:
        lane.finish()
    sizes = {lane: len(lane.brackets) // 2 for lane in log.lanes}
    firsts = (
        dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False)) if log.waits else {}
    )
    labels = list(log.labels)
    used = [*(lane.device for lane in log.lanes), *(each.device for each in labels if each.device)]
    devices = Devices(dict.fromkeys(used))
    tables, records = [_host_timed(log, labels, devices)], []
    for index, (label, device) in enumerate(zip(devices.labels, devices, strict=True)):
        errors, lanes = [], [each for each in log.lanes if each.device is device]
        for process in dict.fromkeys(each.process for each in lanes):
            own, error = _commands(
                log, labels, index, [x for x in lanes if x.process == process], firsts
            )
            tables.append(own)
            errors += [] if error is None else [error]
            if device.driver == "PoCL":  # other drivers' pauses before a kernel have other causes
                pauses = compile_pauses(own, own.valid & first_of_their_shape(own), label)
                tables.append(pauses.assign(chunk=NO_CHUNK))
            del own
        record = device.record(label, max(errors, default=None), {})
        records.append(replace(record, unfinished=sum(each.unfinished for each in lanes)))
    spans = pd.DataFrame(  # a column at a time, so as never to hold all the spans twice
        {key: pd.concat([t.pop(key) for t in tables], ignore_index=True) for key in Span._fields},
        copy=False,
    )
    tables.clear()
    wall = max(log.ended - log.origin, float(spans.end.max()) if len(spans) else 0)
    spans = tidy_spans(spans)
    waits = _waits(log, spans, firsts)
    if log.lanes and len(repeated := repeated_allocations(spans)):
        limits = new_buffer_limit(devices[0], int(repeated.bytes.mean()))
        records[0] = replace(records[0], limits=records[0].limits | limits)
    notes = list(dict.fromkeys([*log.notes, *[log.hint] * bool(log.hint and not used)]))
    is_disturbed = bool(log.journal and log.journal.steps.steps)
    if log.journal and is_disturbed:
        notes += [DISTURBED, *(f"Some launches have no snapshot: {x}." for x in log.journal.lacks)]
    launched = {unnumbered(name) for name in log.programs.by_name}
    for name in log.journal.kernels if log.journal else ():
        if unnumbered(name) not in launched:
            notes.append(
                f"No kernel {name!r} was launched. There were {listed(sorted(launched)) or 'none'}."
            )
    trace = Trace(wall, spans, tuple(records), (), log.title, machine(), {}, tuple(notes))
    return replace(
        trace,
        elementwise=_elementwise(log, spans),
        is_disturbed=is_disturbed,
        is_cell=log.is_cell,
        waits=waits,
        sources=log.programs.sources,
    )


def _elementwise(log: CaptureLog, spans: pd.DataFrame) -> tuple[str, ...]:
    """The elementwise kernels, among the costliest of those that ran next to another."""
    spans = spans.head(_MOST_SPANS_RANKED)
    kernels = spans[["name", "start", "end"]][back_to_back(spans)]
    seconds = (kernels.end - kernels.start).groupby(kernels.name).sum()
    if len(seconds) < 2 and not (spans.kind == "alloc").any():
        return ()  # one kernel's loop has nothing to fuse, so LLVM need not be loaded
    programs, found = log.programs.by_name, []
    for name in seconds.nlargest(_MOST_KERNELS_READ).index.intersection(list(programs)):
        built, entry = programs[name]
        if not isinstance(source := built.source_of(entry), str) and is_elementwise(source, entry):
            found.append(name)
    return tuple(found)


def _waits(log: CaptureLog, spans: pd.DataFrame, firsts: Mapping[QueueLog, int]) -> pd.DataFrame:
    """It takes the commands' serial numbers out of the column `chunk`, which has carried them."""
    if not log.waits:
        return wait_table()
    serials, spans["chunk"] = spans.chunk.to_numpy(), NO_CHUNK
    row_of = np.flatnonzero(serials >= 0)[serials[serials >= 0].argsort()]
    pairs = row_of[np.array([[firsts[lane] + place for lane, place in pair] for pair in log.waits])]
    commands = spans[(serials >= 0) & spans.valid]
    before = commands.assign(row=commands.index).groupby(["device", "lane"])[["row", "end"]].shift()
    # On a queue that is out of order, a command need not follow the one before it.
    follows = before[before.end <= commands.start]
    rows = [(span, after, "event") for span, after in dict.fromkeys(map(tuple, pairs.tolist()))]
    return wait_table([*rows, *((span, after, "queue") for span, after in follows.row.items())])


def _host_timed(log: CaptureLog, labels: Sequence[SpanLabel], devices: Devices) -> pd.DataFrame:
    numbers, start, end, size = np.array(log.phases).reshape(-1, 4).T
    times = np.stack([start, start, start, end], axis=1) - log.origin
    numbers = numbers.astype(np.intp)
    places = np.array([devices.index(each.device) if each.device else HOST for each in labels], int)
    lanes = pd.array([each.lane for each in labels], dtype="str").take(numbers)
    return _table(labels, numbers, places[numbers], lanes, times, size, True)


def _commands(
    log: CaptureLog,
    labels: Sequence[SpanLabel],
    index: int,
    lanes: list[QueueLog],
    firsts: Mapping[QueueLog, int],
) -> tuple[pd.DataFrame, float | None]:
    rows = np.concatenate([np.frombuffer(lane.rows, np.uint64) for lane in lanes])
    brackets = np.concatenate([np.frombuffer(lane.brackets) for lane in lanes])
    rows, brackets = rows.reshape(-1, 6), brackets.reshape(-1, 2)
    which = np.repeat(np.arange(len(lanes)), [len(lane.brackets) // 2 for lane in lanes])
    serials = [firsts[lane] + np.arange(len(lane.brackets) // 2) for lane in lanes if firsts]
    for lane in lanes:
        lane.rows, lane.brackets = array("Q"), array("d")
    brackets -= log.origin
    now = perf_counter() - log.origin
    times, valid, error = on_host_clock(rows[:, :4], brackets, now, now)
    order = times[:, 2].argsort(kind="stable")
    names = pd.array([lane.name for lane in lanes], dtype="str").take(which[order])
    numbers, size = rows[order, 4].astype(np.intp), rows[order, 5]
    del rows, brackets, which  # a million commands' are 70 MB
    times = times[order]
    table = _table(labels, numbers, index, names, times, size, valid[order])
    if serials:
        table["chunk"] = np.concatenate(serials)[order]
    return table, error


def _table(
    labels: Sequence[SpanLabel],
    numbers: Any,
    device: Any,
    lane: Any,
    times: Any,
    size: Any,
    valid: Any,
) -> pd.DataFrame:
    def column(read: Callable[[SpanLabel], object], kind: Any) -> Any:
        own = pd.Series(list(map(read, labels)), dtype=kind)
        return pd.Series(own.array.take(numbers), dtype=kind, copy=False)

    columns = {
        "device": device,
        "lane": lane,
        **{key: column(attrgetter(key), "str") for key in ("kind", "name")},
        **dict(zip(("queued", "submit", "start", "end"), times.T, strict=True)),
        "bytes": size.astype(np.int64),
        "chunk": NO_CHUNK,
        "valid": valid,
        **{key: column(attrgetter(key), object) for key in ("global_size", "local_size", "place")},
        "content": column(_content_number, np.int32),
    }
    return pd.DataFrame(columns, copy=False)


def _content_number(label: SpanLabel) -> int:
    return label.content.number if label.content and label.content.is_unchanged else 0
