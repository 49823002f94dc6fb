"""Putting a device's clock on the host's.

A command's `queued` stamp is taken while it is being enqueued, so it lies between two readings of
the host's clock. Each command thus bounds the offset between the clocks from both sides, and all
the bounds together leave a narrow window. Its middle is the offset; half its width is the error.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]

FIRST_REAL_TIMESTAMP = 1000  # a driver with no clock gives every command 0, 1, 2 and 3
_LARGEST_DRIFT = 500e-6  # the fastest that NTP slews a clock
_FAR_OFF = (
    0.2  # of the time that has passed: a clock that is out by more does not count nanoseconds
)


class Alignment(NamedTuple):
    """host = device × (1 + drift) + offset, give or take the error."""

    offset: float
    drift: float
    error: float


def has_real_queued(timestamps: NDArray[np.uint64]) -> NDArray[np.bool]:
    return (timestamps[:, 0] >= FIRST_REAL_TIMESTAMP) & (timestamps[:, 0] <= timestamps[:, 2])


def on_host_clock(
    timestamps: NDArray[np.uint64], brackets: Times, now: float, ended: float
) -> tuple[Times, NDArray[np.bool], float | None]:
    """One device's commands as seconds on the host, which of them make sense, and the error.

    timestamps: queued, submit, start and end for each command, in the device's nanoseconds. A
    command makes sense if its start and end do. The host's clock stands in for the other two.
    brackets: the host's time before and after each enqueue.
    now: when the timestamps were read. ended: when the work, but for any markers, had ended.
    """
    queued, _, start, end = timestamps.T
    longest = 2e9 * (now - brackets[:, 0])
    valid = (start >= FIRST_REAL_TIMESTAMP) & (start <= end) & (end - start < longest)
    if valid.sum() > 1 and not np.ptp(end[valid]):  # the clock stands still
        valid[:] = False
    if not valid.any():
        return np.repeat(brackets[:, 1:], 4, axis=1), valid, None
    is_placed = valid & has_real_queued(timestamps) & (end - queued < longest)
    # Subtracted as integers: a float cannot hold a date in nanoseconds.
    times = (timestamps - start[valid.argmax()]).view(np.int64) * 1e-9
    if is_placed.any():
        alignment = align(brackets[is_placed, 0], times[is_placed, 0], brackets[is_placed, 1])
    else:  # all that is known is that no command started before its enqueue, or ended too late
        earliest = float((brackets[valid, 0] - times[valid, 2]).max())
        alignment = Alignment(earliest, 0.0, abs(ended - times[valid, 3].max() - earliest))
    times *= 1 + alignment.drift  # in place, as there may be millions
    times += alignment.offset
    times.clip(0, now, out=times)
    times[~is_placed, 0] = np.minimum(brackets[~is_placed, 0], times[~is_placed, 2])
    is_odd = (times[:, 1] < times[:, 0]) | (times[:, 1] > times[:, 2])
    times[is_odd, 1] = times[is_odd, 0]
    times[~valid] = brackets[~valid, 1:]
    return times, valid, alignment.error


def align(before: Times, queued: Times, after: Times) -> Alignment:
    """Fit the device's `queued` stamps between the host's readings. All are in seconds."""

    def window(drift: float) -> tuple[float, float]:
        timestamps = queued * (1 + drift)
        return float((before - timestamps).max()), float((after - timestamps).min())

    def width(drift: float) -> float:
        low, high = window(drift)
        return high - low

    def widest(slowest: float, fastest: float) -> float:
        for _ in range(50):  # the width is concave in the drift
            third = (fastest - slowest) / 3
            if width(slowest + third) < width(fastest - third):
                slowest += third
            else:
                fastest -= third
        return (slowest + fastest) / 2

    # If no one offset fits, the clocks run at different rates.
    drift = widest(-_LARGEST_DRIFT, _LARGEST_DRIFT) if width(0) < 0 else 0.0
    passed, counted = float(np.ptp(before)), float(np.ptp(queued))
    if len(queued) > 2 and counted and width(drift) < -_FAR_OFF * passed:  # any line fits two
        scaled = widest(passed / counted / 4 - 1, passed / counted * 4 - 1)
        drift = scaled if width(scaled) > width(drift) / 100 else drift
    low, high = window(drift)
    if high < low:  # NVIDIA stamps a few commands late, when a blocking copy holds their queue
        lows, highs = (np.sort(each - queued * (1 + drift)) for each in (before, after))
        agreeing = np.arange(1, len(lows) + 1) - np.searchsorted(highs, lows)
        if agreeing.max() > len(lows) / 2:
            low = float(lows[agreeing.argmax()])
            high = float(highs[np.searchsorted(highs, low)])
    return Alignment((low + high) / 2, drift, abs(high - low) / 2)
