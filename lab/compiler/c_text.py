"""Reading OpenCL C without a compiler.

The text is not preprocessed, because each device defines its own macros. Instead a kernel is taken
to do whatever any function or macro that it can reach does, in any branch that might be taken.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from lab.compiler.source import LITERAL, without_comments

WORD = re.compile(r"[A-Za-z_]\w*")
DIRECTIVE = re.compile(r"^[ \t]*#.*$", re.MULTILINE)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(\([^)]*\))?(.*)$", re.MULTILINE)
_BRANCH = re.compile(r"\s*#\s*(if|elif|else|endif)(\w*)\s*(.*?)\s*$")
# A name that no compiler defines by itself, as far as its spelling tells.
_IS_DEFINED = re.compile(r"(?:def |defined\s*\(?\s*)(?!_|cl_|CL_|FP_|POCL|LLVM|NV|AMD)(\w+)\s*\)?")
ATTRIBUTE = re.compile(r"__attribute(?:__)?\s*\(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\)")
_DEEPEST_MACRO = 8


class Macro(NamedTuple):
    name: str
    parameters: str  # with their brackets, or empty
    body: str


class Reach(NamedTuple):
    """What a kernel can reach. If its source cannot be taken apart, that is one function, ""."""

    functions: dict[str, str]
    declarations: list[str]
    macros: list[Macro]

    @property
    def text(self) -> str:
        bodies = (macro.body for macro in self.macros)
        return "\n".join([*self.declarations, *self.functions.values(), *bodies])


@lru_cache(maxsize=64)
def code_of(text: str) -> str:
    """Without comments, strings or continued lines."""
    return re.sub(LITERAL, '""', without_comments(text.replace("\\\n", "")))


def macros_of(code: str) -> list[Macro]:
    return list(map(Macro._make, _DEFINE.findall(code)))


def reach(code: str, kernel: str, expanding: re.Pattern[str]) -> Reach:
    """Macros that lead to something that matches `expanding` are expanded in the functions."""
    code = "\n".join(_live_lines(code))
    macros = macros_of(code)
    plain = _expand(DIRECTIVE.sub("", code), macros, expanding)
    functions, declarations = _top_level(plain)
    if kernel not in functions:  # made by a macro, or braces that only balance under an #if
        return Reach({"": plain}, [], macros)

    bodies = defaultdict(str, functions)
    for macro in macros:
        bodies[macro.name] += f"\n{macro.body}"
    reached, pending = set(), {kernel, *WORD.findall(" ".join(declarations))}
    while pending:
        reached |= pending
        pending = {word for name in pending for word in WORD.findall(bodies[name])} - reached
    return Reach(
        {name: body for name, body in functions.items() if name in reached},
        declarations,
        [macro for macro in macros if macro.name in reached],
    )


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


def _live_lines(code: str) -> Iterator[str]:
    """Leaves out `#if 0`, and `#ifdef` of what nothing defines."""
    defined = {macro.name for macro in macros_of(code)}
    has_hidden_macros = bool(re.search(r"^\s*#\s*include", code, re.MULTILINE))
    is_dead: list[bool] = []
    for line in code.split("\n"):
        if branch := _BRANCH.match(line):
            word, suffix, condition = branch.groups()
            asked = _IS_DEFINED.fullmatch(f"{suffix} {condition}".strip())
            is_false = asked and asked[1] not in defined and not has_hidden_macros
            if word != "if":
                del is_dead[-1:]
            if word != "endif":
                is_dead.append(bool(is_false) or condition == "0")
        elif not any(is_dead):
            yield line


def _expand(code: str, macros: list[Macro], wanted: re.Pattern[str]) -> str:
    chosen: dict[str, Macro] = {}
    for _ in range(_DEEPEST_MACRO):
        # Of several definitions the last is kept, and one in local memory is the least cautious.
        for macro in sorted(macros, key=lambda macro: "local" not in macro.body):
            if wanted.search(macro.body) or not chosen.keys().isdisjoint(WORD.findall(macro.body)):
                chosen[macro.name] = macro
    usable = {name: macro for name, macro in chosen.items() if name not in WORD.findall(macro.body)}
    for _ in range(_DEEPEST_MACRO if usable else 0):
        pieces, position = [], 0
        for word in re.finditer(rf"\b({'|'.join(usable)})\b", code):
            if word.start() >= position:
                macro, end = usable[word[0]], word.end()
                values, end = arguments_at(code, end) if macro.parameters else ([], end)
                pieces += [code[position : word.start()], _filled_in(macro, values)]
                position = end
        code = "".join([*pieces, code[position:]])
    return code


def _filled_in(macro: Macro, values: list[str]) -> str:
    given = dict(zip(WORD.findall(macro.parameters), values, strict=False))
    body = WORD.sub(lambda word: given.get(word[0], word[0]), macro.body.strip())
    return re.sub(r"\s*##\s*", "", body)


def _top_level(code: str) -> tuple[dict[str, str], list[str]]:
    """Function definitions by name, and everything else but prototypes."""
    functions: dict[str, str] = defaultdict(str)
    declarations = []
    depth = begin = head_end = 0
    for mark in re.finditer(r"[{};]", code):
        if mark[0] == "{" and depth == 0:
            head_end = mark.start()
        depth += {"{": 1, "}": -1, ";": 0}[mark[0]]
        if depth == 0:
            item = code[begin : mark.end()]
            head = ATTRIBUTE.sub(" ", code[begin:head_end] if mark[0] == "}" else item[:-1])
            called = re.findall(r"(\w+)\s*\(", head) if head.rstrip().endswith(")") else []
            if not called or "=" in head or "typedef" in head:
                declarations.append(item)
            elif mark[0] == "}":
                for name in called:  # more than one when a macro stands in the head
                    functions[name] += item
            begin = mark.end()
    return (dict(functions), declarations) if depth == 0 else ({}, [])
