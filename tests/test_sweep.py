import errno
import json
import queue
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from jobs import add_job, job_of, spin_job

import lab
from lab.analysis.verdict import Timing
from lab.experiments import isolated
from lab.experiments.shipping import shipped, unpacked
from lab.experiments.sweeping.evaluator import Evaluator
from lab.experiments.sweeping.fingerprint import fingerprint
from lab.records.points import Point, append_points, read_points

SHARES = {"share": [0.25, 0.5]}
BODIES = {
    "fine": "x[get_global_id(0)] = 1;",
    "wrong": "x[get_global_id(0)] = 2;",
    "error": "nonsense",
    "timeout": "while (*(volatile global int *)x != 7) x[get_global_id(0)] = 1;",
    # The address depends on the data, or the lab would refuse the launch.
    "crashed": "x[get_global_id(0) + ((1UL + *x) << 44)] = 1;",
}


def made_of(body):
    source = f"kernel void k(global int *x) {{ {body} }}"
    return job_of(source, 64, [np.zeros(64, np.int32)], reference=lambda x: x.fill(1))


@pytest.fixture
def timed(monkeypatch):
    """The index of each point as it is timed."""
    order, real = [], Evaluator.sample
    monkeypatch.setattr(
        Evaluator, "sample", lambda self, index: order.append(index) or real(self, index)
    )
    return order


def of_samples(**samples):
    return lab.Sweep([Point({"way": way}, samples=list(each)) for way, each in samples.items()])


def test_the_interval_holds_the_median_95_times_in_100():
    draws = np.random.default_rng(0).lognormal(size=(4000, 17))
    held = np.mean([low <= 1 <= high for _, low, high, _ in map(Timing.of, draws.tolist())])
    assert 0.94 < held < 0.97


def test_best_ties_and_slowdowns():
    noise = np.linspace(0, 1, 20)
    old = of_samples(a=10 + noise, b=10.2 + noise, c=20 + noise, d=30 + 0 * noise)
    assert (old.best.way, old.ties.way.tolist()) == ("a", ["a", "b"])
    assert "way=b is not known to be slower" in repr(old)
    new = of_samples(a=12 + noise, b=5 + 14 * noise, c=10 + noise, d=31 + 0 * noise, e=noise)
    assert new.against(old).way.tolist() == ["a"]
    assert new.against(old, tolerance=0.01).way.tolist() == ["a", "d"]
    with pytest.raises(lab.LabError, match="same grid"):
        of_samples(z=noise).against(old)


def test_a_grid_over_the_plan_and_the_job(pair, timed):
    made = {}

    def job(n):
        made[n] = add_job(n)
        return made[n][0]

    result = lab.sweep(job, {"n": {"small": 2**12, "large": 2**14}, **SHARES}, 3, devices=pair)
    table = result.table
    assert table[["n", "share"]].values.tolist() == [
        [n, s] for n in ("small", "large") for s in (0.25, 0.5)
    ]
    assert (
        (table.status == "ok") & (table.low <= table["median"]) & (table["median"] <= table.high)
    ).all()
    assert len(result.samples) == 12
    assert [sorted(timed[start : start + 4]) for start in (0, 4, 8)] == [[0, 1, 2, 3]] * 3
    assert len({tuple(timed[start : start + 4]) for start in (0, 4, 8)}) > 1
    assert result.timeline(n="large", share=0.25).chunks["size"].tolist() == [2**12, 3 * 2**12]
    assert all(not np.array_equal(a, summed) for _, a, summed in made.values())
    assert len(result.figure().axes[0].lines) == 2
    assert result.heatmap().images[0].get_array().shape == (2, 2)


@pytest.mark.alone
def test_every_failure_is_a_row_and_the_rest_goes_on():
    result = lab.sweep(
        lambda body: made_of(body), {"body": BODIES}, 2, timeout=1, devices=lab.devices("cpu/2")[1]
    )
    assert result.table.status.tolist() == ["ok", *list(BODIES)[1:]]
    assert "nonsense" in result.table.message[2]
    assert result.table["median"].isna().tolist() == [False, True, True, True, True]
    assert result.figure()


def test_chains_buffers_and_local_memory_go_to_the_child():
    buffer = lab.Buffer(np.arange(8, dtype=np.int32))
    works = {
        "reduce": lab.workload("reduce", 512),
        "fft": lab.workload("fft", 64),
        "views": lab.Job(add_job()[0].kernel, 4, [buffer[:4], buffer[4:]]),
    }
    result = lab.sweep(lambda name: works[name], {"name": works.keys()}, 1, timeout=30)
    assert result.table.message.tolist() == [""] * 3


def test_a_point_is_reused_only_if_nothing_has_changed(tmp_path, timed):
    def measured(job=None, **plan):
        timed.clear()
        lab.sweep(
            job or spin_job(256, 5),
            {"depth": [1]},
            2,
            store=tmp_path / "s",
            **{"devices": "cpu"} | plan,
        )
        return bool(timed)

    def of(size):
        return lambda state: size

    other_data, plain = spin_job(256, 5), spin_job(256, 5)
    other_data.args[0].array[0] = 1
    rebuilt = lab.Job(lab.Kernel(plain.kernel.source, options="-DA"), 256, plain.args)
    changes = [
        {},
        {"job": spin_job(256, 6)},
        {"job": other_data},
        {"job": rebuilt},
        {"devices": "cpu/2"},
        {"policy": of(64)},
        {"policy": of(32)},
        {"policy": lambda state: 64 + 1},
    ]
    assert [measured(**change) for change in changes] == [True] * len(changes)
    assert [measured(**change) for change in changes] == [False] * len(changes)


def test_a_function_s_fingerprint_is_of_its_code_and_what_it_sees():
    def defined(text, file):
        exec(compile(text, file, "exec"), space := {})
        return fingerprint(space["f"])

    text = "K = 2\ndef g(): return K\ndef f(state): return g() * f.__name__"
    assert (
        defined(text, "cell 1")
        == defined("\n" + text, "cell 2")
        != defined(text.replace("2", "3"), "cell 1")
    )


def test_a_killed_sweep_resumes(tmp_path, timed):
    script = """
import os, sys, lab
from lab.experiments.sweeping.evaluator import Evaluator
finish, ended = Evaluator.finish, []
Evaluator.finish = lambda *a: os._exit(9) if len(ended) == 2 else ended.append(0) or finish(*a)
lab.sweep(lab.workload("fill", 999), {"chunks": [1, 2, 3]}, 2, store=sys.argv[1], devices="cpu")
"""
    store = tmp_path / "store.jsonl"
    assert subprocess.run([sys.executable, "-c", script, store]).returncode == 9
    with store.open("a") as file:
        file.write('\n{"labels": {"chu')
    assert len(lab.load(store).table) == 2
    result = lab.sweep(
        lab.workload("fill", 999), {"chunks": [1, 2, 3]}, 2, store=store, devices="cpu"
    )
    assert len(set(timed)) == 1
    loaded = lab.load(store)
    pd.testing.assert_frame_equal(
        loaded.table.sort_values("chunks", ignore_index=True), result.table
    )
    assert loaded.timeline(chunks=3).spans.equals(result.timeline(chunks=3).spans)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_store_saved_again_reads_the_same_and_one_torn_anywhere_reads_its_start(
    encoding, tmp_path
):
    fixture, path = Path(__file__).parent / "fixtures" / "sweep-v1.jsonl", tmp_path / "s"
    text = fixture.read_text()
    compact = [
        json.dumps(json.loads(line), separators=",:", sort_keys=True) for line in text.split("\n")
    ]
    path.write_text("\n".join(compact), encoding, newline="\r\n")
    assert lab.load(path).table.equals(lab.load(fixture).table)
    for length in range(text.rindex("\n"), len(text), 37):
        path.write_text(text[:length], encoding)
        assert len(lab.load(path).points) == 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda line: line[:-1] + ",}", "line 3"),
        (lambda line: line + "}", "line 3: Extra data"),
        (lambda line: line + " # slow", "line 3: Extra data"),
        (lambda line: line[:-1] + "]", "line 3: Expecting"),
        (lambda line: "{}", "line 3: .*missing required field `status`"),
    ],
)
def test_a_whole_line_that_is_damaged_is_not_taken_for_a_torn_one(damage, cause, tmp_path):
    *lines, last = (Path(__file__).parent / "fixtures" / "sweep-v1.jsonl").read_text().split("\n")
    (path := tmp_path / "s").write_text("\n".join([*lines, damage(last)]))
    with pytest.raises(lab.LabError, match=cause):
        lab.load(path)


def test_a_line_torn_inside_any_kind_of_value_is_skipped(tmp_path):
    line = json.dumps({"labels": {'é"😀': [-1.5e-7, True, False, None, -np.inf, np.nan, {}]}})
    torn = "\r\n".join(line[:length] for length in range(len(line)))
    (path := tmp_path / "s").write_bytes(f'{{"splitlab_sweep": 1}}\n{torn}'.encode())
    assert read_points(path) == []


def test_a_file_that_is_no_store_is_left_alone(tmp_path):
    (path := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(lab.LabError, match="not a sweep store"):
        lab.sweep(spin_job(), SHARES, store=path)
    assert path.read_text() == "mine"
    path.write_text('{"splitlab_sweep": 2}')
    with pytest.raises(lab.LabError, match="Upgrade"):
        lab.load(path)


@pytest.mark.parametrize(
    ("grid", "message"),
    [({}, "0 points"), ({"share": []}, "one or more"), ({"share": 0.5}, "a list"),
     ({"n": [1]}, "function"), ({"chunks": range(1, 200), "depth": range(1, 200)}, "1 to 10000")],
)  # fmt: skip
def test_a_bad_grid(grid, message):
    with pytest.raises(lab.LabError, match=message):
        lab.sweep(spin_job(), grid)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["threads", "processes", "dask"])
def test_an_executor_measures_and_says_where(kind, tmp_path):
    if kind == "dask":
        distributed = pytest.importorskip("distributed")
        executor = distributed.Client(
            n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        )
    else:
        executor = (ThreadPoolExecutor if kind == "threads" else ProcessPoolExecutor)(1)
    with executor:
        first, second = (
            lab.sweep(
                lambda: lab.workload("fill", 999),
                SHARES,
                2,
                store=tmp_path,
                executor=executor,
                devices="cpu/2",
            )
            for _ in range(2)
        )
    assert first.table.status.tolist() == ["ok", "ok"]
    assert set(first.table.host) == {socket.gethostname()}
    assert set(first.table.device) == {lab.devices("cpu")[0].name}
    assert second.samples.equals(first.samples)
    assert second.timeline(share=0.5).wall


def test_a_dead_childs_pipe_may_fail_as_it_does_on_windows(monkeypatch):
    """There the error is EINVAL, and a long wait could not be interrupted."""
    waits = []

    class Watched(queue.Queue):
        def get(self, timeout=None):
            waits.append(timeout)
            return super().get(timeout=timeout)

    def fail(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(isolated, "calling", lambda _: {"args": [sys.executable, "-c", "exit(3)"]})
    monkeypatch.setattr(isolated, "_send", fail)
    monkeypatch.setattr(isolated, "SimpleQueue", Watched)
    row = lab.sweep(add_job()[0], {"chunks": [1]}, timeout=5, progress=False).table.iloc[0]
    assert (row.status, "with status 3" in row.message) == ("crashed", True)
    assert max(waits) < 1


def test_points_of_equal_devices_or_equal_plans_each_get_their_own_timings_back(tmp_path):
    halves = dict(zip(("cpu.0", "cpu.1"), lab.devices("cpu/2"), strict=True))
    grid = {"devices": halves, "depth": {"one": 1, "same": 1}}
    first, second = (lab.sweep(spin_job(256, 5), grid, 2, store=tmp_path) for _ in range(2))
    assert len({point.key for point in first.points}) == 2
    assert second.samples.equals(first.samples)
    assert lab.load(tmp_path).samples.equals(first.samples)


def test_a_finished_sweep_is_not_measured_again(tmp_path, timed):
    for _ in range(2):
        timed.clear()
        lab.sweep(spin_job(256, 5), SHARES, store=tmp_path, budget=0.01, devices="cpu/2")
    assert not timed


def test_a_baseline_may_be_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    append_points(tmp_path / "s.jsonl", of_samples(a=[1] * 3).points)
    assert of_samples(a=[1.08] * 3).against("~/s.jsonl").way.tolist() == ["a"]
    assert of_samples(a=[9]).against("~/s.jsonl").empty


def test_slices_of_one_array_stay_together_in_the_child():
    source = "kernel void k(global int *y, global int *x) { y[get_global_id(0)] = x[0] + 1; }"
    x = np.zeros(12, np.int32)

    first = job_of(source, 4, [x[4:8], x[:4]], reference=lambda y, _: y.fill(1))
    second = job_of(source, 4, [x[8:], x[4:6]], reference=lambda y, _: y.fill(2))
    result = lab.sweep(lab.Chain([first, second]), {"depth": [1]}, 1, timeout=30, devices="cpu")
    assert result.table.message.tolist() == [""]


def test_shipped_arrays_keep_their_overlaps_strides_and_flags():
    x = np.arange(24, dtype=np.int32)
    frozen = np.frombuffer(x.data, np.uint8)[8:]
    frozen.flags.writeable = False
    whole, backward, raw, again = unpacked(shipped([x, x[::-2], frozen, x]))
    whole[2] = whole[23] = 99
    assert (backward[0], raw[0], raw.flags.writeable, again is whole) == (99, 99, False, True)


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("order", "Infinity"), ("order", "1000000000000000"), ("samples", "[NaN]"),
        ("samples", "[Infinity]"), ("samples", "[-1]"), ("flops", "NaN"), ("labels", '{"a": []}'),
        ("message", "[" * 100_000 + "]" * 100_000), ("trace", "{}"), ("objective", '"joy"'),
    ],
    ids=lambda value: value[:20],
)  # fmt: skip
def test_a_store_with_an_impossible_value_is_refused_at_its_line(key, text, tmp_path):
    *lines, last = (Path(__file__).parent / "fixtures" / "sweep-v1.jsonl").read_text().split("\n")
    edited = json.dumps(json.loads(last) | {key: "@"}).replace('"@"', text)
    (path := tmp_path / "s").write_text("\n".join([*lines, edited]))
    with pytest.raises(lab.LabError, match="damaged sweep store, at line 3"):
        lab.load(path)
