"""Chains on two devices: against the best device, the best fixed share, and hand-written code."""

from functools import partial

import numpy as np
import pyopencl as cl

import lab
from benchmarks.contestants import first_run, warm, with_release
from benchmarks.handwritten import Call
from benchmarks.race import Contestant, KnownAnswer, fastest, race
from benchmarks.report import Report
from lab.devices.quirks import quiet_compiler

# An item's cost rises along the range, so the even split leaves one device idle.
_UNEVEN = """kernel void uneven(global uint *x, uint items) {
    uint i = get_global_id(0), value = x[i];
    for (uint k = 0; k < 400 * i / items; k++) value = (value ^ (value >> 7)) * 2654435761u + k;
    x[i] = value;
}"""


def solvers(report: Report) -> None:
    if any(device.kind == "gpu" for device in lab.devices()):
        for name, n in (("stencil", "64Mi"), ("jacobi", "16Mi")):
            _against_the_best_device(report, name, n)
    _uneven(report)
    _halos(report)


def _against_the_best_device(report: Report, name: str, n: str) -> None:
    chain = lab.workload(name, n)
    result = next(arg.array for arg in chain.jobs[0].args if getattr(arg, "halo", 0))
    track = KnownAnswer.of(chain, result, "gpu")
    pairs = ("gpu", "cpu+gpu")
    runners = {each: first_run(chain, track, devices=each) for each in pairs}
    report.times(f"{name} {n}, a new chain's first run", race(runners, rounds=5))
    runners = {each: warm(chain, track, devices=each) for each in ("cpu", *pairs)}
    timings = race(runners, rounds=15)
    report.times(f"{name} {n}", timings)
    best = min(timings[each].median for each in ("cpu", "gpu"))
    report.target(f"{name}: auto ÷ best device", timings["cpu+gpu"].median / best, "≤", 1.05)


def _uneven(report: Report) -> None:
    x = np.arange(2**13 * lab.devices("cpu")[0].compute_units, dtype=np.uint32)
    job = lab.Job(lab.Kernel(_UNEVEN), x.size, [lab.InOut(x, rows=1), x.size], 64)
    track = KnownAnswer.of(chain := lab.Chain([job], 40), x, "cpu")
    fixed = partial(warm, chain, track, devices="cpu/2")
    share = fastest([0.7, 0.66, 0.68, 0.72, 0.74, 0.5], lambda share: fixed(share=share).call)
    runners = {"best share": fixed(share=share), "even": fixed(share=0.5), "auto": fixed()}
    timings = race(runners, rounds=15, patience=4)
    report.times("an uneven chain, cpu/2", timings)
    ratio = timings["auto"].median / timings["best share"].median
    report.target("uneven chain: auto ÷ best fixed share", ratio, "≤", 1.05)


def _halos(report: Report) -> None:
    chain = lab.Chain(lab.workload("stencil", 256**2).jobs, 50)
    track = KnownAnswer.of(chain, chain.jobs[0].args[0].array, "cpu")
    runners = {
        "by hand": Contestant(_linked_by_events(chain), track),
        "lab": with_release(warm(chain, track, devices="cpu/2", share=0.5, transfer="copy")),
    }
    timings = race(runners, rounds=41)
    report.times("100 steps of a 256² stencil with halo copies, cpu/2", timings)
    report.target(
        "halos: lab ÷ by hand", timings["lab"].median / timings["by hand"].median, "≤", 1.3
    )


def _linked_by_events(chain: lab.Chain) -> Call:
    """Each half has plates of its own, and copies its neighbour's edge once that is computed."""
    plates = [arg.array for arg in chain.jobs[0].args[:2]]
    side, row = len(plates[0]), plates[0].strides[0]
    half = side // 2
    context = cl.Context(halves := [device.handle for device in lab.devices("cpu/2")])
    queues = [cl.CommandQueue(context, device) for device in halves]
    held = [[cl.Buffer(context, 0, plate.nbytes) for plate in plates] for _ in queues]
    kernels = []
    for number, own in enumerate(held):
        with quiet_compiler():  # PoCL cannot launch one program on two sub-devices at once
            program = cl.Program(context, chain.jobs[0].kernel.source)
            program.build(f"-DHALF={number}", cache_dir=False)
        kernels.append([cl.Kernel(program, "stencil") for _ in own])
        for kernel, memories in zip(kernels[-1], (own, own[::-1]), strict=True):
            kernel.set_args(*memories, np.int32(side))
    halos = [
        {"byte_count": row, "src_offset": at * row, "dst_offset": at * row}
        for at in (half, half - 1)
    ]

    def call(local: tuple[int, int] | None) -> None:
        events = []
        for queue, own, first in zip(queues, held, (0, half - 1), strict=True):
            rows = plates[0][first : first + half + 1]
            events.append(
                cl.enqueue_copy(queue, own[0], rows, dst_offset=first * row, is_blocking=False)
            )
        for step in range(2 * chain.repeat):
            source, target = step % 2, 1 - step % 2
            done = [
                cl.enqueue_nd_range_kernel(
                    queues[d], kernels[d][source], (side, half), local, (0, d * half)
                )
                for d in (0, 1)
            ]
            for d in (0, 1):
                ends = held[d][target], held[1 - d][target]
                cl.enqueue_copy(queues[d], *ends, wait_for=[done[1 - d]], **halos[d])
                queues[d].flush()
        for d in (0, 1):
            for plate, memory in zip(plates, held[d], strict=True):
                rows, at = plate[d * half : (d + 1) * half], d * half * row
                events.append(
                    cl.enqueue_copy(queues[d], rows, memory, src_offset=at, is_blocking=False)
                )
        cl.wait_for_events(events)

    return partial(
        call, fastest([None, (256, 1), (256, 8), (32, 8)], lambda local: partial(call, local))
    )
