"""Measuring what a device can do at best."""

from collections.abc import Callable
from functools import partial
from math import inf
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from lab.compiler.programs import Recipe, start_build
from lab.compiler.source import Source
from lab.devices.discovery import Device
from lab.devices.events import CommandLabel, EventLog, Phases
from lab.devices.guard import checkpoint, driver_calls
from lab.devices.pool import PROCESS_POOL
from lab.devices.threads import first_done
from lab.devices.timestamps import device_seconds
from lab.memory import transfer
from lab.memory.elements import page_aligned
from lab.memory.store import Extent, Store
from lab.records import progress
from lab.records.boxes import Box
from lab.records.counts import OperationCounts, Roofs
from lab.records.errors import RunError
from lab.records.files import internal_source

_SIZES = (2**12, 2**16, 2**20, 2**23, 2**26)
_STREAM_BYTES = 2**28  # past any cache
_LONG_ENOUGH_SECONDS = 0.01
_STREAM, _CPU_STREAM = ("float4", 16, 128), ("float", 4, 2048)  # its type, bytes and group
_USUAL = (
    "chain", "roots", "functions", "double_functions", "divisions", "global_accesses",
    "local_accesses", "private_accesses", "barriers", "atomics",
)  # fmt: skip

_roofs: dict[Device, dict[str, float]] = {}


class Rate(NamedTuple):
    path: str
    direction: str
    bytes: int
    rate: float  # bytes a second, on the host's clock


@driver_calls()
def measure(device: Device) -> list[Rate]:
    """Fill in `device.limits`, and return the rates of its transfers."""
    try:
        bench = _Bench(device, "probe")
        progress.tell(f"timing copies to and from {device.name}")
        rates = bench.transfers()
        progress.tell(f"timing the launches, memory and arithmetic of {device.name}")
        device.limits.update(
            bench.launches(),
            link=max(bench.link(rates[-1].bytes), *(each.rate for each in rates)),
            duplex=bench.duplex(rates[-1].bytes),
            memory=bench.bandwidth(),
            flops=bench.flops(),
        )
    except cl.Error as error:
        raise RunError(f"Probing {device.name} failed: {error}") from error
    return rates


@driver_calls()
def roofs(device: Device, counts: OperationCounts) -> Roofs:
    """The memory's roof is measured on as much data as the kernel has, which may fit a cache."""
    try:
        bench = _Bench(device, "probe", "roofs")
        known = _roofs.setdefault(device, {})
        if not known:
            known.update(flops=bench.flops(), memory=bench.bandwidth(), launch=bench.least_kernel())
        if counts.doubles and "doubles" not in known:
            known["doubles"] = bench.rate("multiply_add_doubles", 128)
        if counts.integer and "integer" not in known:
            known["integer"] = bench.rate("integers", 128)
        if counts.special and "special" not in known:
            known["special"] = max(
                bench.rate(name, 64) for name in ("inverse_roots", "reciprocals")
            )
        usual = [kind for kind in _USUAL if counts.by_line(kind)]
        known |= {kind: bench.rate(f"usual_{kind}", 4) for kind in usual if kind not in known}
        read, written = sum(counts.read.values()), sum(counts.written.values())
        streams = {"stream": (2, 2), "triad": (3, 3)}  # each one's arrays, and passes over them
        if any(counts.read[name] and counts.written[name] for name in counts.read):
            streams["update"] = 2, 3  # a CPU need not fetch again a line that it writes
        if min(read, written) < counts.bytes / 5:
            streams |= {"only_read": (2, 2)} if read > written else {"fill": (1, 1)}
        rates = [bench.stream(name, counts.bytes, *shape) for name, shape in streams.items()]
    except cl.Error as error:
        raise RunError(f"Probing {device.name} failed: {error}") from error
    return Roofs(
        known["flops"],
        known.get("doubles", known["flops"]),
        max(known["memory"], *rates),
        known["launch"],
        known.get("integer", inf),
        known.get("special", inf),
        {kind: known[kind] for kind in usual},
    )


class _Bench:
    def __init__(self, device: Device, *files: str) -> None:
        self._worker = PROCESS_POOL.worker(device, Phases())
        # A CPU's compiler makes its own vectors, and does best with large groups of scalars.
        element, self._element_bytes, group = _CPU_STREAM if device.kind == "cpu" else _STREAM
        self._stream_group = min(group, device.max_group_size)
        text = "".join(map(internal_source, files))
        source = Source.assemble(text, f"-w -DELEMENT={element}", None)
        self._program = first_done([start_build(self._worker.context, Recipe(source))]).result()
        self._queue, self._room = self._worker.kernels, device.max_allocation // 2

    def launches(self) -> dict[str, float]:
        launch = self._launcher("nothing", 1, self._zeros(8))

        def fifty() -> None:
            for _ in range(50):
                last = launch()
            last.wait()

        return {
            "launch": _median(lambda: launch().wait(), 100),
            "launch ahead": _median(fifty, 5) / 50,
        }

    def transfers(self) -> list[Rate]:
        sizes = [size for size in _SIZES if size <= self._room]
        store, rates = Store(np.ones(sizes[-1], np.uint8), "probe", writes=True), []
        for path in ("copy", "staged", "pinned"):
            for direction in ("upload", "download"):
                for size in sizes:
                    carry = partial(self._carry, self._moves(direction, store, path, size))
                    seconds = _median(carry, 3 if size > 2**20 else 9)
                    rates.append(Rate(path, direction, size, size / seconds))
        return rates

    def link(self, size: int) -> float:
        """The best rate of a pinned copy by the device's own clock, as a timeline would show it."""
        store = Store(np.ones(size, np.uint8), "probe", writes=True)
        moves = (self._moves(way, store, "pinned", size)[0] for way in ("upload", "download") * 3)
        return max(m.host.size / device_seconds(m.call(self._queue, False)) for m in moves)

    def duplex(self, size: int) -> float:
        """How much of the quicker direction's time is added when both run at once: 0 to 1."""
        queues = {"upload": self._worker.uploads, "download": self._worker.downloads}
        stores = {way: Store(np.ones(size, np.uint8), "probe", writes=True) for way in queues}
        moves = {way: self._moves(way, store, "pinned", size) for way, store in stores.items()}

        def carry(*directions: str) -> None:
            events = []
            for way in directions:
                events += [move.call(queues[way], is_blocking=False)() for move in moves[way]]
                queues[way].flush()
            for event in events:
                event.wait()

        quicker, slower = sorted(_median(partial(carry, way), 5) for way in queues)
        return min(max((_median(partial(carry, *queues), 5) - slower) / quicker, 0.0), 1.0)

    def bandwidth(self) -> float:
        return self.stream("stream", 2 * _STREAM_BYTES, arrays=2, passes=2)

    def stream(self, name: str, moved: int, arrays: int, passes: int) -> float:
        """The best bytes a second of a kernel that moves about so many."""
        checkpoint()
        group_bytes = self._stream_group * self._element_bytes
        groups = max(min(moved // passes, _STREAM_BYTES, self._room) // group_bytes, 1)
        size, items = groups * group_bytes, groups * self._stream_group
        make = self._on_the_host if self._worker.device.kind == "cpu" else self._zeros
        memories = (make(size) for _ in range(arrays))
        launch = self._launcher(name, items, *memories, group=self._stream_group)
        tries = 5 if size > _STREAM_BYTES / 2 else 15
        return passes * size / min(device_seconds(launch) for _ in range(tries))

    def least_kernel(self) -> float:
        launch = self._launcher("nothing", 128 * self._worker.device.compute_units, self._zeros(8))
        return min(device_seconds(launch) for _ in range(30))

    def flops(self) -> float:
        return self.rate("multiply_add", 128)

    def rate(self, name: str, each_step: int) -> float:
        """The operations a second of a kernel that fills the device."""
        items, steps = 2048 * self._worker.device.compute_units, 16
        out = self._zeros(4 * (items + 1))
        while True:
            checkpoint()
            launch = self._launcher(name, items, out, np.int32(steps))
            seconds = min(device_seconds(launch) for _ in range(3))
            if seconds > _LONG_ENOUGH_SECONDS or steps > 2**22:
                return each_step * items * steps / seconds
            steps *= 4

    def _moves(self, direction: str, store: Store, mode: str, size: int) -> list[transfer.Move]:
        copy = store.copy_on(self._worker, mode, Phases(), has_margin=False)
        if mode == "pinned":
            store.pin(copy, Phases(), store.size)
        extent = Extent(store, copy, Box(0, size))
        return [move for _, move in transfer.moves(CommandLabel(0, direction, ""), extent)]

    def _carry(self, moves: list[transfer.Move]) -> None:
        transfer.copy_now(moves, self._worker, self._queue, EventLog(Phases()))

    def _zeros(self, size: int) -> cl.Buffer:
        memory = cl.Buffer(self._worker.context.handle, cl.mem_flags.READ_WRITE, size)
        cl.enqueue_fill_buffer(self._queue, memory, np.int32(0), 0, size)
        return memory

    def _on_the_host(self, size: int) -> cl.Buffer:
        """A buffer over numpy's memory, as a job has. Unlike a driver, numpy uses huge pages."""
        host = page_aligned(size)
        return cl.Buffer(self._worker.context.handle, cl.mem_flags.USE_HOST_PTR, hostbuf=host)

    def _launcher(
        self, name: str, items: int, *args: object, group: int = 128
    ) -> Callable[[], cl.Event]:
        kernel = cl.Kernel(self._program.handle, name)
        kernel.set_args(*args)
        local = (min(items, group, self._worker.device.max_group_size),)
        self._arguments = args  # a kernel does not keep them alive
        return lambda: cl.enqueue_nd_range_kernel(self._queue, kernel, (items,), local)


def _median(call: Callable[[], object], count: int) -> float:
    call()
    times = []
    for _ in range(count):
        checkpoint()
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return median(times)
