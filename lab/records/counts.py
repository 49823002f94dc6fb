"""What one launch of a kernel does, and what a device could do, as plain data."""

from collections.abc import Iterable, Mapping
from math import inf
from typing import NamedTuple


class SourceLine(NamedTuple):
    file: str
    number: int | None  # None in a binary
    text: str

    def __str__(self) -> str:
        if self.number is None:
            return f"{self.file}, which has no source"
        return f"{self.file}, line {self.number}: {self.text}"


class Work(NamedTuple):
    """Operations over the whole launch, by kind. An operation may be of several kinds."""

    flops: float = 0
    doubles: float = 0  # those of the flops that are in double precision
    special: float = 0  # those that are divisions, roots or other mathematical functions
    roots: float = 0  # the divisions and square roots at full precision
    functions: float = 0  # the other functions at full precision
    double_functions: float = 0  # the same on doubles, which are not in `functions`
    integer: float = 0
    divisions: float = 0  # of integers, by a variable
    indexing: float = 0  # sums and products for addresses and counters; not in `integer`
    global_accesses: float = 0
    local_accesses: float = 0
    private_accesses: float = 0  # only at an index that varies, which no register can serve
    atomics: float = 0
    barriers: float = 0
    branches: float = 0  # at which work-items may part
    chain: float = 0  # that wait for each other in a long run, in float operations' latencies
    # These four are in one measure of effort, in which a special function counts as several.
    effort: float = 0
    invariant: float = 0  # spent again on what an earlier iteration has computed
    uniform: float = 0  # spent on special functions that are the same for every work-item
    idle: float = 0  # more that is lost, if neighbouring work-items wait for each other

    @classmethod
    def total(cls, parts: Iterable["Work"]) -> "Work":
        return cls(*map(sum, zip(*parts, strict=True)))


class CountedLine(NamedTuple):
    line: SourceLine
    work: Work
    unknown: frozenset[str]  # the kinds whose number a branch decides that could not be followed


class CountedAccess(NamedTuple):
    """One instruction on an array. Distances are bytes, and None where they are unknown."""

    array: str
    line: SourceLine
    kind: str  # "read", "write" or "atomic"
    size: int
    times: float  # that it is made, over the whole launch
    is_local: bool = False
    is_sum: bool = False  # it stores a loop's running result, which the next iteration loads
    is_fixed: bool = False  # it is in a loop that does not change its address
    apart: float | None = None  # the usual distance between neighbouring work-items
    step: float | None = None  # and between one work-item's successive accesses
    is_scattered: bool = False  # the distances between neighbours follow no rule
    sharing: float = 1  # neighbouring work-items that make it at one address
    addresses: float = 1  # the part of the sampled accesses that went to a new address
    conflicts: float = 1  # different words that neighbours ask of one bank of local memory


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
    integer: float = 0  # for the roofs, these two leave out what is in doubt or may be hoisted
    special: float = 0
    widened: tuple[SourceLine, ...] = ()  # they take a float to a double, and do not say so
    lines: tuple[CountedLine, ...] = ()
    accesses: tuple[CountedAccess, ...] = ()
    working: float | None = None  # the work-items that share most of the effort
    depends_on_group: bool = True  # its answer may change with the size of its work-groups
    is_sampled: bool = False  # the work-items may differ, and only some were followed
    doubt: str = ""

    @property
    def bytes(self) -> int:
        return sum(self.read.values()) + sum(self.written.values())

    def by_line(self, kind: str) -> dict[SourceLine, float]:
        """`kind` is a field of `Work`."""
        return {each.line: count for each in self.lines if (count := getattr(each.work, kind))}


class Roofs(NamedTuple):
    flops: float  # a second
    doubles: float  # the same in double precision
    memory: float  # bytes a second, for as much data as the kernel has
    launch: float  # seconds that a device needs for each launch
    integer: float = inf  # operations a second
    special: float = inf  # the same for the quickest special function
    # How many of a kind of `Work` a plain kernel does in a second. These are no limits.
    usual: Mapping[str, float] = {}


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
        return {
            "memory": counts.bytes / roofs.memory,
            "compute": compute,
            "integer": counts.integer / roofs.integer,
            "special": counts.special / roofs.special,
            "launch": roofs.launch,
        }

    @property
    def fraction(self) -> float:
        """The fraction of its roof that it reaches. It is a lower limit if flops are unknown."""
        return max(self.limits.values()) / self.seconds

    @property
    def bound(self) -> str:
        bound = max(self.limits, key=self.limits.__getitem__)
        return "unknown" if self.counts.flops is None and self.fraction < NEAR_THE_ROOF else bound


NEAR_THE_ROOF = 0.7
