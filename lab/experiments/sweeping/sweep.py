"""lab.sweep: checking what it is asked, and choosing the points to measure."""

import os
import random
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from contextlib import closing
from functools import partial
from os import PathLike
from pathlib import Path
from time import monotonic
from typing import Literal, Unpack

from lab.devices.guard import overlaps_so_far
from lab.experiments.measuring import Budget
from lab.experiments.sweeping.evaluator import Rules, plan_under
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
from lab.experiments.sweeping.search import Search, search_among
from lab.experiments.sweeping.transports import Effort, Here, OnExecutor, Task
from lab.experiments.variants import edited, meant_edits, refuse_idle_macros
from lab.jobs.work import Work, afresh
from lab.memory.mismatch import Tolerance
from lab.records.errors import LabError, listed, trying_to
from lab.records.plan import Plan, UntimedKeywords, takes_a_plan
from lab.records.points import OBJECTIVES, Point, append_points, read_points, store_file
from lab.records.progress import shown, told_to
from lab.records.trace import OVERLAPPED
from lab.records.units import is_number, whole_number
from lab.results.sweep import OWN_COLUMNS, Sweep

_SAVE_EVERY_SECONDS = 5.0  # for points that have not ended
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
    repeats: timed runs of each. By default, until its verdict is clear or `budget` is spent.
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
    saver, effort = _Saver(store), Effort(Budget(budget, repeats), seed)

    points = [Point(setting.labels, order=order) for order, setting in enumerate(wanted)]
    by_index = dict(enumerate(wanted)), dict(enumerate(points))
    task, overlaps = Task(job, *by_index, rules, timeout, {}, saver.changed), overlaps_so_far()
    task.remember(saver.stored)
    with (
        shown("sweep") if progress else told_to(lambda _: None),
        closing(saver),
        closing(OnExecutor(task, executor) if executor else Here(task)) as transport,
    ):
        if search and trials:
            search_among(search, transport.measure, points, min(trials, len(points)), effort)
        for block in () if search else _blocks(wanted, seed):
            transport.measure(block, effort, False)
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
    meant = meant_edits(changes_answer, edits)
    if not callable(job):
        refuse_idle_macros(job, edits)
    first = tuple(setting.edits for setting in wanted[:_FIRST_POINTS])
    return Rules(objective, tolerance, meant, first)


class _Saver:
    """Saves each point as it ends, and now and then all the others. `stored` were there before."""

    def __init__(self, store: str | PathLike[str] | None) -> None:
        self._path, self.stored = None, list[Point]()
        if store is not None:
            path = Path(store).expanduser()
            if os.fspath(store).endswith(("/", os.sep)):
                with trying_to("make", path):
                    path.mkdir(parents=True, exist_ok=True)
            self._path = path = store_file(path)
            self.stored = read_points(path) if path.exists() and path.stat().st_size else []
            append_points(path, [])  # to fail now, if it cannot be written
        self._saved = {point.place: self._state(point) for point in self.stored}
        self._seen, self._saved_at = dict[int, Point](), monotonic()

    def changed(self, point: Point) -> None:
        self._seen[id(point)] = point
        self._save([point] if point.done else [])
        if monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
            self.close()

    def close(self) -> None:
        self._save(self._seen.values())
        self._saved_at = monotonic()

    def _save(self, points: Iterable[Point]) -> None:
        begun = (point for point in points if self._path and (point.samples or point.done))
        news = [point for point in begun if self._saved.get(point.place) != self._state(point)]
        if self._path and news:
            append_points(self._path, news)
            self._saved |= {point.place: self._state(point) for point in news}

    @staticmethod
    def _state(point: Point) -> object:
        return point.key, point.status, len(point.samples), point.done, point.order


def _blocks(wanted: Sequence[Setting], seed: int) -> list[list[int]]:
    """The points that are interleaved with each other: all, unless they need too many builds."""
    indices = list(range(len(wanted)))
    if len({repr(setting.edits) for setting in wanted}) <= _MOST_BUILDS:
        return [indices]
    random.Random(seed).shuffle(indices)
    return [indices[first : first + _MOST_BUILDS] for first in range(0, len(wanted), _MOST_BUILDS)]


def _made(job: Maker, wanted: Sequence[Setting], rules: Rules, order: int) -> tuple[Work, Plan]:
    setting = wanted[order]
    work = edited(afresh(rules.job_of(job, setting)), rules.tuning(setting.edits))
    return work, plan_under(work, setting.plan, rules.objective)
