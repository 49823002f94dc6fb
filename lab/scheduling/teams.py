"""Which devices policy="auto" uses, for jobs and for chains.

1. A device is worth using if, by the costs, it shortens the work by 3% after what it adds to it.
2. Costs cannot foresee contention, so the clock has the last word. Those devices are timed
   together, and so is any one alone that might beat them. The fastest team is kept.
3. Speeds drift. If the present team becomes clearly slower than another was at its best, that one
   gets another try. Each try that fails doubles the wait for the next.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from functools import cached_property
from math import inf
from statistics import median_low
from typing import Protocol

from lab.records.trace import Hardware, model_of
from lab.records.units import format_seconds
from lab.scheduling.costs import Costs

Team = tuple[int, ...]  # indices among the run's devices

SAMPLES = 3  # runs that time a team, if the call is close
UNTIMED_CPU = 16  # times as slow as a GPU, until it has been timed
_LEARNING_RUNS = SAMPLES + 1  # after which a team's cut is fixed
_LEAST_GAIN = 0.03
_TOO_CLOSE_TO_CALL = 1.15
_CLEARLY, _FIRST_PATIENCE = 1.1, 4  # for rule 3: a ratio of times, and runs
# Beside others, a device may look this much slower than it is alone. More if memory is the limit.
_SLOWDOWN, _SLOWDOWN_IF_STREAMING = 1.3, 2.2
_STREAMING_BYTES_A_SECOND = 10e9


class Roster(Protocol):
    @property
    def labels(self) -> Sequence[str]: ...
    def __getitem__(self, index: int, /) -> Hardware: ...
    def __len__(self) -> int: ...


def is_streaming(data_bytes: int, seconds: float) -> bool:
    """Whether memory is likely to be the limit."""
    return data_bytes > _STREAMING_BYTES_A_SECOND * seconds


def worth_using(costs: Costs, overhead: float) -> tuple[Team, dict[int, str]]:
    """Rule 1: the team, and why each other device is left out.

    overhead: the seconds that using several devices adds.
    """
    best, *others = sorted(costs.devices, key=lambda device: costs.devices[device].alone)
    team, reasons = [best], {}
    for device in others:
        before = costs.together(team)
        saving = before - costs.together([*team, device])
        # Of many equal devices, the last adds little, but no less than any other.
        if saving * len(team) < _LEAST_GAIN * before:
            reasons[device] = f"it would do only {saving / before:.1%} of the work"
        elif len(team) == 1 and saving - overhead < _LEAST_GAIN * before:
            reasons[device] = "the work is too small to repay keeping a second device in step"
        else:
            team.append(device)
    return tuple(sorted(team)), reasons


class Forecast:
    """What some costs promise. Working it out can take longer than a short run."""

    def __init__(self, costs: Costs, overhead: float) -> None:
        self.costs, self.overhead = costs, overhead
        self.team, self.reasons = worth_using(costs, overhead)

    @cached_property
    def seconds(self) -> float:
        """That the team takes, without the overhead."""
        return self.costs.together(self.team)


class Teams:
    """Rules 2 and 3.

    lead: the team that began, which a trial of another must not fall far behind.
    chosen: for the next run.
    is_trial: that run is to time it, and it is not known to be the best.
    reasons: why each device is left out, where that was not by the clock.
    """

    def __init__(self, devices: Roster, lead: Team, data_bytes: int) -> None:
        self._devices, self.lead, self._data_bytes = devices, lead, data_bytes
        self.chosen, self.is_trial, self.reasons = lead, False, dict[int, str]()
        self._walls = defaultdict[Team, deque[float]](lambda: deque(maxlen=SAMPLES))
        self._runs, self._settled_runs = Counter[Team](), Counter[Team]()
        self._best_medians: dict[Team, float] = {}
        self._patience = defaultdict[Team, int](lambda: _FIRST_PATIENCE)
        self._recalled: Team = ()
        self._doubtful_runs = 0

    def record(self, team: Team, wall: float, is_settled: bool) -> None:
        """Take in a warm run. `is_settled`: its cut was as good as the team's will be."""
        self._walls[team].append(wall)
        self._runs[team] += 1
        self._settled_runs[team] += is_settled
        if len(self._walls[team]) > 1:
            self._reconsider(team)

    def _reconsider(self, team: Team) -> None:
        """Rule 3. It sets `is_trial` where `choose` may now decide otherwise."""
        bests, own = self._best_medians, self._walls[team]
        bests[team] = min(bests.get(team, inf), median := median_low(own))
        if team == self._recalled and len(own) == SAMPLES:
            self._recalled, self.is_trial = (), True
            has_held = median < _CLEARLY * bests[team]
            self._patience[team] = _FIRST_PATIENCE if has_held else 2 * self._patience[team]
        rival = min(bests.keys() - {team}, key=bests.__getitem__, default=())
        is_doubtful = rival and _CLEARLY * bests[rival] < median
        self._doubtful_runs = self._doubtful_runs + 1 if is_doubtful else 0
        if is_doubtful and self._doubtful_runs >= self._patience[rival]:
            self._walls[rival] = deque([bests[rival]], SAMPLES)
            self._recalled, self._doubtful_runs, self.is_trial = rival, 0, True

    def choose(self, forecast: Forecast) -> None:
        team, reasons = forecast.team, forecast.reasons
        self.reasons = {d: why for d, why in self.reasons.items() if d not in team} | reasons
        walls = {each: own for each, own in self._walls.items() if own}
        best = min(map(min, walls.values()), default=inf)

        def may_win(each: Team, hope: float) -> bool:
            own = walls.get(each, ())
            # The runs that find a cut are slow, so they need only keep up with the lead.
            is_learning = self._runs[each] <= _LEARNING_RUNS and not self._settled_runs[each]
            bar = min(walls.get(self.lead, [best])) if is_learning and len(each) > 1 else best
            if len(own) > 1 or (own and self._settled_runs[each] and best > 0.03):
                return min(own) <= _TOO_CLOSE_TO_CALL * bar
            return hope < best or bool(own)  # one short run may have lost its turn on a core

        hopes = {team: forecast.seconds + forecast.overhead * (len(team) > 1)}
        hopes |= {(d,): hope for d, hope in self._hopes_alone(forecast).items() if (d,) != team}
        rivals = [each for each, hope in hopes.items() if may_win(each, hope)]
        rivals += [each for each in walls if each not in hopes and min(walls[each]) == best]
        untold = [each for each in rivals if each in hopes and self._settled_runs[each] < SAMPLES]
        self.is_trial = bool(untold) and (len(rivals) > 1 or untold[0] not in walls)
        if self.is_trial:  # staying with a team saves planning for another
            is_begun = self.chosen in untold and self.chosen in walls and untold[0] in walls
            self.chosen = self.chosen if is_begun else untold[0]
        else:
            self.chosen = min(walls, key=lambda each: median_low(walls[each]), default=team)

    def _hopes_alone(self, forecast: Forecast) -> dict[int, float]:
        """The least that each model of device might take by itself."""
        devices, models = self._devices, dict[str, int]()
        costs, team = forecast.costs, forecast.team
        is_bound = is_streaming(self._data_bytes, forecast.seconds)
        lead = costs.devices[self.lead[0]].alone
        for device, cost in sorted(costs.devices.items(), key=lambda d: (d[0],) not in self._walls):
            if cost.alone <= _TOO_CLOSE_TO_CALL * lead or devices[device].kind != "cpu":
                models.setdefault(model_of(devices[device]), device)
        hopes = {}
        for device in models.values():
            cost = costs.devices[device]
            hopes[device] = cost.once + cost.seconds * cost.working
            if cost.was_shared:
                hopes[device] /= _SLOWDOWN_IF_STREAMING if is_bound else _SLOWDOWN
            # A small piece of the range, or one stall, can make a GPU look many times too slow.
            if devices[device].kind != "cpu" and all(devices[d].kind == "cpu" for d in team):
                hopes[device] = 0
        return hopes

    @property
    def notes(self) -> list[str]:
        labels = self._devices.labels if len(self.chosen) < len(self._devices) else ()

        def name(team: Team) -> str:
            return " + ".join(labels[device] for device in team)

        def by_the_clock() -> str:
            if self.is_trial:
                return f"it is timing {name(self.chosen)} without it"
            walls = self._walls.items()
            return ", ".join(
                f"{name(t)} took {format_seconds(median_low(own))}" for t, own in walls
            )

        return [
            f"auto left out {label}: {self.reasons.get(device) or by_the_clock()}"
            for device, label in enumerate(labels)
            if device not in self.chosen
        ]
