"""How long a device really spends on its chunks."""

from collections.abc import Collection, Sequence

from lab.runtime.quirks import COMPILE_PAUSE_SECONDS
from lab.runtime.recorder import Command

_NANOSECOND = 1e-9


class Pace:
    """Measures one device from its own stamps, so that neither the host nor queueing counts.

    A chunk costs the time by which it extends the device's busy period. In a full pipeline that
    is the time of its slowest stage. What is paid only once is left out: arrays that move whole,
    and a pause in which the driver compiles.
    """

    def __init__(self, whole_arrays: Collection[str]) -> None:
        self._whole_arrays = whole_arrays
        self._busy_until = 0
        self._items = 0
        self._seconds = 0.0

    @property
    def rate(self) -> float | None:
        return self._items / self._seconds if self._seconds else None

    def measure(self, items: int, commands: Sequence[Command]) -> float:
        busy = 0
        ready = None
        for command in sorted(commands, key=lambda command: command.start):
            if not command.is_sane:
                continue
            if command.kind == "kernel" or command.name not in self._whole_arrays:
                start = max(command.start, self._busy_until)
                # A short gap inside a chunk is the price of its route, such as staging.
                if ready is not None and (start - ready) * _NANOSECOND < COMPILE_PAUSE_SECONDS:
                    start = min(start, ready)
                busy += max(command.end - start, 0)
                ready = max(command.end, self._busy_until)
            self._busy_until = max(self._busy_until, command.end)
        seconds = busy * _NANOSECOND
        self._items += items
        self._seconds += seconds
        return seconds
