"""What a variant is made from, and a variant in the making."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from math import prod
from textwrap import wrap
from typing import Any, NamedTuple

from lab.compiler.preprocessor import blanked, on_one_driver, without_line_directives
from lab.compiler.reading import ParsedKernel
from lab.compiler.rewriting import Edit, with_edits
from lab.compiler.source import Source
from lab.compiler.syntax import Definition, Node, definitions
from lab.records.units import joined
from lab.records.variants import Call, Conditions, Pair, Reshaping, Sizes

_SYNCHRONISES = re.compile(r"barrier|fence|async_|wait_group|(work|sub)_group|^$")


class Items(NamedTuple):
    """Each work-item does `each` of the original's: neighbours, or ones that lie far apart."""

    dimension: int
    each: int
    are_neighbours: bool


class Changes(NamedTuple):
    """swap: the dimension that trades places with the first.
    group: the local size, after the swap.
    rows: several items along a second dimension too, so that a work-item does a block.
    jam: a work-item's items go through the statements together.
    spared: the positions of the scalars that stay variables.
    unroll: how many times, and how many levels of loops from the inside.
    registers: the most that NVIDIA's compiler may give a work-item.
    """

    restrict: bool = False
    integers: bool = False
    floats: bool = False
    sizes: bool = False
    aligned: bool = False
    swap: int = 0
    group: Sizes = ()
    items: Items | None = None
    rows: Items | None = None
    jam: bool = False
    required: bool = False
    unroll: tuple[int, int] | None = None
    registers: int = 0
    single: bool = False
    native: bool = False
    relaxed: bool = False
    spared: tuple[int, ...] = ()

    @property
    def made(self) -> list[str]:
        return [name for name, value in self._asdict().items() if value and name != "spared"]

    @property
    def all_items(self) -> dict[str, Items]:
        return {name: each for name in ("items", "rows") if (each := getattr(self, name))}

    def also(self, *names: str) -> "Changes":
        """With more of the changes that need no number."""
        switched: dict[str, Any] = dict.fromkeys(names, True)
        return self._replace(**switched)

    def without(self, *names: str) -> "Changes":
        return self._replace(**{name: self._field_defaults[name] for name in names})


MOST_REGISTERS = "-cl-nv-maxrregcount="
LOSSY = ("single", "native", "relaxed")
OF_SHAPE = ("swap", "group", "items", "rows", "jam", "required")
REASONS = {
    "restrict": "The compiler can keep values in registers across stores, and load early.",
    "integers": "The compiler knows the loops' bounds, the strides and the divisors.",
    "floats": "The compiler can work out beforehand what depends only on them.",
    "sizes": "The compiler knows the loops' bounds, the strides and the divisors.",
    "aligned": "The compiler can move neighbouring elements with one wide load or store.",
    "swap": "Work-items that run side by side now differ in the other index.",
    "group": "The shape decides which work-items run side by side and share a cache.",
    "items": "The cost of a work-item, and what its items have in common, is paid less often.",
    "rows": "In a block of items, each load serves a whole row or column.",
    "jam": "The items share their common loads, and their operations overlap.",
    "required": "The compiler can lay out registers and loops for that one size.",
    "unroll": "Fewer tests and jumps are made, and more operations can overlap.",
    "registers": "More registers keep more loads under way, and fewer let more work-items run.",
    "single": "The arithmetic no longer goes through double precision.",
    "native": "The hardware's approximations take fewer operations.",
    "relaxed": "The compiler may reorder sums and use approximations.",
}


class Impossible(Exception):
    """The change cannot be made to this kernel, or would change nothing."""


class Steady(NamedTuple):
    """A launch, and what it has in common with all the others that the variant is meant for."""

    call: Call
    values: Collection[int]
    has_global_size: bool
    has_local_size: bool


class Rewritten(NamedTuple):
    """words: for each change, by its name.
    passage: the kernel's definition before and after, as it stands in the user's file.
    """

    source: Source
    conditions: Conditions = Conditions()
    reshaping: Reshaping = Reshaping()
    words: tuple[tuple[str, str], ...] = ()
    passage: tuple[str, str] = ("", "")

    def serves(self, call: Call) -> bool:
        return self.conditions.hold_for(call) and bool(self.reshaping.sizes_for(call))


class KernelText:
    """A kernel's text, syntax and IR together. `definition` is None if macros hide it."""

    def __init__(self, source: Source, name: str, reading: ParsedKernel) -> None:
        self.source, self.name, self.reading = source, name, reading
        self.code = blanked(source.text)
        found = definitions(on_one_driver(self.code, reading.marks), name)
        is_whole = len(found) == 1 and len(found[0].parameters) == len(reading.function.parameters)
        self.definition = found[0] if is_whole and not found[0].is_hidden else None

    @property
    def parts(self) -> Definition:
        if not self.definition:
            raise Impossible
        return self.definition

    @cached_property
    def synchronises(self) -> bool:
        """Whether its work-items may pass data to each other."""
        reading = self.reading
        is_volatile = any(
            e.instruction.is_volatile and not e.atomic for e in reading.memory.operations
        )
        takes_turns = any(each.is_used for own in reading.atomics.values() for each in own)
        return is_volatile or takes_turns or any(map(_SYNCHRONISES.search, reading.calls))

    @cached_property
    def risky_pairs(self) -> list[Pair]:
        """The pairs of its arrays and images of which it may write one."""
        reading, accesses = self.reading, self.reading.function.accesses()
        images = {i for i, each in enumerate(accesses) if each != "none"}
        written = reading.written | {i for i in images if accesses[i] != "read_only"}
        pairs = combinations(sorted({*reading.arrays.values(), *images}), 2)
        return [pair for pair in pairs if written.intersection(pair)]

    @cached_property
    def indent(self) -> str:
        first = re.compile(r"\n([ \t]+)[^\s#]").search(self.code, self.parts.body, self.parts.end)
        return first[1] if first else "    "

    def references(self) -> Iterator[Node]:
        return self.parts.statements.below("DeclRefExpr")

    def is_in_body(self, place: int) -> bool:
        return self.parts.body < place < self.parts.end

    def unused_name(self, name: str) -> str:
        return self.unused_name(f"{name}_") if re.search(rf"\b{name}\b", self.code) else name

    def margin_at(self, place: int) -> str:
        line = self.source.text[self.source.text.rfind("\n", 0, place) + 1 : place]
        return line[: len(line) - len(line.lstrip())]

    def line_before(self, place: int, line: str) -> Edit:
        """An edit that puts a line of its own before a place, with that place's indentation."""
        next_line = f"\n{self.margin_at(place)}"
        starts_line = self.source.text.endswith(next_line, 0, place)
        return Edit(place, 0, next_line * (not starts_line) + line + next_line)


class ItemId(NamedTuple):
    """An item's place in one dimension. It changes every `period` turns, among `values` of them.

    formula: with {} for which of those it is.
    """

    name: str
    formula: str
    values: int
    period: int

    def at(self, turn: int) -> int:
        return turn // self.period % self.values


class Wrapper(NamedTuple):
    """The kernel becomes a function of an item's `ids`, which a new kernel calls for each `turn`.

    jammed: the new kernel's lines, if it does more than that.
    """

    function: str
    turn: str
    ids: Sequence[ItemId]
    jammed: Sequence[str] = ()

    @property
    def turns(self) -> int:
        return prod(each.values for each in self.ids)


@dataclass
class Draft:
    """A variant in the making.

    first: statements for the start of the body.
    attributes: for the kernel.
    """

    kernel: KernelText
    steady: Steady
    edits: list[Edit] = field(default_factory=list)
    first: list[str] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    words: dict[str, str] = field(default_factory=dict)
    provisos: list[str] = field(default_factory=list)
    conditions: Conditions = field(default_factory=Conditions)
    reshaping: Reshaping = field(default_factory=Reshaping)
    renamed: dict[str, str] = field(default_factory=dict)  # parameters
    wrapper: Wrapper | None = None

    def require(self, **conditions: Any) -> None:
        self.conditions = self.conditions._replace(**conditions)

    def finished(self) -> Rewritten:
        source = self.kernel.source.with_options(tuple(self.options))
        found = Rewritten(source, self.conditions, self.reshaping, tuple(self.words.items()))
        if not self.kernel.definition:  # then only its launch or its options can have changed
            return found
        text, parts = source.text, self.kernel.parts
        new = self._definition()
        old = text[parts.begin : parts.end]
        text = text[: parts.begin] + new + text[parts.end :]
        old, new = map(without_line_directives, (old, new))
        files = tuple((name, own.replace(old, new, 1)) for name, own in source.files)
        return found._replace(source=replace(source, text=text, files=files), passage=(old, new))

    def _definition(self) -> str:
        kernel, parts, text = self.kernel, self.kernel.parts, self.kernel.source.text
        rest = text[parts.body + 1 : text.index("\n", parts.body)]
        is_bare = not blanked(rest).strip() and "/*" not in rest and not rest.endswith("\\")
        opening = "".join(f"\n{kernel.indent}{line}" for line in self.first)
        opening += f"\n{kernel.indent}" * bool(opening and not is_bare)
        edits = [Edit(parts.body + 1 + len(rest) * is_bare, 0, opening), *self.edits]
        margin = kernel.margin_at(parts.begin)
        above = "".join(f"{line}\n{margin}" for line in [*self._remarks(), *self.attributes])
        if not self.wrapper:
            return above + with_edits(text, edits, parts.begin, parts.end)
        function, _, ids, jammed = self.wrapper
        head = with_edits(text, [e for e in edits if e.place < parts.body], parts.begin, parts.body)
        edits.append(Edit(parts.name, len(kernel.name), function))
        edits.append(Edit(parts.closing, 0, "".join(f", size_t {each.name}" for each in ids)))
        body = "".join(f"\n{kernel.indent}{line}" for line in jammed or self.one_by_one())
        helper = f"void {with_edits(text, edits, parts.name, parts.end)}\n\n{margin}"
        return f"{helper * (function in body)}{above}{head}{{{body}\n{margin}}}"

    @property
    def indent_step(self) -> str:
        return self.kernel.indent.removeprefix(self.kernel.margin_at(self.kernel.parts.begin))

    def one_by_one(self) -> list[str]:
        """The lines that call the wrapper's function for each item."""
        assert self.wrapper
        (function, turn, ids, _), turns = self.wrapper, self.wrapper.turns
        arguments = [self.renamed.get(e.name, e.name) for e in self.kernel.parts.parameters]
        for _, formula, count, period in ids:
            own = f"{turn} / {period}" if period > 1 else turn + f" % {count}" * (count < turns)
            arguments.append(formula.format(own))
        return [
            f"for (int {turn} = 0; {turn} < {turns}; {turn}++)",
            f"{self.indent_step}{function}({', '.join(arguments)});",
        ]

    def _remarks(self) -> list[str]:
        """What someone who takes the patch must know."""
        found, (sizes, local) = [], self.reshaping.sizes_for(self.steady.call) or ((), ())
        fixed = {"range": self.conditions.global_size, "local size": self.conditions.local_size}
        sized = [f"the original's {key} is {_spelled(own)}" for key, own in fixed.items() if own]
        if provisos := self.provisos + sized:
            found.append(f"This is right only if {joined(provisos)}.")
        if any(self.reshaping):
            was = self.steady.call.global_size
            range_ = f"over {_spelled(sizes)} in place of {_spelled(was)}, " * (sizes != was)
            groups = f"in work-groups of {_spelled(local)}" if local else "with no local size"
            found.append(f"Launch it {range_}{groups}.")
        found += [f"Build it with {' '.join(self.options)}."] * bool(self.options)
        return [f"// {line}" for each in found for line in wrap(each, 90, break_on_hyphens=False)]


def _spelled(sizes: Sizes) -> str:
    return " x ".join(map(str, sizes))
