"""The fixes that are proposed for real runs, and `advise`, which tries them."""

import random
import subprocess
import sys
import time

import numpy as np
import pytest
from jobs import add_job, spin_job

import lab
from lab.experiments import advise as advising
from lab.records.finding import Finding, Findings

WORK = {
    "job": lambda: lab.workload("triad", "256Ki"),
    "merged": lambda: lab.workload("histogram", "256Ki"),
    "chain": lambda: lab.workload("stencil", "16Ki"),
    "list": lambda: [spin_job(2**10, steps) for steps in (4000, 100, 100, 100, 2000, 100)],
}


def behaviour(run):
    """What a plan came to: its settings as they took effect, and each device's chunks."""
    chunks = sorted(zip(run.chunks.device, run.chunks["size"], strict=True))
    commands = run.spans.query("device >= 0")
    depth = run.plan.depth and min(run.plan.depth, run.chunks.device.value_counts().max())
    routes = [device.routes for device in run.devices]
    return chunks, len(commands), routes, depth, run.plan.how, run.plan.policy == "auto"


def random_plan(draw, kind):
    plan = {
        "share": draw.choice([None, 0.05, 0.3, 0.9]) if kind != "list" else None,
        "chunks": draw.choice([None, 2, 8, 64 if kind in ("job", "merged") else 4]),
        "transfer": draw.choice([None, "copy", "staged"]),
        "depth": draw.choice([None, 1, 2]),
        "how": draw.choice([None, "wait", "roundtrip"]) if kind == "chain" else None,
        "policy": draw.choice([None, "static"]),
    }
    return {name: value for name, value in plan.items() if value is not None}


@pytest.mark.parametrize("kind", WORK)
def test_every_fix_of_a_random_plan_runs_and_changes_what_happens(pair, kind):
    draw, work, tried = random.Random(kind), WORK[kind](), 0
    for _ in range(6):
        plan = {"devices": pair, **random_plan(draw, kind)}
        run = [lab.run(work, **plan) for _ in range(2)][-1]
        for finding in run.explain():
            assert finding.seconds <= run.wall
            if finding.fix:
                tried += 1
                fixed = lab.run(work, **plan | finding.fix)
                assert behaviour(fixed) != behaviour(run), (plan, finding.fix)
    assert tried or kind == "list"  # its plans differ little


@pytest.mark.alone
@pytest.mark.parametrize(
    ("cause", "make", "plan"),
    [
        ("imbalance", lambda: spin_job(2**17), {"share": 0.98}),
        ("imbalance", lambda: lab.Chain([spin_job(2**16)], 4), {"share": 0.95}),
        (
            "imbalance",
            lambda: [spin_job(2**15, steps) for steps in [4000] * 4 + [10] * 4],
            {"policy": "static", "chunks": 2},
        ),
        ("launch", lambda: add_job(2**17)[0], {"chunks": 512}),
        ("hook", lambda: add_job()[0], {"chunks": 4, "on_read": lambda chunk: time.sleep(0.02)}),
        ("host", lambda: add_job()[0], {"policy": lambda state: time.sleep(0.02) or 30_000}),
        ("transfer", lambda: add_job(2**23)[0], {"share": 0.5, "transfer": "copy"}),
    ],
)
def test_a_real_fault_is_named_and_its_fix_runs(cause, make, plan):
    work, plan = make(), {"devices": "cpu/2", **plan}
    runs = [lab.run(work, **plan) for _ in range(4)]
    tops = [findings[0] for run in runs[1:] if (findings := run.explain())]
    finding = next(each for each in tops if each.cause == cause)
    assert lab.run(work, **plan | finding.fix).plan != runs[0].plan


@pytest.mark.alone
def test_a_chain_that_is_slower_on_two_devices_is_told_to_use_one():
    chain, plan = lab.workload("stencil", "4Ki"), {"devices": "cpu/2", "transfer": "copy"}
    findings = lab.compare(chain, **plan, share=0.5).explain()
    alone = next(each for each in findings if "alone" in each.text)
    assert lab.run(chain, **plan | alone.fix).chunks.device.nunique() == 1


def sleeping(chunk):
    time.sleep(0.01)


@pytest.mark.alone
def test_advise_measures_a_fix_and_leaves_the_job_s_arrays_alone():
    job, a, _ = add_job()
    before = a.copy()
    advice = lab.advise(job, steps=1, repeats=5, devices="cpu", chunks=4, on_read=sleeping)
    assert np.array_equal(a, before)
    best = advice[0]
    assert (best.cause, best.fix["on_read"], best.basis) == ("hook", None, "measured")
    assert best.low < best.seconds < best.high
    assert 0.03 < best.seconds < advice.run.wall
    assert "measured (" in repr(advice)


def propose(monkeypatch, fixes_for):
    def explain(run):
        return Findings(Finding("hook", 1, "Try it.", fix) for fix in fixes_for(run.plan))

    monkeypatch.setattr(advising.Run, "explain", explain)


@pytest.mark.alone
def test_advise_drops_a_fix_that_does_not_help_or_cannot_run(monkeypatch):
    propose(monkeypatch, lambda plan: [{"on_read": sleeping}, {"share": 7}])
    advice = lab.advise(add_job()[0], repeats=3, devices="cpu")
    assert advice == []
    assert [each.fix for each in advice.dropped] == [{"share": 7}, {"on_read": sleeping}]
    assert "× slower" in advice.dropped[1].text
    assert "No fix made it faster" in repr(advice)


@pytest.mark.alone
@pytest.mark.parametrize(("steps", "fixed"), [(1, {"on_kernel"}), (2, {"on_kernel", "on_read"})])
def test_advise_goes_on_from_the_best_fix(monkeypatch, steps, fixed):
    propose(monkeypatch, lambda plan: [{"on_kernel" if plan.on_kernel else "on_read": None}])
    hooks = {"on_kernel": sleeping, "on_read": sleeping}
    assert set(lab.advise(add_job()[0], steps, 3, devices="cpu", **hooks)[0].fix) == fixed


@pytest.mark.parametrize("keywords", [{"steps": 0}, {"repeats": 1}, {"share": "half"}])
def test_advise_refuses_what_it_cannot_use(keywords):
    with pytest.raises(lab.LabError, match=next(iter(keywords))):
        lab.advise(add_job()[0], **keywords)


@pytest.mark.alone
def test_the_command_tries_the_fixes():
    command = [
        "-m",
        "lab",
        "run",
        "fill",
        "--n",
        "64Ki",
        "--devices",
        "cpu",
        "--chunks",
        "256",
        "--advise",
    ]
    output = subprocess.run([sys.executable, *command], capture_output=True, check=True).stdout
    assert b"The plan as given takes" in output
    assert b"measured (" in output
