"""The way of an array to a discrete device, on a CPU whose memory is treated as its own."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
from jobs import ADD, MIX, add_job, unseen

import lab
from lab.devices import quirks
from lab.devices.pool import PROCESS_POOL
from lab.engine import placement, workspace
from lab.experiments.bench import warm_run
from lab.jobs.work import afresh
from lab.memory import store


@pytest.fixture(autouse=True)
def discrete(monkeypatch):
    monkeypatch.setattr(quirks, "alignment_in_place", lambda _queue: 0)
    monkeypatch.setattr(PROCESS_POOL, "_workers", {})
    monkeypatch.setattr(workspace, "_workspaces", weakref.WeakValueDictionary())


def checked_runs(n, count, **plan):
    job, a, expected = add_job(n)
    start, runs = a.copy(), []
    for _ in range(count):
        a[:] = start
        runs.append(lab.run(job, devices="cpu", **plan))
        assert np.array_equal(a, expected)
    return runs


def pins(run):
    return run.spans[run.spans.name.str.startswith("pin ")]


def test_small_arrays_are_pinned_by_their_second_run():
    assert [len(pins(run)) for run in checked_runs(100_000, 3)] == [0, 2, 0]
    assert [len(pins(run)) for run in checked_runs(2**19, 2, transfer="pinned")] == [2, 0]


@pytest.mark.parametrize("chunks", [None, 7])
def test_large_arrays_are_pinned_over_four_runs_and_are_right_meanwhile(monkeypatch, chunks):
    monkeypatch.setattr(store, "_SMALLEST_PIN", 2**18)
    monkeypatch.setattr(placement, "_LEAST_PINNED", 1)
    runs = checked_runs(2**19 + 3, 6, chunks=chunks)
    counts = [len(pins(run)) for run in runs]
    assert counts[0] == counts[-1] == 0
    assert 3 <= max(counts) <= 5
    assert sum(pins(run).bytes.sum() for run in runs) == 2 * 4 * (2**19 + 3)


def test_arrays_stay_pinned_from_one_job_to_the_next_and_are_then_let_go():
    x = np.zeros(100_000, np.uint32)
    runs = [lab.run(lab.Job(MIX, x.size, [x, value]), devices="cpu") for value in (1, 2, 3, 4)]
    assert (x == ((31 + 2) * 31 + 3) * 31 + 4).all()
    assert [len(pins(run)) for run in runs] == [0, 1, 0, 0]
    alive = weakref.ref(x)
    del x
    lab.run(add_job(64)[0], devices="cpu")
    assert alive() is None


def test_a_job_on_arrays_that_another_has_pinned_does_not_keep_its_trial_chunks():
    first = replace(add_job(2**21)[0], kernel=unseen(ADD))  # a known one would need no trial
    second, plan = afresh(first), lab.Plan(devices="cpu")
    trial = lab.run(first, plan).chunks["size"].iloc[0]
    for job in (first, second):
        warm_run(job, plan, lambda: None)
    assert lab.run(second, plan).chunks["size"].iloc[0] > trial
