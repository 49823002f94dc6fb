"""What capturing costs, and how reading a trace grows with its length."""

import subprocess
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pyopencl as cl

import lab
from benchmarks import memory
from benchmarks.c_programs import built
from benchmarks.race import Contestant, race
from benchmarks.report import Report
from lab.devices.discovery import Device
from lab.devices.quirks import users_own_environment

_MILLION = 10**6
_LOOP = Path(__file__).with_name("empty_kernels.c")
_C_LOOPS = (
    (100_000, 10_000),
    (500_000, 10_000),
    (20_000, 1),
)  # launches in all, and between two waits
_PROFILING = cl.command_queue_properties.PROFILING_ENABLE


def tracing(report: Report, devices: str) -> None:
    for device in lab.devices(devices):
        plain, watched = _empty_kernels(device), _empty_kernels(device)
        for count in (50_000, 300_000):  # the second has too many events to hold until the end
            runners = {
                "plain": Contestant(partial(plain, count), None),
                "plain, profiling on": Contestant(partial(plain, count, _PROFILING), None),
                "captured": Contestant(partial(_captured, watched, count), None),
            }
            timings, what = race(runners, rounds=9, patience=15), f"{count:,} empty kernels"
            report.times(f"{what}, {device.kind}", timings)
            ratio = timings["captured"].median / timings["plain, profiling on"].median
            report.target(f"{what}, {device.kind}: captured ÷ profiling on", ratio, "≤", 1.4)


def layer(report: Report, devices: str) -> None:
    """The loop times itself, and its timeline must have every launch."""
    with TemporaryDirectory() as folder:
        program, result = built(_LOOP, Path(folder)), Path(folder, "seconds")
        for device, (count, batch), events in product(lab.devices(devices), _C_LOOPS, (1, 0)):
            command = list(map(str, [program, device.name, count, batch, result, events]))
            seconds: dict[bool, list[float]] = {}
            for is_captured in (False, True) * 3:
                if is_captured:
                    captured = lab.Program(command).capture()
                    assert (
                        captured.timeline.spans.query("kind == 'kernel'").valid.sum() == count + 1
                    )
                else:
                    with users_own_environment():
                        subprocess.run(command, check=True)
                seconds.setdefault(is_captured, []).append(float(result.read_text()) / count)
            plain, watched = map(median, seconds.values())
            what = f"{device.kind}, {count:,} in batches of {batch:,}" + ", with events" * events
            report.say(f"{what}: {1e6 * watched:.2f} µs a launch, against {1e6 * plain:.2f}.")
            report.target(f"{what}: captured ÷ profiling on", watched / plain, "≤", 1.2)


def million(report: Report) -> None:
    if memory.STATUS.exists():
        report.target("a million commands: MB", memory.peak_megabytes(_a_million), "<", 300)
    with TemporaryDirectory() as folder:
        runners = {}
        for count in (_MILLION // 10, _MILLION):
            path = Path(folder, f"{count}.json")
            path.write_text(_intercept_trace(count))
            runners[f"{count:,} spans"] = Contestant(partial(_read, path, count), None)
        few, many = (timings := race(runners, rounds=3)).values()
    report.times("load, break down, explain, plot", timings)
    report.target("10× the spans: time ×", many.median / few.median, "≤", 11)


def _empty_kernels(device: Device) -> Callable[..., None]:
    context = cl.Context([device.handle])
    kernel = cl.Program(context, "kernel void nothing() {}").build().nothing

    def loop(count: int, properties: int = 0) -> None:
        queue = cl.CommandQueue(context, None, properties)
        for launched in range(count):
            cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
            if launched % 10_000 == 0:
                queue.finish()  # or the driver's own backlog would be most of the memory
        queue.finish()

    loop(100)
    return loop


def _captured(loop: Callable[[int], None], count: int, check: bool = False) -> None:
    with lab.capture() as captured:
        loop(count)
    if check:
        assert (captured.timeline.trace.spans.kind == "kernel").sum() == count


def _a_million() -> Callable[[], object]:
    loop = _empty_kernels(lab.devices("cpu")[0])
    _captured(loop, 10, check=True)  # which loads pandas
    return partial(_captured, loop, _MILLION, check=True)


def _intercept_trace(count: int) -> str:
    head = '{"ph":"M","name":"thread_name","pid":1,"tid":1.1,"args":{"name":"IOQ 0x1000.0.0 GPU"}}'
    event = '{{"ph":"X","pid":1,"tid":1.1,"name":"k","ts":{0}0.5,"dur":4.0,"args":{{"id":{0}}}}}'
    return ",\n".join([f"[{head}", *map(event.format, range(1, count + 1))]) + "]"


def _read(path: Path, count: int) -> None:
    timeline = lab.load(path)
    assert abs(timeline.breakdown().kernel[0] / (4e-6 * count) - 1) < 1e-3
    assert timeline.explain()[0].cause == "launch"
    timeline._repr_png_()
