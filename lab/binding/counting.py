"""Counting what a job's launch does: its operations, its bytes and its accesses."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from lab.binding.binding import Binding
from lab.compiler.evaluator import Invocation
from lab.compiler.interpreter import NOWHERE, Sample
from lab.compiler.patterns import Pattern
from lab.compiler.reading import ParsedKernel
from lab.compiler.semantics import operations_of
from lab.memory.elements import as_bytes
from lab.records.boxes import Box, Ranges
from lab.records.counts import CountedAccess, OperationCounts

_SURPRISES = LookupError, ValueError, TypeError, OverflowError  # IR in a form not met before
_SAYS_DOUBLE = re.compile(r"double|printf")


def count_operations(binding: Binding) -> OperationCounts:
    geometry, read, written = binding.geometry, {}, {}
    for usage in binding.usages:
        own = usage.footprint or usage
        read[usage.argument.name] = _bytes_in(own.reads, geometry.groups)
        written[usage.argument.name] = _bytes_in(own.writes, geometry.groups)
    counts = OperationCounts(
        binding.name, None, read, written, geometry.global_size, geometry.local_size
    )
    if not binding.reading:
        return counts._replace(doubt=f"the kernel cannot be read, as {binding.unreadable}")
    scalars = {i: value for i, value in binding.values.items() if isinstance(value, bytes)}
    arrays = {
        position: as_bytes(np.ascontiguousarray(argument.array))
        for argument in binding.arguments
        for position in argument.positions
    }
    try:
        sample = Sample(binding.reading, Invocation(*counts[4:6], scalars), arrays)
    except _SURPRISES as error:
        return counts._replace(doubt=f"its IR has a form that the lab does not know ({error!r})")
    counts = counts._replace(accesses=tuple(_accesses(binding, binding.reading, sample)))
    if not sample.guesses:
        counts = _within_accesses(counts, binding)
    return _with_operations(counts, binding.reading, sample)


def _with_operations(
    counts: OperationCounts, reading: ParsedKernel, sample: Sample
) -> OperationCounts:
    flops = doubles = 0.0
    widened, doubt, items = [], "", np.prod(counts.global_size, dtype=float)
    is_sampled = False
    for instruction in reading.function.instructions:
        visits, (count, type_) = sample.visits.get(instruction.block, 0), operations_of(instruction)
        flops, doubles = flops + visits * count, doubles + visits * count * (type_ == "double")
        is_sampled |= bool(count) and not np.isclose(visits / items, round(visits / items), 0, 1e-6)
        for branch, blocks in sample.guesses.items() if count else ():
            if instruction.block in blocks:
                doubt = f"the lab cannot follow the test at {reading.quote(branch)}"
        if (
            visits
            and instruction.opcode == "fpext"
            and instruction.text.endswith(("double", "double>"))
        ):
            widened.append(reading.quote(instruction))
    if doubt and sample.was_cut_short:
        doubt = "its loops have more iterations than the lab follows"
    lines = [line for line in widened if not _SAYS_DOUBLE.search(line.split(": ", 1)[-1])]
    return counts._replace(
        flops=None if doubt else flops,
        doubles=0 if doubt else doubles,
        widened=tuple(dict.fromkeys(lines)),
        is_sampled=is_sampled and not sample.is_whole,
        doubt=doubt,
    )


def _within_accesses(counts: OperationCounts, binding: Binding) -> OperationCounts:
    """A gather may touch all of an array, but no more bytes than it asks for."""

    def capped(sizes: dict[str, int], other_kind: str) -> dict[str, int]:
        found = dict(sizes)
        for name in sizes.keys() - escaping:
            own = [a for a in counts.accesses if a.array == name and a.kind != other_kind]
            asked = sum(each.size * each.times for each in own)
            found[name] = round(asked) if 0 < asked < 0.9 * sizes[name] else sizes[name]
        return found

    assert binding.reading
    bulk = {
        position
        for each in binding.reading.memory.operations
        for position in binding.reading.positions(each.pointer)
        if each.length
    }
    unfollowed = bulk | binding.reading.escapes.keys()
    escaping = {each.name for each in binding.arguments if unfollowed & set(each.positions)}
    return counts._replace(
        read=capped(counts.read, "write"), written=capped(counts.written, "read")
    )


def _accesses(binding: Binding, reading: ParsedKernel, sample: Sample) -> Iterator[CountedAccess]:
    names = {position: each.name for each in binding.arguments for position in each.positions}
    for operation, kept in sample.addresses.items():
        kind = "atomic" if operation.atomic else "write" if operation.writes else "read"
        count = sample.visits.get(operation.instruction.block, 0)
        arrays = {names[i] for i in reading.positions(operation.pointer) if i in names}
        for name in sorted(arrays) if count else ():
            line = reading.quote(operation.instruction)
            access = CountedAccess(name, line, kind, operation.size, count / len(arrays))
            yield _with_distances(access, np.array(kept)) if kept else access


def _with_distances(access: CountedAccess, addresses: NDArray[np.int64]) -> CountedAccess:
    """`addresses` are by time, warp and work-item."""

    def distances(axis: int) -> NDArray[np.int64]:
        own = np.moveaxis(addresses, axis, 0)
        are_made = (own[1:] != NOWHERE) & (own[:-1] != NOWHERE)
        return np.asarray(np.abs(own[1:] - own[:-1])[are_made])

    apart, steps = distances(2), distances(0)
    made, ordered = addresses[addresses != NOWHERE], np.sort(addresses)
    distinct = np.count_nonzero(np.diff(ordered, prepend=NOWHERE))
    return access._replace(
        apart=float(np.median(apart)) if apart.size else None,
        step=float(np.median(steps)) if steps.size else None,
        is_scattered=np.unique(apart).size > max(apart.size / 20, 4),
        sharing=made.size / max(int(distinct), 1),
        addresses=np.unique(made).size / max(made.size, 1),
    )


def _bytes_in(patterns: Sequence[Pattern], groups: int) -> int:
    """Rectangles that overlap are counted twice, up to the size of their hull."""
    boxes = [box for pattern in patterns for box in pattern.boxes(0, groups)]
    flat, hulls = Ranges.of(b for b in boxes if not b.pitch), Ranges.of(Box(*b[:2]) for b in boxes)
    return min(flat.size + sum(box.size for box in boxes if box.pitch), hulls.size)
