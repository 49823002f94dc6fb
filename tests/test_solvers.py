"""Chains that end on a convergence test, and how policy="auto" balances a chain."""

import numpy as np
import pytest
from jobs import job_of, moved

import lab
from lab.engine.run import plan_for
from lab.experiments.bench import warm_run

COUNT = "kernel void count(global int *x) { x[get_global_id(0)] += 1; }"
UNEVEN = lab.Kernel("""kernel void uneven(global uint *x, uint items, uint rises) {
    uint i = get_global_id(0), value = x[i], steps = 4000 * (rises ? i : items - i) / items;
    for (uint k = 0; k < steps; k++) value = (value ^ (value >> 7)) * 2654435761u + k;
    x[i] = value;
}""")


def counting(x, to, every, repeat=100):
    job = job_of(COUNT, len(x), [lab.InOut(x, rows=1)])
    return lab.Chain([job], repeat, until=lab.Until(x, lambda x: x.min() >= to, every))


@pytest.mark.parametrize("plan", [{}, {"share": 0.5}, {"chunks": 3}, {"how": "roundtrip"}])
@pytest.mark.parametrize("wrap", [np.asarray, lab.Buffer])
@pytest.mark.parametrize(("every", "repeat", "made"), [(1, 99, 13), (5, 99, 15), (5, 12, 12)])
def test_until_ends_a_chain_at_the_first_test_that_passes(pair, every, repeat, made, wrap, plan):
    x = wrap(np.zeros(256, np.int32))
    run = lab.run(counting(x, 13, every, repeat), devices=pair, **plan)
    assert run.repetitions == made
    assert ((x.get() if wrap is lab.Buffer else x) == made).all()
    assert any("was not met" in note for note in run.notes) == (made < 13)


def test_until_ends_a_chain_that_the_device_launches(able):
    x = np.zeros(256, np.int32)
    assert lab.run(counting(x, 13, 7), devices=able, how="device", batch=4).repetitions == 14
    assert (x == 14).all()


def test_the_solver_solves_its_equation_and_only_the_residual_comes_back(pair):
    chain = lab.workload("jacobi", 100**2)
    heat, solution = (arg.array for arg in chain.jobs[0].args[:2])
    run = lab.run(chain, devices=lab.devices(pair)[1], transfer="copy")
    u = np.pad(solution.astype(float), 1)
    residual = heat + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4.25 * solution
    assert 1e-4 < np.abs(residual).max() < 1e-3
    assert moved(run, "download", "largest") == run.repetitions // 5 * chain.until.x.nbytes
    assert moved(run, "download") - moved(run, "download", "largest") == 2 * solution.nbytes


def test_experiments_take_a_chain_with_until_and_leave_it_unsolved():
    chain = lab.workload("jacobi", 64**2)
    comparison = lab.compare(chain, devices="cpu/2", repeats=1)
    assert len({run.repetitions for run in (*comparison.alone, comparison.run)}) == 1
    assert 5 < comparison.run.repetitions < chain.repeat
    for timeout in (None, 60):  # here, and in another process
        swept = lab.sweep(chain, {"share": [0.3, 0.5]}, 1, timeout=timeout, devices="cpu/2")
        assert swept.table.status.tolist() == ["ok", "ok"]
    assert not chain.jobs[0].args[1].array.any()


@pytest.mark.parametrize(
    ("until", "message"),
    [
        (lambda x: lab.Until(3, bool), "numpy array or a Buffer"),
        (lambda x: lab.Until(x, 1e-6), "a function"),
        (lambda x: lab.Until(x, bool, every=0), "every"),
        (lambda x: bool, "takes a lab.Until"),
        (lambda x: lab.Until(x.copy(), np.any), "no job of the chain writes"),
        (lambda x: lab.Until(x, lambda x: x > 3), "test of lab.Until raised ValueError"),
        (lambda x: lab.Until(x, lambda x: x.fill(0)), "read-only"),
    ],
)
def test_misuse_of_until(until, message):
    x = np.zeros(8, np.int32)
    with pytest.raises(lab.LabError, match=message):
        lab.run(lab.Chain([job_of(COUNT, 8, [x])], 5, until(x)))


def last_shares(run):
    """The first device's share of each job, in the last repetition."""
    last = run.chunks[run.chunks.repetition == run.repetitions - 1]
    first = last["size"] * (last.device == 0)
    return (first.groupby(last.job).sum() / last.groupby("job")["size"].sum()).tolist()


@pytest.mark.alone
def test_auto_cuts_each_kernel_where_its_work_is_halved():
    arrays = np.ones((2, 4096), np.uint32)
    jobs = [
        lab.Job(UNEVEN, x.size, [lab.InOut(x, rows=1), x.size, i], 16) for i, x in enumerate(arrays)
    ]
    run = lab.run(lab.Chain(jobs, 12), devices="cpu/2")
    falling, rising = last_shares(run)
    assert falling < 0.45 < 0.55 < rising
    assert "moved the partition" in " ".join(run.notes)


@pytest.mark.alone
def test_auto_drops_a_device_that_does_not_help_a_chain(pair):
    chain = lab.workload("stencil", 16**2)
    run = warm_run(chain, plan_for(chain, {"devices": pair}), lambda: None)
    assert run.chunks.device.nunique() == 1
    assert "auto left out" in " ".join(run.notes)


@pytest.mark.alone
def test_an_uneven_cut_of_a_chain_is_found_to_be_imbalance():
    x, y = np.ones((2, 4096), np.uint32)
    source = """kernel void k(global const uint *from, global uint *to) {
        uint i = get_global_id(0), value = from[i ? i - 1 : 0] + from[min(i + 1, 4095u)];
        for (uint k = 0; k < 1000; k++) value = (value ^ (value >> 7)) * 2654435761u + k;
        to[i] = value;
    }"""
    steps = [[lab.In(a, rows=1, halo=1), lab.Out(b, rows=1)] for a, b in ((x, y), (y, x))]
    chain = lab.Chain([job_of(source, 4096, args, local_size=16) for args in steps], 5)
    run = [lab.run(chain, devices="cpu/2", share=0.1) for _ in range(3)][-1]
    assert run.breakdown().loc[0].idxmax() == "imbalance"
    finding = run.explain()[0]
    assert finding.cause == "imbalance"
    assert finding.fix.get("policy") == "auto" or 0.3 < finding.fix["share"] < 0.7
