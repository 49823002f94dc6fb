"""The chunk sizes of policy="auto".

Whenever a device asks, the policy works out when all could finish together, given their speeds
and what each still has queued. The time from when this device falls free until then is its fair
part. It gets half of that, so later chunks can make up for a wrong guess, and all of it once half
would be too short to be worth a launch. Then three limits apply:

- A chunk lasts about 100 ms at most, so that Stop works and a display stays alive.
- A device that copies gets enough chunks for its transfers to hide behind each other.
- On a job's first run chunks start tiny, grow as they are timed, and stay cautious.
"""

import math
from collections.abc import Mapping

from lab.engine.auto.costs import (
    LAUNCH_SECONDS,
    LONGEST_SECONDS,
    SHORTEST_SECONDS,
    Costs,
    DeviceCost,
    finish_together,
)
from lab.engine.policies import State

_HOST_SECONDS = 400e-6  # a shorter chunk is over before the host has queued the next
_FIRST_RUN_GROWTH = 16
_FIRST_RUN_PIECES = 8


class _Track:
    """One device during one run."""

    def __init__(self, known: DeviceCost | None) -> None:
        self.known = known
        self.latency = known.latency if known else math.inf
        self.largest = 0  # items in a finished chunk
        self.is_all_transfer = False
        self.since: float | None = None  # when it began its present chunk, roughly
        # Recent chunks count most. What is remembered starts as worth a quarter of the job.
        self.work, self.seconds = (0.25, 0.25 / known.speed) if known else (0.0, 0.0)

    @property
    def speed(self) -> float:
        return self.work / self.seconds if self.seconds else 0.0


class Sizing:
    """The policy for one run. `waves` is how many items give each compute unit one work-group."""

    def __init__(self, costs: Costs, waves: Mapping[int, int]) -> None:
        self._profile, self._waves = costs.profile, waves
        self._tracks = {device: _Track(costs.devices.get(device)) for device in waves}
        self._is_first_run = not all(track.known for track in self._tracks.values())
        self._seen = 0

    def __call__(self, state: State) -> float | object:
        self._catch_up(state)
        device, track = state.device, self._tracks[state.device]
        is_busy = any(chunk.device == device for chunk in state.in_flight)
        if not is_busy:
            track.since = state.elapsed
        if not track.speed:
            probe = min(self._waves[device], state.total / (4 * len(state.active)))
            return state.LATER if is_busy else probe

        offset = state.total - state.remaining
        done = self._profile.work_before(offset)
        fair = self._fair_seconds(state, 1 - done)
        one_group = (self._profile.work_before(offset + state.group_size) - done) / track.speed
        if len(state.active) > 1 and fair < max(track.latency, one_group):
            if is_busy:
                return state.LATER
            if track.speed < max(self._tracks[other].speed for other in state.active):
                return 0  # the others will be done before it could finish anything
            fair = max(track.latency, one_group)

        seconds = self._chunk_seconds(state, track, fair)
        items = self._profile.offset_at(done + seconds * track.speed * (1 + 1e-9)) - offset
        if self._is_first_run and track.is_all_transfer and len(state.active) == 1:
            # Bytes cost the same everywhere, and staging is at its fastest in large pieces.
            if track.seconds < LONGEST_SECONDS / 5:  # a piece that small shows a third of its speed
                if is_busy:
                    return state.LATER
                items = min(3 * items, track.largest * 8 * _FIRST_RUN_GROWTH)
        elif self._is_first_run:
            most = min(track.largest * _FIRST_RUN_GROWTH, state.total / _FIRST_RUN_PIECES)
            # A kernel that is all latency takes no less time for being cut finer.
            least = min(track.largest, 4 * track.latency * track.speed * state.total)
            items = min(items, max(most, least))
        wave = self._waves[device]
        if wave < items < state.remaining and seconds < fair:
            items = round(items / wave) * wave  # a part wave takes as long as a whole one
        return max(items, 1)

    def _catch_up(self, state: State) -> None:
        for chunk in state.history[self._seen :]:
            track = self._tracks[chunk.device]
            track.work = track.work / 2 + self._profile.work_in(chunk)
            track.seconds = track.seconds / 2 + max(chunk.seconds, SHORTEST_SECONDS)
            track.latency = min(track.latency, chunk.kernel_seconds)
            track.largest = max(track.largest, chunk.size)
            track.is_all_transfer = chunk.kernel_seconds < chunk.seconds / 10
            track.since = state.elapsed
        self._seen = len(state.history)

    def _fair_seconds(self, state: State, work: float) -> float:
        if len(state.active) == 1:
            return work / self._tracks[state.device].speed
        timed = [device for device in state.active if self._tracks[device].speed]
        free = {device: self._free_in(state, device) for device in timed}
        finish = finish_together(work, [(free[d], self._tracks[d].speed) for d in timed])
        return finish - free[state.device]

    def _free_in(self, state: State, device: int) -> float:
        track = self._tracks[device]
        queued = sum(self._profile.work_in(c) for c in state.in_flight if c.device == device)
        seconds = queued / track.speed
        if track.known and not track.largest:
            seconds += track.known.once
        return max(seconds - (0 if track.since is None else state.elapsed - track.since), 0.0)

    def _chunk_seconds(self, state: State, track: _Track, fair: float) -> float:
        overhead = track.latency + LAUNCH_SECONDS
        whole_run = 1 / sum(each.speed for each in self._tracks.values())
        seconds = fair
        if len(state.active) > 1:
            shortest = max(2 * overhead, whole_run / 50, _HOST_SECONDS)
            if fair > 1.5 * shortest:
                seconds = max(fair / (4 if self._is_first_run else 2), shortest)

        longest = max(LONGEST_SECONDS, 2 * track.latency)
        if track.known and not self._is_first_run:
            pieces = track.known.pieces(whole_run)
            longest = min(longest, whole_run / pieces) if pieces > 1 else longest
            if pieces >= 6:  # worth ramping up and down, so that the two ends expose even less
                given = state.assigned[state.device] / state.total / track.speed
                longest = min(longest, max(min(given, fair / 2), longest / 4))
        return seconds / max(round(seconds / longest + 0.25), 1)
