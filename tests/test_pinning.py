"""The way of an array to a discrete device, on a CPU whose memory is treated as its own."""

from dataclasses import replace

import numpy as np
import pytest
from jobs import add_job

import lab
from lab.devices import quirks
from lab.devices.pool import PROCESS_POOL
from lab.engine import work_cache
from lab.experiments.warmup import warm_run
from lab.memory import store


@pytest.fixture(autouse=True)
def discrete(monkeypatch):
    monkeypatch.setattr(quirks, "alignment_in_place", lambda _queue: 0)
    monkeypatch.setattr(PROCESS_POOL, "_workers", {})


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


def allow_pinning_for(monkeypatch, seconds):
    monkeypatch.setattr(work_cache, "_PINNING_SHARE", 0)
    monkeypatch.setattr(work_cache, "_PINNING_SECONDS", seconds)


def test_a_small_array_is_pinned_by_its_second_run_however_slow_the_machine(monkeypatch):
    allow_pinning_for(monkeypatch, 0)
    assert [len(pins(run)) for run in checked_runs(100_000, 3)] == [0, 2, 0]


def test_a_large_array_waits_for_a_run_with_time_to_pin_it(monkeypatch):
    allow_pinning_for(monkeypatch, 0)
    assert [len(pins(run)) for run in checked_runs(2**19, 3)] == [0, 0, 0]
    assert [len(pins(run)) for run in checked_runs(2**19, 2, transfer="pinned")] == [2, 0]


@pytest.mark.parametrize("chunks", [None, 7])
def test_a_partly_pinned_array_gives_the_right_answer(monkeypatch, chunks):
    ticks = iter(range(10**6))
    monkeypatch.setattr(store, "_SMALLEST_PIN", 2**19)
    for module in (store, work_cache):  # each look at the clock takes a second
        monkeypatch.setattr(module, "perf_counter", lambda: next(ticks))
    allow_pinning_for(monkeypatch, 3.5)
    runs = checked_runs(2**19 + 3, 6, chunks=chunks)
    assert [len(pins(run)) for run in runs] == [0, 3, 3, 2, 0, 0]
    assert sum(pins(run).bytes.sum() for run in runs) == 2 * 4 * (2**19 + 3)


def test_a_job_on_arrays_that_another_has_pinned_does_not_keep_its_trial_chunks():
    first = add_job(2**21)[0]
    second, plan = replace(first), lab.Plan(devices="cpu")
    for job in (first, second):
        warm_run(job, plan, lambda: None)
    trial = lab.run(replace(first), plan).chunks["size"].iloc[0]
    assert lab.run(second, plan).chunks["size"].iloc[0] > trial
