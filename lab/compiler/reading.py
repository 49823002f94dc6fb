"""What the lab's own compiler finds in a kernel, as one device compiles it."""

import re
import threading
from collections import deque
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from lab.compiler import budget, preprocessor
from lab.compiler.clang import Unreadable, compile_source, inlined, translated
from lab.compiler.evaluator import Invocation
from lab.compiler.ir import Flow, Function, Instruction, lanes_of
from lab.compiler.operations import UNTRACED, Atomic, Memory, alignment_of, find_atomics
from lab.compiler.signature import Struct, built_in_type, has_size
from lab.compiler.source import Source
from lab.compiler.touches import Solution
from lab.devices.threads import first_done, in_background
from lab.records.counts import SourceLine

_ABOUT_GROUP = re.compile(r"get_(local|group|enqueued|num)_|barrier|(work|sub)_group|^$")
_ABOUT_RANGE = {"get_global_size", "get_num_groups", "get_global_linear_id", ""}
_ABOUT_CHUNK = _ABOUT_RANGE | {"get_group_id", "get_global_offset"}
_SURPRISES = LookupError, ValueError  # another clang may write IR in other ways
_MOST_SOLUTIONS = 16  # that are kept for one kernel
_DIVISIONS = ("sdiv", "udiv", "srem", "urem")


class ParsedKernel:
    """What holds for any launch of a kernel. Parameters go by their positions.

    marks: the #if branches that it was compiled with.
    lock: threads share its solutions, which fill in as they are asked.
    """

    def __init__(self, function: Function, source: Source, marks: str) -> None:
        self._source, self.function, self.marks = source, function, marks
        self.is_spirv = source.is_spirv
        self.flow, self.memory = Flow(function), (memory := Memory(function))
        self.arrays = {
            own.value: position
            for position, own in enumerate(function.parameters)
            if own.type in ("ptr addrspace(1)", "ptr addrspace(2)")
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
        if "__builtin_assume" in source.text:  # it may count on a buffer's own alignment
            self.alignments = dict.fromkeys(self.alignments, 128)
        self.atomics: dict[int, list[Atomic]] = {position: [] for position in self.arrays.values()}
        for atomic in find_atomics(function, self.flow, memory, self.quote):
            for position in self.positions(atomic.pointer):
                self.atomics[position].append(atomic)
        calls = {each.callee[0] for each in function.instructions if each.opcode == "call"}
        self.calls = calls
        self.has_barrier = any("barrier" in name for name in calls)
        self.asks_about_group = "addrspace(3)" in function.body or any(
            map(_ABOUT_GROUP.search, calls)
        )
        self.asks_about_range = bool(calls & _ABOUT_RANGE)
        self.prints = any("printf" in name for name in calls)
        self.has_others = preprocessor.kernel_count(source.all_text) > 1 or source.is_spirv
        # SPIR-V has no prelude, so these would tell a chunk from the whole launch.
        self.chunk_shows = sorted(calls & _ABOUT_CHUNK) if source.is_spirv else []
        self.program_variables = self._program_variables()
        self.lock, self._solutions = threading.RLock(), deque[Solution](maxlen=_MOST_SOLUTIONS)

    @cached_property
    def is_steered_by_data(self) -> bool:
        """Whether what it loads may decide when a loop ends, a divisor, or an index into memory
        that is not an argument's.
        """
        function, flow = self.function, self.flow
        pending = [each.instruction for each in self.memory.operations if each.reads]
        merges = [e for e in function.instructions if e.opcode == "phi"]
        joins = [each for each in merges if len(flow.entries.get(each.block, ())) > 1]
        steered: set[Instruction] = set()
        while pending:
            if (each := pending.pop()) not in steered:
                steered.add(each)
                pending += function.users.get(each.name, [])
                pending += joins if each.opcode in ("br", "switch") else []
        exits = {block for loop in flow.bodies for block in flow.exits(loop)}
        names = {each.name for each in steered}
        divisors = (e.operands[1].value for e in steered if e.opcode in _DIVISIONS)
        pointers = (e.pointer for e in self.memory.operations if not self.positions(e.pointer))
        ends_a_loop = any(e.opcode in ("br", "switch") and e.block in exits for e in steered)
        return ends_a_loop or not names.isdisjoint([*divisors, *pointers])

    def quote(self, instruction: Instruction) -> str:
        return self._source.quote(*self.function.place(instruction))

    def locate(self, instruction: Instruction) -> SourceLine:
        return self._source.locate(*self.function.place(instruction))

    @property
    def follows_pointers(self) -> bool:
        """Whether it may use an address that it has read from memory."""
        memory = self.memory
        is_used = any(UNTRACED in memory.roots(each.pointer) for each in memory.operations)
        return is_used or UNTRACED in memory.escapes

    def stored_floats(self, positions: Collection[int]) -> np.dtype[Any] | None:
        """The one type of float that it stores through those parameters, if it stores no other."""
        types = {
            lanes_of(each.instruction.operands[0].type)[1] if not each.atomic else ""
            for each in self.memory.operations
            if each.writes and self.positions(each.pointer).intersection(positions)
        }
        is_float = len(types) == 1 and types <= {"half", "float", "double"}
        return self.function.dtype(types.pop()) if is_float else None

    def calls_with(self, position: int) -> set[str]:
        """The functions that a parameter is passed to, such as read_imagef."""
        users = self.function.users.get(self.function.parameters[position].value, ())
        return {each.callee[0] for each in users if each.opcode == "call"}

    def solve(self, launch: Invocation) -> Solution:
        """An earlier solution serves, if only scalars that decide no address differ."""
        for each in self._solutions:
            earlier = each.launch
            if (
                earlier.global_size == launch.global_size
                and (earlier.local_size == launch.local_size or not self.asks_about_group)
                and all(launch.scalars.get(i) == earlier.scalars.get(i) for i in each.deciding)
            ):
                return each
        try:
            with budget.limited():
                solution = Solution(self.function, self.flow, self.memory, self.arrays, launch)
        except RecursionError:
            raise Unreadable("an index comes from too long a chain of operations") from None
        except _SURPRISES as error:
            raise Unreadable(f"its IR has a form that the lab does not know ({error!r})") from None
        self._solutions.appendleft(solution)
        return solution

    def positions(self, pointer: str) -> set[int]:
        """The positions of the array parameters that a pointer may point into."""
        roots = self.memory.roots(pointer)
        own = {self.arrays[root] for root in roots if root in self.arrays}
        return own | self.escapes.keys() if UNTRACED in roots else own

    @cached_property
    def types(self) -> Mapping[int, dict[str, Any]]:
        """What each parameter's typedefs stand for, as fields of a `Parameter`."""
        function, types = self.function, dict[int, dict[str, Any]]()
        for position, name in enumerate(function.parameter_types()):
            declaration = function.variables.get(f"@lab_type_{position}", "")
            type_ = declaration.partition(" constant ")[2].rpartition(", align")[0]
            type_ = type_ or next(
                (t for t in (f"%{name}", f'%"{name}"') if t in function.structs), ""
            )
            if built_in := built_in_type(name):
                types[position] = {"scalar": built_in[0], "size": built_in[1]}
            elif re.fullmatch(r"i\d+", type_):  # an enum
                types[position] = {"scalar": function.dtype(type_), "size": int(type_[1:]) // 8}
            elif scalars := type_ and set(function.scalars(type_)):
                kinds = frozenset((s[0] not in "ip", function.layout(s)[0]) for s in scalars)
                is_union = "%union" in type_ + function.structs.get(type_, "")
                struct = Struct(kinds, is_union, function.dtype(type_))
                types[position] = {"size": function.layout(type_)[0], "struct": struct}
        return types

    def _program_variables(self) -> list[str]:
        """The global variables that this kernel writes, or uses and shares with another."""
        memory = self.memory
        used = {root: False for each in memory.operations for root in memory.roots(each.pointer)}
        used |= {
            r: True for each in memory.operations if each.writes for r in memory.roots(each.pointer)
        }
        used |= dict.fromkeys(memory.escapes, True)
        return [
            name[1:].rpartition(".")[2]
            for name, is_written in used.items()
            if "addrspace(1) global" in self.function.variables.get(name, "")
            if is_written or self.has_others
        ]


@lru_cache(maxsize=256)
def start_reading(
    source: Source, name: str, marks: str | None = None, address_bits: int = 64
) -> Future[ParsedKernel | Unreadable]:
    """With no `marks`, clang takes the branches that it would by itself. That needs no driver."""
    return in_background(_parse, source, name, marks, address_bits)


def read_kernel(
    source: Source, name: str, marks: str, address_bits: int
) -> ParsedKernel | Unreadable:
    """`marks` are the branches that the device takes, as `preprocessor.taken` gives them.

    A source that is valid in version 1.2 means the same in later ones, so drivers can share that.
    """
    if source.is_spirv:
        return _awaited(start_reading(source, name))
    if source.binary or source.enqueues:
        return Unreadable("it is a binary" if source.binary else "it enqueues other kernels")
    if not marks:
        return Unreadable("the driver did not show which #if branches it takes")
    reading = _awaited(start_reading(source, name))
    if isinstance(reading, Unreadable) or (reading.marks, address_bits) != (marks[:-1], 64):
        for own in dict.fromkeys([f"{marks[:-1]}0", marks]):
            reading = _awaited(start_reading(source, name, own, address_bits))
            if isinstance(reading, ParsedKernel):
                break
    return reading


def _awaited(future: Future[ParsedKernel | Unreadable]) -> ParsedKernel | Unreadable:
    if first_done([future]).exception():  # such as a missing clang, which the user may yet mend
        start_reading.cache_clear()
    return future.result()


def _parse(source: Source, name: str, marks: str | None, bits: int) -> ParsedKernel | Unreadable:
    text = preprocessor.settled(source.text, marks) if marks else preprocessor.marked(source.text)
    version = "CL2.0" if marks and preprocessor.has_version_2(marks) else "CL1.2"
    options = [f"-cl-std={version}", *["-target", "spir"] * (bits == 32)]
    options += [each for each in source.options if each == "-cl-single-precision-constant"]
    try:
        if source.is_spirv:
            return ParsedKernel(_function_of_spirv(source.binary, name), source, "")
        if not marks and re.search(r"#\s*include", preprocessor.code_of(text)):
            raise Unreadable("the branches of a header that the driver finds are not marked")
        libraries = [_library(each, options) for each in source.libraries]
        module = compile_source(text, options)
        taken = marks or preprocessor.taken(re.findall(r"(?m)^define .*? @(\w+)\(", module))
        function = Function(inlined(module, name, libraries), name)
        # The IR has a struct only if something uses it, so a variable of each type is declared.
        if uses := "".join(
            f"extern constant __typeof__({type_}) lab_type_{i};\n"
            f"constant void *constant lab_use_{i} = &lab_type_{i};\n"
            for i, type_ in enumerate(function.parameter_types())
            if has_size(type_) and not built_in_type(type_)
        ):
            module = compile_source(text + uses, options)
            function = Function(inlined(module, name, libraries), name)
        return ParsedKernel(function, source, taken[:-1])
    except Unreadable as reason:
        return reason.with_traceback(None)
    except _SURPRISES as error:
        return Unreadable(f"its IR has a form that the lab does not know ({error!r})")


def _library(library: Source, options: list[str]) -> str:
    if not preprocessor.is_alike_everywhere(library.text):
        raise Unreadable("the branches of a unit that is linked with it are not marked")
    return compile_source(library.text, options)


def _function_of_spirv(spirv: bytes, name: str) -> Function:
    function = Function(inlined(translated(spirv), name), name)
    if "@__spirv_BuiltIn" in function.body:
        raise Unreadable("its SPIR-V asks about its range in a way that the lab does not know")
    return function
