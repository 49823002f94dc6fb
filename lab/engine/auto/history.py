"""What the process has seen of each kernel, so that a new job need not find it all out again.

Finding out that a CPU is of no use beside a GPU can take many times as long as the job itself.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from numbers import Number
from operator import attrgetter
from typing import NamedTuple

from lab.devices.discovery import Device, Devices
from lab.engine.auto.costs import SHORTEST_SECONDS
from lab.engine.auto.device_sets import LEAST_SHARE
from lab.jobs.job import Job
from lab.records.trace import Chunk, model_of

_MOST_KERNELS = 256
_BUILD_SECONDS = 0.3  # about what a CPU's driver takes to compile a kernel and launch it once


class Times(NamedTuple):
    """Seconds that one device would take over a whole job."""

    kernel: float
    total: float
    trials: int = 0  # how often auto has timed it. Under a fixed plan a device's part may mislead


class _Seen(NamedTuple):
    """A kernel's latest job, and each device's times for that job."""

    global_size: tuple[int, ...]
    scalars: list[object]
    times: dict[Device, Times]


_seen: dict[object, _Seen] = {}


def record(job: Job, devices: Devices, chunks: Iterable[Chunk], total: int, is_auto: bool) -> None:
    sums: dict[Device, list[float]] = {}
    for chunk in chunks:
        items, kernel, seconds, once = sums.get(devices[chunk.device], [0] * 4)
        sums[devices[chunk.device]] = [
            items + chunk.size,
            kernel + chunk.kernel_seconds,
            seconds + chunk.seconds,
            once + chunk.once_seconds,
        ]
    times = {
        d: Times(k * total / n, once + s * total / n, int(is_auto))
        for d, (n, k, s, once) in sums.items()
    }
    record_times(job, times)


def record_times(job: Job, times: Mapping[Device, Times]) -> None:
    """A device that took no part is taken to keep its speed relative to one that did."""
    key = job.kernel.assembled, job.kernel.name
    now = _Seen(job.global_size, [arg for arg in job.args if isinstance(arg, Number)], {})
    if before := _seen.pop(key, None):
        both = [d for d in times if d in before.times and before.times[d].kernel]
        if before[:2] == now[:2]:
            now.times.update(before.times)
        elif both:
            scale = times[both[0]].kernel / before.times[both[0]].kernel
            now.times.update(
                {d: Times(k * scale, t * scale, n) for d, (k, t, n) in before.times.items()}
            )
    for device, new in times.items():
        old = now.times.get(device, new._replace(trials=0))
        # Other programs only slow a device, so one slow timing does not replace a quicker one.
        now.times[device] = min(old, new, key=attrgetter("total"))._replace(
            trials=old.trials + new.trials
        )
    _seen[key] = now
    for oldest in list(_seen)[:-_MOST_KERNELS]:
        _seen.pop(oldest, None)


def left_out(jobs: Sequence[Job], devices: Devices, is_first_run: bool) -> dict[int, str]:
    """The devices that earlier jobs of these kernels show to be of no use, each with the reason.

    One timing is enough to spare a job's first run. Its later runs need a second to confirm it.
    """
    alone, unconfirmed = dict.fromkeys(range(len(devices)), SHORTEST_SECONDS), set[Device]()
    for job in jobs:
        seen = _seen.get((job.kernel.assembled, job.kernel.name))
        scale = prod(job.global_size) / prod(seen.global_size) if seen else 0
        times = seen.times if seen and scale >= 0.5 else {}  # a much smaller job may favour a CPU
        unconfirmed |= {d for d, own in times.items() if own.trials < 2 and not is_first_run}
        alone = {
            i: alone[i] + times[devices[i]].total * scale for i in alone if devices[i] in times
        }
    if not alone:
        return {}
    best, reasons = min(alone, key=alone.__getitem__), {}
    for index, device in enumerate(devices):
        if index in alone:
            share = 1 / alone[index] / sum(1 / seconds for seconds in alone.values())
            is_alike = model_of(device) == model_of(devices[best])
            if share < LEAST_SHARE and not is_alike and device not in unconfirmed:
                reasons[index] = (
                    f"by earlier runs of the kernel it would do {share:.1%} of the work"
                )
        elif (
            is_first_run
            and (device.kind, devices[best].kind) == ("cpu", "gpu")
            and alone[best] < _BUILD_SECONDS
        ):
            reasons[index] = "compiling for it would outlast the job; the next run tries it"
    return reasons
