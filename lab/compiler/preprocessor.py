"""What a source comes to after its directives and macros.

Each driver has macros of its own, and none lists them. So the source that a driver builds marks
each #if branch as it is taken, and ends with empty kernels whose names spell out the marks. The
lab's clang can then be given the source with every condition replaced by 1 or 0.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count, islice

from lab.compiler.clang import preprocessed

MARK_PREFIX = "lab_branches_"
LITERAL = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""  # a string or a character
_COMMENT_OR_LITERAL = re.compile(rf"//(?:\\\n|[^\n])*|/\*.*?\*/|{LITERAL}", re.DOTALL)
_ATTRIBUTE = re.compile(r"__attribute(?:__)?\s*\(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\)")
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", re.MULTILINE)
_KERNEL = re.compile(r"\b(?:__)?kernel\s+void\s+(\w+)\s*\(")
_DRIVERS_MACRO = re.compile(r"\b(?:_|cl_|CL_|FP_FAST_)\w+")
_CONDITION = re.compile(r"^([ \t]*#[ \t]*(?:if|elif))(?:n?def)?\b((?:\\\n|.)*)", re.MULTILINE)
_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include\b.*", re.MULTILINE)
_DIRECTIVE = re.compile(r"\s*#\s*(if|elif|else|endif|include)(?:n?def)?\b")
_LINE = re.compile(r'\s*#\s*(?:line\s+)?(\d+)\s*(".*")?')
_MARKS_IN_A_NAME = 24
_VERSION = "\n#if __OPENCL_C_VERSION__ >= 200\n#endif\n"  # the last mark


def without_comments(text: str, line_end: str = "\n") -> str:
    """The same lines, with the comments blanked. Lines inside a comment end with `line_end`."""

    def blank(match: re.Match[str]) -> str:
        return match[0] if match[0][0] in "\"'" else " " + line_end * match[0].count("\n")

    return _COMMENT_OR_LITERAL.sub(blank, text)


def blanked(text: str) -> str:
    """The text with spaces for its comments, so that every character keeps its place."""

    def blank(match: re.Match[str]) -> str:
        return match[0] if match[0][0] in "\"'" else " " * len(match[0])

    return _COMMENT_OR_LITERAL.sub(blank, text)


def without_line_directives(text: str) -> str:
    return re.sub(r"(?m)^#line .*\n", "", text)


@lru_cache(maxsize=64)
def code_of(text: str) -> str:
    """The text without its comments, strings or continued lines."""
    return re.sub(LITERAL, '""', without_comments(text.replace("\\\n", "")))


def macro_names(text: str) -> list[str]:
    return _DEFINE.findall(code_of(text))


def pipe_parameter(text: str) -> str | None:
    """Most compilers do not know pipes, and would say only that the source is not C."""
    pipe = re.search(r"(?:read|write)_only\s+pipe\s[\w\s]*\b(\w+)\s*[,)]", code_of(text))
    return pipe[1] if pipe else None


def kernel_count(text: str) -> int:
    """How often the keyword `kernel` is written, in any branch or macro."""
    return len(re.findall(r"\b(?:__)?kernel\b", code_of(text)))


def written_kernel_names(text: str) -> list[str]:
    """The kernels that are written out in a source, in any of its branches."""
    return _KERNEL.findall(_ATTRIBUTE.sub(" ", code_of(text)))


def evident_kernel_names(text: str) -> list[str] | None:
    """The kernels in a source, or None if only the preprocessor can tell."""
    code, names = code_of(text), written_kernel_names(text)
    certain = (
        len(names) == kernel_count(text) > 0
        and not re.search(r"^[ \t]*#[ \t]*(if|include|define.*kernel\b)", code, re.MULTILINE)
        and set(macro_names(text)).isdisjoint(names)
    )
    return list(dict.fromkeys(names)) if certain else None


def calls(text: str, function: str, options: Sequence[str]) -> bool:
    """Whether a call to the function is left after preprocessing."""
    if function not in code_of(text):
        return False
    standard = [option for option in options if option.startswith("-cl-std=CL")]
    code = code_of(preprocessed(_INCLUDE.sub("", text), standard))
    return bool(re.search(rf"\b{function}\s*\(", code))


def header_names(text: str) -> set[str]:
    """What the first #include that names its header by a macro may stand for, quotes included."""
    asking = re.sub(
        r"(?m)^[ \t]*#[ \t]*include[ \t]+(?=\w)", "lab_header ", without_comments(text), count=1
    )
    answers = (preprocessed(each) for each in on_any_driver(_INCLUDE.sub("", asking)))
    return {name for each in answers for name in re.findall(r'lab_header\s*(".*"|<.*>)', each)}


def on_any_driver(code: str) -> Iterator[str]:
    """The code with the conditions that name a driver's macro settled in several ways: with none
    true, with all, and with each alone. Every character keeps its place.
    """
    own = set(macro_names(code))
    open_ = [c for c in _CONDITION.finditer(code) if set(_DRIVERS_MACRO.findall(c[2])) - own]
    for true in dict.fromkeys([(), tuple(open_), *((each,) for each in open_)]):
        yield _with_answers(code, {each.start(): each in true for each in open_})


def on_one_driver(code: str, marks: str) -> str:
    """The code with the branches that a driver took. Every character keeps its place."""
    pairs = zip(_CONDITION.finditer(code), marks, strict=False)
    return _with_answers(code, {each.start(): mark == "1" for each, mark in pairs})


def _with_answers(code: str, answers: Mapping[int, bool]) -> str:
    def answered(each: re.Match[str]) -> str:
        answer = answers.get(each.start())
        return each[0] if answer is None else f"{each[1]} {answer:d}".ljust(len(each[0]))

    return _CONDITION.sub(answered, code)


def is_alike_everywhere(text: str) -> bool:
    """Whether every driver takes the same branches."""
    return len(list(islice(on_any_driver(code_of(text)), 2))) == 1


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
        name = f"{MARK_PREFIX}{first:06}_"
        for mark in marks[first : first + _MARKS_IN_A_NAME]:
            name = f"LAB_JOIN({name}, {mark})"
        # NVIDIA's compiler fails to describe the parameters of a kernel that has none.
        lines.append(f"__kernel void {name}(int lab_unused) {{}}")
    return "\n".join([*lines, ""])


def taken(kernel_names: Iterable[str]) -> str:
    """A 1 or a 0 for each condition, from the kernels of a marked source that has been built."""
    marks = sorted(name for name in kernel_names if name.startswith(MARK_PREFIX))
    return "".join(name.rpartition("_")[2] for name in marks)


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
