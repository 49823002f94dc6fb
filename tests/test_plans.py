import dataclasses
import inspect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import add_job

import lab
from lab.records.plan import PlanKeywords


@pytest.mark.parametrize(
    ("typed", "count"),
    [
        (1000000, 10**6), (1e6, 10**6), ("1e6", 10**6), ("1_000_000", 10**6), (" 4M", 4 * 10**6),
        ("4Mi", 4 * 2**20), ("1.5ki", 1536), ("200 Mi", 200 * 2**20), (np.int64(7), 7),
        (1e16, 10**16), ("9007199254740993", 2**53 + 1),
    ],
)  # fmt: skip
def test_sizes(typed, count):
    assert lab.parse_size(typed) == count


@pytest.mark.parametrize("typed", ["", "0", -4, 1.5, "1,000", "4MB", "nan", True, None, "1e999"])
def test_what_is_not_a_size(typed):
    with pytest.raises(lab.LabError, match="4Mi"):
        lab.parse_size(typed)


@given(st.integers(1, 2**20), st.sampled_from([1, 1000, 1024, 2**20, 10**9]))
def test_a_formatted_size_reads_back(count, unit):
    assert lab.parse_size(lab.format_size(count * unit)) == count * unit


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.0123, "12.3 ms"), (0.99996, "1 s"), (-4e-7, "0 µs"), (1234.5, "1234 s")],
)
def test_durations(seconds, text):
    assert lab.format_seconds(seconds) == text


@pytest.mark.parametrize(
    ("keywords", "policy"),
    [({}, "auto"), ({"share": 0.3}, "static"), ({"chunks": 4}, "dynamic"),
     ({"share": 0.3, "chunks": 4}, "static"), ({"policy": "guided", "chunks": 4}, "guided")],
)  # fmt: skip
def test_keywords_imply_a_policy(keywords, policy):
    plan = lab.Plan.from_keywords(keywords)
    assert plan.policy == policy
    assert lab.Plan.from_keywords(plan.keywords()) == plan


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"share": 30}, "0.3 for 30%"),
        ({"share": -0.1}, "from 0 to 1"),
        ({"share": float("nan")}, "from 0 to 1"),
        ({"share": "half"}, "from 0 to 1"),
        ({"share": [0.5, 0.2]}, "add up to 0.7"),
        ({"share": [0.2, 0.3, 0.5]}, "3 fractions for 2"),
        ({"share": 0.5, "devices": "cpu"}, "devices='pair'"),
        ({"share": 0.5, "policy": "guided"}, "static"),
        ({"chunks": 0}, "1 or more"),
        ({"chunks": 2, "policy": len}, "Drop chunks"),
        ({"depth": 1.5}, "whole number"),
        ({"transfer": "dma"}, "'pinned'"),
        ({"timeout": 0}, "positive"),
        ({"on_read": 3}, "function"),
        ({"shares": 0.5}, "It has .*'share'"),
    ],
)
def test_a_bad_plan_is_refused_before_anything_is_written(keywords, message):
    job, a, _ = add_job(100)
    before = a.copy()
    with pytest.raises(lab.LabError, match=message):
        lab.run(job, **{"devices": "cpu/2", **keywords})
    assert np.array_equal(a, before)


def test_a_plan_checks_itself_and_goes_wherever_its_keywords_go():
    with pytest.raises(lab.LabError, match="'pinned'"):
        lab.Plan(transfer="dma")
    job, plan = add_job(4096)[0], lab.Plan(devices="cpu/2", chunks=4)
    run = lab.run(job, plan)
    assert (run.plan, len(run.chunks)) == (plan, 4)
    assert lab.run(job, run.plan, share=0.25).plan == lab.Plan("cpu/2", share=0.25, chunks=4)
    assert len(lab.verify(job, plan).devices) == 2
    assert lab.compare(job, repeats=1, plan=plan).run.plan == plan
    assert lab.sweep(job, {"depth": [1]}, 1, plan=plan).table.status.tolist() == ["ok"]
    with pytest.raises(lab.LabError, match=r"not a lab\.Plan"):
        lab.run(job, "cpu")


@pytest.mark.parametrize("function", [lab.run, lab.verify, lab.compare, lab.sweep, lab.explore])
def test_editors_see_every_plan_keyword(function):
    names = {field.name for field in dataclasses.fields(lab.Plan)}
    assert names <= set(inspect.signature(function).parameters)
    assert names == set(PlanKeywords.__annotations__)


def test_a_policy_and_a_hook_are_given_exported_types():
    seen = []
    lab.run(add_job(64)[0], policy=lambda s: seen.append(s) or 64, on_read=seen.append)
    assert list(map(type, [*seen, lab.devices()[0]])) == [lab.State, lab.Chunk, lab.Device]


def test_a_policy_that_was_given_outlasts_the_share_that_would_imply_it():
    job = lab.workload("fill", 64)
    for plan, policy in [
        (lab.Plan(policy="static", share=0.3), "static"),
        (lab.Plan(share=0.3), "auto"),
    ]:
        assert lab.run(job, plan, devices="cpu/2", share=None).plan.policy == policy
