"""What a timeline shows of its kernels: their times, hidden compiles, waits and sources."""

import re
from typing import NamedTuple

import pandas as pd

from lab.records.names import unnumbered
from lab.records.trace import HOST, LARGE_GRID, Sizes, Sources, Trace
from lab.records.units import format_seconds

_SIZES = ["global_size", "local_size"]
_MOST_SHOWN, _LONGEST_NAME = 5, 40
# PoCL compiles again, between `submit` and `start`, the first time that it meets a shape of
# launch. That can take as little as 8 ms, which a busy machine's time slices can come near.
_COMPILE_SECONDS, _COMPILE_SECONDS_IF_BUSY = 0.006, 0.01
_BRACES = re.compile(r"//.*|/\*[\s\S]*?\*/|[{}]")  # those in comments do not count


def kernel_table(trace: Trace) -> pd.DataFrame:
    """A row for each kernel, largest total first. Its sizes are those that took the most time."""
    spans = trace.spans[trace.spans.kind == "kernel"]
    seconds = (spans.end - spans.start).where(spans.valid)
    by_name = seconds.groupby(spans.name)
    table = pd.DataFrame(
        {"calls": by_name.size(), "total": by_name.sum(min_count=1), "median": by_name.median()}
    )
    table["share"] = table.total / table.total.sum()
    sized = spans[["name", *_SIZES]][spans.global_size.notna()]
    if len(sized):
        shapes = sized.groupby(list(sized), dropna=False, sort=False).ngroup()
        totals = seconds[sized.index].groupby(shapes).transform("sum")
        table = table.join(sized.loc[totals.groupby(sized.name).idxmax()].set_index("name"))
    return table.sort_values("total", ascending=False, kind="stable").reset_index()


def hot_kernels(trace: Trace) -> pd.DataFrame:
    """The top rows as text. With under two timed kernels it is empty."""
    if trace.spans.name[(trace.spans.kind == "kernel") & trace.spans.valid].nunique() < 2:
        return pd.DataFrame()
    return kernels_in_words(trace, _MOST_SHOWN)


def kernels_in_words(trace: Trace, most: int) -> pd.DataFrame:
    """About that many rows as text, and one for the rest."""
    table = kernel_table(trace).dropna(subset="total")
    count = most + (len(table) == most + 1)
    rows = [
        [
            *(shortened(row.name), row.calls, *map(format_seconds, (row.total, row.median))),
            *(f"{row.share:.0%}", *(_sizes(getattr(row, key, None)) for key in _SIZES)),
        ]
        for row in table[:count].itertuples()
    ]
    if len(rest := table[count:]):
        total, share = format_seconds(rest.total.sum()), f"{rest.share.sum():.0%}"
        rows.append([f"{len(rest)} others", rest.calls.sum(), total, "", share, "", ""])
    columns = ["kernel", "calls", "total", "median", "share", "global size", "local size"]
    shown = pd.DataFrame(rows, columns=columns).astype(str)
    return shown.loc[:, (shown != "").any()]


def as_text(table: pd.DataFrame) -> str:
    """Two spaces part the columns, as a time has one inside it."""
    widths = [1 + max(map(len, [name, *column])) for name, column in table.items()]
    return str(table.to_string(index=False, col_space=widths))


def shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def _sizes(sizes: Sizes) -> str:
    return "×".join(map(str, sizes)) if isinstance(sizes, tuple) else ""


def first_of_their_shape(commands: pd.DataFrame) -> pd.Series:
    """Which launches differ from all earlier ones in a way that makes PoCL compile again."""
    firsts = commands[commands.kind == "kernel"].drop_duplicates(
        ["name", "global_size", "local_size"]
    )
    shapes = [
        (name, local, max(size or [0]) >= LARGE_GRID if local else size)
        for name, size, local in zip(
            firsts.name, firsts.global_size, firsts.local_size, strict=True
        )
    ]
    is_first = ~pd.Series(shapes, firsts.index, dtype=object).duplicated()
    return is_first.reindex(commands.index, fill_value=False)


def compile_pauses(commands: pd.DataFrame, may_compile: pd.Series, label: str) -> pd.DataFrame:
    """Host spans for the pauses before one device's commands, which are in order of start."""
    free = commands.end.cummax().shift(fill_value=0.0)
    ready = commands.submit.clip(lower=free)
    pauses = commands.start - ready
    is_busy = (pauses[~may_compile] > _COMPILE_SECONDS / 2).any()
    is_pause = may_compile & (pauses > (_COMPILE_SECONDS_IF_BUSY if is_busy else _COMPILE_SECONDS))
    kernels = commands[is_pause & (commands.kind == "kernel")]
    return kernels.assign(
        device=HOST,
        lane="driver",
        global_size=None,
        local_size=None,
        kind="build",
        name=kernels.name + f", at its first launch on {label}",
        end=kernels.start,
        **dict.fromkeys(["queued", "submit", "start"], ready[kernels.index]),
    )


class Definition(NamedTuple):
    file: str
    line: int
    text: str


def awaited_by(trace: Trace, row: int) -> pd.DataFrame:
    """The commands that it had to follow, each with its `via`. The last to end comes first.

    A timeline with no wait lists gives only the command before it on its queue.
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
    return {name: _definitions(unnumbered(name), programs) for name in names.split(", ")}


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
