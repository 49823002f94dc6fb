"""The pure analysis, on timelines constructed so that the answers are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from timelines import span, trace

from lab.analysis.breakdown import breakdown, overlap
from lab.analysis.clocks import align
from lab.analysis.headlines import run_headline
from lab.analysis.losses import ideal_seconds, losses_of
from lab.records.boxes import Box, Ranges
from lab.records.trace import DEVICE_KINDS, HOST_KINDS, Chunk, DeviceRecord


def nonzero(row):
    return {cause: pytest.approx(seconds) for cause, seconds in row.items() if abs(seconds) > 1e-12}


def test_each_second_goes_to_its_cause():
    timeline = trace(20, [
        span(-1, "build", 0, 2, chunk=-1),
        span(0, "upload", 3, 6),
        span(0, "kernel", 5, 8),  # hides a second of the upload
        span(0, "download", 9, 10, queued=7),
        span(1, "kernel", 2, 15, chunk=1),
        span(-1, "merge", 15, 19, chunk=-1),
        span(0, "download", 16, 17, chunk=-1),
    ], devices=3)  # fmt: skip
    first, second, third = (nonzero(row) for _, row in breakdown(timeline).iterrows())
    assert first == {
        "build": 2, "host": 1, "upload": 2, "kernel": 3, "launch": 1, "download": 2,
        "imbalance": 5, "merge": 3, "other": 1,
    }  # fmt: skip
    assert second == {"build": 2, "kernel": 13, "merge": 4, "other": 1}
    assert third == {"unused": 20}
    assert overlap(timeline) == 6
    assert "25% of a's time went to waiting for another device" in run_headline(timeline)


def test_a_driver_s_compile_holds_up_only_its_own_device():
    table = breakdown(trace(10, [
        span(-1, "build", 1, 8, chunk=0),
        span(0, "kernel", 8, 10, queued=0),
        span(1, "kernel", 9, 10, chunk=1),
    ]))  # fmt: skip
    assert nonzero(table.loc[0]) == {"launch": 1, "build": 7, "kernel": 2}
    assert nonzero(table.loc[1]) == {"host": 9, "kernel": 1}


@st.composite
def spans(draw):
    device = draw(st.integers(-1, 1))
    kind = draw(st.sampled_from(HOST_KINDS if device < 0 else DEVICE_KINDS))
    queued, start, end = sorted(draw(st.lists(st.floats(0, 1), min_size=3, max_size=3)))
    return span(device, kind, start, end, queued, draw(st.integers(-1, 3)))


@given(st.lists(spans(), max_size=12))
def test_rows_sum_to_the_wall_whatever_the_spans(drawn):
    table = breakdown(trace(1.0, drawn))
    assert np.allclose(table.sum(axis=1), 1)
    assert (table >= 0).all().all()


def alone(seconds, *chunks):
    chunks = chunks or [Chunk(0, 0, 0, 100, seconds)]
    return trace(seconds, [span(0, "kernel", 0, seconds)], 1, chunks)


def together(first, second, cut=50):
    kernels = [span(0, "kernel", 0, first), span(1, "kernel", 0, second, chunk=1)]
    return trace(max(first, second), kernels, 2, [Chunk(0, 0, 0, cut), Chunk(1, 1, cut, 100 - cut)])


def test_half_each_on_unequal_devices_loses_to_imbalance():
    solo = [alone(12), alone(4)]
    assert ideal_seconds(solo) == pytest.approx(3)
    assert nonzero(losses(solo, together(6, 2))) == {"imbalance": 3}


def losses(alone, together):
    return losses_of(alone, together).table


def test_each_device_s_slowdown_is_a_loss_of_its_own():
    lost = losses([alone(10), alone(10)], together(8, 6))
    assert nonzero(lost) == {"contention (a)": 1.5, "contention (b)": 0.5, "imbalance": 1}


def test_uneven_work_is_not_mistaken_for_contention():
    uneven = alone(10, Chunk(0, 0, 0, 50, 9), Chunk(1, 0, 50, 50, 1))
    assert nonzero(losses([uneven, uneven], together(9, 1))) == {"imbalance": 4}


def test_an_input_sent_whole_to_both_is_lost_to_transfer():
    def on(device, seconds):
        upload = span(device, "upload", 0, 4, chunk=device, size=400)
        return [upload, span(device, "kernel", 4, 4 + seconds, chunk=device)]

    solo = trace(10, on(0, 6), 1, [Chunk(0, 0, 0, 100, 6)])
    both = trace(7, on(0, 3) + on(1, 3), 2, together(3, 3).chunks)
    assert nonzero(losses([solo, solo], both)) == {"transfer": 2}


@pytest.mark.parametrize("drift", [0, 2e-6, -80e-6])
def test_a_clock_is_recovered_from_its_brackets(drift):
    random = np.random.default_rng(0)
    host = np.sort(random.uniform(0, 100, 300))
    before, after = host - random.uniform(2e-6, 1e-4, 300), host + random.uniform(2e-6, 1e-4, 300)
    device = (host - 1234.5) / (1 + drift)
    alignment = align(before, device, after)
    assert np.abs(device * (1 + alignment.drift) + alignment.offset - host).max() < 1e-5
    assert 0 < alignment.error < 1e-5


BOUNDS = st.tuples(st.integers(0, 20), st.integers(0, 20))


@given(st.lists(st.tuples(st.booleans(), BOUNDS)), BOUNDS)
def test_ranges_behave_as_a_set_of_bytes(steps, asked):
    ranges, model = Ranges(), set()
    for adding, bounds in steps:
        ranges = (ranges.plus if adding else ranges.minus)(Box(*bounds))
        model = model | set(range(*bounds)) if adding else model - set(range(*bounds))
    gaps = [gap[:2] for gap in ranges.gaps(Box(*asked))]
    assert [byte for gap in gaps for byte in range(*gap)] == sorted(set(range(*asked)) - model)
    assert all(start < end for start, end in gaps)


@pytest.mark.parametrize(("units", "cause"), [(2, "occupied"), (3, "launch")])
def test_a_replica_waits_for_a_compute_unit_only_while_the_others_have_them_all(units, cause):
    copies = [
        DeviceRecord(each, "x", compute_units=units, limits={"replicas": 3}) for each in "abc"
    ]
    spans = [span(0, "kernel", 0, 4), span(1, "kernel", 0, 5), span(2, "kernel", 4, 8, queued=0)]
    assert breakdown(trace(8, spans, copies))[cause].tolist() == [0, 0, 4]
