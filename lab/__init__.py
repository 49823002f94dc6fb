"""Splitlab: run any OpenCL kernel across a machine's devices, and see where the time went."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lab.experiments.compare import Comparison, compare
from lab.experiments.probe import probe
from lab.experiments.verify import verify
from lab.experiments.workloads import workload
from lab.magic import register as load_ipython_extension
from lab.records.errors import BuildError, LabError, RunError, RunTimeout, SplitError, WrongResult
from lab.records.finding import Finding
from lab.records.plan import Plan
from lab.records.units import format_seconds, format_size, parse_size
from lab.results.buffer import Buffer
from lab.results.capture import capture, span
from lab.results.diff import diff
from lab.results.run import Run, run
from lab.results.timeline import Timeline, load, recording
from lab.runtime.job import In, InOut, Job, Out
from lab.runtime.kernel import Kernel
from lab.runtime.selectors import devices
from lab.runtime.work import STEP, Chain, Step, Work

if TYPE_CHECKING:
    from lab.widgets import Explorer, Grid

__all__ = [
    "STEP",
    "Buffer",
    "BuildError",
    "Chain",
    "Comparison",
    "Finding",
    "In",
    "InOut",
    "Job",
    "Kernel",
    "LabError",
    "Out",
    "Plan",
    "Run",
    "RunError",
    "RunTimeout",
    "SplitError",
    "Step",
    "Timeline",
    "WrongResult",
    "capture",
    "compare",
    "devices",
    "diff",
    "explore",
    "format_seconds",
    "format_size",
    "load",
    "load_ipython_extension",
    "parse_size",
    "probe",
    "recording",
    "run",
    "span",
    "verify",
    "workload",
]  # fmt: skip

if _shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
    load_ipython_extension(_shell)


def explore(job: Work | Callable[..., Work], grid: "Grid | None" = None, **plan: Any) -> "Explorer":
    """A job under sliders, in a notebook. Moving one re-runs the job and redraws its Gantt chart.

    `grid` adds sliders: it maps names to lists, or to dicts of labelled values. A plan keyword
    goes to the plan; any other goes to `job`, which is then a function that makes a job.
    """
    try:
        from lab.widgets import Explorer
    except ModuleNotFoundError as error:
        raise LabError(f"lab.explore needs {error.name}, and a notebook to show in.") from error
    return Explorer(job, grid, plan)
