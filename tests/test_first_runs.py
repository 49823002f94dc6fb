"""What a new job, size or process has to wait for, and what it does not."""

import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest
from conftest import present
from jobs import ADD, MIX, SPIN, add_job, job_of, unseen, unseen_spin_job

import lab
from lab.compiler import reading
from lab.devices.threads import finish_background


def phases(run):
    return set(run.spans.query("lane == 'host'").kind)


@pytest.fixture
def slow_intel(monkeypatch):
    """Intel's builds wait until the event is set."""
    present("pocl+intel")
    go, real = threading.Event(), cl.Program.build

    def build(program, *args, **keywords):
        if "Intel" in program._context.devices[0].platform.name:
            assert go.wait(60)
        return real(program, *args, **keywords)

    monkeypatch.setattr(cl.Program, "build", build)
    yield go
    go.set()
    finish_background()


@pytest.mark.parametrize("index", ["get_global_id(0)", "get_global_size(0) - 1 - get_global_id(0)"])
def test_a_source_is_built_once_whatever_the_size(pair, index):
    kernel = unseen(lab.Kernel(f"kernel void k(global int *x) {{ x[{index}] = get_group_id(0); }}"))
    for size in (64, 96, 4096):
        x = np.zeros(size, np.int32)
        run = lab.run(lab.Job(kernel, size, [x], 8), devices=pair, chunks=4)
        assert ("build" in phases(run)) == (size == 64)
        assert np.array_equal(x[::-1] if "size" in index else x, np.arange(size) // 8)


def test_a_job_with_a_new_scalar_sets_nothing_up_and_uses_that_scalar(device):
    x, expected = np.zeros(1024, np.uint32), 0
    for value in range(6):
        run = lab.run(lab.Job(MIX, x.size, [x, value]), devices=device)
        expected = expected * 31 + value
        assert (x == expected).all()
    assert set(run.spans.query("lane == 'host'").name) <= {"prepare", "plan the next run"}


def test_jobs_that_share_a_setup_keep_their_own_scalars_and_bounds():
    source = """kernel void k(global int *x, int step, int n)
        { int i = get_global_id(0); if (i < n) x[i] += step; }"""
    x, expected = np.zeros(256, np.int32), np.zeros(256, np.int32)
    jobs = [job_of(source, 256, [x, step, n]) for step, n in [(1, 256), (10, 256), (100, 7)]]
    for job in [*jobs, *jobs[::-1], *jobs]:
        lab.run(job, devices="cpu/2", share=0.5, transfer="copy")
        expected[: job.args[2]] += job.args[1]
        assert np.array_equal(x, expected)


def test_a_new_chain_on_the_same_arrays_has_its_own_length_and_test():
    x = np.zeros(64, np.uint32)
    for repeat, value, limit in [(2, 1, 10**9), (3, 2, 10**9), (9, 3, 50)]:
        x[:], expected, steps = 0, 0, 0
        until = lab.Until(x, lambda x, limit=limit: x[0] > limit)
        run = lab.run(lab.Chain([lab.Job(MIX, 64, [x, value])], repeat, until), devices="cpu")
        while steps < repeat and expected <= limit:
            expected, steps = expected * 31 + value, steps + 1
        assert (run.repetitions, x[0]) == (steps, expected)


@pytest.mark.parametrize("transfer", ["auto", "copy", "pinned"])
@pytest.mark.parametrize("in_chain", [False, True])
def test_an_array_that_was_resized_is_used_where_it_now_lies(transfer, in_chain):
    x, ones = np.zeros(64, np.int32), np.ones(64, np.int32)
    job = lab.Job(ADD, 64, [x, ones])
    work = lab.Chain([job]) if in_chain else job
    for runs, size in enumerate([2**20, 64, 2**21], 1):
        lab.run(work, devices="cpu", transfer=transfer)
        assert (x[:64] == runs).all()
        x.resize(size, refcheck=False)
    x.resize(8, refcheck=False)
    with pytest.raises(lab.LabError, match="past the end"):
        lab.run(work, devices="cpu", transfer=transfer)


def test_an_array_can_be_resized_once_its_job_has_gone():
    x = np.zeros(64, np.uint32)
    lab.run(lab.Job(MIX, 64, [x, 1]), devices="cpu")
    x.resize(2**20)
    lab.run(lab.Job(MIX, x.size, [x, 1]), devices="cpu")
    assert (x[0], x[-1]) == (32, 1)


def test_a_hook_may_run_another_job_on_the_same_arrays():
    x, seen = np.zeros(64, np.uint32), []

    def hook(_):
        seen.append(int(x[0]))
        lab.run(lab.Job(MIX, 64, [x, 2]), devices="cpu")

    lab.run(lab.Job(MIX, 64, [x, 1]), devices="cpu", chunks=1, on_read=hook)
    assert (seen, x[0]) == ([1], 33)


@pytest.mark.parametrize("in_chain", [False, True])
def test_no_run_waits_for_a_second_device_to_be_built(slow_intel, in_chain):
    job, a, expected = add_job()
    job = replace(job, kernel=unseen(ADD))
    run = lab.run(lab.Chain([job]) if in_chain else job, devices="intel+pocl")
    assert np.array_equal(a, expected)
    assert {run.devices[device].label for device in run.chunks.device} == {"pocl cpu"}
    assert any("getting ready" in note for note in run.notes)


@pytest.mark.parametrize("start", ["", "#if __OPENCL_VERSION__ >= 110\n#define NEW\n#endif\n"])
def test_a_kernel_is_read_once_and_before_its_build_ends(slow_intel, monkeypatch, start):
    def compile_source(*args, real=reading.compile_source):
        calls.append(slow_intel.is_set())
        slow_intel.set()
        return real(*args)

    calls = []
    monkeypatch.setattr(reading, "compile_source", compile_source)
    job, _, _ = add_job()
    lab.run(replace(job, kernel=unseen(lab.Kernel(start + ADD.source))), devices="intel")
    assert calls == [False]


def test_a_rehearsal_leaves_the_arrays_alone():
    present("pocl+intel")
    job, a, expected = add_job(2**20)
    lab.run(replace(job, kernel=unseen(ADD)), devices="pocl+intel")
    finish_background()
    assert np.array_equal(a, expected)


@pytest.mark.alone
@pytest.mark.parametrize("in_chain", [False, True])
def test_a_device_joins_a_long_run_once_it_is_ready(slow_intel, in_chain):
    def hook(_):
        slow_intel.set()
        finish_background()

    steps = 200_000  # over a second in all, since a device joins only to save a tenth or more
    job = unseen_spin_job(2**17 // (1 + 7 * in_chain), steps)
    work = lab.Chain([job], 8) if in_chain else job
    run = lab.run(work, devices="pocl+intel", on_read=hook)
    assert run.chunks.device.nunique() == 2
    assert run.chunks["size"].sum() == 2**17
    expected = np.zeros_like(got := job.args[0].array)
    lab.run(lab.Job(SPIN, got.size, [expected, steps]), devices="cpu")
    assert np.array_equal(got, expected)


def test_a_device_that_cannot_build_the_kernel_is_left_out_with_the_reason(slow_intel):
    source = """kernel void k(global int *x) {
        #ifndef POCL_DEVICE_ADDRESS_BITS
        #error only for PoCL
        #endif
        x[get_global_id(0)]++;
    }"""
    job = job_of(source, 64, [x := np.zeros(64, np.int32)])
    lab.run(job, devices="pocl+intel")
    slow_intel.set()
    finish_background()
    assert "does not compile" in " ".join(lab.run(job, devices="pocl+intel").notes)
    assert (x == 2).all()


def script(text):
    done = subprocess.run([sys.executable, "-c", text], capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_script_that_runs_a_job_loads_no_pandas_and_leaves_its_builds_behind():
    printed = script("""
import sys, threading, uuid, numpy as np, pyopencl as cl, lab
real = cl.Program.build
def build(program, *args, **keywords):
    if program._context.devices[0] != lab.devices()[0].handle:
        threading.Event().wait()
    return real(program, *args, **keywords)
cl.Program.build = build
x = np.zeros(64, np.int32)
kernel = lab.Kernel("kernel void k(global int *x) { x[get_global_id(0)] = 7; }")
lab.run(lab.Job(kernel, 64, [x]), devices=[d for d in lab.devices() if d.kind == "cpu"])
print(x[63], "pandas" in sys.modules, lab.capture.__name__, callable(lab.capture))
""")
    assert printed == "7 False capture True\n"


def test_the_process_ends_well_if_a_kernel_ends_while_it_exits():
    script("""
import time, numpy as np, lab
source = "kernel void k(global int *out, volatile global int *go) { while (!*go); *out = 1; }"
out, go = np.zeros(1, np.int32), np.ones(1, np.int32)
job = lab.Job(lab.Kernel(source), 1, [out, go])
lab.run(job, devices="cpu")
go[0] = 0
try:
    lab.run(job, devices="cpu", timeout=0.2)
except lab.RunTimeout:
    pass
class Last:
    def __del__(self, go=memoryview(go), sleep=time.sleep):
        go[0] = 1
        sleep(0.5)
last = Last()
""")


def test_every_public_name_loads():
    assert all(hasattr(lab, name) for name in lab.__all__)
    assert not hasattr(lab, "nothing")


def test_a_capture_leaves_out_a_device_that_was_still_getting_ready(slow_intel):
    lab.run(unseen_spin_job(), devices="pocl+intel")
    with lab.capture() as captured:
        slow_intel.set()
        finish_background()
    assert captured.timeline.spans.empty


def test_a_run_may_start_on_a_device_in_the_middle_of_its_rehearsal(pair):
    """Before version 7, PoCL aborts if two queues run one binary with and without an offset."""
    for _ in range(3):
        job, a, expected = add_job(2**16)
        job, start = replace(job, kernel=unseen(job.kernel)), a.copy()
        for plan in [{}, *[{"chunks": 6, "transfer": "copy"}] * 3, {"devices": "cpu"}]:
            a[:] = start
            lab.run(job, **{"devices": pair, **plan})
            assert np.array_equal(a, expected)
