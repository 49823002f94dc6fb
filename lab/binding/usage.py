"""How a job uses one array: what the kernel shows, held against what the user declares."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from math import gcd, lcm
from typing import Any

import numpy as np

from lab.binding.arguments import ArrayArgument
from lab.binding.geometry import Geometry
from lab.compiler import budget
from lab.compiler.evaluator import Invocation
from lab.compiler.footprint import ArrayCut, Footprint, Overrun, Reason, footprint_of
from lab.compiler.operations import Atomic
from lab.compiler.patterns import Interval, Pattern, reach_of
from lab.compiler.reading import ParsedKernel
from lab.compiler.signature import Parameter
from lab.devices.guard import holding
from lab.records.boxes import Box, Ranges, hull_of

_PIECES = 16  # of the range, for comparing axes
_MERGE_COST, _ROW_COST = 3, 256  # as bytes moved, for each byte merged and each row of a rectangle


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
    covered: Sequence[Interval]
    is_sliced: bool
    is_declared: bool = False  # its patterns are
    merge: str | None = None
    false_declaration: Reason | None = None  # why its declaration is certainly false
    may_have_atomics: bool = False  # so two devices' equal values may still be two changes
    overruns: Sequence[Overrun] = ()

    @property
    def reads_across(self) -> bool:
        """Whether a piece may read what another writes."""
        if self.is_declared and self.is_sliced:
            return False
        is_both = bool(self.reads and self.writes)
        return is_both and (not self.footprint or self.footprint.reads_collide)

    @property
    def element(self) -> np.dtype[Any]:
        """The type by which copies are merged: the atomics', if that is not the array's own."""
        own, atomic = self.argument.element, self.atomics[0].dtype if self.atomics else None
        is_wider = atomic is not None and self.merge and atomic.itemsize > own.itemsize
        return (
            atomic
            if atomic is not None and (is_wider or self.merge != self.argument.merge)
            else own
        )

    def unsliced(self, groups: int) -> "Usage":
        """This usage as if every piece touched all that any piece touches."""
        reads, writes = (
            [Pattern.fixed(reach_of(own, groups), groups)] if own else []
            for own in (self.reads, self.writes)
        )
        return replace(self, reads=reads, writes=writes, is_sliced=False)


def lay_out(
    readings: Sequence[ParsedKernel],
    parameters: Sequence[Parameter],
    arguments: Sequence[ArrayArgument],
    geometries: Sequence[Geometry],
    scalars: Mapping[int, bytes],
    trusts_declarations: bool,
) -> tuple[Geometry, list[Usage], set[int]]:
    """The first of the geometries that moves the fewest bytes, each array's use in it, and the
    positions of the scalars that those depend on.

    readings: one for each way in which the devices compile the kernel, or none if it is unreadable.
    """
    options, deciding = [], set[int]()
    with ExitStack() as stack:
        for reading in sorted(readings, key=id):
            stack.enter_context(holding(reading.lock))
        stack.enter_context(budget.limited())
        for geometry in geometries:
            launch = Invocation(geometry.global_size, geometry.local_size, scalars)
            solved, usages = tuple((each, each.solve(launch)) for each in readings), []
            deciding.update(*(solution.deciding for _, solution in solved))
            for argument in arguments:
                if argument.is_image:  # the lab does not follow coordinates
                    usages.append(_declared(argument, None, [], geometry))
                    continue
                atomics = [a for r in readings for i in argument.positions for a in r.atomics[i]]
                own = [parameters[position] for position in argument.positions]
                vectors = (each.size for each in own if each.size and each.scalar is not None)
                size, items = argument.array.nbytes, (argument.array, argument.element)
                unit = gcd(size, lcm(*(each.itemsize for each in items), *vectors))
                cut = geometry.axis, geometry.group_size, geometry.groups
                place = ArrayCut(argument.positions, size, unit, *cut)
                footprint = footprint_of(solved, place) if solved else None
                usages.append(_usage(argument, footprint, atomics, geometry, trusts_declarations))
            options.append((geometry, usages))
    return *(min(options, key=lambda each: _cost(*each)) if options[1:] else options[0]), deciding


def _cost(geometry: Geometry, usages: Sequence[Usage]) -> int:
    """What a piece in the middle costs to move. An axis with few groups has large pieces."""
    first, cost = geometry.groups // 2, 0.0
    count = max(geometry.groups // _PIECES, 1)
    scale = max(geometry.groups, _PIECES) / _PIECES / count  # undoes the rounding of the count
    for usage in usages:
        for pattern in (*usage.reads, *usage.writes):
            weight = _MERGE_COST if usage.writes and not usage.is_sliced else 1
            for box in pattern.boxes(first, first + count):
                rows = box.rows if box.pitch else 0
                cost += weight * box.size * (scale if pattern.slope else 1) + _ROW_COST * rows
    # Axes that differ by less than about a fifth count as equal.
    return (int(cost) ** 4).bit_length()


def _usage(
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
    false_declaration = (
        _false_declaration(declared, footprint, groups) if argument.is_declared else None
    )
    holds = argument.is_declared and (trusts_declarations or not false_declaration)
    if holds and argument.rows:
        return replace(declared, false_declaration=false_declaration)
    found = replace(
        declared,
        reads=footprint.reads if argument.reads or not holds else [],
        writes=footprint.writes if argument.writes or (false_declaration and not holds) else [],
        covered=declared.covered if holds and not argument.reads else footprint.covered,
        is_declared=False,
        false_declaration=false_declaration,
    )
    if found.writes and (argument.merge or footprint.writes_collide):
        merge = argument.merge or _merge_of(footprint, atomics)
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
        may_have_atomics=bool(atomics),
        overruns=footprint.overruns if footprint else (),
    )


def _all_read_all(reads: Sequence[Pattern], groups: int) -> bool:
    """Whether one pattern gives every group all that any group reads."""
    for pattern in (each for each in reads if not each.slope):
        first, last = pattern.boxes(0, 1), pattern.boxes(groups - 1, groups)
        if first == last and hull_of(first)[:2] == reach_of(reads, groups):
            return True
    return False


def _merge_of(footprint: Footprint, atomics: Sequence[Atomic]) -> str | None:
    kinds = {(each.merge, each.dtype.itemsize, each.is_signed_order) for each in atomics}
    is_uniform = len(kinds) == 1 and len({each.dtype.kind == "f" for each in atomics}) == 1
    if not (is_uniform and footprint.has_only_atomics):
        return None
    return atomics[0].merge


def _false_declaration(declared: Usage, footprint: Footprint, groups: int) -> Reason | None:
    argument = declared.argument
    size = argument.array.nbytes
    for found, _ in footprint.sure(0, groups):
        if found.touch.writes and not argument.writes:
            return Reason("is declared lab.In, but is written", found.line)
        if found.touch.reads and not argument.reads:
            return Reason("is declared lab.Out, but is read", found.line)
    for group in sorted({0, groups // 2, groups - 1}) if argument.rows else ():
        low, high, *_ = hull_of([*declared.reads, *declared.writes][0].boxes(group, group + 1))
        for found, certain in footprint.sure(group, group + 1):
            inside = [(max(start, 0), min(end, size)) for start, end in certain.parts]
            if any(start < end and not low <= start < end <= high for start, end in inside):
                return Reason("is touched outside its rows= and halo=", found.line)
    if argument.reads:
        return None
    written = Ranges.of(box for pattern in footprint.writes for box in pattern.boxes(0, groups))
    line = None if argument.element.names else footprint.leaves_gaps
    if line or written.gaps(Box(*declared.covered[0])):
        line = line or (footprint.why_whole.line if footprint.writes else "")
        return Reason("is declared lab.Out, but is not all written", line)
    return None
