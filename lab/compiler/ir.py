"""A kernel's LLVM IR as plain records: its instructions, its types and its control flow."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from lab.compiler.clang import Unreadable

_NAME = r'[%@](?:[-\w.$]+|"[^"]*")'
NAMES = re.compile(_NAME)
_INSTRUCTION = re.compile(
    rf"\s+(?:({_NAME}) = )?(?:tail |notail )?(\w+) ?(.*?)((?:, !\w[\w.]* !\d+)*)"
)
_FLAGS = re.compile(
    r"(?:(?:nsw|nuw|nusw|exact|disjoint|nneg|samesign|inbounds|volatile|atomic|weak|spir_func|fast"
    r"|nnan|ninf|nsz|arcp|contract|afn|reassoc|noundef|signext|zeroext) )*"
)
_TYPE_START = re.compile(rf"ptr addrspace\(\d+\)|target\([^)]*\)|{_NAME}|\w+")
_CALLEE = re.compile(rf"({_NAME})\((.*)\)(?: #\d+)?(?: \[.*\])?$")
_MANGLED = re.compile(r"_Z(\d+)(.*)")
_FLOATS = {"half": 2, "bfloat": 2, "float": 4, "double": 8}


class Operand(NamedTuple):
    type: str
    value: str  # a name, or the text of a constant


@dataclass(eq=False)
class Instruction:
    name: str  # of its result, or empty
    opcode: str
    text: str  # what follows the opcode and its flags
    is_volatile: bool
    block: str
    position: int  # in the kernel
    metadata: str

    @cached_property
    def operands(self) -> list[Operand]:
        """Its operands, or a call's arguments. A binary operation gives its type only once."""
        if self.opcode == "call":
            call = _CALLEE.search(self.text)
            return [operand(part) for part in split(call[2])] if call else []
        has_predicate = self.opcode in ("icmp", "fcmp", "atomicrmw")
        first, *others = split(self.text.split(" ", 1)[1] if has_predicate else self.text)
        if self.opcode in (*BINARY, *FLOAT_ARITHMETIC, "icmp", "fcmp"):
            return [operand(first), Operand(operand(first).type, others[0])]
        if self.opcode in CASTS:
            return [operand(first.rpartition(" to ")[0])]
        if self.opcode in ("load", "store", "atomicrmw", "cmpxchg"):  # may end with an ordering
            return [Operand(t, _first_value(rest)) for t, rest in map(split_type, [first, *others])]
        return [operand(part) for part in (first, *others)]

    @cached_property
    def type(self) -> str:
        """The type of its result, if that is an integer, a pointer or a vector."""
        if self.opcode in CASTS:
            return self.text.rpartition(" to ")[2]
        if self.opcode in ("icmp", "fcmp"):
            return "i1"
        if self.opcode in ("select", "getelementptr", "atomicrmw"):
            return self.operands[1].type
        own = split_type(self.text)[0]
        return lanes_of(own)[1] if self.opcode == "extractelement" else own

    @cached_property
    def callee(self) -> tuple[str, str]:
        """A function's name, and the letters that stand for its parameters' types."""
        call = self.opcode == "call" and " asm " not in self.text and _CALLEE.search(self.text)
        name = call[1][1:] if call else ""
        if mangled := _MANGLED.match(name):
            return mangled[2][: int(mangled[1])], mangled[2][int(mangled[1]) :]
        return name, ""

    @cached_property
    def incoming(self) -> list[tuple[str, str]]:
        """A phi's values, each with the block that it comes from."""
        pairs = (split(pair[1:-1]) for pair in split(split_type(self.text)[1]))
        return [(value, block) for value, block in pairs]


BINARY = frozenset("add sub mul shl lshr ashr sdiv udiv srem urem and or xor".split())  # noqa: SIM905
FLOAT_ARITHMETIC = ("fadd", "fsub", "fmul", "fdiv", "frem")
CASTS = (
    "sext", "zext", "trunc", "bitcast", "addrspacecast", "ptrtoint", "inttoptr", "fptosi", "fptoui",
    "sitofp", "uitofp", "fpext", "fptrunc",
)  # fmt: skip


class Function:
    """The kernel `name` of a module. `blocks` starts with the entry."""

    def __init__(self, module: str, name: str) -> None:
        self._module = module
        found = re.search(rf"^define [^@]*@{re.escape(name)}\((.*?)^}}", module, re.M | re.S)
        if not found:
            raise Unreadable(f"clang finds no kernel {name}")
        head, _, body = found[1].partition("\n")
        self._head: str = head
        self.body: str = body
        self.requires_group = "!reqd_work_group_size" in head
        self.parameters = [operand(part) for part in split(head[: _closing(head, 0, 1) - 1])]
        self.structs = dict(re.findall(rf"^({_NAME}) = type (.*)$", module, re.M))
        self.variables = dict(
            re.findall(rf"^({_NAME}) = (.*)$", module.partition("\ndefine")[0], re.M)
        )
        self.blocks: dict[str, list[Instruction]] = {}
        self.instructions: list[Instruction] = []
        # The entry block has no label, and takes the number after those of the parameters.
        block = f"%{sum(each.value[1:].isdigit() for each in self.parameters)}"
        for line in re.sub(r"\n    (?=i\d)|\n  (?=\])", " ", self.body).splitlines():
            if label := re.match(r'([-\w.$]+|"[^"]*"):', line):
                block = f"%{label[1]}"
            elif parts := _INSTRUCTION.fullmatch(line):
                result, opcode, text, metadata = parts.groups("")
                flags = _FLAGS.match(text)[0]  # type: ignore[index]
                is_volatile = "volatile" in flags or "atomic" in flags
                place = block, len(self.instructions), metadata
                instruction = Instruction(result, opcode, text[len(flags) :], is_volatile, *place)
                self.instructions.append(instruction)
                self.blocks.setdefault(block, []).append(instruction)
        self.definitions = {each.name: each for each in self.instructions if each.name}

    @cached_property
    def users(self) -> dict[str, list[Instruction]]:
        found: dict[str, list[Instruction]] = {}
        for instruction in self.instructions:
            for name in set(NAMES.findall(instruction.text)):
                found.setdefault(name, []).append(instruction)
        return found

    @cached_property
    def local_arrays(self) -> dict[str, int | None]:
        """The variables and parameters in local memory, with each parameter's position."""
        own = [name for name, text in self.variables.items() if "addrspace(3) global" in text]
        given = {e.value: i for i, e in enumerate(self.parameters) if e.type == "ptr addrspace(3)"}
        return {**dict.fromkeys(own), **given}

    def is_restrict(self, parameter: str) -> bool:
        return bool(re.search(rf"noalias[^,]* {re.escape(parameter)}[,)]", self._head))

    def place(self, instruction: Instruction) -> tuple[str, int]:
        """The file and line of an instruction."""
        node = self._node("!dbg", instruction.metadata)
        line = re.search(r"line: (\d+)", node)
        file = re.search(r'filename: "(.*?)"', self._node("file:", self._node("scope:", node)))
        return file[1] if file else "", int(line[1]) if line else 0

    def written_in(self, instruction: Instruction) -> str:
        """The name of the function whose source an instruction comes from, before any inlining."""
        node = self._node("!dbg", instruction.metadata)
        while node and "DISubprogram(" not in node:
            node = self._node("scope:", node)
        return name[1] if (name := re.search(r'\bname: "(.*?)"', node)) else ""

    def parameter_types(self) -> list[str]:
        """Each parameter's type in OpenCL C, or that of what it points to, without typedefs."""
        names = re.findall(r'!"(.*?)\*?"', self._node("!kernel_arg_base_type", self._head))
        names = [re.sub(r"_Atomic\((.*)\)", r"\1", n).replace("unsigned ", "u") for n in names]
        return [re.sub(r" __attribute__\(\(ext_vector_type\((\d+)\)\)\)", r"\1", n) for n in names]

    def accesses(self) -> list[str]:
        """Each parameter's access qualifier, such as "read_only" for an image."""
        return re.findall(r'!"(.*?)"', self._node("!kernel_arg_access_qual", self._head))

    def pipes(self) -> list[int]:
        """The positions of the parameters that are pipes."""
        qualifiers = re.findall(r'!"(.*?)"', self._node("!kernel_arg_type_qual", self._head))
        return [position for position, each in enumerate(qualifiers) if "pipe" in each]

    def layout(self, type_: str) -> tuple[int, int]:
        """A type's size and alignment in bytes."""
        type_ = self.structs.get(type_, type_)
        if "{" in type_[:2]:
            *_, (size, _, alignment) = self.members(type_)
            return size, alignment
        if type_[0] in "[<":
            count, element = lanes_of(type_)
            size, alignment = self.layout(element)
            if type_[0] == "[":
                return count * size, alignment
            size *= 4 if count == 3 else count
        else:
            size = _FLOATS.get(type_) or 1 << (max(bits_of(type_) or 64, 8) - 1).bit_length() - 3
        return size, size

    def members(self, struct: str) -> Iterator[tuple[int, str, int]]:
        """Each member's offset, type and alignment; then the struct's size, "" and alignment."""
        struct, offset, widest = self.structs.get(struct, struct), 0, 1
        is_packed = struct[0] == "<"
        for member in split(struct[2:-2] if is_packed else struct[1:-1]):
            size, alignment = self.layout(member)
            alignment = 1 if is_packed else alignment
            offset, widest = offset + -offset % alignment, max(widest, alignment)
            yield offset, member, alignment
            offset += size
        yield offset + -offset % widest, "", widest

    def strides(self, address: Instruction) -> tuple[Operand, int, list[tuple[Operand, int]]]:
        """A `getelementptr` as its base, a fixed offset, and each index with its bytes a step."""
        (type_, _), base, *indices = address.operands
        fixed, strides = 0, []
        for depth, index in enumerate(indices):
            if depth and lanes_of(type_)[1] == type_:
                start, type_, _ = list(self.members(type_))[int(index.value)]
                fixed += start
            else:
                type_ = lanes_of(type_)[1] if depth else type_
                strides.append((index, self.layout(type_)[0]))
        return base, fixed, strides

    def dtype(self, type_: str) -> np.dtype[Any]:
        """An LLVM type as a numpy dtype. A union becomes its widest member."""
        inner, (size, _) = self.structs.get(type_, type_), self.layout(type_)
        if "{" in inner[:2]:
            members = [(offset, member) for offset, member, _ in self.members(inner) if member]
            fields = {f"f{i}": (self.dtype(each), at) for i, (at, each) in enumerate(members)}
        elif inner[0] in "[<":
            count, element = lanes_of(inner)
            fields = {"f0": (np.dtype((self.dtype(element), (count,))), 0)}
        else:
            return np.dtype(f"{'f' if inner in _FLOATS else 'i'}{size}")
        formats, offsets = zip(*fields.values(), strict=True) if fields else ((), ())
        return np.dtype(
            {"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": size}
        )

    def scalars(self, type_: str) -> Iterator[str]:
        """The types of the numbers in a type. A union shows only its widest member."""
        inner = self.structs.get(type_, type_)
        if "{" in inner[:2]:
            for _, member, _ in self.members(inner):
                yield from self.scalars(member) if member else ()
        elif inner[0] in "[<":
            yield from self.scalars(lanes_of(inner)[1])
        elif inner != "opaque":
            yield inner

    @cached_property
    def _nodes(self) -> dict[str, str]:
        return dict(re.findall(r"^(!\d+) = (.*)$", self._module, re.M))

    def _node(self, key: str, text: str) -> str:
        number = re.search(rf"{key} (!\d+)", text)
        return self._nodes[number[1]] if number else ""


@lru_cache(maxsize=1024)
def bits_of(type_: str) -> int:
    """The width of an integer, a pointer or a vector's element. Any other type has 0."""
    type_ = lanes_of(type_)[1]
    return 64 if type_.startswith("ptr") else int(type_[1:]) if type_[:1] == "i" else 0


@lru_cache(maxsize=1024)
def lanes_of(type_: str) -> tuple[int, str]:
    """The length and element type of a vector or an array. Any other type has length 1."""
    found = re.fullmatch(r"[<\[](\d+) x (.*)[>\]]", type_)
    return (int(found[1]), found[2]) if found else (1, type_)


def split(text: str) -> list[str]:
    """At the commas that are in no brackets."""
    parts, depth, start = [], 0, 0
    for mark in re.finditer(r'"[^"]*"|[,(\[{<>}\])]', text):
        depth += (mark[0] in "([{<") - (mark[0] in ")]}>")
        if mark[0] == "," and not depth:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*parts, text[start:].strip()] if text.strip() else []


def split_type(text: str) -> tuple[str, str]:
    """The type that a text starts with, and the rest."""
    simple = _TYPE_START.match(text)
    end = simple.end() if simple else _closing(text, 0, 0)
    return text[:end], text[end:].strip()


def operand(text: str) -> Operand:
    """Read an operand from its text: a type, any attributes, and a value."""
    type_, rest = split_type(text)
    if rest.endswith((")", ">")):  # a constant expression or a vector
        start = re.search(r"<|\b(splat|getelementptr|addrspacecast|inttoptr|ptrtoint)\b", rest)
        return Operand(type_, rest[start.start() :] if start else rest)
    return Operand(type_, rest.rpartition(" ")[2])


def _first_value(text: str) -> str:
    return text.partition(" ")[0] if text[:1] in "%@" else text


def _closing(text: str, start: int, depth: int) -> int:
    """The position after the bracket that brings the depth to 0."""
    for mark in re.compile(r'"[^"]*"|[(\[{<>}\])]').finditer(text, start):
        depth += (mark[0] in "([{<") - (mark[0] in ")]}>")
        if not depth:
            return mark.end()
    return len(text)


class Flow:
    """A function's blocks and loops. Only blocks that can be reached appear.

    A loop goes by the name of its header block.
    """

    def __init__(self, function: Function) -> None:
        self.successors = {
            name: list(dict.fromkeys(re.findall(r"label (%[-\w.$]+)", block[-1].text)))
            for name, block in function.blocks.items()
        }
        self.order = self._in_order(next(iter(function.blocks)))
        self.rank = {name: rank for rank, name in enumerate(self.order)}
        self.entries: dict[str, list[str]] = {name: [] for name in self.order}  # but for latches
        self.latches: dict[str, list[str]] = {}  # by loop, the blocks that jump back
        for name in self.order:
            for target in self.successors[name]:
                is_back = self.rank[target] <= self.rank[name]
                (self.latches if is_back else self.entries).setdefault(target, []).append(name)
        self.dominator: dict[str, str] = {}  # the nearest
        for name in self.order[1:]:
            self.dominator[name] = self.common_dominator(self.entries[name])
        self.loops: dict[str, list[str]] = {name: [] for name in self.order}  # outermost first
        self.bodies: dict[str, set[str]] = {}
        for header in filter(self.latches.__contains__, self.order):
            if not all(self.dominates(header, latch) for latch in self.latches[header]):
                raise Unreadable("a goto jumps into a loop")
            self.bodies[header] = self._body(header)
            for name in self.bodies[header]:
                self.loops[name].append(header)

    def loop_of(self, block: str) -> str | None:
        return self.loops[block][-1] if self.loops[block] else None

    def dominates(self, first: str, block: str) -> bool:
        """Whether every path to `block` passes through `first`."""
        while self.rank[block] > self.rank[first]:
            block = self.dominator[block]
        return block == first

    def common_dominator(self, blocks: Collection[str]) -> str:
        found = set(blocks)
        while len(found) > 1:
            found.remove(last := max(found, key=self.rank.__getitem__))
            found.add(self.dominator[last])
        return found.pop()

    def exits(self, loop: str) -> list[str]:
        """The block that each way out of a loop starts from."""
        body = self.bodies[loop]
        return [name for name in body for target in self.successors[name] if target not in body]

    def always_leads_to(self, start: str, targets: Collection[str]) -> bool:
        """Whether `start` leads to one of them before the kernel, or its loop's iteration, ends."""
        loop, seen, pending = self.loop_of(start), {start, *targets}, [start]
        while pending and start not in targets:
            following = self.successors[pending.pop()]
            if not following or (
                loop and any(b == loop or b not in self.bodies[loop] for b in following)
            ):
                return False
            pending += [name for name in following if name not in seen]
            seen.update(following)
        return True

    def _in_order(self, entry: str) -> list[str]:
        """Reverse postorder, in which a block follows all that enter it."""
        done, seen, stack = [], {entry}, [(entry, reversed(self.successors[entry]))]
        while stack:
            if (name := next((n for n in stack[-1][1] if n not in seen), None)) is None:
                done.append(stack.pop()[0])
            else:
                seen.add(name)
                stack.append((name, reversed(self.successors[name])))
        return done[::-1]

    def _body(self, header: str) -> set[str]:
        body, pending = {header}, list(self.latches[header])
        while pending:
            if (name := pending.pop()) not in body:
                body.add(name)
                pending += [*self.entries[name], *self.latches.get(name, ())]
        return body
