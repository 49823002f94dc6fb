import json
import time

import numpy as np
import pandas as pd
import pytest
from jobs import add_job, spin_job

import lab
from lab.devices import events


@pytest.fixture(scope="module")
def run():
    return lab.run(add_job()[0], devices="cpu/2", chunks=6, transfer="staged", on_read=id)


@pytest.mark.alone
def test_both_devices_are_busy_at_once_on_the_host_s_clock(pair):
    job = spin_job(2**18, 5000)
    runs = [lab.run(job, devices=pair, share=0.5) for _ in range(4)]
    assert max(run.overlap for run in runs) > 0
    for run in runs:
        spans = run.spans
        assert spans.valid.all()
        assert (np.diff(spans[["queued", "submit", "start", "end"]]) >= 0).all()
        assert 0 <= spans.queued.min() < spans.end.max() <= run.wall


def test_each_kernel_ends_before_its_hook_and_each_download_starts_after(pair):
    run = lab.run(add_job()[0], devices=pair, chunks=8, transfer="copy", on_kernel=id)
    by_kind = run.spans.groupby(["kind", "chunk"])
    starts, ends = by_kind.start.min(), by_kind.end.max()
    slack = 2 * max(device.clock_error for device in run.devices) + 5e-6
    assert (ends["kernel"] <= starts["hook"] + slack).all()
    assert (ends["hook"] <= starts["download"] + slack).all()


@pytest.mark.alone
def test_transfers_overlap_kernels_unless_depth_is_one():
    def hidden(depth):
        job = spin_job(2**21, 20)
        runs = [
            lab.run(job, devices="cpu/2", share=1, chunks=16, transfer="staged", depth=depth)
            for _ in range(3)
        ]
        spans = runs[-1].spans
        last_copied = spans[spans.kind == "stage"].groupby("chunk").end.max()
        queued = spans[spans.kind == "kernel"].groupby("chunk").queued.min()
        return (queued.to_numpy()[1:] < last_copied.to_numpy()[:-1]).any()

    assert hidden(depth=3)
    assert not hidden(depth=1)


@pytest.mark.alone
def test_the_wall_is_the_whole_call_and_a_build_is_in_it():
    kernel = lab.Kernel("kernel void fresh(global int *x) { x[x[get_global_id(0)] & 1] = 27182; }")
    job = lab.Job(kernel, 64, [np.zeros(64, np.int32)])
    before = time.perf_counter()
    run = lab.run(job, devices="cpu/2", share=0.5)
    outside = time.perf_counter() - before
    assert 0.9 * outside < run.wall <= outside
    assert {"setup", "build", "alloc", "merge"} <= set(run.spans[run.spans.device == -1].kind)
    assert np.allclose(run.breakdown().sum(axis=1), run.wall)


def test_impossible_stamps_are_flagged_and_have_no_length(monkeypatch):
    real, spoiled = (
        events.read_timestamps,
        iter([(0, 0, 0, 0), (9, 9, 8, 7), (1, 1, 1, 2**64 - 1)]),
    )
    monkeypatch.setattr(
        events, "read_timestamps", lambda event, _: next(spoiled, None) or real(event)
    )
    run = lab.run(add_job(2**16)[0], devices="cpu", chunks=8)
    flagged = run.spans[~run.spans.valid]
    assert len(flagged) == 3
    assert (flagged.start == flagged.end).all()
    assert run.chunks.seconds.sum() < run.wall
    assert np.allclose(run.breakdown().sum(axis=1), run.wall)


def test_a_saved_timeline_reads_back_whole(run, tmp_path):
    run.save(tmp_path / "t.json")
    loaded = lab.load(tmp_path / "t.json")
    pd.testing.assert_frame_equal(loaded.spans, run.spans, check_exact=True)
    pd.testing.assert_frame_equal(loaded.chunks, run.chunks)
    pd.testing.assert_frame_equal(loaded.waits, run.waits)
    assert (loaded.wall, loaded.devices, loaded.machine) == (run.wall, run.devices, run.machine)
    assert (loaded.plan["transfer"], loaded.plan["on_read"]) == ("staged", "id")
    assert "Recorded" in repr(loaded)


def test_no_track_of_a_saved_timeline_has_overlapping_events(tmp_path):
    lab.recording("naive").save(tmp_path / "t.json")
    job = lab.Job(add_job()[0].kernel, 2**21, list(np.ones((2, 2**21), np.int32)))
    lab.run(job, devices="cpu/2", transfer="staged", chunks=8).save(tmp_path / "u.json")
    for path in tmp_path.iterdir():
        events = pd.DataFrame(json.loads(path.read_text())["traceEvents"]).query("ph == 'X'")
        for _, track in events.groupby(["pid", "tid"]):
            assert (track.ts.to_numpy()[1:] >= (track.ts + track.dur).to_numpy()[:-1] - 1e-6).all()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_timeline_saved_again_by_an_editor_reads_the_same(run, tmp_path, encoding):
    path = tmp_path / "t.json"
    run.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    pd.testing.assert_frame_equal(lab.load(path).spans, run.spans)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-50], "not complete JSON"),
        (lambda text: "[1, 2]", "not a timeline"),
        (lambda text: text.replace('"version": 4', '"version": 5'), "Upgrade"),
        (lambda text: text.replace('"queue"]', '"luck"]'), "'luck' - at .*waits"),
        (lambda text: text.replace('"wall"', '"floor"'), "missing required field `wall`"),
        (lambda text: text.replace('"device": 1', '"device": 7'), "device that it does not list"),
    ],
)
def test_a_damaged_timeline_is_refused_with_the_cause(run, tmp_path, damage, message):
    path = tmp_path / "t.json"
    run.save(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(lab.LabError, match=message):
        lab.load(path)


def test_missing_files_and_folders(run, tmp_path):
    with pytest.raises(lab.LabError, match="Cannot read"):
        lab.load(tmp_path / "none.json")
    with pytest.raises(lab.LabError, match="Cannot write"):
        run.save(tmp_path / "no" / "t.json")


@pytest.mark.parametrize("name", ["naive", "repaired"])
def test_the_recordings_are_of_a_cpu_and_a_gpu_at_work_together(name):
    recording = lab.recording(name)
    assert [device.kind for device in recording.devices] == ["cpu", "gpu"]
    assert recording.chunks["size"].sum() == 200 * 2**20
    assert recording.overlap > 0


def test_a_run_has_no_places_in_the_users_code():
    assert set(lab.run(lab.workload("fill", 256), devices="cpu").spans.place) == {""}
