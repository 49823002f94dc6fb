"""Numbers as people type them, and quantities as people read them."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.records.errors import LabError

Bytes = NDArray[np.uint8]

_SIZE = re.compile(r"(\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i?))?", re.IGNORECASE)


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def whole_number(value: Any, name: str, least: int) -> int:
    if not is_number(value) or value < least or value % 1:
        raise LabError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def parse_size(size: object) -> int:
    """A positive count from 1000000, 1e6, "1_000_000", "4M" (4·10⁶) or "4Mi" (4·2²⁰)."""
    if match := _SIZE.fullmatch(str(size).strip()):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = Decimal(number) * (1024 if binary else 1000) ** power
        if count >= 1 and count == int(count):
            return int(count)
    raise LabError(
        f"{size!r} is not a size. Give a positive whole number, "
        "written like 1000000, 1e6, 1_000_000, 4M or 4Mi."
    )


def format_size(count: int) -> str:
    """The shortest exact spelling that `parse_size` reads back."""
    units = {"Gi": 2**30, "G": 10**9, "Mi": 2**20, "M": 10**6, "Ki": 2**10, "k": 10**3, "": 1}
    return min((f"{count // n}{unit}" for unit, n in units.items() if count % n == 0), key=len)


def time_unit(seconds: float) -> tuple[str, float]:
    """The unit that suits a duration, and how many of it make a second."""
    if abs(seconds) >= 0.9995:
        return "s", 1.0
    return ("ms", 1e3) if abs(seconds) >= 0.9995e-3 else ("µs", 1e6)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{('es' if noun.endswith('ch') else 's') * (count != 1)}"


def times(count: int) -> str:
    """To begin a sentence with."""
    return {1: "Once", 2: "Twice"}.get(count, f"{count} times")


def joined(words: Iterable[str]) -> str:
    """Such as "a, b and c"."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def format_seconds(seconds: float) -> str:
    unit, scale = time_unit(seconds)
    value = seconds * scale
    return f"{value:.3g} {unit}" if 1 <= abs(value) < 999 else f"{value:z.0f} {unit}"


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.4g} {unit}"
    return f"{count} B"
