"""A digest of everything that a point's time depends on, the same in every process."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from lab.binding.arguments import LocalMemory
from lab.compiler.kernel import Kernel
from lab.devices.discovery import Device
from lab.devices.selectors import address_of
from lab.jobs.job import Job
from lab.memory.blocks import by_block
from lab.memory.buffer import Resident
from lab.memory.elements import as_bytes

_DEEPEST = 24


def fingerprint(value: object) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(value, ()):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any, within: tuple[int, ...]) -> Iterator[Any]:
    yield f"<{type(value).__qualname__}>".encode()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield repr((value.dtype, value.shape, value.strides)).encode()
        raw = as_bytes(np.ascontiguousarray(value))
        yield from by_block(lambda block: hashlib.sha256(raw[block].data).digest(), raw.size, 1)
    elif id(value) not in within and len(within) < _DEEPEST:
        if (parts := _parts(value)) is None:
            yield repr(value).encode()
        for part in parts or ():
            yield from _pieces(part, (*within, id(value)))


def _parts(value: Any) -> list[Any] | None:
    """What it is made of, or None if its repr says it all."""
    match value:
        case Job():
            return [value.kernel, value.global_size, value.local_size, value.axis, value.args]
        case Kernel():
            source = value.assembled
            return [value.name, source.all_text, source.options, source.binary]
        case Device():
            return [
                value.name,
                value.platform,
                value.driver_version,
                value.compute_units,
                address_of(value),
            ]
        case Resident():
            return [value.snapshot(), value.path]
        case LocalMemory():
            return [value.size]
        case FunctionType():
            # Its code, and the values that it can see; but not the file or cell that it came from.
            seen = {name: value.__globals__.get(name) for name in _names(value.__code__)}
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, seen]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case MethodType():
            return [value.__func__, value.__self__]
        case partial():
            return [value.func, value.args, value.keywords]
        case ModuleType() | type():
            return [value.__name__]
        case Mapping():
            return sorted(value.items(), key=lambda item: repr(item[0]))
        case set() | frozenset():
            return sorted(value, key=repr)
        case list() | tuple():
            return list(value)
    if hasattr(value, "__dict__"):
        return [vars(value), vars(type(value)).get("__call__")]
    return None


def _names(code: CodeType) -> set[str]:
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    return set(code.co_names).union(*inner)
