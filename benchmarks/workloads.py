"""Every workload: one device against hand-written pyopencl, and two against the best split."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from math import ceil, log2
from statistics import geometric_mean

import lab
from benchmarks import contestants
from benchmarks.handwritten import Host
from benchmarks.race import Track, race
from benchmarks.report import Report
from lab.devices.discovery import Device
from lab.experiments.bench import warm_run
from lab.workloads import WORKLOADS

_LEAST_SECONDS = 0.020
_HOPELESS_SECONDS = 2.0
_COMPUTE_BOUND = ("mandelbrot", "nbody", "gemm")
_UNEVEN = ("mandelbrot", "spmv")
_GROWTH = {"nbody": 2, "gemm": 1.5}  # of the time, as a power of the size


def every_workload(report: Report, names: Sequence[str], only: str | None) -> None:
    """`only` selects devices to race alone, and nothing is then run together."""
    efficiency = {}
    for name in names:
        for device in lab.devices(only or "all"):
            _single(report, name, device)
        if only:
            continue
        efficiency[name] = _together(report, name, "pair")
        if name in _UNEVEN and lab.devices("pair") != lab.devices("cpu/2"):
            _together(report, name, "cpu/2")
    if set(_COMPUTE_BOUND) <= set(efficiency):
        mean = geometric_mean(efficiency[name] for name in _COMPUTE_BOUND)
        report.target("compute-bound: efficiency, geometric mean", mean, "≥", 0.95)


def _single(report: Report, name: str, device: Device) -> None:
    n = _large_enough(name, device)
    job = _job(name, n)
    track = Track.of(job, device)
    pageable, by_hand = track.apart(), track if device.shares_host_memory else track.apart()
    host = Host(by_hand.job, device.handle)
    runners = {
        "textbook": contestants.textbook(pageable, device),
        **contestants.libraries(name, pageable, device.kind),
        "by hand": contestants.by_hand(by_hand, host, device),
        "lab": contestants.splitlab(track, devices=device),
    }
    timings = race(runners, rounds=21, patience=0.8)
    host.unpin()
    report.times(f"{name} {n}, {device.kind}", timings)
    ratio = timings["lab"].median / timings["by hand"].median
    report.target(f"{name}, {device.kind}: lab ÷ by hand", ratio, "≤", 1.02)


def _together(report: Report, name: str, selector: str) -> float:
    """Returns the efficiency."""
    devices = lab.devices(selector)
    n = max((_large_enough(name, device) for device in devices), key=lab.parse_size)
    job = replace(_job(name, n))
    track = Track.of(job, devices[-1])
    # A device too slow to time counts as just that fast, which can only lower the efficiency.
    guesses, runners = dict.fromkeys(devices.labels, _HOPELESS_SECONDS), {}
    for label, device in zip(devices.labels, devices, strict=True):
        try:
            lab.run(job, devices=device, timeout=_HOPELESS_SECONDS)
        except lab.RunTimeout:
            report.say(f"{name} {n} takes over {_HOPELESS_SECONDS:g} s on {label} alone.")
            continue
        runners[label] = contestants.splitlab(track, devices=device)
        guesses[label] = runners[label].call().wall
    first, second = (1 / guesses[label] if label in runners else 0 for label in devices.labels)
    runners["best static"] = contestants.best_static(track, devices, first / (first + second))
    runners["auto"] = contestants.splitlab(track, devices=devices)
    timings = race(runners, rounds=21, patience=0.8)
    report.times(f"{name} {n}, {selector}", timings)

    time = guesses | {name: timing.median for name, timing in timings.items()}
    alone = [time[label] for label in devices.labels]
    for peer, seconds in (("best device", min(alone)), ("best static", time["best static"])):
        report.target(f"{name}, {selector}: auto ÷ {peer}", time["auto"] / seconds, "≤", 1.03)
    return 1 / sum(1 / seconds for seconds in alone) / time["auto"]


@cache
def _large_enough(name: str, device: Device) -> str:
    """The workload's size, doubled until the device takes long enough over it."""
    n = lab.parse_size(WORKLOADS[name][1])
    while True:
        job = replace(_job(name, lab.format_size(n)))
        warm_run(job, lab.Plan(devices=device), lambda: None)
        seconds = min(lab.run(job, devices=device).wall for _ in range(2))
        if seconds >= _LEAST_SECONDS:
            return lab.format_size(n)
        n <<= min(ceil(log2(_LEAST_SECONDS / seconds) / _GROWTH.get(name, 1)), 4)


_job = lru_cache(maxsize=1)(lab.workload)


def under_their_roofs(report: Report, names: Sequence[str], devices: str) -> None:
    table = lab.roofline({name: lab.workload(name) for name in names}, devices).table
    report.say(table.iloc[:, :12].round(3).to_string())
    for row in table[table.job == "triad"].itertuples():
        report.target(f"triad on {row.device}: % of its roof", 100 * row.fraction, "≥", 85)
    report.target("the highest % of a roof", 100 * table.fraction.max(), "≤", 105)
