"""Sweeps over macros and sizes, searches, and the checks that variants agree."""

import gc
import gzip
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from jobs import add_job, job_of, spin_job

import lab
from lab.experiments.measuring import Budget
from lab.experiments.sweeping import evaluator
from lab.experiments.sweeping.evaluator import Evaluator
from lab.experiments.sweeping.search import Search, search_among
from lab.experiments.sweeping.transports import Effort
from lab.records.points import Point, append_points

FIXTURE = Path(__file__).parent / "fixtures" / "sweep-v1.jsonl"
N = 256
# Each work-item fills PER elements with ten, unless FAULT is set.
TEN = """
#ifndef FAULT
#define FAULT 0
#endif
kernel void ten(global int *x) {
    if (FAULT == 2) return;
    for (int k = 0; k < PER; k++) x[get_global_id(0) * PER + k] = FAULT ? 0 : 10;
}"""


def ten(options="-DPER=1", start=-1, **keywords):
    return lab.Job(lab.Kernel(TEN, options=options), N, [np.full(N, start, np.int32)], **keywords)


def sweep(job, grid, repeats=1, **keywords):
    return lab.sweep(job, grid, repeats, **{"devices": "cpu", "progress": False} | keywords)


def per_item(*counts):
    return [{"-DPER": count, "global_size": N // count} for count in counts]


@pytest.mark.parametrize("keywords", [{}, {"timeout": 30}, {"objective": "kernel"}])
def test_macros_and_sizes_change_a_job_and_the_best_is_ready_to_run(pair, keywords):
    job, grid = ten(), [point | {"local_size": 16} for point in per_item(1, 2, 4)]
    result = sweep(job, grid, devices=pair, **keywords)
    assert result.table.status.tolist() == ["ok"] * 3
    kernels = result.timeline(**{"-DPER": 4}).spans.query("kind == 'kernel'")
    assert sum(size for (size,) in kernels.global_size) == N // 4
    assert set(kernels.local_size) == {(16,)}
    assert (job.args[0] == -1).all()
    assert result.job().global_size == (result.best.global_size,)
    lab.run(result.job(**{"-DPER": 4}), result.plan())
    assert (job.args[0] == 10).all()


@pytest.mark.parametrize("options", ["-Werror -DPER=1 -DPER=2", ["-Werror", "-D PER=7", "-DPER=2"]])
def test_a_later_macro_replaces_an_earlier_one(options):
    x = np.zeros(8, np.int32)
    lab.run(lab.Job(lab.Kernel(TEN, options=options), 4, [x]), devices="cpu")
    assert (x == 10).all()


@pytest.mark.parametrize(
    "make",
    [
        ten,
        lambda: ten(start=10),  # as after an earlier run
        lambda: ten(reference=lambda x: x.fill(10)),
    ],
)
def test_a_variant_that_writes_zero_or_nothing_is_wrong(make):
    result = sweep(make(), {"-DFAULT": [1, 2, 0]})
    assert result.table.status.tolist() == ["wrong", "wrong", "ok"]
    assert "0, not 10" in result.table.message[0]
    assert "changes_answer=" in result.table.message[0]
    assert result.best["-DFAULT"] == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: lab.Chain([ten()], 2),
        lambda: [ten(), ten()],
        lambda: lab.Job(ten().kernel, N, [lab.Buffer(np.full(N, -1, np.int32))]),
    ],
)
def test_variants_of_chains_lists_and_buffers_must_agree_too(make):
    assert sweep(make(), {"-DFAULT": [1, 0]}).table.status.tolist() == ["wrong", "ok"]


@pytest.mark.parametrize("options", ["", "-DPER=99"])  # it does not build; it overruns its array
def test_a_job_that_runs_only_with_the_grid_s_macros_is_held_to_its_first_point(options):
    result = sweep(ten(options), [*per_item(1, 2), {"-DPER": 1, "-DFAULT": 1}])
    assert result.table.status.tolist() == ["ok", "ok", "wrong"]
    assert "differs from the job with -DPER=1" in result.table.message[2]


def test_a_macro_that_is_meant_to_change_the_answer_makes_another_job():
    grid = {"-DFAULT": [0, 1], "local_size": [8, 16]}
    result = sweep(ten(reference=lambda x: x.fill(10)), grid, changes_answer="-DFAULT")
    assert set(result.table.status) == {"ok"}
    assert sorted(result.bests["-DFAULT"]) == [0, 1]


def test_tolerances_apply_to_variants():
    source = "kernel void k(global float *x) { x[get_global_id(0)] = 1 + ERROR; }"
    job = lab.Job(lab.Kernel(source, options="-DERROR=0"), 8, [np.zeros(8, np.float32)])
    statuses = [
        sweep(job, {"-DERROR": ["0.01f"]}, **limits).table.status[0]
        for limits in ({}, {"rtol": 0.1}, {"atol": 0.1})
    ]
    assert statuses == ["wrong", "ok", "ok"]


def test_a_function_s_points_with_equal_inputs_are_held_against_each_other(tmp_path):
    def make(way):
        body = {"other": "y[63 - i] = x[i]", "once": "y[i] = x[i]", "twice": "y[i] = 2 * x[i] / 2"}
        source = f"""kernel void k(global const float *x, global float *y)
            {{ int i = get_global_id(0); {body[way]}; }}"""
        garbage = np.full(64, len(way), np.float32)
        return job_of(source, 64, [np.arange(64, dtype=np.float32), garbage])

    with pytest.warns(UserWarning, match="1 point gave another answer"):
        result = sweep(make, {"way": ["other", "once", "twice"]}, store=tmp_path)
    for each in (result, lab.load(tmp_path)):
        assert [bool(message) for message in each.table.message] == [True, False, False]
        assert "way=once" in each.table.message[0]
        assert "other" not in each.ties.way.tolist()


@pytest.mark.parametrize(
    ("grid", "keywords", "message"),
    [
        ({"-DPRE": [1]}, {}, "does not use PRE"),
        ({"-DPER": [1]}, {"where": lambda point: point["PER"]}, "where= failed on"),
        ({"-DPER": [1]}, {"where": lambda point: False}, "true of no point"),
        ({"-DPER": [1]}, {"where": "PER < 3"}, "is a function"),
        ({"-DPER": [1]}, {"objective": "speed"}, "objective='speed'"),
        ({"-DPER": [1]}, {"changes_answer": ["FAULT"]}, "does not vary"),
        ({"-DPER": [1]}, {"rtol": "1%"}, "rtol"),
        ({"-DPER": [1]}, {"trials": 0}, "trials"),
        ([{"-DPER": 1}, {"-DPER": 1}], {}, "two points"),
        ([1, 2], {}, "list of points"),
        ({"plan.dept": [1]}, {}, "no keyword 'dept'"),
        ({name: range(1, 300) for name in ("chunks", "depth", "-DPER")}, {}, "too many"),
    ],
)
def test_what_cannot_be_swept_is_refused_with_the_cause(grid, keywords, message):
    with pytest.raises(lab.LabError, match=message):
        sweep(ten(), grid, **keywords)


def test_a_macro_that_the_source_overrides_is_refused():
    job = lab.Job(lab.Kernel("#define PER 1\n" + TEN), N, ten().args)
    with pytest.raises(lab.LabError, match="#ifndef PER"):
        sweep(job, {"-DPER": [1, 2]})


def test_only_legal_points_count_toward_the_limit():
    grid = {"chunks": range(1, 200), "depth": range(1, 200)}
    result = sweep(ten(), grid, where=lambda point: point["chunks"] + point["depth"] == 3)
    assert result.table[["chunks", "depth"]].to_numpy().tolist() == [[1, 2], [2, 1]]


def test_the_kernel_objective_leaves_transfers_out():
    result = sweep(add_job(2**16)[0], {"transfer": ["copy"]}, 3, objective="kernel")
    (kernel,) = result.timeline(transfer="copy").spans.query("kind == 'kernel'").itertuples()
    assert result.best["median"] == pytest.approx(kernel.end - kernel.start, rel=0.01)
    with pytest.raises(lab.LabError, match="another objective"):
        result.against(sweep(add_job(2**16)[0], {"transfer": ["copy"]}))


def test_a_name_that_both_the_plan_and_the_function_have():
    got = []

    def make(depth=9, local_size=None):
        got.append((depth, local_size))
        return ten()

    with pytest.warns(UserWarning, match="'job.depth' for the function's") as caught:
        sweep(make, {"depth": [1]})
    assert caught[0].filename == __file__
    result = sweep(make, {"job.depth": [5], "plan.depth": [2], "local_size": [7]})
    assert got == [(9, None), (5, 7)]
    assert result.timeline().plan["depth"] == 2


def test_a_stored_point_is_checked_again_when_its_reference_changes(tmp_path):
    references = [None, lambda x: x.fill(11), lambda x: x.fill(10), lambda x: x.fill(12)]
    results = [sweep(ten(reference=each), {"depth": [1]}, store=tmp_path) for each in references]
    assert [each.table.status[0] for each in results] == ["ok", "wrong", "ok", "wrong"]


def test_a_sweep_holds_only_so_many_jobs(monkeypatch):
    monkeypatch.setattr(evaluator, "MOST_BYTES", 2 * 2**20)
    arrays, most = [], 0

    def make(number):
        nonlocal most
        gc.collect()
        most = max(most, sum(each() is not None for each in arrays))
        job = spin_job(2**18, number)
        arrays.append(weakref.ref(job.args[0].array))
        return job

    assert sweep(make, {"number": range(6)}, 2).table.runs.tolist() == [2] * 6
    assert most == 1


def test_sizes_are_not_ranked_against_each_other():
    result = sweep(lambda n: lab.workload("fill", n), {"n": ["1Ki", "1Mi"], "chunks": [1, 64]}, 3)
    assert result.bests.n.tolist() == ["1Ki", "1Mi"]
    assert result.headline.startswith("Best for n=1Ki: chunks=")
    assert "; for n=1Mi: chunks=" in result.headline
    assert result.ties.n.nunique() == 1
    with pytest.raises(lab.LabError, match=r"2 jobs or sizes.*\.bests"):
        _ = result.best
    with pytest.raises(lab.LabError, match="Say which"):
        result.job()
    assert result.job(n="1Mi").global_size == (2**20,)
    assert pickle.loads(pickle.dumps(result)).table.equals(result.table)


def test_a_store_keeps_the_grid_s_order_and_may_be_a_new_folder(tmp_path):
    grid = {"chunks": [8, 1, 4, 2], "transfer": ["staged", "copy"]}
    result = sweep(ten(), grid, store=f"{tmp_path}/new/folder/")
    assert (tmp_path / "new" / "folder" / "sweep.jsonl").is_file()
    assert lab.load(tmp_path / "new" / "folder").table.equals(result.table)


def test_a_store_that_does_not_say_its_order_has_its_numbers_sorted(tmp_path):
    labels = [{"n": n, "share": s} for s in (0.5, 0.25) for n in ("1Mi", "64Ki", "128Ki")]
    append_points(tmp_path / "s", [Point(each, samples=[1]) for each in labels])
    assert lab.load(tmp_path / "s").table[["n", "share"]].to_numpy().tolist() == [
        [n, share] for n in ("64Ki", "128Ki", "1Mi") for share in (0.25, 0.5)
    ]


@pytest.mark.parametrize("saved", [gzip.compress, lambda data: data.replace(b"\n", b"\r")])
def test_a_gzipped_store_and_one_with_bare_returns_open(saved, tmp_path):
    (path := tmp_path / "s").write_bytes(saved(FIXTURE.read_bytes()))
    assert lab.load(path).table.equals(lab.load(FIXTURE).table)


def test_a_gzipped_store_is_not_appended_to(tmp_path):
    (path := tmp_path / "s.gz").write_bytes(packed := gzip.compress(FIXTURE.read_bytes()))
    with pytest.raises(lab.LabError, match="Unpack it"):
        sweep(ten(), {"depth": [1]}, store=path)
    assert path.read_bytes() == packed


def bowl():
    """1,024 points. The best has a=5 and b=2 and takes 1; c costs a tenth, and d nothing."""
    points = [Point(dict(zip("abcd", each, strict=True))) for each in product(*RANGES)]
    times = [
        (1 + abs(a - 5) / 2) * (1 + abs(b - 2) / 8) * (1.1 if c == "slow" else 1)
        for a, b, c, _ in product(*RANGES)
    ]
    return points, times


RANGES = range(16), range(16), ["slow", "quick"], ["(8, 8)", "(16, 4)"]


def test_effects_are_each_name_s_worst_value_over_its_best():
    points, times = bowl()
    for point, seconds in zip(points, times, strict=True):
        point.samples = [seconds]
    result = lab.Sweep(points[::7])
    assert result.effects.to_dict() == pytest.approx({"a": 6, "b": 2.625, "c": 1.1, "d": 1})
    assert "a 6×" in repr(result)
    assert len(repr(result).splitlines()) < 25
    assert result.figure().axes[0].get_xlabel() == "wall time over the best"


@pytest.mark.parametrize("seed", range(3))
def test_a_search_finds_the_bottom_of_a_bowl_and_spends_little_on_slow_points(seed):
    points, times = bowl()

    def measure(indices, effort, together):
        for point, seconds in ((points[index], times[index]) for index in indices):
            is_slow = seconds > (effort.screening or {}).get("", np.inf)
            runs = effort.budget.repeats if effort.screening is None else 1 if is_slow else 3
            fails = point.labels["a"] == 4
            point.samples, point.done = [] if fails else [seconds] * runs, True

    search = Search([point.labels for point in points], seed)
    search_among(search, measure, points, 60, Effort(Budget(1, 20), seed))
    table = lab.Sweep([point for point in points if point.done]).table
    assert (len(table), table["median"].min()) == (60, 1)
    assert table.nsmallest(5, "median").runs.tolist() == [20] * 5
    assert table.runs.value_counts()[1] > 5


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_search_resumes_from_its_store_and_measures_nothing_again(
    tmp_path, monkeypatch, elsewhere
):
    timed, real = [], Evaluator.sample
    monkeypatch.setattr(Evaluator, "sample", lambda self, i: timed.append(i) or real(self, i))
    grid = {"chunks": range(1, 120), "local_size": [1, 2], "depth": range(1, 60)}
    with ThreadPoolExecutor(1) as pool:
        keywords = {"trials": 9, "store": tmp_path, "executor": pool if elsewhere else None}
        first = sweep(ten(), grid, 6, **keywords)
        assert (len(first.table), first.best.runs, set(first.table.status)) == (9, 6, {"ok"})
        timed.clear()
        assert sweep(ten(), grid, 6, **keywords).table.equals(first.table)
    assert not timed
    assert lab.load(tmp_path).table.equals(first.table)


def test_each_timed_run_starts_from_the_given_arrays_whatever_another_variant_wrote(capfd):
    source = """kernel void k(global int *x) {
        if (ADDS) printf("%d,", x[0]);
        x[0] = ADDS ? x[0] + 5 : 5;
    }"""
    job = lab.Job(lab.Kernel(source, options="-DADDS=0"), 1, [np.zeros(1, np.int32)])
    lab.sweep(job, {"-DADDS": [0, 1]}, 4, devices="cpu", progress=False)
    assert set(capfd.readouterr().out.split(",")) == {"0", ""}
