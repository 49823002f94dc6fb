from dataclasses import replace

import numpy as np
import pytest
from jobs import add_job
from matplotlib import pyplot
from timelines import span, trace

import lab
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
