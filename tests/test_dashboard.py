import threading
import time
from dataclasses import replace
from html import unescape

import numpy as np
import pytest
from jobs import add_job, spin_job
from matplotlib import pyplot

import lab

pytest.importorskip("anywidget")

SOURCES = {
    "right": "kernel void one(global int *x) { x[get_global_id(0)] = 1; }",
    "wrong": "kernel void one(global int *x) { x[get_global_id(0)] = 2; }",
    "broken": "kernel void one(global int *x) { x[get_global_id(0)] = nothing; }",
}


def one_job(version):
    return lab.Job(
        lab.Kernel(SOURCES[version]), 256, [np.zeros(256, np.int32)], reference=lambda x: x.fill(1)
    )


def moved(explorer, **values):
    for name, value in values.items():
        explorer.controls[name].value = value
    assert explorer.wait(60)
    return explorer.run


def swept(explorer, name):
    explorer.swept.value = name
    explorer.buttons["Sweep"].click()
    moved(explorer)
    return explorer.sweep


def tab(explorer, name):
    return unescape(dict(explorer.gantt.tabs)[name])


def settings(explorer):
    return [each["settings"] for each in explorer.gantt.charts["outlines"]]


def test_a_control_runs_again_on_copies_and_redraws():
    made = []

    def job(n):
        made.append(add_job(n))
        return made[-1][0]

    pyplot.close("all")
    explorer = lab.explore(job, {"n": {"small": 2**14, "large": 2**16}}, devices="cpu/2", share=0.5)
    names = {"n", "devices", "share", "policy", "chunks", "depth", "transfer", "drive"}
    assert set(explorer.controls) == names
    chunks = moved(explorer, share=0.25, chunks=4).chunks
    assert chunks.groupby("device")["size"].sum().tolist() == [2**14, 3 * 2**14]
    assert moved(explorer, n=2**14).chunks["size"].sum() == 2**14
    assert "n=small, devices=cpu/2, share=0.25, chunks=4, policy=static" in settings(explorer)[0]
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


def test_the_menu_shows_the_policy_in_force():
    explorer = lab.explore(add_job()[0], devices="cpu/2")
    policy, share = explorer.controls["policy"], explorer.controls["share"]
    for values, expected in [
        ({"chunks": 4}, "dynamic"),
        ({"share": 0.5}, "static"),
        ({"share": share.options[0][1]}, "dynamic"),
        ({"policy": policy.options[0][1]}, "auto"),
    ]:
        assert moved(explorer, **values).plan.policy == policy.label == expected


def test_only_the_controls_that_apply_are_shown_and_each_has_a_tip():
    explorer = lab.explore(add_job()[0], devices="cpu")
    assert explorer.controls.shown == ["devices", "policy", "chunks", "transfer"]
    moved(explorer, devices="cpu/2")
    explorer.buttons["More"].click()
    assert set(explorer.controls.shown) == set(explorer.swept.options) == set(explorer.controls)
    assert all(each.tooltip for each in [*explorer.controls.values(), *explorer.buttons.values()])
    assert "depth" in lab.explore(add_job()[0], depth=1).controls.shown


def test_chains_and_lists_get_their_own_controls():
    fft = lab.explore(lab.workload("fft", 64))
    assert moved(fft, how="wait").plan.how == "wait"
    assert "share" not in fft.controls.shown  # a chain takes one device unless it is given more
    assert "how" not in lab.explore([spin_job(4, 1)]).controls
    solver = lab.explore(lab.workload("jacobi", 256))
    assert 5 < moved(solver, chunks=2).repetitions < 500
    either = lab.explore(lambda name: lab.workload(name, 64), {"name": ["fft", "fill"]})
    moved(either, name="fft")
    assert "how" in either.controls.shown


def test_only_the_latest_value_of_a_drag_is_run_and_meanwhile_the_chart_is_marked():
    gate, asked = threading.Event(), []

    def job(n):
        asked.append(n)
        assert n == 5 or gate.wait(30)
        return add_job(n)[0]

    explorer = lab.explore(job, {"n": range(1, 10)}, devices="cpu")
    for n in (1, 2, 3, 4, 9):
        explorer.controls["n"].value = n
    assert explorer.gantt.stale == "Out of date: this run had n=5"
    gate.set()
    assert moved(explorer).chunks["size"].sum() == 9
    assert len(asked) <= 3
    assert not explorer.gantt.stale


def test_after_stop_or_an_error_the_old_chart_is_marked():
    grid = {"steps": {"long": 10**5, "short": 1}, "transfer": ["<b>", "auto"]}
    explorer = lab.explore(lambda steps: spin_job(2**22, steps), grid, devices="cpu", chunks=4096)
    before = explorer.run
    assert explorer.buttons["Stop"].disabled
    explorer.controls["steps"].value = 10**5
    assert not explorer.wait(0.3)
    explorer.buttons["Stop"].click()
    assert (moved(explorer), explorer.status.value) == (before, "Stopped.")
    assert "steps=short" in explorer.gantt.stale
    moved(explorer, steps=1, transfer="<b>")
    assert "&lt;b&gt;" in explorer.status.value
    assert "transfer=auto" in explorer.gantt.stale


def test_a_sweep_right_after_a_move_first_brings_the_chart_up_to_date():
    explorer = lab.explore(add_job(4096)[0], {"chunks": [2, 4]}, devices="cpu/2")
    explorer.controls["transfer"].value = "copy"
    assert swept(explorer, "chunks").table[["chunks", "status"]].values.tolist() == [
        ["2", "ok"],
        ["4", "ok"],
    ]
    assert (explorer.run.plan.transfer, explorer.gantt.stale) == ("copy", "")
    assert "A sweep of chunks, with devices=cpu/2, transfer=copy." in tab(explorer, "Sweep")
    assert explorer._repr_mimebundle_()[0]["text/html"].count("<img") == 2

    view = lab.explore(explorer.sweep)
    for chunks in ("2", "4"):
        view.controls["chunks"].value = chunks
        assert len(view.gantt.shown[0].trace.chunks) == int(chunks)
    assert view._repr_mimebundle_()[0]["image/png"]

    moved(explorer, chunks=2)
    assert "Out of date" not in tab(explorer, "Sweep")
    moved(explorer, transfer="staged")
    assert "Out of date" in tab(explorer, "Sweep")


def test_a_start_that_does_not_compile_leaves_controls_and_a_sweep_says_why_points_failed():
    explorer = lab.explore(one_job, {"version": list(SOURCES)}, version="broken", devices="cpu")
    assert explorer.run is None
    assert "nothing" in explorer.status.value
    assert "nothing" in explorer._repr_mimebundle_()[0]["text/html"]
    assert swept(explorer, "version").table.status.tolist() == ["ok", "wrong", "error"]
    assert "nothing" in explorer.status.value
    assert "version=wrong gave a wrong answer: Argument 'x' differs" in tab(explorer, "Sweep")
    assert "version=broken failed:" in tab(explorer, "Sweep")
    assert moved(explorer, version="right").wall > 0
    assert explorer.status.value == ""


def test_what_no_control_could_mend_is_raised():
    with pytest.raises(lab.LabError, match="no keyword 'shares'"):
        lab.explore(one_job, {"version": ["right"]}, shares=0.5)
    with pytest.raises(lab.LabError, match="Expected a lab"):
        lab.explore("job", {"chunks": [1, 2]})
    with pytest.raises(lab.LabError, match="No device matches"):
        lab.explore(one_job("right"), devices="tpu")


def test_a_sweep_shows_that_it_verifies_and_stops_there():
    entered, gate, checks = threading.Event(), threading.Event(), []

    def reference(x):
        checks.append(entered.set())
        assert gate.wait(30)
        x.fill(1)

    explorer = lab.explore(replace(one_job("right"), reference=reference), devices="cpu")
    explorer.swept.value = "chunks"
    explorer.buttons["Sweep"].click()
    assert entered.wait(30)
    deadline = time.monotonic() + 30
    while "reference" not in explorer.status.value and time.monotonic() < deadline:
        time.sleep(0.05)
    assert explorer.status.value == "Sweeping chunks: point 1 of 12, running the reference…"
    explorer.buttons["Stop"].click()
    gate.set()
    moved(explorer)
    assert (explorer.status.value, len(checks)) == ("Stopped.", 1)
    assert "stopped before its end" in tab(explorer, "Sweep")


def test_a_run_beside_a_dashboards_work_says_so():
    entered, gate = threading.Event(), threading.Event()

    def job(n):
        assert n == 2 or entered.set() or gate.wait(30)
        return add_job(n)[0]

    explorer, other = lab.explore(job, {"n": [1, 2]}, devices="cpu"), add_job()[0]
    explorer.controls["n"].value = 1
    assert entered.wait(30)
    run, compared = lab.run(other, devices="cpu"), lab.compare(other, devices="cpu", repeats=1)
    with pytest.warns(UserWarning, match="Other work of the lab"):
        lab.sweep(other, {"chunks": [1]}, repeats=1, devices="cpu", progress=False)
    gate.set()
    for said in (run.notes, run.explain().caveats, compared.caveats):
        assert "Other work of the lab" in said[0]
    assert not moved(explorer).notes
    assert not lab.run(other, devices="cpu").notes


def test_a_missing_device_is_an_error_also_while_a_share_is_set():
    explorer = lab.explore(add_job()[0], {"devices": ["tpu", "cpu/2"]}, share=0.5)
    moved(explorer, devices="tpu")
    assert "No device matches" in explorer.status.value
    assert moved(explorer, devices="cpu/2").plan.share == 0.5


@pytest.mark.parametrize("name", ["low", "status", "seconds"])
def test_a_parameter_may_have_the_name_of_a_sweeps_column(name):
    explorer = lab.explore(
        lambda **given: add_job(given[name])[0], {name: [64, 128]}, devices="cpu"
    )
    assert swept(explorer, name).table[f"job.{name}"].tolist() == ["64", "128"]
    assert "<img" in tab(explorer, "Sweep")


@pytest.mark.parametrize("start", [int("4096"), 4096.0, np.int64(4096), "4Ki"])
def test_a_starting_value_is_on_its_slider_once(start):
    grid = {"n": {"1Ki": 1024, "4Ki": 4096, "8Ki": 8192}, "share": [k * 0.1 for k in range(5)]}
    explorer = lab.explore(lambda n: add_job(n)[0], grid, n=start, share=0.3, devices="cpu/2")
    assert [len(explorer.controls[name].options) for name in grid] == [3, 5]
    assert explorer.controls["n"].label == "4Ki"


def test_a_fix_shows_its_predicted_and_measured_savings_beside_a_pinned_run():
    explorer = lab.explore(spin_job(2**17), devices="cpu/2", share=0.95)
    before, view = explorer.run, explorer.gantt
    number = [each.cause for each in view.findings].index("imbalance")
    predicted = lab.format_seconds(view.findings[number].seconds)
    explorer.buttons["Pin"].click()
    view._handle_custom_msg({"do": "fix", "value": number, "number": view.charts["number"]}, [])
    after = moved(explorer)
    assert after.plan.share != 0.95
    assert "share=0.95" in settings(explorer)[1]
    told = explorer._outcome.value
    times = map(lab.format_seconds, (before.wall, after.wall))
    assert "{}. From {} to {}: ".format(predicted, *times) in told
    moved(explorer, transfer="copy")
    assert "predicted" not in explorer._outcome.value


def test_the_arrays_and_the_roofline_are_filled_when_opened_and_follow_the_job():
    explorer = lab.explore(lambda name: lab.workload(name, 4096), {"name": ["triad", "fill"]})
    assert "<table" not in tab(explorer, "Arrays")
    explorer.gantt.tab = "Arrays"
    moved(explorer)
    assert "What fill does" in tab(explorer, "Arrays")
    moved(explorer, name="triad")
    assert "What triad does" in tab(explorer, "Arrays")
    explorer.gantt.tab = "Roofline"
    moved(explorer)
    assert 'alt="triad on' in tab(explorer, "Roofline")
    explorer.gantt.tab = "Findings"
    moved(explorer, name="fill")
    assert "triad" not in tab(explorer, "Roofline") + tab(explorer, "Arrays")


def notebook(source, **names):
    """Run the source among variables that a careless line of code would pick up."""
    decoy, array, _ = add_job(64)
    names = {"lab": lab, "job": decoy, "make_job": None, "n": 1, "devices": "tpu"} | names
    exec(f"explorer = {source}", names)
    before = array.copy()
    run = eval(names["explorer"].code, names)
    assert np.array_equal(array, before)
    assert run.plan == names["explorer"].run.plan
    assert run.chunks["size"].sum() == names["explorer"].run.chunks["size"].sum()
    return names["explorer"].code, run


def test_the_code_uses_the_readers_own_names():
    code, _ = notebook("lab.explore(mine, devices='cpu/2', share=0.25)", mine=add_job(512)[0])
    assert code == "lab.run(mine, devices='cpu/2', share=0.25)"
    code, _ = notebook(
        "lab.explore(sized, {'job.depth': [512]}, devices=both, policy=greedy)",
        sized=lambda depth: add_job(depth)[0],
        both=lab.devices("cpu/2"),
        greedy=lambda state: 9999,
    )
    assert code == "lab.run(sized(depth=512), devices=both, policy=greedy)"


def test_the_code_gives_new_names_to_what_has_none():
    notebook("lab.explore(lab.workload('fill', 512), devices=lab.devices('cpu')[0])")
    notebook("lab.explore(lambda n: lab.workload('fill', n), {'n': sizes})", sizes=np.array([512]))
    notebook("explore(mine, policy=lambda state: 99)", explore=lab.explore, lab=0, mine=spin_job(9))


def test_macros_and_group_sizes_get_controls_and_are_in_the_code():
    x = np.zeros(256, np.int32)
    kernel = lab.Kernel(
        "kernel void put(global int *x) { x[get_global_id(0)] = V; }", None, "-DV=0"
    )
    source = "lab.explore(mine, {'-DV': [5, 7], 'local_size': [8, 16]}, devices='cpu')"
    _, run = notebook(source, mine=lab.Job(kernel, 256, [x]))
    assert set(x) == {7}
    assert set(run.spans.local_size.dropna()) == {(16,)}
