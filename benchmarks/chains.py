"""Chains against a hand-written loop and against round trips; and how far replicas overlap."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyopencl as cl

import lab
from benchmarks import memory
from benchmarks.contestants import warm, with_release
from benchmarks.race import Contestant, KnownAnswer, race
from benchmarks.report import Report
from lab.devices.discovery import Device
from lab.devices.quirks import quiet_compiler

_STEPS, _ITEMS = 5000, 256
_A_THEN_B = """
kernel void a(global uint *x, uint step) { x[get_global_id(0)] += step; }
kernel void b(global uint *x) { x[get_global_id(0)] *= 31; }
"""  # the notebook's own
_ADD_STEP = "kernel void add_step(global uint *x, uint step) { x[get_global_id(0)] += step; }"
_TASK = """kernel void task(global uint *x, uint steps) {
    uint value = 1;
    for (uint k = 0; k < steps; k++) value = (value ^ (value >> 7)) * 2654435761u + k;
    *x = value;
}"""


def chains(report: Report, devices: str | None) -> None:
    for device in lab.devices(devices):
        _steps(report, device)
    _fft(report, lab.devices("all")[-1])
    _replicas(report, lab.devices("all")[-1])
    if memory.STATUS.exists() and any(device.max_device_events for device in lab.devices()):
        few, many = (memory.peak_megabytes(partial(_on_device, n)) for n in (10_000, 100_000))
        report.target("how='device': MB more for 10× the steps", many - few, "<", 16)


def record(folder: Path) -> None:
    """The timeline that the notebook shows where no device has device-side enqueue."""
    x = np.ones(256, np.uint32)
    a = lab.Job(lab.Kernel(_A_THEN_B, "a"), 256, [x, lab.STEP])
    chain = lab.Chain([a, lab.Job(lab.Kernel(_A_THEN_B, "b"), 256, [x])], repeat=1000)
    lab.verify(chain, how="device")
    [lab.run(chain, how="device") for _ in range(5)][-1].save(folder / "device-enqueue.json")


def _counting(x: np.ndarray, steps: int) -> lab.Chain:
    return lab.Chain([lab.Job(lab.Kernel(_ADD_STEP), _ITEMS, [x, lab.STEP], _ITEMS)], steps)


def _steps(report: Report, device: Device) -> None:
    x = np.zeros(_ITEMS, np.uint32)
    track = KnownAnswer(x, 0, sum(range(_STEPS)))
    context = cl.Context([device.handle])
    queue, held = cl.CommandQueue(context), cl.Buffer(context, 0, x.nbytes)
    with quiet_compiler():
        kernel = cl.Program(context, _ADD_STEP).build(cache_dir=False).add_step
    kernel.set_scalar_arg_dtypes([None, np.uint32])  # pyopencl's fast path

    def by_hand(queue: cl.CommandQueue = queue) -> None:
        cl.enqueue_copy(queue, held, x)
        for step in range(_STEPS):
            kernel(queue, (_ITEMS,), (_ITEMS,), held, step)
        cl.enqueue_copy(queue, x, held)

    by_hand()
    profiled = cl.CommandQueue(context, None, cl.command_queue_properties.PROFILING_ENABLE)
    hows = ["ahead", "wait", *["device"] * bool(device.max_device_events)]
    runners = {
        how: with_release(warm(_counting(x, _STEPS), track, devices=device, how=how))
        for how in hows
    }
    runners["by hand, profiling on"] = Contestant(partial(by_hand, profiled), track)
    timings = race({"by hand": Contestant(by_hand, track), **runners}, rounds=15, patience=1)
    title = f"{_STEPS} steps, {device.driver} {device.kind}"
    report.times(title, timings)
    for peer, limit in (("by hand", 1.2), ("by hand, profiling on", 1.1)):
        ratio = timings["ahead"].median / timings[peer].median
        report.target(f"{title}: ahead ÷ {peer}", ratio, "≤", limit)


def _fft(report: Report, device: Device) -> None:
    chain = lab.workload("fft", 2**22)
    signal = chain.jobs[0].args[0].array
    track = KnownAnswer(signal, signal.copy(), np.fft.fft(signal), atol=0.05)
    runners = {how: warm(chain, track, devices=device, how=how) for how in ("ahead", "roundtrip")}
    timings = race(runners, rounds=9)
    report.times(f"FFT of 2^22 points, {device.kind}", timings)
    if device.kind == "gpu":
        report.target(
            "FFT: roundtrip ÷ ahead", timings["roundtrip"].median / timings["ahead"].median, "≥", 5
        )


def _replicas(report: Report, device: Device) -> None:
    kernel, results = lab.Kernel(_TASK), np.zeros((20, 1), np.uint32)
    jobs = [lab.Job(kernel, 1, [lab.Out(row), 2 * 10**6]) for row in results]
    lab.run(jobs, devices=device)
    track = KnownAnswer(results, 0, results[0, 0])
    runners = {
        f"{device.kind}*{n}": warm(jobs, track, devices=f"{device.kind}*{n}") for n in (1, 2, 10)
    }
    report.times("20 single-item tasks", race(runners, rounds=5))
    report.say(
        f"On ten replicas {lab.run(jobs, devices=f'{device.kind}*10').concurrency:.1f} ran at once."
    )


def _on_device(steps: int) -> Callable[[], object]:
    x = np.zeros(_ITEMS, np.uint32)
    lab.run(_counting(x, 1000), how="device")
    return lambda: lab.run(_counting(x, steps), how="device")
