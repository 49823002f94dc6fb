"""What a job costs, along its range and on each device, as learned from finished chunks.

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
LONGEST_SECONDS = 0.1  # for a chunk
DEEP = 64  # chunks in flight, in a run so short that all of it may be queued at once
LAUNCH_SECONDS = 40e-6  # what one more chunk costs a device, besides its kernel's latency


class Profile(NamedTuple):
    """Cumulative work at increasing offsets, from (0, 0) to (total, 1)."""

    offsets: list[float]
    work: list[float]

    @classmethod
    def even(cls, total: int) -> "Profile":
        return cls([0, total], [0, 1])

    def work_before(self, offset: float) -> float:
        return _interpolate(offset, self.offsets, self.work)

    def work_in(self, chunk: Chunk) -> float:
        return self.work_before(chunk.offset + chunk.size) - self.work_before(chunk.offset)

    def offset_at(self, work: float) -> float:
        return _interpolate(work, self.work, self.offsets)


class DeviceCost(NamedTuple):
    speed: float  # work a second
    latency: float  # seconds that even the smallest kernel takes
    once: float  # seconds for the arrays that move whole
    exposed: float  # its lesser stages as a fraction of its time: what overlapping can hide
    working: float = 1.0  # its longest stage likewise. In the rest, its chunks waited for the host

    @property
    def alone(self) -> float:
        """Seconds for the whole job."""
        return self.once + 1 / self.speed

    @property
    def at_best(self) -> float:
        """Its time alone if it never waited for the host.

        Alone, a device needs few chunks, and the host has a core to feed it with.
        """
        return self.once + self.working / self.speed

    def pieces(self, seconds: float) -> int:
        """The best number of chunks.

        With n chunks a run loses exposed/n at its two ends, and n × overhead in between.
        """
        return max(round(math.sqrt(self.exposed * seconds / (self.latency + LAUNCH_SECONDS))), 1)


class Costs(NamedTuple):
    profile: Profile
    devices: Mapping[int, DeviceCost]

    def together(self, devices: Iterable[int]) -> float:
        """Seconds for the whole job, at best."""
        return finish_together(1, [(self.devices[d].once, self.devices[d].speed) for d in devices])

    def agrees_with(self, later: "Costs") -> bool:
        """One run cannot tell a fast device from a cheap part of the range; several can."""
        return all(
            device in self.devices
            and math.isclose(self.devices[device].speed, cost.speed, rel_tol=0.1)
            for device, cost in later.devices.items()
        )

    def underrates(self, device: int, later: "Costs") -> bool:
        """Whether chunks that were sized by these costs were much too small for the device."""
        known = self.devices.get(device)
        return not known or later.devices[device].speed > 2 * known.speed

    def corrected(self, chunks: Sequence[Chunk], weight: float) -> "Costs":
        """The costs after a run whose chunks were too large to show a profile.

        The speeds move toward those that the run showed.
        """
        speeds = {
            device: speed**weight * self.devices[device].speed ** (1 - weight)
            for device, speed in self._mean_speeds(chunks).items()
        }
        return Costs(self.profile, self._with(speeds, chunks))

    def updated(self, chunks: Sequence[Chunk]) -> "Costs":
        """The costs after a run: speeds from the old profile, then a profile from those speeds."""
        ordered = sorted(chunks, key=lambda chunk: chunk.offset)
        speeds = self._speeds_side_by_side(ordered)
        # A wait for the host says nothing of a chunk's items, so it is spread over all of them.
        rates = {
            device: speeds[device] * sum(map(_seconds, own)) / sum(map(_working_seconds, own))
            for device, own in _by_device(ordered).items()
        }
        upto = list(
            accumulate((_working_seconds(c) * rates[c.device] for c in ordered), initial=0.0)
        )
        ends = [0.0, *(chunk.offset + chunk.size for chunk in ordered)]
        speeds = {device: speed / upto[-1] for device, speed in speeds.items()}
        return Costs(Profile(ends, [work / upto[-1] for work in upto]), self._with(speeds, chunks))

    def _mean_speeds(self, chunks: Sequence[Chunk]) -> dict[int, float]:
        return {
            device: sum(map(self.profile.work_in, own)) / sum(map(_seconds, own))
            for device, own in _by_device(chunks).items()
        }

    def _speeds_side_by_side(self, ordered: Sequence[Chunk]) -> dict[int, float]:
        """A device that drew the cheap part looks fast, except beside its neighbours' chunks."""
        speeds = self._mean_speeds(ordered)
        for device in list(speeds)[1:]:
            evidence = total = 0.0
            for pair in pairwise(ordered):
                own, other = pair if pair[0].device == device else pair[::-1]
                if own.device == device != other.device:
                    mine, theirs = (
                        self.profile.work_in(c) / _seconds(c) / speeds[c.device]
                        for c in (own, other)
                    )
                    if mine and theirs:
                        weight = min(_seconds(own), _seconds(other))
                        evidence += weight * math.log(mine / theirs)
                        total += weight
            speeds[device] *= math.exp(evidence / total) if total else 1
        return speeds

    def _with(self, speeds: Mapping[int, float], chunks: Sequence[Chunk]) -> dict[int, DeviceCost]:
        devices = dict(self.devices)
        for device, own in _by_device(chunks).items():
            stages = [sum(stage) for stage in zip(*(chunk.stages for chunk in own), strict=True)]
            seconds = sum(map(_seconds, own))
            fastest = min(chunk.kernel_seconds for chunk in own)
            devices[device] = DeviceCost(
                speed=speeds[device],
                latency=min(fastest, devices[device].latency) if device in devices else fastest,
                once=sum(chunk.once_seconds for chunk in own),
                exposed=(sum(stages) - max(stages)) / seconds,
                working=max(stages) / seconds,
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


def finish_together(work: float, devices: Sequence[tuple[float, float]]) -> float:
    """The earliest end of `work`, shared by devices given as (seconds until free, speed)."""
    finish, speeds = math.inf, 0.0
    for free_in, speed in sorted(devices):
        if free_in >= finish:
            break
        work += free_in * speed
        speeds += speed
        finish = work / speeds
    return finish


def _interpolate(x: float, xs: list[float], ys: list[float]) -> float:
    if x >= xs[-1]:
        return ys[-1]
    i = bisect_right(xs, x)
    return ys[i - 1] + (ys[i] - ys[i - 1]) * (x - xs[i - 1]) / (xs[i] - xs[i - 1])
