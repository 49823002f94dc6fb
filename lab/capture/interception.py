"""Stand-ins for pyopencl's calls that note each on a log, and otherwise change nothing."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache, wraps
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl import _cl

from lab.capture.event_log import EventLog
from lab.capture.patching import ClassStandIn, patched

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
    label_of = lru_cache(maxsize=64)(lambda kernel: log.labels["kernel", kernel.function_name])
    latest: tuple[Any, ...] = (None, None, None, None)  # a loop mostly repeats its last launch

    def enqueue(queue: cl.CommandQueue, kernel: cl.Kernel, *args: Any, **keywords: Any) -> Any:
        nonlocal latest
        before = perf_counter()
        event = original(queue, kernel, *args, **keywords)
        after = perf_counter()
        if log.is_on:
            last_queue, last_kernel, lane, label = latest
            if queue is not last_queue or kernel is not last_kernel:
                lane, label = log.lanes.get(queue.int_ptr) or log.lane(queue), label_of(kernel)
                latest = queue, kernel, lane, label
            if lane.is_profiled:
                lane.pending.append((event, before, after, label, 0))
                if len(lane.pending) > lane.harvest_at:
                    lane.harvest()
        return event

    return enqueue


def _note(
    log: EventLog, queue: Any, event: Any, words: tuple[str, str], size: int, before: float
) -> None:
    after = perf_counter()
    if after - before > _BLOCKED_SECONDS:
        log.phase("wait", " ".join(dict.fromkeys(words)), before)
    lane = log.lane(queue)
    if lane.is_profiled:
        # A reference of our own: dropping a copy's event waits for it, and the user's code may
        # count on that.
        own = cl.Event.from_int_ptr(event.int_ptr, retain=True)
        lane.pending.append((own, before, after, log.labels[words], size))
        if len(lane.pending) > lane.harvest_at:
            lane.harvest()


def _transfer(log: EventLog, function: str, kind: str, place: int, keyword: str) -> Function:
    original = getattr(_cl, function)
    title = function.strip("_").removeprefix("enqueue_").replace("_", " ")

    def enqueue(queue: cl.CommandQueue, *args: Any, **keywords: Any) -> Any:
        before = perf_counter()
        result = original(queue, *args, **keywords)
        if log.is_on:
            told: Any = args[place] if place < len(args) else keywords.get(keyword)
            name, size, event = title, 0, result
            if isinstance(result, tuple):
                size, event = result[0].nbytes, result[1]
            elif keyword == "hostbuf":
                host = told if isinstance(told, np.ndarray) else np.frombuffer(told, np.uint8)
                name, size = log.array_name(host), host.nbytes
            elif told is not None and np.min(told) >= 0:
                size = int(np.prod(told))
            elif function == "_enqueue_copy_buffer":
                size = min(memory.size for memory in args[:2])
            _note(log, queue, event, (kind, name), size, before)
        return result

    return enqueue


def _unmap(log: EventLog, original: Function) -> Function:
    def release(mapped: Any, queue: Any = None, wait_for: Any = None) -> Any:
        before = perf_counter()
        event = original(mapped, queue, wait_for)
        _note(log, event.command_queue, event, ("map", "unmap"), 0, before)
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
        if log.is_on:
            name = "buffer with COPY_HOST_PTR" if flags & cl.mem_flags.COPY_HOST_PTR else "buffer"
            log.phase("alloc", name, start, memory.size)
        return memory

    return make


def _build(log: EventLog, original: Function) -> Function:
    @wraps(original)
    def build(program: Any, *args: Any, **keywords: Any) -> Any:
        start, name = perf_counter(), "a program that failed"
        try:
            built = original(program, *args, **keywords)
            name = ", ".join(filter(None, built.kernel_names.split(";"))) or "a program"
            return built
        finally:
            log.phase("build", name, start)

    return build
