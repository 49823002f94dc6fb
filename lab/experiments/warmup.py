"""Running a job until it has paid everything that is paid only once."""

from collections.abc import Callable

from lab.devices.recorder import Recorder
from lab.engine.execute import execute
from lab.engine.work_cache import Circumstances
from lab.jobs.work import Work
from lab.records.plan import Plan
from lab.results.run import Run

_MOST_RUNS = 40


def warm_run(job: Work, plan: Plan, restore: Callable[[], None]) -> Run:
    """The first run that had nothing to build, pin or tune. `restore` resets the job's inputs."""
    for _ in range(_MOST_RUNS):
        restore()
        recorder = Recorder()
        execute(job, plan, recorder, Circumstances(is_warm_up=True))
        if recorder.was_warm:
            break
    return Run(recorder, plan)
