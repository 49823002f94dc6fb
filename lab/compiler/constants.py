"""A kernel's constant tables, such as a private array's initial values, and pointers into them."""

import re
from functools import lru_cache

import numpy as np

from lab.compiler.ir import Function, Instruction, Operand, lanes_of, split, split_type
from lab.compiler.semantics import constant, dtype_of


@lru_cache(maxsize=32)
def table(function: Function, name: str) -> bytes | None:
    """The bytes of a variable that is constant, if they are all numbers."""
    _, found, rest = function.variables.get(name, "").partition("addrspace(2) constant ")
    return _bytes(function, *split_type(split(rest)[0])) if found else None


def variable_and_offset(function: Function, pointer: str) -> tuple[str, int] | None:
    """Where a pointer leads, if it is a constant."""
    if pointer in function.variables:
        return pointer, 0
    if not (inner := re.fullmatch(r"getelementptr [a-z ]*\((.*)\)", pointer)):
        return None
    address = Instruction("", "getelementptr", inner[1], False, "", 0, "")
    base, fixed, strides = function.strides(address)
    if not (start := variable_and_offset(function, base.value)):
        return None
    return start[0], start[1] + fixed + sum(int(index.value) * size for index, size in strides)


def _bytes(function: Function, type_: str, value: str) -> bytes | None:
    size, inner = function.layout(type_)[0], function.structs.get(type_, type_)
    if value in ("zeroinitializer", "undef"):  # the second is padding
        return bytes(size)
    if value.startswith('c"'):
        escaped = re.findall(r"\\[\dA-F]{2}|\\?.", value[2:-1])
        return bytes(int(each[1:], 16) if len(each) == 3 else ord(each[-1]) for each in escaped)
    if dtype := dtype_of(lanes_of(inner)[1] if inner[0] == "<" else inner):
        numbers = np.array(constant(Operand(inner, value)) if value else None)
        return None if numbers.dtype == object else numbers.astype(dtype).tobytes().ljust(size)
    if not value.startswith(("[", "{", "<{")):
        return None
    parts = split(value[2:-2] if value[0] == "<" else value[1:-1])
    members = [_bytes(function, *split_type(part)) for part in parts]
    if None in members:
        return None
    if value[0] == "[":
        return b"".join(filter(None, members))
    found = b""
    for (offset, *_), member in zip(function.members(inner), [*members, b""], strict=True):
        found = found.ljust(offset, b"\0") + (member or b"")
    return found
