"""Saying so when timings were taken on a busy machine, or vary too much to lean on."""

from collections.abc import Iterator, Mapping, Sequence
from time import perf_counter, process_time

import numpy as np
import psutil

from lab.devices.guard import overlaps_so_far
from lab.records.trace import OVERLAPPED
from lab.records.units import format_seconds

_BUSY = 0.2  # of the cores
_SHORTEST_WATCH_SECONDS = 0.1  # the system counts its time in ticks of 10 ms
_NOISY = 1.25  # the upper quartile over the lower


class LoadWatch:
    """Watches for other programs and for the lab's other threads, from when it is made."""

    def __init__(self) -> None:
        self._start, self._others = perf_counter(), _others_seconds()
        self._overlaps = overlaps_so_far()

    def caveats(self) -> Iterator[str]:
        if overlaps_so_far() > self._overlaps:
            yield OVERLAPPED
        seconds = perf_counter() - self._start
        part = (_others_seconds() - self._others) / seconds / (psutil.cpu_count() or 1)
        if seconds > _SHORTEST_WATCH_SECONDS and part > _BUSY:
            yield f"The machine was busy: other programs took {min(part, 1):.0%} of its cores."


def _others_seconds() -> float:
    times = psutil.cpu_times()
    busy = sum(getattr(times, name, 0.0) for name in ("user", "nice", "system", "steal"))
    return float(busy) - process_time()


def noisy(samples: Mapping[str, Sequence[float]]) -> Iterator[str]:
    """`samples` are seconds, by the name of what was timed."""
    ranges = [
        f"{name} took {format_seconds(min(own))} to {format_seconds(max(own))}"
        for name, own in samples.items()
        if np.quantile(own, 0.75) > _NOISY * np.quantile(own, 0.25)
    ]
    if ranges:
        yield f"The timings are noisy: {', '.join(ranges)}."
