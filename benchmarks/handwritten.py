"""What one would write in pyopencl, without the lab.

A job serves only as the description of the kernel and its arrays. All that can be worked out
beforehand is, so a timed call does nothing but enqueue and wait.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product
from typing import Any

import numpy as np
import pyopencl as cl

import lab
from lab.devices.quirks import quiet_compiler

Call = Callable[[], object]
FLAGS = cl.mem_flags

# The one edit that these kernels need to run right under a global offset.
_GROUP_ID = "#define get_group_id(d) (get_group_id(d) + get_global_offset(d) / get_local_size(d))\n"


def is_array(arg: Any) -> bool:
    return isinstance(arg, lab.In | lab.Out | lab.InOut)


def _launches(offset: Any, size: Any, local: tuple[int, ...] | None) -> list[tuple[Any, ...]]:
    """(size, local size, offset) for the whole groups, and for the strips that they leave over."""
    if local is None:
        return [(size, None, offset)]
    sides = [
        [
            (count - count % group, first, True),
            (count % group, first + count - count % group, False),
        ]
        for first, count, group in zip(offset, size, local, strict=True)
    ]
    boxes = [list(zip(*box, strict=True)) for box in product(*sides)]
    return [(part, local if all(whole) else None, at) for part, at, whole in boxes if all(part)]


class Host:
    """A context, three queues and a built kernel for one job on one device."""

    def __init__(self, job: lab.Job, device: cl.Device, is_profiled: bool = False) -> None:
        self.job = job
        self.context = cl.Context([device])
        properties = cl.command_queue_properties.PROFILING_ENABLE * is_profiled
        self.up, self.compute, self.down = (
            cl.CommandQueue(self.context, None, properties) for _ in range(3)
        )
        source = _GROUP_ID + job.kernel.source
        options = f"{job.kernel.options} -cl-kernel-arg-info"
        with quiet_compiler():
            self.program = cl.Program(self.context, source).build(options, cache_dir=False)
        self.arrays = {place: arg for place, arg in enumerate(job.args) if is_array(arg)}
        self.axis = job.axis or 0
        self._device_memory: dict[int, cl.Buffer] = {}
        self._pins: list[Any] = []

    def kernel(self, memories: dict[int, cl.Buffer]) -> cl.Kernel:
        kernel = cl.Kernel(self.program, self.job.kernel.name)
        for place, arg in enumerate(self.job.args):
            if isinstance(arg, int | float):
                declared = kernel.get_arg_info(place, cl.kernel_arg_info.TYPE_NAME)
                arg = {"int": np.int32, "ulong": np.uint64, "float": np.float32}[declared](arg)
            kernel.set_arg(place, memories.get(place, arg))
        return kernel

    def local_sizes(self) -> list[tuple[int, ...] | None]:
        """Those worth trying. None leaves it to the driver."""
        sizes = self.job.global_size
        probe = cl.Kernel(self.program, self.job.kernel.name)
        info, device = cl.kernel_work_group_info, self.context.devices[0]
        required = probe.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, device)
        if self.job.local_size or any(required):
            return [self.job.local_size or tuple(required[: len(sizes)])]
        usual = [(256,), (1024,), (4096,)] if len(sizes) == 1 else [(256, 1), (32, 8)]
        most = probe.get_work_group_info(info.WORK_GROUP_SIZE, device)
        fitting = [s for s in usual if np.prod(s) <= most and np.less_equal(s, sizes).all()]
        return [*fitting, None]

    def textbook(self) -> Call:
        """New buffers for every call, filled as they are made."""
        local = self.local_sizes()[-1]

        def call() -> None:
            memories = {
                place: cl.Buffer(self.context, FLAGS.COPY_HOST_PTR, hostbuf=arg.array)
                if arg.reads
                else cl.Buffer(self.context, FLAGS.WRITE_ONLY, arg.array.nbytes)
                for place, arg in self.arrays.items()
            }
            kernel = self.kernel(memories)
            cl.enqueue_nd_range_kernel(self.compute, kernel, self.job.global_size, local)
            for place, arg in self.arrays.items():
                if arg.writes:
                    cl.enqueue_copy(self.compute, arg.array, memories[place])

        return call

    def serial(self) -> Call:
        """Buffers that are kept, and one queue: the least that a small job needs."""
        memories, local = self._memories(), self.local_sizes()[0]
        kernel, queue, size = self.kernel(memories), self.compute, self.job.global_size
        inputs = [(memories[p], arg.array) for p, arg in self.arrays.items() if arg.reads]
        outputs = [(arg.array, memories[p]) for p, arg in self.arrays.items() if arg.writes]

        def call() -> None:
            events = [cl.enqueue_copy(queue, *pair, is_blocking=False) for pair in inputs]
            events.append(cl.enqueue_nd_range_kernel(queue, kernel, size, local))
            for pair in outputs:
                cl.enqueue_copy(queue, *pair)

        return call

    def zero_copy(self, local: tuple[int, ...] | None) -> Call:
        """One launch over the host's own arrays."""
        memories = {
            place: cl.Buffer(self.context, FLAGS.USE_HOST_PTR, hostbuf=arg.array)
            for place, arg in self.arrays.items()
        }
        kernel, size = self.kernel(memories), self.job.global_size
        launches = _launches([0] * len(size), size, local)

        def call(_alive: object = memories) -> None:
            for launch in launches:
                done = cl.enqueue_nd_range_kernel(self.compute, kernel, *launch)
            done.wait()

        return call

    def pipelined(self, local: tuple[int, ...] | None, chunks: int) -> Call:
        """Pinned arrays, in chunks whose uploads, kernels and downloads overlap."""
        memories = self._pinned_memories()
        kernel = self.kernel(memories)
        total, group = self.job.global_size[self.axis], local[self.axis] if local else 1
        edges = sorted({total // group * k // chunks * group for k in range(chunks)} | {total})
        uploaded = dict.fromkeys(self.arrays, 0)
        steps = []
        for first, end in pairwise(edges):
            ups, downs = [], []
            for place, arg in self.arrays.items():
                array, memory = arg.array, memories[place]
                per_item = 1 / group if arg.rows == "group" else arg.rows
                low = int(first * per_item) if per_item else 0
                high = min(int(end * per_item) + arg.halo, len(array)) if per_item else len(array)
                if arg.reads and high > uploaded[place]:
                    begin, uploaded[place] = uploaded[place], high
                    ups.append((memory, array[begin:high], begin * array.strides[0]))
                if arg.writes and (per_item or end == total):
                    downs.append((array[low:high], memory, low * array.strides[0]))
            offset, size = [0] * len(self.job.global_size), list(self.job.global_size)
            offset[self.axis], size[self.axis] = first, end - first
            steps.append((ups, _launches(offset, size, local), downs))

        def call() -> None:
            events = []  # kept, because dropping a copy's event waits for it
            for ups, launches, downs in steps:
                arrived = [
                    cl.enqueue_copy(self.up, memory, part, dst_offset=at, is_blocking=False)
                    for memory, part, at in ups
                ]
                done = [
                    cl.enqueue_nd_range_kernel(self.compute, kernel, *launch, arrived)
                    for launch in launches
                ]
                events += arrived + [
                    cl.enqueue_copy(
                        self.down, part, memory, src_offset=at, is_blocking=False, wait_for=done
                    )
                    for part, memory, at in downs
                ]
                for queue in (self.up, self.compute, self.down):
                    queue.flush()
            self.down.finish()

        return call

    def staged(self, threads: int, items: int) -> Call:
        """Threads pass pageable arrays through pinned blocks, for a job with rows=1 throughout."""
        memories, pool, total = (
            self._memories(),
            ThreadPoolExecutor(threads),
            self.job.global_size[0],
        )
        access = cl.map_flags.READ | cl.map_flags.WRITE

        def pinned(dtype: np.dtype) -> np.ndarray:
            memory = cl.Buffer(self.context, FLAGS.ALLOC_HOST_PTR, items * dtype.itemsize)
            return cl.enqueue_map_buffer(self.up, memory, access, 0, items, dtype)[0]

        kits = [
            (
                cl.CommandQueue(self.context),
                self.kernel(memories),
                {place: pinned(arg.array.dtype) for place, arg in self.arrays.items()},
            )
            for _ in range(threads)
        ]

        def work(number: int) -> None:
            queue, kernel, blocks = kits[number]
            for first in range(number * items, total, threads * items):
                size, events = min(items, total - first), []
                for place, arg in self.arrays.items():
                    if arg.reads:
                        block, at = blocks[place][:size], first * arg.array.itemsize
                        block[:] = arg.array[first : first + size]
                        ends = memories[place], block
                        events.append(
                            cl.enqueue_copy(queue, *ends, dst_offset=at, is_blocking=False)
                        )
                cl.enqueue_nd_range_kernel(queue, kernel, (size,), None, (first,))
                for place, arg in self.arrays.items():
                    if arg.writes:
                        block, at = blocks[place][:size], first * arg.array.itemsize
                        cl.enqueue_copy(queue, block, memories[place], src_offset=at)
                        arg.array[first : first + size] = block

        return lambda: list(pool.map(work, range(threads)))

    def duplex_floor(self) -> Call:
        """All of the pinned copies at once, in both directions, with nothing to wait for."""
        memories = self._pinned_memories()
        copies = [(self.up, memories[p], arg.array) for p, arg in self.arrays.items() if arg.reads]
        copies += [
            (self.down, arg.array, memories[p]) for p, arg in self.arrays.items() if arg.writes
        ]

        def call() -> None:
            events = [cl.enqueue_copy(*copy, is_blocking=False) for copy in copies]
            self.up.flush()
            self.down.flush()
            cl.wait_for_events(events)

        return call

    def unpin(self) -> None:
        for mapped in self._pins:
            mapped.base.release(self.up).wait()
        self._pins.clear()

    def _memories(self) -> dict[int, cl.Buffer]:
        self._device_memory = self._device_memory or {
            place: cl.Buffer(self.context, FLAGS.READ_WRITE, arg.array.nbytes)
            for place, arg in self.arrays.items()
        }
        return self._device_memory

    def _pinned_memories(self) -> dict[int, cl.Buffer]:
        access = cl.map_flags.READ | cl.map_flags.WRITE
        for array in [] if self._pins else [arg.array for arg in self.arrays.values()]:
            over = cl.Buffer(self.context, FLAGS.USE_HOST_PTR, hostbuf=array)
            self._pins.append(
                cl.enqueue_map_buffer(self.up, over, access, 0, array.shape, array.dtype)[0]
            )
        return self._memories()
