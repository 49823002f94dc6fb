"""Placing a kernel under each device's roofs."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from lab.analysis.findings.inside import explain_kernels
from lab.binding.counting import count_operations
from lab.devices import selectors
from lab.devices.discovery import Device
from lab.devices.guard import Activity
from lab.engine.run import plan_for, prepare
from lab.experiments import limits
from lab.experiments.bench import Bench
from lab.experiments.measuring import Budget, Candidate, LoadWatch, measure
from lab.experiments.sweeping.evaluator import plan_under
from lab.jobs.job import Job
from lab.jobs.scratch import Scratch
from lab.jobs.work import at_step
from lab.records import progress
from lab.records.counts import Placed
from lab.records.errors import LabError
from lab.records.finding import Findings
from lab.records.trace import distinct_labels
from lab.records.units import format_seconds, is_number
from lab.results.display import Shown
from lab.results.lines import lines_of
from lab.results.sweep import Sweep

_BUDGET = Budget(0.3, fewest=3, most=15)
_MOST_IN_A_TITLE = 3


class Roofline(Shown):
    """Kernels under their devices' roofs. `caveats` say why the figures may be too low."""

    def __init__(self, placed: Sequence[Placed], caveats: Sequence[str] = ()) -> None:
        self._placed, self.caveats = list(placed), tuple(caveats)
        self._has_several_jobs = len({each.job for each in placed}) > 1

    @property
    def table(self) -> pd.DataFrame:
        """A row for each device, and for each job if there are several."""
        rows = [
            {
                "job": each.job,
                "device": each.device,
                "seconds": each.seconds,
                "flops": (
                    flops := float("nan") if each.counts.flops is None else each.counts.flops
                ),
                "bytes": each.counts.bytes,
                "bound": each.bound,
                "fraction": float("nan") if each.bound == "unknown" else each.fraction,
                "GFLOP/s": flops / each.seconds / 1e9,
                "GB/s": each.counts.bytes / each.seconds / 1e9,
                "roof GFLOP/s": each.roofs.flops / 1e9,
                "roof GB/s": each.roofs.memory / 1e9,
                "sampled": each.counts.is_sampled,
                "local_size": each.counts.local_size,
                **each.resources._asdict(),
                "integer": each.counts.integer,
                "special": each.counts.special,
                "roof integer G/s": _if_measured(each.roofs.integer) / 1e9,
                "roof special G/s": _if_measured(each.roofs.special) / 1e9,
            }
            for each in self._placed
        ]
        return pd.DataFrame(rows)

    @property
    def lines(self) -> pd.DataFrame:
        """A row for each line of source that does work. It shows as annotated source."""
        return lines_of(self._placed)

    @property
    def headline(self) -> str:
        def part(each: Placed) -> str:
            who = f"{each.job} on {each.device}"
            if each.bound == "unknown":
                return f"{who} does an unknown number of operations"
            return f"{who} is at {each.fraction:.0%} of its {each.bound} roof"

        return "; ".join(map(part, self._placed))

    def explain(self) -> Findings:
        """How near each kernel is to its roof, and what holds it below, with the source's line."""
        found = explain_kernels(self._placed, self._has_several_jobs)
        return Findings(found, [*self.caveats, *found.caveats], "")

    def plot(self, *others: "Roofline | Sweep", ax: Any = None) -> Any:
        """Draw it, with other rooflines' kernels or a sweep's points. Returns the axes."""
        return self._draw(others, ax, managed=True)

    def figure(self) -> Any:
        return self._draw((), None, managed=False).figure

    def _draw(self, others: Sequence["Roofline | Sweep"], ax: Any, managed: bool) -> Any:
        from lab.charts.limits import draw_roofline

        placed, points = list(self._placed), []
        for other in others:
            if isinstance(other, Roofline):
                placed += other._placed
            elif isinstance(other, Sweep) and "GFLOP/s" in (table := other.table):
                points.append(table.loc[table.status == "ok", ["GB/s", "GFLOP/s"]].dropna())
            else:
                raise LabError(
                    "A roofline can show other rooflines, and sweeps with objective='kernel' whose "
                    "operations are known."
                )
        title = Roofline(placed).headline
        if len(placed) > _MOST_IN_A_TITLE:
            known = [each for each in placed if each.bound != "unknown"] or placed
            lowest = Roofline([min(known, key=lambda each: each.fraction)])
            title = f"{lowest.headline}, the lowest of these {len(placed)}"
        return draw_roofline(placed, points, title, ax, managed)

    def __repr__(self) -> str:
        table = self.table[["job", "device", "seconds", "bound", "fraction", "GFLOP/s", "GB/s"]]
        formats = {"seconds": format_seconds, "fraction": "{:.0%}".format}
        text = table.to_string(index=False, formatters=formats, float_format="{:.3g}".format)
        return "\n".join([self.headline, *self.caveats, "", text])


@progress.shown("roofline")
def roofline(
    job: Job | Sequence[Job] | Mapping[str, Job],
    devices: object = "all",
    flops: float | None = None,
) -> Roofline:
    """Time a job's kernel on each device by itself, and hold it against what that device can do.

    job: a job, or several in a list, or in a dict by their names.
    flops: the floating-point operations of one launch, in place of the lab's own count.
    """
    if not (flops is None or (is_number(flops) and flops >= 0)):
        raise LabError(f"flops={flops!r} must be a number of operations, 0 or more.")
    chosen, watch = selectors.devices("all" if devices is None else devices), LoadWatch()
    placed = [
        _placed(name, each, label, device, flops)
        for name, each in _by_name(job).items()
        for label, device in zip(chosen.labels, chosen, strict=True)
    ]
    return Roofline(placed, list(watch.caveats()))


def _if_measured(roof: float) -> float:
    return roof if roof < float("inf") else float("nan")


def _by_name(given: Any) -> dict[str, Job]:
    jobs = list(given.values()) if isinstance(given, Mapping) else given
    jobs = jobs if isinstance(jobs, list | tuple) else [jobs]
    if not jobs or not all(isinstance(each, Job) for each in jobs):
        raise LabError(
            "A roofline takes a lab.Job, or a list or dict of them. Of a chain, give .jobs."
        )
    if isinstance(given, Mapping):
        return dict(zip(map(str, given), jobs, strict=True))
    return dict(zip(distinct_labels([each.kernel.title for each in jobs]), jobs, strict=True))


def _placed(name: str, job: Job, label: str, device: Device, flops: float | None) -> Placed:
    progress.tell(f"counting what {name} does")
    job = Scratch(at_step(job, 0), as_arrays=True).work
    binding = prepare(job, plan_for(job, {"devices": device}))
    counts = count_operations(binding)
    if flops is not None:
        doubles = flops * counts.doubles / counts.flops if counts.flops else 0
        counts = counts._replace(flops=float(flops), doubles=doubles, is_sampled=False, doubt="")
    bench, plan = Bench(job), plan_under(job, {"devices": device}, "kernel")
    kernel = Candidate(f"{name} on {label}", lambda: bench.run(plan).kernel_seconds)
    measure([kernel], _BUDGET)
    progress.tell(f"measuring the roofs of {label}")
    with Activity():
        roofs, seconds = limits.roofs(device, counts), max(min(kernel.samples), 1e-9)
    units = device.compute_units
    return Placed(name, label, device.kind, units, seconds, counts, roofs, binding.resources())
