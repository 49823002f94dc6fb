"""Changing a kernel's text: for chunks, views and replicas, and by any edits for variants.

A view or a replica gets a copy of the kernel, at the positions that clang gives. A wrapper that
called the user's kernel would be simpler, but gives wrong results on PoCL when that kernel declares
local memory. A sub-buffer would serve for a view, but it must be aligned to 128 bytes or more.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from lab.compiler.preprocessor import code_of, without_comments
from lab.compiler.syntax import Definition, definitions
from lab.records.errors import LabError
from lab.records.files import internal_source

Sizes = tuple[int, ...]
Style = Literal["plain", "described", "long"]

LONG = 2**31  # from which drivers get a launch's ids wrong, without a word
CODE_BITS = 4  # the low bits of the third offset, in which a chunk describes its range
_LOW_BITS = 20  # of a long range's offset, which stay in the first dimension
_MAY_ASK = re.compile(r"\bget_(global_size|num_groups|global_linear_id)\b|##|#[ \t]*include")
_LINE = re.compile(r'^#line (\d+) (".*")$', re.MULTILINE)


class NDRange(NamedTuple):
    offset: Sizes
    size: Sizes
    local: Sizes


@lru_cache(maxsize=64)
def launch_style(text: str, global_size: Sizes) -> Style:
    """How launches tell the prelude of their range. The build and the launches must agree on it."""
    if _is_long(global_size):
        return "long"
    return "described" if _MAY_ASK.search(code_of(text)) else "plain"


def _is_long(global_size: Sizes) -> bool:
    """Whether it is long in the first dimension, and has no third, so that it can be shortened."""
    first, *others = global_size
    return first >= LONG and len(others) < 2 and all(size < LONG for size in others)


def with_prelude(text: str, style: Style, long_size: Sizes | None) -> str:
    """The source behind the prelude that makes a chunk look like the whole launch."""
    macros: dict[str, object] = {"CODE_BITS": CODE_BITS} if style == "described" else {}
    if long_size:
        macros = {"LOW_BITS": _LOW_BITS, "DIMENSIONS": len(long_size)}
        macros |= {f"SIZE_{d}": f"{size}UL" for d, size in enumerate((*long_size, 1, 1)[:3])}
    defines = "".join(f"#define LAB_{name} {value}\n" for name, value in macros.items())
    return defines + internal_source("prelude") + text


def described(launch: NDRange, axis: int | None, total: int) -> NDRange:
    """A launch as the prelude of a source that may ask about its range must be given it.

    axis: along which the range has `total` items, if the kernel must be told so.
    """
    offset, size, local = (
        (*each, pad, pad)[:3] for each, pad in zip(launch, (0, 1, 1), strict=True)
    )
    if axis is None:
        return launch._replace(offset=(*offset[:2], offset[2] << CODE_BITS)[: len(launch.size)])
    code = (offset[axis] if axis else 0) << CODE_BITS | (axis + 1) << 2 | len(launch.size)
    return NDRange((offset[0], total, code), size, local)


def shortened(launch: NDRange) -> Iterator[NDRange]:
    """Short launches that start near 0, and stand for one launch of a long range."""
    offset, size, local = launch
    (x, y), (width, height) = (*offset, 0)[:2], (*size, 1)[:2]
    step = max(LONG // 2 // local[0], 1) * local[0]
    for start in range(x, x + width, step):
        high, low = divmod(start, 2**_LOW_BITS)
        yield NDRange((low, y, high), (min(step, x + width - start), height, 1), (*local, 1, 1)[:3])


class Edit(NamedTuple):
    place: int
    removed: int  # characters
    put: str


def with_edits(text: str, edits: Iterable[Edit], start: int, end: int) -> str:
    """That part of a text, changed. Edits at one place are made in the order given."""
    pieces, position = [], start
    for place, removed, put in sorted(edits, key=lambda edit: edit.place):
        pieces += [text[position:place], put]
        position = max(position, place + removed)
    return "".join([*pieces, text[position:end]])


def copy_name(name: str, number: int) -> str:
    return f"{name}_copy{number}"


def hidden_definition(name: str) -> LabError:
    return LabError(
        f"Replicas and views that start inside a buffer need a copy of {name}, but macros hide "
        "its definition. Write it out as `kernel void name(...) { ... }`."
    )


def values_of(text: str, name: str) -> set[int]:
    """The positions of the kernel's parameters that are no pointers."""
    found = definitions(without_comments(text), name)[:1]
    return {i for each in found for i, own in enumerate(each.parameters) if not own.space}


def with_copies(
    text: str, name: str, count: int, shifted: Sequence[int] = (), keep_original: bool = True
) -> str:
    """Each definition of the kernel is followed by `count` copies of itself.

    A copy takes one more `long` for each `shifted` parameter: the bytes to move that pointer by.
    """
    text = without_comments(text)
    pieces, position, found = [], 0, definitions(text, name)
    if not found or any(each.is_hidden for each in found):
        raise hidden_definition(name)
    for each in found:
        pieces.append(text[position : each.end if keep_original else each.begin])
        for number in range(count):
            pieces.append(_line_at(text, each.begin))
            pieces.append(_copy(text, each, name, copy_name(name, number), shifted))
        pieces.append(_line_at(text, position := each.end))
    return "".join([*pieces, text[position:]])


def with_shifts(text: str, name: str, shifted: Sequence[int]) -> str:
    """The kernel itself takes one more `long` for each `shifted` parameter, as a copy would."""
    return re.sub(rf"\b{copy_name(name, 0)}\b", name, with_copies(text, name, 1, shifted, False))


def _copy(text: str, kernel: Definition, old: str, new: str, shifted: Sequence[int]) -> str:
    """A shifted parameter gets another name, and a variable in the body takes its own."""
    edits = [Edit(kernel.name, len(old), new)]
    for position in (each for each in shifted if each < len(kernel.parameters)):
        name, place, space, _ = kernel.parameters[position]
        base, shift = f"lab_base{position}", f"lab_shift{position}"
        edits.append(Edit(kernel.closing, 0, f", long {shift}"))
        if place is not None:
            edits.append(Edit(place, len(name), base))
        elif name:
            edits.append(Edit(kernel.name + len(old), 0, f"\n#define {name} {base}\n"))
            edits.append(Edit(kernel.body, 0, f"\n#undef {name}{_line_at(text, kernel.body)}"))
        moved = (
            f"__typeof__({base}) {name} = (__typeof__({base}))(({space} char *){base} + {shift});"
        )
        edits += [Edit(kernel.body + 1, 0, moved)] * bool(name)
    return with_edits(text, edits, kernel.begin, kernel.end)


def _line_at(text: str, position: int) -> str:
    *_, last = _LINE.finditer(text, 0, max(position, text.index('"\n') + 1))
    number = int(last[1]) + text.count("\n", last.end() + 1, max(position, last.end() + 1))
    return f"\n#line {number} {last[2]}\n"
