"""What a new job or a new process costs, since most people run a job once."""

import os
import subprocess
import sys
from itertools import count, product
from statistics import median
from uuid import uuid4

import numpy as np

import lab
from benchmarks import contestants
from benchmarks.handwritten import Host
from benchmarks.race import Contestant, KnownAnswer, Track, fastest, race, timed
from benchmarks.report import Report
from benchmarks.strangers import RUNS
from lab.devices.threads import finish_background

_SIZES = {"gemm": "16Mi", "mandelbrot": "16Mi", "nbody": "128Ki"}
_GUARDED = """kernel void guarded(global float *x, float value, int n)
    { int i = get_global_id(0); if (i < n) x[i] = value; }"""
_SCRIPT = """
import numpy as np
source = "kernel void add(global int *a, global const int *b) "
source += "{{ a[get_global_id(0)] += b[get_global_id(0)] + 0 * {unseen}; }}"
a, b = np.arange(2**22, dtype=np.int32), np.ones(2**22, np.int32)
{body}
assert a[0] == 1 and a[-1] == a.size
"""
_WITH_LAB = "import lab; lab.run(lab.Job(lab.Kernel(source), a.size, [a, b]), devices={devices!r})"
_WITH_PYOPENCL = """
import warnings, pyopencl as cl
warnings.simplefilter("ignore")
devices = [d for p in cl.get_platforms() for d in p.get_devices() if d.name.strip() == {name!r}]
queue = cl.CommandQueue(context := cl.Context(devices[:1]))
memories = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x) for x in (a, b)]
cl.Program(context, source).build().add(queue, a.shape, None, *memories)
cl.enqueue_copy(queue, a, memories[0])
"""


def first_runs(report: Report) -> None:
    """New jobs of known kernels, on arrays that nothing has pinned."""
    (gpu,) = lab.devices("gpu")
    for name, n in _SIZES.items():
        track = Track.of(lab.workload(name, n), gpu)
        runners = {
            d: contestants.first_run(track.job, track, devices=d) for d in ("cpu+gpu", "gpu")
        }
        finish_background()
        both, alone = (timings := race(runners, rounds=15)).values()
        report.times(title := f"{name} {n}, a new job's first run", timings)
        report.target(f"{title}: cpu+gpu ÷ gpu", both.median / alone.median, "≤", 1.2)
    track = Track.of(lab.workload("vector_add", "200Mi"), gpu)
    host = Host(track.job, gpu.handle)
    best = fastest(product([8, 12], [2**20, 2**21]), lambda setting: host.staged(*setting))
    runners = {
        "by hand": Contestant(host.staged(*best), track, "{} threads, {} items".format(*best))
    }
    runners["lab"] = contestants.first_run(track.job, track, devices=gpu)
    by_hand, ours = (timings := race(runners, rounds=9)).values()
    report.times("vector_add 200Mi from pageable memory", timings)
    report.target("add: first run ÷ staging by hand", ours.median / by_hand.median, "≤", 1.1)
    alone, both = (_later_runs(report, track, devices) for devices in ("gpu", "cpu+gpu"))
    worst = max(b / a for a, b in zip(alone, both, strict=True))
    report.target(f"add: worst of {RUNS} runs, cpu+gpu ÷ gpu", worst, "≤", 1.2)
    warm = median(both[-9:])
    needed = next(run for run, seconds in enumerate(both, 1) if seconds < 1.1 * warm)
    report.target("add, cpu+gpu: runs until within 10% of warm", needed, "≤", 6)


def _later_runs(report: Report, track: Track, devices: str) -> list[float]:
    def life(own: Track) -> list[float]:
        return [timed(lambda: lab.run(own.job, devices=devices), own) for _ in range(RUNS)]

    lab.run(track.apart().job, devices=devices)  # which builds the kernel
    finish_background()
    lives = [life(track.apart()) for _ in range(3)]
    typical = [median(seconds) for seconds in zip(*lives, strict=True)]
    report.say(f"A new 200Mi add on {devices}, ms: {' '.join(f'{1e3 * s:.0f}' for s in typical)}")
    ratio = median(max(later) / first for first, *later in lives)
    report.target(f"add, {devices}: slowest later run ÷ first", ratio, "≤", 1.3)
    return typical


def new_jobs(report: Report, devices: str) -> None:
    """As when a slider moves. Making the job is timed too, and no bound or size is used twice."""
    kernel, numbers = lab.Kernel(_GUARDED), count(1)

    def contestant(make) -> Contestant:
        x = np.zeros(2**15, np.float32)
        for _ in range(20):
            lab.run(make(x), devices=devices)
        finish_background()
        return Contestant(lambda: lab.run(make(x), devices=devices), KnownAnswer(x[:8], 0, 1, 0.5))

    def same(x: np.ndarray, made: list[lab.Job] = []) -> lab.Job:  # noqa: B006
        made += [] if made else [lab.Job(kernel, 4096, [x[:4096], 1, 4096])]
        return made[0]

    def sized(x: np.ndarray) -> lab.Job:
        n = 4096 + 256 * next(sizes)
        return lab.Job(kernel, n, [x[:n], 1, n])

    sizes = count(1)
    makers = {
        "the same job": same,
        "a new scalar": lambda x: lab.Job(kernel, 4096, [x[:4096], 1 + next(numbers) / 1e6, 4096]),
        "a new bound": lambda x: lab.Job(kernel, 4096, [x[:4096], 1, 4095 - next(numbers)]),
        "a new size": sized,
    }
    timings = race({name: contestant(make) for name, make in makers.items()}, rounds=25)
    report.times(f"4,096 items on {devices}", timings)
    for name, limit in {"a new scalar": 3, "a new bound": 10, "a new size": 10}.items():
        ratio = timings[name].median / timings["the same job"].median
        report.target(f"{name} ÷ the same job again, {devices}", ratio, "≤", limit)


def script(report: Report, devices: str) -> None:
    """A whole process that runs one new kernel once, and checks its result."""
    # An installed package has its bytecode, so both scripts may keep theirs.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}

    def process(body: str) -> Contestant:
        def call() -> None:
            text = _SCRIPT.format(body=body, unseen=uuid4().int % 10**9)
            subprocess.run([sys.executable, "-c", text], check=True, env=environment)

        call()
        return Contestant(call, None)

    runners = {"pyopencl": process(_WITH_PYOPENCL.format(name=lab.devices(devices)[0].name))}
    runners |= {each: process(_WITH_LAB.format(devices=each)) for each in (devices, "all")}
    timings = race(runners, rounds=5, patience=10)
    report.times("a whole script", timings)
    for each in (devices, "all"):
        ratio = timings[each].median / timings["pyopencl"].median
        report.target(f"a whole script on {each} ÷ in pyopencl", ratio, "≤", 1.2)
