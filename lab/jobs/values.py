"""Arguments that are not arrays: numbers, vectors, structs and local memory."""

import struct
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
from numpy.typing import NDArray

from lab.compiler.signature import Parameter
from lab.devices.quirks import SVM_TYPES
from lab.jobs.job import Declaration
from lab.jobs.work import Step, step_value
from lab.memory.store import BufferView
from lab.records.errors import LabError, SplitError

LocalMemory = cl.LocalMemory

_DEVICE_OBJECTS: dict[Any, str] = {
    cl.Image: "an image",
    cl.Pipe: "a pipe",
    SVM_TYPES: "shared virtual memory (SVM)",
    cl.MemoryObjectHolder: "a pyopencl buffer",
    pyopencl.array.Array: "a pyopencl array",
}


def refuse_device_object(parameter: Parameter, value: object) -> None:
    array = value.array if isinstance(value, Declaration) else value
    owner = getattr(array, "base", None)  # pyopencl hands out SVM as numpy arrays
    for kind, what in _DEVICE_OBJECTS.items():
        if isinstance(array, kind) or (kind is SVM_TYPES and isinstance(owner, kind)):
            raise SplitError(
                f"Argument {parameter.name!r} is {what}, which belongs to one context and cannot "
                "be split across devices. Pass an ordinary numpy array."
            )


def kernel_value(parameter: Parameter, value: Any) -> Any:
    """What to hand to `set_arg` for a parameter that takes no array."""
    if parameter.space == "local":
        if not isinstance(value, cl.LocalMemory):
            raise _mismatch(parameter, value, "pyopencl.LocalMemory(bytes)")
        return value
    if parameter.space != "private":
        if value is not None:
            raise _mismatch(parameter, value, "a numpy array")
        return None

    if isinstance(value, Step):
        raise LabError(f"Argument {parameter.name!r} is a lab.Step, which needs a lab.Chain.")
    if parameter.type_name == "queue_t":
        if value is not None:
            raise _mismatch(parameter, value, "None, for which the lab passes the device's queue")
        return None
    if isinstance(value, BufferView):
        value = value.array if value.original is None else value.original
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.reshape(())[()]
    if parameter.scalar is None:
        return _struct(parameter, value)
    if parameter.size == parameter.scalar.itemsize:
        return _number(parameter, parameter.scalar, value).tobytes()
    return _vector(parameter, parameter.scalar, value)


def can_change(value: object) -> bool:
    """Whether a value can be changed in place, so that each run must read it again."""
    return isinstance(value, np.ndarray | np.void | list | BufferView)


def memory_of(value: Any) -> NDArray[Any]:
    """An array over the memory of a value that can change."""
    return np.frombuffer(value, np.uint8) if isinstance(value, np.void) else np.asarray(value)


def step_setter(
    kernel: cl.Kernel, position: int, parameter: Parameter, step: Step
) -> Callable[[int], None]:
    """What sets the argument for a repetition. A plain number is packed directly, for speed."""
    scalar = parameter.scalar
    code = scalar.char if scalar is not None and parameter.size == scalar.itemsize else ""
    pack = struct.Struct(code).pack  # with no code it always fails
    function, set_bytes = step.function, kernel._set_arg_buf

    def set_argument(index: int) -> None:
        try:
            packed = pack(function(index))
        except Exception:  # the careful way says what is wrong, if anything is
            packed = kernel_value(parameter, step_value(step, index))
        set_bytes(position, packed)

    return set_argument


def _number(parameter: Parameter, dtype: np.dtype[Any], value: Any) -> Any:
    if isinstance(value, np.integer) and dtype.kind != "f" and value.itemsize == dtype.itemsize:
        return value  # as in pyopencl, the bits go through whatever the sign
    if not isinstance(value, Real | np.bool):
        raise _mismatch(parameter, value, "a number")
    number: Any = int(value) if isinstance(value, Integral | np.bool) else float(value)
    if dtype.kind == "f":
        largest = float(np.finfo(dtype).max)
        fits = not largest * (1 + 1e-8) < abs(number) < np.inf
        limits = f"up to ±{largest:.3g}"
    else:
        info = np.iinfo(dtype)
        fits = info.min <= number <= info.max and number % 1 == 0
        limits = f"whole numbers from {info.min} to {info.max}"
    if not fits:
        raise LabError(
            f"Argument {parameter.name!r} is {value!r}, which does not fit `{parameter}`: "
            f"that holds {limits}."
        )
    return dtype.type(number)


def _vector(parameter: Parameter, dtype: np.dtype[Any], value: Any) -> bytes:
    width = (parameter.size or 0) // dtype.itemsize
    if isinstance(value, np.void) and value.dtype.names:  # from pyopencl.cltypes
        value = value.item()
    elif isinstance(value, complex | np.complexfloating):
        value = [value.real, value.imag]
    padded = width == 4 and not parameter.type_name.endswith("4")  # float3 is stored as four
    lengths = (3, 4) if padded else (width,)
    if not isinstance(value, tuple | list | np.ndarray) or len(value) not in lengths:
        raise _mismatch(parameter, value, f"{lengths[0]} numbers, or a pyopencl.cltypes vector")
    packed = b"".join(_number(parameter, dtype, part).tobytes() for part in value)
    return packed.ljust(width * dtype.itemsize, b"\0")


def _struct(parameter: Parameter, value: Any) -> bytes:
    if not isinstance(value, np.generic | np.ndarray | bytes):
        raise _mismatch(parameter, value, "a numpy scalar of a matching dtype, such as np.int32(1)")
    packed = value if isinstance(value, bytes) else value.tobytes()
    check_struct_size(parameter, len(packed))
    return packed


def check_struct_size(parameter: Parameter, size: int) -> None:
    if parameter.size not in (None, size):
        raise LabError(
            f"Argument {parameter.name!r} has {size}-byte elements, but `{parameter.type_name}` "
            f"takes {parameter.size} bytes on the device. Match its fields and padding: "
            "np.dtype(..., align=True), or pyopencl.tools.match_dtype_to_c_struct."
        )


def _mismatch(parameter: Parameter, value: object, wanted: str) -> LabError:
    is_array = isinstance(value, Declaration | BufferView | np.ndarray)
    given = "an array" if is_array else f"a {type(value).__name__}"
    return LabError(f"Argument {parameter.name!r} is {given}, but `{parameter}` takes {wanted}.")
