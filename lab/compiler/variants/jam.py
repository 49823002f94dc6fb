"""Unroll-and-jam: a work-item's several items go through the kernel's loops together.

A statement that is the same for all the items is written once, and any other once for each. So the
items share a loop's counter and its common loads, and their sums no longer wait for each other.
In a kernel with no loop, their loads come before their stores, and so are under way at once.
OpenCL lets work-items run interleaved in this way, as they do in a GPU's lanes.

If the items part ways before the loops, as at the edge of an image, they run one after another.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import product
from textwrap import dedent
from typing import NamedTuple

from lab.compiler.rewriting import Edit, with_edits
from lab.compiler.syntax import LOOPS, Node
from lab.compiler.variants.draft import Draft, Impossible

_ASSIGNS = re.compile(r"([-+*/%&|^]|<<|>>)?=|\+\+|--")
_NUMBER = re.compile(r"\b(bool|u?(char|short|int|long)|half|float|double)\d*\b")
_Varying = tuple[str, str]  # a variable's identity, and an item's id that its value differs with
_CAST = "ImplicitCastExpr"
_WITHIN_A_VARIABLE = ("ParenExpr", "ExtVectorElementExpr", "MemberExpr", "ArraySubscriptExpr")


class _Part(NamedTuple):
    """A statement, or the head of one, and where its text is."""

    nodes: Sequence[Node]
    start: int
    end: int

    def all(self, *kinds: str) -> Iterator[Node]:
        for node in self.nodes:
            yield from [node] * (node.kind in kinds)
            yield from node.below(*kinds)


def jam(draft: Draft) -> None:
    """`draft` has a wrapper already, and all its other edits."""
    kernel, parts = draft.kernel, draft.kernel.parts
    names = {each.name for each in parts.parameters}
    is_shadowed = any(each.name in names for each in parts.statements.below("VarDecl"))
    is_plain = parts.is_complete and "#" not in kernel.code[parts.body : parts.end]
    if not (draft.wrapper and is_plain) or is_shadowed or kernel.reading.prints:
        raise Impossible
    varying = set[_Varying]()
    while (attempt := _Jam(draft, varying)).found != varying:
        varying = attempt.found
    parameters = {each.node.identity for each in parts.parameters}
    if (attempt.has_loops and not attempt.shares_a_loop) or any(
        e in parameters for e, _ in varying
    ):
        raise Impossible
    draft.wrapper = draft.wrapper._replace(jammed=attempt.lines)
    draft.words["jam"] = (
        f"the items taken through the {'loops' if attempt.has_loops else 'statements'} together"
    )


class _Jam:
    """One attempt. `varying` are the variables that items have their own of, and `found` those
    that the attempt shows to be needed. It is right once they are the same.
    """

    def __init__(self, draft: Draft, varying: set[_Varying]) -> None:
        assert draft.wrapper
        self._draft, self._kernel = draft, draft.kernel
        self._varying, self.found, self.shares_a_loop = varying, set(varying), False
        self._turns, self._can_start_over = range(draft.wrapper.turns), True
        parts, self._indent = self._kernel.parts, draft.indent_step
        self._ids = {each.name: each for each in draft.wrapper.ids}
        self._an_id = re.compile(rf"\b({'|'.join(self._ids)})\b")
        self.has_loops = any(parts.statements.below(*LOOPS))
        self.lines = [
            f"const size_t {self._name(each.name, number)} = {each.formula.format(number)};"
            for each in draft.wrapper.ids
            for number in range(each.values)
        ]
        for line in draft.first:
            if self._an_id.search(line) and (guard := re.fullmatch(r"if \((.*)\) return;", line)):
                self.lines += self._leave_if([self._for(guard[1], t) for t in self._turns])
            else:
                self.lines.append(line)
        self.lines += self._block(_Part([parts.statements], parts.body, parts.end))

    def _block(self, part: _Part) -> list[str]:
        """The lines inside its braces, or of the one statement that it is."""
        (node,), code = part.nodes, self._kernel.code
        if node.kind != "CompoundStmt" or node.start < 0:
            return self._statement(part)
        places = [*(each.expansion for each in node.children), code.rindex("}", 0, part.end)]
        parts = map(_Part, ([each] for each in node.children), places, places[1:])
        return [line for each in parts for line in self._statement(each)]

    def _statement(self, part: _Part) -> list[str]:
        (node,), text = part.nodes, self._kernel.code[part.start : part.end]
        if not text.rstrip().endswith((";", "}")) or text.count("{") != text.count("}"):
            raise Impossible  # a macro makes more than one statement, or a part of one
        if node.kind == "CompoundStmt" and node.start >= 0:
            return self._braced("", part)
        if node.kind in ("ForStmt", "WhileStmt") and node.start >= 0:
            *head, body = node.children
            head_part, body_part = self._split(part, head, body)
            if self._is_common(head_part) and not any(_exits(body)):
                self._can_start_over &= not self._has_effects(part)
                self.shares_a_loop |= not self._is_common(part)
                return self._braced(self._text(head_part), body_part)
        is_simple_if = node.kind == "IfStmt" and node.start >= 0 and len(node.children) == 2
        if is_simple_if and (lines := self._branch(part)):
            return lines
        if any(_exits(node)):
            raise Impossible
        self._can_start_over &= not self._has_effects(part)
        if self._is_common(part):
            return self._text(part).splitlines()
        if node.kind == "DeclStmt" and re.fullmatch(r"[\w\s,]+;\s*", text):
            return self._declarations(part)
        ids = self._differs_with(part)
        self.found.update(product(_written_from_outside(part), ids))
        return [line for t in self._turns_of(ids) for line in self._text(part, t).splitlines()]

    def _declarations(self, part: _Part) -> list[str]:
        """In `int i, sum;` the items may still share i."""
        text = self._text(part)
        for each in part.all("VarDecl"):
            copies = dict.fromkeys(self._copy_of(each, turn) for turn in self._turns)
            text = re.sub(rf"\b{each.name}\b", ", ".join(copies), text)
        return text.splitlines()

    def _branch(self, part: _Part) -> list[str] | None:
        """An `if` that returns or that holds the bulk of the work, if the items can go one way."""
        test, body = part.nodes[0].children
        head, inside = self._split(part, [test], body)
        returns = any(each.kind == "ReturnStmt" for each in _exits(body))
        parts = self._kernel.parts
        is_guard = part.end == parts.end - 1 and "[" not in self._kernel.code[parts.body : head.end]
        is_bulk = any(inside.all(*LOOPS)) if self.has_loops else is_guard
        if not (returns or is_bulk) or any(_targets(head)):
            return None
        if self._is_common(head) and not returns:
            return self._braced(self._text(head), inside)
        if not self._can_start_over or self._has_effects(head):
            return None
        tests = [self._text(head, turn).removeprefix("if").strip() for turn in self._turns]
        if returns:
            return self._leave_if(tests)
        return [*self._leave_if([f"!{each}" for each in tests]), *self._braced("", inside)]

    def _leave_if(self, tests: Sequence[str]) -> list[str]:
        indent, (first, *others) = self._indent, dict.fromkeys(tests)
        either = "".join([first, *(f"\n{indent}|| {each}" for each in others)])
        head = f"if {either} {{" if first[0] == "(" and not others else f"if ({either}) {{"
        alone = [*self._draft.one_by_one(), "return;"]
        return [*head.splitlines(), *(indent + each for each in alone), "}"]

    def _braced(self, head: str, body: _Part) -> list[str]:
        inside = [self._indent + each for each in self._block(body)]
        return [*f"{head} {{".lstrip().splitlines(), *inside, "}"]

    def _split(self, part: _Part, head: Sequence[Node], body: Node) -> tuple[_Part, _Part]:
        if not self._kernel.code[part.start : body.expansion].rstrip().endswith(")"):
            raise Impossible
        return _Part(head, part.start, body.expansion), _Part([body], body.expansion, part.end)

    def _is_common(self, part: _Part) -> bool:
        """Whether doing it once is as good as doing it for each item."""
        return not self._differs_with(part)

    def _differs_with(self, part: _Part) -> set[str]:
        if _touches_memory(part):
            return set(self._ids)
        named = {each.identity for each in part.all("DeclRefExpr", "VarDecl")}
        asked = {id_ for each in self._edits_in(part) for id_ in self._an_id.findall(each.put)}
        return asked | {id_ for variable, id_ in self._varying if variable in named}

    def _turns_of(self, ids: Collection[str]) -> list[int]:
        """In a block, what differs only from row to row is done once for each row."""
        others = [each for name, each in self._ids.items() if name not in ids]
        return [turn for turn in self._turns if not any(each.at(turn) for each in others)]

    def _has_effects(self, part: _Part) -> bool:
        """Whether the items could no longer start over after it."""
        written = (e for e in part.all("DeclRefExpr") if _may_be_written(e))
        kinds = {each.fields["referencedDecl"]["kind"] for each in written}
        return _touches_memory(part) or "ParmVarDecl" in kinds

    def _text(self, part: _Part, turn: int | None = None) -> str:
        """As one item has it, or as all share it."""
        kernel, edits = self._kernel, self._edits_in(part)
        for each in part.all("DeclRefExpr", "VarDecl") if turn is not None else ():
            if (name := self._copy_of(each, turn or 0)) != each.name:
                if not part.start <= each.name_place < part.end:  # in a macro's definition
                    raise Impossible
                own = Edit(each.name_place, len(each.name), name)
                edits += [own] * (own not in edits)
        text = kernel.margin_at(part.start) + with_edits(kernel.code, edits, part.start, part.end)
        text = "\n".join(each.rstrip() for each in dedent(text).splitlines() if each.strip())
        return text if turn is None else self._for(text, turn)

    def _edits_in(self, part: _Part) -> list[Edit]:
        return [each for each in self._draft.edits if part.start <= each.place < part.end]

    def _for(self, text: str, turn: int) -> str:
        return self._an_id.sub(lambda id_: self._name(id_[0], self._ids[id_[0]].at(turn)), text)

    def _copy_of(self, variable: Node, turn: int) -> str:
        ids = [e for name, e in self._ids.items() if (variable.identity, name) in self._varying]
        number = turn if ids[1:] else sum(each.at(turn) for each in ids)
        return self._name(variable.name, number) if ids else variable.name

    def _name(self, name: str, turn: int) -> str:
        return self._kernel.unused_name(f"{name}_{turn}")


def _exits(node: Node, passed: tuple[str, ...] = ()) -> Iterator[Node]:
    """The jumps that leave a statement. `passed` are the kinds that a loop around it catches."""
    passed += ("BreakStmt", "ContinueStmt") * (node.kind in LOOPS)
    passed += ("BreakStmt",) * (node.kind == "SwitchStmt")
    if node.kind in {"ReturnStmt", "BreakStmt", "ContinueStmt", "GotoStmt"} - {*passed}:
        yield node
    for each in node.children:
        yield from _exits(each, passed)


def _targets(part: _Part) -> Iterator[Node]:
    operators = part.all("BinaryOperator", "CompoundAssignOperator", "UnaryOperator")
    return (each.children[0] for each in operators if _ASSIGNS.fullmatch(each.fields["opcode"]))


def _touches_memory(part: _Part) -> bool:
    """Whether it may change anything but a plain variable, or takes an address for that."""
    arguments = (each for call in part.all("CallExpr") for each in call.children[1:])
    return (
        any(each.kind != "DeclRefExpr" for each in _targets(part))
        or any("*" in each.type or not _NUMBER.search(each.type) for each in arguments)
        or any(each.fields["opcode"] == "&" for each in part.all("UnaryOperator"))
        or any(_decays(e) and e.user.kind != "ArraySubscriptExpr" for e in part.all(_CAST))
    )


def _decays(node: Node) -> bool:
    return node.fields.get("castKind") == "ArrayToPointerDecay"


def _may_be_written(reference: Node) -> bool:
    """Unless all that is done with it, or with a part of it, is to take the value."""
    if reference.fields["referencedDecl"]["kind"] not in ("VarDecl", "ParmVarDecl"):
        return False
    user = reference.parent
    while user and (user.kind in _WITHIN_A_VARIABLE or _decays(user)):
        user = user.parent
    return not user or user.fields.get("castKind") != "LValueToRValue"


def _written_from_outside(part: _Part) -> set[str]:
    """The variables that outlive a statement, and that it declares or may write."""
    declared = {each.identity for each in part.all("VarDecl")}
    written = (each for each in part.all("DeclRefExpr") if _may_be_written(each))
    # One in constant memory is never written, however it is passed on.
    found = {each.identity for each in written if not re.search("__constant[^*]*$", each.type)}
    return found | declared if part.nodes[0].kind == "DeclStmt" else found - declared
