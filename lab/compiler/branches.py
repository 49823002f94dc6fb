"""Which branches of a source's #if directives a device compiles.

Each driver has macros of its own, and none lists them. So the source that a driver builds marks
each branch as it is taken, and ends with empty kernels whose names spell out the marks. The lab's
clang then gets the source with every condition replaced by 1 or 0.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import count

from lab.compiler.source import without_comments

PREFIX = "lab_branches_"
_DIRECTIVE = re.compile(r"\s*#\s*(if|elif|else|endif|include)(?:n?def)?\b")
_LINE = re.compile(r'\s*#\s*(?:line\s+)?(\d+)\s*(".*")?')
_MARKS_IN_A_NAME = 24
_VERSION = "\n#if __OPENCL_C_VERSION__ >= 200\n#endif\n"  # the last mark


@lru_cache(maxsize=64)
def marked(text: str) -> str:
    lines, marks = [], list[str]()
    for word, line, next_place in _lines(text + _VERSION):
        lines.append(line)
        if word in ("if", "elif"):
            marks.append(f"LAB_TAKEN_{len(marks)}")
            lines.append(f"#define {marks[-1]} 1")
        if word:
            lines.append(next_place)
    lines += [f"#ifndef {mark}\n#define {mark} 0\n#endif" for mark in marks]
    lines.append("#define LAB_PASTE(a, b) a##b\n#define LAB_JOIN(a, b) LAB_PASTE(a, b)")
    for first in range(0, len(marks), _MARKS_IN_A_NAME):
        name = f"{PREFIX}{first:06}_"
        for mark in marks[first : first + _MARKS_IN_A_NAME]:
            name = f"LAB_JOIN({name}, {mark})"
        # NVIDIA's compiler fails to describe the parameters of a kernel that has none.
        lines.append(f"__kernel void {name}(int lab_unused) {{}}")
    return "\n".join([*lines, ""])


def taken(kernel_names: Iterable[str]) -> str:
    """A 1 or a 0 for each condition, from the kernels of a marked source that has been built."""
    return "".join(name.rpartition("_")[2] for name in sorted(kernel_names) if PREFIX in name)


def has_version_2(marks: str) -> bool:
    return marks.endswith("1")


def settled(text: str, marks: str) -> str:
    numbers, lines = count(), []
    for word, line, next_place in _lines(text):
        if word == "include":  # the branches in that file were not marked
            line = "#error the lab could not find the file of an #include"
        lines.append(f"#{word} {marks[next(numbers)]}" if word in ("if", "elif") else line)
        if word:
            lines.append(next_place)
    return "\n".join([*lines, ""])


def _lines(text: str) -> Iterator[tuple[str, str, str]]:
    """Each line, joined with its continuations; its directive; the #line of the next."""
    number, file, pending = 1, '"<source>"', list[tuple[str, str]]()
    # A comment that runs over a line's end continues the line, as a backslash does.
    for line, bare in zip(
        text.split("\n"), without_comments(text, "\\\n").split("\n"), strict=True
    ):
        pending.append((line, bare))
        number += 1
        if bare.rstrip().endswith("\\"):
            continue
        code = "".join(part.rstrip().removesuffix("\\") for _, part in pending)
        if place := _LINE.match(code):
            number, file = int(place[1]), place[2] or file
        word = _DIRECTIVE.match(code)
        yield word[1] if word else "", "\n".join(p for p, _ in pending), f"#line {number} {file}"
        pending = []
