"""What can be told of one command: what it waited for, and the source of its kernel."""

import re
from typing import NamedTuple

import pandas as pd

from lab.records.trace import Sources, Trace

_BRACES = re.compile(r"//.*|/\*[\s\S]*?\*/|[{}]")  # those in comments do not count


class Definition(NamedTuple):
    file: str
    line: int
    text: str


def awaited_by(trace: Trace, row: int) -> pd.DataFrame:
    """The commands that it had to follow, each with its `via`. The last to end comes first.

    A capture does not record wait lists, so it gives only the command before it on its queue.
    """
    spans, own = trace.spans, trace.spans.loc[row]
    if len(trace.waits):
        waits = trace.waits[trace.waits.span == row].drop_duplicates("after")
        found = spans.loc[waits.after].assign(via=waits.via.to_numpy())
    else:
        earlier = spans.iloc[:row]
        is_before = (earlier.device == own.device) & (earlier.queued <= own.queued) & earlier.valid
        found = earlier[is_before & (earlier.lane == own.lane)].tail(1).assign(via="queue")
        found = found[found.end <= own.start + (trace.devices[own.device].clock_error or 0)]
    return found.sort_values("end", ascending=False)


def definitions_of(trace: Trace, row: int) -> dict[str, list[Definition]]:
    """The text of each kernel that a span ran: one, or those that a parent enqueued.

    A name has several if a capture built several kernels of that name.
    """
    span, programs = trace.spans.loc[row], trace.sources
    _, is_parent, names = span["name"].rpartition(" × ")
    chunks = (each for each in trace.chunks if each.number == span.chunk)
    if programs and not is_parent and (chunk := next(chunks, None)):
        programs = [programs[chunk.offset if trace.work.kind == "list" else chunk.job]]
    return {name: _definitions(name, programs) for name in names.split(", ")}


def _definitions(name: str, programs: Sources) -> list[Definition]:
    head = re.compile(rf"(?m)^.*\bvoid\s+{re.escape(name)}\s*\([^;{{]*\{{")
    found = [
        Definition(file, text.count("\n", 0, match.start()) + 1, _block(text, match.start()))
        for file, text in dict.fromkeys(file for files in programs for file in files)
        if (match := head.search(text))
    ]
    return list(dict.fromkeys(found))


def _block(text: str, start: int) -> str:
    depth = 0
    for mark in _BRACES.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if mark[0] == "}" and not depth:
            return text[start : mark.end()]
    return text[start:]
