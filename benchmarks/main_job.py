"""The vector add of 200 Mi int32 on a CPU and a GPU."""

from itertools import pairwise
from pathlib import Path

import lab
from benchmarks import contestants
from benchmarks.handwritten import Host
from benchmarks.race import Contestant, Track, race
from benchmarks.report import Report
from lab.experiments.bench import warm_run
from lab.jobs.scratch import Scratch

_PAID_ONCE = ("build", "alloc", "stage")
SIZE = "200Mi"
NAIVE = {"share": 0.5, "transfer": "copy", "depth": 1}


def add(report: Report) -> None:
    cpu, gpu = pair = lab.devices("pair")
    track = Track.of(lab.workload("vector_add", SIZE), gpu)
    report.say(lab.verify(track.job, devices=pair))
    pageable, by_hand = track.apart(), track.apart()
    on_cpu, on_gpu = Host(track.job, cpu.handle), Host(by_hand.job, gpu.handle)
    timings = race(
        {
            "textbook": contestants.textbook(pageable, gpu),
            **contestants.libraries("vector_add", pageable, "cpu", "gpu"),
            "lab, gpu, first run": contestants.first_run(pageable.job, pageable, devices=gpu),
            "duplex floor": Contestant(on_gpu.duplex_floor(), None),
            "by hand, gpu": contestants.by_hand(by_hand, on_gpu, gpu),
            "lab, gpu": contestants.splitlab(track, devices=gpu),
            "by hand, cpu": contestants.by_hand(track, on_cpu, cpu),
            "lab, cpu": contestants.splitlab(track, devices=cpu),
            "lab, both": contestants.splitlab(track, devices=pair),
        },
        rounds=25,
    )
    on_gpu.unpin()
    report.times(f"vector_add {SIZE}", timings)
    time = {name: timing.median for name, timing in timings.items()}
    for device, limit in (("gpu", 1.10), ("cpu", 1.05)):
        ratio = time[f"lab, {device}"] / time[f"by hand, {device}"]
        report.target(f"add: {device} ÷ by hand", ratio, "≤", limit)
    report.target("add: gpu ÷ duplex floor", time["lab, gpu"] / time["duplex floor"], "≤", 1.02)
    if "CuPy" in time:
        report.target("add: CuPy ÷ gpu", time["CuPy"] / time["lab, gpu"], "≥", 7)
        report.target("add: CuPy ÷ first run", time["CuPy"] / time["lab, gpu, first run"], "≥", 2.5)
    alone = min(time["lab, cpu"], time["lab, gpu"])
    report.target("add: best device ÷ both", alone / time["lab, both"], "≥", 1.15)
    if "numba" in time:
        report.target("add: numba ÷ both", time["numba"] / time["lab, both"], ">", 1)

    run = timings["lab, both"].typical
    report.say(repr(run))
    report.target("add: both busy, % of wall", 100 * run.overlap / run.wall, ">", 0)
    report.target("add: `other`, % of wall", 100 * run.breakdown().other.max() / run.wall, "<", 1)
    error = sum(device.clock_error or 0 for device in run.devices)
    report.target("add: error between the clocks, µs", error * 1e6, "≤", 50)


def record(report: Report, folder: Path) -> None:
    """Verify the job on each device and both, then save the timelines that the notebook shows."""
    job = lab.workload("vector_add", SIZE)
    for devices in ("cpu", "gpu", "cpu+gpu"):
        report.say(lab.verify(job, devices=devices))
    track = Track.of(job, lab.devices("gpu")[0])
    plans = {f"naive-{each}": NAIVE | {"devices": each, "share": 1} for each in ("cpu", "gpu")}
    plans |= {"naive": NAIVE | {"devices": "cpu+gpu"}, "repaired-cpu": {"devices": "cpu"}}
    runners = {name: contestants.splitlab(track.apart(), **plan) for name, plan in plans.items()}
    timings = race(runners, rounds=9)
    report.times(f"vector_add {SIZE}", timings)
    for name, timing in timings.items():
        timing.typical.save(folder / f"{name}.json")
    report.say(repr(split := _typical_split(job)))
    split.save(folder / "repaired.json")


def _typical_split(job: lab.Job) -> lab.Run:
    """The median of auto's warm runs on both devices. On some hosts it later drops the GPU."""
    splits = []
    for _ in range(3):  # each new job has auto try both devices again
        scratch = Scratch(job)
        warm_run(scratch.work, lab.Plan(devices="gpu"), scratch.restore)  # which pins the arrays
        runs = [lab.run(scratch.work, devices="cpu+gpu") for _ in range(25)]
        for before, run in pairwise(runs):  # after a trial of one device, a run must set up anew
            are_split = before.chunks.device.nunique() == run.chunks.device.nunique() == 2
            if are_split and not run.spans.kind.isin(_PAID_ONCE).any():
                splits.append(run)
    return sorted(splits, key=lambda run: run.wall)[len(splits) // 2]
