"""The source of each program that a capture has seen built."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from lab.compiler.source import Source
from lab.records.errors import LabError
from lab.records.files import internal_source
from lab.records.trace import Sources

_NO_SOURCE = (
    "it has no source: its program is a binary, or was built before the capture began and the "
    "driver has not kept the text"
)


class Unit(NamedTuple):
    """One text that was compiled. It is empty for a binary."""

    text: str
    options: str
    folder: str  # the working directory, from which headers were looked for
    headers: Mapping[str, str] = {}  # those that were given as programs


class Built:
    """A program: one unit, or several that were linked."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self.units = units

    @cached_property
    def source(self) -> Source | str:
        """The source, or a sentence that says why there is none. Headers are read at first use."""
        if not self.units or not all(unit.text for unit in self.units):
            return _NO_SOURCE
        if any(internal_source("prelude") in unit.text for unit in self.units):
            return "it is a chunk of a job that the lab ran. Use that job"
        several = len(self.units) > 1
        try:
            parts = [
                Source.assemble(
                    text, options, None, Path(folder), headers, f"<source{f' {n}' * several}>"
                )
                for n, (text, options, folder, headers) in enumerate(self.units, 1)
            ]
        except LabError as error:
            return f"its source cannot be read ({error})"
        files = dict(file for part in parts for file in part.files)
        return Source("".join(part.text for part in parts), parts[0].options, tuple(files.items()))


class Programs:
    """The programs that were built, by their addresses. A later one may take over an address."""

    def __init__(self) -> None:
        self.by_address: dict[object, Built] = {}
        self.by_kernel: dict[str, Built] = {}

    def add(self, address: object, units: Sequence[Unit], names: str) -> None:
        """`names` are its kernels', as a driver gives them."""
        built = self.by_address[address] = Built(units)
        self.by_kernel |= dict.fromkeys(kernels_in(names), built)

    @property
    def sources(self) -> Sources:
        built = dict.fromkeys([*self.by_address.values(), *self.by_kernel.values()])
        return [tuple(("<source>", unit.text) for unit in each.units) for each in built]

    def units_of(self, addresses: Sequence[object]) -> list[Unit]:
        unknown = Built([Unit("", "", os.curdir)])
        return [unit for each in addresses for unit in self.by_address.get(each, unknown).units]


def kernels_in(names: str) -> list[str]:
    return re.findall(r"[^;]+", names)
