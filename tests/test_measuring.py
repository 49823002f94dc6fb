"""The one verdict, the one timing loop, and what is said while they work."""

import os
import signal
import subprocess
import sys
import time
from itertools import cycle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import add_job, spin_job
from timelines import split

import lab
from lab.experiments import advise as advising
from lab.experiments import compare as comparing
from lab.experiments.bench import Bench
from lab.experiments.measuring import Budget, Candidate, measure
from lab.records import progress
from lab.records.finding import Finding, Findings
from lab.records.points import Point

SAMPLES = st.lists(st.floats(0.9, 1.2), min_size=1, max_size=12)


@pytest.mark.parametrize(
    ("before", "after", "outcome", "words"),
    [
        ([4, 4.1, 4.2], [2, 2.05, 2.1], "faster", "2.0× faster"),
        ([1] * 3, [1.08] * 3, "slower", "1.08× slower"),
        ([1.01] * 3, [1] * 3, "same", "the same, within 5%"),
        ([1, 1.1, 1.3], [0.9, 1, 1.2], "unknown", "from 1.6× slower to 1.9× faster)"),
        ([4], [2, 2, 2], "unknown", "(one run is too few to say)"),
    ],
)
def test_a_speedup_claims_no_more_than_the_noise_allows(before, after, outcome, words):
    speedup = lab.speedup(before, after)
    assert getattr(speedup, f"is_{outcome}")
    assert str(speedup).endswith(words)


@given(SAMPLES, SAMPLES)
def test_exactly_one_outcome_is_true_and_it_turns_round_with_the_two(before, after):
    one, back = lab.speedup(before, after), lab.speedup(after, before)
    assert one.is_faster + one.is_slower + one.is_same + one.is_unknown == 1
    assert (one.is_faster, one.is_slower) == (back.is_slower, back.is_faster)


def timed(*times, budget=1.0, **keywords):
    """Each is a function that gives a run's seconds, or a list of those to go round."""
    runs = [each if callable(each) else cycle(each).__next__ for each in times]
    measure(candidates := [Candidate("", run) for run in runs], Budget(budget), **keywords)
    return [each.samples for each in candidates]


@pytest.mark.parametrize(
    ("times", "runs"),
    [
        ([[0.001], [0.0012]], [10, 10]),  # clear, and cheap
        ([[0.001], [0.01]], [10, 6]),  # a clear loser
        ([[0.5], [0.7]], [3, 3]),  # clear, and costly
        ([[0.5, 0.9], [0.7, 0.6]], [6, 6]),  # never clear
        ([[0.001, 0.002], [0.002, 0.001]], [200, 200]),
        ([[0.01], [0.02], [2]], [10, 6, 1]),  # hopeless
        ([[0.01], [2]], [10, 3]),  # the runner-up always gets a verdict
    ],
)
def test_it_goes_on_until_the_verdict_is_clear_or_the_budget_is_spent(times, runs):
    assert list(map(len, timed(*times))) == runs


@pytest.mark.parametrize("seconds", [0.004, 0.05, 0.4])
def test_noise_is_seldom_a_difference_and_a_quarter_is_found(seconds):
    random = np.random.default_rng(0)

    def noisy(factor, spread):
        return lambda: seconds * factor * (1 + spread * random.exponential())

    twins = [lab.speedup(*timed(noisy(1, 0.3), noisy(1, 0.3))) for _ in range(200)]
    assert sum(each.is_faster or each.is_slower for each in twins) <= 5
    apart = [lab.speedup(*timed(noisy(1.25, 0.03), noisy(1, 0.03))) for _ in range(40)]
    assert sum(each.is_faster for each in apart) >= 38


def test_a_noisy_best_point_does_not_hide_that_others_beat_a_slow_one():
    samples = {"noisy": [1, 1, 1, 1, 9, 9], "slow": [5] * 6, **dict.fromkeys("abcd", [2] * 6)}
    sweep = lab.Sweep([Point({"way": way}, samples=own) for way, own in samples.items()])
    assert sweep.ties.way.tolist() == ["noisy", *"abcd"]


def test_after_unknown_a_comparison_names_no_cause():
    def runs(*times, devices=1):
        sizes = [1000 // devices] * devices
        return [lab.Timeline(split(*[t] * devices, devices=devices, sizes=sizes)) for t in times]

    clear = lab.Comparison([runs(3, 3, 3)] * 2 + [runs(4, 4, 4, devices=2)], cold=False)
    assert "largest loss" in clear.headline
    assert [each.cause for each in clear.explain()] == ["contention"]
    noisy = lab.Comparison([runs(2, 3, 9)] * 2 + [runs(1, 4, 5, devices=2)], cold=False)
    assert noisy.verdict.is_unknown
    assert not any(word in repr(noisy) for word in ("loss", "Lost to", "contention"))
    assert (findings := noisy.explain()) == []
    assert findings.caveats[0].startswith("Unknown")


@pytest.mark.parametrize(
    ("walls", "is_kept"), [([0.02, 0.02, 0.09], False), ([0.02, 0.021, 0.02], True)]
)
def test_advise_does_not_take_noise_for_a_saving(monkeypatch, walls, is_kept):
    """The fix has the lower median both times."""
    times, real = {None: cycle([0.05, 0.051, 0.049]), 2: cycle(walls)}, Bench.run

    def run(self, plan):
        recording = (found := real(self, plan))._recording
        recording.ended = recording.origin + next(times[plan.depth])
        return found

    monkeypatch.setattr(Bench, "run", run)
    fix = Finding("host", 1, "Try it.", {"depth": 2})
    monkeypatch.setattr(advising.Run, "explain", lambda _: Findings([fix]))
    advice = lab.advise(add_job()[0], repeats=6, devices="cpu")
    assert (len(advice), len(advice.dropped)) == (is_kept, not is_kept)
    assert "No fix made it faster" not in repr(advice)


@pytest.mark.parametrize("part", [1 / 512, 1 / 8])
def test_a_part_of_the_range_is_spread_along_it_and_scaled_up(device, part):
    job = add_job(2**23)[0]
    run = comparing._on_part(Bench(job), lab.Plan(devices=device), part)
    assert part <= run.part < 1
    assert np.allclose(run.chunks.offset / 2**23, (np.arange(16) + 0.5) / 16, atol=1 / 32)
    assert run.chunks["size"].sum() == pytest.approx(2**23, rel=1e-3)
    assert run.breakdown().iloc[0].sum() == pytest.approx(run.wall)
    assert "estimate" in run.notes[0]


@pytest.mark.alone
def test_a_device_that_would_take_far_too_long_alone_is_timed_on_a_part():
    other = next((each for each in lab.devices() if each.driver != "PoCL"), None)
    source = """kernel void k(global float *x) {
        float sum = get_global_id(0);
        #ifdef POCL_DEVICE_ADDRESS_BITS
        for (int i = 0; i < 20000; i++) sum = sum * 0.5f + 1;
        #endif
        x[get_global_id(0)] = sum;
    }"""
    job = lab.Job(lab.Kernel(source), 2**22, [np.zeros(2**22, np.float32)])
    devices = [lab.devices("pocl")[0], other or pytest.skip("this machine has one driver")]
    result = lab.compare(job, devices=devices, share=0)
    assert "of the range, and its times are scaled up" in result.caveats[0]
    assert result.alone[0].wall > 20 * result.alone[1].wall
    assert result.losses.sum() == pytest.approx(result.together - result.ideal)


@pytest.mark.parametrize("function", [lab.compare, lab.advise])
def test_a_plan_may_follow_the_job(function):
    result = function(spin_job(256, 5), lab.Plan(devices="cpu/2", share=0.25), repeats=3)
    assert result.run.chunks["size"].tolist() == [64, 192]
    assert not getattr(result, "cold", False)


def test_cold_is_true_or_false():
    with pytest.raises(lab.LabError, match="devices="):
        lab.compare(spin_job(), "cpu")


def test_quick_work_shows_no_progress_and_inner_work_joins_the_outer(capfd):
    with progress.shown("quick"):
        progress.tell("hardly anything")
    assert capfd.readouterr() == ("", "")
    said = []
    with progress.told_to(said.append):
        lab.verify(lab.workload("fill", 64), devices="cpu")
    assert {"running the reference", "checking the plan"} <= set(said)


def test_slow_work_says_what_it_does_and_ctrl_c_ends_it():
    script = """import lab, time
job = lab.workload("fill", 64)
slow = lab.Job(job.kernel, 64, job.args, reference=lambda *_: time.sleep(60))
lab.verify(slow, devices="cpu")"""
    child, seen = subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE), b""
    deadline = time.monotonic() + 50
    while b"running the reference" not in seen and time.monotonic() < deadline:
        seen += os.read(child.stderr.fileno(), 1000)
    child.send_signal(signal.SIGINT)
    assert b"verify, " in seen
    assert b"KeyboardInterrupt" in child.communicate(timeout=20)[1]
