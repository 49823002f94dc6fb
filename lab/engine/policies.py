"""Policies: functions from the scheduler's state to the size of a device's next chunk.

These see exactly what a user's own policy sees.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import ClassVar

from lab.records.plan import Plan
from lab.records.trace import Chunk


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


Policy = Callable[[State], float | object]


def of(plan: Plan, device_count: int) -> Policy:
    """A plan's policy, fresh for one run. "auto" has a package of its own."""
    if callable(plan.policy):
        return plan.policy
    if plan.policy == "static":
        return static(plan.shares(device_count), plan.chunks)
    return dynamic(plan.chunks) if plan.policy == "dynamic" else guided(plan.chunks)


def apportion(count: int, shares: Sequence[float]) -> list[int]:
    """Whole numbers in those proportions, which add up to `count`."""
    edges = [round(upto * count) for upto in accumulate([0.0, *shares])]
    return [end - start for start, end in pairwise(edges)]


def _pieces(shares: Sequence[float], chunks: int | None, least: int = 1) -> list[int]:
    """Each device's part of `chunks`."""
    pieces = [least * (share > 0) for share in shares]
    spare = max((chunks or 0) - sum(pieces), 0)
    return [one + more for one, more in zip(pieces, apportion(spare, shares), strict=True)]


def contiguous(
    total: int, group_size: int, shares: Sequence[float], chunks: int | None, least: int
) -> Iterator[tuple[int, int, int]]:
    """A chain's step as (device, offset, size): each device's chunks lie together."""
    counts, offset = apportion(-(-total // group_size), shares), 0
    for device, pieces in enumerate(_pieces(shares, chunks, least)):
        pieces = min(pieces, counts[device])
        for groups in apportion(counts[device], [1 / pieces] * pieces if pieces else []):
            yield device, offset, min(groups * group_size, total - offset)
            offset += groups * group_size


def static(shares: Sequence[float], chunks: int | None) -> Policy:
    """Each device gets its share, in one chunk or in its part of `chunks`."""
    pieces = _pieces(shares, chunks)

    def policy(state: State) -> int:
        quota = apportion(state.groups(state.total), shares)[state.device]
        left = quota - state.groups(state.assigned[state.device])
        size = -(-left // max(pieces[state.device], 1))
        pieces[state.device] -= 1
        return size * state.group_size

    return policy


def dynamic(chunks: int | None) -> Policy:
    """Equal chunks, each to whichever device is free first: 16 for each device by default."""

    def policy(state: State) -> int:
        issued = len(state.history) + len(state.in_flight)
        left = max((chunks or 16 * len(state.rates)) - issued, 1)  # windows may force more
        return -(-state.groups(state.remaining) // left) * state.group_size

    return policy


def guided(chunks: int | None) -> Policy:
    """Half of a device's fair part of what remains, so chunks shrink and all end together.

    Until every device's speed is known, and at the end, chunks are of the smallest size:
    1/`chunks` of the range.
    """

    def policy(state: State) -> float:
        smallest = state.total / (chunks or 64 * len(state.active))
        rates = [state.rates[device] or 0.0 for device in state.active]
        if not all(rates):
            return smallest
        fair = state.remaining * (state.rates[state.device] or 0.0) / sum(rates)
        return max(fair / 2, smallest)

    return policy
