"""Putting stand-ins for pyopencl's functions and classes in place, and taking them out again."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any


class ClassStandIn:
    """Passes for a class, but makes its instances through a function.

    pyopencl's classes are compiled, and calling one ignores a patched `__init__`.
    """

    def __init__(self, real: type, make: Callable[..., Any]) -> None:
        self._real, self._make = real, make

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._make(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._real)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self._real)

    def __mro_entries__(self, _bases: object) -> tuple[type]:
        return (self._real,)

    def __or__(self, other: Any) -> Any:
        return self._real | other

    __ror__ = __or__


@contextmanager
def patched(
    names: Mapping[str, tuple[Any, Any]], methods: Mapping[tuple[type, str], Any]
) -> Iterator[None]:
    """`names` gives (original, stand-in) for each name that any module may have imported."""
    originals = {place: vars(place[0])[place[1]] for place in methods}
    try:
        _swap(names)
        for (owner, name), method in methods.items():
            setattr(owner, name, method)
        yield
    finally:
        for (owner, name), method in originals.items():
            setattr(owner, name, method)
        _swap({name: pair[::-1] for name, pair in names.items()})


def _swap(names: Mapping[str, tuple[Any, ...]]) -> None:
    for module in list(sys.modules.values()):
        space = getattr(module, "__dict__", {})
        for name in names.keys() & space.keys():
            if space[name] is names[name][0]:
                space[name] = names[name][1]
