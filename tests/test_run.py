import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jobs import add_job, job_of, moved, spin_job

import lab

ROUTES = ["auto", "copy", "staged", "pinned", "zero-copy"]


def assert_tiles(chunks, total):
    ends = (chunks.offset + chunks["size"]).tolist()
    assert chunks.offset.tolist() == [0, *ends[:-1]]
    assert ends[-1] == total


@pytest.mark.parametrize("drive", ["threads", "callbacks"])
@pytest.mark.parametrize("transfer", ROUTES)
@pytest.mark.parametrize("policy", ["auto", "static", "dynamic", "guided"])
def test_every_plan_adds(pair, policy, transfer, drive):
    job, a, expected = add_job(300_007)
    start = a.copy()
    for _ in range(3):  # the first run, the one that pins, and a warm one
        a[:] = start
        run = lab.run(job, devices=pair, policy=policy, transfer=transfer, drive=drive)
        assert np.array_equal(a, expected)
        assert_tiles(run.chunks, len(a))


@pytest.mark.parametrize("transfer", ["copy", "staged", "pinned"])
def test_only_the_declared_rows_move_and_only_once(pair, transfer):
    job, a, expected = add_job(5_000_000)
    run = lab.run(job, devices=pair, chunks=3, transfer=transfer)
    assert np.array_equal(a, expected)
    assert (moved(run, "upload"), moved(run, "download")) == (2 * a.nbytes, a.nbytes)
    assert moved(run, "stage") == (3 * a.nbytes if transfer == "staged" else 0)
    assert ("pin a" in set(run.spans.name)) == (transfer == "pinned")


def test_zero_copy_moves_nothing():
    run = lab.run(add_job()[0], devices="cpu/2")
    assert set(run.spans[run.spans.device >= 0].kind) == {"kernel"}


def test_an_output_is_not_uploaded():
    run = lab.run(lab.workload("fill", 1000), devices="cpu/2", transfer="copy")
    assert (moved(run, "upload"), moved(run, "download")) == (0, 4000)


def test_a_halo_that_a_device_already_holds_is_not_sent_again():
    job = lab.workload("blur", 128**2)
    image = job.args[0].array
    one = lab.run(job, devices="cpu", chunks=8, transfer="copy")
    two = lab.run(job, devices="cpu/2", share=0.5, transfer="copy")
    assert moved(one, "upload") == image.nbytes
    assert moved(two, "upload") == image.nbytes + 4 * image[0].nbytes


@pytest.mark.parametrize("transfer", ROUTES)
@pytest.mark.parametrize("devices", ["cpu", "cpu/2"])
def test_a_later_run_sees_what_the_user_changed(devices, transfer):
    job, a, _ = add_job(1000)
    for value in range(12):
        a[:], job.args[1].array[:] = value, 2 * value
        lab.run(job, devices=devices, transfer=transfer)
        assert (a == 3 * value).all()


def test_a_warm_run_builds_and_allocates_nothing(pair):
    job = add_job()[0]
    first, _, third = (lab.run(job, devices=pair, share=0.5) for _ in range(3))
    assert "alloc" in set(first.spans.kind)
    assert not {"alloc", "build"} & set(third.spans.kind)


@pytest.mark.parametrize("chunks", [None, 2, 7])
@pytest.mark.parametrize("share", [0.3, [0.3, 0.7]])
def test_a_share_is_met_to_a_work_group(share, chunks):
    run = lab.run(add_job()[0], devices="cpu/2", share=share, chunks=chunks)
    assert abs(run.chunks.groupby("device")["size"].sum()[0] - 30_000) <= 256
    assert len(run.chunks) == (chunks or 2)


def test_a_device_with_no_share_is_unused():
    job, a, expected = add_job()
    run = lab.run(job, devices="cpu/2", share=0)
    assert np.array_equal(a, expected)
    assert run.breakdown().unused.tolist() == [run.wall, 0]


@pytest.mark.parametrize("chunks", [1, 5, 64])
def test_chunks_is_the_number_of_pieces(chunks):
    assert len(lab.run(add_job()[0], devices="cpu/2", chunks=chunks).chunks) == chunks


@pytest.mark.alone
def test_guided_chunks_shrink():
    sizes = lab.run(spin_job(), devices="cpu", policy="guided").chunks["size"]
    after_the_peak = sizes[sizes.idxmax() :]
    assert after_the_peak.is_monotonic_decreasing
    assert sizes.max() > 8 * sizes.iloc[-1]


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_depth_bounds_the_chunks_in_flight(depth):
    ahead = []

    def policy(state):
        ahead.append(sum(chunk.device == state.device for chunk in state.in_flight))
        return 4096

    lab.run(add_job()[0], devices="cpu/2", policy=policy, depth=depth)
    assert max(ahead) == depth - 1


def test_a_policy_sees_the_state_and_is_rounded_up_to_groups():
    seen = []

    def policy(state):
        seen.append((state.remaining, len(state.history), state.rates[state.device], state.elapsed))
        assert (state.total, state.group_size) == (100_000, 256)
        return 10_000

    run = lab.run(add_job()[0], devices="cpu", policy=policy, depth=1)
    remaining, finished, rates, elapsed = zip(*seen, strict=True)
    assert remaining == tuple(range(100_000, 0, -10_240))
    assert finished == tuple(range(10))
    assert rates[0] is None
    assert min(rates[1:]) > 0
    assert 0 < elapsed[0] < elapsed[-1] < run.wall


def test_a_policy_retires_a_device_with_zero_and_defers_with_later():
    asked = []

    def policy(state):
        asked.append(state.device)
        return 0 if state.device == 0 else state.LATER if state.in_flight else 30_000

    job, a, expected = add_job()
    run = lab.run(job, devices="cpu/2", policy=policy)
    assert np.array_equal(a, expected)
    assert (asked.count(0), set(run.chunks.device)) == (1, {1})


@pytest.mark.parametrize("answer", [0, -1, None, "many", float("nan")])
def test_a_policy_that_gives_no_work_is_an_error(answer):
    with pytest.raises(lab.RunError, match="The policy"):
        lab.run(add_job()[0], devices="cpu/2", policy=lambda state: answer)


@pytest.mark.parametrize("drive", ["threads", "callbacks"])
@pytest.mark.parametrize("transfer", ["copy", "staged", "pinned"])
def test_hooks_come_before_and_after_the_download(pair, transfer, drive):
    job, a, expected = add_job()
    start, calls = a.copy(), []

    def holds(chunk, values):
        part = slice(chunk.offset, chunk.offset + chunk.size)
        return np.array_equal(a[part], values[part])

    def on_kernel(chunk):
        time.sleep(0.003)  # time enough for a download that did not wait
        calls.append((chunk.offset, "kernel", holds(chunk, start), threading.get_ident()))

    def on_read(chunk):
        calls.append((chunk.offset, "read", holds(chunk, expected), threading.get_ident()))

    hooks = {"on_kernel": on_kernel, "on_read": on_read}
    run = lab.run(job, devices=pair, chunks=6, transfer=transfer, drive=drive, **hooks)
    assert sorted(calls, key=lambda call: call[0]) == [
        (offset, stage, True, threading.get_ident())
        for offset in run.chunks.offset
        for stage in ("kernel", "read")
    ]
    assert (run.spans.kind == "hook").sum() == 12


@pytest.mark.parametrize("drive", ["threads", "callbacks"])
@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt()])
def test_after_a_failed_hook_nothing_is_still_writing_and_the_next_run_works(drive, error):
    def hook(chunk):
        raise error

    job = spin_job()
    out = job.args[0].array
    with pytest.raises((lab.RunError, KeyboardInterrupt)) as raised:
        lab.run(job, devices="cpu/2", chunks=16, drive=drive, on_read=hook)
    assert error in (raised.value, raised.value.__cause__)
    after = out.copy()
    time.sleep(0.05)
    assert np.array_equal(out, after)
    assert (out == 0).any()
    lab.run(job, devices="cpu/2", drive=drive)
    assert out.all()


def test_a_hook_that_runs_its_own_job_is_refused_instead_of_hanging():
    job = add_job()[0]
    with pytest.raises(lab.LabError, match="already running"):
        lab.run(job, on_read=lambda chunk: lab.run(job))


def test_a_timeout_says_how_far_the_run_got():
    with pytest.raises(lab.RunTimeout, match=r"0\.05 s with \d+ of 1048576 items"):
        lab.run(spin_job(2**20, 20_000), devices="cpu/2", chunks=2048, timeout=0.05)


def test_one_context_for_both_devices():
    job, a, expected = add_job()
    lab.run(job, devices="cpu/2", context="shared", chunks=8, transfer="copy")
    assert np.array_equal(a, expected)


def test_a_context_cannot_be_shared_across_platforms(pair):
    if pair == "cpu/2":
        pytest.skip("one platform")
    with pytest.raises(lab.LabError, match="one platform"):
        lab.run(add_job()[0], devices=pair, context="shared", share=0.5)  # auto may drop one


def test_jobs_run_from_two_threads_at_once():
    def work(n):
        job, a, expected = add_job(n)
        lab.run(job, devices="cpu/2", chunks=20, transfer="staged")
        return np.array_equal(a, expected)

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(work, range(100_000, 100_008)))


@pytest.mark.parametrize("transfer", ROUTES)
def test_a_run_does_not_keep_the_job_s_arrays_alive(transfer):
    out = np.zeros(100_000, np.int32)
    alive = weakref.ref(out)
    source = "kernel void one(global int *out) { out[get_global_id(0)] = 1; }"
    run = lab.run(
        job_of(source, out.size, [lab.Out(out, rows=1)]), devices="cpu/2", transfer=transfer
    )
    del out
    time.sleep(0.05)  # for the helper threads to drop their last notice
    gc.collect()
    assert alive() is None
    assert run.wall > 0
