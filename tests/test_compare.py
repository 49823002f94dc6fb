import numpy as np
import pytest
from jobs import add_job, job_of, spin_job

import lab


@pytest.mark.parametrize("plan", [{}, {"share": 0.3, "transfer": "copy", "depth": 1}])
def test_the_figures_agree_with_each_other(pair, plan):
    job, a, _ = add_job(2**20)
    before = a.copy()
    result = lab.compare(job, devices=pair, repeats=3, **plan)
    alone = result.table.seconds.iloc[:2]
    assert np.array_equal(a, before)
    assert result.together == result.table.seconds["together"] == result.run.wall
    assert result.ideal == pytest.approx(1 / (1 / alone).sum())
    assert result.speedup == pytest.approx(alone.min() / result.together)
    assert result.efficiency == pytest.approx(result.ideal / result.together)
    assert result.losses.sum() == pytest.approx(result.together - result.ideal)
    assert result.headline in repr(result)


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
