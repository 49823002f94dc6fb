"""What the lab says when timestamps are missing or wrong, or timings are noisy."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest
from jobs import add_job, spin_job
from timelines import CPU, span, split, trace

import lab
from lab.analysis.clocks import on_host_clock
from lab.analysis.kernels import compile_pauses, first_of_their_shape
from lab.devices import timestamps
from lab.experiments import measuring
from lab.experiments.compare import Comparison

INFO = cl.profiling_info
STAMPS = INFO.QUEUED, INFO.SUBMIT, INFO.START, INFO.END


@pytest.fixture
def driver_stamps(monkeypatch):
    """Have the driver report `distort(which, true value)`, for a device that is new to the lab."""
    real = cl.Event.get_profiling_info

    def install(distort):
        monkeypatch.setattr(timestamps, "_ticks", {})
        monkeypatch.setattr(
            cl.Event, "get_profiling_info", lambda event, which: distort(which, real(event, which))
        )
        return replace(lab.devices("cpu")[0])

    return install


def no_clock(which, _):
    return STAMPS.index(which)  # as Mesa's rusticl does


def test_a_driver_with_no_clock_gets_no_verdict(driver_stamps):
    job, a, expected = add_job()
    run = lab.run(job, devices=driver_stamps(no_clock))
    assert np.array_equal(a, expected)
    findings = run.explain()
    assert repr(findings).startswith("Unknown: the driver gave impossible timestamps")
    assert all(each.is_paid_once for each in findings)
    assert "No finding" not in repr(findings)
    assert "unknown" in run.breakdown()
    assert "%" not in repr(run).splitlines()[0]
    assert run.figure()


def test_a_probe_ends_on_a_driver_with_no_clock(driver_stamps):
    table = lab.probe(driver_stamps(no_clock)).table.drop(columns="duplex cost (%)")
    assert ((table > 0) & (table < 1e6)).all().all()


def test_an_empty_capture_is_unknown():
    with lab.capture() as captured:
        pass
    said = repr(captured.timeline.explain())
    assert said.startswith("Unknown: no device command")
    assert "No finding" not in said


@pytest.mark.parametrize("bad", [0, 2**63])
def test_a_bad_submit_does_not_discard_a_good_start_and_end(driver_stamps, bad):
    device = driver_stamps(lambda which, value: bad if which == INFO.SUBMIT else value)
    spans = lab.run(spin_job(), devices=device).spans.query("device >= 0")
    assert spans.valid.all()
    assert (spans.end > spans.start).all()
    assert (np.diff(spans[["queued", "submit", "start", "end"]]) >= 0).all()


def test_a_clock_that_counts_ticks_is_scaled(driver_stamps):
    device = driver_stamps(lambda _, value: int(value / 41.67))  # as on Apple Silicon
    job = spin_job(2**17)
    runs = [lab.run(job, devices=device, chunks=1) for _ in range(4)]
    assert 0.5 < max(run.kernels.total[0] / run.wall for run in runs) <= 1


def test_the_scale_of_a_clock_is_fitted_to_its_commands():
    queued = np.linspace(0.1, 1, 10)
    true = queued[:, None] + [0, 1e-5, 1e-4, 0.05]
    ticks = ((true + 1000) * 1e9 / 41.67).astype(np.uint64)
    times, valid, _ = on_host_clock(ticks, queued[:, None] + [-1e-5, 1e-5], 1.1, 1.06)
    assert valid.all()
    assert times == pytest.approx(true, abs=1e-4)


@pytest.mark.parametrize(("error", "causes"), [(0.1, ["imbalance"]), (2, [])])
def test_a_clock_error_that_is_large_beside_the_run_allows_no_verdict(error, causes):
    devices = [replace(CPU, label=label, clock_error=error) for label in "ab"]
    findings = lab.Timeline(split(9, 1, devices=devices)).explain()
    assert [each.cause for each in findings] == causes
    assert repr(findings).startswith("Unknown: the clock of a") == (not causes)


@pytest.mark.parametrize(
    ("pauses", "compiles"),
    [
        ((0.005, 0), 0),
        ((0.008, 0), 1),
        ((0.008, 0.004), 0),
        ((0.08, 0), 1),
        ((0, 0.08), 0),
        ((0.08, 0.08), 1),
    ],
)
def test_only_a_long_pause_at_a_first_launch_is_a_compile(pauses, compiles):
    launches = [
        span(0, "kernel", at + pause, at + 0.5, queued=at, global_size=(64,))
        for at, pause in enumerate(pauses)
    ]
    commands = trace(2, launches, 1).spans
    assert len(compile_pauses(commands, first_of_their_shape(commands), "cpu")) == compiles


def compared(*samples):
    """The seconds of each device's runs alone, and then of those together."""

    def run(*seconds):
        sizes = [1000 // len(seconds)] * 2
        return lab.Timeline(split(*seconds, devices=len(seconds), sizes=sizes))

    *alone, together = samples
    runs = [[*map(run, own)] for own in alone] + [[run(each, each) for each in together]]
    return Comparison(runs, cold=False)


def test_an_efficiency_over_one_and_noisy_samples_are_remarked_on():
    assert not compared([10, 10, 10], [10, 10, 10], [5, 5, 5]).caveats
    assert "An efficiency of 1.52 is more" in repr(compared([10] * 3, [10] * 3, [3.3] * 3))
    noisy = compared([6, 10, 19], [10] * 3, [5] * 3)
    assert "The timings are noisy: a took 6 s to 19 s" in repr(noisy)
    assert "noisy" in repr(noisy.explain())


@pytest.mark.alone
def test_a_busy_machine_is_remarked_on(monkeypatch):
    monkeypatch.setattr(measuring.psutil, "cpu_count", lambda: 1)  # one other program is enough
    watch = measuring.LoadWatch()
    subprocess.run([sys.executable, "-c", "sum(range(3 * 10**7))"], check=True)
    assert "The machine was busy" in next(watch.caveats())
