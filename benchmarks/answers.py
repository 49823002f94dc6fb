"""How long the lab's questions take, and how often its verdict is wrong."""

import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from time import perf_counter

import numpy as np
import psutil

import lab
from benchmarks.report import Report
from lab.analysis.verdict import Speedup

SIZES = {
    "vector_add": "200Mi", "blur": "64Mi", "mandelbrot": "16Mi", "gemm": "16Mi", "jacobi": "4Mi",
}  # fmt: skip
_SMALL = {
    "vector_add": "16Mi",
    "blur": "4Mi",
    "mandelbrot": "256Ki",
    "gemm": "256Ki",
    "jacobi": "256Ki",
}
_SHARES = [0.1, 0.3, 0.5, 0.7, 0.9]
_TRIES = 40
_SPIN = """kernel void spin(global float *x) {
    float own = x[get_global_id(0)];
    for (int step = 0; step < STEPS * SCALE; step++) own = own * 0.5f + 1;
    x[get_global_id(0)] = own;
}"""


def questions(report: Report, devices: str, names: list[str] | None) -> None:
    """Each question is asked once, as a user would, so `verify` pays for the builds."""
    has_gpu = any(each.kind == "gpu" for each in lab.devices(devices))
    lab.run(lab.workload("fill", "1Mi"), devices=devices, policy="static")  # makes the contexts
    for name, n in (SIZES if has_gpu else _SMALL).items():
        if not names or name in names:
            _ask(report, f"{name} {n}", lab.workload(name, n), devices)


def _ask(report: Report, title: str, job: lab.Job | lab.Chain, devices: str) -> None:
    def timed(question: str, limit: float, ask: Callable[[], object]) -> object:
        start, answer = perf_counter(), ask()
        report.target(f"{title}: {question}, s", seconds := perf_counter() - start, "≤", limit)
        report.say(f"{title}, {question}, {seconds:.2f} s: {repr(answer).splitlines()[0]}")
        return answer

    timed("verify", 3, lambda: lab.verify(job, devices=devices))
    timed("compare", 3, lambda: lab.compare(job, devices=devices))
    timed("advise", 8, lambda: lab.advise(job, devices=devices, share=0.1))
    swept = timed("sweep", 8, lambda: lab.sweep(job, {"share": _SHARES}, devices=devices))
    assert not swept.failures, swept.failures


def slider(report: Report, devices: str) -> None:
    """From a move of the share's slider until the new chart has gone to the browser."""
    explorer = lab.explore(lab.workload("vector_add", "16Mi"), devices=devices, share=0.5)
    control, seconds, drawn = explorer.controls["share"], [], []
    explorer.gantt.observe(lambda _: drawn.append(perf_counter()), "charts")
    for share in _SHARES * 3:
        drawn.clear()
        start, control.label = perf_counter(), f"{share:g}"
        explorer.wait()
        assert explorer.run.plan.share == share
        seconds.append(drawn[0] - start)
    report.target("a slider's move to its picture, median, s", median(seconds), "≤", 0.3)


def verdicts(report: Report, devices: str) -> None:
    """The kernel's time is in proportion to a macro, which does not change its answer."""
    x = np.zeros(2**14, np.float32)
    scale = 2000 if all(each.kind == "gpu" for each in lab.devices(devices)) else 2
    job = lab.Job(lab.Kernel(_SPIN, options=f"-DSTEPS=400 -DSCALE={scale}"), x.size, [x])

    def verdict(steps: dict[str, int], seed: int) -> Speedup:
        plan = {"devices": devices, "policy": "static"}
        swept = lab.sweep(job, {"-DSTEPS": steps}, seed=seed, progress=False, **plan)
        assert not swept.failures
        return lab.speedup(*(row for _, row in swept.table.iterrows()))

    def false_verdicts() -> int:
        found = [verdict({"one": 400, "same": 400}, seed) for seed in range(_TRIES)]
        report.say(f"Against itself: {sum(each.is_same for each in found)} of {_TRIES} the same.")
        return sum(each.is_faster or each.is_slower for each in found)

    report.target(f"against itself, of {_TRIES}: called different", false_verdicts(), "≤", 1)
    found = sum(verdict({"slow": 500, "quick": 400}, seed).is_faster for seed in range(_TRIES))
    report.target(f"25% slower, of {_TRIES}: found", found, "≥", 38)
    with ExitStack() as stack:
        for _ in range(psutil.cpu_count() or 1):
            load = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(load.kill)
        report.target(f"against itself under load, of {_TRIES}", false_verdicts(), "≤", 1)
