"""A kernel's atomics, which decide how the devices' copies of an array can merge."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lab.compiler.flow import Flow
from lab.compiler.ir import Function, Instruction
from lab.compiler.operations import Memory, Operation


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
