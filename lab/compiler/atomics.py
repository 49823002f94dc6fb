"""The atomics that a kernel applies to global memory, which decide how its outputs can merge."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from lab.compiler.c_text import WORD, Reach, arguments_at

WORTH_EXPANDING = re.compile(r"atom|__sync|##|\b(__)?(local|global)\b")
_CALL = re.compile(
    r"\b(?:(?:__|__opencl_)?atom(?:ic)?_(?:fetch_)?|__sync_(?:\w+_and_(?!fetch))?)"
    r"(add|sub|inc|dec|min|max|and|or|xor|\w*xchg|\w*exchange\w*|swap|set)"
    r"(?:_explicit|_(?:and_)?fetch)?\b"
)
_MERGES = dict.fromkeys(["add", "sub", "inc", "dec"], "sum") | {
    name: name for name in ("min", "max", "and", "or", "xor")
}
_CAST = re.compile(r"\([\w\s]+\*[\w\s*]*\)")
_STATEMENT_START = re.compile(r"(^|[;{}]|\belse|\bdo|\bdefault\s*:|\bcase\b[^;:?]*:)$")


class Atomic(NamedTuple):
    parameter: str | None  # of the kernel; None if it could be any
    merge: str | None  # the merge= that does the same; None for an exchange
    is_ticket: bool  # it counts, and the value that it returns is used


def find_atomics(reach: Reach, kernel: str) -> Iterator[Atomic]:
    for name, function in reach.functions.items():
        head = function[: function.find("{")]
        pointers = re.findall(r"\*[\w\s]*?(\w+)\s*[,)]", head) if name == kernel else []
        in_local_memory = _declared("local", function) - _declared("global", function)
        for call in _CALL.finditer(function):
            (first, *_), end = _arguments(function, call.end())
            words = [] if "?" in first else WORD.findall(_CAST.sub("", first))
            target = words[0] if words else None
            if target not in in_local_memory:
                merge = _MERGES.get(call[1])
                is_ticket = merge == "sum" and _is_used(reach, (name,), call.start(), end)
                yield Atomic(target if target in pointers else None, merge, is_ticket)


def _arguments(code: str, position: int) -> tuple[list[str], int]:
    arguments, end = arguments_at(code, position)
    return arguments or [""], end


def _declared(space: str, function: str) -> set[str]:
    """The parameters and variables of a function that are in an address space, or point there."""
    head, _, body = re.sub(r"\[[^\]]*\]", "", function).partition("{")
    declarators = re.findall(rf"\b(?:__)?{space}\b([^,()]*)", head)
    for declaration in re.findall(rf"\b(?:__)?{space}\b([^;(){{}}]*)", body):
        declarators += declaration.split(",")
    return {name for each in declarators for name in WORD.findall(each.split("=")[0])[-1:]}


def _is_used(reach: Reach, callers: tuple[str, ...], begin: int, end: int) -> bool:
    """Whether the value of a call in the last of the `callers` goes anywhere."""
    name = callers[-1]
    function = reach.functions[name]
    before, after = function[:begin].rstrip(), function[end:].lstrip()
    while before.endswith("(") and after.startswith(")") and _only_groups(before[:-1].rstrip()):
        before, after = before[:-1].rstrip(), after[1:].lstrip()
    if not after.startswith(";"):
        return True
    if name and re.search(r"\breturn$", before):
        return any(
            _is_used(reach, (*callers, other), call.start(), arguments_at(body, call.end())[1])
            for other, body in reach.functions.items()
            if other not in callers
            for call in re.finditer(rf"\b{name}\b", body)
        )
    if variable := re.search(r"[;{}]\s*(?:\w+\s+)+(\w+)\s*=$", before[-80:]):
        return len(re.findall(rf"\b{variable[1]}\b", function)) > 1
    return not _starts_statement(before)


def _only_groups(before: str) -> bool:
    """Whether a bracket after this text is no call's and no condition's."""
    return not re.search(r"\w$", before) or bool(re.search(r"\b(return|else|do)$", before))


def _starts_statement(before: str) -> bool:
    if not before.endswith(")"):
        return bool(_STATEMENT_START.search(before[-80:]))
    opening, depth = len(before) - 1, 1  # after a condition or (void), as against a cast
    while depth and opening:
        opening -= 1
        depth += {")": 1, "(": -1}.get(before[opening], 0)
    is_void = before[opening + 1 : -1].strip() == "void"
    return is_void or bool(re.search(r"\b(if|for|while)\s*$", before[:opening]))
