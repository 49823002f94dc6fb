"""Following a sample of a launch's work-items through the IR, on the job's own data.

It computes only what decides a branch or a global address. It does not follow local or private
memory, so what comes from there is unknown, and it says where that left a count in doubt.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.compiler.evaluator import Invocation
from lab.compiler.ir import NAMES, Instruction, Operand, bits_of, lanes_of
from lab.compiler.operations import Operation
from lab.compiler.reading import ParsedKernel
from lab.compiler.semantics import FLOATS, constant, function_of

WARP = 32  # neighbouring work-items that are sampled together
ROOT_SHIFT = 48  # a pointer is its parameter's position plus one, shifted so, plus an offset
NOWHERE = -1  # the address of a work-item that did not make an access
_WARPS = 256
_MOST_EFFORT, _DIVERGENT_EFFORT = 1_000_000, 8  # in blocks run; about five seconds
_RECORDED = 4  # times that each operation's addresses are kept

Getter = Callable[[], Any]


class Sample:
    """visits: how often the work-items of the whole launch enter each block, by this sample.
    addresses: for each operation on an array, its first few, each as warps × work-items.
    guesses: branches that could not be decided, with the blocks whose visits that leaves unknown.
    """

    def __init__(
        self, reading: ParsedKernel, launch: Invocation, arrays: Mapping[int, NDArray[Any]]
    ) -> None:
        """`arrays` are bytes, by their parameters' positions."""
        self._reading, self._launch, self._arrays = reading, launch, arrays
        self._function, self._flow = reading.function, reading.flow
        self._ids, alive = _sampled_ids(launch)
        self.is_whole = bool(alive.sum() == prod(launch.global_size))
        self.addresses = defaultdict[Operation, list[NDArray[np.int64]]](list)
        self.was_cut_short = False  # its loops had too many iterations to follow
        self.guesses: dict[Instruction, set[str]] = {}
        self._values: dict[str, Any] = dict(self._parameters())
        self._mask, self._written, self._unsure = alive, set[int](), set[str]()
        self._accesses = defaultdict[Instruction, list[Operation]](list)
        for each in reading.memory.operations:
            if reading.memory.roots(each.pointer) & reading.arrays.keys():
                self._accesses[each.instruction].append(each)
        with np.errstate(all="ignore"):
            visits = self._run(alive)
        scale = prod(launch.global_size) / int(alive.sum())
        self.visits = {block: count * scale for block, count in visits.items()}

    def _run(self, alive: NDArray[np.bool]) -> Counter[str]:
        """The innermost loop goes first, so that work-items which parted come together again."""
        flow, needed, everyone = self._flow, self._needed(), int(alive.sum())
        steps = {block: list(self._steps(block, needed)) for block in flow.order}
        edges = {
            (block, target): (self._phis(block, target, needed), target in flow.loops[block])
            for block in flow.order
            for target in flow.successors[block]
        }
        branches = {block: self._branch(block) for block in flow.order}
        visits, effort = Counter[str](), 0
        pending = {(0, False, 0): (alive, everyone)}
        while pending:
            (*_, rank), (mask, count) = (key := min(pending)), pending.pop(key)
            block, self._mask, self._is_all = flow.order[rank], mask, count == everyone
            visits[block] += count
            effort += 1 if self._is_all else _DIVERGENT_EFFORT
            if effort > _MOST_EFFORT:
                self.guesses[self._function.blocks[block][-1]] = set(flow.order)
                self.was_cut_short = True
                break
            for step in steps[block]:
                step()
            for target, own in branches[block]():
                size = count if own is mask else int(np.count_nonzero(own))
                if size:
                    phis, is_back = edges[block, target]
                    self._mask, self._is_all = own, size == everyone
                    for name, value in [(name, get()) for name, get in phis]:
                        self._set(name, None if target in self._unsure else value)
                    key = -len(flow.loops[target]), is_back, flow.rank[target]
                    others, more = pending.get(key, (None, 0))
                    pending[key] = own if others is None else own | others, size + more
        return visits

    def _needed(self) -> set[str]:
        function = self._function
        texts = [block[-1].text for block in function.blocks.values()]
        for each in (operation for own in self._accesses.values() for operation in own):
            texts += [each.pointer, each.first.value if each.first else ""]
        needed, names = set[str](), NAMES.findall(" ".join(texts))
        while names:
            if (name := names.pop()) not in needed and name in function.definitions:
                needed.add(name)
                names += NAMES.findall(function.definitions[name].text)
        return needed

    def _steps(self, block: str, needed: set[str]) -> Iterator[Getter]:
        for instruction in self._function.blocks[block]:
            if instruction.name in needed and instruction.opcode != "phi":
                name, compute = instruction.name, self._computation(instruction)
                yield lambda name=name, compute=compute: self._set(name, compute())  # type: ignore[misc]
            yield from map(self._recording, self._accesses.get(instruction, ()))

    def _phis(self, block: str, target: str, needed: set[str]) -> list[tuple[str, Getter]]:
        phis = (each for each in self._function.blocks[target] if each.opcode == "phi")
        return [
            (phi.name, self._getter(Operand(phi.type, value)))
            for phi in phis
            for value, source in phi.incoming
            if phi.name in needed and source == block
        ]

    def _branch(self, block: str) -> Callable[[], list[tuple[str, NDArray[np.bool]]]]:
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

        def follow() -> list[tuple[str, NDArray[np.bool]]]:
            if (value := get()) is None:
                return [(self._guess(block), self._mask)]
            if not value.ndim:
                return [(cases.get(int(value), default), self._mask)]
            ways = [(target, self._mask & (value == case)) for case, target in cases.items()]
            return [*ways, (default, self._mask & ~np.isin(value, list(cases)))]

        return follow

    def _guess(self, block: str) -> str:
        """Choose a branch whose test is unknown, leaving a loop if possible.

        Whatever the guess may have changed is unknown from then on.
        """
        flow, last = self._flow, self._function.blocks[block][-1]
        if last not in self.guesses:
            doubtful, pending = set[str](), list(flow.successors[block])
            while pending:
                if (name := pending.pop()) not in doubtful:
                    self._unsure.add(name)
                    if name == block or not flow.always_leads_to(block, [name]):
                        doubtful.add(name)
                        pending += flow.successors[name]
            self.guesses[last] = doubtful
        return str(min(flow.successors[block], key=lambda target: len(flow.loops[target])))

    def _set(self, name: str, value: Any) -> None:
        is_new = self._is_all or name not in self._values
        self._values[name] = value if is_new else self._merged(value, self._values[name])

    def _merged(self, new: Any, old: Any) -> Any:
        if new is None or old is None:
            return None
        if isinstance(new, list):
            return list(map(self._merged, new, old))
        return np.where(self._mask, new, old)

    def _getter(self, operand: Operand) -> Getter:
        if operand.value[0] == "%":
            return lambda: self._values.get(operand.value)
        value = constant(operand)
        return lambda: value

    def _computation(self, instruction: Instruction) -> Getter:
        opcode, operands = instruction.opcode, instruction.operands
        if (accesses := self._accesses.get(instruction)) and not accesses[0].writes:
            return self._load(accesses[0])
        if opcode == "getelementptr":
            return self._element(instruction)
        getters = [self._getter(each) for each in operands if each.value]
        if opcode in ("extractelement", "insertelement", "shufflevector"):
            return lambda: _rearranged(opcode, *(get() for get in getters))
        if instruction.callee[0] == "dot":
            return lambda: _dot(*(get() for get in getters))
        function = self._work_item(instruction.callee[0]) or function_of(instruction)
        return lambda: _lane_by_lane(function, [get() for get in getters]) if function else None

    def _work_item(self, name: str) -> Callable[..., Any] | None:
        if not name.startswith("get_"):
            return None
        sizes, local = (np.array((*each, 1, 1, 1)[:3]) for each in self._launch[:2])
        ids = self._ids
        known: dict[str, Any] = {
            "get_global_id": ids, "get_local_id": ids % local[:, None],
            "get_group_id": ids // local[:, None], "get_global_size": sizes,
            "get_local_size": local, "get_enqueued_local_size": local,
            "get_num_groups": -(-sizes // local), "get_global_offset": 0 * sizes,
        }  # fmt: skip
        if name not in known:
            return None
        return lambda d: known[name][d] if not d.ndim and 0 <= d < 3 else None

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
        roots = self._reading.memory.roots(operation.pointer) & self._reading.arrays.keys()
        written = {self._reading.arrays[root] for root in roots if operation.writes}

        def record() -> None:
            self._written |= written
            if len(kept) < _RECORDED and (value := address()) is not None:
                kept.append(np.where(self._mask, value, NOWHERE).reshape(-1, WARP))

        return record

    def _load(self, operation: Operation) -> Getter:
        """An array that the kernel has begun to write is no longer as the job gave it."""
        address, type_ = self._address(operation), operation.instruction.type
        lanes, element = lanes_of(type_)
        root, *others = self._reading.memory.roots(operation.pointer)
        position = self._reading.arrays.get(root, -1)
        dtype = _dtype(element)
        if (
            others
            or position not in self._arrays
            or not dtype
            or "half" in operation.instruction.callee[0]
        ):
            return lambda: None
        raw = self._arrays[position]
        data = raw[: raw.size // dtype.itemsize * dtype.itemsize].view(dtype)
        widened = dtype.type if dtype.kind == "f" else np.int64

        def load() -> Any:
            if position in self._written or not data.size or (value := address()) is None:
                return None
            first = (value - (position + 1 << ROOT_SHIFT)) // dtype.itemsize
            found = [widened(data.take(first + lane, mode="clip")) for lane in range(lanes)]
            return found if type_[0] == "<" else found[0]

        return load

    def _parameters(self) -> Iterator[tuple[str, Any]]:
        for position, (type_, name) in enumerate(self._function.parameters):
            lanes, element = lanes_of(type_)
            if name in self._reading.arrays:
                yield name, np.int64(position + 1 << ROOT_SHIFT)
            elif (dtype := _dtype(element)) and (raw := self._launch.scalars.get(position)):
                numbers = np.frombuffer(raw, dtype)[:lanes]
                numbers = numbers if dtype.kind == "f" else numbers.astype(np.int64)
                yield name, list(numbers) if type_[0] == "<" else numbers[0]


def _sampled_ids(launch: Invocation) -> tuple[NDArray[np.int64], NDArray[np.bool]]:
    """Warps from all over the range, as 3 × work-items, and which of those places are filled."""
    sizes, local = (np.array((*each, 1, 1)[:3]) for each in launch[:2])
    groups, items = -(-sizes // local), prod(local.tolist())
    per_group = -(-items // WARP)
    total = prod(groups.tolist()) * per_group
    count, draw = min(total, _WARPS), np.random.default_rng(0)
    edges = [total * stratum // count for stratum in range(count + 1)]
    group, warp = np.divmod(draw.integers(edges[:-1], edges[1:]), per_group)
    if per_group <= count < total:  # a group's first warp may do more than its others
        warp = np.arange(count) % per_group
    within = (warp[:, None] * WARP + np.arange(WARP)).ravel()
    ids = np.array(np.unravel_index(group.repeat(WARP), groups, order="F")) * local[:, None]
    ids += np.array(np.unravel_index(within % items, local, order="F"))
    return ids, (within < items) & (ids < sizes[:, None]).all(axis=0)


def _dtype(type_: str) -> np.dtype[Any] | None:
    if type_ in FLOATS:
        return np.dtype(FLOATS[type_])
    is_integer = type_[0] == "i" and bits_of(type_) in (8, 16, 32, 64)
    return np.dtype(f"i{bits_of(type_) // 8}") if is_integer else None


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
