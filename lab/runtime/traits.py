"""What a kernel does that matters for splitting it, read from its text.

The text is not preprocessed, because each device defines its own macros. Instead a kernel is taken
to do whatever any function or macro that it can reach does, in any branch of any #if.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

from lab.runtime.source import without_comments

_WORD = re.compile(r"[A-Za-z_]\w*")
_STRING = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""")
_DIRECTIVE = re.compile(r"^[ \t]*#.*$", re.MULTILINE)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(?:\([^)]*\))?(.*)$", re.MULTILINE)
_ATTRIBUTE = re.compile(r"__attribute(?:__)?\s*\(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\)")
_KERNEL = re.compile(r"\b(?:__)?kernel\s+void\s+(\w+)\s*\(")
_OPAQUE = re.compile(r"##|^[ \t]*#[ \t]*include", re.MULTILINE)
_RANGE = re.compile(r"\bget_(?:global_size|num_groups|global_linear_id)\b")
_GROUP = re.compile(
    r"\b(?:get_(?:local|group|enqueued|sub_group|max_sub_group|num)_\w+|barrier|(?:__)?local"
    r"|\w*(?:work|sub)_group_\w+|asm|__asm__)\b"
)
_ATOMIC = r"atom(?:ic)?_(?:fetch_)?(?:{})(?:_explicit)?"
_COUNTING = re.compile(_ATOMIC.format("add|sub|inc|dec"))
_UPDATING = re.compile(_ATOMIC.format(r"add|sub|inc|dec|min|max|and|or|xor|\w*xchg|\w*exchange\w*"))
_LOCAL_DECLARATION = re.compile(r"\b(?:__)?local\b[\w\s*]*?(\w+)\s*[\[,;)=]")
_GLOBAL_DECLARATION = re.compile(r"\b(?:__)?global\b[\w\s*]*?(\w+)\s*[\[,;)=]")
_VECTOR = re.compile(r"\bu?(char|short|half|int|float|long|double)(2|3|4|8|16)\b")
_BYTES = {"char": 1, "short": 2, "half": 2, "int": 4, "float": 4, "long": 8, "double": 8}


@dataclass(frozen=True)
class Traits:
    asks_about_group: bool  # so its work-groups must be whole and all of one size
    uses_atomics: bool  # on global memory
    takes_tickets: bool  # uses the value that a counting atomic on global memory returns
    alignment: int  # bytes that its widest vector type needs


def asks_about_range(text: str) -> bool:
    code = _code(text)
    return bool(_RANGE.search(code) or _OPAQUE.search(code))


def pipe_parameter(text: str, kernel: str | None) -> str | None:
    """Most compilers do not know pipes, and would say only that the source is not C."""
    head = re.search(rf"\bvoid\s+{kernel}\s*\(([^{{;]*)", _code(text))
    pipe = head and re.search(r"(?:read|write)_only\s+pipe\s[\w\s]*\b(\w+)\s*[,)]", head[1])
    return pipe[1] if pipe else None


def evident_kernel_names(text: str) -> list[str] | None:
    """The kernels in a source, or None if only the preprocessor can tell."""
    code = _code(text)
    names = _KERNEL.findall(_ATTRIBUTE.sub(" ", code))
    macros = {name for name, _ in _DEFINE.findall(code)}
    certain = (
        len(names) == len(re.findall(r"\b(?:__)?kernel\b", code)) > 0
        and not re.search(r"^[ \t]*#[ \t]*(if|include|define.*kernel\b)", code, re.MULTILINE)
        and macros.isdisjoint(names)
    )
    return list(dict.fromkeys(names)) if certain else None


def scan(text: str, kernel: str) -> Traits:
    code = _code(text)
    functions, macros = _reachable(code, kernel)
    reached = "\n".join([functions, *(body for _, body in macros)])
    in_local_memory = set(_LOCAL_DECLARATION.findall(reached))
    in_local_memory -= set(_GLOBAL_DECLARATION.findall(reached))

    def global_calls(pattern: re.Pattern[str], body: str) -> list[tuple[int, int]]:
        return [
            call for call in _calls(pattern, body) if _target(body, *call) not in in_local_memory
        ]

    # A macro that is just a counting atomic is one itself; its uses decide.
    counting = _COUNTING
    for _ in macros:
        aliases = {name for name, body in macros if counting.match(body.strip(" \t("))}
        widened = re.compile("|".join([_COUNTING.pattern, *sorted(aliases)]))
        if widened == counting:
            break
        counting = widened
    statements = [functions, *(body for name, body in macros if not counting.fullmatch(name))]

    widths = [_BYTES[base] * (4 if n == "3" else int(n)) for base, n in _VECTOR.findall(reached)]
    return Traits(
        asks_about_group=bool(
            _GROUP.search(reached) or _OPAQUE.search(f"{reached}\n{_includes(code)}")
        ),
        uses_atomics=bool(global_calls(_UPDATING, reached)),
        takes_tickets=any(
            not _is_statement(body, *call)
            for body in statements
            for call in global_calls(counting, body)
        ),
        alignment=128 if re.search(r"\baligned\b", reached) else max(widths, default=1),
    )


@lru_cache(maxsize=64)
def _code(text: str) -> str:
    return _STRING.sub('""', without_comments(text.replace("\\\n", "")))


def _includes(code: str) -> str:
    return "\n".join(line for line in _DIRECTIVE.findall(code) if "include" in line)


def _reachable(code: str, kernel: str) -> tuple[str, list[tuple[str, str]]]:
    """The functions and types that a kernel can reach, and the macros as (name, body)."""
    macros = _DEFINE.findall(code)
    plain = _DIRECTIVE.sub("", code)
    functions, declarations = _top_level(plain)
    if kernel not in functions:  # made by a macro, or braces that only balance under an #if
        return plain, macros

    bodies = defaultdict(str, functions)
    for name, body in macros:
        bodies[name] += f"\n{body}"
    reached, pending = set(), {kernel, *_WORD.findall(declarations)}
    while pending:
        reached |= pending
        pending = {word for name in pending for word in _WORD.findall(bodies[name])} - reached
    return (
        "\n".join([declarations, *(body for name, body in functions.items() if name in reached)]),
        [(name, body) for name, body in macros if name in reached],
    )


def _top_level(code: str) -> tuple[dict[str, str], str]:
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
            head = _ATTRIBUTE.sub(" ", code[begin:head_end] if mark[0] == "}" else item[:-1])
            called = re.findall(r"(\w+)\s*\(", head) if head.rstrip().endswith(")") else []
            if not called or "=" in head or "typedef" in head:
                declarations.append(item)
            elif mark[0] == "}":
                for name in called:  # more than one when a macro stands in the head
                    functions[name] += item
            begin = mark.end()
    return (dict(functions), "\n".join(declarations)) if depth == 0 else ({}, code)


def _calls(pattern: re.Pattern[str], code: str) -> list[tuple[int, int]]:
    """Where each call of a matching function begins and ends."""
    calls = []
    for word in _WORD.finditer(code):
        if pattern.fullmatch(word[0]):
            end, depth = word.end(), 0
            if code[end:].lstrip().startswith("("):
                for end in range(word.end() + 1, len(code) + 1):
                    depth += {"(": 1, ")": -1}.get(code[end - 1], 0)
                    if depth == 0 and code[end - 1] == ")":
                        break
            calls.append((word.start(), end))
    return calls


def _target(code: str, begin: int, end: int) -> str:
    """The variable that a call's first argument points into."""
    match = re.match(r"\w+\s*\([\s&(]*(\w+)", code[begin:end])
    return match[1] if match else ""


def _is_statement(code: str, begin: int, end: int) -> bool:
    """Whether a call stands alone, so that its value is thrown away."""
    before, after = code[:begin].rstrip(), code[end:].lstrip()
    if after[:1] not in ("", ";"):
        return False
    if before.endswith(")"):  # after a condition or (void), as against a cast
        opening, depth = len(before) - 1, 1
        while depth and opening:
            opening -= 1
            depth += {")": 1, "(": -1}.get(before[opening], 0)
        is_void = before[opening + 1 : -1].strip() == "void"
        return is_void or bool(re.search(r"\b(if|for|while)\s*$", before[:opening]))
    return bool(re.search(r"(^|[;{}]|\belse|\bdo|\bdefault\s*:|\bcase\b[^;:?]*:)$", before[-80:]))
