"""Objects that have nothing in them yet."""

import numpy as np
import pytest

import lab


def empty_capture(jobs):
    with lab.capture(jobs=jobs) as captured:
        pass
    return captured


def closed_buffer():
    with lab.Buffer(np.zeros(4)) as buffer:
        return buffer


def refused_run():
    with pytest.raises(lab.RunError) as error:
        lab.run(lab.workload("fill", 64), devices="cpu/2", policy=lambda _: 0)
    return error.value.timeline


TIMELINES = {
    "an unused buffer's": lambda: lab.Buffer(np.zeros(4)).timeline,
    "a closed buffer's": lambda: closed_buffer().timeline,
    "an empty capture's": lambda: empty_capture(False).timeline,
    "a run's that did nothing": refused_run,
    "a gap's": lambda: lab.recording("naive").between(0, 1e-9),
}


def touch_everything(thing):
    for name in dir(type(thing)):
        if not name.startswith("_"):
            getattr(thing, name)
    assert repr(thing)
    getattr(thing, "_repr_html_", str)()


@pytest.mark.parametrize("make", TIMELINES.values(), ids=TIMELINES)
def test_a_timeline_with_no_commands(make, tmp_path):
    touch_everything(timeline := make())
    assert timeline.kernels.empty
    assert (timeline.overlap, timeline.concurrency) == (0, 0)
    assert len(timeline.breakdown()) == len(timeline.devices)
    assert timeline._repr_png_()
    timeline.plot_breakdown(timeline.figure().add_subplot())
    repr(timeline.explain())
    repr(lab.diff(timeline, timeline))
    timeline.save(tmp_path / "empty.json")
    assert len(lab.load(tmp_path / "empty.json").spans) == len(timeline.spans)


def test_an_unused_buffer():
    touch_everything(buffer := lab.Buffer(np.zeros(4)))
    touch_everything(buffer[1:])
    assert buffer.holders["current on"].tolist() == ["array, host"]


def test_an_empty_capture(tmp_path):
    touch_everything(captured := empty_capture(True))
    assert captured.launches.empty
    captured.save(tmp_path / "saved")
    touch_everything(lab.load(tmp_path / "saved"))
    with pytest.raises(lab.LabError):
        captured.chain()


def test_a_job_with_no_arrays():
    job = lab.Job(lab.Kernel("kernel void k(int n) {}"), 4, [1])
    assert job.accesses.empty
    touch_everything(lab.run(job, devices="cpu"))
