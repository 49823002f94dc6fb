"""A job's range: its work-groups, and the axes that it could be cut along."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from lab.compiler import long_ranges
from lab.jobs.arguments import ArrayArgument
from lab.jobs.job import Job
from lab.records.errors import LabError

_GOOD_GROUP = 256
_GOOD_CPU_GROUP, _LARGE_RANGE = 2048, 2**22  # a CPU pays for each group, if only 3%
_ENOUGH_GROUPS = 16  # along the axis, to leave something to share out


class Limits(NamedTuple):
    """What a kernel allows as a work-group on all of a run's devices."""

    required: tuple[int, ...] | None  # from reqd_work_group_size
    items: int
    per_dimension: tuple[int, ...]
    only_cpus: bool


class NDRange(NamedTuple):
    offset: tuple[int, ...]
    size: tuple[int, ...]
    local: tuple[int, ...]


@dataclass(frozen=True)
class Geometry:
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    axis: int
    is_shortened: bool = False  # as `long_ranges` has it

    @property
    def total(self) -> int:
        return self.global_size[self.axis]

    @property
    def group_size(self) -> int:
        return self.local_size[self.axis]

    @property
    def groups(self) -> int:
        """Along the axis."""
        return -(-self.total // self.group_size)

    def wave(self, compute_units: int) -> int:
        """The fewest items along the axis that give every compute unit a work-group."""
        sizes = zip(self.global_size, self.local_size, strict=True)
        groups = [-(-size // local) for size, local in sizes]
        return -(-compute_units // (prod(groups) // groups[self.axis])) * self.group_size

    def launches(self, offset: int, size: int) -> list[NDRange]:
        plain = self._launches(offset, size)
        if not self.is_shortened:
            return plain
        return [NDRange(*short) for launch in plain for short in long_ranges.shortened(*launch)]

    def _launches(self, offset: int, size: int) -> list[NDRange]:
        """One launch, and more for any remainder where the groups do not divide the range."""
        if len(self.local_size) == 1 and size % self.group_size == 0:  # the usual case, quickly
            return [NDRange((offset,), (size,), self.local_size)]
        spans = []
        for dimension, local in enumerate(self.local_size):
            is_cut = dimension == self.axis
            first, count = (offset, size) if is_cut else (0, self.global_size[dimension])
            rest = count % local
            # Groups of one cost no new compile per size, but only a 1-D remainder is that small.
            rest_local = 1 if len(self.local_size) == 1 else rest
            parts = [(first, count - rest, local), (first + count - rest, rest, rest_local)]
            spans.append([part for part in parts if part[1]])
        return [NDRange(*zip(*box, strict=True)) for box in product(*spans)]

    def rows_touched(self, argument: ArrayArgument) -> int:
        """How many of an array's rows its declaration lets the whole range touch."""
        length = len(argument.array)
        if argument.rows is None:
            return length
        end = self.groups if argument.rows == "group" else argument.rows * self.total
        return min(end + argument.halo, length)


def plan_geometries(
    job: Job, arguments: Sequence[ArrayArgument], limits: Limits, whole_groups: bool
) -> list[Geometry]:
    """One for each axis that the range could be cut along, the likeliest first."""
    sizes, local = job.global_size, _given_local_size(job, limits)
    groups = [size // (local[d] if local else 1) for d, size in enumerate(sizes)]
    # The last is the slowest-varying in most kernels, so its pieces are compact.
    axes = sorted(range(len(sizes)), key=lambda d: (-min(groups[d], 4 * _ENOUGH_GROUPS), -d))
    is_shortened = long_ranges.can_be_shortened(sizes) and not job.kernel.runs_whole
    geometries = [
        Geometry(
            sizes, local or _chosen_local_size(sizes, d, limits, whole_groups), d, is_shortened
        )
        for d in (axes if job.axis is None else [job.axis])
        if job.axis is not None or d == axes[0] or groups[d] > 1
    ]
    first = geometries[0]  # the only one, if any array has rows
    # With no local size to go by, the range may have been padded to any usual one.
    padding = max(first.group_size, 1 if local else gcd(first.total, _GOOD_GROUP))
    for argument in arguments:
        _check_length(argument, first, padding if padding < first.total else first.group_size)
    return geometries


def _given_local_size(job: Job, limits: Limits) -> tuple[int, ...] | None:
    local, dimensions = job.local_size, len(job.global_size)
    if limits.required:
        if (*(local or limits.required[:dimensions]), 1, 1)[:3] != limits.required:
            raise LabError(
                f"The kernel has reqd_work_group_size{limits.required}, which local_size={local} "
                f"in {dimensions} dimension(s) does not match. Give that size, or none."
            )
        local = limits.required[:dimensions]
    if local is None:
        return None
    too_wide = any(size > most for size, most in zip(local, limits.per_dimension, strict=False))
    if too_wide or prod(local) > limits.items:
        raise LabError(
            f"local_size {local} is too large: these devices run this kernel with at most "
            f"{limits.items} work-items in a group, and {limits.per_dimension} by dimension."
        )
    padded = tuple(-(-size // n) * n for size, n in zip(job.global_size, local, strict=True))
    if padded != job.global_size:
        raise LabError(
            f"global_size {job.global_size} is not a multiple of the local size {local}. "
            f"Pad it to {padded} and guard the kernel with `if (i < n)`, or give no local_size."
        )
    return local


def _chosen_local_size(
    sizes: tuple[int, ...], axis: int, limits: Limits, whole_groups: bool
) -> tuple[int, ...]:
    is_long_row = limits.only_cpus and not whole_groups and sizes[0] >= _LARGE_RANGE
    room = min(_GOOD_CPU_GROUP if is_long_row else _GOOD_GROUP, limits.items)
    local = []
    for dimension, size in enumerate(sizes):
        most = min(room, limits.per_dimension[dimension], size)
        if dimension == axis:
            most = min(most, max(1, size // _ENOUGH_GROUPS))
        divisor = next(n for n in range(most, 0, -1) if size % n == 0)
        power_of_two = 1 << (most.bit_length() - 1)
        if whole_groups:  # reductions assume a power of two, so one is preferred if it will do
            chosen = gcd(size, power_of_two) if gcd(size, power_of_two) >= 16 else divisor
        else:
            chosen = size if size == most else power_of_two
        local.append(chosen)
        room //= chosen
    return tuple(local)


def _check_length(argument: ArrayArgument, geometry: Geometry, padding: int) -> None:
    if argument.rows is None:
        return
    if argument.rows == "group":
        needed, slack = geometry.groups, 1
    else:
        needed, slack = argument.rows * geometry.total, argument.rows * padding
    if len(argument.array) <= needed - slack:
        raise LabError(
            f"Argument {argument.name!r} has {len(argument.array)} rows, but "
            f"rows={argument.rows!r} over {geometry.total} work-items in groups of "
            f"{geometry.group_size} needs {needed}. Check rows, global_size and axis."
        )
