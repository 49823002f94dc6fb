"""Following some of a launch's work-items through the IR, on the job's own data.

It computes only what decides a branch or an address. It does not follow local memory, so what comes
from there is unknown, and it says where that left a count in doubt.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.compiler.constants import table, variable_and_offset
from lab.compiler.dependence import Dependence
from lab.compiler.evaluator import Invocation
from lab.compiler.ir import Instruction, Operand, lanes_of
from lab.compiler.operations import Operation
from lab.compiler.private import PrivateArray, small_arrays
from lab.compiler.reading import ParsedKernel
from lab.compiler.semantics import constant, dtype_of, function_of, narrowing

WARP = 32  # neighbouring work-items that are sampled together
NOWHERE = -1  # the address of a work-item that did not make an access
_ROOT_SHIFT = 48  # a pointer is its root's number, shifted so, plus an offset
_MOST_EFFORT, _MOST_SURVEY_EFFORT = 3_000_000, 20_000  # the first takes about ten seconds
_VECTOR_EFFORT = 5  # of a step in which the work-items differ; any other takes 1
_RECORDED = 4  # times that each operation's addresses are kept

Getter = Callable[[], Any]
Mask = NDArray[np.bool]


class Warps(NamedTuple):
    ids: NDArray[np.int64]  # 3 × work-items
    alive: Mask  # which of those places are filled
    weights: NDArray[np.float64]  # how many warps of the launch each stands for


@dataclass
class _CountedLoop:
    """A loop whose iterations all branch alike, so that one of them can stand for many."""

    test: Instruction
    counters: list[Instruction]
    history: list[list[Any]] = field(default_factory=list)  # the test's operands, and the counters
    repeats: Any = None  # how many iterations the present one stands for


class Interpreter:
    """visits: how often the work-items of the whole launch enter each block, by these warps.
    slots: the same, if a warp's work-items all went wherever one of them goes.
    needed: the values that decide a branch or an address.
    entered: the work-items that have been in each block.
    addresses: for each operation on global or local memory, its first few, as warps × work-items.
    guesses: blocks whose branch could not be decided, with those whose visits that leaves unknown.
    """

    def __init__(
        self,
        reading: ParsedKernel,
        dependence: Dependence,
        launch: Invocation,
        arrays: Mapping[int, NDArray[Any]],
        warps: Warps,
        is_survey: bool = False,
    ) -> None:
        """A survey keeps no addresses or visits, and leaves each loop after one iteration."""
        self._reading, self._dependence, self._launch = reading, dependence, launch
        self._function, self._flow = function, flow = reading.function, reading.flow
        self._warps, self._is_survey, memory = warps, is_survey, reading.memory
        self.visits, self.slots = defaultdict[str, float](float), defaultdict[str, float](float)
        self.entered: dict[str, Mask] = {}
        self.addresses = defaultdict[Operation, list[NDArray[np.int64]]](list)
        self.guesses: dict[str, set[str]] = {}
        self.doubtful, self._unsure = set[str](), set[str]()  # blocks: their visits, and their phis
        self.effort, self.was_cut_short = 0, False
        self._mask, self._repeats = warps.alive, np.ones(len(warps.alive), np.int64)
        self._tally: tuple[Any, ...] = None, None, 0, 0

        self.operations = defaultdict[Instruction, list[Operation]](list)
        for each in memory.operations:
            self.operations[each.instruction].append(each)
        sizes = small_arrays(function, memory)
        tests = [function.blocks[block][-1].text for block in dependence.branches]
        shared = [] if is_survey else [e for e in memory.operations if self._is_shared(e)]
        places = [f"{each.pointer} {each.first.value if each.first else ''}" for each in shared]
        self._recorded, self._deciding = set(shared), dependence.sources(tests, sizes)
        self.needed = dependence.sources(tests + places, sizes)
        self._private = {
            name: PrivateArray(len(warps.alive), sizes[name]) for name in self.needed & sizes.keys()
        }
        roots = [*(each.value for each in function.parameters), *function.variables, *sizes]
        self._bases = {name: np.int64(i + 1 << _ROOT_SHIFT) for i, name in enumerate(roots)}
        self._values: dict[str, Any] = {name: self._bases[name] for name in sizes}
        self._values |= self._parameters()
        self._data = dict(self._contents(arrays))
        # Only these can be needed by a work-item that waits while others compute them again.
        self._outliving = {
            name
            for name in self.needed
            if (
                loop := flow.loop_of(block)
                if (block := function.definitions[name].block) in flow.rank
                else None
            )
            if any(user.block not in flow.bodies[loop] for user in function.users.get(name, ()))
        }

    def warps_in(self, block: str) -> Mask:
        entered = self.entered.get(block, np.zeros_like(self._mask))
        return np.asarray(entered.reshape(-1, WARP).any(axis=1))

    def items_in(self, block: str) -> float:
        """How many work-items of the whole launch are ever in the block."""
        return float(self.entered[block].reshape(-1, WARP).sum(axis=1) @ self._warps.weights)

    @np.errstate(all="ignore")
    def follow(self) -> None:
        """The innermost loop goes first, so that work-items which parted come together again."""
        flow = self._flow
        steps = {block: list(self._steps(block)) for block in flow.order}
        edges = {
            (block, target): (self._phis(block, target), target in flow.loops[block])
            for block in flow.order
            for target in flow.successors[block]
        }
        branches = {block: self._branch(block) for block in flow.order}
        counted = {} if self._is_survey else dict(self._counted_loops())
        pending = {(0, False, 0): self._mask}
        while pending:
            (_, is_back, rank), mask = (key := min(pending)), pending.pop(key)
            block, self._mask = flow.order[rank], mask
            if self.effort > (_MOST_SURVEY_EFFORT if self._is_survey else _MOST_EFFORT):
                self.guesses[block] = self.doubtful = set(flow.order)
                self.was_cut_short = True
                break
            if block in counted:
                self._skip_ahead(counted[block], is_back)
            self._visit(block)
            for step in steps[block]:
                step()
            for target, own in branches[block]():
                if own is not mask and not own.any():
                    continue
                phis, is_back = edges[block, target]
                depth, rank, self._mask = -len(flow.loops[target]), flow.rank[target], own
                is_joining = (depth, True, rank) in pending or (depth, False, rank) in pending
                is_lost = target in self._unsure or (is_back and self._is_survey)
                for name, value in [(name, get()) for name, get in phis]:
                    self._set(name, None if is_lost else value, is_joining)
                others = pending.get(key := (depth, is_back, rank))
                pending[key] = own if others is None else own | others

    def _visit(self, block: str) -> None:
        mask, (_, alive, weights) = self._mask, self._warps
        is_new = self._tally[0] is not mask or self._tally[1] is not self._repeats
        if is_new and not self._is_survey:
            own = (mask * self._repeats).reshape(-1, WARP)
            slots = own.max(axis=1) * alive.reshape(-1, WARP).sum(axis=1)
            self._tally = mask, self._repeats, own.sum(axis=1) @ weights, slots @ weights
        self.effort += _VECTOR_EFFORT if is_new else 1
        self.visits[block] += self._tally[2]
        self.slots[block] += self._tally[3]
        before = self.entered.get(block, mask)
        self.entered[block] = mask if before is mask else before | mask

    def _counted_loops(self) -> Iterator[tuple[str, _CountedLoop]]:
        """Skipping iterations must lose no value that a branch needs."""
        dependence = self._dependence
        for loop in self._flow.bodies:
            counters = [each for each in dependence.counters(loop) if each.name in self.needed]
            others = {each.name for each in dependence.phis([loop]) if each not in counters}
            written = (self._roots(each) for each in dependence.accesses(loop) if each.writes)
            is_free = self._deciding.isdisjoint(others.union(*written))
            if is_free and (test := dependence.counted_test(loop)):
                yield loop, _CountedLoop(test, counters)

    def _skip_ahead(self, loop: _CountedLoop, is_back: bool) -> None:
        """After a few iterations, let the next stand for all that are sure to pass the test."""
        if loop.repeats is not None:
            self._repeats, loop.repeats = self._repeats // loop.repeats, None
        if not is_back:
            loop.history.clear()
        if not is_back or len(loop.history) == _RECORDED:
            return
        now = [self._getter(each)() for each in loop.test.operands]
        loop.history.append(now := now + [self._values.get(each.name) for each in loop.counters])
        if len(loop.history) < _RECORDED:
            return
        before = loop.history[-2]
        if any(each is None or isinstance(each, list) for each in (*before, *now)):
            return
        gap = now[0] - now[1]
        closing = (before[0] - before[1] - gap) * np.sign(gap)
        is_steady = self._mask & (closing > 0)
        if loop.test.text[0] == "u":  # a large unsigned number is negative here
            is_steady &= (now[0] >= 0) & (now[1] >= 0)
        loop.repeats = np.where(is_steady, np.maximum((abs(gap) - 1) // closing, 1), 1)
        self._repeats, own = self._repeats * loop.repeats, loop.repeats[self._mask]
        skipped = (own[0] if (own == own[0]).all() else loop.repeats) - 1
        for phi, old, new in zip(loop.counters, before[2:], now[2:], strict=True):
            self._set(phi.name, narrowing(phi.type)(new + (new - old) * skipped))

    def _steps(self, block: str) -> Iterator[Getter]:
        for instruction in self._function.blocks[block]:
            if instruction.name in self.needed and instruction.opcode not in ("phi", "alloca"):
                name, compute = instruction.name, self._computation(instruction)
                yield lambda name=name, compute=compute: self._set(name, compute())  # type: ignore[misc]
            for operation in self.operations.get(instruction, ()):
                if operation in self._recorded:
                    yield self._recording(operation)
                if operation.writes:
                    yield self._store(operation)

    def _phis(self, block: str, target: str) -> list[tuple[str, Getter]]:
        phis = (each for each in self._function.blocks[target] if each.opcode == "phi")
        return [
            (phi.name, self._getter(Operand(phi.type, value)))
            for phi in phis
            for value, source in phi.incoming
            if phi.name in self.needed and source == block
        ]

    def _branch(self, block: str) -> Callable[[], list[tuple[str, Mask]]]:
        last, targets = self._function.blocks[block][-1], self._flow.successors[block]
        if len(targets) < 2:
            return lambda: [(target, self._mask) for target in targets]
        subject, *rest = last.text.replace("[", ",").replace("]", "").split(",")
        words = " ".join(rest).split()
        get = self._getter(Operand(*subject.split()))
        if last.opcode == "br":
            default, cases = words[3], {1: words[1]}
        else:  # label %default, and then for each case: i32 7 label %target
            default, cases = words[1], dict(zip(map(int, words[3::4]), words[5::4], strict=True))

        def follow() -> list[tuple[str, Mask]]:
            if (value := get()) is None:
                return [(self._guess(block), self._mask)]
            if not value.ndim:
                return [(cases.get(int(value), default), self._mask)]
            ways = [(target, self._mask & (value == case)) for case, target in cases.items()]
            rest = self._mask
            for _, own in ways:
                rest = rest & ~own
            return [*ways, (default, rest)]

        return follow

    def _guess(self, block: str) -> str:
        """Choose a branch whose test is unknown, leaving a loop if possible.

        Whatever the guess may have changed is unknown from then on.
        """
        flow, dependence = self._flow, self._dependence
        decided, meetings = dependence.controlled(block)
        self.guesses[block] = decided
        self.doubtful |= decided
        self._unsure |= meetings
        for loop in decided.intersection(flow.loops[block]):
            self._values |= dict.fromkeys(dependence.changing(loop))
        for each in self._reading.memory.operations:
            if each.writes and each.instruction.block in decided:
                self._forget(self._roots(each))
        return str(min(flow.successors[block], key=lambda target: len(flow.loops[target])))

    def _set(self, name: str, value: Any, is_joining: bool = False) -> None:
        if (is_joining or name in self._outliving) and self._mask is not self._warps.alive:
            value = self._merged(value, self._values.get(name, value))
        self._values[name] = value
        self.effort += 1 if value is None or isinstance(value, np.generic) else _VECTOR_EFFORT

    def _merged(self, new: Any, old: Any) -> Any:
        if new is None or old is None:
            return None
        if isinstance(new, list):
            return list(map(self._merged, new, old))
        return np.where(self._mask, new, old)

    def _getter(self, operand: Operand) -> Getter:
        if operand.value[0] == "%":
            return lambda: self._values.get(operand.value)
        place = variable_and_offset(self._function, operand.value)
        value = self._bases[place[0]] + place[1] if place else constant(operand)
        return lambda: value

    def _computation(self, instruction: Instruction) -> Getter:
        opcode, operands = instruction.opcode, instruction.operands
        if (accesses := self.operations.get(instruction)) and not accesses[0].writes:
            lanes, element = lanes_of(instruction.type)
            load = self._load(accesses[0], _dtype_in_memory(instruction, element), lanes)
            return load if instruction.type[0] == "<" else lambda: load()[0]
        if opcode == "getelementptr":
            return self._element(instruction)
        getters = [self._getter(each) for each in operands if each.value]
        if opcode in ("extractelement", "insertelement", "shufflevector"):
            return lambda: _rearranged(opcode, *(get() for get in getters))
        if opcode == "bitcast" and "ptr" not in instruction.type:
            return lambda: _reinterpreted(getters[0](), operands[0].type, instruction.type)
        if instruction.callee[0] == "dot":
            return lambda: _dot(*(get() for get in getters))
        function = self._work_item(instruction.callee[0]) or function_of(instruction)
        return lambda: _lane_by_lane(function, [get() for get in getters]) if function else None

    def _work_item(self, name: str) -> Callable[..., Any] | None:
        if not name.startswith("get_"):
            return None
        sizes, local = (np.array((*each, 1, 1, 1)[:3]) for each in self._launch[:2])
        ids = self._warps.ids
        known: dict[str, Callable[[int], Any]] = {
            "get_global_id": lambda d: ids[d], "get_local_id": lambda d: ids[d] % local[d],
            "get_group_id": lambda d: ids[d] // local[d], "get_global_size": lambda d: sizes[d],
            "get_local_size": lambda d: local[d], "get_enqueued_local_size": lambda d: local[d],
            "get_num_groups": lambda d: -(-sizes[d] // local[d]),
            "get_global_offset": lambda d: np.int64(0),
        }  # fmt: skip
        if name not in known:
            return None
        return lambda d: known[name](d) if not d.ndim and 0 <= d < 3 else None

    def _element(self, instruction: Instruction) -> Getter:
        base, fixed, strides = self._function.strides(instruction)
        getters = [self._getter(base), *(self._getter(index) for index, _ in strides)]
        sizes = [1, *(stride for _, stride in strides)]

        def address(*parts: Any) -> Any:
            return sum(map(np.multiply, parts, sizes), fixed)

        return lambda: _lane_by_lane(address, [get() for get in getters])

    def _address(self, operation: Operation) -> Getter:
        pointer = self._getter(Operand("ptr", operation.pointer))
        first = self._getter(operation.first or Operand("i64", "0"))
        return lambda: _lane_by_lane(lambda p, i: p + i * operation.size, [pointer(), first()])

    def _recording(self, operation: Operation) -> Getter:
        address, kept = self._address(operation), self.addresses[operation]

        def record() -> None:
            if len(kept) < _RECORDED and (value := address()) is not None:
                kept.append(np.where(self._mask, value, NOWHERE).reshape(-1, WARP))

        return record

    def _roots(self, operation: Operation) -> set[str]:
        return self._reading.memory.roots(operation.pointer)

    def _is_shared(self, operation: Operation) -> bool:
        roots = self._roots(operation)
        return bool(
            roots & self._reading.arrays.keys() or roots & self._function.local_arrays.keys()
        )

    def _offsets(self, operation: Operation, size: int, lanes: int) -> Callable[[], list[Any]]:
        """Of each lane, from the start of the only array that the operation can be on."""
        address, roots = self._address(operation), self._roots(operation)
        base = self._bases.get(min(roots)) if len(roots) == 1 else None

        def offsets() -> list[Any]:
            if base is None or (first := address()) is None:
                return [None] * lanes
            return [first - (base - lane * size) for lane in range(lanes)]

        return offsets

    def _load(self, operation: Operation, dtype: np.dtype[Any] | None, lanes: int) -> Getter:
        """It gives a list of the lanes."""
        if not dtype:
            return lambda: [None] * lanes
        root, size = min(self._roots(operation), default=""), dtype.itemsize
        offsets = self._offsets(operation, size, lanes)
        widened = dtype.type if dtype.kind == "f" else np.int64

        def lane(offset: Any) -> Any:
            if root in self._private:
                return self._private[root].load(offset, dtype, self._mask)
            if offset is None or len(raw := self._data.get(root, ())) < size:
                return None
            data = np.asarray(raw[: len(raw) // size * size]).view(dtype)
            return widened(data.take(offset // size, mode="clip"))

        return lambda: list(map(lane, offsets()))

    def _store(self, operation: Operation) -> Getter:
        """Only a private array is followed. Any other is no longer as the job gave it."""
        instruction, roots = operation.instruction, self._roots(operation)
        array = self._private.get(min(roots, default=""))
        if not array or len(roots) > 1 or operation.length or operation.atomic:
            return lambda: self._forget(roots)
        first, second, *_ = instruction.operands
        get, dtype = self._getter(first), _dtype_in_memory(instruction, lanes_of(first.type)[1])
        lanes = lanes_of(first.type)[0]
        if instruction.callee[0].startswith("llvm.mem"):
            dtype = np.dtype("i1" if operation.size % 4 else "i4")
            lanes, source = operation.size // dtype.itemsize, self.operations[instruction][-1]
            byte, spread = self._getter(second), lambda value: (value & 255) * 0x01010101
            get = (
                self._load(source, dtype, lanes)
                if source.reads
                else lambda: _lane_by_lane(spread, [byte()])
            )
        if not dtype:
            return array.forget
        offsets = self._offsets(operation, dtype.itemsize, lanes)

        def store() -> None:
            value = None if instruction.block in self.doubtful else get()
            values = value if isinstance(value, list) else [value] * lanes
            for offset, own in zip(offsets(), values, strict=True):
                array.store(offset, dtype, self._mask, own)
            self.effort += _VECTOR_EFFORT * lanes

        return store

    def _forget(self, roots: set[str]) -> None:
        for root in roots:
            self._data.pop(root, None)
            if root in self._private:
                self._private[root].forget()

    def _parameters(self) -> Iterator[tuple[str, Any]]:
        for position, (type_, name) in enumerate(self._function.parameters):
            lanes, element = lanes_of(type_)
            if type_.startswith("ptr"):
                yield name, self._bases[name]
            elif (dtype := dtype_of(element)) and (raw := self._launch.scalars.get(position)):
                numbers = np.frombuffer(raw, dtype)[:lanes]
                numbers = numbers if dtype.kind == "f" else numbers.astype(np.int64)
                yield name, list(numbers) if type_[0] == "<" else numbers[0]

    def _contents(self, arrays: Mapping[int, NDArray[Any]]) -> Iterator[tuple[str, NDArray[Any]]]:
        """The bytes of the job's arrays, of structs that are passed by value, and of tables."""
        memory = self._reading.memory
        for position, (type_, name) in enumerate(self._function.parameters):
            if name in self._reading.arrays and position in arrays:
                yield name, arrays[position]
            elif type_ == "ptr" and name not in memory.escapes:
                yield name, np.frombuffer(self._launch.scalars.get(position, b""), np.uint8)
        for name in set().union(*map(self._roots, memory.operations)):
            if raw := table(self._function, name):
                yield name, np.frombuffer(raw, np.uint8)


def _dtype_in_memory(instruction: Instruction, element: str) -> np.dtype[Any] | None:
    return None if "half" in instruction.callee[0] else dtype_of(element)


def _lane_by_lane(function: Callable[..., Any], values: list[Any]) -> Any:
    for each in values:
        if each is None:
            return None
        if isinstance(each, list):
            lanes = (v if isinstance(v, list) else [v] * len(each) for v in values)
            return [_lane_by_lane(function, list(own)) for own in zip(*lanes, strict=True)]
    return function(*values)


def _dot(one: Any, other: Any) -> Any:
    products = _lane_by_lane(np.multiply, [one, other])
    is_vector = isinstance(products, list)
    return _lane_by_lane(lambda *each: sum(each), products) if is_vector else products


def _reinterpreted(value: Any, old: str, new: str) -> Any:
    lanes, before, after = (
        value if old[0] == "<" else [value],
        *(dtype_of(lanes_of(t)[1]) for t in (old, new)),
    )
    if not (before and after and lanes) or any(each is None for each in lanes):
        return None
    numbers = np.stack(np.broadcast_arrays(*lanes), axis=-1).astype(before).view(after)
    found = list(numbers.T if after.kind == "f" else numbers.T.astype(np.int64))
    return found if new[0] == "<" else found[0]


def _rearranged(opcode: str, vector: Any, *rest: Any) -> Any:
    *others, chosen = rest
    if vector is None or chosen is None or (opcode != "shufflevector" and chosen.ndim):
        return None
    if opcode == "extractelement":
        return vector[chosen % len(vector)]
    if opcode == "insertelement":
        return [others[0] if lane == chosen else each for lane, each in enumerate(vector)]
    both = [*vector, *(others[0] or [None] * len(vector))]
    return [None if lane is None else both[lane] for lane in chosen]
