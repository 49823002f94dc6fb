from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest
from jobs import ADD, job_of, mixing, moved, spin_job

import lab
from lab.engine import device_launcher

HOWS = ["ahead", "wait", "roundtrip"]


@pytest.mark.parametrize("transfer", ["auto", "copy", "staged", "pinned"])
@pytest.mark.parametrize("how", HOWS)
def test_steps_run_in_order_with_their_index(pair, how, transfer):
    chain, x, expected = mixing(9)
    for devices in (pair, pair, *lab.devices(pair), "cpu*2"):
        x[:] = 1
        lab.run(chain, devices=devices, how=how, transfer=transfer)
        assert (x == expected).all()
        x[:] = 1
        run = lab.run(chain, devices=devices, how=how, transfer=transfer, policy="static")
        assert (x == expected).all()
        assert (run.spans.kind == "kernel").sum() == 18 * len(run.devices)


@pytest.mark.parametrize("how", HOWS)
def test_the_fft_is_numpy_s(pair, how):
    for devices in (pair, lab.devices(pair)[1]):
        chain = lab.workload("fft", 4096)
        signal = chain.jobs[0].args[0].array
        expected = np.fft.fft(signal)
        lab.run(chain, devices=devices, how=how)
        assert np.allclose(signal, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["fft", "jacobi", "stencil"])
@pytest.mark.parametrize("n", [1, 5000])
def test_the_chain_workloads_verify(pair, name, n):
    words = repr(lab.verify(lab.workload(name, n), devices=pair))
    assert words.startswith("Verified: the chain of ")
    assert "matches its references" in words


def test_only_roundtrip_goes_through_the_host():
    chain, x, _ = mixing(10)
    ahead, trips = (lab.run(chain, how=how, transfer="copy") for how in ("ahead", "roundtrip"))
    assert (len(ahead.devices), moved(ahead, "upload"), moved(ahead, "download")) == (1, 256, 256)
    assert moved(trips, "upload") == moved(trips, "download") == 20 * x.nbytes


def test_between_the_steps_of_a_stencil_only_halos_move(pair):
    chain = lab.workload("stencil", 64**2)
    run = lab.run(chain, devices=pair, transfer="copy", share=0.5)
    plate, row, steps = 4 * 64**2, 4 * 64, 20
    assert moved(run, "upload") + moved(run, "copy") == plate + 2 * row * steps
    assert moved(run, "download") <= 2 * plate + 2 * row * steps


def views(wrap):
    """Jobs of different ranges over slices of one array, and what it should become."""
    x = np.arange(100, dtype=np.int32)
    whole, expected = wrap(x), x.copy()
    for _ in range(3):
        expected[7:47] += expected[50:90]
        expected[60:73] += expected[1:14]
    parts = [(40, whole[7:47], whole[50:]), (13, whole[60:], whole[1:14])]
    jobs = [lab.Job(ADD, n, [lab.InOut(a, rows=1), lab.In(b, rows=1)]) for n, a, b in parts]
    return lab.Chain(jobs, 3), whole, expected


@pytest.mark.parametrize("transfer", ["auto", "copy"])
@pytest.mark.parametrize("wrap", [np.asarray, lab.Buffer])
def test_slices_of_one_array_are_one_buffer(pair, wrap, transfer):
    for devices in (pair, "cpu"):
        chain, whole, expected = views(wrap)
        lab.verify(chain, devices=devices, transfer=transfer)
        lab.run(chain, devices=devices, transfer=transfer)
        assert np.array_equal(whole.get() if wrap is lab.Buffer else whole, expected)


def test_strided_views_and_read_only_inputs():
    table, ones = (
        np.zeros((8, 2), np.int32),
        np.frombuffer(np.ones(8, np.int32).tobytes(), np.int32),
    )
    jobs = [lab.Job(ADD, 8, [table[:, 0], ones]), lab.Job(ADD, 8, [table[:, 1], table[:, 0]])]
    lab.run(lab.Chain(jobs, 3), devices="cpu/2")
    assert (table == [3, 6]).all()
    with pytest.raises(lab.SplitError, match="strided"):
        lab.run(lab.Chain([*jobs, lab.Job(ADD, 8, [table, ones])]))
    with pytest.raises(lab.LabError, match="read-only"):
        lab.run(lab.Chain([lab.Job(ADD, 8, [ones, np.ones(8, np.int32)])]))
    assert (ones == 1).all()


def test_verify_names_the_job_with_a_false_halo_and_sees_a_late_fault():
    good, other = lab.workload("stencil", 1024).jobs
    false = replace(other, args=[replace(other.args[0], halo=0), *other.args[1:]])
    with pytest.raises(lab.WrongResult, match="In job 1"):
        lab.verify(lab.Chain([good, false]), devices="cpu/2")
    source = "kernel void k(global int *x, int step) { x[get_global_id(0)] += step < 5; }"
    late = job_of(
        source, 8, [np.zeros(8, np.int32), lab.STEP], reference=lambda x, _: np.add(x, 1, out=x)
    )
    with pytest.raises(lab.WrongResult, match="5, not 6"):
        lab.verify(lab.Chain([late], 6))


def test_a_chain_may_start_idle_but_must_write_something():
    source = "kernel void k(global int *x, int step) { if (step > 2) *x = 1; }"
    job = job_of(source, 1, [np.zeros(1, np.int32), lab.STEP])
    lab.verify(lab.Chain([job], 4))
    with pytest.raises(lab.WrongResult, match="changed none"):
        lab.verify(lab.Chain([job], 3))


def test_a_chain_is_compared_and_its_round_trips_are_found():
    chain = lab.workload("stencil", "256Ki")
    result = lab.compare(chain, devices="cpu/2", repeats=1, how="roundtrip")
    assert result.losses.sum() == pytest.approx(result.together - result.ideal)
    finding = next(each for each in result.alone[0].explain() if each.cause == "roundtrip")
    assert finding.fix == {"how": "ahead"}


@pytest.mark.alone
def test_a_timeout_ends_a_long_chain_with_nothing_left_running():
    job = spin_job(2**14, 200)
    with pytest.raises(lab.RunTimeout, match="timeout"):
        lab.run(lab.Chain([job], 10**7), devices="cpu", timeout=0.5)
    lab.run(job, devices="cpu", timeout=2)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda chain: lab.run(chain, how="device", chunks=4), "each whole.*Drop chunks"),
        (lambda chain: lab.run(chain, batch=4), "how='device'"),
        (lambda chain: lab.run(chain.jobs[0]), "needs a lab.Chain"),
        (lambda chain: lab.run(spin_job(), how="wait"), "for a lab.Chain"),
        (lambda chain: lab.Chain([]), "one or more"),
        (lambda chain: lab.Chain(chain.jobs, 0), "repeat"),
        (
            lambda chain: lab.run(chain, how="device", devices="pocl"),
            "no device-side enqueue.*ahead",
        ),
        (
            lambda chain: lab.run(
                lab.Chain(
                    [
                        replace(
                            chain.jobs[0], args=[np.ones(64, np.uint32), lab.Step(lambda i: 2 - i)]
                        )
                    ],
                    5,
                )
            ),
            "'value' is -1",
        ),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(lab.LabError, match=message):
        misuse(mixing(2)[0])


@pytest.mark.parametrize(
    ("repeat", "batch"), [(1, None), (513, None), (513, 7), (513, 600), (100_000, None)]
)
def test_device_side_enqueue_is_right(able, repeat, batch):
    chain, x, expected = mixing(repeat)
    run = lab.run(chain, devices=able, how="device", batch=batch)
    assert (x == expected).all()
    assert (run.spans.kind == "kernel").sum() == -(-repeat // (batch or 50))


def test_the_launcher_keeps_within_the_least_that_a_device_may_offer(able):
    chain, x, expected = mixing(1100)
    run = lab.run(chain, devices=replace(able, max_device_events=1024), how="device", batch=1100)
    assert (x == expected).all()
    assert (run.spans.kind == "kernel").sum() == 3
    assert "so it is 512" in run.notes[0]


def test_the_launcher_builds_where_there_is_no_opencl_c_2(able, monkeypatch):
    versions = [each for each in able.handle.opencl_c_all_versions if each.version >> 22 != 2]
    monkeypatch.setattr(cl.Device, "opencl_c_all_versions", versions)
    source = """kernel void k(global int *x) { *x += __OPENCL_C_VERSION__; }"""
    x = np.zeros(1, np.int32)
    lab.run(lab.Chain([job_of(source, 1, [x])], 3), devices=able, how="device")
    assert x[0] == 900


def test_the_launcher_passes_every_kind_of_argument(able):
    for chain in (views(lab.Buffer)[0], lab.workload("fft", 256), lab.workload("stencil", 37**2)):
        lab.verify(chain, devices=able, how="device")
    mixed = [lab.workload(name, 1000) for name in ("reduce", "gemm", "triad")]
    source = "kernel void k(global int *x, constant int *c, global int *none) { *x += *c + !none; }"
    mixed.append(job_of(source, 1, [np.zeros(1, np.int32), np.ones(1, np.int32), None]))
    lab.verify(lab.Chain(mixed, 2), devices=able, how="device")


def test_a_failed_enqueue_names_its_step_and_code(able, monkeypatch):
    failing = device_launcher.internal_source("launcher").replace(
        "= enqueue_kernel", "= lab_step == 57 && job ? CLK_DEVICE_QUEUE_FULL : enqueue_kernel"
    )
    monkeypatch.setattr(device_launcher, "internal_source", lambda name: failing)
    chain, x, _ = mixing(200)
    with pytest.raises(
        lab.RunError, match=r"\(job 1\) at step 57: CLK_DEVICE_QUEUE_FULL"
    ) as raised:
        lab.run(chain, devices=able, how="device")
    assert raised.value.written == [(0, 115)]
    assert (x == (mixing(57)[2] * 31 + 57) % 2**32).all()


@pytest.mark.parametrize(
    ("declared", "queue", "extra"), [("", "get_default_queue()", []), (", queue_t q", "q", [None])]
)
def test_a_user_s_own_launcher_gets_its_queue(able, declared, queue, extra):
    source = f"""kernel void parent(global int *x {declared}) {{
        enqueue_kernel({queue}, CLK_ENQUEUE_FLAGS_WAIT_KERNEL, ndrange_1D(8),
                       ^{{ x[get_global_id(0)] += get_global_size(0); }});
    }}"""
    x = np.zeros(8, np.int32)
    job = job_of(source, 1, [x, *extra])
    lab.verify(job)
    lab.run(job)
    lab.run(job, devices=able, queue_size=2**16)
    assert (x == 16).all()
    with pytest.raises(lab.LabError, match="ahead"):
        lab.run(job, devices="pocl")
    assert "device enqueue" in repr(lab.devices(able))
