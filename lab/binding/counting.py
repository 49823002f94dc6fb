"""Counting what a job's launch does: its operations, its bytes and its accesses."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from lab.binding.binding import Binding
from lab.compiler.clang import Unreadable
from lab.compiler.evaluator import Invocation
from lab.compiler.interpreter import NOWHERE
from lab.compiler.ir import Instruction
from lab.compiler.operations import Operation
from lab.compiler.patterns import Pattern
from lab.compiler.reading import ParsedKernel
from lab.compiler.sampling import Sample
from lab.compiler.semantics import operations_of
from lab.compiler.volume import bytes_touched
from lab.memory.elements import as_bytes
from lab.records.boxes import Ranges
from lab.records.counts import CountedAccess, CountedLine, OperationCounts, SourceLine, Work

_SURPRISES = LookupError, ValueError, TypeError, OverflowError, Unreadable  # IR not met before
_SAYS_DOUBLE = re.compile(r"double|printf")
_COSTLY = 8  # plain operations, for a special function or a division of integers
_ACCESSES = ("global_accesses", "local_accesses", "private_accesses", "atomics")
_PLAIN = ("flops", "integer", "branches", *_ACCESSES)
_LONG_LOOP, _LONG_CHAIN = 4, 16  # iterations
_BANKS, _WORD = 32, 4


def count_operations(binding: Binding) -> OperationCounts:
    geometry, reading, read, written = binding.geometry, binding.reading, {}, {}
    for usage in binding.usages:
        own = usage.footprint or usage
        read[usage.argument.name] = _bytes_in(own.reads, geometry.groups)
        written[usage.argument.name] = _bytes_in(own.writes, geometry.groups)
    counts = OperationCounts(
        binding.name, None, read, written, geometry.global_size, geometry.local_size
    )
    if not reading:
        return counts._replace(doubt=f"the kernel cannot be read, as {binding.unreadable}")
    may_wait = any(each.may_wait for own in reading.atomics.values() for each in own)
    depends = reading.asks_about_group or reading.function.requires_group or may_wait
    counts = counts._replace(depends_on_group=depends)
    scalars = {i: value for i, value in binding.values.items() if isinstance(value, bytes)}
    launch = Invocation(geometry.global_size, geometry.local_size, scalars)
    arrays = {
        position: as_bytes(np.ascontiguousarray(argument.array))
        for argument in binding.arguments
        for position in argument.positions
    }
    try:
        tally = _Tally(binding, reading, Sample(reading, launch, arrays))
        counts = tally.with_operations(counts)._replace(accesses=tuple(tally.accesses()))
        return counts._replace(
            read=tally.narrowed(read, launch, arrays, writes=False),
            written=tally.narrowed(written, launch, arrays, writes=True),
        )
    except _SURPRISES as error:
        return counts._replace(doubt=f"its IR has a form that the lab does not know ({error!r})")


class _Tally:
    def __init__(self, binding: Binding, reading: ParsedKernel, sample: Sample) -> None:
        self._binding, self._reading, self._sample = binding, reading, sample
        self._flow, self._dependence, self._run = reading.flow, sample.dependence, sample.run
        self._visits = {block: count for block, count in sample.run.visits.items() if count}
        self._operations = sample.run.operations
        self._long_loops = [each for each in self._flow.bodies if self._turns(each) >= _LONG_LOOP]
        self._chained = {each for chain in self._chains() for each in chain}

    def _chains(self) -> Iterator[list[Instruction]]:
        """Only the long ones, since a processor overlaps one short chain with the next."""

        def cost(instruction: Instruction) -> float:
            return _latency(instruction) * self._visits.get(instruction.block, 0)

        for loop in (None, *self._flow.bodies):
            if loop and self._turns(loop) >= _LONG_CHAIN:
                yield self._dependence.carried_chain(loop, cost)
            chain = self._dependence.straight_chain(loop, cost)
            if sum(map(_latency, chain)) >= 2 * _LONG_CHAIN:
                yield chain

    def with_operations(self, counts: OperationCounts) -> OperationCounts:
        reading, run = self._reading, self._run
        works = {
            each: self._work(each)
            for each in reading.function.instructions
            if each.block in self._visits or each.block in run.doubtful
            if self._kinds(each)
        }
        by_line = defaultdict[SourceLine, list[Instruction]](list)
        for each in works:
            by_line[reading.locate(each)].append(each)
        lines = [
            CountedLine(
                line,
                Work.total(works[each] for each in own),
                frozenset(k for e in own if e.block in run.doubtful for k in self._kinds(e)),
            )
            for line, own in sorted(by_line.items())
        ]
        sure = Work.total(
            work for e, work in works.items() if e.block not in run.doubtful and not work.invariant
        )
        floating = {
            each.block for each in reading.function.instructions if operations_of(each).get("flops")
        }
        total, doubt = Work.total(works.values()), self._doubt(floating)
        widened = (
            reading.locate(each)
            for each in reading.function.instructions
            if each.opcode == "fpext" and each.block in self._visits
            if each.text.endswith(("double", "double>"))
        )
        return counts._replace(
            flops=None if doubt else float(round(total.flops)),
            doubles=0 if doubt else float(round(total.doubles)),
            integer=sure.integer,
            special=sure.special,
            widened=tuple(dict.fromkeys(e for e in widened if not _SAYS_DOUBLE.search(e.text))),
            lines=tuple(lines),
            working=self._working(works),
            is_sampled=not floating.isdisjoint(self._sample.estimated),
            doubt=doubt,
        )

    def _doubt(self, blocks: set[str]) -> str:
        guesses = [name for name, decided in self._run.guesses.items() if decided & blocks]
        if guesses and self._run.was_cut_short:
            return "its loops have more iterations than the lab follows"
        tests = (self._reading.quote(self._reading.function.blocks[name][-1]) for name in guesses)
        return next((f"the lab cannot follow the test at {each}" for each in tests), "")

    def _kinds(self, instruction: Instruction) -> dict[str, float]:
        """What one visit does."""
        kinds: dict[str, float] = {**operations_of(instruction)}
        name = instruction.name
        is_control = name in self._run.needed and name not in self._sample.varying
        if is_control or name in self._dependence.indexing:
            kinds["indexing"] = kinds.pop("integer", 0)
        if instruction.opcode in ("br", "switch"):
            kinds["branches"] = self._dependence.is_in(instruction.block, self._sample.varying)
        for each in self._operations.get(instruction, ()):
            if each.atomic:
                kinds["atomics"] = 1
            elif self._reading.positions(each.pointer):
                kinds["global_accesses"] = 1
            elif each in self._run.addresses:
                kinds["local_accesses"] = 1
            elif each.pointer in self._sample.varying and "addrspace" not in instruction.text:
                kinds["private_accesses"] = 1
        return {kind: count for kind, count in kinds.items() if count}

    def _work(self, instruction: Instruction) -> Work:
        block, kinds = instruction.block, self._kinds(instruction)
        if not (visits := self._visits.get(block, 0)):
            return Work()
        costly = _COSTLY * (kinds.get("special", 0) + kinds.get("divisions", 0))
        effort = kinds["effort"] = costly or sum(kinds.get(kind, 0) for kind in _PLAIN)
        kinds["idle"] = effort * (self._run.slots[block] / visits - 1)
        loop = self._flow.loop_of(block)
        if loop in self._long_loops and self._is_invariant(instruction, loop):
            kinds["invariant"] = effort * (1 - 1 / self._turns(loop))
        elif loop and instruction.name not in self._sample.varying:
            kinds["uniform"] = _COSTLY * kinds.get("special", 0)
        kinds["chain"] = _latency(instruction) if instruction in self._chained else 0
        return Work(**{kind: count * visits for kind, count in kinds.items()})

    def _is_invariant(self, instruction: Instruction, loop: str) -> bool:
        """A load counts only if a store keeps the compiler from hoisting it."""
        if not instruction.name or instruction.name in self._dependence.changing(loop):
            return False
        return all(self._may_alias(each, loop) for each in self._operations.get(instruction, ()))

    def _may_alias(self, operation: Operation, loop: str) -> bool:
        """Whether the compiler must fear that another access in the loop meets this one."""

        def is_open(each: Operation) -> bool:
            roots = self._reading.memory.roots(each.pointer) & self._reading.arrays.keys()
            return not all(map(self._reading.function.is_restrict, roots))

        own = self._reading.memory.roots(operation.pointer)
        return is_open(operation) and any(
            (is_open(each) or self._reading.memory.roots(each.pointer) == own)
            and (each.writes or operation.writes)
            and (each.pointer in self._dependence.changing(loop) or not operation.writes)
            for each in self._dependence.accesses(loop)
        )

    def _turns(self, loop: str) -> float:
        """The iterations that the loop makes, on average, each time that it is entered."""
        again = sum(self._visits.get(latch, 0) for latch in self._flow.latches[loop])
        entries = sum(self._visits.get(block, 0) for block in self._flow.entries[loop])
        return again / entries if entries else 0

    def _working(self, works: dict[Instruction, Work]) -> float | None:
        """The fewest work-items such that half of the effort is in blocks that no more enter."""
        efforts = defaultdict[str, float](float)
        for each, work in works.items():
            efforts[each.block] += work.effort - work.branches
        shares = sorted((self._run.items_in(b), e) for b, e in efforts.items() if b in self._visits)
        rest = sum(efforts.values()) / 2
        return next((items for items, effort in shares if (rest := rest - effort) < 0), None)

    def accesses(self) -> Iterator[CountedAccess]:
        reading, local = self._reading, self._reading.function.local_arrays
        names = {i: each.name for each in self._binding.arguments for i in each.positions}
        sums = {
            store
            for loop in self._long_loops
            for _, store in self._dependence.sums(loop)
            if self._may_alias(store, loop)
        }
        for operation, kept in self._run.addresses.items():
            kind = "atomic" if operation.atomic else "write" if operation.writes else "read"
            count = self._visits.get(operation.instruction.block, 0)
            arrays = {names[i] for i in reading.positions(operation.pointer) if i in names}
            tiles = {
                root.partition(".")[2]
                if (i := local[root]) is None
                else self._binding.parameters[i].name
                for root in reading.memory.roots(operation.pointer) & local.keys()
            }
            for name in sorted(arrays | tiles) if count else ():
                line, times = reading.locate(operation.instruction), count / len(arrays | tiles)
                access = CountedAccess(
                    name, line, kind, operation.size, times, name in tiles, operation in sums
                )
                access = access._replace(is_fixed=self._is_fixed(operation))
                yield _with_distances(access, np.array(kept)) if kept else access

    def _is_fixed(self, operation: Operation) -> bool:
        loop = self._flow.loop_of(operation.instruction.block)
        names = operation.pointer, operation.first and operation.first.value
        return loop is not None and self._dependence.changing(loop).isdisjoint(names)

    def narrowed(
        self,
        sizes: dict[str, int],
        launch: Invocation,
        arrays: dict[int, NDArray[np.uint8]],
        writes: bool,
    ) -> dict[str, int]:
        """A footprint may have gaps, and a gather gets only what it asks for."""
        reading, found = self._reading, dict(sizes)
        with reading.lock:
            solution = reading.solve(launch)
        for argument in self._binding.arguments:
            name, positions = argument.name, argument.positions
            if (
                not found.get(name)
                or not set(positions) <= solution.touches.keys() - reading.escapes.keys()
            ):
                continue
            touches = [e for i in positions for e in solution.touches[i]]
            touches = [each for each in touches if (each.writes if writes else each.reads)]
            found[name] = min(found[name], bytes_touched(touches, arrays[positions[0]].size))
            blocks = [(each.operation.instruction.block, each) for each in touches]
            if any(block in self._run.doubtful or each.operation.length for block, each in blocks):
                continue
            asked = sum(each.size * self._visits.get(block, 0) for block, each in blocks)
            is_exact = self._sample.estimated.isdisjoint(block for block, _ in blocks)
            if is_exact or 0 < asked < 0.9 * found[name]:
                found[name] = min(found[name], round(asked))
        return found


def _latency(instruction: Instruction) -> float:
    """Roughly, in float operations. A load from the cache takes about as long as one."""
    kinds = operations_of(instruction)
    if kinds.get("special") or kinds.get("divisions"):
        return 3
    if kinds.get("flops") or instruction.opcode in ("load", "mul"):
        return 1
    return 0.25 * bool(kinds.get("integer") or instruction.opcode == "select")


def _with_distances(access: CountedAccess, addresses: NDArray[np.int64]) -> CountedAccess:
    """`addresses` are by time, warp and work-item."""

    def distances(axis: int) -> NDArray[np.int64]:
        own = np.moveaxis(addresses, axis, 0)
        are_made = (own[1:] != NOWHERE) & (own[:-1] != NOWHERE)
        return np.asarray(np.abs(own[1:] - own[:-1])[are_made])

    apart, steps = distances(2), distances(0)
    made, ordered = addresses[addresses != NOWHERE], np.sort(addresses)
    is_new = np.diff(ordered, prepend=NOWHERE) != 0
    if access.is_local:
        banks = np.where(is_new, ordered // _WORD % _BANKS, NOWHERE)
        busiest = (banks[..., None] == np.arange(_BANKS)).sum(axis=-2).max(axis=-1)
        turns = float(busiest[busiest > 0].mean())
        access = access._replace(conflicts=turns / max(access.size / _WORD, 1))
    return access._replace(
        apart=float(np.median(apart)) if apart.size else None,
        step=float(np.median(steps)) if steps.size else None,
        is_scattered=np.unique(apart).size > max(apart.size / 20, 4),
        sharing=made.size / max(int(is_new.sum()), 1),
        addresses=np.unique(made).size / max(made.size, 1),
    )


def _bytes_in(patterns: Sequence[Pattern], groups: int) -> int:
    return Ranges.of(box for pattern in patterns for box in pattern.boxes(0, groups)).size
