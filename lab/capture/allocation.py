"""What a new buffer costs. No timeline shows it, as drivers put the work off until first use."""

from contextlib import suppress
from statistics import median
from time import perf_counter

import numpy as np
import pyopencl as cl

from lab.devices.discovery import Device, discover
from lab.devices.guard import driver_calls
from lab.records.trace import NEW_BUFFER_LIMIT

_MOST_BYTES = 2**26
_TRIES = 5


@driver_calls()
def new_buffer_limit(device: Device, size: int) -> dict[str, float]:
    """What a new buffer costs on the device, as a limit. It is empty if the lab cannot tell."""
    candidates = [device] if device.handle else discover()
    for each in (each for each in candidates if each.name == device.name):
        with suppress(cl.Error):
            return {NEW_BUFFER_LIMIT: _extra_seconds(cl.Context([each.handle]), size)}
    return {}


def _extra_seconds(context: cl.Context, size: int) -> float:
    """How much longer it takes to make, fill and free a buffer than to fill one that is kept."""
    tried = max(min(size, _MOST_BYTES) // 4 * 4, 4)
    own = cl.CommandQueue(context)
    kept = cl.Buffer(context, cl.mem_flags.READ_WRITE, tried)

    def fill(memory: cl.Buffer | None) -> float:
        start = perf_counter()
        memory = memory or cl.Buffer(context, cl.mem_flags.READ_WRITE, tried)
        cl.enqueue_fill_buffer(own, memory, np.int32(1), 0, tried).wait()
        del memory
        return perf_counter() - start

    extra = median(fill(None) - fill(kept) for _ in range(_TRIES))
    return max(extra, 0.0) * max(size / tried, 1)
