"""Where the parts of a kernel's definition are in its text, by clang's syntax tree."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from lab.compiler.clang import syntax_trees
from lab.compiler.preprocessor import on_any_driver

HIDDEN = -1  # the place of a part that a macro makes
LOOPS = ("ForStmt", "WhileStmt", "DoStmt")


class Node(NamedTuple):
    """A node of the tree. `origin` is where the text starts in what clang was given."""

    fields: dict[str, Any]
    origin: int
    parent: "Node | None" = None

    @property
    def kind(self) -> str:
        return str(self.fields.get("kind", ""))

    @property
    def type(self) -> str:
        own = self.fields.get("type", {})
        return str(own.get("desugaredQualType", own.get("qualType", "")))

    @property
    def name(self) -> str:
        """Of what it declares, or refers to."""
        return str(self.fields.get("referencedDecl", self.fields).get("name", ""))

    @property
    def identity(self) -> str:
        """Of what it declares, or refers to."""
        return str(self.fields.get("referencedDecl", self.fields)["id"])

    @property
    def children(self) -> list["Node"]:
        return [Node(each, self.origin, self) for each in self.fields.get("inner", ())]

    @property
    def user(self) -> "Node":
        """The node that uses its value, past any brackets and implicit casts."""
        assert self.parent
        is_passed_on = self.parent.kind in ("ImplicitCastExpr", "ParenExpr")
        return self.parent.user if is_passed_on else self.parent

    @property
    def start(self) -> int:
        return self.place(self.fields["range"]["begin"])

    @property
    def spelling(self) -> int:
        """Where its first token is written, which may be in a macro or in a macro's argument."""
        first = self.fields["range"]["begin"]
        return self.place(first.get("spellingLoc", first))

    @property
    def expansion(self) -> int:
        """Where it starts, or else the macro that makes its start."""
        first = self.fields["range"]["begin"]
        return self.place(first.get("expansionLoc", first))

    @property
    def name_place(self) -> int:
        """Where the name is written that it declares, or refers to."""
        at = self.fields.get("loc") or self.fields["range"]["begin"]
        return self.place(at.get("spellingLoc", at))

    def place(self, location: dict[str, Any]) -> int:
        return max(int(location.get("offset", HIDDEN)) - self.origin, HIDDEN)

    def below(self, *kinds: str) -> Iterator["Node"]:
        pending = self.children
        while pending:
            pending += (each := pending.pop()).children
            if each.kind in kinds:
                yield each


class Declared(NamedTuple):
    """A parameter."""

    name: str
    place: int | None  # of its name, unless that comes from a macro
    space: str  # of what it points to, or empty for a value
    node: Node


class Definition(NamedTuple):
    """The first five are places in the text. `closing` is the bracket after the parameters.

    is_complete: clang found no error, for which it might have dropped a statement.
    """

    begin: int
    name: int
    closing: int
    body: int
    end: int
    parameters: list[Declared]
    statements: Node
    is_complete: bool = False

    @property
    def is_hidden(self) -> bool:
        return HIDDEN in self[:5]


@lru_cache(maxsize=64)
def definitions(code: str, name: str) -> list[Definition]:
    """Those of a kernel that any driver may compile, in order. `code` has no comments."""
    found: dict[int, Definition] = {}
    for variant in on_any_driver(code):
        # In ASCII, clang's count of bytes is a count of characters.
        plain = re.sub(r"[^\0-\x7f]", "_", variant)
        plain = re.sub(r"(?m)^[ \t]*#[ \t]*include.*", lambda line: " " * len(line[0]), plain)
        trees, origin, is_clean = syntax_trees(plain, name)
        for tree in (Node(each, origin) for each in trees):
            if tree.name == name and (each := _definition(tree, plain)):
                found.setdefault(each.name, each._replace(is_complete=is_clean))
        if len(found) >= len(re.findall(rf"\b{name}\s*\(", code)) and found:
            break
    return [found[place] for place in sorted(found)]


def _definition(tree: Node, code: str) -> Definition | None:
    if not (body := next((each for each in tree.children if each.kind == "CompoundStmt"), None)):
        return None
    parameters = []
    for each in (each for each in tree.children if each.kind == "ParmVarDecl"):
        space = re.search(r"__global|__constant", each.type)
        at = tree.place(each.fields["loc"]) if each.name else HIDDEN
        parameters.append(
            Declared(each.name, at if at >= 0 else None, space[0] if space else "", each)
        )
    begin, name = tree.expansion, tree.place(tree.fields["loc"])
    end = tree.place(body.fields["range"]["end"]) + 1 or HIDDEN
    while begin > 0 and _open_conditions(code[begin:end]) < 0:  # its attributes are in an #if
        begin = max(each.start() for each in re.finditer(r"(?m)^[ \t]*#[ \t]*if", code[:begin]))
    depth, closing = 0, HIDDEN
    for bracket in re.compile(r"[()]").finditer(code, max(name, 0), body.start):
        if not (depth := depth + (1 if bracket[0] == "(" else -1)):
            closing = bracket.start()
            break
    return Definition(begin, name, closing, body.start, end, parameters, body)


def _open_conditions(code: str) -> int:
    return sum(1 if word == "if" else -1 for word in re.findall(r"(?m)^\s*#\s*(if|endif)", code))
