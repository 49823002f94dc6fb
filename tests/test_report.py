import subprocess
import sys

import pandas as pd
import pytest

import lab
from lab.records.points import append_points

nbformat = pytest.importorskip("nbformat")

from lab import cli  # noqa: E402

BODY = """
import lab, threading, ipywidgets
job = lab.workload("fill", n)
lab.keep("fill", lab.compare(job, devices="cpu", repeats=6))
if fault == "wrong":
    lab.verify(lab.Job(job.kernel, job.global_size, job.args, reference=lambda x, _: x.fill(1)))
if fault == "thread":
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()
if fault == "output":
    with ipywidgets.Output():
        1 / 0
explorer = lab.explore(job, {"transfer": ["bad", "auto"]}, devices="cpu")
if fault == "=dashboard":
    explorer.controls["transfer"].value = "bad"
    explorer.wait()
explorer
"""


@pytest.fixture
def report(tmp_path):
    new = nbformat.v4
    cells = [
        new.new_code_cell("n = 1\nfault = ''", metadata={"tags": ["parameters"]}),
        new.new_code_cell(BODY),
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    nbformat.write(new.new_notebook(cells=cells, metadata=kernel), tmp_path / "my lab.ipynb")

    def run(*args):
        command = [sys.executable, "-m", "lab", "report", "my lab.ipynb", *args]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_a_grid_leaves_notebooks_pages_and_a_table_and_a_slowdown_fails(report, tmp_path):
    assert report("-p", "n", "1Ki,1e4").returncode == 0
    folder = tmp_path / "report"
    assert len(list(folder.glob("*.ipynb"))) == 2
    assert ["data:image/png" in page.read_text("utf-8") for page in folder.glob("*.html")] == [
        True
    ] * 2
    table = pd.read_csv(folder / "results.csv")
    assert table[["n", "result", "runs"]].values.tolist() == [
        ["1Ki", "fill", 6],
        ["10000.0", "fill", 6],
    ]

    faster = lab.load(folder / "results.jsonl").points
    faster[0].samples = [1e-9] * 6
    append_points(tmp_path / "fast.jsonl", faster)
    slower = report("-p", "n", "1Ki", "--baseline", "fast.jsonl")
    assert (slower.returncode, "Slower than the baseline" in slower.stderr) == (1, True)
    assert report("-p", "n", "1Ki", "--baseline", "report", "--tolerance", "1000").returncode == 0


def test_wrong_results_and_hidden_errors_fail(report, tmp_path):
    assert report("-p", "fault", "wrong,thread,output,=dashboard").returncode == 1
    table = pd.read_csv(tmp_path / "report" / "results.csv").query("result == 'notebook'")
    assert table[["fault", "status"]].values.tolist() == [
        ["wrong", "wrong"],
        ["thread", "error"],
        ["output", "error"],
        ["'=dashboard", "error"],
    ]


@pytest.mark.parametrize(
    ("args", "message"), [(["-p", "size", "1"], "It has 'n', 'fault'"), (["-p", "n"], "-p n 1Mi")]
)
def test_bad_parameters(report, args, message):
    assert message in report(*args).stderr


def test_open_copies_the_notebooks_and_never_over_an_edited_one(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(subprocess, "call", lambda command: started.append(command) or 0)
    (edited := tmp_path / "01-two-devices.ipynb").write_text("mine")
    cli.app(["open", str(tmp_path), "--no-browser"], standalone_mode=False)
    assert edited.read_text() == "mine"
    assert len(list(tmp_path.glob("*.ipynb"))) == len(list(cli.NOTEBOOKS.glob("*.ipynb")))
    first = f"--LabApp.default_url=/lab/tree/{edited.name}"
    assert started[0][-4:] == ["jupyterlab", str(tmp_path), first, "--no-browser"]
