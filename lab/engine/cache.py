"""The cache of command lists, which is what keeps a launch cheap.

What a request lowers to depends only on the state of memory: where each byte is current, and which
commands touched it last. The cache is a graph whose nodes are such states, and whose edges are the
command lists that lead from one to the next. A warm run, or a chain's next repetition, follows
edges and lowers nothing. The stores are brought up to date only when somebody needs them.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from lab.engine.commands import CommandList
from lab.engine.hazards import Hazards
from lab.memory.store import Store

_MOST_NODES = 64


class Node(NamedTuple):
    stores: tuple[Any, ...]
    hazards: frozenset[Any]
    edges: dict[Hashable, tuple[CommandList, "Node"]]


class CommandCache:
    def __init__(self, stores: Sequence[Store]) -> None:
        self.hazards, self._stores = Hazards(), stores
        self._nodes: dict[object, Node] = {}
        self._start: Node | None = None  # of every run, unless a Buffer carries state into it
        self._ahead: Node | None = None  # where the run is, if the stores have not followed it

    def begin_run(self) -> None:
        self._ahead = self._start
        if self._start is None:
            self.hazards.restore()
            for store in self._stores:
                if not store.is_resident:
                    store.restore()
            if not any(store.is_resident for store in self._stores):
                self._start = self.here()

    def here(self) -> Node:
        if self._ahead:
            return self._ahead
        key = tuple(store.state() for store in self._stores), self.hazards.state()
        if len(self._nodes) > _MOST_NODES:
            for node in self._nodes.values():
                node.edges.clear()
            self._nodes, self._start = {}, None
        return self._nodes.setdefault(key, Node(*key, {}))

    def follow(self, request: Hashable) -> CommandList | None:
        """The commands for a request, if they are known. The caller must submit them."""
        if edge := self.here().edges.get(request):
            commands, self._ahead = edge
            return commands
        return None

    def catch_up(self) -> None:
        """Bring the stores and the hazards up to date, so that they can be read and changed."""
        if node := self._ahead:
            for store, state in zip(self._stores, node.stores, strict=True):
                store.restore(state)
            self.hazards.restore(node.hazards)
            self._ahead = None

    def add(self, origin: Node, request: Hashable, commands: CommandList) -> None:
        """Keep commands that have just been lowered from `origin`."""
        if origin.stores != tuple(store.state() for store in self._stores):
            # Copies that happen once would stay among the hazards, and no state would ever repeat.
            self.hazards.restore()
            commands.needs_barrier = True
        self._ahead = self.here()
        commands.is_steady = self._ahead is origin
        origin.edges[request] = commands, self._ahead
