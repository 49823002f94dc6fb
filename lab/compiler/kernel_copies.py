"""Copies of a kernel inside its own source: replicas, and ones whose pointers start further on.

A wrapper that called the user's kernel would be simpler, but gives wrong results on PoCL when that
kernel declares local memory. So would a sub-buffer, but that must be aligned to 128 bytes or more.
"""

import re
from collections.abc import Iterator, Sequence

from lab.compiler.c_text import ATTRIBUTE, WORD, arguments_at
from lab.compiler.source import LITERAL, without_comments
from lab.records.errors import LabError

_STRING_OR_DIRECTIVE = re.compile(rf"{LITERAL}|^[ \t]*#(?:\\\n|[^\n])*", re.MULTILINE)
_LINE = re.compile(r'^#line (\d+) (".*")$', re.MULTILINE)


def copy_name(name: str, number: int) -> str:
    return f"{name}_copy{number}"


def with_copies(
    text: str, name: str, count: int, shifted: Sequence[int] = (), keep_original: bool = True
) -> str:
    """Each definition of the kernel is followed by `count` copies of itself.

    A copy takes one more `long` for each `shifted` parameter: the bytes to move that pointer by.
    """
    text = without_comments(text)
    pieces, position = [], 0
    for begin, name_at, end in _definitions(text, name):
        pieces.append(text[position : end if keep_original else begin])
        for number in range(count):
            rest = _shifting(text[name_at + len(name) : end], shifted, name)
            pieces += [_line_at(text, begin), text[begin:name_at], copy_name(name, number), rest]
        pieces.append(_line_at(text, end))
        position = end
    if not pieces:
        raise LabError(
            f"Replicas and views that start inside a buffer need a copy of {name}, but macros hide "
            "its definition. Write it out as `kernel void name(...) { ... }`."
        )
    return "".join([*pieces, text[position:]])


def _definitions(text: str, name: str) -> Iterator[tuple[int, int, int]]:
    """Where each begins, has its name, and ends."""
    code = _STRING_OR_DIRECTIVE.sub(lambda match: "\0" * len(match[0]), text)
    for call in re.finditer(rf"\b{name}(?=\s*\()", code):
        after = arguments_at(code, call.end())[1]
        if ATTRIBUTE.sub("", code[after : code.find("{", after) + 1]).strip("\0 \t\n") != "{":
            continue
        begin = max(code.rfind(mark, 0, call.start()) for mark in ";}\0") + 1
        depth = 0
        for brace in re.compile("[{}]").finditer(code, after):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                yield begin, call.start(), brace.end()
                break


def _shifting(definition: str, shifted: Sequence[int], name: str) -> str:
    """`definition` runs from the parameters' opening bracket to the body's closing brace."""
    if not shifted:
        return definition
    parameters, after = arguments_at(definition, 0)
    if "#" in definition[:after] or len(parameters) <= max(shifted):
        raise LabError(f"A view that starts inside a buffer needs {name}'s parameters written out.")
    moves = []
    for position in shifted:
        *_, word = WORD.finditer(parameters[position].partition("[")[0])
        own, base, shift = word[0], f"lab_base{position}", f"lab_shift{position}"
        declared = parameters[position]
        parameters[position] = declared[: word.start()] + base + declared[word.end() :]
        parameters.append(f"long {shift}")
        moves.append(f"__typeof__({base}) {own} = {base} + {shift} / (long)sizeof(*{base});")
    return f"({', '.join(parameters)})" + definition[after:].replace("{", "{" + " ".join(moves), 1)


def _line_at(text: str, position: int) -> str:
    *_, last = _LINE.finditer(text, 0, max(position, text.index('"\n') + 1))
    number = int(last[1]) + text.count("\n", last.end() + 1, max(position, last.end() + 1))
    return f"\n#line {number} {last[2]}\n"
