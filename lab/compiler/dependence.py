"""What depends on what in a kernel: across its work-items, and across a loop's iterations."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, cached_property

from lab.compiler.ir import NAMES, Instruction, bits_of
from lab.compiler.operations import Operation
from lab.compiler.reading import ParsedKernel

_DIFFERS_BY_ITEM = re.compile(r"get_(global|local|group)_(linear_)?id|(work|sub)_group|^$")
_ADDING = ("add", "sub", "sext", "zext", "trunc", "getelementptr")
_SCALING = (*_ADDING, "mul", "shl")
_INDEXING_CALLS = ("mad24", "mul24", "min", "max", "clamp")

Cost = Callable[[Instruction], float]
_Path = tuple[float, list[Instruction]]  # with its cost


class Dependence:
    """Values go by their names, and loops by their headers'."""

    def __init__(self, reading: ParsedKernel) -> None:
        self._function, self._flow, self._memory = reading.function, reading.flow, reading.memory
        self.branches = [name for name, targets in self._flow.successors.items() if targets[1:]]
        self.branches = [name for name in self.branches if name in self._flow.rank]
        self.controlled, self.changing = cache(self._controlled), cache(self._changing)

    def sources(self, texts: Iterable[str], private: Collection[str] = ()) -> set[str]:
        """The values that those texts are computed from, also through the `private` arrays."""
        found, names = set[str](), NAMES.findall(" ".join(texts))
        while names:
            if (name := names.pop()) not in found and name in self._function.definitions:
                found.add(name)
                names += NAMES.findall(self._function.definitions[name].text)
                for write in self._writes({name}) if name in private else ():
                    names += NAMES.findall(write.instruction.text)
        return found

    def dependents(self, names: Iterable[str], blocks: Collection[str]) -> set[str]:
        """Those values, and the ones in `blocks` that are computed from them."""
        found, pending = set[str](), list(names)
        while pending:
            if (name := pending.pop()) and name not in found:
                found.add(name)
                users = self._function.users.get(name, ())
                pending += [each.name for each in users if each.block in blocks]
        return found

    def phis(self, blocks: Iterable[str]) -> list[Instruction]:
        return [e for name in blocks for e in self._function.blocks[name] if e.opcode == "phi"]

    def is_in(self, block: str, names: Collection[str]) -> bool:
        """Whether the block's branch tests one of those values."""
        return any(name in names for name in NAMES.findall(self._function.blocks[block][-1].text))

    def _controlled(self, block: str) -> tuple[set[str], set[str]]:
        """The blocks whose visits its branch decides, and those at which its ways may meet."""
        flow = self._flow

        def reached(without: str | None) -> set[str]:
            found, pending = set[str](), list(flow.successors[block])
            while pending:
                if (name := pending.pop()) not in found and name != without:
                    found.add(name)
                    pending += flow.successors[name]
            return found

        decided, end = reached(None), set[str]()
        for name in sorted(decided - {block}, key=flow.rank.__getitem__):
            before = reached(name) if name in decided else decided
            if len(before) < len(decided) and all(flow.successors[each] for each in before):
                decided, end = before, {name}
        meetings = {name for name in decided if flow.entries[name][1:] or name in flow.loops[block]}
        return decided, meetings | end

    def varying(self, is_settled: Callable[[str], bool]) -> tuple[set[str], list[str]]:
        """The values that may differ between work-items, and the branches at which they may part.

        is_settled: whether all the work-items are known to leave a block the same way.
        """
        flow, operations = self._flow, self._memory.operations
        seeds = {each.instruction.name for each in operations if each.atomic}
        seeds |= {each.name for each in self._calls if _DIFFERS_BY_ITEM.search(each.callee[0])}
        readers = set[Instruction]()  # of memory in which work-items may find different values
        while True:
            known = len(seeds), len(readers)
            values = self.dependents(seeds, flow.rank)
            parting = [b for b in self.branches if self.is_in(b, values) and not is_settled(b)]
            decided, meetings = (
                set().union(*(self.controlled(block)[part] for block in parting)) for part in (0, 1)
            )
            roots = set(self._memory.escapes)
            for write in (each for each in operations if each.writes):
                own = write.instruction
                if (
                    own in readers
                    or own.block in decided
                    or not values.isdisjoint(NAMES.findall(own.text))
                ):
                    roots |= self._memory.roots(write.pointer)
            readers = {e.instruction for e in operations if e.reads and self._roots(e) & roots}
            seeds |= {each.name for each in (*self.phis(meetings), *readers)}
            if known == (len(seeds), len(readers)):
                return values, parting

    def _changing(self, loop: str) -> set[str]:
        """The values that may differ from one iteration to the next."""
        body, memory = self._flow.bodies[loop], self._memory
        calls = [each for each in self._calls if each.block in body]
        has_barrier = any("barrier" in each.callee[0] for each in calls)
        written = {r for each in self.accesses(loop) if each.writes for r in self._roots(each)}
        seeds = [each.name for each in self.phis(body)]
        seeds += [e.name for e in calls if e.callee[0][:4] != "get_" and _is_impure(e)]
        seeds += [
            each.instruction.name
            for each in self.accesses(loop)
            if each.instruction.is_volatile
            or self._roots(each) & (written | memory.escapes.keys())
            or (has_barrier and self._writes(self._roots(each)))
        ]
        return self.dependents(seeds, body)

    def accesses(self, loop: str) -> list[Operation]:
        body = self._flow.bodies[loop]
        return [each for each in self._memory.operations if each.instruction.block in body]

    def counters(self, loop: str) -> list[Instruction]:
        """The loop's variables that each iteration adds the same amount to."""
        return [
            phi
            for phi in self.phis([loop])
            if len(after := set(self._next_values(phi))) == 1
            and self._origin(after.pop(), loop, _ADDING) == phi.name
        ]

    def counted_test(self, loop: str) -> Instruction | None:
        """The comparison of a counter that ends the loop, if every iteration branches alike."""
        flow, (last, *others) = self._flow, self._flow.exits(loop) or [loop]
        branch, body = self._function.blocks[last][-1], flow.bodies[loop]
        is_passed = all(flow.dominates(last, latch) for latch in flow.latches[loop])
        if others or not is_passed or flow.loop_of(last) != loop or branch.opcode != "br":
            return None
        test = self._function.definitions.get(branch.operands[0].value)
        carried = self.dependents((phi.name for phi in self.phis([loop])), body)
        inner = (block for block in self.branches if block in body and block != last)
        if not test or test.opcode != "icmp" or any(self.is_in(b, carried) for b in inner):
            return None
        moving = [each.value for each in test.operands if each.value in self.changing(loop)]
        counters = {phi.name for phi in self.counters(loop)}
        is_counted = len(moving) == 1 and self._origin(moving[0], loop, _SCALING) in counters
        return test if is_counted else None

    def sums(self, loop: str) -> Iterator[tuple[Instruction, Operation]]:
        """Each load, with a store that puts what is computed from it at an unchanging address."""
        fixed = [
            each
            for each in self.accesses(loop)
            if each.pointer not in self.changing(loop) and not each.instruction.is_volatile
            if each.instruction.opcode in ("load", "store")
            if self._flow.loop_of(each.instruction.block) == loop
        ]
        for load in (each for each in fixed if each.reads):
            results = self.dependents([load.instruction.name], self._flow.bodies[loop])
            for store in (each for each in fixed if each.writes):
                is_same = self._spelling(store.pointer) == self._spelling(load.pointer)
                if is_same and store.instruction.operands[0].value in results:
                    yield load.instruction, store

    def carried_chain(self, loop: str, cost: Cost) -> list[Instruction]:
        """The costliest run of operations that each wait for the last, in every iteration."""
        counters = self.counters(loop)
        ends = [(phi, self._next_values(phi)) for phi in self.phis([loop]) if phi not in counters]
        ends += [(load, [store.instruction.operands[0].value]) for load, store in self.sums(loop)]
        found: list[_Path] = []
        for start, lasts in ends:
            paths = self._paths(self._flow.bodies[loop], cost, start)
            found += [paths[name] for name in lasts if name in paths]
        return _costliest(found)[1]

    def straight_chain(self, loop: str | None, cost: Cost) -> list[Instruction]:
        """The same within one iteration, or outside every loop."""
        blocks = [name for name in self._flow.order if self._flow.loop_of(name) == loop]
        return _costliest(self._paths(blocks, cost, None).values())[1]

    def _paths(
        self, blocks: Iterable[str], cost: Cost, start: Instruction | None
    ) -> dict[str, _Path]:
        """The costliest path to each value, from `start` or from anywhere."""
        paths: dict[str, _Path] = {start.name: (0, [])} if start else {}
        for block in sorted(blocks, key=self._flow.rank.__getitem__):
            for each in self._function.blocks[block]:
                before = [paths[name] for name in NAMES.findall(each.text) if name in paths]
                if each.name and each is not start and (before or not start):
                    length, path = _costliest(before)
                    paths[each.name] = length + cost(each), [*path, each]
        return paths

    @cached_property
    def indexing(self) -> set[str]:
        """The sums, products and clamps that make addresses and count iterations."""
        found = set[str]()
        pending = [each.pointer for each in self._memory.operations]
        pending += [each.first.value for each in self._memory.operations if each.first]
        for loop in self._flow.bodies:
            pending += [phi.name for phi in self.counters(loop)]
            pending += NAMES.findall(test.text) if (test := self.counted_test(loop)) else []
        while pending:
            own = self._function.definitions.get(pending.pop())
            if not own or own.name in found:
                continue
            if own.opcode in (*_SCALING, "phi") or own.callee[0] in _INDEXING_CALLS:
                found.add(own.name)
                pending += NAMES.findall(own.text)
        return found

    @cached_property
    def _calls(self) -> list[Instruction]:
        return [each for each in self._function.instructions if each.opcode == "call"]

    def _roots(self, operation: Operation) -> set[str]:
        return self._memory.roots(operation.pointer)

    def _writes(self, roots: set[str]) -> list[Operation]:
        return [
            each for each in self._memory.operations if each.writes and self._roots(each) & roots
        ]

    def _next_values(self, phi: Instruction) -> list[str]:
        return [value for value, block in phi.incoming if block in self._flow.latches[phi.block]]

    def _origin(self, name: str, loop: str, opcodes: Collection[str]) -> str:
        """What a value comes from by those operations, whose other operands do not change."""
        while (own := self._function.definitions.get(name)) and own.opcode in opcodes:
            operands = [each.value for each in own.operands if each.value]
            moving = [each for each in operands if each in self.changing(loop)]
            is_first = moving == operands[:1] or own.opcode in ("add", "mul")
            if len(moving) != 1 or not is_first or bits_of(own.type) < 32:
                break
            name = moving[0]
        return name

    def _spelling(self, name: str, depth: int = 8) -> str:
        """A text that is the same for two values that are computed in the same way."""
        own = self._function.definitions.get(name)
        if not own or not depth or own.opcode in ("phi", "alloca"):
            return name
        parts = NAMES.sub(lambda found: self._spelling(found[0], depth - 1), own.text)
        return f"({own.opcode} {parts})"


def _costliest(paths: Iterable[_Path]) -> _Path:
    return max(paths, key=lambda path: path[0], default=(0, []))


def _is_impure(call: Instruction) -> bool:
    name = call.callee[0]
    has_pointer = "ptr" in call.text and not name.startswith("vload")
    return has_pointer or bool(_DIFFERS_BY_ITEM.search(name))
