"""Which devices policy="auto" uses, learned from one run of a job to the next.

The first run uses them all. A device that the costs show to add next to nothing is left out from
then on. Costs cannot foresee contention or a merge, so where one device alone might win, it is
timed alone, and the fastest team by the clock is kept.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from statistics import median

from lab.devices.discovery import Devices
from lab.engine.auto.costs import LONGEST_SECONDS, Costs, Profile
from lab.engine.auto.partition import allotment, unevenness
from lab.engine.auto.sizing import Sizing
from lab.engine.policies import Policy
from lab.records.trace import Chunk
from lab.records.units import format_seconds

Team = tuple[int, ...]

_LEAST_SHARE = 0.03  # of the work, for a device to be worth its keep
_TEAMWORK_SECONDS = 300e-6  # what the host spends on running a second device at all
# Beside others, a device may look this much slower than it is alone. More if memory is the limit.
_SLOWDOWN, _SLOWDOWN_IF_STREAMING = 1.3, 2.2
_STREAMING_BYTES_A_SECOND = 10e9
_TOO_CLOSE_TO_CALL = 1.15
_SAMPLES = 3
_EVEN_ENOUGH = 0.04
_SURPRISING = 0.2  # twice running, and the costs are learned anew from small chunks
_LEAST_WEIGHT = 0.3  # of the latest run, in a device's speed


class Tuner:
    """What is known of one job under one plan."""

    def __init__(self, devices: Devices) -> None:
        self._labels = labels = devices.labels
        self._models = [(d.name, d.driver, d.compute_units) for d in devices]
        self._full: Team = tuple(range(len(labels)))
        self._walls: dict[Team, deque[float]] = {self._full: deque(maxlen=_SAMPLES)}
        self._costs: dict[Team, Costs] = {}
        self._left_out: dict[int, str] = {}
        self.data_bytes = 0  # in the job's arrays
        self.team = self._full  # for the next run
        self.is_trial = False  # that run is to time the team, and is not known to be the best
        self.allots = False  # that run is shared out beforehand
        self.is_settled = False  # the last run was as good as the next will be
        self._sized = self._allotted = self._surprises = 0  # counts of runs
        self._is_trusted = self._is_balanced = False

    def policy(self, total: int, waves: Mapping[int, int]) -> Policy:
        costs = self._known_costs(total)
        return allotment(costs, self.team) if self.allots else Sizing(costs, waves)

    def _known_costs(self, total: int) -> Costs:
        known = self._costs.get(self.team) or self._costs.get(self._full)
        return known or Costs(Profile.even(total), {})

    def notes(self) -> list[str]:
        if len(self.team) == len(self._labels):
            return []
        return [
            f"auto left out {label}: {self._left_out.get(device) or self._by_the_clock()}"
            for device, label in enumerate(self._labels)
            if device not in self.team
        ]

    def learn(
        self, chunks: Sequence[Chunk], total: int, wall: float | None, unsettled: Sequence[int]
    ) -> None:
        """Take in a run of `team`, and choose the next.

        wall: its seconds, if it was warm.
        unsettled: devices that took a slower route than they will from now on.
        """
        team = self.team
        known = self._known_costs(total)
        if self.allots:
            self._allotted += 1
            costs = known.corrected(chunks, weight=max(1 / self._allotted, _LEAST_WEIGHT))
            uneven = unevenness(chunks, team)
            self._surprises = self._surprises + 1 if uneven > _SURPRISING else 0
            self._is_balanced |= uneven < _EVEN_ENOUGH or self._allotted > _SAMPLES
        else:
            costs, self._surprises = known.updated(chunks), 0
            self._sized += 1
            self._is_trusted |= self._sized > _SAMPLES or known.agrees_with(costs)
        if not unsettled:
            self._costs[team] = costs
        is_settling = self._could_allot(team) and not self._is_balanced
        wall = None if is_settling else wall
        if wall is not None:
            self._walls[team].append(wall)
        if team == self._full and len(team) > 1:
            self._shortlist(costs, unsettled)
        if len(self._walls) > 1 or team not in self._walls:
            self._choose()
        self.allots = self._could_allot(self.team) and self._is_trusted and self._surprises < 2
        self.is_settled = not (is_settling or self.is_trial) and self.team == team

    def _could_allot(self, team: Team) -> bool:
        costs = self._costs.get(team)
        if len(team) == 1 or not costs or not set(team) <= set(costs.devices):
            return False
        return costs.together(team) < LONGEST_SECONDS

    def _shortlist(self, costs: Costs, unsettled: Sequence[int]) -> None:
        timed = {device: costs.devices[device] for device in self._full if device in costs.devices}
        best = min(timed, key=lambda device: timed[device].alone)
        ideal = costs.together(timed)
        is_too_small = timed[best].alone - ideal < _TEAMWORK_SECONDS
        helpers = []
        for device in self._full:
            cost = timed.get(device)
            share = max(ideal - cost.once, 0) * cost.speed if cost else 0.0
            is_worth_it = share >= _LEAST_SHARE and not is_too_small
            if is_worth_it or device == best or device in unsettled:
                helpers.append(device)
            elif timed[best].alone < _TEAMWORK_SECONDS / _LEAST_SHARE and is_too_small:
                self._left_out[device] = "the job is too small for a second device to help"
            else:
                self._left_out[device] = f"it would do only {share:.1%} of the work"

        walls = self._walls[self._full]
        is_streaming = self.data_bytes > _STREAMING_BYTES_A_SECOND * ideal
        slowdown = _SLOWDOWN_IF_STREAMING if is_streaming else _SLOWDOWN
        to_beat = slowdown * (min(walls) if len(walls) > 1 else ideal) + _TEAMWORK_SECONDS
        tried = {self._models[team[0]] for team in [*self._walls, helpers] if len(team) == 1}
        rivals = {
            self._models[device]: (device,)  # one of each model is enough
            for device in reversed(self._full)
            if self._models[device] not in tried
            and (device not in timed or timed[device].alone < to_beat)
        }
        if tuple(helpers) != self._full:
            del self._walls[self._full]
            if not unsettled:
                self._costs[tuple(helpers)] = costs
            self._full = tuple(helpers)
        for team in [self._full, *([] if unsettled else rivals.values())]:
            self._walls.setdefault(team, deque(maxlen=_SAMPLES))

    def _choose(self) -> None:
        walls = self._walls
        doubtful = [team for team, samples in walls.items() if not samples]
        if not doubtful:
            self.team = min(walls, key=lambda team: median(walls[team]))
            limit = _TOO_CLOSE_TO_CALL * min(walls[self.team])
            close = [team for team, samples in walls.items() if min(samples) <= limit]
            doubtful = [team for team in close if len(walls[team]) < _SAMPLES and len(close) > 1]
        if doubtful:
            self.team = min(doubtful, key=lambda team: len(walls[team]))
        self.is_trial = bool(doubtful) and len(walls) > 1

    def _by_the_clock(self) -> str:
        def name(team: Team) -> str:
            return " + ".join(self._labels[device] for device in team)

        if self.is_trial:
            return f"it is timing {name(self.team)} without it"
        return ", ".join(
            f"{name(team)} took {format_seconds(median(samples))}"
            for team, samples in self._walls.items()
        )
