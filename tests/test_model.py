"""The model's predictions, against timelines worked by hand and against real runs."""

import gzip
import json
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import pandas as pd
import pytest
from jobs import add_job
from timelines import CPU, GPU, span, split, trace, via

import lab
from lab.analysis.findings.evidence import Evidence
from lab.analysis.findings.plans import PlanRules
from lab.analysis.model.graph import Edit, Graph
from lab.analysis.model.model import Model, Saving
from lab.analysis.periods import Periods
from lab.records.trace import Chunk, WorkRecord, wait_table
from lab.records.tracefile import trace_of


def wall_after(timeline, **factors):
    """With the commands of each name made longer or shorter."""
    scaled = timeline.spans.name.map(factors).dropna()
    return Graph(timeline).finish(Edit(scaled=scaled))


def wall_under(timeline, **fix):
    return timeline.wall - Model(timeline, Periods()).saved_by_fix(fix).middle


def test_the_next_bottleneck_limits_a_saving():
    timeline = trace(10, [span(0, "kernel", 0, 10, name="a"), span(1, "kernel", 0, 7, name="b")])
    assert wall_after(timeline, a=0.9) == 9
    assert wall_after(timeline, a=0.2) == 7
    assert wall_after(timeline, b=0.2) == 10


def diamond():
    """b and c follow a on two devices, and d follows both. All were enqueued at the start."""
    times = {"a": (0, 0, 2), "b": (0, 2, 5), "c": (1, 2, 8), "d": (0, 8, 9)}
    spans = [span(d, "kernel", start, end, 0, name=n) for n, (d, start, end) in times.items()]
    waits = [(1, 0, "queue"), (2, 0, "event"), (3, 1, "queue"), (3, 2, "event")]
    return replace(trace(9, spans), waits=wait_table(waits))


@pytest.mark.parametrize(
    ("factors", "wall"),
    [({"a": 0.5}, 8), ({"b": 0}, 9), ({"c": 0}, 6), ({"b": 0, "c": 0.25}, 4.5), ({"b": 3}, 12)],
)
def test_commands_wait_for_what_they_depend_on(factors, wall):
    assert wall_after(diamond(), **factors) == pytest.approx(wall)


def test_the_critical_path_runs_through_the_slower_branch():
    timeline = lab.Timeline(diamond())
    path = timeline.critical_path
    assert timeline.spans.name[path.span].tolist() == ["a", "c", "d"]
    assert path.end.tolist() == [2, 8, 9]


def test_a_host_that_is_slower_than_its_kernels_sets_the_pace():
    launches = [span(0, "kernel", 3 * k, 3 * k + 2) for k in range(4)]
    finish = span(-1, "wait", 9, 11, chunk=-1)
    assert wall_after(trace(11, [*launches, finish], 1), x=0.5) == pytest.approx(10)


def test_a_host_that_waits_for_each_kernel_gains_from_each():
    launches = [span(0, "kernel", 3 * k, 3 * k + 2) for k in range(4)]
    waits = [span(-1, "wait", 3 * k, 3 * k + 2, chunk=-1, name="finish") for k in range(4)]
    graph = Graph(timeline := trace(11, [*launches, *waits], 1))
    assert wall_after(timeline, x=0.5) == pytest.approx(7)
    assert graph.finish(Edit(unblocked=Periods.between(0, 11))) == pytest.approx(8)
    on_the_path = lab.Timeline(timeline).critical_path
    assert (on_the_path.end - on_the_path.start)[on_the_path.span < 0].sum() == pytest.approx(3)


@pytest.mark.parametrize(("share", "wall"), [(0.25, 3), (0.1, 3.6), (0.75, 9), ((0, 1), 4)])
def test_each_device_s_time_follows_its_new_share(share, wall):
    """Alone, the CPU would take 12 and the GPU 4."""
    assert wall_under(split(6, 2, devices=[CPU, GPU]), share=share) == pytest.approx(wall, 0.01)


def test_a_device_s_copies_follow_its_share_too():
    """Alone, the CPU would take 8, and the GPU 3 + 2 + 3."""
    devices = [via("zero-copy", CPU), via("pinned")]
    timeline = split(2, (2.25, 1.5, 2.25), devices=devices, sizes=(250, 750), share=0.25)
    assert wall_under(timeline, share=0.5) == pytest.approx(4, 0.01)


@pytest.mark.parametrize(
    ("stages", "duplex", "chunks", "wall"),
    [
        ((2, 5, 2), 0, 4, 0.5 + 5 + 0.5),
        ((2, 5, 2), 0, 16, 0.125 + 5 + 0.125),
        ((4, 1, 2), 0, 4, 4 + 0.25 + 0.5),
        ((4, 1, 4), 0.5, 4, 4 + 3 * 0.5 + 0.25 + 1),  # three downloads run beside an upload
    ],
)
def test_a_pipeline_fills_runs_at_its_slowest_stage_and_drains(stages, duplex, chunks, wall):
    timeline = split(stages, devices=[via("pinned", duplex=duplex)], sizes=[1024])
    assert wall_under(timeline, chunks=chunks) == pytest.approx(wall, 0.01)


def test_a_cpu_that_stops_copying_gains_only_until_the_gpu_is_the_last():
    devices = [via("copy", CPU), via("copy", link=10**9)]
    timeline = split((4, 2, 4), (1, 5, 1), devices=devices, transfer="copy")
    assert wall_under(timeline, transfer="auto") == pytest.approx(7, 0.01)


def chain(repeat, merge=0):
    """In each step a takes 3 and b takes 1, for equal halves. Alone, b would take 2."""
    spans, chunks, period = [], [], 3 + merge
    for step in range(repeat):
        for device, took in enumerate((3, 1)):
            number, at = len(chunks), step * period
            spans.append(span(device, "kernel", at, at + took, at if merge else 0, number))
            chunks.append(Chunk(number, device, 500 * device, 500, took, 0, took, repetition=step))
        spans += [span(-1, "merge", at + 3, at + period, chunk=-1)] * bool(merge)
    timeline = trace(repeat * period, spans, [CPU, GPU], chunks, policy="static", how="ahead")
    return replace(timeline, work=WorkRecord("chain"))


@pytest.mark.parametrize(
    ("merge", "share", "step"), [(0, 0.25, 1.5), (0, (0, 1), 2), (2, 0.25, 3.5), (2, (0, 1), 2)]
)
def test_every_step_of_a_chain_gains_and_one_device_has_nothing_to_merge(merge, share, step):
    assert wall_under(chain(10, merge), share=share) == pytest.approx(10 * step, 0.02)


def fed_slowly():
    """The host spends 3 on each of 8 chunks, whose kernels take 1."""
    spans = [span(0, "kernel", 3 * n + 3, 3 * n + 4, chunk=n) for n in range(8)]
    chunks = [Chunk(n, 0, 128 * n, 128, 1, 0, 1) for n in range(8)]
    timeline = trace(25, spans, [GPU], chunks, policy="static")
    return replace(timeline, waits=wait_table((n + 1, n, "queue") for n in range(7)))


def test_fewer_chunks_spare_the_host_and_not_the_kernels():
    """With 2 chunks, the host's 3 for the second are hidden under the first's kernel of 4."""
    assert wall_under(fed_slowly(), chunks=2) == pytest.approx(3 + 8, abs=3)


def test_a_small_depth_keeps_a_gpu_s_stages_apart_however_many_chunks_it_has():
    timeline = split((2, 5, 2), devices=[via("pinned", duplex=0)], sizes=[1024], depth=1)
    assert wall_under(timeline, chunks=8) == pytest.approx(9, 0.01)


def test_more_chunks_cost_the_host_more():
    assert wall_under(fed_slowly(), chunks=32) == pytest.approx(32 * 3, 0.1)


def test_no_change_of_route_makes_a_cpu_s_kernels_shorter():
    """The chunks have 2 or 3 work-groups, which is no whole number on average."""
    sizes, spans, chunks = [2, 2, 3, 2, 2], [], []
    for number, size in enumerate(sizes):
        at, shape = sum(sizes[:number]), {"global_size": (64 * size,), "local_size": (64,)}
        spans.append(span(0, "kernel", at, at + size, 0, number, **shape))
        chunks.append(Chunk(number, 0, 64 * at, 64 * size, size, 0, size))
    core = replace(via("staged", CPU), compute_units=1)
    timeline = trace(11, spans, [core], chunks, policy="static", transfer="staged")
    assert wall_under(timeline, transfer="auto") == pytest.approx(11, 0.01)
    assert wall_under(timeline, chunks=1) == pytest.approx(11, 0.01)


def test_the_recorded_gpu_add_is_predicted_to_be_about_as_fast_as_its_repair():
    naive, repaired = lab.recording("naive"), lab.recording("repaired")
    saved = naive.wall - wall_under(naive.trace, policy="auto", transfer="auto", depth=None)
    assert saved == pytest.approx(naive.wall - repaired.wall, rel=0.2)


def test_pinned_copies_run_at_the_probed_rate():
    timeline = split((5, 2, 3), devices=[via("copy", link=4 * 10**9)], sizes=[9], transfer="copy")
    assert wall_under(timeline, transfer="auto") == pytest.approx(2 + 8 / 4, 0.01)


def test_predictions_hold_for_runs_that_were_recorded_on_a_cpu_and_a_gpu():
    """Each is a random plan's timeline, with fixes that were then timed on the same machine."""
    path, close = Path(__file__).parent / "traces" / "random_plans.json.gz", []
    for case in json.loads(gzip.decompress(path.read_bytes())):
        model = Model(trace_of(case["timeline"], path), Periods())
        for fix, saved in case["savings"]:
            fix = {k: tuple(v) if isinstance(v, list) else v for k, v in fix.items()}
            tolerance = max(0.2 * saved, 0.05 * model.warm)
            close.append(abs(model.saved_by_fix(fix).middle - saved) <= tolerance)
    assert len(close) > 30
    assert sum(close) >= 0.85 * len(close)


def test_a_chain_with_a_depth_of_one_is_told_to_drop_it():
    trace = lab.run(lab.workload("stencil", "1Ki"), devices="cpu", depth=1).trace
    rules = PlanRules(Evidence(trace), Model(trace, Periods()))
    assert [each.fix for each in rules.settings()] == [{"depth": None}]


def on_an_h100(name):
    return lab.load(Path(__file__).parent / "traces" / f"h100_{name}.json.gz")


def test_fewer_pageable_copies_are_not_promised_to_save_what_may_be_unseen_copying():
    add = on_an_h100("add_in_256_pageable_chunks")
    least, most = Model(add.trace, Periods()).saved_by_fix({"chunks": 8})
    assert least < 0.1 * add.wall < 0.8 * add.wall < most
    assert all("transfer" in each.fix for each in add.explain())


@pytest.mark.parametrize(("least", "expected"), [(0.75, ["modelled"]), (0.3, ["at most"]), (0, [])])
def test_the_cautious_saving_decides_whether_a_fix_is_offered_and_how(least, expected, monkeypatch):
    run = on_an_h100("mandelbrot_share_0.3")
    saving = Saving(least * run.wall, 0.8 * run.wall)
    monkeypatch.setattr(
        Model, "saved_by_fix", lambda _, fix: saving if "devices" in fix else Saving(0, 0)
    )
    assert [each.basis for each in run.explain() if each.fix] == expected


def test_a_device_that_can_do_next_to_nothing_is_named_even_if_auto_looks_better(monkeypatch):
    run = on_an_h100("mandelbrot_share_0.3")

    def saving(_, fix):
        part = 0.99 if fix.get("policy") == "auto" else 0.95 * ("devices" in fix)
        return Saving(part * run.wall, part * run.wall)

    assert run.explain()[0].cause == "no-gain"
    monkeypatch.setattr(Model, "saved_by_fix", saving)
    assert run.explain()[0].cause == "no-gain"


@pytest.mark.parametrize("plan", [{}, {"chunks": 6, "transfer": "copy"}, {"depth": 1, "chunks": 9}])
@pytest.mark.parametrize("name", ["triad", "histogram", "stencil"])
def test_an_unchanged_replay_of_a_real_run_takes_the_run_s_time(pair, name, plan):
    run = lab.run(lab.workload(name, "64Ki"), devices=pair, **plan)
    slack = 4 * max(device.clock_error or 0 for device in run.devices)
    assert Graph(run.trace).finish(Edit()) == pytest.approx(run.wall, rel=0.1, abs=slack)
    path = run.critical_path
    assert (path.start.iloc[0], path.end.iloc[-1]) == (0, pytest.approx(run.wall))
    pd.testing.assert_series_equal(path.start[1:], path.end.shift()[1:], check_names=False)


@pytest.mark.alone
def test_a_hook_s_predicted_cost_is_what_removing_it_saves():
    job, plan = add_job()[0], {"devices": "cpu/2", "chunks": 8}
    hooked = [lab.run(job, **plan, on_read=lambda _: time.sleep(0.02)) for _ in range(4)]
    finding = hooked[-1].explain()[0]
    fixed = median(lab.run(job, **plan).wall for _ in range(5))
    assert (finding.cause, finding.basis) == ("hook", "modelled")
    assert finding.seconds == pytest.approx(hooked[-1].wall - fixed, rel=0.2)
