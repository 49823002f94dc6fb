from pathlib import Path

import pytest

papermill = pytest.importorskip("papermill")

from lab.reports import hidden_errors  # noqa: E402

FOLDER = Path(__file__).parent.parent / "notebooks"
PATHS = {path.name[:2]: path for path in sorted(FOLDER.glob("*.ipynb"))}
RUNS = [
    # In notebook 08, n counts repetitions and not elements.
    *((path, "1Ki" if number == "08" else "16Ki", "pair") for number, path in PATHS.items()),
    # One device, and a size as papermill's -p gives it, where the notebook has a branch for that.
    *((PATHS[number], n, "cpu") for number, n in (("01", 1e4), ("08", 1e3), ("10", 1e4))),
]


@pytest.mark.parametrize(
    ("path", "n", "devices"), RUNS, ids=lambda each: getattr(each, "stem", each)
)
def test_a_notebook_runs_and_draws(path, n, devices, tmp_path):
    assert {"n", "devices"} <= set(papermill.inspect_notebook(path))
    done = papermill.execute_notebook(
        path, tmp_path / path.name, {"n": n, "devices": devices}, progress_bar=False, cwd=tmp_path
    )
    outputs = [output for cell in done.cells for output in cell.get("outputs", [])]
    assert not hidden_errors(done)
    assert not [output for output in outputs if output.get("name") == "stderr"]
    sliders = [
        o.data for o in outputs if "application/vnd.jupyter.widget-view+json" in o.get("data", {})
    ]
    assert sliders
    assert all("image/png" in data for data in sliders)
    assert "text/markdown" in outputs[-1].data  # the computed conclusion


def test_with_no_device_the_first_notebook_still_shows_its_recordings(tmp_path, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    with pytest.raises(papermill.PapermillExecutionError, match="No OpenCL device"):
        papermill.execute_notebook(
            min(FOLDER.glob("*.ipynb")), tmp_path / "out.ipynb", progress_bar=False
        )
    assert (tmp_path / "out.ipynb").read_text("utf-8").count('"Recorded 20') == 2
