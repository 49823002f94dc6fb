"""Asking the compiler what a job's kernel does, and choosing the axis to cut along."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import gcd, lcm
from threading import Lock

from lab.compiler.clang import Unreadable
from lab.compiler.evaluator import Invocation
from lab.compiler.footprint import Footprint, Layout
from lab.compiler.reading import Reading
from lab.compiler.signature import Parameter
from lab.compiler.source import Source
from lab.jobs.arguments import ArrayArgument
from lab.jobs.geometry import Geometry
from lab.jobs.usage import Usage, usage_of
from lab.records.boxes import size_of

_PIECES = 16  # of the range, for comparing axes
_MERGE_COST, _ROW_COST = 3, 256  # as bytes moved, for each byte merged and each row of a rectangle
_SOLVING = Lock()  # threads share a reading, whose solutions fill in as they are asked


class Inference:
    """What is known of a kernel, from one reading for each way in which the devices compile it."""

    def __init__(
        self,
        readings: Iterable[Reading | Unreadable],
        parameters: Sequence[Parameter],
        source: Source,
    ) -> None:
        distinct = list(dict.fromkeys(readings))
        self._parameters = parameters
        self.unreadable = next((str(r) for r in distinct if isinstance(r, Unreadable)), "")
        self._readings = [r for r in distinct if isinstance(r, Reading) and not self.unreadable]
        self.asks_about_group = not self._readings or any(
            each.asks_about_group for each in self._readings
        )
        self.has_barrier = not self._readings or any(each.has_barrier for each in self._readings)
        self.program_variables = [v for each in self._readings for v in each.program_variables]
        self._hides_atomics = not self._readings and any(
            w in source.text for w in ("atom", "__sync")
        )
        self.depends_on: set[int] = set()  # the scalars, by position, that decide some range

    @property
    def reading(self) -> Reading | None:
        """The kernel's reading, as the first device compiles it."""
        return self._readings[0] if self._readings and not self.unreadable else None

    @property
    def parameters(self) -> list[Parameter]:
        """The kernel's parameters, with the facts that the driver does not give."""
        readings = self._readings
        return [
            replace(
                each,
                may_be_written=not readings or any(i in own.written for own in readings),
                alignment=max((own.alignments.get(i, 1) for own in readings), default=128),
                struct=readings[0].structs.get(i) if readings else None,
            )
            for i, each in enumerate(self._parameters)
        ]

    def layout(
        self,
        arguments: Sequence[ArrayArgument],
        geometries: Sequence[Geometry],
        scalars: Mapping[int, bytes],
        trusts_declarations: bool,
    ) -> tuple[Geometry, list[Usage]]:
        """The first of the geometries that moves the fewest bytes, and each array's use in it."""
        options = []
        for geometry in geometries:
            with _SOLVING:
                footprints = list(map(self._footprints(geometry, scalars), arguments))
            usages = []
            for each, found in zip(arguments, footprints, strict=True):
                atomics = [a for r in self._readings for i in each.positions for a in r.atomics[i]]
                usage = usage_of(each, found, atomics, geometry, trusts_declarations)
                usages.append(replace(usage, may_have_atomics=bool(atomics) or self._hides_atomics))
            options.append((geometry, usages))
        return min(options, key=lambda option: _cost(*option)) if options[1:] else options[0]

    def _footprints(
        self, geometry: Geometry, scalars: Mapping[int, bytes]
    ) -> Callable[[ArrayArgument], Footprint | None]:
        launch, solutions = Invocation(geometry.global_size, geometry.local_size, scalars), []
        try:
            for reading in self._readings:
                solutions.append(solution := reading.solve(launch))
                self.depends_on |= solution.scalars.keys()
        except Unreadable as reason:
            self.unreadable, solutions = str(reason), []

        def footprint_of(argument: ArrayArgument) -> Footprint | None:
            size, own = argument.array.nbytes, [self._parameters[i] for i in argument.positions]
            vectors = (each.size for each in own if each.size and each.scalar is not None)
            unit = gcd(size, lcm(argument.array.itemsize, argument.element.itemsize, *vectors))
            cut = geometry.axis, geometry.group_size, geometry.groups
            layout = Layout(argument.positions, size, unit, *cut)
            return Footprint.of(solutions, layout) if solutions else None

        return footprint_of


def _cost(geometry: Geometry, usages: Sequence[Usage]) -> int:
    """What a piece in the middle costs to move. An axis with few groups has large pieces."""
    first, cost = geometry.groups // 2, 0.0
    count = max(geometry.groups // _PIECES, 1)
    scale = max(geometry.groups, _PIECES) / _PIECES / count  # undoes the rounding of the count
    for usage in usages:
        for pattern in (*usage.reads, *usage.writes):
            weight = _MERGE_COST if usage.writes and not usage.is_sliced else 1
            for box in pattern.boxes(first, first + count):
                rows = size_of(*box) // box[3] if box[2:] else 0
                cost += weight * size_of(*box) * (scale if pattern.slope else 1) + _ROW_COST * rows
    # Axes that differ by less than about a fifth count as equal.
    return (int(cost) ** 4).bit_length()
