"""What one launch of a kernel does, and what a device could do, as plain data."""

from typing import NamedTuple


class CountedAccess(NamedTuple):
    """One instruction on a global array. Distances are bytes, and None where they are unknown."""

    array: str
    line: str  # of the source, with its place
    kind: str  # "read", "write" or "atomic"
    size: int
    times: float  # that it is made, over the whole launch
    apart: float | None = None  # the usual distance between neighbouring work-items
    step: float | None = None  # and between one work-item's successive accesses
    is_scattered: bool = False  # the distances between neighbours follow no rule
    sharing: float = 1  # neighbouring work-items that make it at one address
    addresses: float = 1  # the part of the sampled accesses that went to a new address


class OperationCounts(NamedTuple):
    """flops: None if `doubt` says why they could not be counted.
    read, written: the compulsory bytes of each array.
    """

    kernel: str
    flops: float | None
    read: dict[str, int]
    written: dict[str, int]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    doubles: float = 0  # those of the flops that are in double precision
    widened: tuple[str, ...] = ()  # lines that take a float to a double, and do not say so
    accesses: tuple[CountedAccess, ...] = ()
    is_sampled: bool = False  # the work-items differ, and only some were followed
    doubt: str = ""

    @property
    def bytes(self) -> int:
        return sum(self.read.values()) + sum(self.written.values())


class Roofs(NamedTuple):
    flops: float  # a second
    doubles: float  # the same in double precision
    memory: float  # bytes a second, for as much data as the kernel has
    launch: float  # seconds that a device needs for each launch


class Resources(NamedTuple):
    """What the driver says of a built kernel."""

    local_memory: int
    private_memory: int
    largest_group: int
    group_multiple: int  # that it prefers


class Placed(NamedTuple):
    """A kernel under one device's roofs."""

    job: str
    device: str
    kind: str
    compute_units: int
    seconds: float
    counts: OperationCounts
    roofs: Roofs
    resources: Resources

    @property
    def limits(self) -> dict[str, float]:
        """The least seconds that each roof allows."""
        counts, roofs = self.counts, self.roofs
        singles = (counts.flops or 0) - counts.doubles
        compute = singles / roofs.flops + counts.doubles / roofs.doubles
        return {"memory": counts.bytes / roofs.memory, "compute": compute, "launch": roofs.launch}

    @property
    def fraction(self) -> float:
        """The fraction of its roof that it reaches. It is a lower limit if flops are unknown."""
        return max(self.limits.values()) / self.seconds

    @property
    def bound(self) -> str:
        bound = max(self.limits, key=self.limits.__getitem__)
        return "unknown" if self.counts.flops is None and self.fraction < NEAR_THE_ROOF else bound


NEAR_THE_ROOF = 0.7
