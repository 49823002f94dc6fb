"""What the lab itself costs: on a tiny job, as jobs grow, and in memory."""

from collections.abc import Callable

import lab
from benchmarks import contestants, memory
from benchmarks.handwritten import Host
from benchmarks.race import Contestant, Track, race
from benchmarks.report import Report


def tiny(report: Report) -> None:
    for device in lab.devices("all"):
        track = Track.of(lab.workload("vector_add", 1024), device)
        host = Host(track.job, device.handle)
        ways = {"copy": host.serial()}
        if device.shares_host_memory:
            ways["zero-copy"] = host.zero_copy(host.local_sizes()[0])
        for transfer, call in ways.items():
            runners = {
                "by hand": Contestant(call, track),
                "lab": contestants.splitlab(track, devices=device, transfer=transfer),
            }
            timings = race(runners, rounds=2000)
            title = f"1,024 items, {device.kind}, {transfer}"
            report.times(title, timings)
            ratio = timings["lab"].median / timings["by hand"].median
            report.target(f"{title}: lab ÷ by hand", ratio, "≤", 3)


def one_more_chunk(report: Report) -> None:
    (gpu,), few, many = lab.devices("gpu")[:1], 16, 1024
    track = Track.of(lab.workload("vector_add", "4Mi"), gpu)
    host, runners = Host(track.job, gpu.handle, is_profiled=True), {}
    for chunks in (few, many):
        runners[f"by hand, {chunks}"] = Contestant(host.pipelined((256,), chunks), track)
        runners[f"lab, {chunks}"] = contestants.with_release(
            contestants.splitlab(track.apart(), devices=gpu, chunks=chunks)
        )
    timings = race(runners, rounds=21)
    host.unpin()
    report.times("4Mi add in chunks, profiling on", timings)
    ours, theirs = (
        (timings[f"{who}, {many}"].median - timings[f"{who}, {few}"].median) / (many - few)
        for who in ("lab", "by hand")
    )
    report.say(f"One more chunk: {lab.format_seconds(ours)}; by hand {lab.format_seconds(theirs)}.")
    report.target("one more chunk: lab ÷ by hand", ours / theirs, "≤", 1.3)


def scaling(report: Report) -> None:
    device = lab.devices("pair")[-1]
    small, large = (Track.of(lab.workload("vector_add", n), device) for n in ("20Mi", "200Mi"))
    pairs = {
        "items": {"20Mi": (small, {}), "200Mi": (large, {})},
        "chunks": {f"{chunks} chunks": (small, {"chunks": chunks}) for chunks in (400, 4000)},
    }
    for what, pair in pairs.items():
        runners = {
            name: contestants.splitlab(track, devices="pair", **plan)
            for name, (track, plan) in pair.items()
        }
        few, many = (timings := race(runners, rounds=11)).values()
        report.times(f"10× the {what}", timings)
        report.target(f"10× the {what}: time ×", many.median / few.median, "≤", 11)
    del small, large, pairs, runners

    if memory.STATUS.exists():
        megabytes = memory.peak_megabytes(_five_large_runs)
        report.target("200Mi add: MB of host memory beyond the arrays", megabytes, "<", 256)


def _five_large_runs() -> Callable[[], object]:
    lab.run(lab.workload("vector_add", 1024), devices="pair", share=0.5)  # loads the drivers
    job = lab.workload("vector_add", "200Mi")
    return lambda: [lab.run(job, devices="pair") for _ in range(5)]
