"""Findings on constructed timelines with known answers, and their fixes on real runs."""

import time
from dataclasses import replace

import pytest
from jobs import add_job, spin_job
from timelines import span, trace

import lab
from lab.analysis.findings.explain import explain, explain_comparison
from lab.records.trace import Chunk, DeviceRecord

CPU, GPU = DeviceRecord("cpu", "Xeon", "cpu"), DeviceRecord("gpu", "H100", "gpu")
GB = 10**9


def via(route, device=GPU, **limits):
    return [replace(device, routes={"x": route}, limits=limits)]


def kernels(first, second, devices=2, **plan):
    spans = [span(0, "kernel", 0, first), span(1, "kernel", 0, second, chunk=1)]
    halves = [Chunk(0, 0, 0, 50, first), Chunk(1, 1, 50, 50, second)]
    return trace(max(first, second), spans, devices, halves, **{"policy": "static"} | plan)


def after_host(kind, **plan):
    return trace(
        10, [span(-1, kind, 0, 7, chunk=-1, name="on_read"), span(0, "kernel", 7, 10)], 1, **plan
    )


def stages(up, kernel, down, size=0):
    return [
        span(0, "upload", 0, up, size=size * up),
        span(0, "kernel", up, up + kernel),
        span(0, "download", up + kernel, up + kernel + down, size=size * down),
    ]


def trips(up_name="x"):
    return [
        span(0, "kernel", 0, 1),
        span(0, "download", 1, 4, size=90 * GB),
        span(0, "upload", 4, 7, size=90 * GB, name=up_name),
        span(0, "kernel", 7, 8),
    ]


CASES = [
    ("setup", 7, {}, after_host("setup")),
    ("setup", 7, {}, after_host("alloc")),
    ("build", 7, {}, after_host("build")),
    (
        "build",
        7,
        {},
        trace(
            10, [span(-1, "build", 0, 7, chunk=-1, lane="driver"), span(0, "kernel", 7, 10, 0)], 1
        ),
    ),
    ("hook", 7, {"on_read": None}, after_host("hook", policy="dynamic")),
    ("host", 7, {}, after_host("work")),
    ("host", 7, {"depth": None}, after_host("wait", policy="dynamic", depth=1)),
    (
        "launch",
        0.06,
        {},
        trace(0.1, [span(0, "kernel", k / 1e3 + 6e-4, (k + 1) / 1e3) for k in range(100)], 1),
    ),
    (
        "transfer",
        8,
        {"transfer": "auto"},
        trace(10, stages(5, 2, 3), via("copy", CPU), transfer="copy"),
    ),
    (
        "transfer",
        6,
        {"transfer": "auto"},
        trace(10, stages(5, 2, 3, 10 * GB), via("copy", link=40 * GB), transfer="copy"),
    ),
    (
        "transfer",
        8,
        {},
        trace(9, [span(0, "upload", 0, 9), span(0, "kernel", 8, 9)], via("pinned")),
    ),
    (
        "no-overlap",
        3.75 - 15 * 10e-6,
        {"chunks": 16, "depth": None},
        trace(9, stages(2, 5, 2), via("pinned"), policy="static"),
    ),
    (
        "no-overlap",
        (9 - (4 + 0.25 * 4)) * 15 / 16 - 15 * 10e-6,
        {"chunks": 16, "depth": None},
        trace(9, stages(4, 1, 4), via("pinned", duplex=0.25), policy="static"),
    ),
    (
        "no-overlap",  # in 16 chunks, so short a run would wait for the host
        1.2e-3 * 3 / 4 - 3 * 10e-6,
        {"chunks": 4, "depth": None},
        trace(2.4e-3, stages(0.6e-3, 1.2e-3, 0.6e-3), via("pinned"), policy="static"),
    ),
    ("imbalance", 4, {"policy": "auto", "share": None, "chunks": None}, kernels(9, 1)),
    ("imbalance", 3, {"policy": "auto", "share": None, "chunks": None}, kernels(6, 2, [CPU, GPU])),
    ("no-gain", 98, {"devices": "H100", "share": None}, kernels(100, 1, [CPU, GPU])),
    ("roundtrip", 6, {}, trace(8, trips(), [GPU])),
    ("serialized", 4, {}, trace(10, [span(0, "kernel", 0, 4), span(1, "kernel", 4, 10)])),
    (
        "serialized",
        4,
        {},
        trace(10, [span(0, "kernel", 0, 4, lane="1"), span(0, "kernel", 4, 10, lane="2")], 1),
    ),
    (
        "merge",
        6,
        {},
        trace(
            10,
            [*stages(2, 4, 1)[:2], span(-1, "merge", 6, 10, chunk=-1, name="compare x")],
            via("copy", CPU),
            transfer="auto",
        ),
    ),
]


@pytest.mark.parametrize(
    ("cause", "seconds", "fix", "timeline"), CASES, ids=[case[0] for case in CASES]
)
def test_a_planted_cause_is_the_only_finding(cause, seconds, fix, timeline):
    (finding,) = explain(timeline)
    assert (finding.cause, finding.seconds, finding.fix) == (cause, pytest.approx(seconds), fix)


@pytest.mark.parametrize("good", [kernels(10, 9.5), trace(1, []), lab.recording("repaired").trace])
def test_a_good_run_has_no_finding(good):
    assert explain(good) == []
    assert "No finding" in repr(explain(good))


def test_a_device_that_is_done_before_the_other_starts_is_not_taking_turns():
    spans = [span(1, "kernel", 0, 1), span(0, "kernel", 1, 101, queued=0)]
    (finding,) = explain(trace(101, spans, [CPU, GPU], policy="static"))
    assert (finding.cause, finding.seconds) == ("no-gain", pytest.approx(98))


@pytest.mark.parametrize(("is_queued", "cause"), [(False, "host"), (True, "serialized")])
def test_devices_that_the_lab_feeds_in_turn_wait_for_the_host(is_queued, cause):
    spans = [
        span(turn % 2, "kernel", 4 * turn + 1, 4 * turn + 4, queued=0 if is_queued else None)
        for turn in range(8)
    ]
    assert [each.cause for each in explain(trace(32, spans, policy="mine"))] == [cause]


def test_a_device_that_only_started_late_is_no_imbalance():
    spans = [span(0, "kernel", 0, 8), span(1, "kernel", 6, 10, queued=0)]
    assert explain(trace(10, spans, policy="static")) == []


def test_other_data_going_up_is_no_roundtrip():
    assert "roundtrip" not in [each.cause for each in explain(trace(8, trips("y"), [GPU]))]


@pytest.mark.parametrize(("depth", "causes"), [(1, ["no-overlap"]), (None, [])])
def test_chunks_that_were_free_to_overlap_are_not_told_to(depth, causes):
    chunks = [Chunk(number, 0, number, 1) for number in range(16)]
    timeline = trace(9, stages(2, 5, 2), via("pinned"), chunks, policy="dynamic", depth=depth)
    assert [each.cause for each in explain(timeline)] == causes


def test_a_long_build_does_not_hide_what_is_paid_every_time():
    later = [
        each._replace(queued=each.start + 99, start=each.start + 99, end=each.end + 99)
        for each in trips()
    ]
    timeline = trace(107, [span(-1, "build", 0, 99, chunk=-1), *later], [GPU])
    assert [each.cause for each in explain(timeline)] == ["build", "roundtrip"]


def test_a_probed_link_is_quoted():
    timeline = trace(10, stages(5, 2, 3, 8 * GB), via("copy", link=55 * GB))
    assert "8 of a possible 55 GB/s" in explain(timeline)[0].text


def test_findings_are_ranked_and_names_stay_text():
    spans = [span(-1, "setup", 0, 2, name="<b>"), span(-1, "build", 2, 7), span(0, "kernel", 7, 10)]
    findings = explain(trace(10, spans, 1))
    assert [(each.cause, each.seconds) for each in findings] == [("build", 5), ("setup", 2)]
    assert "&lt;b&gt;" in findings._repr_html_()


@pytest.mark.parametrize(
    ("alone", "together", "expected"),
    [
        ((10, 10), (12, 12), [("contention", 2, True)]),
        ((10, 10), (8, 8), [("contention", 3, False)]),
        ((10, 10), (5, 5), []),
        ((100, 1), (50, 0.5), [("no-gain", 49, True)]),
    ],
)
def test_what_the_runs_alone_add(alone, together, expected):
    solo = [trace(t, [span(0, "kernel", 0, t)], 1, [Chunk(0, 0, 0, 100, t)]) for t in alone]
    findings = explain_comparison(solo, kernels(*together, [CPU, GPU]))
    assert [(each.cause, round(each.seconds, 9), bool(each.fix)) for each in findings] == expected


@pytest.mark.parametrize(
    ("cause", "make", "plan"),
    [
        ("imbalance", lambda: spin_job(2**17), {"share": 0.98}),
        ("launch", lambda: add_job(2**17)[0], {"chunks": 512, "depth": 1}),
        ("hook", lambda: add_job()[0], {"chunks": 4, "on_read": lambda chunk: time.sleep(0.02)}),
        ("host", lambda: add_job()[0], {"policy": lambda state: time.sleep(0.02) or 30_000}),
        ("transfer", lambda: add_job(2**23)[0], {"share": 0.5, "transfer": "copy"}),
    ],
)
@pytest.mark.alone
def test_the_fix_of_a_real_finding_can_be_run(cause, make, plan):
    job, plan = make(), {"devices": "cpu/2", **plan}
    runs = [lab.run(job, **plan) for _ in range(4)]
    finding = next(each for run in runs[1:] for each in run.explain() if each.cause == cause)
    assert lab.run(job, **plan | finding.fix).plan != runs[0].plan


def test_a_diff_gives_the_change_by_cause_on_one_axis():
    before, after = lab.Timeline(kernels(9, 1)), lab.Timeline(kernels(5, 5))
    change = lab.diff(before, after)
    assert change.table.change.to_dict() == {"imbalance": -4, "kernel": 0}
    assert "1.80× faster" in repr(change)
    top, middle, _ = change.figure().axes
    assert top.get_xlim() == middle.get_xlim() == (0, 9)
    with pytest.raises(lab.LabError, match="not a int"):
        lab.diff(before, 3)


def test_no_compiler_leaves_out_the_arithmetic_that_a_probe_counts(pair):
    device = lab.devices(pair)[1]
    lab.probe(device)
    most_per_cycle = 1024 * device.compute_units  # several times what any unit can do
    assert device.limits["flops"] < most_per_cycle * 10e9


def test_a_probe_measures_every_limit_and_later_timelines_carry_them():
    probe = lab.probe("cpu")
    assert (probe.table.drop(columns="duplex cost (%)") > 0).all().all()
    assert probe.table["duplex cost (%)"].between(0, 100).all()
    assert set(probe.transfers.path) == {"copy", "staged", "pinned"}
    limits = lab.run(add_job()[0], devices="cpu").devices[0].limits
    assert limits["link"] == pytest.approx(probe.table["link (GB/s)"].iloc[0] * 1e9)
    assert probe.figure()
