"""Findings on timelines worked by hand, and on real traces of known programs."""

from dataclasses import replace
from pathlib import Path

import pytest
from timelines import CPU, GPU, span, split, stages, trace, via

import lab
from lab.analysis.findings.comparison import explain_comparison
from lab.analysis.findings.explain import explain
from lab.records.trace import Chunk

TRACES = Path(__file__).parent / "traces"
GB, MS = 10**9, 1e-3


def host(kind, start, end, **keywords):
    return span(-1, kind, start, end, chunk=-1, **keywords)


def causes(findings):
    return [each.cause for each in findings]


def trips(up_name="x", at=0):
    return [
        span(0, "kernel", at, at + 1),
        span(0, "download", at + 1, at + 4, size=90 * GB),
        span(0, "upload", at + 4, at + 7, size=90 * GB, name=up_name),
        span(0, "kernel", at + 7, at + 8),
    ]


def one_gpu(seconds, route="pinned", limits=None, **plan):
    return split(seconds, devices=[via(route, **limits or {})], sizes=[1024], **plan)


PLANS = [
    ("imbalance", 3, {"share": 0.25}, split(6, 2, devices=[CPU, GPU])),
    ("imbalance", 4, {"policy": "auto", "share": None, "chunks": None}, split(9, 1)),
    (
        "no-gain",
        98,
        {"devices": "H100", "share": None, "policy": "static", "chunks": None},
        split(100, 1, devices=[CPU, GPU]),
    ),
    ("no-overlap", 3.75, {"chunks": 16}, one_gpu((2, 5, 2))),
    (
        "transfer",
        8,
        {"transfer": "auto"},
        split((5, 2, 3), devices=[via("copy", CPU)], sizes=[1024], transfer="copy"),
    ),
]


@pytest.mark.parametrize(("cause", "seconds", "fix", "timeline"), PLANS, ids=[c[0] for c in PLANS])
def test_a_plan_with_one_fault_gets_one_fix(cause, seconds, fix, timeline):
    (finding,) = explain(timeline)
    assert (finding.cause, finding.fix, finding.basis) == (cause, fix, "modelled")
    assert finding.seconds == pytest.approx(seconds, rel=0.02)


def test_two_faults_that_hide_each_other_are_fixed_together():
    """Without the CPU, the GPU would copy for as long. With no copying, the CPU would be last."""
    devices = [via("copy", CPU), via("copy", link=20 * GB, duplex=0)]
    slow = split(
        (0.1, 9.8, 0.1), (4.5, 0.5, 4.5), devices=devices, sizes=(50, 950), transfer="copy"
    )
    best = explain(slow)[0]
    assert (best.fix["transfer"], best.fix["devices"]) == ("auto", "H100")
    assert best.seconds > 9


PROGRAMS = [
    ("roundtrip", 6, trace(8, trips(), [GPU])),
    ("serialized", 4, trace(10, [span(0, "kernel", 0, 4), span(1, "kernel", 4, 10)])),
    (
        "serialized",
        4,
        trace(10, [span(0, "kernel", 0, 4, lane="1"), span(0, "kernel", 4, 10, lane="2")], 1),
    ),
    ("imbalance", 4, trace(9, [span(0, "kernel", 0, 9), span(1, "kernel", 0, 1)])),
    ("no-overlap", 4, trace(9, stages(2, 5, 2, 50 * GB), [GPU])),
    (
        "launch",
        99 * 0.6 * MS,
        trace(0.0994, [span(0, "kernel", k * MS, (k + 0.4) * MS) for k in range(100)], 1),
    ),
    (
        "underfilled",
        7,
        trace(
            8,
            [span(0, "kernel", 0, 8, global_size=(512,), local_size=(256,))],
            [replace(GPU, compute_units=16)],
        ),
    ),
]


@pytest.mark.parametrize(("cause", "seconds", "timeline"), PROGRAMS, ids=[c[0] for c in PROGRAMS])
def test_a_program_s_saving_is_only_an_upper_bound(cause, seconds, timeline):
    (finding,) = explain(timeline)
    assert (finding.cause, finding.fix, finding.basis) == (cause, {}, "at most")
    assert finding.seconds == pytest.approx(seconds, rel=0.02)


@pytest.mark.parametrize("good", [split(10, 9.5), trace(9, [span(0, "kernel", 0, 9)], 1)])
def test_a_good_run_has_no_finding(good):
    assert explain(good) == []
    assert "No finding" in repr(explain(good))
    assert "the kernels themselves, most of all “x”" in repr(explain(good))


def test_other_data_going_up_is_no_roundtrip():
    assert "roundtrip" not in causes(explain(trace(8, trips("y"), [GPU])))


def test_start_up_comes_last_and_does_not_hide_what_is_paid_every_time():
    findings = explain(trace(107, [host("build", 0, 99), *trips(at=99)], [GPU]))
    assert [(each.cause, each.seconds, each.is_paid_once) for each in findings] == [
        ("roundtrip", pytest.approx(6), False),
        ("build", pytest.approx(99), True),
    ]


def test_imports_before_any_context_are_start_up_and_no_gap_in_a_pipeline():
    spans = [host("setup", 23, 23.1), span(0, "kernel", 23.1, 25)]
    (finding,) = explain(trace(25, spans, 1))
    assert (finding.cause, finding.is_paid_once) == ("setup", True)
    assert "imports, took 23 s" in finding.text


def test_builds_that_overlap_are_counted_once():
    spans = [host("build", 0, 14), host("build", 10, 20, name="y"), span(0, "kernel", 20, 22)]
    (finding,) = explain(trace(22, spans, 1))
    assert finding.seconds == pytest.approx(20)
    assert "Compiling took 20 s" in finding.text


def test_two_long_pauses_are_not_spread_over_every_launch():
    starts = [k * 52.7e-6 + 0.017 * (min(k, 2)) for k in range(100)]
    spans = [span(0, "kernel", at, at + 50e-6, queued=0) for at in starts]
    assert "launch" not in causes(explain(trace(starts[-1] + 50e-6, spans, 1)))


def test_queues_that_never_existed_together_did_not_take_turns():
    spans = [
        span(0, "kernel", 0, 4, lane="1"),
        host("setup", 4, 4.01, name="queue"),
        span(0, "kernel", 4.01, 10, lane="2"),
    ]
    assert explain(trace(10, spans, 1)) == []


@pytest.mark.parametrize("probed", [55, 6])
def test_a_probed_link_is_quoted_as_the_probe_gave_it(probed):
    timeline = trace(10, stages(8, 2, 0, 8 * GB), [via("copy", link=probed * GB)])
    assert f"at 8.0 GB/s, where the probe reached {probed}.0" in explain(timeline)[0].text


def test_names_stay_text():
    findings = explain(trace(10, [host("build", 0, 7, name="<b>"), span(0, "kernel", 7, 10)], 1))
    assert "“&lt;b&gt;”" in findings._repr_html_()


@pytest.mark.parametrize(
    ("name", "steady"),
    [
        ("batches_default", ["transfer", "launch"]),
        ("roundtrip_default", ["roundtrip"]),
        ("roundtrip_bytes", ["roundtrip"]),
        ("serial_default", ["serialized"]),
        ("serial_stages", ["serialized"]),
        ("serial_perkernel", []),
        ("zoo_default", ["host"]),
    ],
)
def test_real_traces_of_known_programs(name, steady):
    findings = lab.load(TRACES / f"{name}.json.gz").explain()
    assert causes(findings) == [*steady, "build"]
    assert ("which device" in "".join(findings.caveats)) == (name == "serial_perkernel")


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
    solo = [trace(t, [span(0, "kernel", 0, t)], 1, [Chunk(0, 0, 0, 1000, t)]) for t in alone]
    speedup = lab.speedup([min(alone)] * 3, [max(together)] * 3)
    findings = explain_comparison(solo, split(*together, devices=[CPU, GPU]), speedup)
    assert [(each.cause, round(each.seconds, 9), bool(each.fix)) for each in findings] == expected


def test_a_diff_gives_the_change_by_cause_on_one_axis():
    before, after = lab.Timeline(split(9, 1)), lab.Timeline(split(5, 5))
    change = lab.diff(before, after)
    assert change.table.change.to_dict() == {"imbalance": -4, "kernel": 0}
    assert change.speedup.is_unknown
    assert (
        change.headline == "From 9 s to 5 s, which rests on one run each and so may be only noise"
    )
    several = lab.diff([before] * 3, [after] * 3).headline
    assert several.endswith("1.8× faster; most came off waiting for another device")
    top, middle, _ = change.figure().axes
    assert top.get_xlim() == middle.get_xlim() == (0, 9)
    with pytest.raises(lab.LabError, match="not a int"):
        lab.diff(before, 3)
