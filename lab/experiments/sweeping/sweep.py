"""lab.sweep: checking what it is asked, and choosing the points to measure."""

import os
import random
import warnings
from collections.abc import Generator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Literal, Unpack

from lab.devices.guard import overlaps_so_far
from lab.experiments.sweeping.bench import plan_under
from lab.experiments.sweeping.checking import Rules, without_references
from lab.experiments.sweeping.following import follow
from lab.experiments.sweeping.grid import (
    MOST_POINTS,
    MOST_SEARCHED,
    Grid,
    Maker,
    Points,
    Setting,
    Where,
    settings,
)
from lab.experiments.sweeping.rounds import Effort
from lab.experiments.sweeping.runners import Elsewhere, Here, SweepInput
from lab.experiments.sweeping.search import Search, searched
from lab.experiments.sweeping.variants import edited, refuse_idle_macros
from lab.experiments.verifying.mismatch import Tolerance
from lab.jobs.work import Work, afresh
from lab.records.errors import LabError, listed, trying_to
from lab.records.plan import Plan, UntimedKeywords, takes_a_plan
from lab.records.points import OBJECTIVES, Point, append_points, read_points, store_file
from lab.records.trace import OVERLAPPED
from lab.records.units import is_number, whole_number
from lab.results.sweep import OWN_COLUMNS, Sweep

BUDGET_SECONDS = 1.0
_MOST_BUILDS = 100  # interleaved at once: each needs two programs kept, of a context's 256
_FIRST_POINTS = 4


@takes_a_plan
def sweep(
    job: Maker,
    grid: Grid | Points,
    repeats: int | None = None,
    seed: int = 0,
    store: str | PathLike[str] | None = None,
    timeout: float | None = None,
    executor: Executor | None = None,
    *,
    where: Where | None = None,
    trials: int | None = None,
    objective: Literal["wall", "kernel"] = "wall",
    rtol: float | None = None,
    atol: float | None = None,
    changes_answer: str | Sequence[str] = (),
    budget: float = BUDGET_SECONDS,
    progress: bool = True,
    plan: Plan | None = None,
    **keywords: Unpack[UntimedKeywords],
) -> Sweep:
    """Verify and time the points of a grid, warm and interleaved. A failure becomes a row.

    grid: maps names to lists, or to dicts of labelled values; or it is a list of points. A plan
        keyword goes to the plan, and "-DNAME", "local_size" and "global_size" change the job. Any
        other name goes to `job`, which is then a function that makes a job.
    repeats: timed runs of each. By default, until it is pinned down or has had `budget` seconds.
    store: a file to save points in, and to reuse them from.
    timeout: seconds for one run. Points then run in a child process, which may also crash.
    executor: runs each point whole, wherever it likes.
    where: f(point), which gets a dict and is true if that point is legal.
    trials: search the grid, trying only this many points.
    objective: "wall" times the whole run, and "kernel" its kernels alone.
    rtol, atol: as for `verify`.
    changes_answer: the grid's macros that are meant to change what the job computes.
    """
    trials = None if trials is None else whole_number(trials, "trials", least=1)
    repeats = None if repeats is None else whole_number(repeats, "repeats", least=1)
    wanted = settings(job, grid, keywords, where, MOST_SEARCHED if trials else MOST_POINTS)
    Plan.from_keywords({**keywords, "timeout": timeout})
    if not is_number(budget) or budget < 0:
        raise LabError(f"budget={budget!r} must be a number of seconds.")
    rules = _rules(job, wanted, objective, Tolerance.checked(rtol, atol), changes_answer)
    search = Search([setting.labels for setting in wanted], seed) if trials else None
    path, stored = _opened(store)

    points = [Point(setting.labels, order=order) for order, setting in enumerate(wanted)]
    known = {point.key: point for point in stored if point.status == "ok" and point.samples}
    task, effort = (
        SweepInput(job, wanted, points, known, rules, timeout),
        Effort(repeats, budget, seed),
    )
    count = min(trials or len(points), len(points))

    def changes() -> Generator[Point, None, None]:
        with closing(Elsewhere(task, executor) if executor else Here(task)) as runner:
            if search:
                yield from searched(search, runner.measure, points, count, effort)
            for block in () if search else _blocks(wanted, seed):
                yield from runner.measure(block, effort, False)

    overlaps = overlaps_so_far()
    follow(changes(), count, path, stored, progress)
    if overlaps_so_far() > overlaps:
        warnings.warn(OVERLAPPED, stacklevel=3)
    result = Sweep([each for each in points if each.done], partial(_made, job, wanted, rules))
    if result.dissent:
        warnings.warn(f"{result.dissent}. See the table's message.", stacklevel=3)
    return result


def _rules(
    job: Maker,
    wanted: Sequence[Setting],
    objective: str,
    tolerance: Tolerance,
    changes_answer: str | Sequence[str],
) -> Rules:
    names = dict.fromkeys(name for setting in wanted for name in setting.labels)
    if taken := [name for name in names if name in OWN_COLUMNS]:
        raise LabError(
            f"A sweep's table has its own {listed(taken)}. Name that part of the grid otherwise: "
            f"'job.{taken[0]}' also goes to your function's parameter {taken[0]}."
        )
    if objective not in OBJECTIVES:
        raise LabError(f"objective={objective!r} is not known. Choose {listed(OBJECTIVES)}.")
    edits = dict.fromkeys(name for setting in wanted for name, _ in setting.edits)
    meant = [changes_answer] if isinstance(changes_answer, str) else changes_answer
    meant = [name if name in edits else f"-D{name}" for name in meant]
    if unknown := [name for name in meant if name not in edits]:
        raise LabError(f"changes_answer= names {listed(unknown)}, which the grid does not vary.")
    if not callable(job):
        refuse_idle_macros(job, edits)
    first = tuple(setting.edits for setting in wanted[:_FIRST_POINTS])
    return Rules(objective, tolerance, tuple(meant), first)


def _opened(store: str | PathLike[str] | None) -> tuple[Path | None, list[Point]]:
    if store is None:
        return None, []
    path = Path(store).expanduser()
    if os.fspath(store).endswith(("/", os.sep)):
        with trying_to("make", path):
            path.mkdir(parents=True, exist_ok=True)
    path = store_file(path)
    stored = read_points(path) if path.exists() and path.stat().st_size else []
    append_points(path, [])  # to fail now, if it cannot be written
    return path, stored


def _blocks(wanted: Sequence[Setting], seed: int) -> list[list[int]]:
    """The points that are interleaved with each other: all, unless they need too many builds."""
    indices = list(range(len(wanted)))
    if len({repr(setting.edits) for setting in wanted}) <= _MOST_BUILDS:
        return [indices]
    random.Random(seed).shuffle(indices)
    return [indices[first : first + _MOST_BUILDS] for first in range(0, len(wanted), _MOST_BUILDS)]


def _made(job: Maker, wanted: Sequence[Setting], rules: Rules, order: int) -> tuple[Work, Plan]:
    setting = wanted[order]
    work = edited(afresh(setting.make(job)), setting.edits)
    if rules.meant(setting.edits):
        work = without_references(work)
    return work, plan_under(work, setting, rules.objective)
