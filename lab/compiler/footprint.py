"""All that one launch does to one array, when the range is cut along one axis."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

from lab.compiler.patterns import Interval, Pattern, any_collide, joined
from lab.compiler.reading import ParsedKernel
from lab.compiler.touches import Axis, Certain, Solution, Touch, certain_touches

_MOST_ROWS = 2**16  # of a rectangle whose rows are tracked one by one
_MOST_COMPARED = 64  # certain reads, and writes, that are held against each other


class ArrayCut(NamedTuple):
    """An array's place among the parameters, its size, and how the range is cut."""

    positions: tuple[int, ...]
    size: int
    unit: int  # the bytes that belong together, such as one element's
    dimension: int
    group_size: int
    groups: int


class Reason(NamedTuple):
    what: str
    line: str  # of the source, with its place


class Overrun(NamedTuple):
    distance: int  # bytes outside the array
    byte: int  # the farthest
    writes: bool
    line: str


class _Found(NamedTuple):
    touch: Touch
    axis: Axis
    kernel: ParsedKernel

    @property
    def line(self) -> str:
        return self.kernel.quote(self.touch.operation.instruction)


@lru_cache(maxsize=1024)
def footprint_of(solved: tuple[tuple[ParsedKernel, Solution], ...], cut: ArrayCut) -> "Footprint":
    return Footprint(solved, cut)


class Footprint:
    """There is a solution for each way in which the devices compile the kernel.

    What may happen is what any of them may do, and what is certain is what all of them do.
    """

    def __init__(self, solved: Sequence[tuple[ParsedKernel, Solution]], cut: ArrayCut) -> None:
        self._kernels, self._cut = [kernel for kernel, _ in solved], cut
        self._everything = Pattern.fixed((0, cut.size), cut.groups)
        self._found = [
            _Found(touch, solution.axis(cut.dimension, cut.group_size), kernel)
            for (kernel, solution), position in product(solved, cut.positions)
            for touch in solution.touches[position]
        ]
        self._escapes = [
            kernel.quote(kernel.escapes[position])
            for kernel, position in product(self._kernels, cut.positions)
            if position in kernel.escapes
        ]
        self._sure_by_piece: dict[Interval, list[tuple[_Found, Certain]]] = {}

    @cached_property
    def reads(self) -> list[Pattern]:
        return self._joined(lambda touch: touch.reads)

    @cached_property
    def writes(self) -> list[Pattern]:
        return self._joined(lambda touch: touch.writes)

    @cached_property
    def writes_collide(self) -> bool:
        return any_collide(self.writes)

    @cached_property
    def reads_collide(self) -> bool:
        """Whether a piece may read what another writes."""
        return any_collide(self.writes, self.reads)

    @cached_property
    def covered(self) -> list[Interval]:
        """The bytes that the whole launch is certain to write."""
        sure = self.sure(0, self._cut.groups)
        return [span for found, (span, is_dense) in sure if is_dense and found.touch.writes]

    @cached_property
    def stays_inside(self) -> bool:
        """Whether no data can take an access outside the array."""
        touches = [each.touch for each in self._found]
        reaches = ((touch, *touch.region.bounds(touch.address)) for touch in touches)
        return not self._escapes and all(
            low >= 0 and high + touch.size <= self._cut.size for touch, low, high in reaches
        )

    @cached_property
    def has_only_atomics(self) -> bool:
        return not self._escapes and all(each.touch.operation.atomic for each in self._found)

    @cached_property
    def why_whole(self) -> Reason:
        """The access that is most to blame if the array is not sliced."""
        if self._escapes:
            return Reason("its pointer goes where the lab cannot follow", self._escapes[0])
        own = [pair for pair in self._patterns if pair[0].touch.writes] or self._patterns
        found, _ = max(own, key=lambda pair: (any_collide(pair[1]), self._bytes(pair[1])))
        if found.touch.address.unknown:
            return Reason(f"its index depends on {found.touch.address.unknown}", found.line)
        verb = "write" if found.touch.writes else "read"
        return Reason(f"several work-groups may {verb} the same elements", found.line)

    @cached_property
    def crossing_read(self) -> str:
        """The line of a read that may meet another piece's write."""
        own = (f for f, each in self._patterns if f.touch.reads and any_collide(self.writes, each))
        return next((found.line for found in own), "".join(self._escapes[:1]))

    @cached_property
    def overruns(self) -> list[Overrun]:
        """The certain accesses outside the array, the farthest first."""
        found = [
            Overrun(distance, byte, each.touch.writes, each.line)
            for each, ((start, end), _) in self.sure(0, self._cut.groups)
            for distance, byte in ((-start, start), (end - self._cut.size, end - 1))
            if distance > 0
        ]
        return sorted(found, reverse=True)

    @cached_property
    def dependence(self) -> tuple[str, str] | None:
        """The lines of a write, and of another piece's read that is certain to meet it."""
        groups = self._cut.groups
        for edge in {1, groups // 2, groups - 1} - {0, groups} if self.reads_collide else ():
            sides = [
                [pair for pair in self.sure(*piece) if not pair[0].touch.operation.atomic]
                for piece in ((0, edge), (edge, groups))
            ]
            for ours, theirs in sides, sides[::-1]:
                writes = [pair for pair in ours if pair[0].touch.writes][:_MOST_COMPARED]
                reads = [pair for pair in theirs if pair[0].touch.reads][:_MOST_COMPARED]
                for (write, one), (read, other) in product(writes, reads):
                    if any(max(a, c) < min(b, d) for a, b in one.parts for c, d in other.parts):
                        return write.line, read.line
        return None

    @cached_property
    def leaves_gaps(self) -> str | None:
        """The line of the only write, if that is certain to skip some bytes."""
        writes = [each for each in self._found if each.touch.writes]
        if len(writes) == 1 and not self._escapes:
            for found, certain in self.sure(0, self._cut.groups):
                if found.touch is writes[0].touch and not certain.is_dense:
                    return found.line
        return None

    def sure(self, first: int, end: int) -> list[tuple[_Found, Certain]]:
        """What groups `first` to `end` are certain to touch."""
        if (first, end) not in self._sure_by_piece:
            ours, *others = (
                [
                    (each, sure)
                    for each in own
                    if (sure := each.touch.certain(each.axis, first, end))
                ]
                for own in self._certain
            )
            for theirs in others:
                agreed = {(each.touch.reads, each.touch.writes, sure) for each, sure in theirs}
                ours = [p for p in ours if (p[0].touch.reads, p[0].touch.writes, p[1]) in agreed]
            self._sure_by_piece[first, end] = ours
        return self._sure_by_piece[first, end]

    @cached_property
    def _certain(self) -> list[list[_Found]]:
        """The touches that are certain to happen, as a list for each solution."""
        by_solution = ([each for each in self._found if each.kernel is k] for k in self._kernels)
        return [
            [
                own[0]._replace(touch=touch)
                for touch in certain_touches([each.touch for each in own])
            ]
            for own in by_solution
        ]

    @cached_property
    def _patterns(self) -> list[tuple[_Found, list[Pattern]]]:
        return [(found, list(self._patterns_of(found))) for found in self._found]

    def _patterns_of(self, found: _Found) -> Iterator[Pattern]:
        size, unit = self._cut.size, self._cut.unit
        patterns = found.touch.patterns(found.axis)
        for pattern in [self._everything] if patterns is None else patterns:
            if pattern.rows > _MOST_ROWS or pattern.pitch % unit:
                pattern = pattern.unstrided()
            if found.touch.writes and pattern.slope % unit:  # two groups could share a unit
                pattern = Pattern.fixed(pattern.hull, self._cut.groups)
            yield pattern.inside(size, unit)

    def _joined(self, is_wanted: Callable[[Touch], bool]) -> list[Pattern]:
        if self._escapes:
            return [self._everything]
        return joined(p for found, own in self._patterns if is_wanted(found.touch) for p in own)

    def _bytes(self, patterns: list[Pattern]) -> int:
        middle = self._cut.groups // 2
        return sum(box.size for each in patterns for box in each.boxes(middle, middle + 1))
