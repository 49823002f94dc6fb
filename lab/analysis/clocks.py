"""Putting a device's clock on the host's.

A command's `queued` stamp is taken while it is being enqueued, so it lies between two readings of
the host's clock. Each command thus bounds the offset between the clocks from both sides, and all
the bounds together leave a narrow window. Its middle is the offset; half its width is the error.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]

_LARGEST_DRIFT = 500e-6  # the fastest that NTP slews a clock


class Alignment(NamedTuple):
    """host = device × (1 + drift) + offset, give or take the error."""

    offset: float
    drift: float
    error: float


def on_host_clock(
    timestamps: NDArray[np.uint64], brackets: Times, now: float
) -> tuple[Times, NDArray[np.bool], float | None]:
    """One device's commands as seconds on the host, which of them make sense, and the error.

    stamps: queued, submit, start and end for each command, in the device's nanoseconds.
    brackets: the host's time before and after its enqueue. All had ended by `now`.
    """
    in_order = (timestamps[:, 0] > 0) & (timestamps[:, 1:] >= timestamps[:, :-1]).all(axis=1)
    valid = in_order & ((timestamps[:, 3] - timestamps[:, 0]) * 1e-9 < 2 * (now - brackets[:, 0]))
    if not valid.any():
        return np.repeat(brackets[:, 1:], 4, axis=1), valid, None
    # Subtracted as integers: a float cannot hold a date in nanoseconds.
    times = (timestamps - timestamps[valid.argmax(), 0]).view(np.int64) * 1e-9
    alignment = align(brackets[valid, 0], times[valid, 0], brackets[valid, 1])
    times *= 1 + alignment.drift  # in place, as there may be millions
    times += alignment.offset
    times.clip(0, now, out=times)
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

    drift = 0.0
    if width(drift) < 0:
        # No one offset fits, so the clocks run at different rates. Width is concave in drift.
        slowest, fastest = -_LARGEST_DRIFT, _LARGEST_DRIFT
        for _ in range(40):
            third = (fastest - slowest) / 3
            if width(slowest + third) < width(fastest - third):
                slowest += third
            else:
                fastest -= third
        drift = (slowest + fastest) / 2
    low, high = window(drift)
    return Alignment((low + high) / 2, drift, abs(high - low) / 2)
