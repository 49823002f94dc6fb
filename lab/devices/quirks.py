"""What drivers do that the specification does not lead one to expect. One name for each."""

import atexit
import ctypes
import os
import platform
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import numpy as np
import pyopencl as cl

from lab.records.errors import LabError

# pyopencl's binary cache loses the parameters' names and types on Intel's runtime.
NO_BINARY_CACHE = False

# On macOS pyopencl is built for OpenCL 1.2, and lacks the names that came later.
PIPE_QUALIFIER = getattr(cl.kernel_arg_type_qualifier, "PIPE", 0)
SVM_TYPES = (cl.SVMPointer,) if hasattr(cl, "SVMPointer") else ()

CACHE_LINE, _PAGE = 64, 4096

_wanted: dict[str, str] = {}  # the variables that the lab sets, unless the user has
_set_by_lab: dict[str, str] = {}
_captures: list[None] = []


def _set_variables() -> None:
    for name in [] if _captures else _wanted.keys() - os.environ.keys():
        os.environ[name] = _set_by_lab[name] = _wanted[name]


def _unset_variables() -> None:
    while _set_by_lab:
        name, value = _set_by_lab.popitem()
        if os.environ.get(name) == value:
            del os.environ[name]


def help_devices_overlap() -> None:
    """Set two variables, which a driver reads once, when it is first loaded.

    By default NVIDIA's queues share 8 channels, and ten replicas overlap only five times. Left to
    the OS, two of PoCL's sub-devices often share a core and take turns. PoCL pins thread i to core
    i whatever the process is allowed, so a process confined to some of the cores goes without.
    """
    _wanted["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == os.cpu_count():
        _wanted["POCL_AFFINITY"] = "1"
    _set_variables()


def expect_one_queue() -> None:
    """Call it before a driver is loaded. A GPU has only so many channels for all its contexts."""
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"


@contextmanager
def users_own_environment() -> Iterator[None]:
    """Unset the lab's own variables, which could hide from a capture what it was meant to find."""
    _captures.append(None)
    try:
        _unset_variables()
        yield
    finally:
        _captures.pop()
        _set_variables()


def labs_own_environment() -> AbstractContextManager[None]:
    """For a run of the lab's inside a capture."""
    return _outside_captures() if _captures else nullcontext()


@contextmanager
def _outside_captures() -> Iterator[None]:
    paused, _captures[:] = _captures[:], []
    try:
        _set_variables()
        yield
    finally:
        _captures.extend(paused)
        _unset_variables()


def make_pocl_barriers_safe(device: cl.Device) -> None:
    """PoCL's usual way to turn a work-group into loops miscompiles some barriers in branches.

    This one does not, and is as fast where there is no barrier. Versions before 4 lack it.
    """
    if _is_pocl(device) and not re.match(r"[0-3]\.", device.driver_version):
        _wanted["POCL_WORK_GROUP_METHOD"] = "cbs"
        _set_variables()


def has_safe_barriers(settings: Mapping[str, str]) -> bool:
    """Whether PoCL has them, in a program that runs with these variables."""
    return settings.get("POCL_WORK_GROUP_METHOD") == "cbs"


def _is_pocl(device: cl.Device) -> bool:
    return "Portable Computing" in device.platform.name


def has_device_enqueue(device: cl.Device) -> bool:
    """Asked of the compiler's features: NVIDIA answers the device's own query with garbage."""
    if (major := _major_version(device)) < 3:
        return major == 2 and bool(device.max_on_device_queues)
    return any(each.name == "__opencl_c_device_enqueue" for each in device.opencl_c_features)


def language_with_device_enqueue(device: cl.Device) -> str:
    """A version 3 device may have the feature without having OpenCL C 2.0."""
    if _major_version(device) < 3:
        return "CL2.0"
    majors = {each.version >> 22 for each in device.opencl_c_all_versions}
    return "CL2.0" if 2 in majors else "CL3.0"


def is_meant_for(device: cl.Device, option: str) -> bool:
    """Other drivers refuse NVIDIA's own options, none of which changes a result."""
    return "NVIDIA" in device.platform.name or not option.startswith("-cl-nv-")


def language_that_it_has(device: cl.Device, option: str) -> str:
    """PoCL has most of OpenCL C 2.0, but only under the name of 3.0."""
    is_renamed = option == "-cl-std=CL2.0" and _is_pocl(device)
    return f"-cl-std={language_with_device_enqueue(device)}" if is_renamed else option


def _major_version(device: cl.Device) -> int:
    return min(int(device.version.split()[1].partition(".")[0]), int(cl.get_cl_header_version()[0]))


def confuses_launches_of_one_binary(device: cl.Device) -> bool:
    """Before version 7, PoCL aborts when two queues run one binary at once, with and without an
    offset. It tells binaries apart by their build options.
    """
    return _is_pocl(device) and bool(re.match(r"[0-6]\.", device.driver_version))


def keeps_its_builds(platform: str) -> bool:
    """These two cache what they compile, and PoCL is very slow to give a binary."""
    return "NVIDIA" in platform or "Portable Computing" in platform


def link_options(device: cl.Device) -> list[str]:
    """PoCL describes a linked kernel's parameters only if it is asked again. Others refuse that."""
    return ["-cl-kernel-arg-info"] * _is_pocl(device)


def program_of_spirv(context: cl.Context, spirv: bytes) -> cl.Program:
    """pyopencl would put its own cache and include path in the way."""
    return cl.Program(cl._cl._create_program_with_il(context, spirv))


def takes_spirv(device: cl.Device) -> bool:
    with suppress(AttributeError, cl.Error):  # before version 2.1 there is no such query
        return "SPIR-V" in device.il_version
    return False


def takes_uneven_groups(device: cl.Device) -> bool:
    """Whether the last work-groups of a range may be smaller than the others."""
    major = _major_version(device)
    return bool(device.non_uniform_work_group_support) if major > 2 else major == 2


def image_command(
    queue: cl.CommandQueue, enqueue: Callable[..., cl.Event]
) -> Callable[..., cl.Event]:
    """`enqueue` takes a queue and `wait_for`. PoCL crashes if it copies an image on a sub-device,
    so there the whole device does it, at this place in the sub-device's queue.
    """
    whole = queue.device
    while _is_pocl(whole) and whole.parent_device:
        whole = whole.parent_device
    if whole == queue.device:
        return partial(enqueue, queue)
    other = cl.CommandQueue(queue.context, whole, queue.properties)

    def through_the_whole(wait_for: list[cl.Event] | None = None) -> cl.Event:
        copied = enqueue(other, wait_for=[cl.enqueue_marker(queue, wait_for)])
        other.flush()
        cl.enqueue_barrier(queue, [copied])
        return copied

    return through_the_whole


def largest_group(kernel: cl.Kernel, device: cl.Device) -> int:
    """NVIDIA says 256 of every kernel, but runs larger groups unless it lacks the registers."""
    said = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
    is_stock_answer = "NVIDIA" in device.platform.name and said == 256
    return int(device.max_work_group_size if is_stock_answer else said)


def refuse_ids_that_would_wrap(device: cl.Device, global_size: tuple[int, ...]) -> None:
    """Refuse a long launch that the driver would get wrong, and the prelude cannot mend."""
    if max(global_size) < 2**31:
        return
    if "NVIDIA" in device.platform.name:
        raise LabError(
            "NVIDIA's driver computes wrong values past 2³¹ work-items in a dimension. The lab "
            "works around that only from source, and for the first of one or two dimensions. To "
            "verify such a job, give it a reference=."
        )
    flag = "-sycl-less-than-two-gig-max-global-work-size=false"  # not set here: it may not exist
    is_intel_cpu = "Intel" in device.platform.name and not device.type & cl.device_type.GPU
    if is_intel_cpu and flag not in os.environ.get("CL_CONFIG_LLVM_OPTIONS", ""):
        raise LabError(
            "Intel's CPU runtime computes wrong values past 2³¹ work-items in a dimension. Use "
            f"PoCL, or start Python with CL_CONFIG_LLVM_OPTIONS={flag}."
        )


def alignment_in_place(queue: cl.CommandQueue) -> int:
    """What an array's address must be a multiple of, for a buffer made over it to *be* it.

    Otherwise the driver keeps a hidden copy, and with 0 it always does. Intel's integrated GPUs
    need 64, or on older drivers a page. They also need a size that is a multiple of 64.
    """
    room = np.zeros(4 * _PAGE, np.uint8)
    page = -room.ctypes.data % _PAGE
    for alignment, start, size in ((1, 4, 1020), (CACHE_LINE, CACHE_LINE, 960), (_PAGE, 0, 960)):
        array = room[page + start :][:size]
        array.fill(0)
        memory = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=array)
        cl.enqueue_fill_buffer(queue, memory, np.int32(-1), 0, size).wait()
        is_in_place = array.all()
        memory.release()
        if is_in_place:
            return alignment
    return 0


@cache
def usual_group_limit(device: cl.Device) -> int:
    """rusticl's limit for a kernel can be far below its device's, such as 32 against 1,024."""
    if device.platform.name != "rusticl":
        return int(device.max_work_group_size)
    program = cl.Program(cl.Context([device]), "kernel void idle(global int *x) { *x = 0; }")
    return largest_group(cl.Kernel(program.build(cache_dir=NO_BINARY_CACHE), "idle"), device)


def commit_allocation(queue: cl.CommandQueue, memory: cl.Buffer) -> None:
    """A GPU driver allocates at first use, which would pass for a slow upload."""
    undefined = cl.mem_migration_flags.CONTENT_UNDEFINED
    cl.enqueue_migrate_mem_objects(queue, [memory], undefined).wait()


def set_argument(kernel: cl.Kernel, position: int, value: object) -> None:
    """pyopencl's `set_arg` is documented to take None for a null pointer, but refuses it.

    It also finds out that bytes are bytes only by ruling everything else out, which is slow.
    """
    if value is None:
        kernel._set_arg_null(position)
    elif isinstance(value, bytes):
        kernel._set_arg_buf(position, value)
    else:
        kernel.set_arg(position, value)


def exit_without_waiting(owner: object) -> bool:
    """Let the process end although a kernel or a build has not. `owner` holds what that uses.

    Dropping an unfinished copy's event waits for it, so `owner` is never freed. Intel's runtime
    waits for all its queues when it is unloaded, so the C library is told to end the process, with
    its usual status, as soon as Python has shut down. Returns whether the C library can do that.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    if platform.libc_ver()[0] != "glibc":
        return False
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    return True


@atexit.register
def _park_late_threads() -> None:
    """Python unwinds a thread that comes back from a driver during the exit, and pyopencl's C++
    then aborts the process. Such a thread is made to sleep instead, as it does from Python 3.14.
    """
    if not any(thread.daemon for thread in threading.enumerate()):
        return
    with suppress(AttributeError, OSError):  # where C++ has other names
        set_terminate = ctypes.CDLL(cl._cl.__file__)["_ZSt13set_terminatePFvvE"]
        set_terminate(ctypes.CDLL(None).pause)


def see_through(event: cl.Event) -> None:
    """Intel's blocking copy returns early while another thread is blocked on the same queue."""
    if event.command_execution_status != cl.command_execution_status.COMPLETE:
        event.wait()


def honour_line_directives(message: str, built: str) -> str:
    """NVIDIA's compiler ignores #line, and counts the lines of the whole text that it was given."""

    def relocate(place: re.Match[str]) -> str:
        before = built.split("\n")[: int(place[1]) - 1]
        for distance, line in enumerate(reversed(before)):
            if directive := re.fullmatch(r'#line (\d+) "(.*)"', line):
                return f"{directive[2]}:{int(directive[1]) + distance}:"
        return place[0]

    return re.sub(r"^<kernel>:(\d+):", relocate, message)


@contextmanager
def quiet_compiler() -> Iterator[None]:
    """NVIDIA and Intel write to the log of a clean build, and pyopencl warns of any log."""
    # `catch_warnings` would undo what other threads do to the filters meanwhile.
    filters: Any = warnings.filters
    filters.insert(0, quiet := ("ignore", None, cl.CompilerWarning, None, 0))
    try:
        yield
    finally:
        with suppress(ValueError):  # the program has reset them
            filters.remove(quiet)
