"""Which devices policy="auto" uses, learned from one run to the next.

A CPU that the costs show to add next to nothing is left out from then on. Costs cannot foresee
contention or a merge, so where one device alone might win, it is timed alone, and the set that is
fastest by the clock is kept.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from statistics import median

from lab.devices.discovery import Devices
from lab.records.trace import model_of
from lab.records.units import format_seconds

DeviceSet = tuple[int, ...]

LEAST_SHARE = 0.03  # of the work, for a device to be worth its keep
SAMPLES = 3
_TOO_CLOSE_TO_CALL = 1.15
_TIME_SLICE_SECONDS = 3e-3  # any one run may lose this much to another program
# Beside others, a device may look this much slower than it is alone. More if memory is the limit.
_SLOWDOWN, _SLOWDOWN_IF_STREAMING = 1.3, 2.2
_STREAMING_BYTES_A_SECOND = 10e9


def is_streaming(data_bytes: int, seconds: float) -> bool:
    """Whether memory is likely to be the limit."""
    return data_bytes > _STREAMING_BYTES_A_SECOND * seconds


def slowdown(data_bytes: int, seconds: float) -> float:
    return _SLOWDOWN_IF_STREAMING if is_streaming(data_bytes, seconds) else _SLOWDOWN


class DeviceSets:
    """`left_out` gives a reason for each device that is not to be used."""

    def __init__(self, devices: Devices, left_out: Mapping[int, str]) -> None:
        self._labels, self._models = devices.labels, list(map(model_of, devices))
        self._are_cpus = [device.kind == "cpu" for device in devices]
        self._left_out: dict[int, str] = {}
        self.full: DeviceSet = tuple(range(len(devices)))  # all that may help
        self.walls = {self.full: deque[float](maxlen=SAMPLES)}
        self.chosen = self.full  # for the next run
        self.is_trial = False  # that run is to time them, and they are not known to be the best
        self.notes: list[str] = []
        self.leave_out(left_out)
        self.choose()

    def leave_out(self, reasons: Mapping[int, str]) -> None:
        if reasons:
            self._left_out |= reasons
            del self.walls[self.full]
            self.full = tuple(device for device in self.full if device not in reasons)
            self.walls.setdefault(self.full, deque(maxlen=SAMPLES))
            # A small piece of the range, or one stall, can make a GPU look many times too slow.
            if all(self._are_cpus[device] for device in self.full):
                self.try_alone(device for device in reasons if not self._are_cpus[device])

    def try_alone(self, devices: Iterable[int]) -> None:
        """Have them timed by themselves. One of each model is enough."""
        for device in devices:
            if all(
                len(each) > 1 or self._models[each[0]] != self._models[device]
                for each in self.walls
            ):
                self.walls[device,] = deque(maxlen=SAMPLES)

    def choose(self) -> None:
        walls = self.walls
        doubtful = [each for each, samples in walls.items() if not samples]
        if not doubtful:
            self.chosen = min(walls, key=lambda each: median(walls[each]))
            limit = _TOO_CLOSE_TO_CALL * min(walls[self.chosen]) + _TIME_SLICE_SECONDS
            close = [each for each, samples in walls.items() if min(samples) <= limit]
            doubtful = [each for each in close if len(walls[each]) < SAMPLES and len(close) > 1]
        if doubtful:
            self.chosen = min(doubtful, key=lambda each: len(walls[each]))
        self.is_trial = bool(doubtful) and len(walls) > 1
        self.notes = [
            f"auto left out {label}: {self._left_out.get(device) or self._by_the_clock()}"
            for device, label in enumerate(self._labels)
            if device not in self.chosen
        ]

    def _by_the_clock(self) -> str:
        def name(devices: DeviceSet) -> str:
            return " + ".join(self._labels[device] for device in devices)

        if self.is_trial:
            return f"it is timing {name(self.chosen)} without it"
        return ", ".join(
            f"{name(each)} took {format_seconds(median(samples))}"
            for each, samples in self.walls.items()
        )
