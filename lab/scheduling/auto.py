"""How policy="auto" cuts a job. `teams` says which devices it uses.

1. No chunk is too small to fill its device, unless it is all that is left.
2. No chunk lasts much over 100 ms, so that Stop works and a display stays alive.
3. A device that copies gets as many chunks as best hide its transfers behind each other.
4. Until the costs are known, chunks start small and grow as they are timed. A free device gets
   half of its fair part of what remains, so that later chunks can make up for a wrong guess.
5. Once they are known, the cut is fixed beforehand, and it is repeated until it slows down. Only a
   run of over 100 ms on several devices goes on by rule 4, which costs it next to nothing.

For example, a GPU adds two large arrays in 40 ms, of which 20 ms of downloads can hide behind the
uploads. With n chunks, 20 ms / n of those stay exposed, and each chunk costs 50 µs. So by rule 3 it
gets √(20 ms / 50 µs) = 20 chunks.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from lab.records.trace import Chunk, model_of
from lab.scheduling.costs import SHORTEST_SECONDS, Costs, DeviceCost, finish_together
from lab.scheduling.scheduler import Cut, Part, Parts, Range, State
from lab.scheduling.teams import SAMPLES, Forecast, Roster, Team, Teams, is_streaming, worth_using

LONGEST_SECONDS = 0.1  # for a chunk
SECOND_DEVICE_SECONDS = 300e-6  # what the host spends on running a second device at all
_LAUNCH_SECONDS = 40e-6  # what one more chunk costs a device, besides its kernel's latency
_HOST_SECONDS = 400e-6  # under rule 4, a shorter chunk is over before the host has queued the next
_GROWTH = 32  # from the largest chunk so far to the next
_SMALL_BYTES = 2**18  # copies of less are all latency, which more chunks only repeat
_MOST_PIECES, _STAGED_PIECES = 64, 2  # for rule 3; staged copies both ways share the same threads
_MOST_RECUTS = 5
_EVEN_ENOUGH, _SURPRISING = 0.04, 0.2  # how much sooner one device ends than another
_STALLED, _SHORTEST_STALL_SECONDS = 3, 1e-3  # the first is a ratio of slowdowns


@dataclass
class _Experience:
    """What is known of the job on one team."""

    costs: Costs
    parts: Parts | None = None
    runs: int = 0  # with the present kind of cut
    recuts: int = 0  # in a row, because the devices ended unevenly
    stalls: int = 0  # runs in a row that a stall seemed to spoil
    is_settled: bool = False
    seconds: float = math.inf  # that the run took which settled it


class AutoJob:
    """known: each ready device's latest cost. Jobs like this one may have supplied some.
    overhead: the seconds that using several devices adds.
    """

    def __init__(
        self, devices: Roster, lead: Team, whole: Range, data_bytes: int, overhead: float
    ) -> None:
        self.teams, self.known = Teams(devices, lead, data_bytes), dict[int, DeviceCost]()
        self._devices, self._whole = devices, whole
        self._data_bytes, self._overhead = data_bytes, overhead
        self._experience = defaultdict[Team, _Experience](lambda: _Experience(Costs({})))
        self._working = lead
        self._fills: Mapping[int, int] = {}
        self._unsettled: Collection[int] = ()

    @property
    def is_settled(self) -> bool:
        """Whether the last run was as good as the next will be."""
        is_same = self._working == self.teams.chosen and not self.teams.is_trial
        return is_same and self._experience[self._working].is_settled

    @property
    def is_pinning(self) -> bool:
        """Whether the last run's transfers were slower than they will be."""
        return bool(self._unsettled)

    @property
    def seconds(self) -> float:
        """What the lead takes alone, or 0 if that is not known."""
        lead = self.known.get(self.teams.lead[0])
        return lead.alone if lead else 0.0

    @property
    def notes(self) -> list[str]:
        """On the run that was last cut."""
        if len(self._working) == len(self._devices):
            return []
        resting = (d for d in self.teams.chosen if d not in self._working)
        pinning = "auto gives {} no work until the arrays are pinned for it"
        return [*self.teams.notes, *(pinning.format(self._devices.labels[d]) for d in resting)]

    def admit(self, costs: Mapping[int, DeviceCost]) -> None:
        """Take in devices that have become ready."""
        self.known |= costs
        if {*self.teams.lead} <= {*self.known}:
            self.teams.choose(Forecast(Costs(self.known), self._overhead))

    def cut(
        self, fills: Mapping[int, int], unsettled: Collection[int] = (), is_resumed: bool = False
    ) -> tuple[Team, Cut]:
        """The devices that work in the next run, and its cut.

        fills: for each of the chosen devices, the items that fill it.
        unsettled: those whose transfers are slower now than they will be, once arrays are pinned.
        is_resumed: the run has done some of the range already, on another team.
        """
        self._fills, self._unsettled, team = fills, unsettled, self.teams.chosen
        if unsettled and {*unsettled} < {*team} <= {*self.known}:
            others, costs = tuple(d for d in team if d not in unsettled), Costs(self.known)
            # Where memory is the limit, staging takes more from a CPU than the GPU gives back.
            ideal = costs.together(team)
            is_spared = is_streaming(self._data_bytes, ideal) and costs.together(others) < 2 * ideal
            team = others if is_spared else team
        self._working, own = team, self._experience[team]
        if (
            len(team) == 1
            and not own.parts
            and (cost := self.known.get(team[0]))
            and not cost.was_shared
        ):
            own.costs = Costs({team[0]: cost})
            own.parts = self._fixed(own.costs)
        if own.parts and not is_resumed:
            return team, own.parts
        return team, _Guided(own.costs, {d: fills[d] for d in team}, self._most_pieces(own.costs))

    def would_regroup(self, costs: Costs, state: State) -> bool:
        """Whether devices that have just become ready would repay starting anew on the rest."""
        if not {*self._working} <= {*costs.devices}:
            return False
        team, _ = worth_using(costs, self._overhead)
        saving = costs.together(self._working) - costs.together(team)
        return saving * state.remaining / state.total > LONGEST_SECONDS

    def repeated(self, wall: float) -> bool:
        """Take in a warm run by its time alone, if that is as expected. Otherwise `learn` must."""
        own = self._experience[self._working]
        most = 1.05 * own.seconds if len(self._working) > 1 else 1.5 * own.seconds + 1e-3
        if not (own.is_settled and own.parts) or wall > most:
            return False
        self.teams.record(self._working, wall, is_settled=True)
        if self.teams.is_trial:
            self.admit({})
        return True

    def learn(self, chunks: Sequence[Chunk], wall: float | None) -> None:
        """Take in a run's timed chunks, and its seconds if it was warm."""
        team, total = self._working, self._whole.total
        own, is_alone = self._experience[team], len(team) == 1
        if sum(chunk.size for chunk in chunks) < total:
            self.admit(Costs({}).extrapolated(chunks, total))
            return
        own.stalls = own.stalls + 1 if not is_alone and self._has_stalled(chunks) else 0
        # A device that is dropped is not timed again, so a stall must recur to be believed.
        if 0 < own.stalls <= (SAMPLES if wall is None else 1):
            return
        own.runs += 1
        if own.parts and not is_alone:
            own.costs = own.costs.corrected(chunks, total, weight=max(1 / own.runs, 0.3))
            uneven = _unevenness(chunks, team)
            is_kept = uneven < _EVEN_ENOUGH or own.recuts == _MOST_RECUTS
            own.recuts = 0 if is_kept else own.recuts + 1
            own.is_settled = not own.recuts
            own.parts = self._fixed(own.costs) if own.recuts else own.parts
            if uneven > _SURPRISING and own.recuts == _MOST_RECUTS:  # the profile is wrong
                own.parts, own.runs, own.recuts = None, 0, 0
        else:
            before, own.costs = own.costs, own.costs.updated(chunks, total)
            # One run cannot tell a fast device from a cheap part of the range; several can.
            is_known = is_alone or own.runs > SAMPLES or before.agrees_with(own.costs, 0.1)
            is_timed = {*team} <= {*own.costs.devices}
            is_short = is_alone or (is_timed and own.costs.together(team) < LONGEST_SECONDS)
            parts = self._fixed(own.costs) if is_known and is_short else None
            is_kept = bool(parts and own.parts and 2 / 3 <= len(parts) / len(own.parts) <= 1.5)
            own.is_settled = is_kept or (is_known and not is_short)
            own.parts, own.runs = own.parts if is_kept else parts, 0 if parts else own.runs
        own.is_settled &= wall is not None
        if wall is not None:
            own.seconds = wall
            self.teams.record(team, wall, own.is_settled)
        # A device that the others left nothing for is of no use.
        idle = DeviceCost(1e3 * max(each.alone for each in own.costs.devices.values()))
        self.admit({device: own.costs.devices.get(device, idle) for device in team})

    def _has_stalled(self, chunks: Sequence[Chunk]) -> bool:
        """Whether a CPU fell far behind its own past speed, or that of another of its model.

        It may have lost its core, or waited for its driver to compile.
        """
        before = self._experience[self._working].costs
        models = {chunk.device: model_of(self._devices[chunk.device]) for chunk in chunks}
        now = before.extrapolated(chunks, self._whole.total)

        def usual(device: int) -> float:
            if known := before.devices.get(device):
                return known.seconds
            return min(now[twin].seconds for twin in models if models[twin] == models[device])

        slowdowns = {device: now[device].seconds / usual(device) for device in models}
        common = max(min(slowdowns.values()), 1)  # as when new data makes every device slower
        return any(
            self._devices[chunk.device].kind == "cpu"
            and chunk.seconds > _SHORTEST_STALL_SECONDS
            and slowdowns[chunk.device] > _STALLED * common
            for chunk in chunks
        )

    def _most_pieces(self, costs: Costs) -> dict[int, int]:
        """Rule 3. With n chunks a run loses exposed/n at its ends, and n × overhead in between."""
        found, seconds = {}, costs.together(costs.devices) / max(len(costs.devices), 1)
        for device, cost in costs.devices.items():
            exposed = cost.exposed * seconds * (self._data_bytes >= _SMALL_BYTES)
            best = round(math.sqrt(exposed / (cost.latency + _LAUNCH_SECONDS)))
            found[device] = min(
                max(best, 1), _STAGED_PIECES if device in self._unsettled else _MOST_PIECES
            )
        return found

    def _fixed(self, costs: Costs) -> Parts:
        """Rule 5. The devices' chunks are dealt in turn, and end where their work says."""
        (total, group, _), team, pieces = self._whole, self._working, self._most_pieces(costs)
        dealt = []
        for device, work in costs.balanced(team).items():
            busy = work * costs.devices[device].seconds * costs.devices[device].working
            most = max(int(work * total / self._fills[device]), 1)
            count = max(pieces[device], round(busy / LONGEST_SECONDS))
            weights = [1.0] * min(count, most)
            if len(team) == 1 and 6 <= pieces[device] <= count <= most / 4:
                weights = [0.25, 0.25, 0.5, *weights[2:], 0.5, 0.25, 0.25]  # the ends expose less
            scale = work / sum(weights)
            dealt += [(turn, -work, device, each * scale) for turn, each in enumerate(weights)]
        dealt.sort()
        parts, offset = [], 0
        for (*_, device, _), upto in zip(dealt, accumulate(each[3] for each in dealt), strict=True):
            size, fill = costs.profile.place_at(upto) * total - offset, self._fills[device]
            # A part of a wave takes as long as a whole one.
            unit = fill if len(team) == 1 else group
            size = min(max(round(size / unit) * unit, fill), total - offset)
            size = total - offset if total - offset - size < unit or upto > 1 - 1e-9 else size
            parts += [Part(device, offset, size)] * bool(size)
            offset += size
        return tuple(parts)


class _Track:
    """One device during one run."""

    def __init__(self, known: DeviceCost | None) -> None:
        self.latency = known.latency if known else math.inf
        self.once = known.once if known else 0.0
        self.largest = 0  # items in a finished chunk
        self.since = 0.0  # when it began its present chunk, roughly
        # Recent chunks count most. What is remembered starts as worth a quarter of the job.
        self.work, self.spent = (0.25, 0.25 * known.seconds) if known else (0.0, 0.0)

    @property
    def seconds(self) -> float:
        """For the whole job, or 0 if that is not known."""
        return self.spent / self.work if self.work else 0.0


class _Guided:
    """Rule 4, as the policy for one run."""

    def __init__(self, costs: Costs, fills: Mapping[int, int], pieces: Mapping[int, int]) -> None:
        self._profile, self._fills, self._pieces = costs.profile, fills, pieces
        self._tracks = {device: _Track(costs.devices.get(device)) for device in fills}
        self._is_first_run, self._seen = not costs.devices, 0

    def __call__(self, state: State) -> float | object:
        self._catch_up(state)
        track, fill = self._tracks[state.device], self._fills[state.device]
        is_busy = any(chunk.device == state.device for chunk in state.in_flight)
        track.since = track.since if is_busy else state.elapsed
        if track.seconds:
            items = self._items(state, track, is_busy)
        else:
            items = None if is_busy else min(fill, state.total / len(state.active))
        if not items:
            return state.LATER if items is None else 0
        is_last = len(state.active) == 1 and state.remaining < items + fill
        return state.remaining if is_last else items

    def _items(self, state: State, track: _Track, is_busy: bool) -> float | None:
        """0 retires the device, and None has it wait."""
        total, fill, offset = state.total, self._fills[state.device], state.total - state.remaining
        timed = {d: own for d in state.active if (own := self._tracks[d]).seconds}
        done = self._profile.work_before(offset / total)
        free = {device: self._free_in(state, device) for device in timed}
        finish = finish_together(1 - done, [(free[d], own.seconds) for d, own in timed.items()])
        seconds = fair = finish - free[state.device]
        whole_run = 1 / sum(1 / own.seconds for own in timed.values())
        if len(state.active) > 1:
            if fair < max(
                track.latency, self._profile.work_in(offset, fill, total) * track.seconds
            ):
                if is_busy:
                    return None
                if track.seconds > min(own.seconds for own in timed.values()):
                    return 0  # the others will be done before it could finish anything
            shortest = max(2 * (track.latency + _LAUNCH_SECONDS), whole_run / 50, _HOST_SECONDS)
            if fair > 1.5 * shortest:
                seconds = max(fair / (4 if self._is_first_run else 2), shortest)
        if (pieces := self._pieces.get(state.device, 1)) > 1:
            seconds = min(seconds, whole_run / pieces)
        work = min(seconds, LONGEST_SECONDS) / track.seconds * (1 + 1e-9)
        items = self._profile.place_at(done + work) * total - offset
        if self._is_first_run:  # the rest of the range may cost far more
            items = min(items, track.largest * _GROWTH, max(total / 8, 2 * offset))
        return max(round(items / fill), 1) * fill if items < state.remaining else items

    def _catch_up(self, state: State) -> None:
        for chunk in state.history[self._seen :]:
            track = self._tracks[chunk.device]
            track.work = track.work / 2 + self._profile.work_in(*chunk[2:4], state.total)
            track.spent = track.spent / 2 + max(chunk.seconds, SHORTEST_SECONDS)
            track.latency, track.once = min(track.latency, chunk.kernel_seconds), 0.0
            track.largest, track.since = max(track.largest, chunk.size), state.elapsed
        self._seen = len(state.history)

    def _free_in(self, state: State, device: int) -> float:
        track, own = self._tracks[device], [c for c in state.in_flight if c.device == device]
        queued = sum(self._profile.work_in(*chunk[2:4], state.total) for chunk in own)
        return max(queued * track.seconds + track.once - (state.elapsed - track.since), 0.0)


def _unevenness(chunks: Sequence[Chunk], team: Team) -> float:
    """How much sooner the first device was done than the last, as a fraction."""
    busy = dict.fromkeys(team, 0.0)
    for chunk in chunks:
        busy[chunk.device] += chunk.seconds + chunk.once_seconds
    return 1 - min(busy.values()) / (max(busy.values()) or 1)
