"""A kernel's operations on memory, what each pointer is from, and how its atomics merge."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lab.compiler.ir import NAMES, Flow, Function, Instruction, Operand, lanes_of, split

UNTRACED = "?"  # the root of a pointer that comes from memory or from an integer
_LONGEST_TEST = 16  # operations in a row, between an index and a condition that may bound it
_DERIVING = ("getelementptr", "bitcast", "addrspacecast", "phi", "select", "freeze")
_HARMLESS = ("llvm.lifetime", "llvm.dbg", "llvm.experimental.noalias", "prefetch")
_VECTOR_CALL = re.compile(r"v(load|store)(a?)(_half)?(\d*)(?:_rt.)?")
_ATOMIC_CALL = re.compile(r"atom(?:ic)?_(?:fetch_)?(\w+?)(?:_explicit)?")
_COPIED_TYPE = re.compile(r"PU\d+\w+?\d(?:Dv(\d+)_)?(Dh|[a-z])")
_BYTES = {"c": 1, "a": 1, "h": 1, "s": 2, "t": 2, "Dh": 2, "i": 4, "j": 4, "f": 4}  # or else 8
_MERGES = dict.fromkeys(["add", "sub", "inc", "dec"], "sum") | {
    name: name for name in ("min", "max", "and", "or", "xor")
}


class Operation(NamedTuple):
    """`length` elements of `size` bytes, `stride` elements apart, from element `first` on."""

    instruction: Instruction
    pointer: str
    size: int
    reads: bool
    writes: bool
    atomic: str | None = None  # the merge= that does the same, or "exchange"
    first: Operand | None = None
    length: Operand | None = None
    stride: Operand | None = None
    is_padded: bool = False  # a vector of three, whose fourth place may or may not be touched


class Memory:
    """roots: for each pointer, the parameters, variables and allocas that it may point into.
    escapes: for a root, an instruction that uses it in a way that cannot be followed.
    """

    def __init__(self, function: Function) -> None:
        self._function = function
        self._roots = {each.value: {each.value} for each in function.parameters}
        self._trace_pointers()
        self.operations: list[Operation] = []
        self.escapes: dict[str, Instruction] = {}
        for instruction in function.instructions:
            if "ptr" not in instruction.text or instruction.opcode in (*_DERIVING, "icmp"):
                continue
            if instruction.callee[0].startswith(_HARMLESS):
                continue
            found = list(_operations(function, instruction))
            self.operations += found
            names = NAMES.findall(instruction.text)
            for each in found:
                for name in NAMES.findall(each.pointer):
                    names.remove(name)
            for name in filter(self._is_pointer, names):
                for root in self.roots(name):
                    self.escapes.setdefault(root, instruction)

    @cached_property
    def remote(self) -> set[str]:
        """The values that no address needs, and that are too far from any to bound it.

        A hash, whose only use is to be compared with a constant, is not worth following.
        """
        definitions = self._function.definitions
        pending = [name for each in self.operations for name in NAMES.findall(each.pointer)]
        pending += [
            own.value for e in self.operations for own in (e.first, e.length, e.stride) if own
        ]
        distance: dict[str, int] = {}
        while pending:
            if (name := pending.pop()) not in distance and name in definitions:
                distance[name] = 0
                pending += NAMES.findall(definitions[name].text)
        for name, each in definitions.items():
            if name not in distance and each.opcode != "load":
                sources = (distance.get(other, 0) for other in NAMES.findall(each.text))
                distance[name] = 1 + max(sources, default=0)
        return {name for name, steps in distance.items() if steps > _LONGEST_TEST}

    def roots(self, pointer: str) -> set[str]:
        if pointer[0] == "%":
            return self._roots.get(pointer, {UNTRACED})
        return {UNTRACED} if "inttoptr" in pointer else set(re.findall(r"@[-\w.$]+", pointer))

    def _is_pointer(self, name: str) -> bool:
        return name in self._roots or name in self._function.variables

    def _trace_pointers(self) -> None:
        sources = {}
        for each in self._function.instructions:
            if each.opcode == "alloca":
                self._roots[each.name] = {each.name}
            elif each.opcode in _DERIVING and "ptr" in each.text:
                self._roots[each.name] = set()
                sources[each.name] = (
                    [value for value, _ in each.incoming]
                    if each.opcode == "phi"
                    else [own.value for own in each.operands if own.value and "ptr" in own.type]
                )
        is_growing = True
        while is_growing:
            is_growing = False
            for name, values in sources.items():
                found = set().union(*map(self.roots, values))
                is_growing |= found != self._roots[name]
                self._roots[name] = found


def _operations(function: Function, instruction: Instruction) -> Iterator[Operation]:
    opcode, (name, letters) = instruction.opcode, instruction.callee
    if opcode not in ("load", "store", "atomicrmw", "cmpxchg", "call"):
        return
    operands = instruction.operands

    def size_of(type_: str) -> int:
        return function.layout(type_)[0]

    if opcode in ("load", "store"):
        type_, writes = operands[0].type, opcode == "store"
        plain = Operation(instruction, operands[1].value, size_of(type_), not writes, writes)
        yield plain._replace(is_padded=lanes_of(type_)[0] == 3)
    elif opcode != "call":
        kind = _MERGES.get(instruction.text.split()[0].removeprefix("u"), "exchange")
        yield Operation(instruction, operands[0].value, size_of(operands[1].type), True, True, kind)
    elif name.startswith(("llvm.memcpy", "llvm.memmove", "llvm.memset")):
        target, source, count, *_ = operands
        is_fixed = count.value.isdigit()
        write = Operation(
            instruction, target.value, int(count.value) if is_fixed else 1, False, True
        )
        yield (write := write._replace(length=None if is_fixed else count))
        if "memset" not in name:
            yield write._replace(pointer=source.value, reads=True, writes=False)
    elif not letters:  # so no built-in function
        return
    elif vector := _VECTOR_CALL.fullmatch(name):
        *value, index, pointer = operands
        lanes, element = lanes_of(value[0].type if value else instruction.type)
        is_padded = lanes == 3 and bool(vector[2])
        size = (lanes + is_padded) * (2 if vector[3] else size_of(element))
        writes = bool(value)
        yield Operation(
            instruction, pointer.value, size, not writes, writes, first=index, is_padded=is_padded
        )
    elif name.startswith("async_work_group_") and name.endswith("_copy"):
        if element_type := _COPIED_TYPE.match(letters):
            lanes = int(element_type[1] or 1)
            size = (4 if lanes == 3 else lanes) * _BYTES.get(element_type[2], 8)
            stride = operands[3] if "strided" in name else None
            for pointer, writes in (operands[0], True), (operands[1], False):
                copy = Operation(instruction, pointer.value, size, not writes, writes)
                yield copy._replace(length=operands[2], stride=stride, is_padded=lanes == 3)
    elif (atomic := _ATOMIC_CALL.fullmatch(name)) and operands[0].type.startswith("ptr"):
        types = [instruction.type, *(each.type for each in operands)]
        size = 8 if {"i64", "double"} & set(types) else 4
        if atomic[1] in ("load", "store", "init", "flag_clear"):
            is_load = atomic[1] == "load"
            yield Operation(instruction, operands[0].value, size, is_load, not is_load)
        else:
            kind = _MERGES.get(atomic[1], "exchange")
            yield Operation(instruction, operands[0].value, size, True, True, kind)


def alignment_of(operation: Operation) -> int:
    """What the compiler may assume of its address."""
    instruction = operation.instruction
    text = instruction.text if instruction.opcode == "call" else split(instruction.text)[-1]
    is_vector_wide = instruction.callee[0].startswith(("async", "vloada", "vstorea"))
    stated = map(int, re.findall(r"\balign (\d+)", text))
    return max(stated, default=operation.size if is_vector_wide else 1)


class Atomic(NamedTuple):
    """An atomic, or a loop's volatile read that waits for another work-item's write."""

    pointer: str
    line: str
    merge: str | None  # the merge= that does the same; None for an exchange or a wait
    dtype: np.dtype[Any]
    is_used: bool  # what it returns affects the kernel's results
    may_wait: bool  # a loop goes on, or not, by what it returns

    @property
    def is_signed_order(self) -> bool:
        return self.merge in ("min", "max") and self.dtype.kind != "u"


def find_atomics(
    function: Function, flow: Flow, memory: Memory, quote: Callable[[Instruction], str]
) -> Iterator[Atomic]:
    for operation in memory.operations:
        instruction, loop = operation.instruction, flow.loops.get(operation.instruction.block)
        if loop is None:
            continue
        is_watching = instruction.is_volatile or instruction.callee[0].startswith("atomic_load")
        if not operation.atomic and not (is_watching and operation.reads and loop):
            continue
        affected = _affected(function, memory, instruction)
        if loop and _is_update_loop(flow, memory, operation, loop[-1]):
            affected = [each for each in affected if each.block not in flow.bodies[loop[-1]]]
        branches = {each.block for each in affected if each.opcode == "br"}
        if operation.atomic or branches.intersection(flow.exits(loop[-1])):
            merge = None if operation.atomic == "exchange" else operation.atomic
            place = operation.pointer, quote(instruction)
            yield Atomic(*place, merge, _dtype(operation), bool(affected), bool(affected and loop))


def _dtype(operation: Operation) -> np.dtype[Any]:
    instruction, letters = operation.instruction, operation.instruction.callee[1]
    is_unsigned = instruction.text[0] == "u" or any(x in letters for x in ("j", "Vm", "Atomicm"))
    kind = "f" if instruction.type in ("float", "double") else "u" if is_unsigned else "i"
    return np.dtype(f"{kind}{min(operation.size, 8)}")


def _affected(function: Function, memory: Memory, source: Instruction) -> list[Instruction]:
    """The branches, writes and calls that depend on an instruction's result."""
    pending = [source]
    if source.callee[0].startswith("atomic_compare_exchange"):  # which also returns in memory
        expected = memory.roots(source.operands[1].value)
        pending += [
            each.instruction
            for each in memory.operations
            if each.reads and memory.roots(each.pointer) & expected
        ]
    writers = {each.instruction for each in memory.operations if each.writes}
    seen, affected = set(pending), []
    while pending:
        for user in function.users.get(pending.pop().name, ()):
            if user in writers or not user.name or (user.opcode == "call" and "ptr" in user.text):
                affected.append(user)
            elif user not in seen:
                seen.add(user)
                pending.append(user)
    return affected


def _is_update_loop(flow: Flow, memory: Memory, operation: Operation, loop: str) -> bool:
    """Whether the loop only retries an exchange, which is how floats are added atomically.

    A lock differs in that it exchanges constants.
    """
    writes = [
        each
        for each in memory.operations
        if each.writes and each.instruction.block in flow.bodies[loop]
        if "addrspace" in each.instruction.text or each.atomic
    ]
    roots = memory.roots(operation.pointer)
    if not all(
        each.atomic == "exchange" and memory.roots(each.pointer) == roots for each in writes
    ):
        return False
    values = [own for each in writes for own in each.instruction.operands if own.type[:3] != "ptr"]
    return any(each.value[0] == "%" for each in values)
