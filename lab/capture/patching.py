"""Putting stand-ins for pyopencl's functions and methods in place, and taking them out again."""

import ctypes
import sys
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import Any

Function = Callable[..., Any]
# For a class or a module, and a name in it: what makes the stand-in from the original.
Wrappers = Mapping[tuple[Any, str], Callable[[Function], Function]]


class Patches:
    """`undo` may be interrupted, and then called again."""

    def __init__(self) -> None:
        self._undoers: list[Callable[[], object]] = []

    def apply(self, wrappers: Wrappers) -> None:
        """A module's function is replaced in every module that has imported it, by any name."""
        functions = []
        for (owner, name), wrap in wrappers.items():
            if (original := vars(owner).get(name)) is None:  # as in a pyopencl built for 1.2
                continue
            stand_in = update_wrapper(wrap(original), original)
            if not isinstance(owner, type):
                functions.append((original, stand_in))
                continue
            self._undoers.append(partial(setattr, owner, name, original))
            setattr(owner, name, stand_in)
            if name == "__init__":
                shortcut = _constructor_shortcut(owner)
                self._undoers.append(partial(setattr, shortcut, "value", shortcut.value))
                shortcut.value = None
        if functions:
            self._undoers.append(partial(_swap, {id(new): (new, old) for old, new in functions}))
            _swap({id(old): (old, new) for old, new in functions})

    def undo(self) -> None:
        while self._undoers:
            self._undoers[-1]()
            self._undoers.pop()


def _constructor_shortcut(kind: type) -> ctypes.c_void_p:
    """A compiled class's vectorcall pointer. Unless it is null, a call skips a patched `__init__`.

    The metaclass says where it is, in the sixth field after the header of its `PyTypeObject`.
    """
    place = id(type(kind)) + object.__basicsize__ + 5 * ctypes.sizeof(ctypes.c_void_p)
    offset = ctypes.c_ssize_t.from_address(place).value
    return ctypes.c_void_p.from_address(id(kind) + offset) if offset > 0 else ctypes.c_void_p()


def _swap(pairs: Mapping[int, tuple[Any, Any]]) -> None:
    """`pairs` holds each value and its replacement, by the value's id."""
    for module in list(sys.modules.values()):
        space = object.__getattribute__(module, "__dict__") if isinstance(module, type(sys)) else {}
        if not pairs.keys().isdisjoint(map(id, list(space.values()))):
            space.update({k: pairs[id(v)][1] for k, v in list(space.items()) if id(v) in pairs})
