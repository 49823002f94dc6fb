"""A job's range: its work-groups, and the axes that it could be cut along."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from lab.binding.arguments import ArrayArgument
from lab.compiler import rewriting
from lab.compiler.rewriting import NDRange
from lab.devices.discovery import Device
from lab.jobs.job import Job
from lab.records.errors import LabError
from lab.records.units import counted

_GPU_UNIT_ITEMS = 2048  # that a compute unit works on at once, to hide their latencies
_GOOD_GROUP = 256
_LATER_VERSIONS = ("-cl-std=CL2", "-cl-std=CL3", "-cl-std=CLC++")
_GOOD_CPU_GROUP, _LARGE_RANGE = 2048, 2**22  # a CPU pays for each group, if only 3%
_ENOUGH_GROUPS = 16  # along the axis, to leave something to share out


class Limits(NamedTuple):
    """What a kernel allows as a work-group on all of a run's devices."""

    required: tuple[int, ...] | None  # from reqd_work_group_size
    items: int
    per_dimension: tuple[int, ...]
    only_cpus: bool
    takes_uneven: bool  # the last groups of a range may be smaller

    @classmethod
    def of(cls, each: Sequence["Limits"]) -> "Limits":
        """The limits of several devices together."""
        required, items, sides, are_cpus, uneven = zip(*each, strict=True)
        narrowest = tuple(map(min, zip(*sides, strict=False)))
        demanded = max(filter(None, required), default=None)
        return cls(demanded, min(items), narrowest, all(are_cpus), all(uneven))


class Asks(NamedTuple):
    """What a kernel may ask about, and so must find as in one whole launch."""

    group: bool
    range: bool


@dataclass(frozen=True)
class Geometry:
    """tells_size: each launch must tell the kernel the size of the whole range.
    is_uneven: the driver itself makes the last groups smaller.
    """

    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    axis: int
    launches_as: rewriting.Style = "plain"
    tells_size: bool = False
    is_uneven: bool = False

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

    def fill(self, device: Device) -> int:
        """The fewest items along the axis that keep all of a device busy."""
        sizes = zip(self.global_size, self.local_size, strict=True)
        across = prod(-(-size // local) for size, local in sizes) // self.groups
        # A GPU's unit holds 32 groups at most, however small they are.
        resident = min(max(_GPU_UNIT_ITEMS // prod(self.local_size), 1), 32)
        groups = device.compute_units * (resident if device.kind == "gpu" else 1)
        return -(-groups // across) * self.group_size

    def launches(self, offset: int, size: int) -> list[NDRange]:
        plain = self._launches(offset, size)
        if self.launches_as == "long":
            return [short for launch in plain for short in rewriting.shortened(launch)]
        if self.launches_as == "described":
            # A whole launch is described too, or PoCL would compile once more for its zero offset.
            axis = self.axis if self.tells_size else None
            return [rewriting.described(launch, axis, self.total) for launch in plain]
        return plain

    def _launches(self, offset: int, size: int) -> list[NDRange]:
        """One launch, and more for any remainder where the groups do not divide the range."""
        if len(self.local_size) == 1 and size % self.group_size == 0:  # the usual case, quickly
            return [NDRange((offset,), (size,), self.local_size)]
        spans = []
        for dimension, local in enumerate(self.local_size):
            is_cut = dimension == self.axis
            first, count = (offset, size) if is_cut else (0, self.global_size[dimension])
            rest = 0 if self.is_uneven else count % local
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


def style_of(job: Job) -> rewriting.Style | None:
    """None if it gets no prelude."""
    source = job.kernel.assembled
    if source.binary or source.enqueues:
        return None
    return rewriting.launch_style(source.all_text, job.global_size)


def has_uneven_groups(job: Job) -> bool:
    """Whether its groups do not divide its range, in a version of OpenCL C that allows that."""
    source = job.kernel.assembled
    if not any(
        size % own for size, own in zip(job.global_size, job.local_size or (), strict=False)
    ):
        return False
    is_new = source.binary or any(each.startswith(_LATER_VERSIONS) for each in source.options)
    return bool(is_new) and "-cl-uniform-work-group-size" not in source.options


def plan_geometries(
    job: Job, arguments: Sequence[ArrayArgument], limits: Limits, asks: Asks
) -> list[Geometry]:
    """One for each axis that the range could be cut along, the likeliest first."""
    sizes, local = job.global_size, _given_local_size(job, limits, asks)
    is_uneven = bool(local) and has_uneven_groups(job)
    groups = [size // (local[d] if local else 1) for d, size in enumerate(sizes)]
    # The last is the slowest-varying in most kernels, so its pieces are compact.
    axes = sorted(range(len(sizes)), key=lambda d: (-min(groups[d], 4 * _ENOUGH_GROUPS), -d))
    way = style_of(job) or "plain"
    if way == "described" and max(sizes[1:], default=0) << rewriting.CODE_BITS >= rewriting.LONG:
        axes = [0]  # the offset of another would not fit beside the code
    launching = way, asks.range, is_uneven
    geometries = [
        Geometry(sizes, local or _chosen_local_size(sizes, d, limits, asks), d, *launching)
        for d in (axes if job.axis is None else [job.axis])
        if job.axis is not None or d == axes[0] or groups[d] > 1
    ]
    first = geometries[0]  # the only one, if any array has rows
    # With no local size to go by, the range may have been padded to any usual one.
    padding = max(first.group_size, 1 if local else gcd(first.total, _GOOD_GROUP))
    for argument in arguments:
        _check_length(argument, first, padding if padding < first.total else first.group_size)
    return geometries


def _given_local_size(job: Job, limits: Limits, asks: Asks) -> tuple[int, ...] | None:
    local, dimensions = job.local_size, len(job.global_size)
    if has_uneven_groups(job) and not limits.takes_uneven:
        if not (asks.group or limits.required):
            return None  # the kernel cannot tell
        raise LabError(
            f"The local size {local} does not divide global_size {job.global_size}, and the "
            "kernel depends on its groups. Choose devices that have non-uniform work-groups."
        )
    if limits.required:
        if (*(local or limits.required[:dimensions]), 1, 1)[:3] != limits.required:
            raise LabError(
                f"The kernel has reqd_work_group_size{limits.required}, which local_size={local} "
                f"in {counted(dimensions, 'dimension')} does not match. Give that size, or none."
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
    if padded != job.global_size and not has_uneven_groups(job):
        raise LabError(
            f"global_size {job.global_size} is not a multiple of the local size {local}. "
            f"Pad it to {padded} and guard the kernel with `if (i < n)`, or give no local_size."
        )
    return local


def _chosen_local_size(
    sizes: tuple[int, ...], axis: int, limits: Limits, asks: Asks
) -> tuple[int, ...]:
    is_long_row = limits.only_cpus and not asks.group and sizes[0] >= _LARGE_RANGE
    room = min(_GOOD_CPU_GROUP if is_long_row else _GOOD_GROUP, limits.items)
    local = []
    for dimension, size in enumerate(sizes):
        most = min(room, limits.per_dimension[dimension], size)
        if dimension == axis:
            most = min(most, max(1, size // _ENOUGH_GROUPS))
        power_of_two = 1 << (most.bit_length() - 1)
        # A launch for a remainder can be told the range's size only along the axis.
        if asks.group or (asks.range and dimension != axis):
            # Reductions assume a power of two, so one is preferred if it will do.
            if (chosen := gcd(size, power_of_two)) < 16:
                chosen = next(n for n in range(most, 0, -1) if size % n == 0)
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
