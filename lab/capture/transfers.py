"""What each of pyopencl's commands, other than a launch, moves."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from lab.devices.quirks import SVM_TYPES

_RECTANGLE = "mem hostbuf buffer_origin host_origin region"
# Each function's kind of span, and its parameters after the queue.
COMMANDS = {
    "_enqueue_write_buffer": ("upload", "mem hostbuf dst_offset"),
    "_enqueue_write_buffer_rect": ("upload", _RECTANGLE),
    "_enqueue_write_image": ("upload", "mem origin region hostbuf"),
    "_enqueue_read_buffer": ("download", "mem hostbuf"),
    "_enqueue_read_buffer_rect": ("download", _RECTANGLE),
    "_enqueue_read_image": ("download", "mem origin region hostbuf"),
    "_enqueue_copy_buffer": ("copy", "src dst byte_count src_offset dst_offset wait_for"),
    "_enqueue_copy_buffer_rect": ("copy", "src dst src_origin dst_origin region"),
    "_enqueue_copy_image": ("copy", "src dest src_origin dest_origin region"),
    "_enqueue_copy_image_to_buffer": ("copy", "src dest origin region"),
    "_enqueue_copy_buffer_to_image": ("copy", "src dest offset origin region"),
    "_enqueue_svm_memcpy": ("copy", "is_blocking dst src wait_for byte_count"),
    "enqueue_migrate_mem_objects": ("copy", "mem_objects"),
    "_enqueue_fill_buffer": ("fill", "mem pattern offset size"),
    "_enqueue_svm_memfill": ("fill", "dst pattern byte_count"),
    "enqueue_fill_image": ("fill", "mem color origin region"),
    "enqueue_map_buffer": ("map", "buf flags offset"),
    "enqueue_map_image": ("map", "img flags origin region"),
    "_enqueue_svm_map": ("map", "is_blocking flags svm wait_for size"),
    "_enqueue_svm_unmap": ("map", ""),
}
_PARAMETERS = {function: names.split() for function, (_, names) in COMMANDS.items()}
_PARAMETERS["enqueue_nd_range_kernel"] = [
    "kernel", "global_work_size", "local_work_size", "global_work_offset", "wait_for", "g_times_l",
    "allow_empty_ndrange",
]  # fmt: skip


class Transfer(NamedTuple):
    kind: str
    size: int
    host: Any = None  # the array that it reads or writes, if all of that is moved


def arguments_of(function: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name. `args` are the ones after the queue."""
    return dict(zip(_PARAMETERS[function], args, strict=False)) | keywords


def transfer_of(function: str, given: Mapping[str, Any], result: Any) -> Transfer:
    kind, size = COMMANDS[function][0], size_of(given, result)
    if function == "_enqueue_svm_memcpy" and _is_svm(given["dst"]) != _is_svm(given["src"]):
        kind, host = (
            ("upload", given["src"]) if _is_svm(given["dst"]) else ("download", given["dst"])
        )
        return Transfer(kind, size, host.mem)
    return Transfer(kind, size, None if function.endswith("rect") else given.get("hostbuf"))


def size_of(given: Mapping[str, Any], result: Any = None) -> int:
    if "region" in given:
        images = [each for each in given.values() if isinstance(each, cl.Image)]
        element = images[0].get_image_info(cl.image_info.ELEMENT_SIZE) if images else 1
        return int(element * prod(map(int, given["region"])))
    if isinstance(result, tuple):
        return int(result[0].nbytes)
    if "hostbuf" in given:
        host = given["hostbuf"]
        return int((host if isinstance(host, np.ndarray) else memoryview(host)).nbytes)
    if (told := given.get("byte_count", given.get("size"))) is not None and told >= 0:
        return int(told)
    if isinstance(memories := given.get("mem_objects"), list | tuple):
        return sum(memory.size for memory in memories)
    ends = [given[name] for name in ("src", "dst", "svm") if name in given]
    return min((memory.size or 0 for memory in ends), default=0)


def _is_svm(pointer: Any) -> bool:
    """pyopencl wraps a plain array as SVM too, in order to copy it."""
    owner = pointer.mem if isinstance(pointer, cl.SVM) else pointer
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, SVM_TYPES)
