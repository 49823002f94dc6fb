"""Results with fixed timings and awkward names, whose charts are hard to fit."""

from dataclasses import replace
from itertools import product

import pandas as pd
from timelines import span, trace

import lab
from lab.experiments.compare import Comparison
from lab.experiments.probe import Probe
from lab.records.points import Point

NAME = r"<b>$\oops$"


def sweep_of(labels, seconds):
    points = zip(labels, seconds, strict=True)
    return lab.Sweep([Point(own, samples=[s, 1.01 * s, 1.02 * s], done=True) for own, s in points])


def grid(**values):
    labels = [dict(zip(values, each, strict=True)) for each in product(*values.values())]
    return sweep_of(labels, [1e-3 * (1 + n * 7 % 11 + n / 9) for n in range(len(labels))])


def listed():
    """The last point is the best."""
    labels = [
        {"TILE": 2**n, "local_size": f"({2**n}, 4)", "transfer": "zero-copy", "policy": "guided"}
        for n in range(6)
    ]
    return sweep_of(labels, [6, 5, 4, 3, 2, 1])


def effects():
    sizes = [f"({2**n}, {2**m})" for n in (4, 7) for m in (0, 2, 4)]
    return grid(chunks=range(1000, 1030), local_size=sizes, transfer=["zero-copy", NAME])


def failing():
    wrong = Point({"x": 2}, status="wrong", message=f"{NAME} is 1 off.")
    return lab.Sweep([Point({"x": 1}, samples=[1.0]), wrong])


def kernels():
    names = [NAME, "a_kernel_with_quite_a_long_name", "third"]
    spans = [
        span(0, "kernel", n, n + 0.9, name=name, lane=f"the queue that was made at solver.py:{n}")
        for n, name in enumerate(names)
    ]
    return lab.Timeline(replace(trace(3, spans, 1), notes=(f"a note on {NAME}",)))


def bursts():
    spans = [span(0, "upload", 5 * n, 5 * n + 1e-3 * (1 + n % 3), size=2**20) for n in range(20)]
    return lab.Timeline(trace(96, spans, 1))


def comparison():
    return Comparison([[lab.recording(n)] * 3 for n in ("naive-cpu", "naive-gpu", "naive")], False)


def probe():
    made = Probe.__new__(Probe)
    paths = product(["cpu", "gpu"], ["pageable", "staged", "pinned"], ["upload", "download"])
    rows = [(*path, 4**n, n * (1 + k)) for k, path in enumerate(paths) for n in range(5, 15)]
    made.transfers = pd.DataFrame(rows, columns=["device", "path", "direction", "bytes", "GB/s"])
    made.table = pd.DataFrame({"link (GB/s)": [12.34, 55.0]}, index=["cpu", "gpu"])
    made.caveats = ("The machine was busy.",)
    return made


RESULTS = {
    "recording": lambda: lab.recording("naive"),
    "kernels": kernels,
    "bursts": bursts,
    "comparison": comparison,
    "diff": lambda: lab.diff(lab.recording("naive"), lab.recording("repaired")),
    "probe": probe,
    "listed": listed,
    "crowded": lambda: grid(a=[1, 2, 4, 8], b=[8, 16, 32, 64], c=["x", "y"], d=[0, 1]),
    "failing": failing,
    "lines": lambda: grid(n=[f"{2**n}Ki" for n in range(14)], policy=["static", "dynamic"]),
    "categories": lambda: grid(policy=[f"a policy of mine, number {n}" for n in range(7)]),
}
PLOTS = {
    "effects": lambda: effects().plot_effects(),
    "breakdown": lambda: lab.recording("naive").plot_breakdown(),
    "heatmap": lambda: effects().heatmap("local_size", "chunks"),
    "wide heatmap": lambda: effects().heatmap("chunks", "transfer"),
}
