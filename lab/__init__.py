"""Splitlab: run any OpenCL kernel across a machine's devices, and see where the time went."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, Unpack, overload

from lab.compiler.kernel import Kernel
from lab.devices.discovery import Device
from lab.devices.selectors import devices
from lab.jobs.job import Image, In, InOut, Job, Out
from lab.jobs.work import STEP, Chain, Step, Until
from lab.memory.images import Sampler
from lab.records.errors import BuildError, LabError, RunError, RunTimeout, SplitError, WrongResult
from lab.records.plan import Plan, PlanKeywords, takes_a_plan
from lab.records.trace import Chunk
from lab.records.units import format_seconds, format_size, parse_size
from lab.results.buffer import Buffer
from lab.results.run import Run, run
from lab.results.timeline import Timeline, recording
from lab.scheduling.scheduler import State

if TYPE_CHECKING:
    from lab.experiments.advise import advise
    from lab.experiments.compare import Comparison, compare
    from lab.experiments.keeping import keep
    from lab.experiments.probe import probe
    from lab.experiments.roofline import Roofline, roofline
    from lab.experiments.sweeping.grid import Grid, Maker
    from lab.experiments.sweeping.sweep import sweep
    from lab.experiments.tuning.tune import tune
    from lab.experiments.verifying.verify import verify
    from lab.magic import load_ipython_extension
    from lab.records.finding import Finding
    from lab.results.capture import Capture, Program, capture, span
    from lab.results.diff import diff
    from lab.results.loading import load
    from lab.results.speedup import speedup
    from lab.results.sweep import Sweep
    from lab.results.tuning import Tuning
    from lab.widgets.captured import CaptureView
    from lab.widgets.explorer import Explorer
    from lab.widgets.views import GanttView, SweepView
    from lab.workloads import workload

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
    "Image",
    "In",
    "InOut",
    "Job",
    "Kernel",
    "LabError",
    "Out",
    "Plan",
    "Program",
    "Roofline",
    "Run",
    "RunError",
    "RunTimeout",
    "Sampler",
    "SplitError",
    "State",
    "Step",
    "Sweep",
    "Timeline",
    "Tuning",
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
    "tune",
    "verify",
    "workload",
]

# These load pandas, which takes longer than a script's whole run, so they wait for their first use.
_LATER = {
    "experiments.advise": ["advise"],
    "experiments.compare": ["Comparison", "compare"],
    "experiments.keeping": ["keep"],
    "experiments.probe": ["probe"],
    "experiments.roofline": ["Roofline", "roofline"],
    "experiments.sweeping.sweep": ["sweep"],
    "experiments.tuning.tune": ["tune"],
    "experiments.verifying.verify": ["verify"],
    "magic": ["load_ipython_extension"],
    "records.finding": ["Finding"],
    "results.capture": ["Capture", "Program", "capture", "span"],
    "results.diff": ["diff"],
    "results.loading": ["load"],
    "results.speedup": ["speedup"],
    "results.sweep": ["Sweep"],
    "results.tuning": ["Tuning"],
    "workloads": ["workload"],
}
import_module("lab.capture.layer.standby").stand_by()
del globals()["capture"]  # which is now the package, and would hide the function


def _load(name: str) -> Any:
    for module, names in _LATER.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"lab.{module}"), name))
    raise AttributeError(f"module 'lab' has no attribute {name!r}")


if not TYPE_CHECKING:  # which would then take any name for an attribute
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__


if _shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
    _load("load_ipython_extension")(_shell)


@overload
def explore(job: "Sweep") -> "SweepView": ...
@overload
def explore(job: Timeline) -> "GanttView": ...
@overload
def explore(
    job: "Capture", *, plan: Plan | None = None, **keywords: Unpack[PlanKeywords]
) -> "CaptureView": ...
@overload
def explore(
    job: "Maker",
    grid: "Grid | None" = None,
    *,
    changes_answer: str | Sequence[str] = (),
    plan: Plan | None = None,
    **keywords: Unpack[PlanKeywords],
) -> "Explorer": ...
@overload
def explore(job: "Maker", grid: "Grid | None" = None, **keywords: object) -> "Explorer": ...
@takes_a_plan
def explore(
    job: "Maker | Capture | Sweep | Timeline",
    grid: "Grid | None" = None,
    *,
    changes_answer: Any = (),
    plan: object = None,
    **keywords: object,
) -> "Explorer | CaptureView | SweepView | GanttView":
    """The dashboard, in a notebook: a job under controls, with its Gantt chart and findings.

    `grid` adds controls: it maps names to lists, or to dicts of labelled values. A plan keyword
    goes to the plan, and "-DNAME", "local_size" and "global_size" change the job. Any other name
    goes to `job`, which is then a function that makes a job. `changes_answer` is as for `sweep`.
    Given a capture, it lists the kernels, and opens the one that you choose as a job.
    Given a finished sweep or a timeline, it shows that, and runs nothing.
    """
    try:
        from lab.widgets import captured, explorer, views
    except ModuleNotFoundError as error:
        raise LabError(
            f"lab.explore needs {error.name}: pip install 'splitlab[notebooks]'."
        ) from error
    from lab.results.capture import Capture
    from lab.results.sweep import Sweep

    if isinstance(job, Sweep):
        return views.SweepView(job)
    if isinstance(job, Timeline):
        return views.GanttView(job)
    caller = sys._getframe(2)  # past takes_a_plan's wrapper
    if isinstance(job, Capture):
        if grid or changes_answer:
            raise LabError(
                "A grid is for one job. Choose it first: lab.explore(capture.job(name))."
            )
        return captured.CaptureView(job, keywords, caller.f_globals)
    return explorer.Explorer(job, grid, keywords, caller.f_globals, changes_answer)
