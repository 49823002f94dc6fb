"""The kernel's side of the timeline view. test_browser.py has the gestures."""

import json
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest
from jobs import add_job, spin_job
from timelines import span, trace

import lab

pytest.importorskip("anywidget")


def view_of(timeline):
    return lab.explore(timeline).gantt


def tab(view, name):
    return dict(view.tabs)[name]


def ask(view, action, value, number=None):
    """As the browser does. Returns the answer."""
    answers, view.send = [], lambda answer: answers.append(answer)
    message = {"do": action, "value": value, "number": number or view.charts["number"]}
    view._handle_custom_msg(message, [])
    return json.loads(json.dumps(answers[0]))


def marked(view):
    """The seconds that are highlighted in each lane."""
    labels = [lane["label"] for lane in view.charts["outlines"][0]["lanes"]]
    lanes = zip(labels, view.charts["overview"]["charts"][0], strict=True)
    return {label: list(zip(*lane["marked"], strict=True)) for label, lane in lanes}


def test_zooming_in_turns_density_into_bars_with_their_details():
    spans = [span(0, "upload", k, k + 0.5, chunk=k, size=10**9) for k in range(50_000)]
    view = view_of(lab.Timeline(trace(50_000, spans, 1)))
    assert set(view.charts["overview"]["charts"][0][1]["kinds"][0]["busy"]) == {50}
    assert len(json.dumps(view.charts)) < 30_000
    (bars,) = ask(view, "frame", [1000.7, 1010.2, 900])["frame"]["charts"][0][1]["kinds"]
    assert bars["chunk"] == bars["row"] == bars["start"] == list(range(1001, 1011))


def test_a_request_about_an_earlier_chart_is_answered_and_ignored():
    view = view_of(lab.recording("naive"))
    assert ask(view, "select", [3, 0], number=-1) == {"to": None}
    assert not view.details


def test_a_kernel_shows_what_it_waited_for_and_its_source():
    run = lab.run(add_job()[0], devices="cpu/2", share=0.5, transfer="copy")
    view, spans = view_of(run), run.spans
    row = int(spans.index[spans.kind == "kernel"][0])
    ask(view, "select", [row, 0])
    awaited = {each["row"] for each in view.details["awaited"]}
    assert awaited == set(run.waits.after[run.waits.span == row])
    assert set(spans.kind[list(awaited)]) == {"upload"}
    assert "get_global_id" in view.details["html"]


def test_each_step_of_a_chain_shows_its_own_source_though_they_share_a_name():
    x, text = np.ones(64, np.int32), "kernel void f(global int *x) {{ x[get_global_id(0)] {}; }}"
    jobs = [lab.Job(lab.Kernel(text.format(step)), 64, [x]) for step in ("+= 11", "*= 22")]
    for work in (lab.Chain(jobs), [replace(job, args=[x.copy()]) for job in jobs]):
        view = view_of(run := lab.run(work, devices="cpu"))
        for row, step in zip(run.spans.query("kind == 'kernel'").index, ["11", "22"], strict=True):
            ask(view, "select", [int(row), 0])
            assert f"= {step}; }}</pre>" in view.details["html"]


def test_a_captured_kernel_shows_its_call_and_a_saved_trace_keeps_no_source(tmp_path):
    with lab.capture() as captured:
        queue = cl.CommandQueue(context := cl.Context([lab.devices("cpu")[0].handle]))
        source = "// a { comment\nkernel void idle() { /* } */ }\nkernel void other() {}"
        idle = cl.Program(context, source).build().idle
        for _ in range(2):
            idle(queue, (1,), None)
    first, second = captured.timeline.spans.query("kind == 'kernel'").index.tolist()
    ask(view := view_of(captured.timeline), "select", [second, 0])
    assert [each["row"] for each in view.details["awaited"]] == [first]
    assert "<code>idle(queue, (1,), None)</code>" in view.details["html"]
    assert "line 2 of its source.</p><pre>kernel void idle() { /* } */ }<" in view.details["html"]

    captured.timeline.save(tmp_path / "t.json")
    assert "comment" not in (tmp_path / "t.json").read_text()
    ask(view := view_of(lab.load(tmp_path / "t.json")), "select", [second, 0])
    assert "a saved trace holds none" in view.details["html"]
    assert "idle(queue" not in view.details["html"]


def two_phases():
    """Two devices take turns at `early`. Then the host works between the launches of `late`."""
    early = [span(k % 2, "kernel", k, k + 1, name="early", chunk=-1) for k in range(10)]
    late = [span(0, "kernel", k, k + 1, name="late", chunk=-1) for k in (10, 14, 18)]
    return lab.Timeline(trace(19, early + late))


def test_a_window_has_its_own_tabs_and_its_findings_highlight_their_places_in_the_whole():
    view = view_of(timeline := two_phases())
    assert "early" in tab(view, "Kernels")
    ask(view, "window", [10, 99])
    assert view.window == [10, 19]
    assert "early" not in tab(view, "Kernels")
    assert "kernel 33%" in tab(view, "Breakdown")
    assert list(view.findings) == list(timeline.between(10).explain())

    ask(view, "highlight", [each.cause for each in view.findings].index("host"))
    assert marked(view)["a idle"] == [(11, 14), (15, 18)]
    assert marked(view)["a kernel"] == []
    assert 'aria-pressed="true"' in tab(view, "Findings")
    ask(view, "window", None)
    assert "early" in tab(view, "Kernels")
    assert "marked" not in view.charts["overview"]["charts"][0][0]


def test_a_plans_finding_highlights_the_idle_device_and_what_it_waited_for():
    job = spin_job(2**17)
    run = [lab.run(job, devices="cpu/2", share=0.95) for _ in range(3)][-1]
    view = view_of(run)
    ask(view, "highlight", number := [each.cause for each in view.findings].index("imbalance"))
    idle = sum(end - start for start, end in marked(view)["cpu.1 idle"])
    assert idle == pytest.approx(run.breakdown().imbalance[1])
    assert (len(marked(view)["cpu.0 kernel"]), len(marked(view)["cpu.1 kernel"])) == (1, 0)
    ask(view, "highlight", number)
    assert 'aria-pressed="true"' not in tab(view, "Findings")


@pytest.mark.parametrize(
    "name", ["batches_bytes", "roundtrip_bytes", "serial_stages", "zoo_default"]
)
def test_in_real_traces_every_finding_marks_something_and_any_span_has_details(name, request):
    timeline = lab.load(request.path.parent / "traces" / f"{name}.json.gz")
    view = view_of(timeline)
    for number in range(len(view.findings)):
        ask(view, "highlight", number)
        assert any(marked(view).values())
    for row in range(0, len(timeline.spans), len(timeline.spans) // 12 + 1):
        ask(view, "select", [row, 0])
        assert view.details["row"] == row


def test_a_timeline_with_no_command_says_so():
    with lab.capture() as captured:
        pass
    assert "No kernel" in tab(view_of(captured.timeline), "Kernels")


def test_names_stay_text():
    name = "<script>"
    spans = [span(-1, "work", 0, 1, name=name), span(0, "kernel", 0, 1, name=name, place=name)]
    plain = trace(9, [*spans, span(0, "kernel", 8, 9, name=name)], 1)
    devices = (replace(plain.devices[0], label=name, name=name),)
    shown = lab.explore(lab.Timeline(replace(plain, title=name, devices=devices)))
    for row in range(3):
        shown.gantt.select(row)
        assert "&lt;script&gt;" in shown.gantt.details["html"]
        assert name not in shown.gantt.details["html"]
    assert name not in str(shown.gantt.tabs) + shown._repr_mimebundle_()[0]["text/html"]
