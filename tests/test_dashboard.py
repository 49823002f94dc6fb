import threading
from dataclasses import replace

import numpy as np
import pytest
from jobs import add_job, spin_job
from matplotlib import pyplot
from timelines import span, trace

import lab
from lab.charts.svg import breakdown_svg, gantt_svg

ipywidgets = pytest.importorskip("ipywidgets")


def moved(explorer, **values):
    for name, value in values.items():
        explorer.controls[name].value = value
    assert explorer.wait(60)
    return explorer.run


def test_a_control_runs_again_on_copies_and_redraws():
    made = []

    def job(n):
        made.append(add_job(n))
        return made[-1][0]

    explorer = lab.explore(job, {"n": {"small": 2**14, "large": 2**16}}, devices="cpu/2", share=0.5)
    assert set(explorer.controls) == {
        "n",
        "devices",
        "share",
        "policy",
        "chunks",
        "depth",
        "transfer",
        "drive",
    }
    first = explorer.gantt.chart.value
    assert moved(explorer, share=0.25, chunks=4).chunks.groupby("device")[
        "size"
    ].sum().tolist() == [2**14, 3 * 2**14]
    assert moved(explorer, n=2**14).chunks["size"].sum() == 2**14
    assert explorer.code == "lab.run(make_job(n=16384), devices='cpu/2', share=0.25, chunks=4)"
    assert explorer.gantt.chart.value != first
    assert len(made) == 2
    assert all(not np.array_equal(a, summed) for _, a, summed in made)
    assert explorer._repr_mimebundle_()[0]["image/png"]
    assert not pyplot.get_fignums()


def test_controls_that_would_contradict_each_other_give_way():
    explorer = lab.explore(add_job()[0], devices="cpu/2", share=0.33)
    assert moved(explorer, policy="guided").plan.share is None
    assert moved(explorer, share=0.5).plan.policy == "static"
    assert moved(explorer, devices="cpu").plan.share is None
    assert explorer.status.value == ""


def test_only_the_latest_value_of_a_drag_is_run():
    gate, asked = threading.Event(), []

    def job(n):
        asked.append(n)
        assert n == 5 or gate.wait(30)
        return add_job(n)[0]

    explorer = lab.explore(job, {"n": range(1, 10)}, devices="cpu")
    for n in (1, 2, 3, 4, 9):
        explorer.controls["n"].value = n
    gate.set()
    assert moved(explorer).chunks["size"].sum() == 9
    assert len(asked) <= 3


def test_stop_ends_a_long_run_and_an_error_shows_as_text():
    grid = {"steps": {"long": 10**5, "short": 1}, "transfer": ["<b>", "auto"]}
    explorer = lab.explore(lambda steps: spin_job(2**22, steps), grid, devices="cpu", chunks=4096)
    before = explorer.run
    explorer.controls["steps"].value = 10**5
    assert not explorer.wait(0.3)
    explorer.buttons["Stop"].click()
    assert (moved(explorer), explorer.status.value) == (before, "Stopped.")
    moved(explorer, transfer="<b>")
    assert "&lt;b&gt;" in explorer.status.value


def test_a_fix_applies_with_a_click_beside_a_pinned_run_and_no_widget_is_left_behind():
    explorer = lab.explore(spin_job(2**17), devices="cpu/2", share=0.95)
    explorer.buttons["Pin"].click()
    row = next(row for row in explorer.findings.children if "imbalance" in row.children[1].value)
    row.children[0].click()
    assert moved(explorer).plan.share != 0.95
    assert "Pinned: " in explorer.gantt.chart.value
    assert all(widget.comm is None for widget in (row, *row.children, row.children[0].layout))


def test_a_sweep_from_the_dashboard_and_sliders_over_it():
    explorer = lab.explore(add_job(4096)[0], {"chunks": [2, 4]}, devices="cpu/2")
    explorer.swept.value = "chunks"
    explorer.buttons["Sweep"].click()
    moved(explorer)
    assert explorer.sweep.table[["chunks", "status"]].values.tolist() == [["2", "ok"], ["4", "ok"]]
    view = lab.explore(explorer.sweep)
    for chunks in ("2", "4"):
        view.controls["chunks"].value = chunks
        assert view.gantt.chart.value.count("queued for") == int(chunks)
    assert view._repr_mimebundle_()[0]["image/png"]


def test_the_code_names_what_it_cannot_write_out():
    explorer = lab.explore(add_job()[0], devices=lab.devices("cpu/2"), policy=lambda state: 9999)
    assert explorer.code == "lab.run(job, devices=devices, policy=policy)"


def test_chains_and_lists_get_their_own_controls():
    assert moved(lab.explore(lab.workload("fft", 64)), how="wait").plan.how == "wait"
    assert "how" not in lab.explore([spin_job(4, 1)]).controls
    solver = lab.explore(lab.workload("jacobi", 256))
    assert 5 < moved(solver, chunks=2).repetitions < 500


def test_zooming_in_turns_density_into_bars_with_their_details():
    spans = [span(0, "upload", k, k + 0.5, chunk=k, size=10**9, name="<a>") for k in range(5000)]
    view = lab.explore(lab.Timeline(trace(5000, spans, 1)))
    assert "zoom in" in view.chart.value
    view.zoom.value = (2000, 2020)
    assert "&lt;a&gt;\nchunk 1005\n953.7 MiB at 2 GB/s" in view.chart.value
    assert "chunk 990" not in view.chart.value


def test_names_stay_text_in_svg():
    plain = trace(1, [span(-1, "work", 0, 1, name="<b>"), span(0, "kernel", 0, 1, name="<b>")], 1)
    named = replace(
        plain, title="<b>", devices=(replace(plain.devices[0], label="<b>", name="<b>"),)
    )
    assert (gantt_svg(named, 0, 1) + breakdown_svg(named)).count("<b>") == 2  # the two headings
