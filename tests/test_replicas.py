"""Replicas of a kernel, lists of independent jobs, and binaries."""

import re
from dataclasses import replace

import numpy as np
import pytest
from jobs import ADD, add_job, job_of, moved, spin_job

import lab


@pytest.fixture(params=["pocl", "intel", "gpu"])
def device(request):
    if not any(request.param in (d.driver.lower(), d.kind) for d in lab.devices()):
        pytest.skip(f"this machine has no {request.param}")
    return request.param


@pytest.mark.parametrize("transfer", ["auto", "copy", "staged", "pinned"])
@pytest.mark.parametrize("name", ["vector_add", "gemm", "blur", "histogram", "reduce"])
def test_replicas_share_a_range(device, name, transfer):
    lab.verify(lab.workload(name, 100_000), devices=f"{device}*3", transfer=transfer, chunks=7)


def test_one_build_one_upload_no_merge_and_a_lane_each(device):
    source = (
        f"kernel void k(global int *a, global int *b) {{ a[get_global_id(0)] += *b; }} // {device}"
    )
    a, b = np.zeros(1000, np.int32), np.full(1000, 5, np.int32)
    run = lab.run(job_of(source, 1000, [a, b]), devices=f"{device}*10", transfer="copy")
    assert (a == 5).all()
    assert len(run.spans.query("kind == 'build' and lane == 'host'")) == 1
    assert (moved(run, "upload"), moved(run, "download")) == (4004, 4000)
    assert set(run.spans.query("kind == 'kernel'").device) == set(range(10))
    assert "merge" not in set(run.spans.kind)
    assert "of 10 ran at once" in repr(run)


def test_replicas_beside_another_device_are_merged_as_one(pair):
    devices = [
        lab.devices(pair)[0],
        *lab.devices("cpu*2" if pair == "cpu/2" else f"{pair.split('+')[1]}*2"),
    ]
    job = lab.workload("histogram", 100_000)
    lab.run(job, devices=devices, chunks=9)
    assert job.args[1].array.sum() == 100_000


@pytest.mark.parametrize("transfer", ["auto", "copy", "staged"])
def test_a_list_gives_each_job_whole_to_a_free_worker(pair, transfer):
    for devices in (pair, "cpu*3"):
        made = [add_job(n) for n in range(70_000, 70_007)]
        run = lab.run([job for job, _, _ in made], devices=devices, transfer=transfer)
        assert all(np.array_equal(a, expected) for _, a, expected in made)
        assert run.chunks.offset.tolist() == list(range(7))
        assert run.chunks.device.nunique() == len(run.devices)


@pytest.mark.alone
def test_single_item_tasks_run_at_once():
    jobs = [spin_job(1, 20_000_000) for _ in range(2)]
    runs = [lab.run(jobs, devices="pocl*2") for _ in range(6)]
    assert np.median([run.concurrency for run in runs[1:]]) > 1.2


def test_a_list_may_share_only_what_is_read():
    x = np.ones((4, 8), np.int32)
    jobs = [lab.Job(ADD, 8, [row, lab.In(x[0])]) for row in x[1:]]
    lab.verify(jobs, devices="cpu*2")
    assert lab.compare(jobs, devices="cpu/2", repeats=1).together > 0
    for clash in (jobs[0], lab.Job(ADD, 8, [x[0], lab.In(x[0])])):
        with pytest.raises(lab.SplitError, match=r"may write 'a'.*lab\.Chain"):
            lab.run([*jobs, clash])
    assert (x == 1).all()


def test_the_exported_source_has_the_copies_and_nothing_of_the_lab_s():
    source = lab.workload("gemm", 1).kernel.replicated(3)
    assert re.findall(r"void (\w+)", source) == ["gemm_copy0", "gemm_copy1", "gemm_copy2"]
    assert not re.search("lab_|#line", source)
    job = lab.workload("gemm", 1024)
    lab.verify(replace(job, kernel=lab.Kernel(source, "gemm_copy2")), devices="cpu")


@pytest.mark.parametrize("replicas", ["", "*3"])
def test_a_saved_binary_runs_whole_jobs(device, replicas, tmp_path):
    path, devices = tmp_path / "my fill.bin", device + replicas
    lab.workload("fill", 1).kernel.save_binary(path, devices)
    kernel, x = lab.Kernel.from_binary(path), np.zeros((5, 100), np.int32)
    jobs = [lab.Job(kernel, 100, [row, np.int32(i + 1)]) for i, row in enumerate(x)]
    lab.verify(jobs[0], devices=device)
    assert len(lab.run(jobs, devices=devices).chunks) == 5
    assert (x == np.arange(1, 6)[:, None]).all()
    with pytest.raises(lab.SplitError, match="never split"):
        lab.run(jobs[0], devices=devices, chunks=2)


def test_what_cannot_be_replicated_or_loaded(tmp_path):
    hidden = "#define K(name) kernel void name(global int *x) { *x = 1; }\nK(one)"
    with pytest.raises(lab.LabError, match="macros hide"):
        lab.run(job_of(hidden, 4, [np.zeros(1, np.int32)]), devices="cpu*2")
    with pytest.raises(lab.LabError, match="1 to 256"):
        lab.devices("cpu*0")
    (tmp_path / "k.bin").write_text("kernel void k() {} // source, and no binary")
    with pytest.raises(lab.BuildError, match="not a program for"):
        lab.run(lab.Job(lab.Kernel.from_binary(tmp_path / "k.bin"), 1, []), devices="cpu")
