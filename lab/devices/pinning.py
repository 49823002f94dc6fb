"""Page-locked host memory, which a device can reach at the link's full speed."""

import weakref
from queue import SimpleQueue
from typing import Any

import numpy as np
import pyopencl as cl

from lab.devices.threads import COPY_THREADS, in_parallel
from lab.records.units import Bytes

BLOCK_BYTES = 8 * 2**20


class Pin:
    """Locks an array where it lies, by keeping a buffer over it mapped, until collected."""

    def __init__(self, queue: cl.CommandQueue, raw: Bytes) -> None:
        memory = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=raw)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        mapped, _ = cl.enqueue_map_buffer(queue, memory, access, 0, raw.shape, raw.dtype)
        weakref.finalize(self, _unpin, queue, mapped, memory).atexit = False


def _unpin(queue: cl.CommandQueue, mapped: Any, _keep_alive: cl.Buffer) -> None:
    mapped.base.release(queue).wait()  # the driver may read the array until then


class Staging:
    """A pinned block for each copy thread to pass data through, to save pinning for one use."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        slab = np.empty((COPY_THREADS, BLOCK_BYTES), np.uint8)
        in_parallel(lambda block: block.fill(0), list(slab))  # pinning would fault pages in singly
        self._pin = Pin(queue, slab.reshape(-1))
        free: SimpleQueue[Bytes] = SimpleQueue()
        self.take, self.give_back = free.get, free.put
        for block in slab:
            free.put(block)
