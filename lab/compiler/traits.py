"""What a kernel does that matters for splitting it, read from its text."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from lab.compiler.atomics import WORTH_EXPANDING, Atomic, find_atomics
from lab.compiler.c_text import ATTRIBUTE, DIRECTIVE, code_of, macros_of, reach

_KERNEL = re.compile(r"\b(?:__)?kernel\s+void\s+(\w+)\s*\(")
_OPAQUE = re.compile(r"##|^[ \t]*#[ \t]*include", re.MULTILINE)
_RANGE = re.compile(r"\bget_(?:global_size|num_groups|global_linear_id)\b")
_GROUP = re.compile(
    r"\b(?:get_(?:local|group|enqueued|sub_group|max_sub_group|num)_\w+|barrier|(?:__)?local"
    r"|\w*(?:work|sub)_group_\w+|asm|__asm__)\b"
)
_PROGRAM_VARIABLE = re.compile(
    r"\s*(?:static\s+|volatile\s+)*(?:__)?global\s+(?!const\b)[\w\s]+?\b(\w+)\s*[\[=;]"
)
_VECTOR = re.compile(r"\bu?(char|short|half|int|float|long|double)(2|3|4|8|16)\b")
_BYTES = {"char": 1, "short": 2, "half": 2, "int": 4, "float": 4, "long": 8, "double": 8}


@dataclass(frozen=True)
class Traits:
    asks_about_group: bool  # so its work-groups must be whole and all of one size
    atomics: tuple[Atomic, ...]  # on global memory
    program_variables: tuple[str, ...]  # writable, in global memory, and no argument
    alignment: int  # bytes that its widest vector type needs

    @property
    def takes_tickets(self) -> bool:
        return any(atomic.is_ticket for atomic in self.atomics)

    def atomics_on(self, parameters: Collection[str]) -> list[Atomic]:
        """Those that may touch an array that is passed as these parameters."""
        return [atomic for atomic in self.atomics if atomic.parameter in (None, *parameters)]


UNREADABLE = Traits(True, (), (), 128)  # the worst that a binary might need


def asks_about_range(text: str) -> bool:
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
    macros = {macro.name for macro in macros_of(code)}
    certain = (
        len(names) == len(re.findall(r"\b(?:__)?kernel\b", code)) > 0
        and not re.search(r"^[ \t]*#[ \t]*(if|include|define.*kernel\b)", code, re.MULTILINE)
        and macros.isdisjoint(names)
    )
    return list(dict.fromkeys(names)) if certain else None


def scan(text: str, kernel: str) -> Traits:
    code = code_of(text)
    reached = reach(code, kernel, WORTH_EXPANDING)
    whole, functions = reached.text, "\n".join(reached.functions.values())
    includes = "\n".join(line for line in DIRECTIVE.findall(code) if "include" in line)
    widths = [_BYTES[base] * (4 if n == "3" else int(n)) for base, n in _VECTOR.findall(whole)]
    variables = [
        match[1] for each in reached.declarations if (match := _PROGRAM_VARIABLE.match(each))
    ]
    return Traits(
        asks_about_group=bool(_GROUP.search(whole) or _OPAQUE.search(f"{whole}\n{includes}")),
        atomics=tuple(find_atomics(reached, kernel)),
        program_variables=tuple(v for v in variables if re.search(rf"\b{v}\b", functions)),
        alignment=128 if re.search(r"\baligned\b", whole) else max(widths, default=1),
    )
