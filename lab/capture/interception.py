"""Stand-ins for pyopencl's calls that note each on a log, and otherwise change nothing."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache, wraps
from itertools import starmap, zip_longest
from operator import mul
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl import _cl

from lab.capture.event_log import EventLog, Label
from lab.capture.patching import ClassStandIn, patched
from lab.devices.discovery import describe
from lab.records.trace import NEW_BUFFERS

Function = Callable[..., Any]

_UNSIZED = (sys.maxsize, "")
# A command's kind, and the place and keyword of the argument that tells its size.
_TRANSFERS = {
    "_enqueue_write_buffer": ("upload", 1, "hostbuf"),
    "_enqueue_write_buffer_rect": ("upload", 4, "region"),
    "_enqueue_write_image": ("upload", 3, "hostbuf"),
    "_enqueue_read_buffer": ("download", 1, "hostbuf"),
    "_enqueue_read_buffer_rect": ("download", 4, "region"),
    "_enqueue_read_image": ("download", 3, "hostbuf"),
    "_enqueue_copy_buffer": ("copy", 2, "byte_count"),
    "_enqueue_copy_buffer_rect": ("copy", 4, "region"),
    "_enqueue_copy_image": ("copy", *_UNSIZED),
    "_enqueue_copy_image_to_buffer": ("copy", *_UNSIZED),
    "_enqueue_copy_buffer_to_image": ("copy", *_UNSIZED),
    "_enqueue_svm_memcpy": ("copy", *_UNSIZED),
    "enqueue_migrate_mem_objects": ("copy", *_UNSIZED),
    "_enqueue_fill_buffer": ("fill", 3, "size"),
    "_enqueue_svm_memfill": ("fill", 2, "byte_count"),
    "enqueue_fill_image": ("fill", *_UNSIZED),
    "enqueue_map_buffer": ("map", *_UNSIZED),
    "enqueue_map_image": ("map", *_UNSIZED),
    "_enqueue_svm_map": ("map", *_UNSIZED),
    "_enqueue_svm_unmap": ("map", *_UNSIZED),
}
_BLOCKED_SECONDS = 50e-6  # a call that took longer did more than enqueue


def intercepting(log: EventLog) -> AbstractContextManager[None]:
    names = {
        name: _transfer(log, name, *how) for name, how in _TRANSFERS.items() if hasattr(_cl, name)
    }
    names["enqueue_nd_range_kernel"] = _kernel(log, _cl.enqueue_nd_range_kernel)
    names["wait_for_events"] = _timed(log, _cl.wait_for_events, "wait", "wait_for_events")
    makers = {
        "CommandQueue": _timed(log, _profiled(log, cl.CommandQueue), "setup", "queue"),
        "Context": _timed(log, cl.Context, "setup", "context"),
        "Buffer": _buffer(log, cl.Buffer),
    }
    names |= {name: ClassStandIn(getattr(_cl, name), make) for name, make in makers.items()}
    methods = {
        (cl.Event, "wait"): _timed(log, cl.Event.wait, "wait", "event.wait"),
        (cl.CommandQueue, "finish"): _timed(log, cl.CommandQueue.finish, "wait", "queue.finish"),
        (cl.Program, "build"): _build(log, cl.Program.build),
        (cl.MemoryMap, "release"): _unmap(log, cl.MemoryMap.release),
    }
    return patched({name: (getattr(_cl, name), each) for name, each in names.items()}, methods)


def _kernel(log: EventLog, original: Function) -> Function:
    """Written out in full, since it may be called every few microseconds."""

    @lru_cache(maxsize=256)
    def label_of(kernel: cl.Kernel, global_size: Any, local_size: Any, in_groups: bool) -> int:
        name, local = kernel.function_name, local_size and tuple(map(int, local_size))
        sizes = tuple(map(int, global_size))
        if in_groups and local:
            sizes = tuple(starmap(mul, zip_longest(sizes, local, fillvalue=1)))
        if name not in log.sources:
            log.note_source(kernel.get_info(cl.kernel_info.PROGRAM), [name])
        return log.labels[Label("kernel", name, "", sizes, local or None)]

    latest: tuple[Any, ...] = (None,) * 6  # a loop mostly repeats its last launch

    def enqueue(
        queue: cl.CommandQueue,
        kernel: cl.Kernel,
        global_work_size: Any,
        local_work_size: Any,
        *args: Any,
        **keywords: Any,
    ) -> Any:
        nonlocal latest
        before = perf_counter()
        event = original(queue, kernel, global_work_size, local_work_size, *args, **keywords)
        after = perf_counter()
        if log.is_on:
            last_queue, last_kernel, last_size, last_local, lane, label = latest
            if not (
                queue is last_queue
                and kernel is last_kernel
                and global_work_size is last_size
                and local_work_size is last_local
            ):
                size = tuple(global_work_size)
                local = None if local_work_size is None else tuple(local_work_size)
                in_groups = bool(args[2] if len(args) > 2 else keywords.get("g_times_l"))
                lane = log.lanes.get(queue.int_ptr) or log.lane(queue)
                label = label_of(kernel, size, local, in_groups)
                latest = queue, kernel, size, local, lane, label
            if lane.is_profiled:
                lane.pending.append((event, before, after, label, 0))
                if len(lane.pending) > lane.harvest_at:
                    lane.harvest()
        return event

    return enqueue


def _note(
    log: EventLog, queue: Any, event: Any, label: Label, size: int, before: float, after: float
) -> None:
    if after - before > _BLOCKED_SECONDS:
        log.phase("wait", " ".join(dict.fromkeys(label[:2])), before)
    lane = log.lane(queue)
    if lane.is_profiled:
        # A reference of our own: dropping a copy's event waits for it, and the user's code may
        # count on that.
        own = cl.Event.from_int_ptr(event.int_ptr, retain=True)
        lane.pending.append((own, before, after, log.labels[label], size))
        if len(lane.pending) > lane.harvest_at:
            lane.harvest()


def _transfer(log: EventLog, function: str, kind: str, place: int, keyword: str) -> Function:
    original = getattr(_cl, function)
    title = function.strip("_").removeprefix("enqueue_").replace("_", " ")

    def enqueue(queue: cl.CommandQueue, *args: Any, **keywords: Any) -> Any:
        before = perf_counter()
        result = original(queue, *args, **keywords)
        after = perf_counter()
        if log.is_on:
            told: Any = args[place] if place < len(args) else keywords.get(keyword)
            name, size, event, content = title, 0, result, None
            if isinstance(result, tuple):
                size, event = result[0].nbytes, result[1]
            elif keyword == "hostbuf":
                host = _as_array(told)
                size = host.nbytes
                if kind == "upload":
                    name, content = log.contents.uploaded(host)
                else:
                    name = log.contents.downloaded(host, event.command_execution_status == 0)
            elif told is not None and np.min(told) >= 0:
                size = int(np.prod(told))
            elif function == "_enqueue_copy_buffer":
                size = min(memory.size for memory in args[:2])
            _note(log, queue, event, Label(kind, name, content=content), size, before, after)
        return result

    return enqueue


def _as_array(memory: Any) -> np.ndarray:
    return memory if isinstance(memory, np.ndarray) else np.asarray(memoryview(memory))


def _unmap(log: EventLog, original: Function) -> Function:
    def release(mapped: Any, queue: Any = None, wait_for: Any = None) -> Any:
        before = perf_counter()
        event = original(mapped, queue, wait_for)
        _note(log, event.command_queue, event, Label("map", "unmap"), 0, before, perf_counter())
        return event

    return release


def _timed(log: EventLog, original: Function, kind: str, name: str) -> Function:
    def call(*args: Any, **keywords: Any) -> Any:
        start = perf_counter()
        try:
            return original(*args, **keywords)
        finally:
            if log.is_on:
                log.phase(kind, name, start)

    return call


def _profiled(log: EventLog, real: Function) -> Function:
    def make(context: Any, device: Any = None, properties: Any = 0) -> Any:
        flag = cl.command_queue_properties.PROFILING_ENABLE if log.is_on else 0
        if isinstance(properties, int | None):
            return real(context, device, (properties or 0) | flag)
        given = dict(zip(properties[::2], properties[1::2], strict=False))
        given[cl.queue_properties.PROPERTIES] = given.get(cl.queue_properties.PROPERTIES, 0) | flag
        return real(context, device, [part for pair in given.items() for part in pair])

    return make


def _buffer(log: EventLog, real: Function) -> Function:
    def make(context: Any, flags: int, size: int = 0, hostbuf: Any = None) -> Any:
        start = perf_counter()
        memory = real(context, flags, size, hostbuf)
        end = perf_counter()
        if log.is_on:
            copies = flags & cl.mem_flags.COPY_HOST_PTR
            log.phase(
                "alloc", "buffer with COPY_HOST_PTR" if copies else "buffer", start, memory.size
            )
            if copies:  # an upload with no event, to the context's first device
                name, content = log.contents.uploaded(_as_array(hostbuf))
                device = describe(context.devices[0])
                label = Label("upload", name, NEW_BUFFERS, content=content, device=device)
                log.phases.extend((log.labels[label], start, end, memory.size))
        return memory

    return make


def _build(log: EventLog, original: Function) -> Function:
    @wraps(original)
    def build(program: Any, *args: Any, **keywords: Any) -> Any:
        start, name = perf_counter(), "a program that failed"
        text, content = getattr(program, "_source", None), None
        try:
            built = original(program, *args, **keywords)
            names = list(filter(None, built.kernel_names.split(";")))
            name = ", ".join(names) or "a program"
            log.note_source(built, names, text)
            if names and names[0] in log.sources:
                content = log.contents.built(*log.sources[names[0]])
            return built
        finally:
            log.phase("build", name, start, content=content)

    return build
