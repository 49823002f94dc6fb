"""Kernels' names as their authors wrote them. A SYCL compiler names a kernel by a C++ type."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

_INNERMOST = re.compile(r"\([^()]*\)|\{[^{}]*\}")
_UNNAMED = re.compile(r"'(lambda|unnamed)\d*'|operator|\$_\d+|$")
_LIBRARY = re.compile(r"(\w+ )*(sycl|std|cl)::")
_BUILT_IN = re.compile(
    r"((un)?signed|char|short|int|long|float|double|bool|void|true|false|const|[ *&])+"
)
_LONGEST = 60  # characters, beyond which a name loses its template's arguments


@lru_cache(maxsize=1024)
def demangled(name: str) -> str:
    """Such as "smooth" for main::smooth. A lambda goes by the function that it is written in."""
    if not name.startswith("_Z"):
        return name
    from pycxxfilt import demangle

    with suppress(ValueError):
        text = (demangle(name) or name).removeprefix("typeinfo name for ")
        while _INNERMOST.search(text):
            text = _INNERMOST.sub("", text)
        return _last_name(next(_users_types(text), text)) or name
    return name


def _users_types(text: str) -> Iterator[str]:
    """SYCL wraps the user's type in templates of its own."""
    if not _LIBRARY.match(text):
        yield text
        return
    for part in _split(text, "::"):
        for argument in _split(part.partition("<")[2].rpartition(">")[0], ", "):
            if re.match(r"[A-Za-z_]", argument) and not _BUILT_IN.fullmatch(argument):
                yield from _users_types(argument)


def _last_name(text: str) -> str:
    parts = (part.removesuffix(" const").strip() for part in _split(text, "::"))
    *_, last = "", *(part for part in parts if not _UNNAMED.match(part))
    last = re.sub(r"^[\w ]+ (?=\w+(<|$))", "", last)  # a function's return type
    return last if len(last) <= _LONGEST else last.partition("<")[0]


def _split(text: str, separator: str) -> list[str]:
    """At each separator that is in no template's arguments."""
    parts = [""]
    for piece in text.split(separator):
        is_open = parts[-1].count("<") > parts[-1].count(">")
        parts[-1:] = [parts[-1] + separator + piece] if is_open else [parts[-1], piece]
    return parts[1:]


def numbered(name: str, number: int) -> str:
    """For the second of several kernels that have one name, and so on."""
    return name if number == 1 else f"{name}#{number}"


def unnumbered(name: str) -> str:
    return re.sub(r"#\d+$", "", name)
