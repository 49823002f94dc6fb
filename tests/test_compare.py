import numpy as np
import pytest
from jobs import add_job, job_of, spin_job
from timelines import split

import lab


@pytest.mark.parametrize("plan", [{}, {"share": 0.3, "transfer": "copy", "depth": 1}])
def test_the_figures_agree_with_each_other(pair, plan):
    job, a, _ = add_job(2**20)
    before = a.copy()
    result = lab.compare(job, devices=pair, repeats=3, **plan)
    assert np.array_equal(a, before)
    assert result.together == result.table.seconds["together"] == result.run.wall
    assert result.losses.sum() == pytest.approx(result.together - result.ideal)
    assert result.headline in repr(result)


def test_devices_of_3_and_6_seconds_would_ideally_take_2():
    def runs(*kernels):
        return [lab.Timeline(split(*kernels, devices=len(kernels), sizes=[500] * len(kernels)))]

    result = lab.Comparison([runs(3), runs(6), runs(1.5, 2.5)], cold=False)
    assert (result.ideal, result.speedup, result.efficiency) == pytest.approx((2, 1.2, 0.8))


@pytest.mark.alone
def test_a_lopsided_share_is_lost_to_imbalance():
    job = spin_job(2**18)  # many of the system's time slices, so that losing one decides nothing
    result = lab.compare(job, devices="cpu/2", share=0.98)
    assert result.losses["imbalance"] > result.together / 8


def test_cold_pays_for_set_up_and_build_every_time_and_warm_never():
    job = add_job()[0]
    for cold in (True, False, True):
        result = lab.compare(job, cold=cold, repeats=1, devices="cpu/2", share=0.5)
        for run in (*result.alone, result.run):
            assert ({"build", "alloc"} <= set(run.spans.kind)) == cold


def test_every_run_starts_from_the_user_s_data():
    """The second run of this kernel on the same data would be a conflict."""
    source = """kernel void once(global int *runs, global int *last) {
        size_t i = get_global_id(0);
        if (runs[i]++) *last = i;
    }"""
    job = job_of(source, 64, [np.zeros(64, np.int32), np.zeros(1, np.int32)])
    assert lab.compare(job, devices="cpu/2", share=0.5).together > 0
    lab.run(job, devices="cpu/2", share=0.5)
    with pytest.raises(lab.SplitError):
        lab.run(job, devices="cpu/2", share=0.5)


def test_a_speedup_takes_comparisons_runs_and_rows():
    job = lab.workload("fill", 256)
    compared = lab.compare(job, devices="cpu", repeats=3)
    row = lab.sweep(job, {"chunks": [1]}, repeats=3, devices="cpu", progress=False).best
    assert lab.speedup(compared, row).ratio == compared.together / row["median"]
    assert lab.speedup(compared.samples[0], compared).ratio == compared.speedup
    for bad in (compared.run, [], "fast", [0.0]):
        with pytest.raises(lab.LabError, match="lists of seconds"):
            lab.speedup(bad, row)


def test_a_run_that_left_the_other_device_out_claims_no_gain():
    job = lab.workload("fill", 256)
    runs = [lab.run(job, devices="cpu/2", share=1) for _ in range(3)]
    quick, middling, slow = sorted(runs, key=lambda run: run.wall)
    compared = lab.Comparison([[middling] * 3, [slow] * 3, [quick] * 3], cold=False)
    assert compared.headline == "The plan gave all the work to cpu.0, which is the best alone"
    compared = lab.Comparison([[middling] * 3, [quick] * 3, [slow] * 3], cold=False)
    assert compared.headline.startswith("The plan gave all the work to cpu.0, and is ")
    assert "cpu.1 alone" in compared.headline
