"""A kernel as the user gives it."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from lab.records.errors import LabError, listed
from lab.runtime.source import Source, read_source
from lab.runtime.traits import evident_kernel_names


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
    ) -> None:
        if not isinstance(source, str) or (source.strip().endswith(".cl") and "{" not in source):
            raise LabError("Kernel takes OpenCL C source. For a file, use Kernel.from_file(path).")
        self.source = source
        self.name = name
        self.options = options
        self.assembled = Source.assemble(source, options or "", path)
        if names := evident_kernel_names(self.assembled.text):
            self.name = self.pick_from(names)

    @classmethod
    def from_file(
        cls, path: str | PathLike[str], name: str | None = None, options: str | Sequence[str] = ""
    ) -> "Kernel":
        """The same from a .cl file. Headers are looked for beside it too."""
        file = Path(path).expanduser()
        return cls(read_source(file), name, options, path=file)

    def pick_from(self, names: Sequence[str]) -> str:
        """Which of the source's kernels is meant."""
        if not names:
            raise LabError("The source has no kernel. Declare one as `kernel void name(...)`.")
        if self.name is None and len(names) > 1:
            raise LabError(f"The source has several kernels. Give name= one of {listed(names)}.")
        if self.name is not None and self.name not in names:
            raise LabError(f"The source has no kernel {self.name!r}. It has {listed(names)}.")
        return self.name or names[0]

    def __repr__(self) -> str:
        return f"<Kernel {self.name or '(named when built)'}>"
