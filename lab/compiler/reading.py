"""What the lab's own compiler finds in a kernel, as one device compiles it."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from lab.compiler import branches
from lab.compiler.atomics import Atomic, find_atomics
from lab.compiler.clang import Unreadable, compile_kernel
from lab.compiler.evaluator import Evaluator, Invocation
from lab.compiler.flow import Flow
from lab.compiler.ir import Function, Instruction
from lab.compiler.operations import UNTRACED, Memory, alignment_of
from lab.compiler.signature import Parameter, Struct
from lab.compiler.source import Source
from lab.compiler.touches import Axis, Touch, find_touches

_ABOUT_GROUP = re.compile(r"get_(local|group|enqueued|num)_|barrier|(work|sub)_group|^$")
_SURPRISES = LookupError, ValueError  # another clang may write IR in other ways
_MOST_SOLUTIONS = 16  # that are kept for one kernel


class Solution:
    """The touches of each array parameter, by position, in one launch.

    scalars: those of the launch that it depends on.
    """

    def __init__(self, reading: "Reading", launch: Invocation) -> None:
        self._evaluator = Evaluator(reading.function, reading.flow, reading.memory, launch)
        self.quote, self.escapes, names = reading.quote, reading.escapes, set(reading.arrays)
        self.touches: dict[int, list[Touch]] = {
            position: [] for position in reading.arrays.values()
        }
        for touch in find_touches(self._evaluator, reading.flow, reading.memory, names):
            for root in touch.roots & names:
                self.touches[reading.arrays[root]].append(touch)
        self.sizes = launch.global_size, reading.asks_about_group and launch.local_size
        self.scalars = {i: launch.scalars.get(i) for i in self._evaluator.asked}
        self.footprints: dict[object, Any] = {}

    def axis(self, dimension: int, group_size: int) -> Axis:
        parts = self._evaluator.group_and_local(dimension, group_size)
        return Axis(dimension, group_size, self._evaluator.ids[dimension], *parts)


class Reading:
    """What holds for any launch of a kernel. Parameters go by their positions."""

    def __init__(
        self, module: str, name: str, source: Source, parameters: Sequence[Parameter]
    ) -> None:
        self._source, self.function = source, (function := Function(module, name))
        if len(function.parameters) != len(parameters):
            raise Unreadable("clang and the driver find different parameters")
        self.flow, self.memory = Flow(function), (memory := Memory(function))
        self.arrays = {
            own.value: position
            for position, own in enumerate(function.parameters)
            if parameters[position].space in ("global", "constant")
        }
        self.escapes = {self.arrays[r]: at for r, at in memory.escapes.items() if r in self.arrays}
        self.written = set(self.escapes)
        # A built-in function that takes a pointer may take it for one to any vector.
        self.alignments = {i: 128 if "Dv" in at.text else 1 for i, at in self.escapes.items()}
        for operation in memory.operations:
            for position in self.positions(operation.pointer):
                self.written |= {position} if operation.writes else set()
                self.alignments[position] = max(
                    self.alignments.get(position, 1), alignment_of(operation)
                )
        self.atomics: dict[int, list[Atomic]] = {position: [] for position in self.arrays.values()}
        for atomic in find_atomics(function, self.flow, memory, self.quote):
            for position in self.positions(atomic.pointer):
                self.atomics[position].append(atomic)
        calls = {each.callee[0] for each in function.instructions if each.opcode == "call"}
        self.has_barrier = any("barrier" in name for name in calls)
        self.asks_about_group = "addrspace(3)" in function.body or any(
            map(_ABOUT_GROUP.search, calls)
        )
        self.program_variables = self._program_variables()
        self.structs = {
            int(name.rpartition("_")[2]): self._struct(text)
            for name, text in function.variables.items()
            if name.startswith("@lab_type_")
        }
        self._solutions = deque[Solution](maxlen=_MOST_SOLUTIONS)

    def quote(self, instruction: Instruction) -> str:
        return self._source.quote(*self.function.place(instruction))

    def solve(self, launch: Invocation) -> Solution:
        """An earlier solution serves, if only scalars that decide no address differ."""
        sizes = launch.global_size, self.asks_about_group and launch.local_size
        for each in tuple(self._solutions):
            if each.sizes == sizes and all(
                launch.scalars.get(i) == v for i, v in each.scalars.items()
            ):
                return each
        try:
            self._solutions.appendleft(solution := Solution(self, launch))
        except RecursionError:
            raise Unreadable("an index comes from too long a chain of operations") from None
        except _SURPRISES as error:
            raise Unreadable(f"its IR has a form that the lab does not know ({error!r})") from None
        return solution

    def positions(self, pointer: str) -> set[int]:
        """The positions of the array parameters that a pointer may point into."""
        roots = self.memory.roots(pointer)
        own = {self.arrays[root] for root in roots if root in self.arrays}
        return own | self.escapes.keys() if UNTRACED in roots else own

    def _program_variables(self) -> list[str]:
        """The global variables that this kernel writes, or uses and shares with another."""
        memory = self.memory
        used = {root: False for each in memory.operations for root in memory.roots(each.pointer)}
        used |= {
            r: True for each in memory.operations if each.writes for r in memory.roots(each.pointer)
        }
        used |= dict.fromkeys(memory.escapes, True)
        has_others = len(re.findall(r"\b(?:__)?kernel\b", self._source.text)) > 1
        return [
            name[1:].rpartition(".")[2]
            for name, is_written in used.items()
            if "addrspace(1) global" in self.function.variables.get(name, "")
            if is_written or has_others
        ]

    def _struct(self, declaration: str) -> Struct:
        type_ = declaration.partition(" constant ")[2].rpartition(", align")[0]
        scalars = set(self.function.scalars(type_))
        kinds = frozenset((each[0] not in "ip", self.function.layout(each)[0]) for each in scalars)
        is_union = "%union" in type_ + self.function.structs.get(type_, "")
        return Struct(kinds, is_union, self.function.dtype(type_))


def read_kernel(
    source: Source, name: str, parameters: Sequence[Parameter], marks: str, address_bits: int
) -> Reading | Unreadable:
    """`marks` are the branches that the device takes, as `branches.taken` gives them.

    A source that is valid in version 1.2 means the same in later ones, so drivers can share that.
    """
    if not marks and not (source.binary or source.enqueues):
        return Unreadable("the driver did not show which #if branches it takes")
    read = partial(_read, source, name, tuple(parameters), marks[:-1], address_bits)
    reading = read("CL1.2")
    needs_more = isinstance(reading, Unreadable) and branches.has_version_2(marks)
    return read("CL2.0") if needs_more else reading


@lru_cache(maxsize=256)
def _read(
    source: Source,
    name: str,
    parameters: tuple[Parameter, ...],
    marks: str,
    address_bits: int,
    version: str,
) -> Reading | Unreadable:
    if source.binary:
        return Unreadable("it is a binary")
    if source.enqueues:
        return Unreadable("it enqueues other kernels")
    structs: Mapping[int, str] = {
        position: re.sub(r"\b__(global|constant)\b", "", each.type_name)
        for position, each in enumerate(parameters)
        if each.space in ("global", "constant") and each.scalar is None and each.size
    }
    text = branches.settled(source.text, marks) + "".join(
        f"extern constant __typeof__({type_}) lab_type_{i};\n"
        f"constant void *constant lab_use_{i} = &lab_type_{i};\n"
        for i, type_ in structs.items()
    )
    options = [f"-cl-std={version}", "-target", "spir64" if address_bits == 64 else "spir"]
    options += [each for each in source.options if each == "-cl-single-precision-constant"]
    try:
        return Reading(compile_kernel(text, name, options), name, source, parameters)
    except Unreadable as reason:
        return reason.with_traceback(None)
    except _SURPRISES as error:
        return Unreadable(f"its IR has a form that the lab does not know ({error!r})")
