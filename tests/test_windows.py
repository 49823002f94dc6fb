"""The table of kernels, and cutting a timeline."""

import time

import pyopencl as cl
import pytest
from jobs import ADD, add_job, mixing, spin_job
from timelines import span, trace

import lab


@pytest.fixture
def timeline():
    spans = [
        span(-1, "build", 0, 4, chunk=-1),
        span(-1, "work", 4, 5, chunk=-1, name="step"),
        span(0, "kernel", 4, 7, name="<hot>", global_size=(64, 8), local_size=(8, 8)),
        span(0, "kernel", 7, 8, queued=4.5, name="cold", global_size=(5,)),
        span(0, "kernel", 9, 10, name="<hot>", global_size=(8, 8), local_size=(8, 8)),
        span(-1, "work", 11, 12, chunk=-1, name="step"),
        span(0, "kernel", 11, 13, name="<hot>", global_size=(64, 8), local_size=(8, 8)),
    ]
    return lab.Timeline(trace(14, spans, 1))


def test_kernels_are_ranked_by_their_total_time(timeline):
    assert timeline.kernels.to_numpy().tolist() == [
        ["<hot>", 3, 6, 2, pytest.approx(6 / 7), (64, 8), (8, 8)],
        ["cold", 1, 1, 1, pytest.approx(1 / 7), (5,), None],
    ]


def test_every_view_of_several_kernels_names_the_hot_one(timeline):
    assert any(line.split()[:3] == ["<hot>", "3", "6"] for line in repr(timeline).splitlines())
    kernels_panel = pytest.importorskip("lab.widgets.panels").kernels_panel
    assert "64×8" in kernels_panel(timeline.trace)
    assert "<hot>" not in kernels_panel(timeline.trace)
    assert "<td>64×8</td>" in timeline._repr_mimebundle_()[0]["text/html"]
    assert "calls" not in repr(timeline.between(8.5, 14))


def test_the_lab_records_the_sizes_of_its_own_launches():
    job = lab.Job(ADD, 1024, add_job(1024)[0].args, local_size=32)
    kernels = lab.run(job, devices="cpu/2", share=0.75).spans.query("kind == 'kernel'")
    assert sorted(kernels.global_size) == [(256,), (768,)]
    assert set(kernels.local_size) == {(32,)}


def test_between_cuts_the_spans_that_cross_its_ends(timeline):
    part = timeline.between(6, 9.5)
    assert part.wall == 3.5
    assert part.spans[["start", "end"]].to_numpy().tolist() == [[0, 1], [1, 2], [3, 3.5]]
    assert part.breakdown().kernel.iloc[0] == 2.5
    assert timeline.between(4).wall == 10
    assert not any(each.is_paid_once for each in timeline.between(4).explain())


def test_within_keeps_what_the_spans_enqueued_until_it_ends(timeline):
    part = timeline.within("step")
    assert part.wall == 4 + 2
    assert part.kernels.set_index("name").total.to_dict() == {"<hot>": 5, "cold": 1}


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        (lambda t: t.between(5, 5), "no time between"),
        (lambda t: t.between(20, 30), "lasts 14 s"),
        (lambda t: t.between("1s", 2), "takes seconds"),
        (lambda t: t.between(float("nan"), 2), "takes seconds"),
        (lambda t: t.within("steps"), "It has .*step"),
    ],
)
def test_a_cut_that_holds_nothing_is_refused(timeline, cut, message):
    with pytest.raises(lab.LabError, match=message):
        cut(timeline)


@pytest.mark.parametrize("make", [spin_job, lambda: mixing(5)[0]])
def test_a_part_of_a_real_run_is_a_timeline_like_any_other(make, tmp_path):
    run = lab.run(make(), devices="cpu/2", chunks=4, transfer="copy")
    part = run.between(run.spans.query("kind == 'kernel'").start.median())
    assert part.breakdown().sum(axis="columns").tolist() == pytest.approx([part.wall] * 2)
    assert not any(each.fix for each in part.explain())  # a part says too little of the plan
    assert (part.waits.span < len(part.spans)).all()
    part.save(tmp_path / "part.json")
    assert lab.load(tmp_path / "part.json").spans.equals(part.spans)
    assert part.figure()


def test_within_a_captured_span():
    context = cl.Context([lab.devices("cpu")[0].handle])
    nothing = cl.Program(context, "kernel void nothing() {}").build().nothing
    with lab.capture() as captured:
        queue = cl.CommandQueue(context)
        nothing(queue, (1,), None).wait()
        time.sleep(0.05)
        with lab.span("loop"):
            for _ in range(3):
                nothing(queue, (1,), None)
    assert captured.timeline.within("loop").kernels.calls.tolist() == [3]
    assert captured.timeline.within("loop").wall < captured.timeline.wall - 0.05
