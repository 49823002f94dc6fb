"""Ctrl-C, forks and endless kernels: what must not hang, crash or write after the end."""

import os
import signal
import subprocess
import sys
import threading
import time
from itertools import count

import numpy as np
import pyopencl as cl
import pytest
from jobs import spin_job

import lab

WRAPS = [lambda job: job, lambda job: [job], lambda job: lab.Chain([job], 3)]


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored in the background
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def ctrl_c_after(seconds):
    threading.Timer(
        seconds, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]
    ).start()


def in_child(script):
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )


@pytest.mark.parametrize("plan", [{"drive": "threads"}, {"drive": "callbacks"}, {"how": "ahead"}])
def test_a_real_ctrl_c(plan):
    job = spin_job(2**12 if "how" in plan else 2**22, 20_000)
    work, plan = (
        (lab.Chain([job], 10**6), plan) if "how" in plan else (job, {"chunks": 4096, **plan})
    )
    lab.run(spin_job(2**12, 1), devices="cpu/2")
    ctrl_c_after(1)
    with pytest.raises(KeyboardInterrupt, match="Items written"):
        lab.run(work, devices="cpu/2", **plan)
    after = job.args[0].array.copy()
    time.sleep(0.05)
    assert np.array_equal(job.args[0].array, after)


@pytest.mark.parametrize("earlier_runs", [0, 3])
@pytest.mark.parametrize("transfer", ["auto", "copy"])
@pytest.mark.parametrize("wrap", WRAPS)
def test_ctrl_c_just_after_an_enqueue_leaves_nothing_running(
    wrap, transfer, earlier_runs, monkeypatch
):
    events, calls, aim = [], count(), None

    def aimed(real):
        def enqueue(*args, **keywords):
            events.append(real(*args, **keywords))
            if next(calls) == aim:
                signal.raise_signal(signal.SIGINT)
            return events[-1]

        return enqueue

    for name in ("enqueue_nd_range_kernel", "enqueue_copy"):
        monkeypatch.setattr(cl, name, aimed(getattr(cl, name)))
    plan = {"devices": "cpu", "share": 1, "transfer": transfer}
    for target in range(1 + (transfer == "copy")):
        work, aim = wrap(spin_job(2**14, 500)), None
        for _ in range(earlier_runs):
            lab.run(work, **plan)
        calls, aim = count(), target
        with pytest.raises(KeyboardInterrupt):
            lab.run(work, **plan)
        assert all(event.command_execution_status == 0 for event in events)


def test_ctrl_c_interrupts_a_hook_at_once():
    ctrl_c_after(0.3)
    with pytest.raises(KeyboardInterrupt):
        lab.run(spin_job(64, 1), devices="cpu", on_read=lambda _: threading.Event().wait())


ENDLESS = """
import signal, threading, lab, numpy as np
signal.signal(signal.SIGINT, signal.default_int_handler)
kernel = lab.Kernel("kernel void k(volatile global int *x) { while (*x != 7); }")
job = lab.Job(kernel, 1, [x := np.full(1, 7, np.int32)])
"""


@pytest.mark.parametrize(
    "work", ["job, transfer='pinned'", "job, drive='callbacks'", "lab.Chain([job])"]
)
@pytest.mark.parametrize("driver", ["pocl", "intel"])
def test_an_endless_kernel_is_reported_and_the_process_still_exits(driver, work):
    if driver not in [device.driver.lower()[: len(driver)] for device in lab.devices()]:
        pytest.skip(f"this machine has no {driver}")
    child = in_child(f"""{ENDLESS}
lab.run(job, devices="{driver}")
x[0] = 0
try:
    lab.run({work}, devices="{driver}", timeout=0.5)
except lab.RunTimeout as error:
    print(error, error.timeline)
    raise SystemExit(3)
""")
    assert (child.returncode, "still running" in child.stdout) == (3, True)


def test_a_second_ctrl_c_gives_up_on_the_kernel_of_a_job_that_has_run_before():
    child = in_child(f"""{ENDLESS}
for _ in range(5):
    lab.run(job, devices="cpu")
x[0] = 0
for seconds in (0.3, 0.6):
    threading.Timer(seconds, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
try:
    lab.run(job, devices="cpu")
except KeyboardInterrupt as error:
    print(error)
""")
    assert (child.returncode, "still running" in child.stdout) == (0, True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_worker_is_refused_only_once_its_parent_has_used_opencl():
    child = in_child("""
import multiprocessing, lab

def attempt(what):
    try:
        getattr(lab, what)(*[lab.workload("fill", 64)] * (what != "probe"), devices="cpu")
        return "ran"
    except lab.LabError as error:
        return "refused" if "spawn" in str(error) else str(error)

def forked(*whats):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.map(attempt, whats)

print(*forked("run"), attempt("run"), *forked("run", "verify", "compare", "probe"))
""")
    assert child.stdout.split() == ["ran"] * 2 + ["refused"] * 4


def test_verify_gives_up_on_an_unsplit_launch_that_never_ends():
    child = in_child(f"""{ENDLESS}
x[0] = 0
try:
    lab.verify(job, devices="cpu", timeout=0.1)
except lab.RunTimeout as error:
    print(error)
    raise SystemExit(3)
""")
    assert (child.returncode, "Even unsplit" in child.stdout) == (3, True)
