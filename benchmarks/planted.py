"""Each cause, planted: is it ranked first, and does its fix save what was predicted?"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from statistics import median
from time import sleep, time_ns
from typing import Any

import numpy as np
import pyopencl as cl

import lab
from benchmarks.report import Report
from lab.experiments.warmup import warm_run

_TRIES = 7
_SPIN = """kernel void spin(global uint *x, uint steps) {
    uint value = x[get_global_id(0)];
    for (uint k = 0; k < steps; k++) value = (value ^ (value >> 7)) * 2654435761u + k;
    x[get_global_id(0)] = value;
}"""
_SLOWER_ON_POCL = """#ifdef POCL_DEVICE_ADDRESS_BITS
#define SLOWER 1000
#else
#define SLOWER 1
#endif
"""
# The two devices' counters are neighbours, so they fight over one cache line, for much longer than
# the milliseconds that a system may take to move one of them to a core of its own.
_FIGHT = """kernel void fight(global int *x) {
    for (int k = 0; k < 10000000; k++) atomic_inc(&x[get_global_id(0)]);
}"""

Measured = lab.Timeline | lab.Comparison
Plant = tuple[Callable[[], Measured], Callable[[dict[str, Any]], float]]  # slow; seconds once fixed


def planted(report: Report, on_gpu: bool) -> None:
    for name, (slow, fixed) in _gpu_plants() if on_gpu else _plants():
        fix = next(iter(slow().explain()), lab.Finding("", 0, "")).fix
        misses, predicted, saved = [], [], []
        for _ in range(_TRIES):
            result = slow()
            findings = result.explain()
            if not findings or findings[0].cause != name.split(",")[0]:
                misses.append(findings)
            predicted.append(findings[0].seconds if findings else 0.0)
            saved.append(getattr(result, "run", result).wall - fixed(fix))
        guess, truth = median(predicted), median(saved)
        report.say(
            f"{name}: predicted {lab.format_seconds(guess)}, saved {lab.format_seconds(truth)}"
        )
        for findings in misses:
            report.say(repr(findings))
        report.target(f"{name}: ranked first, of {_TRIES}", _TRIES - len(misses), "≥", _TRIES)
        report.target(f"{name}: error of the prediction, %", 100 * abs(guess / truth - 1), "≤", 20)


def _plants() -> Iterator[tuple[str, Plant]]:
    cores = lab.devices("cpu")[0].compute_units
    spin, add = (
        _spin(2**17 * min(cores, 4), 1000),
        lab.workload("vector_add", 2**23 * min(cores, 4)),
    )
    halves = {"devices": "cpu/2", "share": 0.5}
    yield "build", _build(halves)
    yield "transfer", _planned(add, **halves, transfer="copy")
    # In groups of one it is not vectorised, so two threads of one core do not slow each other.
    unhurried = replace(_spin(2**12, 20_000), local_size=(1,))
    yield "imbalance", _planned(unhurried, devices="cpu/2", share=0.9)
    yield "launch", _planned(lab.workload("vector_add", "1Mi"), devices="cpu/2", chunks=1024)
    yield "hook", _planned(spin, **halves, chunks=8, depth=1, on_read=lambda chunk: sleep(0.02))
    yield "host", _planned(spin, devices="cpu/2", depth=1, policy=_slow_policy)
    # The lab does not follow an index through abs_diff, so only a declaration avoids the merge.
    hidden = add.kernel.source.replace("get_global_id(0)", "abs_diff(get_global_id(0), 0UL)")
    declared = replace(add, kernel=lab.Kernel(hidden))
    plain = replace(declared, args=[arg.array for arg in add.args])
    yield "merge", (_planned(plain, **halves)[0], _planned(declared, **halves)[1])
    fight = lab.Job(lab.Kernel(_FIGHT), 2, [lab.InOut(np.zeros(16, np.int32), rows=1)], 1)
    yield (
        "contention",
        (lambda: lab.compare(fight, repeats=3, **halves), _planned(fight, **halves)[1]),
    )
    yield from _captured(cores)
    if any(device.driver == "Intel" for device in lab.devices()):
        source = _SLOWER_ON_POCL + _SPIN.replace("k < steps", "k < steps * SLOWER")
        lopsided = lab.Job(lab.Kernel(source), 2**14, _spin(2**14, 50).args)
        yield "no-gain", _planned(lopsided, devices="pocl+intel", share=0.5)


def _gpu_plants() -> Iterator[tuple[str, Plant]]:
    """What two halves of a CPU cannot show."""
    add = lab.workload("vector_add", "64Mi")
    lab.probe("gpu")
    yield "no-overlap, all transfer", _planned(add, devices="gpu", chunks=1)
    yield "no-overlap, half kernel", _planned(_spin(2**26, 1000), devices="gpu", chunks=1)
    yield "no-overlap, short", _planned(_spin(2**23, 500), devices="gpu", chunks=1)
    yield "transfer, pageable", _planned(add, devices="gpu", transfer="copy", chunks=16)


def _spin(n: int, steps: int) -> lab.Job:
    return lab.Job(lab.Kernel(_SPIN), n, [lab.InOut(np.ones(n, np.uint32), rows=1), steps])


def _slow_policy(state: Any) -> float:
    sleep(0.02)
    return state.total / 8


def _planned(job: lab.Job, **plan: Any) -> Plant:
    def warm(keywords: dict[str, Any]) -> lab.Run:
        warm_run(job, lab.Plan.from_keywords(keywords), lambda: None)
        return lab.run(job, **keywords)

    return lambda: warm(plan), lambda fix: warm(plan | fix).wall


def _build(plan: dict[str, Any]) -> Plant:
    jobs, unseen = [], count(time_ns() % 10**9)  # a new source each time, for the driver's cache

    def first() -> lab.Run:
        kernel = lab.Kernel(_SPIN.replace("+ k", f"+ k + {next(unseen)}"))
        jobs.append(lab.Job(kernel, 4096, _spin(4096, 10).args))
        return lab.run(jobs[-1], **plan)

    return first, lambda fix: lab.run(jobs[-1], **plan | fix).wall


def _captured(cores: int) -> Iterator[tuple[str, Plant]]:
    """Plain pyopencl programs, each beside the version that follows the finding's advice."""
    host = np.ones(2**24, np.uint32)
    queues, kernels, memories = [], [], []
    for device in lab.devices("cpu/2"):
        context = cl.Context([device.handle])
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        queues.append(cl.CommandQueue(context, device.handle, profiling))
        kernels.append(cl.Program(context, _SPIN).build().spin)
        memories.append(cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=host))

    def launch(on: int, items: int, steps: int, memory: Any = None) -> cl.Event:
        return kernels[on](queues[on], (items,), (1,), memory or memories[on], np.uint32(steps))

    def setup(slow: bool) -> None:
        flags = cl.mem_flags.COPY_HOST_PTR
        launch(
            0, 2**16, 10, cl.Buffer(queues[0].context, flags, hostbuf=host) if slow else None
        ).wait()

    def roundtrip(slow: bool) -> None:
        for step in range(4):
            if slow and step:
                cl.enqueue_copy(queues[0], host, memories[0])
                cl.enqueue_copy(queues[0], memories[0], host)
            launch(0, 2**16, 10)
        queues[0].finish()

    def serialized(slow: bool) -> None:
        for on in (0, 1):
            launch(on, 2**10 * cores, 20_000)
            queues[on].finish() if slow else queues[on].flush()
        for queue in queues:
            queue.finish()

    def timeline(program: Callable[[bool], None], slow: bool) -> lab.Timeline:
        with lab.capture() as captured:
            program(slow)
        return captured.timeline

    for each in (setup, roundtrip, serialized):
        yield (
            each.__name__,
            (lambda p=each: timeline(p, True), lambda _, p=each: timeline(p, False).wall),
        )
