"""Splitlab: run any OpenCL kernel across a machine's devices, and see where the time went."""

import sys
from typing import TYPE_CHECKING, Unpack, overload

from lab.compiler.kernel import Kernel
from lab.devices.discovery import Device
from lab.devices.selectors import devices
from lab.engine.policies import State
from lab.experiments.advise import advise
from lab.experiments.compare import Comparison, compare
from lab.experiments.keeping import keep
from lab.experiments.probe import probe
from lab.experiments.roofline import Roofline, roofline
from lab.experiments.sweeping.grid import Grid, Maker
from lab.experiments.sweeping.sweep import sweep
from lab.experiments.verifying.verify import verify
from lab.experiments.workloads import workload
from lab.jobs.job import In, InOut, Job, Out
from lab.jobs.work import STEP, Chain, Step, Until
from lab.magic import register as load_ipython_extension
from lab.records.errors import BuildError, LabError, RunError, RunTimeout, SplitError, WrongResult
from lab.records.finding import Finding
from lab.records.plan import Plan, PlanKeywords, takes_a_plan
from lab.records.trace import Chunk
from lab.records.units import format_seconds, format_size, parse_size
from lab.results.buffer import Buffer
from lab.results.capture import Capture, capture, span
from lab.results.diff import diff
from lab.results.loading import load
from lab.results.run import Run, run
from lab.results.speedup import speedup
from lab.results.sweep import Sweep
from lab.results.timeline import Timeline, recording

if TYPE_CHECKING:
    from lab.widgets.explorer import Explorer
    from lab.widgets.views import GanttView, SweepView

__all__ = [
    "STEP",
    "Buffer",
    "BuildError",
    "Capture",
    "Chain",
    "Chunk",
    "Comparison",
    "Device",
    "Finding",
    "In",
    "InOut",
    "Job",
    "Kernel",
    "LabError",
    "Out",
    "Plan",
    "Roofline",
    "Run",
    "RunError",
    "RunTimeout",
    "SplitError",
    "State",
    "Step",
    "Sweep",
    "Timeline",
    "Until",
    "WrongResult",
    "advise",
    "capture",
    "compare",
    "devices",
    "diff",
    "explore",
    "format_seconds",
    "format_size",
    "keep",
    "load",
    "load_ipython_extension",
    "parse_size",
    "probe",
    "recording",
    "roofline",
    "run",
    "span",
    "speedup",
    "sweep",
    "verify",
    "workload",
]

if _shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
    load_ipython_extension(_shell)


@overload
def explore(job: Sweep) -> "SweepView": ...
@overload
def explore(job: Timeline) -> "GanttView": ...
@overload
def explore(
    job: Maker,
    grid: Grid | None = None,
    *,
    plan: Plan | None = None,
    **keywords: Unpack[PlanKeywords],
) -> "Explorer": ...
@overload
def explore(job: Maker, grid: Grid | None = None, **keywords: object) -> "Explorer": ...
@takes_a_plan
def explore(
    job: Maker | Sweep | Timeline,
    grid: Grid | None = None,
    *,
    plan: object = None,
    **keywords: object,
) -> "Explorer | SweepView | GanttView":
    """The dashboard, in a notebook: a job under controls, with its Gantt chart and findings.

    `grid` adds controls: it maps names to lists, or to dicts of labelled values. A plan keyword
    goes to the plan, and "-DNAME", "local_size" and "global_size" change the job. Any other name
    goes to `job`, which is then a function that makes a job.
    Given a finished sweep or a timeline, it shows that, and runs nothing.
    """
    try:
        from lab.widgets import explorer, views
    except ModuleNotFoundError as error:
        raise LabError(
            f"lab.explore needs {error.name}: pip install 'splitlab[notebooks]'."
        ) from error
    if isinstance(job, Sweep):
        return views.SweepView(job)
    if isinstance(job, Timeline):
        return views.GanttView(job)
    caller = sys._getframe(2)  # past takes_a_plan's wrapper
    return explorer.Explorer(job, grid, keywords, caller.f_globals)
