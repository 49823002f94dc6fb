"""Where a job's cost lies along its range, what it costs each device, and where they balance.

Work is measured as a fraction of the whole job, so that an item in a costly part of the range
counts for more than one in a cheap part.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from lab.records.trace import Chunk

SHORTEST_SECONDS = 1e-6  # stands in for a chunk too short for its device's clock


class Profile(NamedTuple):
    """Cumulative work at increasing places along the range, from (0, 0) to (1, 1)."""

    places: Sequence[float] = (0, 1)
    work: Sequence[float] = (0, 1)

    @classmethod
    def of(cls, sizes: Iterable[float], costs: Iterable[float]) -> "Profile":
        """From the sizes of the range's pieces, in order, and their costs, both in any unit."""
        places, work = (list(accumulate(each, initial=0.0)) for each in (sizes, costs))
        return cls([x / places[-1] for x in places], [x / work[-1] for x in work])

    def work_before(self, place: float) -> float:
        return _interpolate(place, self.places, self.work)

    def work_in(self, offset: float, size: float, total: float = 1) -> float:
        return self.work_before((offset + size) / total) - self.work_before(offset / total)

    def place_at(self, work: float) -> float:
        return _interpolate(work, self.work, self.places)


class DeviceCost(NamedTuple):
    """What one device would spend on the whole job. Times are seconds."""

    seconds: float
    latency: float = 0.0  # that even its smallest kernel takes
    once: float = 0.0  # for the arrays that move whole, besides
    exposed: float = 0.0  # its lesser stages as a fraction of its time: what overlapping can hide
    working: float = 1.0  # its longest stage likewise. In the rest, its chunks waited for the host
    was_shared: bool = False  # it was timed beside other devices

    @property
    def alone(self) -> float:
        return self.once + self.seconds

    def scaled(self, factor: float) -> "DeviceCost":
        return self._replace(seconds=self.seconds * factor, once=self.once * factor)


def finish_together(work: float, devices: Iterable[tuple[float, float]]) -> float:
    """The earliest end of `work`. A device is given by when it is free, and its time for a job."""
    finish, speeds = math.inf, 0.0
    for free_in, seconds in sorted(devices):
        if free_in >= finish:
            break
        work += free_in / seconds
        speeds += 1 / seconds
        finish = work / speeds
    return finish


class Costs(NamedTuple):
    devices: Mapping[int, DeviceCost]
    profile: Profile = Profile()

    @classmethod
    def summed(cls, terms: Sequence[tuple["Costs", float]]) -> "Costs":
        """The costs of several jobs that are cut alike, each with a weight."""
        devices = {
            device: DeviceCost(sum(each.devices[device].seconds * w for each, w in terms))
            for device in terms[0][0].devices
        }
        first, places = min(devices), [n / 256 for n in range(257)]
        weights = [(each.profile, each.devices[first].seconds * w) for each, w in terms]
        work = [sum(own.work_before(x) * w for own, w in weights) for x in places]
        return cls(devices, Profile(places, [each / work[-1] for each in work]))

    def together(self, team: Iterable[int]) -> float:
        """Seconds for the whole job, at best."""
        return finish_together(1, [(self.devices[d].once, self.devices[d].seconds) for d in team])

    def balanced(self, team: Sequence[int]) -> dict[int, float]:
        """Each device's part of the work, such that all end together."""
        finish, own = self.together(team), self.devices
        return {device: max(finish - own[device].once, 0) / own[device].seconds for device in team}

    def edges(self, team: Sequence[int], device_count: int) -> list[float]:
        """Where each device's part of the range starts if they are balanced, and then 1."""
        work = self.balanced(team)
        ends = accumulate(work.get(device, 0.0) for device in range(max(team)))
        return [0.0, *map(self.profile.place_at, ends), *[1.0] * (device_count - max(team))]

    def agrees_with(self, later: "Costs", tolerance: float) -> bool:
        return all(
            device in self.devices
            and math.isclose(self.devices[device].seconds, cost.seconds, rel_tol=tolerance)
            for device, cost in later.devices.items()
        )

    def corrected(self, chunks: Sequence[Chunk], total: int, weight: float) -> "Costs":
        """After a run whose chunks were too large to show a profile, only the speeds move."""
        seconds = {
            device: own**weight * self.devices[device].seconds ** (1 - weight)
            for device, own in self._mean_seconds(chunks, total).items()
        }
        return Costs(self._with(seconds, chunks), self.profile)

    def updated(self, chunks: Sequence[Chunk], total: int) -> "Costs":
        """The costs after a run: speeds from the old profile, then a profile from those speeds."""
        ordered = sorted(chunks, key=lambda chunk: chunk.offset)
        seconds = self._side_by_side(ordered, total)
        # A wait for the host says nothing of a chunk's items, so it is spread over all of them.
        rates = {
            device: sum(map(_seconds, own)) / sum(map(_working_seconds, own)) / seconds[device]
            for device, own in _by_device(ordered).items()
        }
        work = [_working_seconds(chunk) * rates[chunk.device] for chunk in ordered]
        seconds = {device: own * sum(work) for device, own in seconds.items()}
        return Costs(self._with(seconds, chunks), Profile.of((c.size for c in ordered), work))

    def extrapolated(self, chunks: Sequence[Chunk], total: int) -> dict[int, DeviceCost]:
        """The devices' costs, as chunks from only a part of the range show them."""
        return self._with(self._mean_seconds(chunks, total), chunks)

    def _work_in(self, chunk: Chunk, total: int) -> float:
        return max(self.profile.work_in(chunk.offset, chunk.size, total), 1e-15)

    def _mean_seconds(self, chunks: Sequence[Chunk], total: int) -> dict[int, float]:
        return {
            device: sum(map(_seconds, own)) / sum(self._work_in(each, total) for each in own)
            for device, own in _by_device(chunks).items()
        }

    def _side_by_side(self, ordered: Sequence[Chunk], total: int) -> dict[int, float]:
        """A device that drew the cheap part looks fast, except beside its neighbours' chunks."""
        seconds = self._mean_seconds(ordered, total)
        for device in list(seconds)[1:]:
            evidence = weights = 0.0
            for pair in pairwise(ordered):
                own, other = pair if pair[0].device == device else pair[::-1]
                if own.device == device != other.device:
                    mine, theirs = (
                        _seconds(c) / self._work_in(c, total) / seconds[c.device]
                        for c in (own, other)
                    )
                    weights += (weight := min(_seconds(own), _seconds(other)))
                    evidence += weight * math.log(mine / theirs)
            seconds[device] *= math.exp(evidence / weights) if weights else 1
        return seconds

    def _with(self, seconds: Mapping[int, float], chunks: Sequence[Chunk]) -> dict[int, DeviceCost]:
        devices, by_device = dict(self.devices), _by_device(chunks)
        for device, own in by_device.items():
            stages = [sum(stage) for stage in zip(*(chunk.stages for chunk in own), strict=True)]
            spent, fastest = sum(map(_seconds, own)), min(chunk.kernel_seconds for chunk in own)
            devices[device] = DeviceCost(
                seconds[device],
                latency=min(fastest, devices[device].latency) if device in devices else fastest,
                once=sum(chunk.once_seconds for chunk in own),
                exposed=(sum(stages) - max(stages)) / spent,
                working=max(stages) / spent,
                was_shared=len(by_device) > 1,
            )
        return devices


def _seconds(chunk: Chunk) -> float:
    return max(chunk.seconds, SHORTEST_SECONDS)


def _working_seconds(chunk: Chunk) -> float:
    return min(max(chunk.stages), chunk.seconds) or _seconds(chunk)


def _by_device(chunks: Sequence[Chunk]) -> dict[int, list[Chunk]]:
    by_device: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        by_device.setdefault(chunk.device, []).append(chunk)
    return by_device


def _interpolate(x: float, xs: Sequence[float], ys: Sequence[float]) -> float:
    if x >= xs[-1]:
        return ys[-1]
    i = bisect_right(xs, x)
    return ys[i - 1] + (ys[i] - ys[i - 1]) * (x - xs[i - 1]) / (xs[i] - xs[i - 1])
