"""Making a report: running the grid, confirming slowdowns, and keeping the history."""

import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import product, zip_longest
from pathlib import Path
from typing import Any

from lab.records import progress
from lab.records.errors import LabError, listed, trying_to
from lab.records.files import replacing
from lab.records.points import Point, append_points, read_points
from lab.records.units import is_number
from lab.reports.notebooks import Notebook
from lab.reports.page import COMMIT, TIME, write_page
from lab.reports.rows import MEASUREMENTS, Row, Verdict, name_of, row_of
from lab.reports.tables import write_csv, write_junit

_RESULTS, _HISTORY = "results.jsonl", "history.jsonl"
_STANDARD, _UNFINISHED = "baseline.jsonl", "results.unfinished.jsonl"
_MOST_REPORTS = 100  # in the history


@progress.shown("report")
def report(
    notebook: Notebook,
    grid: Mapping[str, Sequence[Any]],
    folder: Path,
    baseline: Path | None,
    tolerance: float,
) -> Verdict:
    """Leaves the files that docs/reports.md lists in the folder."""
    if unknown := [name for name in grid if name not in notebook.parameters]:
        declared = listed(notebook.parameters) or "none"
        raise LabError(f"{notebook.path} has no parameter {unknown[0]!r}. It has {declared}.")
    if not (is_number(tolerance) and tolerance >= 0):
        raise LabError(f"--tolerance {tolerance} must be a fraction, such as 0.05 for 5%.")
    # These are read first, since the baseline may be this very folder.
    is_own = bool(
        baseline and baseline.resolve() in (folder.resolve(), (folder / _RESULTS).resolve())
    )
    baseline = baseline / _RESULTS if baseline and baseline.is_dir() else baseline
    if baseline and not baseline.is_file():
        raise LabError(f"There is no baseline {baseline}. Give the folder of an earlier report.")
    history, commit = _history(folder, baseline), _commit(notebook.path.parent)
    source = folder / _STANDARD if is_own and (folder / _STANDARD).exists() else baseline
    old = {point.place: point for point in read_points(source)} if source else {}

    def judge(measured: list[Point], page: str) -> Row:
        labels, place = measured[0].labels.items(), measured[0].place
        nights = [each for each in history if labels <= each.labels.items()]
        return row_of(measured, old.get(place), tolerance, page, nights)

    def publish(verdict: Verdict) -> None:
        write_csv(verdict.rows, folder / "results.csv")
        write_junit(verdict, notebook.path.stem, folder / "junit.xml")
        write_page(verdict, history, notebook.path.name, commit, folder / "index.html")

    with trying_to("write", folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _UNFINISHED).unlink(missing_ok=True)
    rows, settings = list[Row](), list(product(*grid.values()))
    publish(Verdict(rows, [], bool(baseline), is_finished=False))  # an old "Passed" must not stand
    for number, values in enumerate(settings, 1):
        words = "-".join(map(str, [notebook.path.stem, number, *values]))
        output = folder / (re.sub(r"[^\w.+-]+", "_", words)[:120] + ".ipynb")
        with progress.within(f"notebook {number} of {len(settings)}"):
            found = _measure(notebook, dict(zip(grid, values, strict=True)), output, judge)
        append_points(folder / _UNFINISHED, [row.point for row in found])
        rows += found

    places = {row.point.place for row in rows}
    missing = [name_of(each) for at, each in old.items() if each.samples and at not in places]
    history += _entries([row.point for row in rows], datetime.now(UTC), commit)
    with replacing(folder / _HISTORY) as draft:
        append_points(draft, history)
    _keep_results(rows, old, folder)
    publish(verdict := Verdict(rows, missing, bool(baseline)))
    return verdict


def _keep_results(rows: Sequence[Row], old: Mapping[str, Point], folder: Path) -> None:
    """A result that failed, seems slower or is missing is not the next night's standard."""
    good = {r.point.place: r.point for r in rows if r.status == "ok" and not r.seems_slower}
    with replacing(folder / _STANDARD) as draft:
        append_points(draft, {**old, **good}.values())
    with trying_to("write", folder):
        if (folder / _RESULTS).exists():
            shutil.copyfile(folder / _RESULTS, folder / "results.previous.jsonl")
        (folder / _UNFINISHED).replace(folder / _RESULTS)


def _measure(
    notebook: Notebook,
    parameters: dict[str, Any],
    output: Path,
    judge: Callable[[list[Point], str], Row],
) -> list[Row]:
    """The notebook is run again for as long as one of its results seems slower."""
    measured: dict[str, list[Point]] = {}
    page = output.with_suffix(".html").name
    for attempt in range(MEASUREMENTS):
        progress.tell("running it again, since a result seems slower" if attempt else "running it")
        for point in notebook.run(parameters, None if attempt else output):
            measured.setdefault(point.place, []).append(point)
        rows = [judge(own, page) for own in measured.values()]
        if not attempt:
            first = rows
        # A result that was not in doubt keeps its first measurement.
        rows = [
            now if then is None or then.seems_slower or now.status not in ("ok", "slower") else then
            for now, then in zip_longest(rows, first)
        ]
        if not any(row.seems_slower for row in rows):
            break
    return rows


def _history(folder: Path, baseline: Path | None) -> list[Point]:
    """Earlier reports, from this folder and the baseline's, oldest first."""
    found: list[Point] = []
    for results in dict.fromkeys(path.resolve() for path in (folder / _RESULTS, baseline) if path):
        if results.name == _RESULTS and results.with_name(_HISTORY).exists():
            found += read_points(results.with_name(_HISTORY))
        elif baseline and results == baseline.resolve():  # it was made without a history
            made = datetime.fromtimestamp(results.stat().st_mtime, UTC)
            found += _entries(read_points(results), made, "")
    times = sorted({str(point.labels.get(TIME)) for point in found})[1 - _MOST_REPORTS :]
    distinct = {point.place: point for point in found if point.labels.get(TIME) in times}
    return sorted(distinct.values(), key=lambda point: point.labels[TIME])


def _entries(points: Sequence[Point], made: datetime, commit: str) -> list[Point]:
    stamp = {TIME: made.isoformat(timespec="milliseconds"), COMMIT: commit}
    return [
        replace(point, labels=point.labels | stamp, trace=None, answer=[])
        for point in points
        if point.samples
    ]


def _commit(folder: Path) -> str:
    """The git commit of the working directory, or else of the notebook's folder."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    for place in (Path.cwd(), folder):
        with suppress(OSError, subprocess.CalledProcessError):
            done = subprocess.run(command, cwd=place, capture_output=True, text=True, check=True)
            return done.stdout.strip()
    return ""
