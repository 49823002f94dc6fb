"""A kernel's control flow: the order of its blocks, their dominators, and its loops."""

import re
from collections.abc import Collection

from lab.compiler.clang import Unreadable
from lab.compiler.ir import Function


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
