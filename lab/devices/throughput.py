"""How long a device really spends on its chunks."""

from collections.abc import Collection, Sequence
from operator import attrgetter

from lab.analysis.pauses import COMPILE_PAUSE_SECONDS
from lab.devices.recorder import NANOSECOND, Command
from lab.records.trace import Chunk

_BY_START = attrgetter("start")


class Pace:
    """Measures one device from its own stamps, so that neither the host nor queueing counts.

    A chunk costs the time by which it extends the device's busy period. In a full pipeline that
    is the time of its slowest stage. Arrays that move whole are paid for once, and are counted
    apart. A pause in which the driver compiles is not counted at all.
    """

    def __init__(self, whole_arrays: Collection[str]) -> None:
        self._whole_arrays = whole_arrays
        self.reset()

    def reset(self) -> None:
        self._busy_until = self._items = self._busy = 0

    @property
    def rate(self) -> float | None:
        return self._items / (self._busy * NANOSECOND) if self._busy else None

    def measure(self, chunk: Chunk, commands: Sequence[Command]) -> Chunk:
        busy, ready = 0, None
        stages = {"upload": 0, "kernel": 0, "download": 0, "once": 0}
        for command in sorted(commands, key=_BY_START):
            if not command.is_sane or command.kind == "marker":
                continue
            kind, start, end = command.kind, command.start, command.end
            if kind != "kernel" and command.name in self._whole_arrays:
                stages["once"] += end - start
            else:
                stages[kind] += end - start
                start = max(start, self._busy_until)
                # A short gap inside a chunk is the price of its route, such as staging.
                if ready is not None and (start - ready) * NANOSECOND < COMPILE_PAUSE_SECONDS:
                    start = min(start, ready)
                busy += max(end - start, 0)
                ready = max(end, self._busy_until)
            self._busy_until = max(self._busy_until, end)
        self._items += chunk.size
        self._busy += busy
        times = [time * NANOSECOND for time in (busy, *stages.values())]
        return Chunk(chunk.number, chunk.device, chunk.offset, chunk.size, *times)
