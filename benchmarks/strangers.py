"""A kernel's life, from its very first run to its warm ones, against plain pyopencl.

The cases are the built-in workloads, or those of a file that is given with --cases. Such a file
defines CASES, which maps names to functions. Each returns a kernel's source, its name, its build
options, a global size, a local size, and arguments as pyopencl takes them, with arrays for buffers.
"""

import runpy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import pyopencl as cl

import lab
from benchmarks.race import Contestant, Track, race, timed
from benchmarks.report import Report
from lab.binding.binding import parameters_of
from lab.devices.quirks import quiet_compiler
from lab.devices.threads import finish_background
from lab.jobs.job import data_of

RUNS = 30
_SIZES = {"gemm": "16Mi", "mandelbrot": "16Mi", "nbody": "128Ki", "blur": "16Mi", "spmv": "1Mi"}
_SIZES |= dict.fromkeys(["vector_add", "triad", "fill", "histogram", "reduce"], "16Mi")


class Case(NamedTuple):
    source: str
    name: str
    options: Any
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    args: list[Any]

    def unseen(self) -> "Case":
        """With a source that no cache has met."""
        return self._replace(source=f"{self.source}\nconstant int unseen_{uuid4().hex} = 0;\n")

    def job(self, args: list[Any]) -> lab.Job:
        kernel = lab.Kernel(self.source, self.name, self.options)
        return lab.Job(kernel, self.global_size, args, self.local_size)


def cases_of(path: Path | None, names: list[str] | None) -> dict[str, Callable[[], Any]]:
    own = {name: partial(_workload, name, n) for name, n in _SIZES.items()}
    cases = runpy.run_path(str(path))["CASES"] if path else own
    return {name: cases[name] for name in names or cases}


def _workload(name: str, n: str) -> Case:
    job = lab.workload(name, n)
    args = [
        each.scalar.type(arg) if isinstance(arg, int | float) else data_of(arg)
        for each, arg in zip(parameters_of(job, lab.devices()[0]), job.args, strict=True)
    ]
    kernel = job.kernel
    return Case(kernel.source, kernel.name, kernel.options, job.global_size, job.local_size, args)


class _Plain:
    """Plain pyopencl. It copies only what it must, through buffers that it keeps."""

    def __init__(
        self, queue: cl.CommandQueue, case: Case, read: set[int], written: set[int]
    ) -> None:
        self._queue, self._case, self._read, self._written = queue, case, read, written
        with quiet_compiler():
            program = cl.Program(queue.context, case.source).build(case.options, cache_dir=False)
        self._kernel = cl.Kernel(program, case.name)
        self._memories = {
            i: cl.Buffer(queue.context, 0, case.args[i].nbytes) for i in _arrays(case)
        }
        self._kernel.set_args(*(self._memories.get(i, a) for i, a in enumerate(case.args)))

    def __call__(self) -> None:
        queue, case = self._queue, self._case
        for i in self._read:
            cl.enqueue_copy(queue, self._memories[i], case.args[i])
        cl.enqueue_nd_range_kernel(queue, self._kernel, case.global_size, case.local_size)
        for i in self._written:
            cl.enqueue_copy(queue, case.args[i], self._memories[i])


def _arrays(case: Case) -> set[int]:
    return {i for i, arg in enumerate(case.args) if isinstance(arg, np.ndarray) and arg.ndim}


class Life(NamedTuple):
    """Seconds by way: "plain", "one" device, or "both"."""

    runs: dict[str, list[float]]
    warm: dict[str, float]
    team: str

    def first(self, way: str) -> float:
        return self.runs[way][0]


def _life(case: Case, queue: cl.CommandQueue, one: str, both: str, lives: int) -> Life:
    every, before = _arrays(case), list(case.args)
    after = [arg.copy() if i in every else arg for i, arg in enumerate(before)]
    _Plain(queue, case._replace(args=after), every, every)()
    written = {i for i in every if before[i].tobytes() != after[i].tobytes()}
    # An output that is never read, and comes out the same from other contents, is not uploaded.
    uses = zip(sorted(every), case.job(before).accesses.access, strict=True)
    read = {i for i, use in uses if use != "written"}
    other = [arg.copy() if i in every else arg for i, arg in enumerate(before)]
    for i in every - read:
        other[i].view(np.uint8)[...] ^= 1
    _Plain(queue, case._replace(args=other), every, every)()
    read |= {i for i in every if other[i].tobytes() != after[i].tobytes()}

    def begin(way: str) -> tuple[Callable[[], Callable[[], Any]], Track]:
        own = case.unseen()._replace(
            args=[a.copy() if i in every else a for i, a in enumerate(before)]
        )
        outputs = case.job([lab.InOut(own.args[i]) for i in sorted(written)])
        track = Track(outputs, *([each[i] for i in sorted(written)] for each in (before, after)))
        if way == "plain":
            return lambda: _Plain(queue, own, read, written), track
        return lambda: partial(
            lab.run, own.job(own.args), devices=one if way == "one" else both
        ), track

    seconds: dict[str, list[list[float]]] = {"plain": [], "one": [], "both": []}
    contestants = {}
    for way in [*seconds] * lives:
        (make, track), made = begin(way), []
        own = [timed(lambda: (made.append(make()), made[0]()), track)]  # noqa: B023
        for run in range(1, 1 if way == "plain" else RUNS):
            if run == 3:  # as when a user pauses, so that the trials fall among these runs
                finish_background()
            own.append(timed(made[0], track))
        seconds[way].append(own)
        contestants[way] = Contestant(made[0], track)
    timings = race(contestants, rounds=9, patience=0.3)
    typical = timings["both"].typical
    team = "+".join(typical.devices[device].label for device in sorted(set(typical.chunks.device)))
    runs = {way: list(map(median, zip(*own, strict=True))) for way, own in seconds.items()}
    return Life(runs, {way: each.median for way, each in timings.items()}, team)


def lives(
    report: Report, cases: dict[str, Callable[[], Any]], one: str, both: str, count: int
) -> None:
    context = cl.Context([lab.devices(one)[0].handle])  # Intel's queues do not keep it alive
    queue, found = cl.CommandQueue(context), {}
    for devices in (one, both):  # what a process pays once is the section `script`'s
        lab.run(lab.workload("fill", "1Mi"), devices=devices)
    finish_background()
    for name, make in cases.items():
        try:
            found[name] = life = _life(Case(*make()), queue, one, both, count)
        except lab.LabError as error:
            report.say(f"{name} FAILED: {error}")
            continue
        report.say(f"{name}: " + "; ".join(_told(life)))
    report.say(f"{len(found)} of {len(cases)} kernels gave the right result in every run.")
    _targets(report, found)


def _told(life: Life) -> Iterator[str]:
    def ms(seconds: list[float]) -> str:
        return " ".join(f"{1e3 * each:.{0 if each > 0.1 else 1}f}" for each in seconds)

    yield from (f"{way} {ms(own)}" for way, own in life.runs.items())
    yield f"warm {ms(list(life.warm.values()))} ms, on {life.team}"


def _targets(report: Report, found: dict[str, Life]) -> None:
    def both(what: str, figure: Callable[[Life], float], limit: float, of: str = "worst") -> None:
        figures = {name: figure(life) for name, life in found.items()}
        worst, over = (
            max(figures, key=figures.__getitem__),
            sum(f > limit for f in figures.values()),
        )
        middle = median(figures.values())
        told = f"{what} (median {middle:.2f}; worst {figures[worst]:.2f}, {worst}; {over} over)"
        report.target(told, figures[worst] if of == "worst" else middle, "≤", limit)

    def ratio(ours: float, theirs: float, within: float) -> float:
        return ours / theirs if ours - theirs > within else min(ours / theirs, 1)

    def worst_run(life: Life) -> float:
        return max(
            ratio(b, a, 1e-3) for a, b in zip(life.runs["one"], life.runs["both"], strict=True)
        )

    both(
        "very first: one ÷ plain",
        lambda each: each.first("one") / each.first("plain"),
        1.3,
        "median",
    )
    both("very first: one − plain, s", lambda each: each.first("one") - each.first("plain"), 0.5)
    both(
        "very first: both ÷ one", lambda each: each.first("both") / each.first("one"), 1.1, "median"
    )
    both("worst of 30 runs: both ÷ one", worst_run, 1.2)
    both(
        "sum of 30 runs: both ÷ one",
        lambda each: sum(each.runs["both"]) / sum(each.runs["one"]),
        1.05,
    )
    both("warm: one ÷ plain", lambda each: ratio(each.warm["one"], each.warm["plain"], 50e-6), 1.05)
    both("warm: both ÷ one", lambda each: ratio(each.warm["both"], each.warm["one"], 50e-6), 1.05)
