"""Running one notebook with papermill, and reading what it kept."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from nbconvert import HTMLExporter
from nbconvert.preprocessors import CoalesceStreamsPreprocessor
from papermill.exceptions import PapermillExecutionError

from lab.experiments.keeping import SCRAP_PREFIX, SCRAP_TYPE
from lab.records.errors import LabError, listed
from lab.records.files import replacing
from lab.records.jsonfile import read_text, reading
from lab.records.points import Point, point_of

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_WIDGET_STATE = "application/vnd.jupyter.widget-state+json"
_STATUSES = {"WrongResult": "wrong", "AssertionError": "wrong", "RunTimeout": "timeout"}
# How Python tells of an error that nothing caught. A warning may quote a traceback, and is none.
_UNCAUGHT = re.compile(
    r"^(Exception in thread |(Task|Future) exception was never retrieved|exception calling callb)",
    re.MULTILINE,
)


class Notebook:
    """A notebook that is ready to run, in its own folder. `parameters` are those it declares."""

    def __init__(self, path: Path, kernel: str | None) -> None:
        self.path = path
        self._document = _read(path)
        kernels = KernelSpecManager().get_all_specs()
        kernel = kernel or self._document.metadata.get("kernelspec", {}).get("name")
        if kernel not in kernels:
            fault = (
                f"The Jupyter kernel {kernel!r} is not installed"
                if kernel
                else "It names no kernel"
            )
            raise LabError(f"Cannot run {path}. {fault}. Give --kernel one of {listed(kernels)}.")
        known = {key: kernels[kernel]["spec"][key] for key in ("display_name", "language")}
        self._document.metadata["kernelspec"] = nbformat.from_dict({"name": kernel, **known})
        _check_schema(self._document, path)
        with TemporaryDirectory() as folder:
            self.parameters = list(papermill.inspect_notebook(self._copy_in(Path(folder))))

    def run(self, parameters: Mapping[str, Any], output: Path | None) -> list[Point]:
        """A point for each result that it kept, and one for the notebook if it failed.

        output: where to leave the executed notebook, with its HTML beside it.
        """
        with TemporaryDirectory() as folder:
            executed = output or Path(folder, "executed.ipynb")
            status, message = self._execute(self._copy_in(Path(folder)), executed, parameters)
            done = nbformat.read(executed, as_version=4)
        if status == "ok" and (errors := hidden_errors(done)):
            status, message = "error", errors[0]
        points = list(_kept(done, parameters, self.path))
        if output:
            write_html(done, output.with_suffix(".html"))
        if status != "ok" or not points:
            labels = {**parameters, "result": "notebook"}
            points.append(Point(labels, status=status, message=message, done=True))
        return points

    def _copy_in(self, folder: Path) -> str:
        nbformat.write(self._document, copy := folder / "source.ipynb")
        return str(copy)

    def _execute(self, source: str, output: Path, parameters: Mapping[str, Any]) -> tuple[str, str]:
        try:
            papermill.execute_notebook(
                source, output, dict(parameters), progress_bar=False, cwd=self.path.parent
            )
        except PapermillExecutionError as error:
            return _STATUSES.get(error.ename, "error"), f"{error.ename}: {error.evalue}"
        except RuntimeError as error:  # nbclient's word for a dead kernel is one of these
            return "crashed", str(error)
        return "ok", ""


def _read(path: Path) -> Any:
    try:
        return nbformat.reads(read_text(path), as_version=4)
    except AssertionError as error:  # all that nbformat says of a version such as 4.0
        raise LabError(
            f"Cannot read the notebook {path}: its format's version is not a whole number."
        ) from error
    except (AttributeError, TypeError, ValueError, nbformat.ValidationError) as error:
        raise LabError(f"Cannot read the notebook {path}: {error}") from error


def _check_schema(notebook: Any, path: Path) -> None:
    """papermill runs an invalid notebook, but no page could be made of it afterwards."""
    for cell in notebook.cells:
        if cell.get("cell_type") == "code":
            cell.update(outputs=[], execution_count=None)  # the run replaces both
    try:
        nbformat.validate(notebook, relax_add_props=True)
    except nbformat.ValidationError as error:
        place = "/".join(map(str, error.absolute_path)) or "its top level"
        raise LabError(f"The notebook {path} is invalid at {place}: {error.message}") from error


def hidden_errors(notebook: Any) -> list[str]:
    """papermill passes a notebook whose widgets or threads failed."""
    states = notebook.metadata.get("widgets", {}).get(_WIDGET_STATE, {})
    widgets = [each["state"] for each in states.get("state", {}).values()]
    outputs = [owner.get("outputs", []) for owner in (*notebook.cells, *widgets)]
    logs = ["".join(o["text"] for o in own if o.get("name") == "stderr") for own in outputs]
    raised = [output for own in outputs for output in own if output["output_type"] == "error"]
    return [
        *(f"{each['ename']}: {each['evalue']}" for each in raised),
        *(log[found.start() :] for log in logs if (found := _UNCAUGHT.search(log))),
        *filter(None, (each.get("lab_failure") for each in widgets)),
    ]


def write_html(notebook: Any, path: Path) -> None:
    """Widgets are dead in a file, so their pictures stand in."""
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if "outputs" in cell:
            cell.outputs = [
                each for each in cell.outputs if "scrapbook" not in each.get("metadata", {})
            ]
            for output in cell.outputs:
                output.get("data", {}).pop(_WIDGET_VIEW, None)
    with replacing(path) as draft:
        draft.write_text(_exporter().from_notebook_node(notebook)[0], encoding="utf-8")


@cache
def _exporter() -> Any:
    return HTMLExporter(preprocessors=[CoalesceStreamsPreprocessor])  # drops old progress bars


def _kept(notebook: Any, parameters: Mapping[str, Any], path: Path) -> Iterator[Point]:
    """A name that is kept again gets a number, so that the later result does not hide the other."""
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    scraps = (output.get("data", {}).get(SCRAP_TYPE, {}) for output in outputs)
    times = Counter[str]()
    for scrap in (each for each in scraps if each.get("name", "").startswith(SCRAP_PREFIX)):
        times[name := scrap["name"].removeprefix(SCRAP_PREFIX)] += 1
        name += f" #{times[name]}" * (times[name] > 1)
        for record in scrap["data"]:
            with reading(f"What {path} kept as {name!r} is damaged"):
                point = point_of(record, path)
            labels = {**parameters, "result": name + f" ({point.name})" * bool(point.labels)}
            yield replace(point, labels=labels, done=True)
