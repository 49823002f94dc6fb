"""The little that must be read from a source's text, since it is needed before any build."""

import re
from functools import lru_cache

from lab.compiler.source import LITERAL, without_comments

WORD = re.compile(r"[A-Za-z_]\w*")
ATTRIBUTE = re.compile(r"__attribute(?:__)?\s*\(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\)")
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", re.MULTILINE)
_KERNEL = re.compile(r"\b(?:__)?kernel\s+void\s+(\w+)\s*\(")
_OPAQUE = re.compile(r"##|^[ \t]*#[ \t]*include", re.MULTILINE)
_RANGE = re.compile(r"\bget_(?:global_size|num_groups|global_linear_id)\b")


@lru_cache(maxsize=64)
def code_of(text: str) -> str:
    """The text without its comments, strings or continued lines."""
    return re.sub(LITERAL, '""', without_comments(text.replace("\\\n", "")))


def macro_names(text: str) -> list[str]:
    return _DEFINE.findall(code_of(text))


def may_ask_about_range(text: str) -> bool:
    code = code_of(text)
    return bool(_RANGE.search(code) or _OPAQUE.search(code))


def pipe_parameter(text: str, kernel: str | None) -> str | None:
    """Most compilers do not know pipes, and would say only that the source is not C."""
    head = re.search(rf"\bvoid\s+{kernel}\s*\(([^{{;]*)", code_of(text))
    pipe = head and re.search(r"(?:read|write)_only\s+pipe\s[\w\s]*\b(\w+)\s*[,)]", head[1])
    return pipe[1] if pipe else None


def evident_kernel_names(text: str) -> list[str] | None:
    """The kernels in a source, or None if only the preprocessor can tell."""
    code = code_of(text)
    names = _KERNEL.findall(ATTRIBUTE.sub(" ", code))
    certain = (
        len(names) == len(re.findall(r"\b(?:__)?kernel\b", code)) > 0
        and not re.search(r"^[ \t]*#[ \t]*(if|include|define.*kernel\b)", code, re.MULTILINE)
        and set(macro_names(text)).isdisjoint(names)
    )
    return list(dict.fromkeys(names)) if certain else None


def arguments_at(code: str, position: int) -> tuple[list[str], int]:
    """The arguments of a call whose name ends there, and where the call ends."""
    if not (opening := re.compile(r"\s*\(").match(code, position)):
        return [], position
    arguments, begin, depth = [], opening.end(), 1
    for mark in re.compile(r"[(),]").finditer(code, begin):
        depth += {"(": 1, ")": -1, ",": 0}[mark[0]]
        if depth == 0 or (depth == 1 and mark[0] == ","):
            arguments.append(code[begin : mark.start()].strip())
            begin = mark.end()
        if depth == 0:
            break
    return arguments, begin
