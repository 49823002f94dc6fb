"""Stand-ins for pyopencl's calls that note each on a log, and otherwise change nothing."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import starmap, zip_longest
from operator import mul
from time import perf_counter
from typing import Any

import pyopencl as cl
from pyopencl import _cl

from lab.capture.contents import Content, HostData
from lab.capture.log import BLOCKED_SECONDS, UNPROFILED, CaptureLog, SpanLabel, failed
from lab.capture.patching import Function, Wrappers
from lab.capture.places import Places
from lab.capture.programs import Built, Unit
from lab.capture.queues import QueueLane
from lab.capture.transfers import COMMANDS, arguments_of, transfer_of
from lab.devices.discovery import describe, driver_of
from lab.records.trace import NEW_BUFFERS, Sizes

_UNKNOWN = Built([Unit("")])


def with_profiling(original: Function) -> Function:
    """A stand-in for `CommandQueue.__init__` that turns profiling on."""

    def make(queue: Any, context: Any, device: Any = None, properties: Any = 0) -> Any:
        flag = cl.command_queue_properties.PROFILING_ENABLE
        if not isinstance(properties, Iterable):
            return original(queue, context, device, int(properties or 0) | flag)
        listed, key = list(map(int, properties)), cl.queue_properties.PROPERTIES
        given = dict(zip(listed[::2], listed[1::2], strict=False))
        given[key] = given.get(key, 0) | flag
        return original(queue, context, device, [part for pair in given.items() for part in pair])

    return make


def sizes_of(global_size: Any, local_size: Any, in_groups: bool) -> tuple[tuple[int, ...], Sizes]:
    sizes, local = tuple(map(int, global_size)), local_size and tuple(map(int, local_size))
    if in_groups and local:
        sizes, local = zip(*zip_longest(sizes, local, fillvalue=1), strict=True)
        sizes = tuple(starmap(mul, zip(sizes, local, strict=True)))
    return sizes, local or None


class Interception:
    """Each method that takes an `original` makes its stand-in."""

    def __init__(self, log: CaptureLog, places: Places) -> None:
        self.log, self._here, self._lock = log, places.here, threading.Lock()
        self._lanes: dict[int, QueueLane] = {}  # by address, which the lane keeps in use
        self._programs: dict[int, dict[cl.Device, Built]] = {}  # by address, which may be reused
        self._kept_programs: list[cl.Program] = []  # so that `kernel_of` can find them

    def wrappers(self) -> Wrappers:
        queue = partial(self._timed, "setup", "queue")
        wrappers: dict[tuple[Any, str], Callable[[Function], Function]] = {
            (_cl, "enqueue_nd_range_kernel"): self._kernel,
            (_cl, "wait_for_events"): partial(self._timed, "wait", "wait_for_events"),
            (cl.Event, "wait"): partial(self._timed, "wait", "event.wait"),
            (cl.CommandQueue, "finish"): partial(self._timed, "wait", "queue.finish"),
            (cl.CommandQueue, "__init__"): lambda original: queue(with_profiling(original)),
            (cl.Context, "__init__"): partial(self._timed, "setup", "context"),
            (cl.Buffer, "__init__"): partial(self._memory, "buffer", 3),
            (cl.Image, "__init__"): partial(self._memory, "image", 5),
            (cl.Program, "build"): partial(self._build, "build"),
            (cl.Program, "compile"): partial(self._build, "compile"),
            (cl, "link_program"): partial(self._build, "link"),
            (cl.MemoryMap, "release"): self._unmap,
        }
        if hasattr(cl, "SVMAllocation"):
            wrappers[cl.SVMAllocation, "__init__"] = partial(self._memory, "SVM", 0)
        return wrappers | {(_cl, name): partial(self._transfer, name) for name in COMMANDS}

    def phase(
        self, kind: str, name: str, start: float, size: int = 0, content: Content | None = None
    ) -> None:
        """Host work that ends now."""
        end, thread = perf_counter(), threading.current_thread()
        lane = "host" if thread is threading.main_thread() else thread.name
        if self.log.is_on:
            label = SpanLabel(kind, name, lane, content=content, place=self._here())
            self.log.phase(label, start, end, size)

    def kernel_of(self, kernel: cl.Kernel, queue: cl.CommandQueue) -> tuple[str, Built]:
        """The name that it is shown as, and its program on the queue's device.

        One that was built before the capture began is as its driver remembers it.
        """
        try:
            program = kernel.get_info(cl.kernel_info.PROGRAM)
        except cl.Error:  # Intel forgets a program that only its kernels refer to
            built = Built([])
        else:
            known = self._programs.get(program.int_ptr) or _built_for_each(program)
            self._programs[program.int_ptr] = known
            built = known.get(queue.device) or next(iter(known.values()), Built([]))
        return self.log.programs.name_of(kernel.function_name, built), built

    def _lane(self, queue: cl.CommandQueue) -> QueueLane:
        if known := self._lanes.get(queue.int_ptr):
            return known
        with self._lock:
            if queue.int_ptr not in self._lanes:
                lane = self._lanes[queue.int_ptr] = QueueLane(queue, len(self._lanes))
                if lane.is_profiled:
                    self.log.lanes.append(lane)
                else:
                    self.log.notes.append(UNPROFILED)
                    warnings.warn(UNPROFILED, stacklevel=4)
            return self._lanes[queue.int_ptr]

    def _kernel(self, original: Function) -> Function:
        """Written out in full, since it may be called every few microseconds."""
        log, here = self.log, self._here

        @lru_cache(maxsize=256)
        def label_of(
            kernel: cl.Kernel, lane: QueueLane, size: Any, local: Any, in_groups: bool, place: str
        ) -> int:
            (name, _), sizes = self.kernel_of(kernel, lane.queue), sizes_of(size, local, in_groups)
            return log.labels[SpanLabel("kernel", name, "", *sizes, place=place)]

        latest: tuple[Any, ...] = (None,) * 7  # a loop mostly repeats its last launch

        def enqueue(
            queue: cl.CommandQueue,
            kernel: cl.Kernel,
            global_work_size: Any,
            local_work_size: Any,
            global_work_offset: Any = None,
            wait_for: Any = None,
            g_times_l: bool = False,
            allow_empty_ndrange: bool = False,
        ) -> Any:
            nonlocal latest
            before = perf_counter()
            event = original(
                queue, kernel, global_work_size, local_work_size, global_work_offset, wait_for,
                g_times_l, allow_empty_ndrange,
            )  # fmt: skip
            after = perf_counter()
            if log.is_on:
                last_queue, last_kernel, last_size, last_local, last_place, lane, label = latest
                if not (
                    (place := here()) is last_place
                    and queue is last_queue
                    and kernel is last_kernel
                    and global_work_size is last_size
                    and local_work_size is last_local
                    and not g_times_l
                ):
                    size = tuple(map(int, global_work_size))
                    local = None if local_work_size is None else tuple(map(int, local_work_size))
                    lane = self._lane(queue)
                    label = label_of(kernel, lane, size, local, g_times_l, place)
                    # A list may be changed in place, so only a tuple can be known again.
                    size = global_work_size if type(global_work_size) is tuple else size
                    local = local_work_size if type(local_work_size) is tuple else local
                    latest = queue, kernel, not g_times_l and size, local, place, lane, label
                if lane.is_profiled:
                    lane.pending.extend((event, before, after, label, 0))
                    if len(lane.pending) > lane.harvest_at:
                        lane.harvest()
            return event

        return enqueue

    def _note(
        self, queue: Any, event: Any, label: SpanLabel, size: int, before: float, after: float
    ) -> None:
        if after - before > BLOCKED_SECONDS:
            self.phase("wait", label.as_wait, before)
        if (lane := self._lane(queue)).is_profiled:
            # A reference of our own: dropping a copy's event waits for it, and the user's code may
            # count on that.
            own = cl.Event.from_int_ptr(event.int_ptr, retain=True)
            number = self.log.labels[label._replace(place=self._here())]
            lane.pending.extend((own, before, after, number, size))
            if len(lane.pending) > lane.harvest_at:
                lane.harvest()

    def _transfer(self, function: str, original: Function) -> Function:
        title, log = function.strip("_").removeprefix("enqueue_").replace("_", " "), self.log

        def enqueue(queue: cl.CommandQueue, *args: Any, **keywords: Any) -> Any:
            before = perf_counter()
            result = original(queue, *args, **keywords)
            after = perf_counter()
            if log.is_on:
                event = result[1] if isinstance(result, tuple) else result
                kind, size, host = transfer_of(
                    function, arguments_of(function, args, keywords), result
                )
                name, content = title, None
                if host is not None and kind == "upload":
                    name, content = log.contents.uploaded(HostData.of(host))
                elif host is not None:
                    has_arrived = event.command_execution_status == 0
                    name = log.contents.downloaded(HostData.of(host, has_arrived))
                self._note(
                    queue, event, SpanLabel(kind, name, content=content), size, before, after
                )
            return result

        return enqueue

    def _unmap(self, original: Function) -> Function:
        def release(mapped: Any, queue: Any = None, wait_for: Any = None) -> Any:
            before = perf_counter()
            event = original(mapped, queue, wait_for)
            self._note(
                event.command_queue, event, SpanLabel("map", "unmap"), 0, before, perf_counter()
            )
            return event

        return release

    def _timed(self, kind: str, name: str, original: Function) -> Function:
        def call(*args: Any, **keywords: Any) -> Any:
            start = perf_counter()
            try:
                return original(*args, **keywords)
            finally:
                self.phase(kind, name, start)

        return call

    def _memory(self, name: str, place: int, original: Function) -> Function:
        """`place` is that of `hostbuf` among the parameters, or 0 if there is none."""

        def make(memory: Any, *args: Any, **keywords: Any) -> None:
            start = perf_counter()
            original(memory, *args, **keywords)
            end, log = perf_counter(), self.log
            host = args[place] if 0 < place < len(args) else keywords.get("hostbuf")
            # An image that is made from a buffer has the buffer's flags, but no host data.
            copies = host is not None and bool(memory.flags & cl.mem_flags.COPY_HOST_PTR)
            self.phase("alloc", name + " with COPY_HOST_PTR" * copies, start, memory.size)
            if copies and log.is_on:  # an upload with no event, to the context's first device
                array, content = log.contents.uploaded(HostData.of(host))
                device = describe(memory.context.devices[0])
                label = SpanLabel(
                    "upload", array, NEW_BUFFERS, None, None, content, device, self._here()
                )
                log.phase(label, start, end, memory.size)

        return make

    def _build(self, what: str, original: Function) -> Function:
        def build(first: Any, *args: Any, **keywords: Any) -> Any:
            start, log = perf_counter(), self.log
            label = failed(what)
            try:
                program = original(first, *args, **keywords)
                if what == "link":
                    inputs = [self._programs.get(each.int_ptr, {}) for each in args[0]]
                    known = {
                        device: Built([u for e in inputs for u in e.get(device, _UNKNOWN).units])
                        for device in program.get_info(cl.program_info.DEVICES)
                    }
                else:
                    headers = args[2] if what == "compile" and args[2:] else keywords.get("headers")
                    known = _built_for_each(program, headers or ())
                names = ""
                with suppress(cl.Error):  # it is not an executable
                    names = "" if what == "compile" else program.kernel_names
                self._programs[program.int_ptr] = known
                label = log.built(what, next(iter(known.values()), _UNKNOWN), names)
                self._kept_programs += [program] if log.journal else []
                return program
            finally:
                self.phase(label.kind, label.name, start, content=label.content)

        def link(context: Any, programs: Any, *args: Any, **keywords: Any) -> Any:
            return build(context, list(programs), *args, **keywords)

        return link if what == "link" else build


def _built_for_each(
    program: Any, headers: Iterable[tuple[str, cl.Program]] = ()
) -> dict[cl.Device, Built]:
    """By device. It may have been built for only some, and with other options for each."""
    text, named, found = _text_of(program), {n: _text_of(p) for n, p in headers}, {}
    for device in program.get_info(cl.program_info.DEVICES):
        with suppress(cl.Error, UnicodeError):
            options = program.get_build_info(device, cl.program_build_info.OPTIONS)
            unit = Unit(text, options, os.getcwd(), named).with_files()
            found[device] = Built([unit.as_read_by(driver_of(device.platform.name))])
    return found


def _text_of(program: Any) -> str:
    """A program from pyopencl's cache has a source only on the Python side."""
    with suppress(cl.Error, UnicodeError):
        text = vars(program).get("_source") if isinstance(program, cl.Program) else None
        text = text or program.get_info(cl.program_info.SOURCE)
        return text.decode(errors="replace") if isinstance(text, bytes) else str(text)
    return ""
