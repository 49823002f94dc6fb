from dataclasses import replace

import numpy as np
import pytest
from jobs import add_job
from matplotlib import pyplot
from timelines import span, trace

import lab
from lab.records.points import Point
from lab.records.trace import DeviceRecord, Span, Trace, span_table

PNG = b"\x89PNG"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def rows(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_the_gantt_has_a_lane_for_each_stage_and_names_idle_time():
    ax = lab.recording("naive").plot()
    stages = ("upload", "kernel", "download", "idle")
    assert rows(ax) == ["host", *(f"{d} {stage}" for d in ("cpu", "gpu") for stage in stages)]
    texts = [text.get_text() for text in ax.texts]
    idle = lab.Timeline(trace(9, [span(0, "kernel", 0, 9), span(1, "kernel", 0, 3)])).plot()
    assert "imbalance 6 s" in [text.get_text() for text in idle.texts]
    assert any(text.startswith("Recorded") and "NVIDIA" in text for text in texts)


def test_charts_draw_on_the_axes_that_they_are_given():
    _, (top, middle, bottom) = pyplot.subplots(3)
    result = lab.compare(add_job()[0], devices="cpu/2", share=0.5, repeats=1)
    assert result.run.plot(top) is top
    assert result.run.plot_breakdown(middle) is middle
    assert result.plot(bottom) is bottom
    assert rows(bottom)[:3] + rows(bottom)[-1:] == [
        "cpu.0 alone",
        "cpu.1 alone",
        "ideal",
        "together",
    ]
    for row in (0, 1):
        bars = [bar for bar in middle.patches if round(bar.get_center()[1]) == row]
        assert sum(bar.get_width() for bar in bars) == pytest.approx(middle.get_xlim()[1])


def test_results_show_as_pictures_and_leave_no_figure_open():
    pyplot.close("all")
    result = lab.compare(add_job()[0], devices="cpu/2", repeats=1)
    for shown in (result, result.run, result.run.timeline):
        assert shown._repr_png_()[0].startswith(PNG)
    assert not pyplot.get_fignums()


def test_many_thin_spans_are_drawn_as_the_busy_fraction():
    starts = np.arange(48_000) / 48_000
    spans = [Span(0, "kernel", "kernel", "k", t, t, t, t + 0.25 / 48_000) for t in starts]
    ax = lab.Timeline(Trace(1.0, span_table(spans), (DeviceRecord("gpu"),))).plot()
    assert np.allclose(ax.images[0].get_array()[0, :, 3], 0.25, atol=1e-3)


def test_names_stay_text():
    trace, name = lab.recording("naive").trace, r"$\nosuchcommand$ <b>"
    devices = tuple(
        replace(device, label=name + device.label, name=name) for device in trace.devices
    )
    timeline = lab.Timeline(replace(trace, title=name, devices=devices))
    assert timeline._repr_png_()[0].startswith(PNG)
    assert name in repr(timeline)


def test_long_gaps_between_a_buffers_transfers_are_collapsed():
    spans = [span(0, "upload", at, at + 0.001, size=2**20) for at in (0, 5, 60)]
    ax = lab.Timeline(trace(60.001, spans, 1)).plot()
    widths = [np.ptp(path.vertices[:, 0]) for path in ax.collections[0].get_paths()]
    assert min(widths) > ax.get_xlim()[1] / 5
    assert {"1 MiB", "5 s", "55 s"} <= {text.get_text() for text in ax.texts}


@pytest.mark.parametrize(("labels", "joined"), [(["auto", "mine"], 0), (["auto", 0, "4Ki"], 2)])
def test_only_quantities_are_joined_by_a_line(labels, joined):
    ax = lab.Sweep([Point({"x": label}, samples=[1.0]) for label in labels]).plot()
    lines = [line.get_ydata() for line in ax.lines if line.get_linestyle() == "-"]
    assert np.isfinite(lines).sum() == joined


def test_a_sweep_and_its_timelines_say_why_a_point_failed():
    wrong = Point({"x": 2}, status="wrong", message="It is $1$ off.")
    sweep = lab.Sweep([Point({"x": 1}, samples=[1.0]), wrong])
    why = "x=2 gave a wrong answer: It is $1$ off."
    assert why in sweep._repr_mimebundle_()[0]["text/html"]
    with pytest.raises(lab.LabError) as raised:
        sweep.timeline(x=2)
    assert str(raised.value) == why
