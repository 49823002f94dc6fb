"""What a new buffer costs. No timeline shows it, as drivers put the work off until first use."""

from statistics import median
from time import perf_counter

import numpy as np
import pyopencl as cl

_MOST_BYTES = 2**26
_TRIES = 5


def new_buffer_seconds(queue: cl.CommandQueue, size: int) -> float:
    """How much longer it takes to make, fill and free a buffer than to fill one that is kept."""
    tried = max(min(size, _MOST_BYTES) // 4 * 4, 4)
    own = cl.CommandQueue(queue.context, queue.device)
    kept = cl.Buffer(own.context, cl.mem_flags.READ_WRITE, tried)

    def fill(memory: cl.Buffer | None) -> float:
        start = perf_counter()
        memory = memory or cl.Buffer(own.context, cl.mem_flags.READ_WRITE, tried)
        cl.enqueue_fill_buffer(own, memory, np.int32(1), 0, tried).wait()
        del memory
        return perf_counter() - start

    extra = median(fill(None) - fill(kept) for _ in range(_TRIES))
    return max(extra, 0.0) * max(size / tried, 1)
