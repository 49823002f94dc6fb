"""What a job costs before it is warm, since most people run a job once."""

from collections.abc import Callable
from dataclasses import replace
from statistics import median
from time import perf_counter
from uuid import uuid4

import lab
from benchmarks import contestants
from benchmarks.race import Contestant, Track, race
from benchmarks.report import Report

_SIZES = {"gemm": "16Mi", "mandelbrot": "16Mi", "nbody": "128Ki"}
_LATER_RUNS = {"gpu": 12, "cpu+gpu": 27}  # enough to have pinned and tried everything


def first_runs(report: Report) -> None:
    (gpu,) = lab.devices("gpu")[:1]
    for name, n in _SIZES.items():
        track = Track.of(lab.workload(name, n), gpu)
        for known, make, rounds in (("new", _never_built, 3), ("known", contestants.first_run, 15)):
            runners = {each: make(track.job, track, devices=each) for each in ("cpu+gpu", "gpu")}
            both, alone = (timings := race(runners, rounds)).values()
            report.times(title := f"{name} {n}, first run, {known} kernel", timings)
            if known == "known":
                report.target(f"{title}: cpu+gpu ÷ gpu", both.median / alone.median, "≤", 1.2)
    for devices in _LATER_RUNS:
        _later_runs(report, Track.of(lab.workload("vector_add", "200Mi"), gpu), devices)


def _never_built(job: lab.Job, track: Track, **plan: object) -> Contestant:
    """A kernel that neither the lab nor a driver's cache has met."""

    def call() -> object:
        kernel = job.kernel
        source = f"{kernel.source}\nconstant int unique_{uuid4().hex} = 0;"
        own = replace(job, kernel=lab.Kernel(source, kernel.name, kernel.options))
        return own, lab.run(own, **plan)

    return Contestant(call, track)


def _later_runs(report: Report, track: Track, devices: str) -> None:
    def timed(call: Callable[[], object], own: Track) -> float:
        own.reset()
        start = perf_counter()
        call()
        seconds = perf_counter() - start
        if not own.is_right():
            raise lab.WrongResult(f"A run on {devices} gave a wrong result.")
        return seconds

    def life(own: Track) -> list[float]:
        return [
            timed(lambda: lab.run(own.job, devices=devices), own)
            for _ in range(1 + _LATER_RUNS[devices])
        ]

    _, *lives = (life(track.apart()) for _ in range(4))  # the first builds the kernel
    typical = [lab.format_seconds(median(seconds)) for seconds in zip(*lives, strict=True)]
    report.say(f"The runs of a new 200Mi add on {devices}: {', '.join(typical)}")
    ratio = median(max(later) / first for first, *later in lives)
    report.target(f"add, {devices}: slowest later run ÷ first", ratio, "≤", 1.3)
