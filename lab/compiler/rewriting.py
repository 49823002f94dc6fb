"""The one place where a kernel's text is changed: for chunks, for views and for replicas.

A view or a replica gets a copy of the kernel, at the positions that clang gives. A wrapper that
called the user's kernel would be simpler, but gives wrong results on PoCL when that kernel declares
local memory. A sub-buffer would serve for a view, but it must be aligned to 128 bytes or more.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from lab.compiler.clang import syntax_trees
from lab.compiler.preprocessor import code_of, on_any_driver, without_comments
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


class _Parameter(NamedTuple):
    name: str
    place: int | None  # of its name, unless that comes from a macro
    space: str  # of what it points to, or empty for a value


class _Definition(NamedTuple):
    """Where a kernel's parts are in a text. `closing` is the bracket after its parameters."""

    begin: int
    name: int
    closing: int
    body: int
    end: int
    parameters: list[_Parameter]


def copy_name(name: str, number: int) -> str:
    return f"{name}_copy{number}"


def hidden_definition(name: str) -> LabError:
    return LabError(
        f"Replicas and views that start inside a buffer need a copy of {name}, but macros hide "
        "its definition. Write it out as `kernel void name(...) { ... }`."
    )


def values_of(text: str, name: str) -> set[int]:
    """The positions of the kernel's parameters that are no pointers."""
    found = _definitions(without_comments(text), name)[:1]
    return {i for each in found for i, own in enumerate(each.parameters) if not own.space}


def with_copies(
    text: str, name: str, count: int, shifted: Sequence[int] = (), keep_original: bool = True
) -> str:
    """Each definition of the kernel is followed by `count` copies of itself.

    A copy takes one more `long` for each `shifted` parameter: the bytes to move that pointer by.
    """
    text = without_comments(text)
    pieces, position, found = [], 0, _definitions(text, name)
    if not found or any(min(each[:5]) < 0 for each in found):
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


def _copy(text: str, kernel: _Definition, old: str, new: str, shifted: Sequence[int]) -> str:
    """A shifted parameter gets another name, and a variable in the body takes its own."""
    edits = [(kernel.name, len(old), new)]  # a place, how much to remove there, and what to put
    for position in (each for each in shifted if each < len(kernel.parameters)):
        name, place, space = kernel.parameters[position]
        base, shift = f"lab_base{position}", f"lab_shift{position}"
        edits.append((kernel.closing, 0, f", long {shift}"))
        if place is not None:
            edits.append((place, len(name), base))
        elif name:
            edits.append((kernel.name + len(old), 0, f"\n#define {name} {base}\n"))
            edits.append((kernel.body, 0, f"\n#undef {name}{_line_at(text, kernel.body)}"))
        moved = (
            f"__typeof__({base}) {name} = (__typeof__({base}))(({space} char *){base} + {shift});"
        )
        edits += [(kernel.body + 1, 0, moved)] * bool(name)
    pieces, position = [], kernel.begin
    for place, removed, put in sorted(edits, key=lambda edit: edit[0]):
        pieces += [text[position:place], put]
        position = place + removed
    return "".join([*pieces, text[position : kernel.end]])


@lru_cache(maxsize=64)
def _definitions(text: str, name: str) -> list[_Definition]:
    """Those that any driver may compile, in order. A part that a macro makes has the place -1."""
    found: dict[int, _Definition] = {}
    for variant in on_any_driver(text):
        # In ASCII, clang's count of bytes is a count of characters.
        code = re.sub(r"[^\0-\x7f]", "_", variant)
        code = re.sub(r"(?m)^[ \t]*#[ \t]*include.*", lambda line: " " * len(line[0]), code)
        trees, origin = syntax_trees(code, name)
        for tree in trees:
            if tree.get("name") == name and (each := _definition(tree, code, origin)):
                found.setdefault(each.name, each)
        if len(found) >= len(re.findall(rf"\b{name}\s*\(", text)) and found:
            break
    return sorted(found.values())


def _definition(tree: Any, code: str, origin: int) -> _Definition | None:
    def place(location: dict[str, Any]) -> int:
        return int(location.get("offset", origin - 1) - origin)

    parts = tree.get("inner", [])
    if not (body := next((each for each in parts if each["kind"] == "CompoundStmt"), None)):
        return None
    parameters = []
    for each in (each for each in parts if each["kind"] == "ParmVarDecl"):
        type_ = each["type"].get("desugaredQualType", each["type"]["qualType"])
        space = re.search(r"__global|__constant", type_)
        at = place(each["loc"]) if each.get("name") else -1
        parameters.append(
            _Parameter(each.get("name", ""), at if at >= 0 else None, space[0] if space else "")
        )
    first, name, opening = tree["range"]["begin"], place(tree["loc"]), place(body["range"]["begin"])
    begin, end = place(first.get("expansionLoc", first)), place(body["range"]["end"]) + 1 or -1
    while begin > 0 and _open_conditions(code[begin:end]) < 0:  # its attributes are in an #if
        begin = max(each.start() for each in re.finditer(r"(?m)^[ \t]*#[ \t]*if", code[:begin]))
    depth, closing = 0, -1
    for bracket in re.compile(r"[()]").finditer(code, max(name, 0), opening):
        if not (depth := depth + (1 if bracket[0] == "(" else -1)):
            closing = bracket.start()
            break
    return _Definition(begin, name, closing, opening, end, parameters)


def _open_conditions(code: str) -> int:
    return sum(1 if word == "if" else -1 for word in re.findall(r"(?m)^\s*#\s*(if|endif)", code))


def _line_at(text: str, position: int) -> str:
    *_, last = _LINE.finditer(text, 0, max(position, text.index('"\n') + 1))
    number = int(last[1]) + text.count("\n", last.end() + 1, max(position, last.end() + 1))
    return f"\n#line {number} {last[2]}\n"
