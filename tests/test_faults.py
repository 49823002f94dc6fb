"""Faults injected at each stage of a chunk."""

import threading
import time
from itertools import count

import numpy as np
import pyopencl as cl
import pytest
from jobs import ADD, add_job, fail, failing, job_of, spin_job

import lab

DRIVES = ["threads", "callbacks"]


def assert_ends_cleanly(job, a, expected, plan, faulty, heal=lambda: None):
    """The error is true of the array, nothing goes on writing, and the next run works."""
    start = a.copy()
    with pytest.raises((lab.RunError, KeyboardInterrupt), match="Items written") as raised:
        lab.run(job, **plan | faulty)
    error, after, untouched = raised.value, a.copy(), np.ones(len(a), bool)
    for first, end in error.written:
        assert np.array_equal(a[first:end], expected[first:end])
    for first, end in (*error.written, *error.partly_written):
        untouched[first:end] = False
    assert np.array_equal(a[untouched], start[untouched])
    assert np.allclose(error.timeline.breakdown().sum(axis=1), error.timeline.wall)
    time.sleep(0.02)
    assert np.array_equal(a, after)
    heal()
    a[:] = start
    lab.run(job, **plan)
    assert np.array_equal(a, expected)
    return error


@pytest.mark.parametrize("drive", DRIVES)
@pytest.mark.parametrize("transfer", ["auto", "copy", "staged"])
@pytest.mark.parametrize("where", ["policy", "on_kernel", "on_read"])
@pytest.mark.parametrize(("at", "kind"), [(0, ValueError), (9, ValueError), (9, KeyboardInterrupt)])
def test_a_policy_or_hook_that_raises(where, at, kind, transfer, drive):
    plan = {"devices": "cpu/2", "transfer": transfer, "drive": drive, "policy": lambda state: 4096}
    error = assert_ends_cleanly(*add_job(), plan, {where: failing(at, kind(), 4096)})
    assert error.written or at == 0 or where == "on_kernel"


@pytest.mark.parametrize("drive", DRIVES)
def test_a_policy_that_retires_every_device(drive):
    plan = {"devices": "cpu/2", "drive": drive}
    error = assert_ends_cleanly(
        *add_job(), plan, {"policy": lambda state: 1024 * (state.remaining > 97_000)}
    )
    assert (error.written, error.partly_written) == ([(0, 3072)], [])


@pytest.mark.parametrize("drive", DRIVES)
@pytest.mark.parametrize("transfer", ["copy", "staged"])
@pytest.mark.parametrize("stage", ["upload", "kernel", "download"])
@pytest.mark.parametrize("fault", [cl.RuntimeError, cl.MemoryError])
def test_a_command_that_the_driver_refuses(pair, fault, stage, transfer, drive, monkeypatch):
    fail(stage, 4, fault("injected"), monkeypatch)
    plan = {"devices": pair, "chunks": 12, "transfer": transfer, "drive": drive}
    assert "injected" in str(assert_ends_cleanly(*add_job(), plan, {}, monkeypatch.undo))


@pytest.mark.parametrize("drive", DRIVES)
def test_a_command_that_fails_on_the_device(drive, monkeypatch):
    """A failed user event stands in for the kernel's own."""
    real, launches = cl.enqueue_nd_range_kernel, count()

    def launch(queue, *args, **keywords):
        if next(launches) != 3:
            return real(queue, *args, **keywords)
        threading.Timer(0.05, (event := cl.UserEvent(queue.context)).set_status, [-5]).start()
        return event

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", launch)
    plan = {"devices": "cpu/2", "chunks": 8, "drive": drive}
    assert "failed on items" in str(
        assert_ends_cleanly(*add_job(2**16), plan, {}, monkeypatch.undo)
    )


def test_a_failed_allocation(monkeypatch):
    def refuse(*args, **keywords):
        raise cl.MemoryError("injected")

    lab.run(add_job()[0], devices="cpu/2")
    monkeypatch.setattr(cl, "Buffer", refuse)
    assert "Memory ran out" in str(
        assert_ends_cleanly(*add_job(), {"devices": "cpu/2"}, {}, monkeypatch.undo)
    )


@pytest.mark.parametrize("plan", [{"devices": "cpu"}, {"share": 0.5}, {"chunks": 4}])
@pytest.mark.parametrize("transfer", ["auto", "copy", "staged"])
@pytest.mark.parametrize("wrap", [np.asarray, lab.Buffer])
def test_a_failed_chain_says_which_steps_its_arrays_hold(pair, wrap, transfer, plan):
    x = wrap(np.zeros(256, np.int32))
    source = "kernel void k(global int *x, int by) { x[get_global_id(0)] += by; }"
    steps = 1, lab.Step(lambda i: 1 if i != 20 else 1 / 0)
    chain = lab.Chain([job_of(source, 256, [lab.InOut(x, rows=1), by]) for by in steps], 50)
    with pytest.raises(lab.RunError, match="ZeroDivisionError at 20") as raised:
        lab.run(chain, **{"devices": pair} | plan, transfer=transfer)
    ((first, ended),), partly = raised.value.written, raised.value.partly_written
    x = x.get() if wrap is lab.Buffer else x
    assert (first, x.min()) == (0, ended)
    assert not raised.value.timeline.waits.empty
    assert x.max() <= max([ended, *(end for _, end in partly)]) <= 42


@pytest.mark.parametrize("transfer", ["auto", "copy"])
def test_a_chain_that_times_out_leaves_whole_steps(pair, transfer):
    x = np.zeros(256, np.int32)
    job = job_of(
        "kernel void k(global int *x) { x[get_global_id(0)]++; }", 256, [lab.InOut(x, rows=1)]
    )
    plan = {"devices": pair, "share": 0.5, "transfer": transfer}
    lab.run(lab.Chain([job]), **plan)
    with pytest.raises(lab.RunTimeout) as raised:
        lab.run(lab.Chain([job], 10**8), **plan, timeout=0.2)
    assert (raised.value.written, raised.value.partly_written) == ([(0, x[0] - 1)], [])
    assert (x == x[0]).all()


@pytest.mark.parametrize("transfer", ["copy", "staged"])
@pytest.mark.parametrize("wrap", [lambda job: job, lambda job: [job], lambda job: lab.Chain([job])])
def test_a_buffer_whose_upload_was_cut_short_is_sent_again(wrap, transfer, monkeypatch):
    a, b = np.random.default_rng(0).integers(1, 10**6, (2, 4096), np.int32)
    expected, buffers = a + b, [lab.Buffer(a), lab.Buffer(b)]
    work = wrap(lab.Job(ADD, a.size, [lab.InOut(buffers[0], rows=1), lab.In(buffers[1], rows=1)]))
    fail("upload", 0, cl.RuntimeError("injected"), monkeypatch)
    with pytest.raises(lab.RunError):
        lab.run(work, devices="cpu", transfer=transfer)
    lab.run(work, devices="cpu", transfer=transfer)
    assert np.array_equal(buffers[0].get(), expected)


def test_a_buffer_whose_download_was_cut_short_loses_nothing(monkeypatch):
    a, b = np.arange(4096, dtype=np.int32), np.ones(4096, np.int32)
    expected, buffer = a + b, lab.Buffer(a)
    lab.run(lab.Job(ADD, a.size, [lab.InOut(buffer, rows=1), lab.In(b, rows=1)]), devices="cpu")
    fail("download", 0, KeyboardInterrupt(), monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        buffer.get()
    assert np.array_equal(buffer.get(), expected)


@pytest.mark.parametrize("wrap", [lambda job: job, lambda job: lab.Chain([job])])
def test_a_failed_run_flushes_what_it_waits_for(wrap, monkeypatch):
    """A driver may hold a command back until then, as this stand-in holds an upload."""
    real_copy, real_flush, held = cl.enqueue_copy, cl.CommandQueue.flush, {}
    interrupt = failing(0, KeyboardInterrupt())

    def copy(queue, *args, wait_for=None, **keywords):
        gate = held.setdefault(queue, cl.UserEvent(queue.context))
        return real_copy(queue, *args, wait_for=[gate], **keywords)

    def flush(queue):
        if gate := held.pop(queue, None):
            gate.set_status(cl.command_execution_status.COMPLETE)
        real_flush(queue)

    monkeypatch.setattr(cl, "enqueue_copy", copy)
    monkeypatch.setattr(cl.CommandQueue, "flush", flush)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *_, **__: interrupt(0))
    rescue = threading.Timer(20, lambda: [flush(queue) for queue in list(held)])
    rescue.start()
    with pytest.raises(KeyboardInterrupt):
        lab.run(wrap(add_job(1024)[0]), devices="cpu", share=1, transfer="copy")
    assert rescue.is_alive()
    rescue.cancel()


def test_two_threads_may_run_the_same_jobs_in_lists_of_another_order():
    jobs = [spin_job(64, 1) for _ in range(30)]
    lab.run(jobs, devices="cpu")
    threads = [
        threading.Thread(
            target=lambda work=work: [lab.run(work, devices="cpu") for _ in range(30)], daemon=True
        )
        for work in (jobs, jobs[::-1])
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(20)
    assert not any(thread.is_alive() for thread in threads)
