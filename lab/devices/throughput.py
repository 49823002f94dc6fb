"""How long a device really spends on its chunks."""

from collections.abc import Iterable
from operator import attrgetter

from lab.devices.recorder import Timed
from lab.devices.timestamps import NANOSECOND
from lab.records.trace import Chunk

_LONG_PAUSE_SECONDS = 0.005  # as when a driver compiles
_BY_START = attrgetter("start")
_STAGES = {"upload": 0, "copy": 0, "kernel": 1, "parent": 1, "download": 2}


class Throughput:
    """Measures one device from its own timestamps, so that neither the host nor queueing counts.

    A chunk costs the time by which it extends the device's busy period. In a full pipeline that
    is the time of its slowest stage. Arrays that move whole are paid for once, and are counted
    apart. A pause in which the driver compiles is not counted at all.
    """

    def __init__(self) -> None:
        self._busy_until = self._items = self._busy = 0

    @property
    def rate(self) -> float | None:
        """Items a second, so far."""
        return self._items / (self._busy * NANOSECOND) if self._busy else None

    def measure(self, chunk: Chunk, commands: Iterable[Timed]) -> Chunk:
        busy, once, stages, ready = 0, 0, [0, 0, 0], None
        for command in sorted(commands, key=_BY_START):
            label, start, end = command.label, command.start, command.end
            if not end or label.device != chunk.device:
                continue
            if label.is_whole:
                once += end - start
            else:
                stages[_STAGES[label.kind]] += end - start
                start = max(start, self._busy_until)
                # A short gap inside a chunk is the price of its transfer mode, such as staging.
                if ready is not None and (start - ready) * NANOSECOND < _LONG_PAUSE_SECONDS:
                    start = min(start, ready)
                busy += max(end - start, 0)
                ready = max(end, self._busy_until)
            self._busy_until = max(self._busy_until, end)
        # A CPU may run this chunk's kernel before the last one's download, and so inside its time.
        busy = max(busy, *stages)
        self._items += chunk.size
        self._busy += busy
        times = [time * NANOSECOND for time in (busy, *stages, once)]
        return Chunk._make((*chunk[:4], *times, chunk.job, chunk.repetition))
