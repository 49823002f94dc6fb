"""Running a job until it has paid everything that is paid only once."""

from collections.abc import Callable

from lab.engine.request import RunOptions
from lab.engine.run import run_work
from lab.jobs.work import Work
from lab.records.plan import Plan
from lab.results.run import Run

_MOST_RUNS = 40


def warm_run(job: Work, plan: Plan, restore: Callable[[], None]) -> Run:
    """The first run that had nothing to build, pin or tune. `restore` resets the job's inputs."""
    for _ in range(_MOST_RUNS):
        restore()
        recording, is_warm = run_work(job, plan, RunOptions(is_warm_up=True))
        if is_warm:
            break
    return Run(recording, plan)
