"""The user's OpenCL C as one self-contained text.

Headers and -D options are written into the text here instead of being left to the driver. Drivers
trip over spaces in paths and byte-order marks in headers, and cache a build by its top file alone.
"""

import re
import shlex
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import pyopencl

from lab.compiler.preprocessor import calls, header_names, without_comments, without_line_directives
from lab.records.counts import SourceLine
from lab.records.errors import LabError, trying_to

SPIRV_MAGIC = b"\x03\x02\x23\x07"
_PYOPENCL_HEADERS = Path(pyopencl.__file__).with_name("cl")  # it adds them to every build
_INCLUDE = re.compile(r'\s*#\s*include\s*(?:("[^"]+"|<[^>]+>)|\s\w.*)')
_PRAGMA_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b", re.MULTILINE)
# In Shift-JIS, GBK and Big5, a character's second byte may be a backslash's.
_FALSE_CONTINUATION = re.compile(r"//.*[^\x00-\x7f]\\[ \t]*\n(?![ \t]*(//|\n|\Z))")
_NEXT_FLAG = re.compile(r'\s+(?=-(?:[DIU]|cl-|Werror|[wg](?:\s|$))(?:[^"()]|"[^"]*"|\(.*\))*$)')
# Quotes only group words, except for an escaped one, and those of a character in a macro's value.
_LITERAL_QUOTES = re.compile(r"""(?:\\"|(?<=\S)'(?:\\\w+|\\.|[^'"\\\s])')""")
_HIDDEN, _SHOWN = str.maketrans("\"'", "\1\2"), str.maketrans("\1\2", "\"'")
_CACHE_DEFEATER = re.compile(r"__constant int pyopencl_defeat_cache_\w+ = 0;")
_IDLE_OPTIONS = ("-I", "-cl-kernel-arg-info")  # they have no say in what is compiled
_BRANCH_END = re.compile(r"\s*#\s*(else|elif|endif)\b")


def read_header(path: Path, encoding: str | None = None) -> str | None:
    return read_source(path, encoding) if path.is_file() else None


@dataclass(frozen=True)
class Source:
    text: str  # with #line directives, so that the compiler reports the user's own lines
    options: tuple[str, ...]
    files: tuple[tuple[str, str], ...]  # the name and text of each file in it
    binary: bytes = b""  # a built program or SPIR-V, which then has no text
    device: str = ""  # the name of the one that the binary is for, if that is known
    libraries: tuple["Source", ...] = ()  # each is compiled by itself, and linked with this text

    @cached_property
    def enqueues(self) -> bool:
        """Whether its kernels launch others from the device."""
        return any(calls(e.text, "enqueue_kernel", e.options) for e in (self, *self.libraries))

    @property
    def is_spirv(self) -> bool:
        return self.binary.startswith(SPIRV_MAGIC)

    @cached_property
    def all_text(self) -> str:
        """With that of its libraries, for searching."""
        return "".join(each.text for each in (self, *self.libraries))

    @cached_property
    def digest(self) -> str:
        """Equal for the same code and options, wherever the files lie. Tunings store it."""
        code = _CACHE_DEFEATER.sub("", without_line_directives(self.text)).strip()
        options = [each for each in self.options if not each.startswith(_IDLE_OPTIONS)]
        parts = [code, *options, *(each.digest for each in self.libraries)]
        return sha256("\0".join(parts).encode(errors="replace") + self.binary).hexdigest()

    @classmethod
    def assemble(
        cls,
        text: str,
        options: str | Sequence[str],
        path: Path | None,
        folder: Path = Path(),
        headers: Mapping[str, str] = {},
        name: str = "<source>",
        read: Callable[[Path], str | None] = read_header,
    ) -> "Source":
        """`folder` is the working directory. `headers` are texts by name, which need no file.

        read: gives a header's text, or None if there is no such file.
        """
        defines, folders, others = _sort_options(options)
        search = _Search(folder, [folder / each for each in folders], headers, {}, cache(read))
        _expand(text, path or name, search, (), lines := defines)
        return cls("\n".join([*lines, ""]), others, tuple(search.files.items()))

    def preceded_by(self, code: str) -> "Source":
        """This source with some code put between the macros and the first line of each unit."""
        defines, start, rest = self.text.partition('#line 1 "')
        libraries = tuple(each.preceded_by(code) for each in self.libraries)
        return replace(self, text="".join([defines, code, start, rest]), libraries=libraries)

    def with_options(self, more: tuple[str, ...]) -> "Source":
        libraries = tuple(each.with_options(more) for each in self.libraries)
        return replace(self, options=self.options + more, libraries=libraries)

    def defining(self, options: Sequence[str]) -> "Source":
        """This source with more -D and -U options, which replace any of its own."""
        later = [f"#undef {each[2:].partition('=')[0]}\n" for each in options]
        later += [f"{line}\n" for line in _sort_options(options)[0]]
        return self.preceded_by("".join(later))

    def line(self, file: str, number: int) -> str | None:
        lines = dict(self.files).get(file, "").split("\n")
        return lines[number - 1].strip() if 0 < number <= len(lines) else None

    def quote(self, file: str, number: int) -> str:
        return str(self.locate(file, number))

    def locate(self, file: str, number: int) -> SourceLine:
        """A line and its place. Debug information may give only the end of the file's path."""
        if self.binary:
            return SourceLine(self.files[0][0], None, "")
        name = next((name for name, _ in self.files if name.endswith(file)), self.files[0][0])
        return SourceLine(name, number, self.line(name, number) or "")


def read_source(path: Path, encoding: str | None = None) -> str:
    """The text of a file.

    With no encoding, bytes that are not UTF-8 are let through, as only comments can hold them.
    """
    try:
        with trying_to("read", path):
            text = path.read_text(encoding or "utf-8-sig", "strict" if encoding else "replace")
    except (LookupError, UnicodeError) as error:
        raise LabError(f"Cannot read {path} with encoding={encoding!r}: {error}.") from error
    if "\0" in text:
        raise LabError(
            f"{path} is UTF-16 or binary, not OpenCL C source. Save it as UTF-8, or give "
            "from_file its encoding=."
        )
    if "\ufffd" in text and (swallowing := _FALSE_CONTINUATION.search(text)):
        line = text.count("\n", 0, swallowing.start()) + 1
        raise LabError(
            f"{path} is not UTF-8, and the comment on line {line} ends in a byte that looks like a "
            "backslash, which would hide the next line from the compiler. Save it as UTF-8, or "
            "give from_file its encoding, such as encoding='shift_jis'."
        )
    return text


class _Search(NamedTuple):
    """Where headers are looked for, and the files that have been read."""

    working: Path
    folders: list[Path]
    headers: Mapping[str, str]
    files: dict[str, str]
    read_file: Callable[[Path], str | None]

    def find(self, spelled: str, beside: Path | str) -> Path | str | None:
        """The file, or the name of one of the headers, for "name" or <name>."""
        if (header := spelled[1:-1]) in self.headers:
            return header
        near, usual = beside.parent if isinstance(beside, Path) else self.working, self.folders
        folders = [near, *usual] if spelled[0] == '"' else usual
        paths = (folder / header for folder in (*folders, _PYOPENCL_HEADERS, near))
        return next((p for p in map(Path.resolve, paths) if self.read_file(p) is not None), None)

    def read(self, header: Path | str) -> str:
        return (self.read_file(header) if isinstance(header, Path) else self.headers[header]) or ""


def _expand(
    text: str, path: Path | str, search: _Search, parents: tuple[Path | str, ...], lines: list[str]
) -> None:
    """Add a file's lines to `lines`, with those of its headers in their places."""
    name = (path.as_posix() if isinstance(path, Path) else path).replace('"', "'")
    files = search.files
    text = files[name] = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    code = without_comments(text)
    guard = f"LAB_INCLUDED_{list(files).index(name)}" if _PRAGMA_ONCE.search(code) else None
    if guard:
        lines += [f"#ifndef {guard}", f"#define {guard}"]
    lines.append(f'#line 1 "{name}"')

    parents = (*parents, path.resolve() if isinstance(path, Path) else path)
    for number, (line, bare) in enumerate(zip(text.split("\n"), code.split("\n"), strict=True), 1):
        include, headers = _INCLUDE.match(bare), []
        if include:
            names = {include[1]} if include[1] else header_names("\n".join([*lines, bare]))
            headers = [search.find(each, path) for each in sorted(names)]
        if include and len(headers) == 1 and (header := headers[0]):
            if header not in parents:
                _expand(search.read(header), header, search, parents, lines)
            # The rest of the line stays, since a comment may open there.
            lines += [f'#line {number} "{name}"', line.replace(include[0].strip(), "", 1)]
            continue
        if len(headers) > 1:  # the driver chooses, and its cache must still notice an edit
            digest = zlib.crc32("".join(map(search.read, filter(None, headers))).encode())
            lines += [f"typedef int lab_headers_{digest};", f'#line {number} "{name}"']
        lines.append(_PRAGMA_ONCE.sub("", line))
        if len(files) > 1 and _BRANCH_END.match(bare) and not _continues(line):
            lines.append(f'#line {number + 1} "{name}"')  # a skipped branch skips its #line too
    if guard:
        lines.append("#endif")


def _continues(line: str) -> bool:
    return line.endswith("\\") or line.rfind("/*") > line.rfind("*/")


def _sort_options(options: str | Sequence[str]) -> tuple[list[str], list[Path], tuple[str, ...]]:
    """Build options as #define lines, include folders, and what is left for the compiler."""
    defines, folders, others = list[str](), [], []
    for flag, *rest in _group_by_flag(options):
        value = " ".join([flag[2:], *rest]).strip()
        if flag.startswith("-D"):
            macro, equals, body = value.partition("=")
            name = macro.partition("(")[0]
            if any(re.match(rf"#define {re.escape(name)}\b", line) for line in defines):
                defines.append(f"#undef {name}")  # the later one wins
            defines.append(f"#define {macro} {body if equals else 1}")
        elif flag.startswith("-U"):
            defines.append(f"#undef {value}")
        elif flag.startswith("-I"):
            value = value[1:-1] if value[:1] == value[-1:] == '"' else value
            folders.append(Path(value))
            if not re.search(r"\s", value):
                others.append(f"-I{value}")  # for an #include whose name is a macro
        else:
            others += [flag, *rest]
    return defines, folders, tuple(others)


def _hidden_quotes(found: re.Match[str]) -> str:
    return found[0].removeprefix("\\").translate(_HIDDEN)


def _group_by_flag(options: str | Sequence[str]) -> list[list[str]]:
    if isinstance(options, str):
        lexer = shlex.shlex(_LITERAL_QUOTES.sub(_hidden_quotes, options), posix=True)
        lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""  # C:\ is a path
        try:
            options = [word.translate(_SHOWN) for word in lexer]
        except ValueError as error:
            raise LabError(f"Cannot read the build options {options!r}: {error}.") from error
    else:  # as in pyopencl, an item may hold several flags; but also a path or value with spaces
        options = [part for item in options for part in _NEXT_FLAG.split(item.strip()) if part]
    groups: list[list[str]] = []
    for word in options:
        if word.startswith("-") or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups
