"""What each program that a capture has seen was built from, and what its kernels are called."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from lab.compiler.preprocessor import written_kernel_names
from lab.compiler.source import SPIRV_MAGIC, Source, read_header
from lab.records.errors import LabError
from lab.records.files import internal_source
from lab.records.names import demangled, numbered
from lab.records.trace import Sources

_NO_SOURCE = (
    "it has no source: its program is a binary, or was built before the capture began and the "
    "driver has not kept the text"
)


class Unit(NamedTuple):
    """One text that was compiled. It is empty for a binary.

    folder: the working directory, from which headers were looked for.
    headers: those that were given as programs, by name.
    files: the other headers, by path, as they were when it was compiled.
    problem: why those are not known, if they are not.
    """

    text: str
    options: str = ""
    folder: str = ""
    headers: Mapping[str, str] = {}
    files: Mapping[str, str] = {}
    problem: str = ""

    def with_files(self, read: Callable[[Path], str | None] = read_header) -> "Unit":
        files = {}

        def keep(path: Path) -> str | None:
            if (text := read(path)) is not None:
                files[str(path)] = text
            return text

        try:
            if "include" in self.text:
                self._assembled("<source>", keep)
        except LabError as error:
            return self._replace(problem=str(error))
        return self._replace(files=files)

    def as_read_by(self, driver: str) -> "Unit":
        """NVIDIA takes the quotes off a character in the options, where others leave them."""
        unquoted = re.sub(r"'(\w)'", r"\1", self.options)
        return self._replace(options=unquoted) if driver == "NVIDIA" else self

    def source(self, name: str) -> Source:
        if self.problem:
            raise LabError(self.problem)
        return self._assembled(name, lambda path: self.files.get(str(path)))

    def _assembled(self, name: str, read: Callable[[Path], str | None]) -> Source:
        folder = Path(self.folder)
        return Source.assemble(self.text, self.options, None, folder, self.headers, name, read)


class Built:
    """A program on one device: one unit, or several that were linked.

    code: its binary or its SPIR-V, which is all there is if a unit has no text.
    """

    def __init__(self, units: Sequence[Unit], code: bytes = b"", device: str = "") -> None:
        self.units, self._code, self._device = units, code, device
        self._sources: dict[str, Source | str] = {}

    @property
    def has_source(self) -> bool:
        return bool(self.units) and all(unit.text for unit in self.units)

    @cached_property
    def identity(self) -> int:
        """Equal for programs that were built from the same."""
        if not self.has_source:
            return hash(self._code)
        parts = ((u.text, u.options, *u.headers.values(), *u.files.values()) for u in self.units)
        return hash(tuple(parts))

    def source_of(self, kernel: str) -> Source | str:
        """The source, or a sentence that says why there is none."""
        key = kernel if len(self.units) > 1 else ""
        if key not in self._sources:
            try:
                self._sources[key] = self._source_of(kernel)
            except LabError as error:
                self._sources[key] = f"its source cannot be read ({error})"
        return self._sources[key]

    def _source_of(self, kernel: str) -> Source | str:
        if not self.has_source:
            if not self._code:
                return _NO_SOURCE
            if not self._code.startswith(SPIRV_MAGIC):
                return Source("", (), (("<binary>", ""),), self._code, self._device)
            options = tuple(word for unit in self.units for word in unit.options.split())
            return Source("", options, (("<SPIR-V>", ""),), self._code)
        if any(internal_source("prelude") in unit.text for unit in self.units):
            return "it is a chunk of a job that the lab ran. Use that job"
        several = len(self.units) > 1
        parts = [u.source(f"<source{f' {n}' * several}>") for n, u in enumerate(self.units, 1)]
        parts.sort(
            key=lambda own: (kernel not in written_kernel_names(own.text), kernel not in own.text)
        )
        files = dict(file for part in parts for file in part.files)
        main, *libraries = parts
        return Source(main.text, main.options, tuple(files.items()), libraries=tuple(libraries))


class Programs:
    """by_name: for the name that a kernel is shown as, its program and its own name there."""

    def __init__(self) -> None:
        self.every: dict[int, Built] = {}  # by identity
        self.by_name: dict[str, tuple[Built, str]] = {}
        self._namesakes = defaultdict[str, dict[object, str]](dict)

    def name_of(self, kernel: str, built: Built) -> str:
        """Of different kernels with one name, the second to be launched is name#2, and so on."""
        known, key = self._namesakes[name := demangled(kernel)], (kernel, built.identity)
        if key not in known:
            known[key] = numbered(name, len(known) + 1)
            self.by_name[known[key]] = self.every.setdefault(built.identity, built), kernel
        return known[key]

    @property
    def sources(self) -> Sources:
        return [tuple(("<source>", unit.text) for unit in e.units) for e in self.every.values()]


def kernels_in(names: str) -> list[str]:
    return list(dict.fromkeys(map(demangled, re.findall(r"[^;]+", names))))
