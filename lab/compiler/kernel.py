"""A kernel as the user gives it."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from lab.compiler.preprocessor import evident_kernel_names, without_line_directives
from lab.compiler.programs import build_binary
from lab.compiler.rewriting import with_copies
from lab.compiler.source import SPIRV_MAGIC, Source, read_header, read_source
from lab.devices import selectors
from lab.records.errors import LabError, listed, trying_to
from lab.records.files import replacing
from lab.records.names import demangled
from lab.records.units import whole_number


class Kernel:
    """One kernel of an OpenCL C source, unmodified.

    `name` may be left out if the source has only one. `options` are as for the compiler, -D and -I
    included. Headers are read now: make a new Kernel after editing one.
    """

    def __init__(
        self,
        source: str,
        name: str | None = None,
        options: str | Sequence[str] = "",
        *,
        path: Path | None = None,
        encoding: str | None = None,
    ) -> None:
        if not isinstance(source, str) or (source.strip().endswith(".cl") and "{" not in source):
            raise LabError("Kernel takes OpenCL C source. For a file, use Kernel.from_file(path).")
        self.source = source
        self.name = name
        self.options = options
        self._path, self._read = path, partial(read_header, encoding=encoding)
        self.assembled = Source.assemble(source, options or "", path, read=self._read)
        if names := evident_kernel_names(self.assembled.text):
            self.name = self.pick_from(names)

    @classmethod
    def from_file(
        cls,
        path: str | PathLike[str],
        name: str | None = None,
        options: str | Sequence[str] = "",
        encoding: str | None = None,
    ) -> "Kernel":
        """Read a kernel from a .cl file, or from SPIR-V. Headers are also looked for beside it.

        encoding: of the file and its headers, such as "shift_jis". By default it is UTF-8.
        """
        file = Path(path).expanduser()
        with trying_to("read", file), file.open("rb") as opened:
            if opened.read(len(SPIRV_MAGIC)) == SPIRV_MAGIC:
                flags = tuple(options.split() if isinstance(options, str) else options)
                return cls.of(Source("", flags, ((str(file), ""),), file.read_bytes()), name)
        return cls(read_source(file, encoding), name, options, path=file, encoding=encoding)

    @classmethod
    def from_binary(cls, path: str | PathLike[str], name: str | None = None) -> "Kernel":
        """A kernel of a built program. It runs whole, on the device that it was built for."""
        with trying_to("read", path):
            binary = Path(path).expanduser().read_bytes()
        if not binary:
            raise LabError(f"{path} is empty, and so no built program.")
        return cls.of(Source("", (), ((str(path), ""),), binary), name)

    @classmethod
    def of(cls, assembled: Source, name: str | None) -> "Kernel":
        """A kernel of a source whose headers and macros have been written into it already."""
        kernel = cls("", name)
        kernel.source, kernel.options, kernel.assembled = (
            assembled.text,
            assembled.options,
            assembled,
        )
        return kernel

    @property
    def title(self) -> str:
        """Its name as its author wrote it, for messages."""
        return demangled(self.name or "kernel")

    @property
    def runs_whole(self) -> bool:
        """A binary cannot be read or given the prelude, and a kernel's children must not be."""
        source = self.assembled
        return (bool(source.binary) and not source.is_spirv) or source.enqueues

    def defining(self, macros: Mapping[str, object]) -> "Kernel":
        """The same kernel with other values for some macros. None leaves one undefined."""
        if not macros:
            return self
        if self.assembled.binary:
            raise LabError("A binary has been built already, so its macros cannot change.")
        values = {k: int(v) if isinstance(v, bool | np.bool) else v for k, v in macros.items()}
        options = [f"-U{k}" if v is None else f"-D{k}={v}" for k, v in values.items()]
        kernel = copy(self)
        kernel.assembled = self.assembled.defining(options)
        if isinstance(self.options, str):
            words = (each.replace('"', '\\"') for each in options)
            quoted = (f'"{word}"' if re.search(r"\s", word) else word for word in words)
            kernel.options = " ".join([self.options, *quoted]).lstrip()
        else:
            kernel.options = [*(self.options or ()), *options]
        texts = "".join(dict(self.assembled.files).values())
        if self.source != self.assembled.text and re.search(r"#\s*include\s+\w", texts):
            # One of the macros may name a header.
            kernel.assembled = Source.assemble(
                self.source, kernel.options, self._path, read=self._read
            )
        return kernel

    def replicated(self, count: int) -> str:
        """Self-contained source for an offline compiler, with kernels name_copy0 and so on."""
        if self.name is None or self.assembled.binary:
            raise LabError("Replicas need the kernel's source and its name.")
        count = whole_number(count, "count", least=1)
        text = with_copies(self.assembled.text, self.name, count, keep_original=False)
        return re.sub(r"\n{3,}", "\n\n", without_line_directives(text)).lstrip()

    def save_binary(self, path: str | PathLike[str], devices: object) -> None:
        """Build it for one device, or for replicas such as "gpu*10", and write the program."""
        chosen = selectors.devices(devices)
        if len(chosen.physical) > 1:
            raise LabError("A binary is for one device. Choose one, or replicas of one: 'gpu*10'.")
        count = chosen[0].replicas
        text = self.replicated(count) if count else self.assembled.text
        binary = build_binary(chosen[0].handle, text, self.assembled)
        with replacing(Path(path).expanduser()) as draft:
            draft.write_bytes(binary)

    def pick_from(self, names: Sequence[str]) -> str:
        """Which of the source's kernels is meant."""
        if self.assembled.binary and self.name not in names:  # replicas go by their original's name
            names = list(dict.fromkeys(re.sub(r"_copy\d+$", "", name) for name in names))
        if not names:
            raise LabError("The source has no kernel. Declare one as `kernel void name(...)`.")
        if self.name is None and len(names) > 1:
            known = listed(dict.fromkeys(map(demangled, names)))
            raise LabError(f"The source has several kernels. Give name= one of {known}.")
        if self.name is None or self.name in names:
            return self.name or names[0]
        meant = [name for name in names if demangled(name) == self.name]
        if len(meant) != 1:
            known = listed(meant or dict.fromkeys(map(demangled, names)))
            how_many = "several kernels called" if meant else "no kernel"
            raise LabError(f"The source has {how_many} {self.name!r}. It has {known}.")
        return meant[0]

    def __repr__(self) -> str:
        return f"<Kernel {self.title if self.name else '(named when built)'}>"
