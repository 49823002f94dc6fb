"""The right answer is made once, on data that proves something, and after any refusal."""

from dataclasses import replace

import numpy as np
import pytest
from jobs import job_of

import lab
from lab.experiments.bench import Bench
from lab.experiments.verifying.expectation import Checks, expectation_of
from lab.experiments.verifying.trial import Trial

SHARES = {"share": [0.2, 0.4, 0.6]}
HALVE = "kernel void k(global float *x) { x[get_global_id(0)] *= FACTOR; }"


def counted(job, calls):
    return replace(job, reference=lambda *args: (calls.append(1), job.reference(*args)))


def sweep(job, grid, **keywords):
    return lab.sweep(job, grid, 1, **{"devices": "cpu/2", "progress": False} | keywords)


def halving(**keywords):
    kernel = lab.Kernel(HALVE, options="-DFACTOR=0.5f")
    return lab.Job(kernel, 64, [np.zeros(64, np.float32)], **keywords)


def test_a_sweep_makes_the_answer_and_looks_for_a_false_split_once(pair, monkeypatch):
    calls, passes, real = [], [], Trial.check
    monkeypatch.setattr(
        Trial, "check", lambda self, plan, around: passes.append(around) or real(self, plan, around)
    )
    grid = SHARES | {"local_size": [None, 16]}
    result = sweep(counted(lab.workload("triad", 4096), calls), SHARES, devices=pair)
    assert set(result.table.status) == {"ok"}
    assert (len(calls), sum(map(bool, passes)), passes.count(None)) == (1, 2, 3)
    calls.clear()
    sweep(counted(lab.workload("triad", 4096), calls), grid, devices=pair)
    assert len(calls) == 1


def test_a_chain_s_references_run_once_for_all_its_plans():
    calls, chain = [], lab.workload("stencil", 1024)
    chain = lab.Chain([counted(job, calls) for job in chain.jobs], 5)
    assert set(sweep(chain, SHARES).table.status) == {"ok"}
    assert len(calls) == 2 + 2 * 5


def test_a_false_split_fails_every_point():
    source = """kernel void k(global int *y, global int *x)
        { int i = get_global_id(0); y[i] = x[63 - i]; }"""
    x = np.arange(64, dtype=np.int32)
    job = job_of(source, 64, [lab.Out(0 * x, rows=1), lab.In(x, rows=1)], local_size=4)
    assert set(sweep(job, SHARES).table.status) == {"wrong"}


def test_a_stray_write_that_a_later_chunk_would_find_is_poisoned_again():
    """Only the first item of each chunk is wrong, and the chunk before has computed it."""
    source = """kernel void k(global int *y, global const int *at) {
        int i = get_global_id(0);
        y[at[i]] = 7;
        if (!i) y[0] = 7;
    }"""
    at = np.minimum(np.arange(1, 61, dtype=np.int32), 59)
    job = job_of(source, 60, [lab.Out(0 * at, rows=1), at], local_size=4)
    with pytest.raises(lab.WrongResult, match="'y'"):
        lab.verify(job, devices="cpu")


@pytest.mark.parametrize("name", ["vector_add", "blur"])
def test_arrays_of_many_blocks_are_poisoned_and_compared_whole(pair, name):
    job = lab.workload(name, "3Mi")
    lab.verify(job, devices=pair)

    def reference(*args):
        job.reference(*args)
        args[name == "blur"].flat[-1] += 1

    with pytest.raises(lab.WrongResult, match="in 1 of"):
        lab.verify(replace(job, reference=reference), devices=pair)


@pytest.mark.parametrize("wrap", [lambda job: job, lambda job: lab.Chain([job], 2)])
def test_a_kernel_at_a_fixed_point_is_checked_and_tuned_on_other_data(pair, wrap):
    job = halving()
    assert "proves little, so random data was tried" in repr(lab.verify(wrap(job), devices=pair))
    result = sweep(wrap(job), {"-DFACTOR": ["0.5f", "(1/2.f)", "0.6f", "1"]}, devices=pair)
    assert result.table.status.tolist() == ["ok", "ok", "wrong", "wrong"]
    assert not job.args[0].any()


@pytest.mark.parametrize("declare", [np.asarray, lab.Out])
def test_variants_that_turn_zeros_into_zeros_are_told_apart(declare):
    source = """kernel void k(global float *y, global const float *x)
        { y[get_global_id(0)] = FACTOR * x[get_global_id(0)]; }"""
    y, x = np.zeros((2, 64), np.float32)
    job = lab.Job(lab.Kernel(source, options="-DFACTOR=2"), 64, [declare(y), x])
    assert sweep(job, {"-DFACTOR": [2, 3]}).table.status.tolist() == ["ok", "wrong"]


def test_at_a_fixed_point_a_reference_still_finds_a_wrong_kernel():
    lab.verify(halving(reference=lambda x: np.multiply(x, 0.5, x)), devices="cpu")
    with pytest.raises(lab.WrongResult, match="random data was tried"):
        lab.verify(halving(reference=lambda x: np.multiply(x, 0.6, x)), devices="cpu")


@pytest.mark.parametrize(
    "body",
    [
        "if (x[i] > 0) x[(int)(x[i] * 1e9f)] = 1;",
        "while (x[i] > 0) x[i] += 1;",
        "if (x[i] > 0) x[i + 100000000] = 1;",
        "float own[2] = {1, 1}; if (x[i] > 0) x[i] = own[(int)(x[i] * 1e9f)];",
    ],
)
def test_no_data_is_made_up_that_could_crash_or_hang(body):
    source = f"kernel void k(global float *x) {{ int i = get_global_id(0); {body} }}"
    with pytest.warns(UserWarning, match="proves little. The lab cannot safely"):
        lab.verify(job_of(source, 64, [np.zeros(64, np.float32)]), devices="cpu")


@pytest.mark.parametrize("ask", [lab.verify, lab.compare])
def test_a_refusal_comes_before_any_work(ask, monkeypatch):
    tickets = "kernel void k(global int *n, global int *x) { x[atomic_inc(n)] = get_global_id(0); }"
    work = []
    last = job_of(tickets, 64, [np.zeros(1, np.int32), np.zeros(64, np.int32)])
    monkeypatch.setattr("lab.engine.steps.StepRunner.__enter__", work.append)
    with pytest.raises(lab.SplitError):
        ask(last, devices="cpu/2")
    assert not work


@pytest.mark.parametrize("n", [1, 1000, "256Ki"])
def test_mandelbrot_s_reference_takes_short_cuts_that_change_no_count(n):
    job = lab.workload("mandelbrot", n)
    job.reference(wanted := np.empty_like(job.args[0].array), *job.args[1:])
    lab.run(job, devices="cpu")
    assert np.array_equal(job.args[0].array, wanted)


@pytest.mark.parametrize(("size", "share"), [("64Ki", 1 / 2), ("1Mi", 1 / 8)])
def test_beside_a_gpu_a_cpu_checks_less_of_a_large_job(size, share):
    cpu, other = lab.devices("cpu/2")
    job, devices = lab.workload("vector_add", size), [cpu, replace(other, kind="gpu")]
    split = expectation_of(Bench(job), Checks()).check(lab.Plan(devices=devices)).runs[0]
    assert len(split.chunks) == 6
    assert sum(each.size for each in split.chunks if each.device == 0) == share * split.total
