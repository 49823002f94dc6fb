"""How a plan cuts a range, and the scheduler that hands the chunks to devices as they fall free.

A *cut* is either fixed parts, which are the same each time and so can be repeated, or a policy,
which is asked for each chunk's size. Each device is kept `depth` chunks ahead. With two devices, a
depth of 2 and a policy of eight equal chunks, A gets 0 and 2, B gets 1 and 3, and chunk 4 goes to
whichever finishes first.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, ClassVar, NamedTuple, Protocol

from lab.records.errors import RunError
from lab.records.plan import MOST_CHUNKS
from lab.records.trace import Chunk
from lab.records.units import is_number

DYNAMIC_CHUNKS, _GUIDED_CHUNKS = 16, 64  # for each device, by default
_STRETCHES = 16


@dataclass(slots=True)
class State:
    """What a policy is told. Work is counted in work-items along the axis."""

    device: int  # the one that is asking
    total: int
    remaining: int  # not yet given to any device
    group_size: int
    elapsed: float  # seconds since the run began
    history: Sequence[Chunk]  # finished chunks, in the order that they finished
    rates: Sequence[float | None]  # items a second by device, None until known
    in_flight: Sequence[Chunk]
    assigned: Sequence[int]  # items given to each device so far
    active: Sequence[int]  # the devices that have not retired

    # Return this to be asked again after the next chunk finishes.
    LATER: ClassVar[object] = object()

    def groups(self, items: int) -> int:
        return -(-items // self.group_size)


class Part(NamedTuple):
    device: int
    offset: int
    size: int


class Range(NamedTuple):
    """What is to be cut. `kind` is "job", "chain" or "list". A list has an item for each job."""

    total: int
    group_size: int = 1
    kind: str = "job"

    @property
    def groups(self) -> int:
        return -(-self.total // self.group_size)


Policy = Callable[[State], float | object]  # the built-in ones see what a user's own policy sees
Parts = tuple[Part, ...]
Cut = Parts | Policy


def is_fixed(policy: object, device_count: int) -> bool:
    """Whether a policy's chunks can be known beforehand. Those of `auto` can, once it settles."""
    return policy in ("auto", "static") or (policy == "dynamic" and device_count == 1)


def cut_for(policy: str | Policy, shares: Sequence[float], chunks: int | None, whole: Range) -> Cut:
    """The cut that a plan comes to. For "auto" it is the one that needs no timing."""
    if callable(policy):
        return policy
    if whole.kind == "list" and policy in ("auto", "dynamic") and not chunks:
        return lambda _: 1
    if policy == "dynamic":
        chunks = chunks or DYNAMIC_CHUNKS * len(shares)
    if is_fixed(policy, len(shares)):
        return _in_shares(tuple(shares), chunks, whole)
    return _dynamic(chunks or 1) if policy == "dynamic" else _guided(chunks)


@lru_cache(maxsize=64)
def _in_shares(shares: tuple[float, ...], chunks: int | None, whole: Range) -> Parts:
    """Each device gets its share, in one chunk or in its part of `chunks`."""
    spare = max((chunks or 0) - sum(share > 0 for share in shares), 0)
    return in_pieces(shares, [1 + more for more in apportion(spare, shares)], whole)


def in_pieces(shares: Sequence[float], counts: Sequence[int], whole: Range) -> Parts:
    """Each device's share in about so many equal chunks.

    In a chain a device's chunks lie together, so that its data stays with it. Otherwise they are
    dealt in turn, so that each device gets some of every stretch.
    """
    sizes = {}
    for device, groups in enumerate(apportion(whole.groups, shares)):
        if count := min(max(counts[device], 1), groups):
            sizes[device] = apportion(groups, [1 / count] * count)
    dealt = [(turn, device, n) for device, own in sizes.items() for turn, n in enumerate(own) if n]
    parts, offset = [], 0
    for _, device, count in dealt if whole.kind == "chain" else sorted(dealt):
        parts.append(Part(device, offset, min(count * whole.group_size, whole.total - offset)))
        offset += parts[-1].size
    return tuple(parts)


def spread(part: float, device: int, fill: int, whole: Range) -> Parts:
    """About that part of a range, as the middles of equal stretches. Each fills the device."""
    (total, unit, _), stretch = whole, whole.groups // _STRETCHES
    groups = math.ceil(max(part * total / _STRETCHES, fill) / unit)
    if groups >= stretch:
        return (Part(device, 0, total),)
    firsts = (n * whole.groups // _STRETCHES + (stretch - groups) // 2 for n in range(_STRETCHES))
    return tuple(Part(device, first * unit, groups * unit) for first in firsts)


def apportion(count: int, shares: Sequence[float]) -> list[int]:
    """Whole numbers in those proportions, which add up to `count`."""
    edges = [round(upto * count) for upto in accumulate([0.0, *shares])]
    return [end - start for start, end in pairwise(edges)]


def _dynamic(chunks: int) -> Policy:
    """Equal chunks, each to whichever device is free first."""

    def policy(state: State) -> int:
        left = max(chunks - len(state.history) - len(state.in_flight), 1)  # windows may force more
        return -(-state.groups(state.remaining) // left) * state.group_size

    return policy


def _guided(chunks: int | None) -> Policy:
    """Half of a device's fair part of what remains, so chunks shrink and all end together.

    Until every device's speed is known, and at the end, chunks are of the smallest size:
    1/`chunks` of the range.
    """

    def policy(state: State) -> float:
        smallest = state.total / (chunks or _GUIDED_CHUNKS * len(state.active))
        rates = [state.rates[device] or 0.0 for device in state.active]
        if not all(rates):
            return smallest
        fair = state.remaining * (state.rates[state.device] or 0.0) / sum(rates)
        return max(fair / 2, smallest)

    return policy


class Backend(Protocol):
    """Where the scheduler's chunks run: on real devices, or on a simulated clock."""

    def elapsed(self) -> float: ...

    def most_items(self, part: Part) -> int:
        """How much of a part one chunk can take."""

    def start(self, part: Part) -> Chunk: ...

    def wait(self) -> Chunk:
        """The next chunk to end, with its times."""


class Scheduler:
    """Runs a range, as often as it is asked to. `depths` has each device that takes part."""

    def __init__(self, whole: Range, depths: Mapping[int, float], device_count: int) -> None:
        self._whole, self._depths = whole, depths
        self._items, self._seconds = [0] * device_count, [0.0] * device_count

    def run(
        self,
        backend: Backend,
        cut: Cut,
        start: int = 0,
        pauses: Callable[[State], bool] | None = None,
    ) -> list[Chunk]:
        """The timed chunks from item `start` on, in the order that they ended.

        pauses: whether a policy is to hand out no more, and leave the rest of the range undone.
        """
        self._backend, self._offset, self._pauses, self._is_paused = backend, start, pauses, False
        self._history, self._active = list[Chunk](), list(self._depths)
        self._in_flight = {device: list[Chunk]() for device in self._depths}
        self._assigned = [0] * len(self._items)
        self._parts = {device: deque[Part]() for device in self._depths}
        for part in () if callable(cut) else cut:
            self._parts[part.device].append(part)
        self._hand_out(cut)
        while any(self._in_flight.values()):
            self._history.append(chunk := backend.wait())
            del self._in_flight[chunk.device][0]
            self._items[chunk.device] += chunk.size
            self._seconds[chunk.device] += chunk.seconds
            self._hand_out(cut)
        del self._backend, self._pauses  # the backend may own this scheduler
        if (left := self._whole.total - self._offset) and callable(cut) and not self._is_paused:
            raise RunError(
                f"The policy left every device without work, with {left} of {self._whole.total} "
                "items to go. Return more than 0 for at least one device."
            )
        return self._history

    def _hand_out(self, cut: Cut) -> None:
        """One chunk at a time to each device with room, so that none is served twice first."""
        asking = list(self._active)
        while asking:
            asking = [device for device in asking if self._serve(device, cut)]

    def _serve(self, device: int, cut: Cut) -> bool:
        if len(self._in_flight[device]) >= self._depths[device]:
            return False
        own = self._parts[device]
        part = self._ask(cut, device) if callable(cut) else own.popleft() if own else None
        if not part:
            return False
        if len(self._history) + sum(map(len, self._in_flight.values())) == MOST_CHUNKS:
            raise RunError(
                f"The policy has made {MOST_CHUNKS:,} chunks, the limit. Make them larger."
            )
        if (size := self._backend.most_items(part)) < part.size and not callable(cut):
            own.appendleft(Part(device, part.offset + size, part.size - size))
        self._offset += size
        self._assigned[device] += size
        self._in_flight[device].append(self._backend.start(Part(device, part.offset, size)))
        return True

    def _ask(self, policy: Policy, device: int) -> Part | None:
        (total, group, _), offset = self._whole, self._offset
        if offset == total or self._is_paused:
            return None
        state = State(
            device,
            total,
            total - offset,
            group,
            self._backend.elapsed(),
            self._history,
            [n / own if own else None for n, own in zip(self._items, self._seconds, strict=True)],
            sorted(chunk for own in self._in_flight.values() for chunk in own),
            list(self._assigned),
            list(self._active),
        )
        self._is_paused = bool(self._pauses and self._pauses(state))
        if self._is_paused or (answer := policy(state)) is State.LATER:
            return None
        size: Any = answer
        if not is_number(size) or size < 0:
            raise RunError(f"The policy returned {size!r}. Return a number of items, 0 or more.")
        if size == 0:
            self._active.remove(device)
            return None
        return Part(device, offset, min(math.ceil(size / group) * group, total - offset))
