"""A kernel's parameters, as the compiler sees them."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from lab.compiler.ir import Function
from lab.devices import quirks
from lab.records.errors import SplitError

# The first ten are in the order of kernels/internal/type_probe.cl.
SCALARS = {
    "char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4",
    "long": "i8", "ulong": "u8", "float": "f4", "double": "f8", "half": "f2",
}  # fmt: skip
_BUILT_IN = re.compile(rf"({'|'.join(SCALARS)})(2|3|4|8|16)?")
UNKNOWN = "unknown"  # the space of each parameter of a binary that does not describe them
IMAGE, SAMPLER = "image", "sampler"  # these count as spaces too
_SPACES = {"1": "global", "2": "constant", "3": "local"}
_IMAGE_TYPE = re.compile(r"\bimage\dd\w*_t\b")


class Struct(NamedTuple):
    """What a type that is no scalar or vector is made of."""

    scalars: frozenset[tuple[bool, int]]  # for each kind of number: is it a float, and its size
    is_union: bool
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Parameter:
    name: str
    type_name: str  # for a pointer, of what it points to
    space: str  # "global", "constant", "local", "private" for a value, IMAGE or SAMPLER
    is_const: bool
    scalar: np.dtype[Any] | None = None  # None for a struct or void
    size: int | None = None  # of the type, in bytes, if known
    # The driver says nothing of these, so they are the worst until the kernel has been read.
    may_be_written: bool = True
    alignment: int = 128  # that the kernel may assume of the pointer
    struct: Struct | None = None

    def __str__(self) -> str:
        if self.space in ("private", IMAGE, SAMPLER):
            return f"{self.type_name} {self.name}"
        return f"{self.space} {self.type_name} *{self.name}"


def parameters_of(kernel: cl.Kernel, is_binary: bool) -> list[Parameter]:
    try:
        return [_parameter(kernel, index) for index in range(kernel.num_args)]
    except cl.Error:
        if not is_binary:
            raise
        return [Parameter(f"argument {i}", "void", UNKNOWN, False) for i in range(kernel.num_args)]


def described_in(function: Function) -> list[Parameter]:
    """The parameters as the IR has them. They have no names."""
    found = []
    for index, type_name in enumerate(function.parameter_types()):
        number = function.parameters[index].type.removeprefix("ptr addrspace(").removesuffix(")")
        own = Parameter(f"argument {index}", type_name, _SPACES.get(number, "private"), False)
        if image := _IMAGE_TYPE.search(type_name):
            is_written = function.accesses()[index] != "read_only"
            own = replace(own, type_name=image[0], space=IMAGE, may_be_written=is_written)
        found.append(replace(own, space=SAMPLER) if type_name == "sampler_t" else own)
    return found


def built_in_type(name: str) -> tuple[np.dtype[Any], int] | None:
    """The scalar type and the size of a type such as float4."""
    if not (found := _BUILT_IN.fullmatch(name)):
        return None
    scalar, width = np.dtype(SCALARS[found[1]]), 4 if found[2] == "3" else int(found[2] or 1)
    return scalar, scalar.itemsize * width


def has_size(type_name: str) -> bool:
    """Whether there can be a variable of the type."""
    return type_name not in ("void", "queue_t", "sampler_t") and not _IMAGE_TYPE.search(type_name)


def cannot_be_split(name: str, what: str) -> SplitError:
    return SplitError(
        f"Parameter {name!r} is {what}, which cannot be split across devices. "
        "Pass the data through a global pointer instead."
    )


def _parameter(kernel: cl.Kernel, index: int) -> Parameter:
    info = cl.kernel_arg_info
    name = kernel.get_arg_info(index, info.NAME)
    type_name = kernel.get_arg_info(index, info.TYPE_NAME).strip().removesuffix("*").strip()
    type_name = re.sub(r"^unsigned ", "u", type_name)
    qualifiers = kernel.get_arg_info(index, info.TYPE_QUALIFIER)
    space = kernel.get_arg_info(index, info.ADDRESS_QUALIFIER)

    if image := _IMAGE_TYPE.search(type_name):
        access = kernel.get_arg_info(index, info.ACCESS_QUALIFIER)
        is_read_only = access == cl.kernel_arg_access_qualifier.READ_ONLY
        return Parameter(name, image[0], IMAGE, is_read_only, None, None, not is_read_only, 1)
    if re.search(r"\bsampler_t\b", type_name):
        return Parameter(name, "sampler_t", SAMPLER, True)
    if qualifiers & quirks.PIPE_QUALIFIER:
        raise cannot_be_split(name, "a pipe")
    space = cl.kernel_arg_address_qualifier.to_string(space).lower()
    is_const = bool(qualifiers & cl.kernel_arg_type_qualifier.CONST)
    return Parameter(name, type_name, space, is_const, *built_in_type(type_name) or ())
