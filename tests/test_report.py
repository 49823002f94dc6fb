import json
import re
import signal
import subprocess
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import pandas as pd
import pytest

import lab
from lab.cli import commands as cli
from lab.records.points import LazyTrace, Point, append_points

nbformat = pytest.importorskip("nbformat")

from lab.reports.notebooks import Notebook, hidden_errors  # noqa: E402
from lab.reports.rows import row_of  # noqa: E402

BODY = """
import lab, warnings
job = lab.workload("fill", n)
lab.keep("fill", lab.compare(job, devices="cpu", repeats=6))
if fault == "wrong":
    lab.verify(lab.Job(job.kernel, job.global_size, job.args, reference=lambda x, _: x.fill(1)))
warnings.warn("Traceback (most recent call last): only quoted")
"""
HIDDEN = """
import lab, threading, ipywidgets
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
with ipywidgets.Output():
    {}["missing"]
lab.explore(lab.workload("fill", 8), {"transfer": ["<bad>"]}, devices="cpu")
"""


def write(body, kernel="python3"):
    new = nbformat.v4
    parameters = new.new_code_cell("n = 1\nfault = ''", metadata={"tags": ["parameters"]})
    spec = {"kernelspec": {"name": kernel, "display_name": "Python", "language": "python"}}
    notebook = new.new_notebook(cells=[parameters, new.new_code_cell(body)], metadata=spec)
    nbformat.write(notebook, "my lab.ipynb")


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Returns the command's complaint, or None."""
    monkeypatch.chdir(tmp_path)
    write(BODY)

    def run(*args):
        try:
            cli.app(["report", "my lab.ipynb", *args], standalone_mode=False)
        except lab.LabError as error:
            return str(error)
        return None

    return run


@pytest.fixture
def measurements(monkeypatch):
    """In place of running the notebook, each run takes the next of these: seconds by result."""
    waiting, trace = [], LazyTrace(lab.recording("naive").trace)

    def run(_self, parameters, _output):
        return [
            Point({**parameters, "result": name}, status="wrong", message=seconds, done=True)
            if isinstance(seconds, str)
            else Point({**parameters, "result": name}, samples=seconds, done=True, trace=trace)
            for name, seconds in waiting.pop(0).items()
        ]

    monkeypatch.setattr(Notebook, "run", run)
    return waiting


def results():
    return pd.read_csv("report/results.csv").set_index("result")


def page():
    return Path("report/index.html").read_text("utf-8")


def test_a_grid_leaves_notebooks_pages_and_a_table(report):
    subprocess.run(["git", "init", "-q"], check=True)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run(["git", *identity, "commit", "-qm.", "--allow-empty"], check=True)
    assert report("-p", "n", "1Ki,1e4") is None
    assert (
        len(list(Path("report").glob("*.ipynb"))) == len(list(Path("report").glob("my*.html"))) == 2
    )
    assert results()[["n", "status", "runs"]].values.tolist() == [
        ["1Ki", "ok", 6],
        ["10000.0", "ok", 6],
    ]
    assert all(each.trace().chunks for each in lab.load("report/results.jsonl").points)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True)[:12]
    cpu = lab.devices("cpu")[0]
    assert all(words in page() for words in ("Passed", commit, cpu.name, cpu.driver_version))


def test_a_wrong_result_does_not_hide_a_slowdown(report):
    labels = {"fault": "wrong", "result": "fill"}
    append_points(Path("fast.jsonl"), [Point(labels, samples=[1e-9] * 6, done=True)])
    told = report("-p", "fault", "wrong", "--baseline", "fast.jsonl")
    assert told.startswith("fill, fault=wrong is ")
    assert told.endswith(
        "gave a wrong answer. Slower than the baseline: 1 of 2 results. 1 result failed."
    )
    assert results()[["status", "runs"]].values.tolist() == [["slower", 18], ["wrong", 0]]


def test_errors_that_papermill_passes_are_found_and_a_kernel_can_be_chosen(report):
    write(HIDDEN, kernel="conda-env-gone")
    assert "'conda-env-gone' is not installed. Give --kernel one of 'python3'" in report()
    assert report("-p", "fault", "=1", "--kernel", "python3").startswith(
        "notebook, fault==1 failed."
    )
    assert results()[["fault", "status"]].values.tolist() == [["'=1", "error"]]
    (executed,) = Path("report").glob("*.ipynb")
    errors = hidden_errors(nbformat.read(executed, as_version=4))
    for words in ("KeyError", "ZeroDivisionError", "transfer='<bad>' is not known"):
        assert sum(words in each for each in errors) == 1


def test_a_slowdown_is_confirmed_and_then_shows_everywhere(report, measurements):
    name = "<b>$x$"
    measurements += [{name: [1.0, 1.0, 1.1], "same": [2.0] * 3, "quick": [2.0] * 3, "gone": [1.0]}]
    assert report() is None
    night = {name: [44.0, 44.0, 45.0], "same": [2.0] * 3, "quick": [1.0] * 3, "bad": "<i>\x1b[0m"}
    measurements += [night] * 3
    assert "Slower than the baseline: 1 of 4" in report("--baseline", "report")
    assert not measurements
    assert results().status.tolist() == ["slower", "ok", "ok", "wrong"]
    assert results().loc[name, ["ratio", "ratio_low", "ratio_high"]].tolist() == pytest.approx(
        [44, 37.7, 47.7], abs=0.1
    )
    assert {each.status for each in lab.load("report/results.jsonl").points} == {"ok", "wrong"}

    assert page().index("Slower than the baseline") < page().index("44.0×<br>")
    assert page().count("data:image/png") == 3  # two changes, and the trend
    assert "lacks 1 result of the baseline: gone." in page()
    assert not any(markup in page() for markup in (name, "<i>", "http:", "https:"))

    suite = ElementTree.parse("report/junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["5", "2", "1"]
    assert "44.0× slower" in suite.find(f"*[@name='{name}']/failure").text


def test_a_page_names_the_worst_result_and_gives_one_figure_for_it(report, monkeypatch):
    def night(traced, **seconds):
        trace = LazyTrace(lab.recording(traced).trace)
        points = [
            Point({"result": name}, samples=[s] * 6, objective="kernel", trace=trace)
            for name, s in seconds.items()
        ]
        monkeypatch.setattr(Notebook, "run", lambda *_: points)
        return report("--tolerance", "0.1", *["--baseline", "report"] * Path("report").exists())

    night("repaired", mild=1e-3, **{"the worst": 1e-4})
    headline = "the worst is 308.0× slower than the baseline, in kernel time."
    assert night("naive", mild=2e-3, **{"the worst": 308e-4}).startswith(headline)
    assert f"<h1>Failed: {headline}</h1>" in page()
    assert set(re.findall(r"([\d.]+)×", page())) == {"308.0", "2.0"}
    assert "Its kernel time is 30.8 ms and was 100 µs" in page()
    assert "196 ms" not in page()  # the wall time of the timeline
    assert all(words in page() for words in ("100 µs to 100 µs", "ratio is above 1.1 "))
    assert results().timed.tolist() == ["kernel time"] * 2

    targets = {f"#{each}" for each in re.findall(r' id="(.*?)"', page())}
    links = set(map(unquote, re.findall(r'(?:href|src)="(?!data:)(.*?)"', page())))
    assert links == targets == {"#the worst", "#mild"}


def test_one_slow_measurement_is_no_slowdown(report, measurements):
    measurements += [{"run": [1.0]}, {"run": [1.6]}, {"run": [1.02]}]
    assert report() is report("--baseline", "report") is None
    assert not measurements
    assert "took 1.6×, 1.02×" in results().message["run"]


def test_the_history_follows_the_baselines_and_starts_from_a_released_store(report, measurements):
    old = lab.load(Path(__file__).parent / "fixtures" / "sweep-v1.jsonl").points[0]
    append_points(Path("old.jsonl"), [replace(old, labels={"result": "x"})])
    measurements += [{"x": old.samples}] * 3
    for out, baseline in ("monday", "old.jsonl"), ("tuesday", "monday"), ("report", "tuesday"):
        assert report("--out", out, "--baseline", baseline) is None
    assert len(lab.load("report/history.jsonl").points) == 4


def test_a_baseline_that_matches_nothing_fails(report, measurements):
    measurements += [{"x": [1.0]}, {"y": [1.0]}]
    report()
    assert "Nothing was compared" in report("--baseline", "report")
    assert ElementTree.parse("report/junit.xml").find("testsuite").get("errors") == "1"


@pytest.mark.parametrize(
    ("later", "is_slower"),
    [
        ([[1.25] * 3] * 3, True),
        ([[1.08] * 3] * 3, True),  # as lab.speedup and Sweep.against say
        ([[1.04] * 3] * 3, False),
        ([[0.9, 1.5, 1.5]] * 3, False),  # its fastest run is as fast as ever
        ([[1.15] * 3, [1.4] * 3, [1.6] * 3], False),  # the measurements disagree by more
        ([[3] * 3, [9] * 3, [20] * 3], True),
    ],
)
def test_what_counts_as_a_slowdown(later, is_slower):
    old, measured = Point({}, samples=[1, 1, 1]), [Point({}, samples=each) for each in later]
    assert row_of(measured, old, 0.05, "").is_slower == is_slower


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["-p", "size", "1"], "It has 'n', 'fault'"),
        (["-p", "n"], "-p n 1Mi"),
        (["--baseline", "nowhere"], "There is no baseline"),
        (["--tolerance", "-1"], "must be a fraction"),
    ],
)
def test_bad_parameters(report, args, message):
    assert message in report(*args)


@pytest.mark.parametrize("text", ["", "[]", json.dumps({"cells": 3, "nbformat": 4})])
def test_a_file_that_is_no_notebook_is_named(report, text):
    Path("my lab.ipynb").write_text(text)
    assert "Cannot read the notebook" in report()


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ('"cell_type": "code"', '"cell_type": "CODE"', "invalid at cells/0"),
        ('"parameters"', '"parameters", "parameters"', "invalid at cells/0/metadata/tags"),
        ('"nbformat": 4', '"nbformat": 4.0', "version is not a whole number"),
    ],
)
def test_an_invalid_notebook_is_refused_before_it_runs(report, right, wrong, message):
    path = Path("my lab.ipynb")
    path.write_text(path.read_text().replace(right, wrong))
    assert message in report()
    assert not list(Path().glob("*/*.ipynb"))


def test_a_notebook_may_lack_what_the_run_fills_in(report):
    path = Path("my lab.ipynb")
    path.write_text(path.read_text().replace('"execution_count": null,', ""))
    assert Notebook(path, None).parameters == ["n", "fault"]


def test_open_copies_the_notebooks_and_never_over_an_edited_one(tmp_path, monkeypatch):
    pytest.importorskip("jupyterlab")
    started = []
    monkeypatch.setattr(subprocess, "call", lambda command: started.append(command) or 0)
    (edited := tmp_path / "01-two-devices.ipynb").write_text("mine")
    cli.app(["open", str(tmp_path), "--no-browser"], standalone_mode=False)
    assert edited.read_text() == "mine"
    assert len(list(tmp_path.glob("*.ipynb"))) == len(list(cli.NOTEBOOKS.glob("*.ipynb")))
    first = f"--LabApp.default_url=/lab/tree/{edited.name}"
    assert started[0][-4:] == ["jupyterlab", str(tmp_path), first, "--no-browser"]


def test_a_notebook_that_keeps_nothing_cannot_pass_a_comparison(report):
    write("pass")
    assert report() is None
    assert "timed nothing" in page()
    assert "Nothing was compared" in report("--baseline", "report")


def test_a_result_that_is_gone_or_timed_otherwise_fails_every_night(report, measurements):
    measurements += [{"x": [1.0], "y": [1.0]}, {"x": [1.0]}, {"x": [1.0]}, {"x": [1.0]}]
    report()
    for _ in range(2):
        assert "lacks 1 result of the baseline: y" in report("--baseline", "report")
    append_points(Path("old.jsonl"), [Point({"result": "x"}, samples=[1], objective="kernel")])
    assert report("--baseline", "old.jsonl") == "x failed. 1 result failed."


def test_two_results_with_one_name_both_count(report):
    wrong = "lab.Job(job.kernel, 1, job.args, reference=lambda x, _: x.fill(1))"
    keep = 'lab.keep("x", lab.sweep({}, {{"depth": [1]}}, 1, devices="cpu"))\n'
    write(f'import lab\njob = lab.workload("fill", 1)\n{keep.format(wrong)}{keep.format("job")}')
    assert report() == "x (depth=1) gave a wrong answer. 1 result failed."
    assert results().status.to_dict() == {"x (depth=1)": "wrong", "x #2 (depth=1)": "ok"}


def test_a_slow_night_does_not_become_its_own_baseline(report, measurements):
    quick, slow = {"x": [1.0] * 3}, {"x": [2.0] * 3}
    measurements += [quick, *[slow] * 6, quick, slow, slow]
    report()
    for _ in range(2):
        assert "Slower than the baseline" in report("--baseline", "report")
    assert report("--baseline", "report") is None
    assert "Compared with the baseline: 1 of 1 result (1 the same)" in page()
    assert report() is report("--baseline", "report") is None  # which accepts the slowdown


@pytest.mark.parametrize(("before", "is_slower"), [(1.0, True), (1.1, False), (3.0, True)])
def test_a_result_that_wanders_from_night_to_night_gets_room(
    report, measurements, before, is_slower
):
    measurements += [{"x": [each] * 3} for each in (before, 0.999, 1.08, 1.08, 1.08)]
    assert report() is report("--baseline", "report") is None
    assert bool(report("--baseline", "report")) == is_slower


def test_ctrl_c_leaves_the_baseline_and_no_page_that_says_passed(report, measurements, monkeypatch):
    measurements += [{"x": [1.0] * 3}] + [{"x": [2.0] * 3}] * 3
    report()
    with monkeypatch.context() as patch:
        patch.setattr(Notebook, "run", lambda *_: signal.raise_signal(signal.SIGINT))
        report("--baseline", "report")
    assert "Unfinished" in page()
    assert "Passed" not in page()
    assert ElementTree.parse("report/junit.xml").find("testsuite").get("errors") == "1"
    assert "Slower than the baseline" in report("--baseline", "report")
