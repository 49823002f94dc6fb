import threading
import time
from contextlib import nullcontext
from dataclasses import replace
from html import unescape

import numpy as np
import psutil
import pyopencl as cl
import pytest
from jobs import add_job, spin_job
from matplotlib import pyplot

import lab
from lab.experiments import bench, isolated
from lab.experiments.tuning import moves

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
        assert len(view.timeline.trace.chunks) == int(chunks)
        assert view.wait(30)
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


def pressed(explorer, name):
    explorer.buttons[name].click()
    return moved(explorer)


COUNT = lab.Kernel("""kernel void count(global const int *by, global int *x)
    { x[get_global_id(0)] = by[0]; }""")


@pytest.mark.parametrize("held", [lab.In, lab.Buffer, np.asarray])
def test_every_run_has_the_data_as_it_now_is_and_older_results_are_marked(held, monkeypatch):
    ran, real = [], bench.run_work

    def run_work(job, *rest):
        result = real(job, *rest)
        ran.append(job.args[1][0])
        return result

    monkeypatch.setattr(bench, "run_work", run_work)
    by = held(array := np.ones(1, np.int32))
    job = lab.Job(COUNT, 64, [by, np.zeros(64, np.int32)])
    explorer = lab.explore(job, {"chunks": [1, 2]}, devices="cpu")
    pressed(explorer, "Pin")
    swept(explorer, "chunks")
    pressed(explorer, "Run")
    assert "data has changed" not in settings(explorer)[1] + tab(explorer, "Sweep")
    for value, act in [
        (2, lambda: pressed(explorer, "Run")),
        (3, lambda: moved(explorer, chunks=1)),
    ]:
        with by.host() if held is lab.Buffer else nullcontext(array) as host:
            host[0] = value
        ran.clear()
        act()
        assert set(ran) == {value}
    assert "data has changed" in settings(explorer)[1]
    assert "data has changed" in explorer._outcome.value
    assert "data has changed" in tab(explorer, "Sweep")
    assert not explorer.gantt.stale


def test_run_makes_the_job_again():
    sizes = [64]
    explorer = lab.explore(lambda: add_job(sizes[-1])[0], devices="cpu")
    sizes.append(128)
    assert pressed(explorer, "Run").chunks["size"].sum() == 128


PUT = lab.Kernel("kernel void put(global int *x) { x[get_global_id(0)] = V; }", None, "-DV=1")


def test_a_sweep_checks_the_job_that_the_other_controls_make():
    job = lab.Job(PUT, 256, [np.zeros(256, np.int32)])
    grid = {"-DV": [1, 7], "global_size": [256, 128], "share": [0.25, 0.5]}
    explorer = lab.explore(job, grid, devices="cpu/2")
    assert swept(explorer, "share").table.status.tolist() == ["ok", "ok"]
    assert swept(explorer, "-DV").table.status.tolist() == ["ok", "wrong"]
    assert "changes_answer=" in tab(explorer, "Sweep")

    job, grid = replace(job, reference=lambda x: x.fill(1)), {"-DV": [1, 7], "chunks": [1]}
    assert swept(lab.explore(job, grid, devices="cpu"), "chunks").points[0].status == "wrong"
    explorer = lab.explore(job, grid, devices="cpu", changes_answer="V")
    for name in grid:
        assert set(swept(explorer, name).table.status) == {"ok"}
    with pytest.raises(lab.LabError, match="does not vary"):
        lab.explore(job, grid, changes_answer="W")


def test_a_sweeps_caption_gives_the_settings_that_its_points_had():
    grid = {"share": {"auto": None, "0.25": 0.25, "0.5": 0.5}}
    explorer = lab.explore(add_job(4096)[0], grid, devices="cpu/2", share=None, policy="dynamic")
    swept(explorer, "share")
    assert (
        "A sweep of share, with devices=cpu/2, policy=static. At share=auto, it had policy=dynamic."
    ) in tab(explorer, "Sweep")
    moved(explorer, share=0.5)
    assert "Out of date" not in tab(explorer, "Sweep")
    swept(explorer, "policy")
    assert "with devices=cpu/2. At policy=static, it had share=0.5." in tab(explorer, "Sweep")


def test_a_fix_that_gives_each_devices_share_lands_on_the_slider():
    explorer = lab.explore(add_job(4096)[0], devices="cpu/2", share=0.5)
    options = (share := explorer.controls["share"]).options
    explorer.controls.apply({"policy": "static", "share": (1.0, 0.0)})
    assert moved(explorer).plan.shares(2) == (1, 0)
    assert (share.value, share.options) == (1.0, options)


def test_a_click_on_the_pinned_chart_shows_that_runs_command():
    explorer = lab.explore(add_job(4096)[0], devices="cpu", chunks=4)
    pinned, view = pressed(explorer, "Pin"), explorer.gantt
    moved(explorer, chunks=1)
    row = int(pinned.spans.query("kind == 'kernel' and chunk == 3").index[0])
    view._handle_custom_msg(
        {"do": "select", "value": [row, 1], "number": view.charts["number"]}, []
    )
    assert view.details["place"] == 1
    assert "Pinned: kernel add on cpu (chunk 3)" in view.details["html"]
    pressed(explorer, "Pin")
    assert not view.details


def test_a_sweeps_view_is_marked_until_it_has_caught_up(monkeypatch):
    sweep = lab.sweep(add_job(4096)[0], {"chunks": [1, 2, 4]}, repeats=1, devices="cpu")
    view, gate = lab.explore(sweep), threading.Event()
    show, control = view.gantt.show, view.controls["chunks"]
    monkeypatch.setattr(view.gantt, "show", lambda *a, **k: gate.wait(5) and show(*a, **k))
    was, *others = sorted([1, 2, 4], key=lambda each: each != control.value)
    control.value = others[0]
    assert view.gantt.stale == f"Out of date: this run had chunks={was}"
    control.value = others[1]
    gate.set()
    assert view.wait(30)
    assert (len(view.gantt.shown[0].trace.chunks), view.gantt.stale) == (others[1], "")


WASTEFUL = """kernel void waste(global uint *x, uint weight, uint step) {
    uint i = get_global_id(0), hash = i;
    for (int k = 0; k < 2000; k++) // <b>
        hash = (hash ^ (hash >> 7)) * 2654435761u + k;
    x[i] += step + weight * hash;
}
kernel void idle() {}"""


def captured(**keywords):
    with lab.capture(**keywords) as capture:
        queue = cl.CommandQueue(context := cl.Context([lab.devices("cpu")[0].handle]))
        program = cl.Program(context, WASTEFUL).build()
        x = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.ones(4096, np.uint32))
        waste = program.waste
        for step in range(3):
            waste(queue, (4096,), (64,), x, np.uint32(0), np.uint32(step + 1))
        program.idle(queue, (1,), None)
        queue.finish()
    return capture


def test_a_captures_kernel_opens_as_a_job_with_its_source_and_is_tuned(monkeypatch):
    for name in "shapes", "loops_and_items", "neighbours":
        monkeypatch.setattr(moves, name, lambda *_: ())
    names = {"lab": lab, "cap": captured(jobs=True)}
    view = eval("lab.explore(cap)", names)
    assert (view.gantt.tab, view.dashboard) == ("Kernels", None)
    assert 'data-name="waste"' in tab(view, "Kernels")
    view.gantt._handle_custom_msg({"do": "kernel", "value": "waste"}, [])
    explorer = view.dashboard
    assert moved(explorer, call=2).chunks["size"].sum() == 4096
    assert explorer.code.startswith("lab.run(cap.job('waste', call=2), devices=")
    assert eval(explorer.code, names).plan == explorer.run.plan

    explorer.gantt.tab = "Source"
    moved(explorer)
    assert "hash = (hash ^ (hash >> 7))" in tab(explorer, "Source")
    assert "// <b>" not in dict(explorer.gantt.tabs)["Source"]

    shown = []
    explorer.gantt.observe(lambda _: shown.append((explorer.tuning, tab(explorer, "Tune"))), "tabs")
    pressed(explorer, "Tune")
    assert any("the original" in html for tuning, html in shown if not tuning)
    # Only the capture's other launches show that `step` varies, and so is no constant.
    assert explorer.tuning.table.launches[0] == 3
    assert not any("step =" in each for each in explorer.tuning.variants.changes)
    assert unescape(explorer.tuning._repr_html_()) in tab(explorer, "Tune")
    assert explorer.tuning.headline in unescape(view._repr_mimebundle_()[0]["text/html"])
    moved(explorer, chunks=2)
    assert "Out of date" not in tab(explorer, "Tune")
    moved(explorer, call=0)
    assert "Out of date" in tab(explorer, "Tune")
    with pytest.raises(lab.LabError, match="No kernel 'other'"):
        view.choose("other")


def test_a_capture_without_jobs_lists_its_kernels_and_says_how_to_get_them():
    view = lab.explore(captured())
    assert "waste" in tab(view, "Kernels")
    assert "<button" not in tab(view, "Kernels")
    assert "jobs=True" in view.status.value


def test_stop_ends_a_tuning_whose_children_do_not_answer_and_leaves_none(monkeypatch):
    children, start = [], isolated.InChild.start

    def frozen(self):
        children.append(child := psutil.Process((started := start(self)).pid))
        child.suspend()
        return started

    monkeypatch.setattr(isolated.InChild, "start", frozen)
    explorer = lab.explore(add_job(64)[0], devices="cpu")
    explorer.buttons["Tune"].click()
    deadline = time.monotonic() + 30
    while len(children) == len({*children}) and time.monotonic() < deadline:
        time.sleep(0.05)  # until one is asked to check the original
    pressed(explorer, "Stop")
    assert (explorer.status.value, explorer.tuning) == ("Stopped.", None)
    assert "stopped before its end" in tab(explorer, "Tune")
    assert children
    assert not any(each.is_running() for each in children)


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
