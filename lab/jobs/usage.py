"""How a job uses one array: what the kernel shows, held against what the user declares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lab.compiler.atomics import Atomic
from lab.compiler.footprint import Footprint, Reason
from lab.compiler.patterns import Pattern, reach_of
from lab.jobs.arguments import ArrayArgument
from lab.jobs.geometry import Geometry
from lab.memory.ranges import Ranges
from lab.records.boxes import Span, hull_of


@dataclass(frozen=True, eq=False)
class Usage:
    """How a kernel uses one array. The patterns and spans count the array's bytes.

    is_sliced: each piece of the range touches a part, and no two may write the same bytes.
    covered: what the whole launch is certain to write, so that it need not be uploaded.
    """

    argument: ArrayArgument
    footprint: Footprint | None  # None if the kernel could not be read
    atomics: Sequence[Atomic]
    reads: Sequence[Pattern]
    writes: Sequence[Pattern]
    covered: Sequence[Span]
    is_sliced: bool
    is_declared: bool = False  # its patterns are
    merge: str | None = None
    falsehood: Reason | None = None  # of its declaration
    may_have_atomics: bool = False  # so two devices' equal values may still be two changes

    @property
    def reads_across(self) -> bool:
        """Whether a piece may read what another writes."""
        if self.is_declared and self.is_sliced:
            return False
        is_both = bool(self.reads and self.writes)
        return is_both and (not self.footprint or self.footprint.reads_collide)

    @property
    def element(self) -> np.dtype[Any]:
        """The type by which copies are merged. An inferred merge follows the atomics' type."""
        return self.atomics[0].dtype if self.merge != self.argument.merge else self.argument.element

    def unsliced(self, groups: int) -> "Usage":
        """This usage as if every piece touched all that any piece touches."""
        reads, writes = (
            [Pattern.fixed(reach_of(own, groups), groups)] if own else []
            for own in (self.reads, self.writes)
        )
        return replace(self, reads=reads, writes=writes, is_sliced=False)


def usage_of(
    argument: ArrayArgument,
    footprint: Footprint | None,
    atomics: Sequence[Atomic],
    geometry: Geometry,
    trusts_declarations: bool,
) -> Usage:
    """A declaration that is certainly false is set aside, unless it is to be trusted."""
    groups, declared = geometry.groups, _declared(argument, footprint, atomics, geometry)
    if footprint is None:
        return declared
    falsehood = _falsehood(declared, footprint, groups) if argument.is_declared else None
    holds = argument.is_declared and (trusts_declarations or not falsehood)
    if holds and argument.rows:
        return replace(declared, falsehood=falsehood)
    found = replace(
        declared,
        reads=footprint.reads if argument.reads or not holds else [],
        writes=footprint.writes if argument.writes or (falsehood and not holds) else [],
        covered=declared.covered if holds and not argument.reads else footprint.covered,
        is_declared=False,
        falsehood=falsehood,
    )
    if found.writes and (argument.merge or footprint.writes_collide):
        merge = argument.merge or _merge_of(footprint, atomics, argument)
        return replace(found.unsliced(groups), merge=merge)
    if not found.writes and _all_read_all(found.reads, groups):
        return found.unsliced(groups)
    return replace(found, is_sliced=True)


def _declared(
    argument: ArrayArgument,
    footprint: Footprint | None,
    atomics: Sequence[Atomic],
    geometry: Geometry,
) -> Usage:
    """A plain array counts as declared to be read, and perhaps written, anywhere."""
    size, groups = argument.array.nbytes, geometry.groups
    pattern = Pattern.fixed((0, size), groups)
    if argument.rows:
        row, end = size // len(argument.array), geometry.rows_touched(argument)
        slope = row * (1 if argument.rows == "group" else argument.rows * geometry.group_size)
        reach, hull = row * argument.halo, (0, row * end)
        pattern = Pattern((0, groups), slope, -reach, slope + reach, hull, hull)
    return Usage(
        argument,
        footprint,
        atomics,
        reads=[pattern] * argument.reads,
        writes=[pattern] * argument.writes,
        covered=[pattern.hull] * (not argument.reads),
        is_sliced=bool(argument.rows),
        is_declared=argument.is_declared,
        merge=argument.merge,
    )


def _all_read_all(reads: Sequence[Pattern], groups: int) -> bool:
    """Whether one pattern gives every group all that any group reads."""
    for pattern in (each for each in reads if not each.slope):
        first, last = pattern.boxes(0, 1), pattern.boxes(groups - 1, groups)
        if first == last and hull_of(first) == reach_of(reads, groups):
            return True
    return False


def _merge_of(
    footprint: Footprint, atomics: Sequence[Atomic], argument: ArrayArgument
) -> str | None:
    kinds = {(each.merge, each.dtype.itemsize, each.is_signed_order) for each in atomics}
    is_uniform = len(kinds) == 1 and len({each.dtype.kind == "f" for each in atomics}) == 1
    if not (is_uniform and footprint.has_only_atomics):
        return None
    return None if argument.array.nbytes % atomics[0].dtype.itemsize else atomics[0].merge


def _falsehood(declared: Usage, footprint: Footprint, groups: int) -> Reason | None:
    argument = declared.argument
    size = argument.array.nbytes
    for found, _ in footprint.sure(0, groups):
        if found.touch.writes and not argument.writes:
            return Reason("is declared lab.In, but is written", found.line)
        if found.touch.reads and not argument.reads:
            return Reason("is declared lab.Out, but is read", found.line)
    for group in sorted({0, groups // 2, groups - 1}) if argument.rows else ():
        low, high = hull_of([*declared.reads, *declared.writes][0].boxes(group, group + 1))
        for found, certain in footprint.sure(group, group + 1):
            inside = [(max(start, 0), min(end, size)) for start, end in certain.parts]
            if any(start < end and not low <= start < end <= high for start, end in inside):
                return Reason("is touched outside its rows= and halo=", found.line)
    if argument.reads:
        return None
    written = Ranges()
    for pattern in footprint.writes:
        for box in pattern.boxes(0, groups):
            written.add(*box)
    line = None if argument.element.names else footprint.leaves_gaps
    if line or written.gaps(*declared.covered[0]):
        line = line or (footprint.why_whole.line if footprint.writes else "")
        return Reason("is declared lab.Out, but is not all written", line)
    return None
