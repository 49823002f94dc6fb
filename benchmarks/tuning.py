"""The tuner beside Kernel Tuner, on a tiled matrix product. It needs `pip install kernel-tuner`."""

import random
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyopencl as cl

import lab
from benchmarks import memory
from benchmarks.report import Report
from lab.experiments.measuring import Budget
from lab.experiments.sweeping.search import Search, search_among
from lab.experiments.sweeping.transports import Effort
from lab.records.points import Point

Values = tuple[int, ...]

_SOURCE = Path(__file__).with_name("tiled_gemm.cl").read_text(encoding="utf-8")
_SPACE = {
    "GROUP_X": [8, 16, 32, 64],
    "GROUP_Y": [2, 4, 8, 16],
    "ITEM_X": [1, 2, 4, 8],
    "ITEM_Y": [1, 2, 4, 8],
    "DEPTH": [8, 16, 32],
    "PAD": [0, 1],
}
_LIMITS = [
    "32 <= GROUP_X * GROUP_Y <= 256",
    "GROUP_X * ITEM_X <= 256",
    "(GROUP_Y * ITEM_Y * (DEPTH + PAD) + DEPTH * GROUP_X * ITEM_X) * 4 <= 32768",
]
_STRATEGIES = ("bayes_opt", "genetic_algorithm", "simulated_annealing")
_SEEDS = 10
_RTOL = 1e-4


def against_kernel_tuner(report: Report, devices: str, cache: Path | None) -> None:
    """`cache` keeps Kernel Tuner's exhaustive measurement, which every search then replays."""
    gemm = _Gemm(lab.devices(devices)[-1])
    with TemporaryDirectory() as folder:
        cache = cache or Path(folder, "exhaustive.json")
        seconds = _by_values(gemm.tune(_SOURCE, _LIMITS, cache=str(cache)))
        trials, best = len(seconds) // 10, min(seconds.values())
        report.say(f"{len(seconds)} points; the best takes {lab.format_seconds(best)}.")
        found = {"lab": [_replayed(seconds, trials, seed) for seed in range(_SEEDS)]}
        for strategy in _STRATEGIES:
            found[strategy] = [gemm.replay(cache, strategy, trials, s) for s in range(_SEEDS)]
    ratios = {name: median(own) / best for name, own in found.items()}
    for name, own in found.items():
        report.say(f"{name}: {' '.join(f'{each / best:.3f}' for each in sorted(own))}")
    report.target(
        f"best of {trials} trials ÷ exhaustive best", ours := ratios.pop("lab"), "≤", 1.05
    )
    report.target("the same ÷ Kernel Tuner's best strategy", ours / min(ratios.values()), "≤", 1)

    chosen, walls = random.Random(0).sample(sorted(seconds), trials), {}
    for name, tuner in [("lab", gemm.by_lab), ("Kernel Tuner", gemm.by_kernel_tuner)] * 2:
        start = time.perf_counter()
        tuner(_SOURCE.replace("{{0}}", f"{{{{0 * {time.time_ns()}}}}}"), chosen)  # in no cache
        walls.setdefault(name, []).append((time.perf_counter() - start) / len(chosen))
    ours, theirs = map(median, walls.values())
    report.say(f"A point takes {ours:.3f} s, against Kernel Tuner's {theirs:.3f} s.")
    report.target("wall time for a point ÷ Kernel Tuner's", ours / theirs, "≤", 1)


def sweep_memory(report: Report) -> None:
    few, many = (memory.peak_megabytes(partial(_jobs_of_32_mib, count)) for count in (3, 30))
    report.say(f"A sweep of 3 jobs of 32 MiB adds {few:.0f} MB, and one of 30 adds {many:.0f} MB.")
    report.target("a sweep's peak memory at 10× the points", many / few, "≤", 1.5)


class _Gemm:
    def __init__(self, device: lab.Device) -> None:
        self._device, self._n = device, 2048 if device.kind == "gpu" else 256
        self._a, self._b = np.random.default_rng(0).random((2, self._n, self._n), np.float32)
        self._c = self._a @ self._b

    def tune(self, source: str, limits: Any, **keywords: Any) -> list[dict[str, Any]]:
        import kernel_tuner

        handle = self._device.handle
        with warnings.catch_warnings(action="ignore"):
            results, _ = kernel_tuner.tune_kernel(
                "tiled_gemm", source, (self._n, self._n), self._arguments(), _SPACE,
                block_size_names=["GROUP_X", "GROUP_Y"], restrictions=limits,
                grid_div_x=["GROUP_X", "ITEM_X"], grid_div_y=["GROUP_Y", "ITEM_Y"],
                answer=[None, None, self._c, None], atol=_RTOL * self._n / 4,
                platform=cl.get_platforms().index(handle.platform),
                device=handle.platform.get_devices().index(handle),
                lang="OpenCL", quiet=True, **keywords,
            )  # fmt: skip
        return results

    def replay(self, cache: Path, strategy: str, trials: int, seed: int) -> float:
        random.seed(seed)
        np.random.seed(seed)
        options = {"strategy": strategy, "strategy_options": {"max_fevals": trials}}
        results = self.tune(_SOURCE, _LIMITS, cache=str(cache), simulation_mode=True, **options)
        return min(list(_by_values(results).values())[:trials])

    def by_kernel_tuner(self, source: str, points: Sequence[Values]) -> None:
        wanted = f"({', '.join(_SPACE)}) in {tuple(points)}"
        assert len(_by_values(self.tune(source, [wanted]))) == len(points)

    def by_lab(self, source: str, points: Sequence[Values]) -> None:
        def reference(a: Any, b: Any, c: Any, n: int) -> None:
            c[:] = self._c

        n, grid = self._n, []
        for values in points:
            group_x, group_y, item_x, item_y, *_ = values
            sizes = {"local_size": (group_x, group_y), "global_size": (n // item_x, n // item_y)}
            grid.append({f"-D{k}": v for k, v in zip(_SPACE, values, strict=True)} | sizes)
        job = lab.Job(lab.Kernel(source), (n, n), self._arguments(), reference=reference)
        keywords = {"objective": "kernel", "devices": self._device, "progress": False}
        assert (lab.sweep(job, grid, trials=len(grid), **keywords).table.status == "ok").all()

    def _arguments(self) -> list[Any]:
        return [self._a, self._b, np.zeros_like(self._c), np.int32(self._n)]


def _by_values(results: Sequence[dict[str, Any]]) -> dict[Values, float]:
    timed = (each for each in results if isinstance(each.get("time"), float))
    return {tuple(each[name] for name in _SPACE): each["time"] / 1000 for each in timed}


def _replayed(seconds: dict[Values, float], trials: int, seed: int) -> float:
    """The lab's search, with each measurement looked up."""
    times = list(seconds.values())
    points = [Point(dict(zip(_SPACE, values, strict=True))) for values in seconds]

    def measure(indices: Sequence[int], effort: Effort, together: bool) -> None:
        for index in indices:
            points[index].samples = [times[index]]

    search = Search([point.labels for point in points], seed)
    search_among(search, measure, points, trials, Effort(Budget(0, repeats=1), seed))
    return min(point.samples[0] for point in points if point.samples)


def _jobs_of_32_mib(count: int) -> Callable[[], object]:
    def make(extra: int) -> Any:
        return lab.workload("vector_add", 2**22 + 1024 * extra)

    def run() -> None:
        result = lab.sweep(make, {"extra": range(count)}, 2, devices="cpu", progress=False)
        assert (result.table.status == "ok").all()

    # A source that no cache has, so that the compilers are loaded before the memory is measured.
    source = f"kernel void k(global long *x) {{ x[get_global_id(0)] = {time.time_ns()}; }}"
    lab.verify(lab.Job(lab.Kernel(source), 1024, [np.zeros(1024, np.int64)]), devices="cpu")
    return run
