"""Running a notebook over a grid of parameters, with papermill."""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import nbformat
import papermill
import scrapbook
from nbconvert import HTMLExporter
from nbconvert.preprocessors import CoalesceStreamsPreprocessor
from papermill.exceptions import PapermillExecutionError
from tqdm import tqdm

from lab.experiments.keeping import SCRAP_PREFIX
from lab.records.errors import LabError, listed
from lab.records.points import Point, append_points
from lab.results.sweep import Sweep

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_WIDGET_STATE = "application/vnd.jupyter.widget-state+json"
_STATUSES = {"WrongResult": "wrong", "AssertionError": "wrong", "RunTimeout": "timeout"}


def report(notebook: Path, grid: Mapping[str, Sequence[Any]], folder: Path) -> Sweep:
    """Leaves each executed notebook and its HTML, results.csv, and results.jsonl for a baseline."""
    try:
        declared = papermill.inspect_notebook(str(notebook))
    except (OSError, ValueError, nbformat.ValidationError) as error:
        raise LabError(f"Cannot read the notebook {notebook}: {error}") from error
    if unknown := [name for name in grid if name not in declared]:
        raise LabError(
            f"{notebook} has no parameter {unknown[0]!r}. It has {listed(declared) or 'none'}."
        )
    folder.mkdir(parents=True, exist_ok=True)
    store = folder / "results.jsonl"
    if store.exists():
        shutil.move(store, folder / "results.previous.jsonl")
    points: list[Point] = []
    combinations = list(product(*grid.values()))
    for number, values in enumerate(tqdm(combinations, unit="notebook", leave=False), 1):
        parameters = dict(zip(grid, values, strict=True))
        stem = re.sub(r"[^\w.+-]+", "_", "-".join(map(str, [notebook.stem, number, *values])))[:120]
        found = list(_run(notebook, parameters, folder / f"{stem}.ipynb"))
        append_points(store, found)
        points += found
    results = Sweep(points)
    results.table.map(_as_text).to_csv(folder / "results.csv", index=False, encoding="utf-8-sig")
    return results


def hidden_errors(notebook: Any) -> list[str]:
    """papermill passes a notebook whose widgets or threads failed."""
    states = notebook.metadata.get("widgets", {}).get(_WIDGET_STATE, {})
    widgets = [each["state"] for each in states.get("state", {}).values()]
    outputs = [
        output for owner in (*notebook.cells, *widgets) for output in owner.get("outputs", [])
    ]
    return [
        *(f"{o['ename']}: {o['evalue']}" for o in outputs if o["output_type"] == "error"),
        *(o["text"] for o in outputs if "Traceback (most recent call last)" in o.get("text", "")),
        *(each["value"] for each in widgets if 'class="lab-error"' in str(each.get("value"))),
    ]


def _run(notebook: Path, parameters: dict[str, Any], output: Path) -> Iterator[Point]:
    status, message = "ok", ""
    try:
        papermill.execute_notebook(
            notebook, output, parameters, progress_bar=False, cwd=notebook.parent
        )
    except PapermillExecutionError as error:
        status, message = _STATUSES.get(error.ename, "error"), f"{error.ename}: {error.evalue}"
    except RuntimeError as error:  # nbclient's word for a dead kernel is one of these
        status, message = "crashed", str(error)
    done = nbformat.read(output, as_version=4)
    if status == "ok" and (errors := hidden_errors(done)):
        status, message = "error", errors[0]
    _write_html(done, output.with_suffix(".html"))

    scraps = scrapbook.read_notebook(str(output)).scraps.data_dict
    kept = {
        name.removeprefix(SCRAP_PREFIX): each
        for name, each in scraps.items()
        if name.startswith(SCRAP_PREFIX)
    }
    for name, records in kept.items():
        for record in records:
            place = ", ".join(f"{key}={label}" for key, label in record["labels"].items())
            labels = {**parameters, "result": f"{name} ({place})" if place else name}
            yield Point(**record | {"labels": labels, "done": True})
    if status != "ok" or not kept:
        yield Point({**parameters, "result": "notebook"}, status=status, message=message, done=True)


def _write_html(notebook: Any, path: Path) -> None:
    """Widgets are dead in a file, so their pictures stand in."""
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if "outputs" in cell:
            cell.outputs = [
                each for each in cell.outputs if "scrapbook" not in each.get("metadata", {})
            ]
            for output in cell.outputs:
                output.get("data", {}).pop(_WIDGET_VIEW, None)
    exporter = HTMLExporter(preprocessors=[CoalesceStreamsPreprocessor])  # drops old progress bars
    path.write_text(exporter.from_notebook_node(notebook)[0], encoding="utf-8")


def _as_text(cell: Any) -> Any:
    """A spreadsheet would take these for formulas."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")) else cell
