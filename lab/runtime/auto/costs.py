"""What a job costs, along its range and on each device, as learned from finished chunks.

Work is measured as a fraction of the whole job, so that an item in a costly part of the range
counts for more than one in a cheap part.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from lab.records.trace import Chunk

SHORTEST_SECONDS = 1e-6  # stands in for a chunk too short for its device's clock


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

    @property
    def alone(self) -> float:
        """Seconds for the whole job."""
        return self.once + 1 / self.speed


class Costs(NamedTuple):
    profile: Profile
    devices: Mapping[int, DeviceCost]

    def updated(self, chunks: Sequence[Chunk]) -> "Costs":
        """After a run: speeds by the old profile, then the profile by the new speeds."""
        by_device: dict[int, list[Chunk]] = {}
        for chunk in chunks:
            by_device.setdefault(chunk.device, []).append(chunk)
        devices = dict(self.devices)
        for device, own in by_device.items():
            seconds = sum(max(chunk.seconds, SHORTEST_SECONDS) for chunk in own)
            stages = [sum(stage) for stage in zip(*(chunk.stages for chunk in own), strict=True)]
            fastest = min(chunk.kernel_seconds for chunk in own)
            devices[device] = DeviceCost(
                speed=sum(map(self.profile.work_in, own)) / seconds,
                latency=min(fastest, devices[device].latency) if device in devices else fastest,
                once=sum(chunk.once_seconds for chunk in own),
                exposed=(sum(stages) - max(stages)) / max(*stages, SHORTEST_SECONDS),
            )
        ordered = sorted(chunks, key=lambda chunk: chunk.offset)
        work = [max(c.seconds, SHORTEST_SECONDS) * devices[c.device].speed for c in ordered]
        ends = [0.0, *(chunk.offset + chunk.size for chunk in ordered)]
        return Costs(Profile(ends, list(accumulate(work, initial=0.0))), devices)


def finish_together(work: float, devices: Sequence[tuple[float, float]]) -> float:
    """When `work` is done at best, by devices given as (seconds until free, speed)."""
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
