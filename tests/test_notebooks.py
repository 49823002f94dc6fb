import re
from itertools import pairwise
from pathlib import Path

import pytest

import lab

papermill = pytest.importorskip("papermill")
nbformat = pytest.importorskip("nbformat")

from lab.reports.notebooks import hidden_errors  # noqa: E402

FOLDER = Path(__file__).parent.parent / "notebooks"
PATHS = {path.name[:2]: path for path in sorted(FOLDER.glob("*.ipynb"))}
SIZES = {"03": "2Ki", "08": 520}  # in notebook 08, n counts repetitions and not elements
QUICK = {"trials": 3, "budget": 0, "runs": 1, "seconds": 0}
RUNS = [
    *((path, SIZES.get(number, "16Ki"), "pair") for number, path in PATHS.items()),
    # One device, and a size as papermill's -p gives it, where the notebook has a branch for that.
    *((PATHS[number], n, "cpu") for number, n in (("01", 1e4), ("08", 1e2), ("10", 1e4))),
]


def with_each_cell_twice(path, parameters, folder):
    """Between the two runs of a cell, the parameters are set again."""
    notebook, cells = nbformat.read(path, as_version=4), []
    for cell in notebook.cells:
        cells.append(cell)
        if cell.cell_type == "code" and not cell.metadata.get("tags"):
            again = "\n".join(f"{name} = {value!r}" for name, value in parameters.items())
            cells += map(nbformat.v4.new_code_cell, [again, cell.source])
    notebook.cells = cells
    nbformat.write(notebook, folder / "twice.ipynb")
    return folder / "twice.ipynb"


@pytest.mark.parametrize(
    ("path", "n", "devices"), RUNS, ids=lambda each: getattr(each, "stem", each)
)
def test_a_notebook_runs_and_draws_and_any_cell_can_run_again(path, n, devices, tmp_path):
    declared, parameters = papermill.inspect_notebook(path), {"n": n, "devices": devices}
    assert set(parameters) <= set(declared)
    parameters |= {name: value for name, value in QUICK.items() if name in declared}
    source = with_each_cell_twice(path, parameters, tmp_path) if devices == "pair" else path
    done = papermill.execute_notebook(
        source, tmp_path / path.name, parameters, progress_bar=False, cwd=tmp_path
    )
    outputs = [output for cell in done.cells for output in cell.get("outputs", [])]
    assert not hidden_errors(done)
    assert not [
        output for output in outputs if re.search(r"\w, \d+ s: .*…", str(output))
    ]  # progress
    assert not [output for output in outputs if output.get("name") == "stderr"]
    stills = [
        following.data
        for output, following in pairwise(outputs)
        if "application/vnd.jupyter.widget-view+json" in output.get("data", {})
    ]
    assert stills
    assert all("image/png" in data for data in stills)
    assert "text/markdown" in outputs[-1].data  # the computed conclusion


def test_the_recording_of_device_side_enqueue_is_of_the_notebooks_chain():
    repeat = int(papermill.inspect_notebook(PATHS["08"])["n"]["default"])
    assert lab.recording("device-enqueue").trace.title == f"{2 * repeat} steps of a, b"
    assert 2 * repeat > 1024


def test_with_no_device_the_first_notebook_still_shows_its_recordings(tmp_path, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    with pytest.raises(papermill.PapermillExecutionError, match="No OpenCL device"):
        papermill.execute_notebook(
            min(FOLDER.glob("*.ipynb")), tmp_path / "out.ipynb", progress_bar=False
        )
    assert (tmp_path / "out.ipynb").read_text("utf-8").count('"Recorded 20') == 2
