"""A value that the user, or an earlier job, changes in place is never stale."""

import numpy as np
import pytest
from jobs import job_of

import lab

PAIR = np.dtype([("first", "i4"), ("second", "i4")])
WRAPS = [lambda job: job, lambda job: [job], lambda job: lab.Chain([job], 3)]
VALUES = {
    "0-d array": ("int", "c", lambda: np.array(1, "i4"), ...),
    "array of one": ("int", "c", lambda: np.ones(1, "i4"), 0),
    "array of another type": ("int", "c", lambda: np.ones(1, ">i8"), 0),
    "struct": ("pair", "c.second", lambda: np.ones((), PAIR), "second"),
    "struct of an array": ("pair", "c.second", lambda: np.ones(3, PAIR)[1], "second"),
    "vector in a list": ("int2", "c.y", lambda: [1, 1], 1),
    "vector in an array": ("int2", "c.y", lambda: np.ones(2, "i4"), 1),
}


def assert_follows(value, wrap, **plan):
    declared, read, make, part = VALUES[value]
    source = f"""typedef struct {{ int first, second; }} pair;
        kernel void k(global int *x, {declared} c) {{ x[get_global_id(0)] = {read}; }}"""
    x, c = np.zeros(256, np.int32), make()
    work = wrap(job_of(source, 256, [lab.Out(x, rows=1), c]))
    for number in range(100, 105):
        c[part] = number
        lab.run(work, **plan)
        assert (x == number).all()


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("value", VALUES)
def test_each_run_reads_a_value_again(value, wrap):
    assert_follows(value, wrap, devices="cpu")
    assert_follows(value, wrap, devices="cpu/2", share=0.5)


@pytest.mark.parametrize("value", VALUES)
def test_so_does_a_chain_that_the_device_launches(able, value):
    assert_follows(value, WRAPS[-1], devices=able, how="device")


def doubling(c):
    x = np.zeros(256, np.int32)
    double = job_of("kernel void twice(global int *c) { *c *= 2; }", 1, [c])
    source = "kernel void k(global int *x, int c) { x[get_global_id(0)] += c; }"
    return [double, job_of(source, 256, [lab.InOut(x, rows=1), c])], x


@pytest.mark.parametrize("plan", [{}, {"share": 0.5}, {"chunks": 3}, {"how": "wait"}])
@pytest.mark.parametrize("transfer", ["auto", "copy", "staged"])
def test_a_later_job_takes_by_value_what_an_earlier_one_wrote(pair, transfer, plan):
    jobs, x = doubling(c := np.ones(1, np.int32))
    chain = lab.Chain(jobs, 10)
    lab.verify(chain, devices=pair, transfer=transfer, **plan)
    for _ in range(2):
        c[0], x[:] = 1, 0
        lab.run(chain, devices=pair, transfer=transfer, **plan)
        assert (x == 2**11 - 2).all()


def test_where_that_cannot_be_done_it_is_refused(able):
    jobs, x = doubling(np.ones(1, np.int32))
    with pytest.raises(lab.LabError, match="only the host can pass"):
        lab.run(lab.Chain(jobs, 2), devices=able, how="device")
    with pytest.raises(lab.SplitError, match="a list runs in any order"):
        lab.run(jobs)
    assert not x.any()
