from pathlib import Path

import pytest

papermill = pytest.importorskip("papermill")

from lab.reports import hidden_errors  # noqa: E402

FOLDER = Path(__file__).parent.parent / "notebooks"
RUNS = [
    *((path, "16Ki", "pair") for path in sorted(FOLDER.glob("*.ipynb"))),
    # One device, and a size as papermill's -p gives it, where the notebook has a branch for that.
    *((next(FOLDER.glob(f"{number}-*.ipynb")), 1e4, "cpu") for number in ("01", "08", "10")),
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
