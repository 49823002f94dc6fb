"""Running a job until it has paid everything that is paid only once."""

from collections.abc import Callable

from lab.records.plan import Plan
from lab.results.run import Run
from lab.runtime.execute import execute, prepare
from lab.runtime.job import Job
from lab.runtime.recorder import Recorder

_MOST_RUNS = 30


def warm_run(job: Job, plan: Plan, restore: Callable[[], None]) -> Run:
    """The first run that had nothing to build, pin or tune. `restore` resets the job's inputs."""
    for _ in range(_MOST_RUNS):
        restore()
        recorder = Recorder()
        execute(job, plan, recorder)
        if recorder.was_warm:
            break
    return Run(recorder, plan)


def warm_run_in_place(job: Job, plan: Plan) -> Run:
    """The same on the job's own arrays, which end as they would after a single run."""
    changing = [u.array for u in prepare(job, plan).uses if u.reads and u.writes]
    saved = [(array, array.copy()) for array in changing if array.flags.writeable]

    def restore() -> None:
        for array, start in saved:
            array[...] = start

    return warm_run(job, plan, restore)
