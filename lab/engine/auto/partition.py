"""The chunks of a short run on several devices, once their speeds are known.

Sizing chunks as the run goes costs a CPU 0.2 to 0.4 ms for each, and keeps host threads busy on
its cores. That is a tenth of a 20 ms run. So such a run is shared out before it starts, everything
is enqueued at once, and how evenly it ends corrects the speeds for the next. One that ends evenly
is repeated as it is, until it slows down.
"""

from collections.abc import Sequence

from lab.engine.auto.costs import DEEP, Costs
from lab.engine.policies import Policy, State
from lab.records.trace import Chunk


def partition(costs: Costs, devices: Sequence[int]) -> Policy:
    finish, profile = costs.together(devices), costs.profile
    pieces = {}
    for device in devices:
        cost = costs.devices[device]
        seconds = max(finish - cost.once, 0)
        count = min(cost.pieces(seconds / 2), DEEP)  # fewer than alone: the host is busier
        pieces[device] = [seconds * cost.speed / count] * count

    def policy(state: State) -> float:
        if not pieces[state.device]:
            return 0 if any(pieces.values()) else state.remaining  # windows may have left some
        work = pieces[state.device].pop()
        if not any(pieces.values()):
            return state.remaining
        offset = state.total - state.remaining
        return max(profile.offset_at(profile.work_before(offset) + work) - offset, 1)

    return policy


def unevenness(chunks: Sequence[Chunk], devices: Sequence[int]) -> float:
    """How much sooner the first device was done than the last, as a fraction."""
    busy = dict.fromkeys(devices, 0.0)
    for chunk in chunks:
        busy[chunk.device] += chunk.seconds + chunk.once_seconds
    return 1 - min(busy.values()) / (max(busy.values()) or 1)
