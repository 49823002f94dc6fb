"""Page-locked host memory, which a device can reach at the link's full speed."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np
import pyopencl as cl

from lab.runtime.elements import Bytes
from lab.runtime.threads import COPY_THREADS

BLOCK_BYTES = 4 * 2**20


class Pin:
    """Locks an array where it lies, by keeping a buffer over it mapped, until collected."""

    def __init__(self, queue: cl.CommandQueue, raw: Bytes) -> None:
        memory = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=raw)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        mapped, _ = cl.enqueue_map_buffer(queue, memory, access, 0, raw.shape, raw.dtype)
        weakref.finalize(self, _unpin, queue, mapped, memory)


def _unpin(queue: cl.CommandQueue, mapped: Any, _keep_alive: cl.Buffer) -> None:
    mapped.base.release(queue).wait()  # the driver may read the array until then


@dataclass
class Block:
    raw: Bytes
    upload: cl.Event | None = None  # still reading from it


class Staging:
    """A few small pinned blocks for data to pass through, cheaper than pinning for one use."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        slab = np.empty((2 * COPY_THREADS, BLOCK_BYTES), np.uint8)
        self._pin = Pin(queue, slab.reshape(-1))
        self._free: SimpleQueue[Block] = SimpleQueue()
        for raw in slab:
            self._free.put(Block(raw))

    @contextmanager
    def block(self) -> Iterator[Block]:
        block = self._free.get()
        try:
            upload, block.upload = block.upload, None
            if upload:
                upload.wait()
            yield block
        finally:
            self._free.put(block)
