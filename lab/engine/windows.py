"""Arrays too large for a device: each chunk gets a window, and a pointer moved to match."""

from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from lab.devices.pool import Worker
from lab.devices.recorder import Recorder
from lab.engine.station import may_share
from lab.jobs.arguments import ArrayArgument
from lab.jobs.binding import Binding
from lab.memory import transfer
from lab.memory.store import Move, Store
from lab.records.errors import LabError
from lab.records.trace import Chunk
from lab.records.units import format_bytes

_LARGEST_BYTES = 2**28  # more would only make the pipeline slow to fill
_IN_FLIGHT = 8  # windows of each array that the device must have room for


class Windows:
    """One worker's. A window is made for its chunk, and goes when the chunk's commands do."""

    def __init__(
        self,
        worker: Worker,
        binding: Binding,
        arrays: Sequence[tuple[ArrayArgument, Store]],
        wanted: str,
        recorder: Recorder,
    ) -> None:
        self._worker, self._binding, self._arrays = worker, binding, arrays
        self.routes = {
            store.name: self._route(argument, store, wanted) for argument, store in arrays
        }
        if "staged" in self.routes.values():
            worker.staging(recorder)
        self.blocks = any(transfer.blocks_caller(route, worker) for route in self.routes.values())
        self.most_items = min((self._most_items(argument) for argument, _ in arrays), default=None)

    def open(self, chunk: Chunk) -> tuple[list[Move], list[Move], list[cl.Buffer]]:
        """Point the kernel at a chunk's windows. Returns their uploads, downloads and memory."""
        uploads, downloads, memories = [], [], []
        kernel, context = self._binding.kernels[self._worker], self._worker.context.handle
        for argument, store in self._arrays:
            start, end = self._binding.bytes_touched(argument, chunk.offset, chunk.size)
            host, route = store.raw[start:end], self.routes[store.name]
            if route == "zero-copy" and host.size:
                access = cl.mem_flags.READ_WRITE if argument.writes else cl.mem_flags.READ_ONLY
                memory = cl.Buffer(context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=host)
            else:
                memory = cl.Buffer(context, cl.mem_flags.READ_WRITE, max(host.size, 1))
                move = Move(store.name, host, memory, 0, route)
                if host.size and argument.reads:
                    uploads.append(move)
                if host.size and argument.writes:
                    downloads.append(move)
            memories.append(memory)
            for position in argument.positions:
                kernel.set_arg(position, memory)
                kernel.set_arg(self._binding.shift_of[position], np.int64(-start))
        return uploads, downloads, memories

    def _route(self, argument: ArrayArgument, store: Store, wanted: str) -> str:
        if wanted in ("copy", "staged"):
            return wanted
        if not self._worker.in_host_memory:
            return "staged"  # pinning takes a buffer over the whole array
        return "zero-copy" if may_share(self._binding, argument, store) else "copy"

    def _most_items(self, argument: ArrayArgument) -> int:
        device, group = self._worker.device, self._binding.geometry.group_size
        row = argument.array.nbytes // len(argument.array)
        group_bytes = row if argument.rows == "group" else row * group * int(argument.rows or 1)
        halo_bytes = 2 * argument.halo * row
        if group_bytes + halo_bytes > device.max_allocation:
            raise LabError(
                f"One work-group touches {format_bytes(group_bytes + halo_bytes)} of "
                f"{argument.name!r}, but {device.name} allows "
                f"{format_bytes(device.max_allocation)}. Give a smaller local_size."
            )
        fair_part = device.memory // (_IN_FLIGHT * len(self._arrays))
        room = min(device.max_allocation, fair_part, _LARGEST_BYTES)
        return int(max((room - halo_bytes) // group_bytes, 1) * group)
