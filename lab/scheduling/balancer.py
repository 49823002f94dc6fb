"""How policy="auto" cuts a chain. `teams` says which devices it uses.

1. Each device keeps one part of each job's range, so that its data stays where it is.
2. Repetitions are timed in small pieces until three agree, and after that every half second.
3. The cut lies where all devices end a step together. The jobs share one cut, unless cuts of their
   own would save more than it costs to move data between them.
4. The cut moves if the repetitions that remain would repay the move, and otherwise at the next run.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from lab.records.trace import Chunk, model_of
from lab.scheduling.costs import Costs
from lab.scheduling.teams import SAMPLES, UNTIMED_CPU, Forecast, Roster, Team, Teams

Cuts = list[list[float]]  # by job: where each device's part starts, and then 1

TIMED_PIECES = 4  # for each device
_WORTH_MOVING = 0.015  # of a repetition
_MOST_TIMINGS = 10  # after which it has settled, whether or not they agree
_RETIME_SECONDS = 0.5
_STEP_SECONDS = 30e-6  # what a second device adds to each step, until the clock says better
_LOWERING_SECONDS = 1e-3  # to make the commands for a new cut
_BYTES_A_SECOND = 5e9  # from one device to another, through the host


class Traffic(NamedTuple):
    """The bytes of one job's arrays that must be copied if its cut moves, and those it merges."""

    sliced: int = 0
    merged: int = 0


class Balancer:
    """What is known of one chain. Instants are seconds from the start of the present run."""

    def __init__(self, devices: Roster, lead: Team, totals: Sequence[int], data_bytes: int) -> None:
        self._devices, self._totals = devices, totals
        self.teams, self.notes = Teams(devices, lead, data_bytes), list[str]()
        self._since = 0, 0.0  # the last timing: repetitions done, and when
        self._restart(lead)

    def _restart(self, team: Team) -> None:
        """Begin from a guess at the devices' speeds."""
        kinds = [self._devices[device].kind for device in range(len(self._devices))]
        slow = 1 / UNTIMED_CPU if any(kinds[device] == "gpu" for device in team) else 1
        speeds = [(d in team) * (slow if kind == "cpu" else 1) for d, kind in enumerate(kinds)]
        edges = [sum(speeds[:d]) / sum(speeds) for d in range(len(kinds) + 1)]
        self._cuts = self._best = [edges] * len(self._totals)
        self._costs, self._has_outlier = [Costs({})] * len(self._totals), False
        self._timings = self._calm = 0
        self._forecast: Forecast | None = None  # by the latest timing
        self._members = self.teams.chosen = self.working = team

    @property
    def is_settled(self) -> bool:
        return len(self.working) == 1 or self._calm >= SAMPLES or self._timings >= _MOST_TIMINGS

    @property
    def shares(self) -> list[tuple[float, ...]]:
        """For each job, one for each device."""
        if len(self.working) == 1:
            alone = tuple(float(d in self.working) for d in range(len(self._devices)))
            return [alone] * len(self._cuts)
        return [tuple(end - start for start, end in pairwise(edges)) for edges in self._cuts]

    def admit(self, newcomers: Team) -> None:
        self._restart(tuple(sorted({*self._members, *newcomers})))

    def begin(self, done: int, now: float) -> Team:
        self.working, self._cuts, self._since = self.teams.chosen, self._best, (done, now)
        self.notes = self.teams.notes
        return self.working

    def wants_times(self, done: int, now: float) -> bool:
        is_due = done > self._since[0] and now - self._since[1] > _RETIME_SECONDS
        return len(self.working) > 1 and (is_due or not self.is_settled)

    def learn(
        self,
        steps: Sequence[Sequence[Chunk]],
        traffic: Sequence[Traffic],
        repetitions: range,
        began: float,
        now: float,
    ) -> None:
        """Take in a timed repetition, which `began` then. `repetitions` are those that remain."""
        (timed, since), self._since = self._since, (done := repetitions.start, now)
        if not self._accept(list(map(self._measured, self._costs, steps, self._totals))):
            return
        moving = [each.sliced / _BYTES_A_SECOND for each in traffic]
        overhead = sum(_STEP_SECONDS + each.merged / _BYTES_A_SECOND for each in traffic)
        if (untimed := done - 1 - timed) > 0 and began - since > _RETIME_SECONDS:
            overhead = (began - since) / untimed - self._seconds(self._cuts, moving)

        # One timing cannot tell a slow device from a costly part, unless it is a CPU by a GPU.
        total, kinds = self._total(), {self._devices[device].kind for device in self.working}
        self._forecast = Forecast(total, overhead)
        team, reasons = self._forecast.team, self._forecast.reasons
        if reasons and (self._timings > 1 or len(kinds) > 1):
            self.teams.reasons |= reasons
            self.teams.chosen, has_left = team, team != self.working
            self.notes = [f"after repetition {done}, {note}" for note in self.teams.notes]
        else:
            team, has_left = self.working, False
        self.working, count = team, len(self._devices)
        common = [total.edges(team, count)] * len(steps)
        own = [costs.edges(team, count) for costs in self._costs]
        best = min(common, own, key=lambda cuts: self._seconds(cuts, moving))
        together = self._seconds(best, moving)
        if has_left or self._seconds(self._best, moving) > (1 + _WORTH_MOVING) * together:
            self._best, self._calm = best, -1
        self._calm += 1
        saving = self._seconds(self._cuts, moving) - self._seconds(self._best, moving)
        cost = max(map(_moved, self._best, self._cuts, moving)) + _LOWERING_SECONDS
        if has_left:
            self._cuts = self._best
        elif saving * len(repetitions) > cost:
            self._cuts = self._best
            self.notes = [
                *self.teams.notes,
                f"auto last moved the partition after repetition {done}",
            ]

    def end_run(self, seconds: float | None) -> bool:
        """`seconds` for a repetition, if the run was warm. Returns whether it is still tuning."""
        teams, was_trial = self.teams, self.teams.is_trial
        if seconds is not None and self.is_settled:
            teams.record(self.working, seconds, is_settled=True)
        if (forecast := self._forecast) and self.is_settled:
            teams.choose(forecast)
            if len(teams.chosen) > 1 and teams.chosen != self.working:
                edges = forecast.costs.edges(teams.chosen, len(self._devices))
                self._best = [edges] * len(self._best)
        return was_trial or teams.is_trial or not self.is_settled

    def _total(self) -> Costs:
        total = Costs.summed([(each, 1) for each in self._costs])
        shared = {d: cost._replace(was_shared=True) for d, cost in total.devices.items()}
        return total._replace(devices=shared)

    def _measured(self, known: Costs, chunks: Sequence[Chunk], total: int) -> Costs:
        """Devices of one model count as one, so what differs between them is the range's cost."""
        firsts = dict[str, int]()
        twin = {d: firsts.setdefault(model_of(self._devices[d]), d) for d in self._members}
        kernels = [
            Chunk(0, twin[c.device], c.offset, c.size, c.kernel_seconds, 0, c.kernel_seconds)
            for c in chunks
        ]
        found = known.updated(kernels, total)
        # A device with no part in a job, such as one of a single item, is taken to be as fast.
        usual = found.devices[kernels[0].device]
        return found._replace(devices={d: found.devices.get(own, usual) for d, own in twin.items()})

    def _accept(self, costs: list[Costs]) -> bool:
        """Other programs only slow a kernel, so a much slower timing counts once it is repeated."""
        pairs = list(zip(costs, self._costs, strict=True))
        agrees = all(old.agrees_with(new, 1 / 3) for new, old in pairs)
        now, known = (
            sum(d.seconds for c in own for d in c.devices.values()) for own in (costs, self._costs)
        )
        self._has_outlier = bool(known) and not agrees and now > known and not self._has_outlier
        self._timings += 1
        if agrees:
            self._costs = [Costs.summed([(new, 1 / 3), (old, 2 / 3)]) for new, old in pairs]
        elif not self._has_outlier:
            self._costs = costs
        return not self._has_outlier

    def _seconds(self, cuts: Cuts, moving: Sequence[float]) -> float:
        """The time of one repetition. Data must move between jobs whose cuts differ."""
        total = sum(map(_moved, cuts, [cuts[-1], *cuts[:-1]], moving))
        for (devices, profile), edges in zip(self._costs, cuts, strict=True):
            total += max(
                profile.work_in(edges[d], edges[d + 1] - edges[d]) * cost.seconds
                for d, cost in devices.items()
            )
        return total


def _moved(one: Sequence[float], other: Sequence[float], seconds: float) -> float:
    """The time to go from one cut to another, if moving all of the data takes `seconds`."""
    return sum(abs(a - b) for a, b in zip(one, other, strict=True)) * seconds
