"""Running a sweep here, in a child process or on an executor, and saving it as it goes."""

import os
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, as_completed
from contextlib import closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, Unpack

from tqdm import tqdm

from lab.experiments.sweeping.bench import Bench
from lab.experiments.sweeping.grid import Grid, Maker, Setting, settings
from lab.experiments.sweeping.isolated import IsolatedBench
from lab.experiments.sweeping.rounds import Effort, measure
from lab.experiments.sweeping.shipping import shipped
from lab.records.errors import LabError, listed, message_of
from lab.records.plan import Plan, UntimedKeywords, takes_a_plan
from lab.records.points import Point, append_points, read_points, store_file
from lab.records.units import is_number, whole_number
from lab.results.sweep import COLUMNS, Sweep

BUDGET_SECONDS = 1.0
_SAVE_EVERY_SECONDS = 5.0  # for points that have not ended
_FIRST_PROCESS = os.getpid()


class _Task(NamedTuple):
    job: Maker
    wanted: Sequence[Setting]
    known: Mapping[str, Point]  # stored points, by key
    effort: Effort
    timeout: float | None


@takes_a_plan
def sweep(
    job: Maker,
    grid: Grid,
    repeats: int | None = None,
    seed: int = 0,
    store: str | PathLike[str] | None = None,
    timeout: float | None = None,
    executor: Executor | None = None,
    *,
    budget: float = BUDGET_SECONDS,
    progress: bool = True,
    plan: Plan | None = None,
    **keywords: Unpack[UntimedKeywords],
) -> Sweep:
    """Verify and time every point of a grid, warm and interleaved. A failure becomes a row.

    grid: maps names to lists, or to dicts of labelled values. A plan keyword goes to the plan; any
        other goes to `job`, which is then a function that makes a job.
    repeats: timed runs of each. By default, until it is pinned down or has had `budget` seconds.
    store: a file to save points in, and to reuse them from.
    timeout: seconds for one run. Points then run in a child process, which may also crash.
    executor: runs each point whole, wherever it likes.
    """
    wanted = settings(job, grid, keywords)
    Plan.from_keywords({**keywords, "timeout": timeout})
    if taken := [name for name in grid if name in (*COLUMNS, "run", "seconds")]:
        raise LabError(
            f"A sweep's table has its own {listed(taken)}. Name that part of the grid otherwise."
        )
    if not is_number(budget) or budget < 0:
        raise LabError(f"budget={budget!r} must be a number of seconds.")
    repeats = None if repeats is None else whole_number(repeats, "repeats", least=1)
    path = store_file(Path(store).expanduser()) if store is not None else None
    stored = read_points(path) if path and path.exists() and path.stat().st_size else []
    known = {point.key: point for point in stored if point.status == "ok" and point.samples}
    if path:
        append_points(path, [])  # to fail now, if it cannot be written

    points = [Point(setting.labels) for setting in wanted]
    task = _Task(job, wanted, known, Effort(repeats, budget, seed), timeout)
    changes = _elsewhere(executor, task, points) if executor else _here(task, points)
    _follow(changes, points, path, stored, progress)
    return Sweep(points)


def _follow(
    changes: Any, points: list[Point], path: Path | None, stored: list[Point], progress: bool
) -> None:
    """Show the progress, and save each point that ends, and now and then all the others."""
    saved = {point.place: _state(point) for point in stored}
    saved_at = monotonic()

    def save(which: Sequence[Point]) -> None:
        news = [p for p in which if (p.samples or p.done) and saved.get(p.place) != _state(p)]
        if path and news:
            append_points(path, news)
            saved.update({point.place: _state(point) for point in news})

    shape = "sweep {percentage:3.0f}%|{bar:30}| {elapsed}"
    bar = tqdm(
        total=len(points), bar_format=shape, leave=False, disable=not progress, file=sys.stdout
    )
    parts: dict[int, float] = {}
    try:
        with bar, closing(changes):
            for point in changes:
                if point.done:
                    save([point])
                part = 1 if point.done else 1 - 6 / (8 + len(point.samples))  # its end is unknown
                bar.update(min(part - parts.get(id(point), 0), len(points) - bar.n))
                parts[id(point)] = part
                if monotonic() - saved_at > _SAVE_EVERY_SECONDS:
                    save(points)
                    saved_at = monotonic()
    finally:
        save(points)


def _state(point: Point) -> object:
    return point.key, point.status, len(point.samples), point.done


def _here(task: _Task, points: Sequence[Point]) -> Iterator[Point]:
    job, wanted, known, effort, timeout = task
    # A driver's threads do not survive a fork, so a forked worker needs a child of its own.
    in_child = timeout or os.getpid() != _FIRST_PROCESS
    with closing(IsolatedBench(job, wanted, timeout) if in_child else Bench(job, wanted)) as bench:
        yield from measure(bench, dict(enumerate(points)), known, effort)


def _elsewhere(executor: Any, task: _Task, points: Sequence[Point]) -> Iterator[Point]:
    executor = executor.get_executor() if hasattr(executor, "get_executor") else executor  # dask's
    brief = {key: replace(point, trace=None) for key, point in task.known.items()}
    cargo = shipped(task._replace(known=brief))
    futures = {
        executor.submit(_one_point, cargo, index, os.urandom(8)): point
        for index, point in enumerate(points)
    }
    try:
        for future in as_completed(futures):
            point = futures[future]
            try:
                vars(point).update(vars(future.result()))
            except Exception as error:
                died = isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker"
                point.status, point.done = "crashed" if died else "error", True
                point.message = message_of(error)
            if point.status == "ok" and not point.trace:
                point.trace = task.known[point.key].trace
            yield point
    finally:
        for future in futures:
            future.cancel()


def _one_point(cargo: bytes, index: int, _unique: bytes) -> Point:
    """`_unique` keeps dask from answering with the result of an equal call."""
    task: _Task = pickle.loads(cargo)
    setting = task.wanted[index]
    *_, point = _here(task._replace(wanted=[setting]), [Point(setting.labels)])
    return point
