"""For jobs: stand-ins that note pyopencl kernels' arguments, and read their buffers for a journal.

They go around those of `interception`, where there is no layer. The layer does this, and more.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl import _cl

from lab.capture.interception import Interception, sizes_of
from lab.capture.journal import SNAPSHOTS, UNSET, BufferRange, Journal, Taken, Unusable
from lab.capture.patching import Function, Wrappers
from lab.capture.transfers import arguments_of, size_of
from lab.devices import quirks
from lab.records.launches import Launch
from lab.records.names import unnumbered

IMAGE, SAMPLER, SVM = (
    Unusable(f"is {what}, which only the layer can keep. Import lab before OpenCL's first use")
    for what in ("an image or a pipe", "a sampler", "shared virtual memory (SVM)")
)
_NOT_READABLE = cl.mem_flags.HOST_WRITE_ONLY | cl.mem_flags.HOST_NO_ACCESS
# Each function that changes a buffer unseen: the parameters for that buffer, and for the offset.
_CHANGES = {
    "_enqueue_write_buffer": ("mem", "dst_offset"),
    "enqueue_map_buffer": ("buf", "offset"),
    "_enqueue_write_buffer_rect": ("mem", None),
    "_enqueue_copy_buffer_rect": ("dst", None),
    "_enqueue_copy_image_to_buffer": ("dest", None),
}


class _Address(int):
    """Stands for a buffer. A reference would keep it from returning to its pool."""


class Snapshots:
    """Copies buffers before each launch. Make it before any stand-in is in place.

    Otherwise its own reads would be recorded as the program's.
    """

    def __init__(self, journal: Journal, interception: Interception) -> None:
        self._journal, self._interception = journal, interception
        self._read, self._copy = _cl._enqueue_read_buffer, _cl._enqueue_copy_buffer
        self._arguments: dict[int, dict[int, Any]] = {}  # by the kernel's address, and position
        self._launched: set[str] = set()
        self._user_events: set[int] = set()  # the addresses of those that have not been set

    def wrappers(self) -> Wrappers:
        setters: dict[str, Callable[..., Iterable[tuple[int, Any]]]] = {
            "set_arg": lambda position, value: [(position, _argument(value))],
            "_set_arg_buf": lambda position, value: [(position, _argument(value))],
            "_set_arg_null": lambda position: [(position, None)],
            "_set_arg_svm": lambda position, _pointer: [(position, SVM)],
            "_set_arg_multi": _in_pairs,
            "_set_arg_buf_multi": _in_pairs,
            "_set_arg_buf_pack_multi": _packed,
        }
        wrappers: dict[tuple[Any, str], Callable[[Function], Function]] = {
            (_cl, "enqueue_nd_range_kernel"): self._launch,
            (_cl, "_enqueue_copy_buffer"): self._copy_buffer,
            (_cl, "_enqueue_fill_buffer"): _after(self._filled),
            (cl.Buffer, "__init__"): _after(
                lambda _, own, *a, **k: self._journal.made(_region(own))
            ),
            (cl.UserEvent, "__init__"): _after(
                lambda _, event, *a, **k: self._user_events.add(event.int_ptr)
            ),
            (cl.UserEvent, "set_status"): _after(
                lambda _, event, *a, **k: self._user_events.discard(event.int_ptr)
            ),
            (cl.Kernel, "clone"): _after(lambda clone, own: self._of(clone).update(self._of(own))),
        }
        wrappers |= {(_cl, name): _after(partial(self._changed, name)) for name in _CHANGES}
        return wrappers | {
            (cl.Kernel, name): _after(partial(self._set, read)) for name, read in setters.items()
        }

    def _of(self, kernel: cl.Kernel) -> dict[int, Any]:
        return self._arguments.setdefault(kernel.int_ptr, {})

    def _set(self, read: Function, _result: None, kernel: cl.Kernel, *args: Any) -> None:
        self._of(kernel).update(read(*args))

    def _changed(self, function: str, result: Any, queue: Any, *args: Any, **keywords: Any) -> None:
        given, (buffer, offset) = arguments_of(function, args, keywords), _CHANGES[function]
        part = (given.get(offset, 0), size_of(given, result)) if offset else ()
        if given.get("flags") != cl.map_flags.READ:
            self._journal.changed(_region(given[buffer], *part))

    def _filled(self, _event: Any, queue: Any, *args: Any, **keywords: Any) -> None:
        given = arguments_of("_enqueue_fill_buffer", args, keywords)
        target = _region(given["mem"], given["offset"], given["size"])
        self._journal.filled(target, _bytes(given["pattern"]))

    def _copy_buffer(self, original: Function) -> Function:
        def enqueue(queue: cl.CommandQueue, *args: Any, **keywords: Any) -> Any:
            given = arguments_of("_enqueue_copy_buffer", args, keywords)
            given["wait_for"] = wait_for = list(given.get("wait_for") or ())
            size, offset = size_of(given), given.get("src_offset", 0)
            source = self._take(queue, given["src"], offset, size, wait_for, False, False)
            event = original(queue, **given)
            target = _region(given["dst"], given.get("dst_offset", 0), size)
            self._journal.copied(source, Taken(target))
            return event

        return enqueue

    def _launch(self, original: Function) -> Function:
        def enqueue(queue: cl.CommandQueue, *args: Any, **keywords: Any) -> Any:
            given = arguments_of("enqueue_nd_range_kernel", args, keywords)
            given["wait_for"] = wait_for = list(given.get("wait_for") or ())
            name, built = self._interception.kernel_of(kernel := given["kernel"], queue)
            before = list(self._taken_arguments(queue, kernel, name, wait_for))
            event = original(queue, **given)
            # A user event that the launch waits for must stop these reads too.
            after = self._taken_arguments(queue, kernel, name, [event, *wait_for], True)
            arguments = [
                own._replace(result=later.snapshot) if isinstance(own, Taken) else own
                for own, later in zip(before, after, strict=True)
            ]
            self._launched.add(name)
            source = built.source_of(kernel.function_name)
            self._journal.launched(_launch_of(name, queue, given), source, arguments)
            return event

        return enqueue

    def _taken_arguments(
        self, queue: Any, kernel: Any, name: str, wait_for: list[Any], are_results: bool = False
    ) -> Iterator[Any]:
        is_first, wanted = name not in self._launched, {*map(unnumbered, self._journal.kernels)}
        for position in range(kernel.num_args):
            argument = self._of(kernel).get(position, UNSET)
            if isinstance(argument, _Address):
                buffer = cl.MemoryObject.from_int_ptr(int(argument), retain=True)
                if wanted and unnumbered(name) not in wanted:
                    argument = Taken(_region(buffer), None, "filter")
                else:
                    argument = self._take(
                        queue, buffer, 0, buffer.size, wait_for, is_first, are_results
                    )
            yield argument

    def _take(
        self,
        queue: Any,
        buffer: Any,
        offset: int,
        size: int,
        wait_for: list[Any],
        is_first: bool,
        is_result: bool,
    ) -> Taken:
        region, start = _region(buffer, offset, size), perf_counter()
        gates = (each for each in wait_for if each.command_type == cl.command_type.USER)
        if self._user_events or any(each.command_execution_status > 0 for each in gates):
            return Taken(region, None, "user event")
        if not self._journal.has_room(region, is_first, is_result):
            return Taken(region, None, "limit")
        data = np.empty(size, np.uint8)
        try:
            for other in (each for each in wait_for if each.command_execution_status > 0):
                other.command_queue.flush()
            if buffer.flags & _NOT_READABLE:
                twin = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size)
                wait_for = [self._copy(queue, buffer, twin, size, offset, 0, wait_for)]
                buffer, offset = twin, 0
            quirks.see_through(self._read(queue, buffer, data, offset, wait_for))
        except cl.Error:
            return Taken(region, None, "driver")
        taken = Taken(region, self._journal.keep(data))
        self._interception.phase("work", SNAPSHOTS, start)
        return taken


def _after(note: Function) -> Callable[[Function], Function]:
    """`note` gets the result of each call that succeeds, and then its arguments."""

    def wrap(original: Function) -> Function:
        def call(*args: Any, **keywords: Any) -> Any:
            note(result := original(*args, **keywords), *args, **keywords)
            return result

        return call

    return wrap


def _launch_of(name: str, queue: cl.CommandQueue, given: dict[str, Any]) -> Launch:
    """A launch that has only its name and its sizes."""
    local, offset = given["local_work_size"], given.get("global_work_offset")
    local, in_groups = None if local is None else tuple(local), given.get("g_times_l", False)
    if offset is not None:  # pyopencl counts it in groups too
        offset, _ = sizes_of(offset, local, in_groups)
    sizes = sizes_of(given["global_work_size"], local, in_groups)
    entry = own if (own := given["kernel"].function_name) != name else ""
    return Launch(name, queue.device.name.strip(), None, *sizes, offset, (), entry=entry)


def _region(buffer: Any, offset: int = 0, size: int | None = None) -> BufferRange:
    whole, start = buffer.associated_memobject or buffer, buffer.offset + int(offset)
    end = start + (buffer.size if size is None else int(size))
    return BufferRange(whole.int_ptr, whole.size, start, end)


def _argument(value: Any) -> Any:
    if isinstance(value, cl.MemoryObjectHolder):
        return _Address(value.int_ptr) if value.type == cl.mem_object_type.BUFFER else IMAGE
    if isinstance(value, cl.LocalMemory):
        return int(value.size)
    if isinstance(value, quirks.SVM_TYPES):
        return SVM
    if isinstance(value, cl.Sampler):
        return SAMPLER
    return None if isinstance(value, cl.CommandQueue | None) else _bytes(value)


def _bytes(value: Any) -> bytes:
    own = value if isinstance(value, np.ndarray | np.generic) else memoryview(value)
    return own.tobytes("A")


def _in_pairs(items: tuple[Any, ...]) -> Iterator[tuple[int, Any]]:
    return zip(items[::2], map(_argument, items[1::2]), strict=True)


def _packed(items: tuple[Any, ...]) -> Iterator[tuple[int, bytes]]:
    for position, code, value in zip(items[::3], items[1::3], items[2::3], strict=True):
        with np.errstate(all="ignore"):
            yield position, np.array(value).astype(code.decode().replace("c", "b")).tobytes()
