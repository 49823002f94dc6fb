"""The Chrome traces of the OpenCL Intercept Layer, which watches C, C++ and SYCL programs."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import pandas as pd

from lab.records.names import demangled
from lab.records.trace import HOST, UNNAMED, DeviceRecord, Trace, distinct_labels, tidy_spans

_SECONDS = 1e-6
_SHORTEST_SECONDS = 5e-9  # no real command is quicker
_TIMES = ["queued", "submit", "start", "end"]
_COLUMNS = ["device", "lane", "kind", "name", *_TIMES, "bytes"]
_QUEUE = re.compile(r"[IO]OQ\W*(?:0x)?[0-9a-fA-F]{4,}((?:\.\d+)*)\W*|[IO]OQ\W*")
_DEVICE_TYPE = re.compile(r"\(?\s*CL_DEVICE_TYPE_(\w+).*")
_STAGE = re.compile(r"(.*) \((Queued|Submitted|Execution)\)")
_BYTES = re.compile(r"(\d+) bytes")
_SIZES = {
    "global_size": re.compile(r"GWS\[ ?(\d+(?: x \d+){0,2}) ?\]"),
    "local_size": re.compile(r"LWS\[ ?(\d+(?: x \d+){0,2}) ?\]"),
}
_COMMANDS = {
    "upload": r"Write|Memcpy.*\b(H|M)toD",
    "download": r"Read|Memcpy.*\bDto(H|M)",
    "fill": r"Fill|Memset",
    "map": r"Map|Unmap|Migrate",
    "copy": r"Copy|Memcpy",
}
_CALLS = {
    "build": r"cl(Build|Compile|Link)Program",
    "setup": r"cl(GetPlatformIDs|GetDeviceIDs|CreateContext|CreateCommandQueue|CreateSubDevices)",
    "alloc": r"cl(CreateBuffer|CreateImage|SVMAlloc|\w+MemAlloc)",
    "wait": r"cl(Finish|WaitForEvents|Enqueue.*[(;] ?blocking)",
}


class _Event(NamedTuple):
    thread: str
    name: str
    start: float
    end: float
    id: object  # joins a host call to its command


class _Process:
    """One traced process. It has its own numbers for threads and queues, and its own clock."""

    def __init__(self) -> None:
        self.name, self.origin = "", 0.0
        self.threads, self.timed = dict[str, str](), list[_Event]()

    def rows(self, identities: dict[tuple[str, ...], int]) -> list[tuple[Any, ...]]:
        queues = {thread: name for thread, name in self.threads.items() if _QUEUE.match(name)}
        on_host = {t for t in {e.thread for e in self.timed} if t.isdecimal() and t not in queues}
        calls = [event for event in self.timed if event.thread in on_host]
        commands = [event for event in self.timed if event.thread not in on_host]
        if not (queues or any(event.name.startswith("cl") for event in self.timed)):
            return []
        return _command_rows(commands, calls, queues, identities) + [
            (HOST, f"thread {e.thread}", kind, e.name, e.start, e.start, e.start, e.end, 0)
            for e in calls
            if (kind := _call_kind(e.name))
        ]

    @property
    def has_enqueued(self) -> bool:
        """The layer names queues only if it has been asked for their commands."""
        has_queue = any(map(_QUEUE.match, self.threads.values()))
        return has_queue and any(event.name.startswith("clEnqueue") for event in self.timed)


class NeverWaited(ValueError):
    """The file is the layer's, and its settings were right, but it has no commands."""


def read_intercept(events: Iterable[Any]) -> Trace:
    """Raises KeyError, TypeError or ValueError if the events are something else."""
    by_pid = defaultdict[str, _Process](_Process)
    for event in events:
        phase, name, args = event["ph"], str(event.get("name")), event.get("args") or {}
        process = by_pid[str(event.get("pid"))]
        if phase == "X":
            start = float(event["ts"]) * _SECONDS
            end = start + float(event["dur"]) * _SECONDS
            process.timed.append(_Event(_thread(event), name, start, end, args.get("id")))
        elif phase == "M" and name == "thread_name":
            process.threads[_thread(event)] = str(args["name"])
        elif phase == "M" and name == "process_name":
            process.name = str(args["name"])
        elif phase == "M" and name == "clintercept_start_time":
            process.origin = float(args["start_time"]) * _SECONDS

    processes = {pid: each for pid, each in by_pid.items() if each.timed}
    first = min((each.origin for each in processes.values()), default=0)
    tables, identities = [], dict[tuple[str, ...], int]()
    for pid, process in processes.items():
        table = pd.DataFrame(process.rows(identities), columns=_COLUMNS)
        table[_TIMES] += process.origin - first
        if len(processes) > 1:
            table["lane"] = f"process {pid} " + table.lane
        tables += [table] if len(table) else []
    if not identities and any(each.has_enqueued for each in processes.values()):
        raise NeverWaited(
            "the Intercept Layer collects them only at a blocking call, and the program made none. "
            "End it with clFinish, or use `splitlab capture PROGRAM`"
        )
    if not identities:
        raise ValueError(
            "it has no OpenCL device commands. The Intercept Layer writes them with "
            "CLI_ChromePerformanceTiming=1"
        )
    origin = min(e.start + each.origin - first for each in processes.values() for e in each.timed)
    program = ", ".join(dict.fromkeys(each.name for each in processes.values()))
    return _trace(pd.concat(tables, ignore_index=True), list(identities), program, origin)


def _thread(event: Any) -> str:
    return str(event["tid"]).removesuffix(".0")


def _command_rows(
    commands: list[_Event],
    calls: list[_Event],
    queues: dict[str, str],
    identities: dict[tuple[str, ...], int],
) -> list[tuple[Any, ...]]:
    """A row for each command. Each device that it meets is given a number in `identities`."""
    known = list(dict.fromkeys(map(_device_of, queues.values())))
    queued = {call.id: call.start for call in calls if call.id is not None}
    submitted: dict[object, float] = {}
    only_device = known[0] if len(known) == 1 else ("", UNNAMED, "")
    places: dict[str, tuple[int, str]] = {}
    rows = []
    for thread, full_name, start, end, joined in commands:
        name, stage, kind, size = _command(full_name)
        if stage in ("Queued", "Submitted"):
            (queued if stage == "Queued" else submitted)[joined] = start
            continue
        if not kind:
            continue
        if stage and re.fullmatch(r"\d+\.\d+", thread):  # in stages, a thread is count.queue
            number = thread.split(".")[1]
            thread = f"-{number}" if f"-{number}" in queues else f"{number}.1"
        if thread not in places:
            identity = _device_of(queues[thread]) if thread in queues else only_device
            is_numbered = re.fullmatch(r"-?(\d+)(\.\d+)?", thread)
            lane = f"queue {thread.strip('-').removesuffix('.1')}" if is_numbered else "commands"
            places[thread] = identities.setdefault(identity, len(identities)), lane
        first = min(queued.get(joined, start), start)
        submit = min(max(submitted.get(joined, first), first), start)
        rows.append((*places[thread], kind, name, first, submit, start, end, size))
    return rows


def _trace(
    spans: pd.DataFrame, identities: list[tuple[str, ...]], program: str, origin: float
) -> Trace:
    # Stamps that wrapped round leave a duration of centuries.
    valid = (spans.end - spans.start).between(0, 1e7)
    # A driver with no clock gives every command 0, 1, 2 and 3.
    longest = (spans.end - spans.start).where(valid).groupby(spans.device).transform("max")
    valid &= (longest > _SHORTEST_SECONDS) | (spans.device == HOST)
    spans["end"] = spans.end.where(valid, spans.start)
    spans[_TIMES] -= origin
    wall = float(spans.end.max())
    if not (0 < wall < 1e9 and spans[_TIMES].notna().all(axis=None)):
        raise ValueError("its commands have no usable times")
    labels = distinct_labels([kind or "device" for _, _, kind in identities])
    devices = tuple(
        DeviceRecord(label, name, kind)
        for label, (_, name, kind) in zip(labels, identities, strict=True)
    )
    numbers, names = spans.name.factorize()
    for column, pattern in _SIZES.items():
        sizes = [
            found and tuple(map(int, found[1].split("x"))) for found in map(pattern.search, names)
        ]
        spans[column] = pd.Series(sizes, dtype=object).to_numpy()[numbers]
    spans = tidy_spans(spans.assign(valid=valid))
    return Trace(wall, spans, devices, title=program, recorded=True)


@lru_cache(maxsize=256)
def _device_of(queue: str) -> tuple[str, ...]:
    """(index, name, kind) from "IOQ 0x55d0.0.1 Some GPU (CL_DEVICE_TYPE_GPU)"."""
    head, kind = _QUEUE.match(queue), _DEVICE_TYPE.search(queue)
    assert head
    name = _DEVICE_TYPE.sub("", queue[head.end() :]).strip(" ,")
    return head[1] or "", name or "a device", kind[1].lower() if kind else ""


@lru_cache(maxsize=4096)
def _command(full_name: str) -> tuple[str, str, str | None, int]:
    """A command's name, stage, kind and bytes. A marker or a barrier has no kind."""
    staged, size = _STAGE.fullmatch(full_name), _BYTES.search(full_name)
    name, stage = staged.groups() if staged else (full_name, "")
    if not name.startswith("clEnqueue") or re.search("NDRange|Task|Kernel|CommandBuffer", name):
        return demangled(name), stage, "kernel", 0
    kind = next((kind for kind, words in _COMMANDS.items() if re.search(words, name)), None)
    return name, stage, kind, int(size[1]) if size else 0


@lru_cache(maxsize=4096)
def _call_kind(name: str) -> str | None:
    return next((kind for kind, words in _CALLS.items() if re.match(words, name)), None)
