"""Plain arrays: against declared ones, and what it costs to read their kernels."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from time import perf_counter
from timeit import repeat
from uuid import uuid4

import numpy as np

import lab
from benchmarks.contestants import first_run, warm
from benchmarks.race import KnownAnswer, Track, race
from benchmarks.report import Report
from lab.compiler.reading import start_reading
from lab.engine.run import prepare
from lab.engine.task import Task
from lab.jobs.job import data_of
from lab.jobs.work import jobs_of
from lab.memory.store import Store
from lab.workloads import CHAINS, WORKLOADS

_ON_A_GPU = {  # each takes 10 to 50 ms there
    "vector_add": "96Mi", "fill": "192Mi", "triad": "96Mi", "mandelbrot": "16Mi", "nbody": "128Ki",
    "gemm": "16Mi", "blur": "96Mi", "histogram": "512Mi", "spmv": "8Mi", "reduce": "192Mi",
    "stencil": "64Mi", "jacobi": "16Mi", "fft": "16Mi",
}  # fmt: skip
_GHOST_CELLS = """kernel void relax(global float *u, global float *v, int width) {
    int at = (get_global_id(1) + 1) * width + get_global_id(0) + 1;
    v[at] = (u[at - 1] + u[at + 1] + u[at - width] + u[at + width]) / 4;
}"""


def against_declared(report: Report, names: Sequence[str] | None) -> None:
    has_gpu = any(device.kind == "gpu" for device in lab.devices())
    selectors = ("gpu", "cpu+gpu") if has_gpu else ("cpu", "cpu/2")
    for name in names or _ON_A_GPU:
        declared = lab.workload(name, _ON_A_GPU[name] if has_gpu else None)
        track = _track(declared, selectors[0])
        for devices in selectors:
            works = {"declared": declared, "plain": _plain(declared)}
            runners = {kind: warm(work, track, devices=devices) for kind, work in works.items()}
            timings = race(runners, rounds=25, patience=0.8)
            report.times(f"{name}, {devices}", timings)
            ratio = timings["plain"].median / timings["declared"].median
            report.target(f"{name}, {devices}: plain ÷ declared", ratio, "≤", 1.03)


def reading(report: Report) -> None:
    _ghost_cells(report)
    first, again = [], []
    for name in [*WORKLOADS, *CHAINS]:
        work = _plain(lab.workload(name, "4Ki"), comment=uuid4().hex)
        kernels = len({job.kernel.name for job in jobs_of(work)})
        began = perf_counter()
        for job in jobs_of(work):  # a run would hide this behind the driver's build
            start_reading(job.kernel.assembled, job.kernel.name).result()
        parsing = perf_counter() - began
        first.append(
            (parsing + _reading_seconds(lab.run(work, devices="pair", share=0.5))) / kernels
        )
        again.append(_reading_seconds(lab.run(work, devices="pair", share=0.5)))
    report.say(f"The slowest kernel to read took {lab.format_seconds(max(first))}.")
    report.target("reading a new kernel: median ms", 1000 * median(first), "≤", 100)
    report.target("reading on a warm run: most ms", 1000 * max(again), "≤", 0)
    for name in ("vector_add", "blur"):
        _one_more_chunk(report, name)


def _plain(work: lab.Job | lab.Chain, comment: str = "") -> lab.Job | lab.Chain:
    """With a comment, its kernels are new to the process."""
    jobs = []
    for job in jobs_of(work):
        kernel = job.kernel
        if comment:
            kernel = lab.Kernel(f"{kernel.source}// {comment}", kernel.name, kernel.options)
        jobs.append(replace(job, kernel=kernel, args=list(map(data_of, job.args)), axis=None))
    return lab.Chain(jobs, work.repeat, work.until) if isinstance(work, lab.Chain) else jobs[0]


def _track(work: lab.Job | lab.Chain, device: str) -> Track | KnownAnswer:
    if isinstance(work, lab.Job):
        return Track.of(work, lab.devices(device)[0])
    result = next(arg.array for arg in work.jobs[1].args if isinstance(arg, lab.Out))
    return KnownAnswer.of(work, result, device)


def _reading_seconds(run: lab.Run) -> float:
    own = run.spans[(run.spans.kind == "setup") & run.spans.name.str.match("read |find what ")]
    return float((own.end - own.start).sum())


def _ghost_cells(report: Report) -> None:
    side, steps = 256, 100
    u = np.random.default_rng(0).random((side + 2, side + 2), np.float32)
    v, kernel = u.copy(), lab.Kernel(_GHOST_CELLS)
    jobs = [lab.Job(kernel, (side, side), [a, b, side + 2]) for a, b in ((u, v), (v, u))]
    plan = {"devices": "pair", "share": 0.5, "transfer": "copy"}
    lab.verify(chain := lab.Chain(jobs, steps // 2), **plan)
    spans = lab.run(chain, **plan).spans
    moved = spans[spans.kind.isin(["upload", "download", "copy"])].bytes.sum()
    # Both plates go there and back, and each step's two halo rows may pass through the host.
    needed = 4 * u.nbytes + steps * 2 * 2 * u[0].nbytes
    report.say(f"A solver with ghost cells moved {moved / 1e6:.2f} MB in {steps} steps of {side}².")
    report.target("ghost cells: bytes moved ÷ plates and halos", moved / needed, "≤", 1)


def _one_more_chunk(report: Report, name: str) -> None:
    """On a job's first run, since a later one reuses its commands and works nothing out."""
    device, few, many = lab.devices("pair")[-1], 16, 1024
    declared = lab.workload(name, "4Mi")
    job, track = _plain(declared), Track.of(declared, device)
    runners = {n: first_run(job, track, devices=device, chunks=n) for n in (few, many)}
    timings = race(runners, rounds=9)
    chunk = (timings[many].median - timings[few].median) / (many - few)

    binding = prepare(job, lab.Plan(devices=device))
    task = Task(binding, [Store(each.array, each.name, True) for each in binding.arguments])
    size = max(task.total // many // task.unit, 1) * task.unit

    def work_out() -> None:
        for offset in range(0, many * size, size):
            for access in task.accesses:
                access.inputs(access.touched(offset, size))

    ranges = median(repeat(work_out, number=1, repeat=9)) / many
    told = f"{lab.format_seconds(chunk)}, and its ranges {lab.format_seconds(ranges)}"
    report.say(f"One more chunk of {name} takes {told}.")
    report.target(f"{name}: a chunk's ranges ÷ its host cost", ranges / chunk, "≤", 0.1)
