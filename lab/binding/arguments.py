"""Matching a job's arguments to its kernel's parameters: arrays, numbers, vectors and structs."""

import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, pairwise
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from lab.compiler.signature import IMAGE, SAMPLER, UNKNOWN, Parameter, Struct
from lab.devices.quirks import SVM_TYPES
from lab.jobs.job import Declaration, Image, data_of
from lab.jobs.work import Step, step_value
from lab.memory.buffer import Resident
from lab.memory.elements import fields_of
from lab.memory.images import Sampler
from lab.memory.store import BufferView, Store
from lab.records.errors import LabError, SplitError
from lab.records.units import counted

LocalMemory = cl.LocalMemory

_DEVICE_OBJECTS: dict[Any, str] = {
    cl.Image: "a pyopencl image",
    cl.Sampler: "a pyopencl sampler",
    cl.Pipe: "a pipe",
    SVM_TYPES: "shared virtual memory (SVM)",
    cl.MemoryObjectHolder: "a pyopencl buffer",
}
_INSTEAD = {cl.Image: "lab.Image(array)", cl.Sampler: "a lab.Sampler"}


class Overlap(SplitError):
    """Two plain arrays of one job share memory."""


@dataclass(frozen=True, eq=False)
class ArrayArgument:
    """One array of a job, however many parameters it is passed to."""

    parameters: tuple[str, ...]
    positions: tuple[int, ...]
    array: NDArray[Any]
    element: np.dtype[Any]  # as the kernel sees it
    reads: bool = True
    writes: bool = True
    rows: int | Literal["group"] | None = None
    halo: int = 0
    merge: str | None = None
    is_declared: bool = False
    is_image: bool = False  # at one of its positions, at least
    store: Store | None = None  # if it outlasts the job; `array` then lies in its host memory
    offset: int = 0  # of the array in that store, in bytes

    @property
    def name(self) -> str:
        return self.parameters[0]


def match_arguments(
    kernel: str, parameters: Sequence[Parameter], args: Sequence[Any]
) -> tuple[list[ArrayArgument], dict[int, Any]]:
    """The job's arrays, and the values of its other arguments by position."""
    if len(args) != len(parameters):
        missing = ", ".join(repr(parameter.name) for parameter in parameters[len(args) :])
        raise LabError(
            f"{kernel}({', '.join(map(str, parameters))}) takes "
            f"{counted(len(parameters), 'argument')}, but the job gives {len(args)}. "
            f"{f'Add {missing}.' if missing else 'Remove the extra.'}"
        )
    arguments: dict[object, ArrayArgument] = {}
    values: dict[int, Any] = {}
    for position, (parameter, arg) in enumerate(zip(parameters, args, strict=True)):
        _refuse_device_object(parameter, arg)
        parameter = _guessed(parameter, arg) if parameter.space == UNKNOWN else parameter
        is_array = isinstance(data_of(arg), np.ndarray | Resident | BufferView)
        if isinstance(arg, Image) != (parameter.space == IMAGE):
            wanted = "lab.Image(array)" if parameter.space == IMAGE else "no lab.Image"
            raise _mismatch(parameter, arg, wanted)
        if parameter.space in ("global", "constant", IMAGE) and is_array:
            argument = _array_argument(parameter, position, arg)
            if argument.array.size == 0 and not argument.is_image:
                values[position] = None  # OpenCL has no empty buffers
                continue
            identity = _identity(argument.array)
            arguments[identity] = (
                _combined(arguments[identity], argument) if identity in arguments else argument
            )
        else:
            values[position] = kernel_value(parameter, arg)
    _refuse_overlaps([argument for argument in arguments.values() if not argument.store])
    return list(arguments.values()), values


def _guessed(parameter: Parameter, arg: object) -> Parameter:
    data = data_of(arg)
    if isinstance(arg, Image | Sampler):
        space = IMAGE if isinstance(arg, Image) else SAMPLER
        return replace(parameter, space=space, type_name=getattr(arg, "kind", "sampler_t"))
    if isinstance(data, np.ndarray | Resident | BufferView | None):
        return replace(parameter, space="global")
    return replace(parameter, space="local" if isinstance(data, LocalMemory) else "private")


def view_of(arg: object) -> BufferView | None:
    data = data_of(arg)
    return (
        data.view if isinstance(data, Resident) else data if isinstance(data, BufferView) else None
    )


def _identity(array: NDArray[Any]) -> object:
    """Equal for views that give a kernel the same bytes in the same order."""
    if array.flags.c_contiguous:
        return array.ctypes.data, array.nbytes
    return array.ctypes.data, array.shape, array.strides, array.itemsize


def _array_argument(parameter: Parameter, position: int, arg: object) -> ArrayArgument:
    view = view_of(arg)
    array = given = np.atleast_1d(np.asarray(view.array if view else data_of(arg)))
    if view and (view.original is not None or view.store.is_resident):
        given = view.store.array
    _check_order(parameter, given)
    argument = ArrayArgument((parameter.name,), (position,), array, _element(parameter, array))
    if view:
        argument = replace(argument, store=view.store, offset=view.offset)
        if argument.offset % (parameter.size or 1):
            raise LabError(
                f"Argument {parameter.name!r} starts {argument.offset} bytes into its buffer, "
                f"which is inside a {parameter.type_name}. Start the view at a whole one."
            )
    if isinstance(arg, Image):
        return replace(argument, writes=parameter.may_be_written, is_image=True)
    if not isinstance(arg, Declaration):
        # `const` alone proves nothing, since it can be cast away.
        only_read = parameter.space == "constant" or (
            parameter.is_const and not given.flags.writeable
        )
        return replace(argument, writes=parameter.may_be_written and not only_read)
    if arg.writes and not given.flags.writeable:
        raise LabError(
            f"Argument {parameter.name!r} is an output, but its array is read-only. Pass a copy."
        )
    reads = arg.reads or arg.merge is not None  # a merge starts from the array's contents
    return replace(
        argument,
        reads=reads,
        writes=arg.writes,
        rows=arg.rows,
        halo=arg.halo,
        merge=arg.merge,
        is_declared=True,
    )


def _check_order(parameter: Parameter, array: NDArray[Any]) -> None:
    strides = [abs(s) for s, n in zip(array.strides, array.shape, strict=True) if n > 1 and s]
    if any(outer < inner for outer, inner in pairwise(strides)):
        name = parameter.name
        raise LabError(
            f"Argument {name!r} is Fortran-ordered or transposed, which could mean two things. "
            f"If the kernel indexes it row by row, pass np.ascontiguousarray({name}); "
            f"if column by column, as it lies in memory, pass {name}.T."
        )


def _element(parameter: Parameter, array: NDArray[Any]) -> np.dtype[Any]:
    """The dtype of what the kernel finds in the array; a refusal if that would be garbage."""
    dtype, wanted = array.dtype.newbyteorder("="), parameter.scalar
    if dtype.hasobject:
        raise LabError(
            f"Argument {parameter.name!r} holds Python objects. Give it a numeric dtype."
        )
    if wanted is None:
        if dtype.names:
            _check_struct_size(parameter, dtype.itemsize)
        elif parameter.struct and dtype.kind in "iufc" and dtype.itemsize > 1:
            _check_flat_struct(parameter, parameter.struct, dtype)
        return dtype

    held = {field.dtype for field in fields_of(dtype) if not field.is_padding}
    same = all((h.kind == "f", h.itemsize) == (wanted.kind == "f", wanted.itemsize) for h in held)
    # Kernels commonly take bytes four at a time, pixels a byte at a time, and half as ushort.
    as_raw_bytes = (dtype == np.uint8 and wanted.kind != "f") or (
        wanted.itemsize == 1 and (dtype.names or dtype == np.uint32)
    )
    as_half = dtype.itemsize == wanted.itemsize == 2
    if not (same or as_raw_bytes or as_half) or array.nbytes % wanted.itemsize:
        raise LabError(
            f"Argument {parameter.name!r} holds {array.dtype}, but `{parameter}` reads "
            f"{wanted}. Convert it with .astype(np.{wanted}), or use .view(np.{wanted}) "
            "if those are the bits that you mean."
        )
    in_threes = parameter.type_name.endswith("3") and dtype == wanted
    if in_threes and array.ndim > 1 and array.shape[-1] == 3:
        raise LabError(
            f"Argument {parameter.name!r} has rows of 3, but a {parameter.type_name} takes the "
            "room of 4. Add a fourth column."
        )
    if in_threes and array.size % 4 == 0:
        return np.dtype([("xyz", wanted, 3), ("padding0", wanted)], align=True)
    return dtype if dtype.names or as_half else wanted


def _check_flat_struct(parameter: Parameter, struct: Struct, dtype: np.dtype[Any]) -> None:
    """Plain numbers may stand for a struct if it has a member of their kind."""
    held = fields_of(dtype)[0].dtype
    if struct.is_union:  # of which only the widest member is known
        fits = any(size >= held.itemsize for _, size in struct.scalars)
    else:
        fits = (held.kind == "f", held.itemsize) in struct.scalars or (
            held.itemsize == 2 and (True, 2) in struct.scalars
        )
    if not fits:
        kinds = sorted(f"{'float' if is_float else 'int'}{8 * n}" for is_float, n in struct.scalars)
        raise LabError(
            f"Argument {parameter.name!r} holds {dtype}, but `{parameter}` is made of "
            f"{' and '.join(kinds)}, in {parameter.size} bytes. Convert it with .astype, or use "
            ".view(np.uint8) if those are the bits that you mean."
        )


def _combined(first: ArrayArgument, second: ArrayArgument) -> ArrayArgument:
    """One array passed twice is one buffer, so it needs whatever either use needs."""
    if first.merge and second.merge and first.merge != second.merge:
        raise LabError(f"{first.name!r} and {second.name!r} are one array. Give them one merge=.")
    writes = first.writes or second.writes
    halo = max(first.halo, second.halo)
    same_rows = first.rows == second.rows and len(first.array) == len(second.array)
    sliced = same_rows and not (writes and halo)
    return replace(
        first,
        parameters=first.parameters + second.parameters,
        positions=first.positions + second.positions,
        reads=first.reads or second.reads or not sliced,
        writes=writes,
        rows=first.rows if sliced else None,
        halo=halo if sliced else 0,
        merge=first.merge or second.merge,
        is_declared=first.is_declared and second.is_declared,
        is_image=first.is_image or second.is_image,
    )


def _refuse_overlaps(arguments: list[ArrayArgument]) -> None:
    for one, other in combinations(arguments, 2):
        if (one.writes or other.writes) and np.shares_memory(one.array, other.array):
            raise Overlap(
                f"Arguments {one.name!r} and {other.name!r} overlap in memory, and one may be "
                "written. Pass a copy of one, or views of one lab.Buffer."
            )


def _refuse_device_object(parameter: Parameter, value: object) -> None:
    array = value.array if isinstance(value, Declaration) else value
    owner = getattr(array, "base", None)  # pyopencl hands out SVM as numpy arrays
    arrays = getattr(sys.modules.get("pyopencl.array"), "Array", ())  # which is slow to import
    for kind, what in (*_DEVICE_OBJECTS.items(), (arrays, "a pyopencl array")):
        if isinstance(array, kind) or (kind is SVM_TYPES and isinstance(owner, kind)):
            raise SplitError(
                f"Argument {parameter.name!r} is {what}, which belongs to one context and cannot "
                f"be split across devices. Pass {_INSTEAD.get(kind, 'an ordinary numpy array')}."
            )


def kernel_value(parameter: Parameter, value: Any) -> Any:
    """What to hand to `set_arg` for a parameter that takes no array."""
    if parameter.space == "local":
        if not isinstance(value, cl.LocalMemory):
            raise _mismatch(parameter, value, "pyopencl.LocalMemory(bytes)")
        return value
    if parameter.space == SAMPLER:
        if not isinstance(value, Sampler):
            raise _mismatch(parameter, value, "a lab.Sampler")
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
    least, most = _limits(dtype)
    if dtype.kind == "f":
        fits = not most * (1 + 1e-8) < abs(number) < np.inf
    else:
        fits = least <= number <= most and number % 1 == 0
    if not fits:
        whole = f"whole numbers from {least} to {most}"
        limits = f"up to ±{most:.3g}" if dtype.kind == "f" else whole
        raise LabError(
            f"Argument {parameter.name!r} is {value!r}, which does not fit `{parameter}`: "
            f"that holds {limits}."
        )
    return dtype.type(number)


@cache
def _limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    info = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return np.asarray(info.min).item(), np.asarray(info.max).item()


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
    _check_struct_size(parameter, len(packed))
    return packed


def _check_struct_size(parameter: Parameter, size: int) -> None:
    if parameter.size not in (None, size):
        raise LabError(
            f"Argument {parameter.name!r} has {size}-byte elements, but `{parameter.type_name}` "
            f"takes {parameter.size} bytes on the device. Match its fields and padding: "
            "np.dtype(..., align=True), or pyopencl.tools.match_dtype_to_c_struct."
        )


def _mismatch(parameter: Parameter, value: object, wanted: str) -> LabError:
    is_array = isinstance(value, Declaration | BufferView | np.ndarray)
    given = "an array" if is_array and not isinstance(value, Image) else f"a {type(value).__name__}"
    return LabError(f"Argument {parameter.name!r} is {given}, but `{parameter}` takes {wanted}.")
