"""Every plan keyword on chains and lists, and chains that nobody designed."""

from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import add_job, cramped, mixing, moved

import lab

BLEND = lab.Kernel("""
kernel void blend(global const uint *from, global uint *to, int n, int reach, uint step) {
    int i = get_global_id(0);
    to[i] = from[max(i - reach, 0)] * 3 + from[min(i + reach, n - 1)] + step;
}""")
REVERSE = lab.Kernel("""kernel void reverse(global const uint *from, global uint *to, int n)
    { int i = get_global_id(0); to[i] += from[n - 1 - i]; }""")
TALLY = lab.Kernel("""kernel void tally(global const uint *from, global uint *bins)
    { atomic_add(bins + from[get_global_id(0)] % 8, 1); }""")
N = 192

STEPS = st.tuples(
    st.sampled_from(["blend", "blend", "reverse", "plain", "tally"]),
    st.permutations(range(3)),
    st.sampled_from([0, 0, 16, 40]),  # where its views start
    st.sampled_from([0, 1, 5, 70]),
)
CUTS = [
    {},
    {"share": 0.5},
    {"share": 0.2, "chunks": 5},
    {"share": 1},
    {"chunks": 7},
    {"policy": "guided", "chunks": 6},
    {"policy": lambda state: 24 + 16 * state.device},
]
PLANS = st.fixed_dictionaries(
    {},
    optional={
        "transfer": st.sampled_from(["copy", "staged", "pinned"]),
        "how": st.sampled_from(["wait", "roundtrip"]),
        "depth": st.integers(1, 3),
        "drive": st.just("callbacks"),
        "context": st.just("separate"),
        "on_kernel": st.just(id),
        "on_read": st.just(id),
    },
)


def job_for(step, arrays, bins):
    kind, (source, target, _), start, reach = step
    source, target, n = arrays[source][start:], arrays[target][start:], N - start
    if kind == "tally":
        return lab.Job(TALLY, n, [lab.In(source, rows=1), lab.InOut(bins, merge="sum")], 8)
    if kind == "blend":
        declared = [lab.In(source, rows=1, halo=reach), lab.Out(target, rows=1)]
        return lab.Job(BLEND, n, [*declared, n, reach, lab.STEP], 8)
    declared = [lab.In(source), lab.InOut(target, rows=1)]
    return lab.Job(REVERSE, n, [*([source, target] if kind == "plain" else declared), n], 8)


def model(step, arrays, bins, repetition):
    kind, (source, target, _), start, reach = step
    source, target, i = arrays[source][start:], arrays[target][start:], np.arange(N - start)
    if kind == "tally":
        np.add.at(bins, source % 8, 1)
    elif kind == "blend":
        target[:] = source.take(i - reach, mode="clip") * 3 + source.take(i + reach, mode="clip")
        target += repetition
    else:
        target += source[::-1]


@settings(max_examples=40)
@given(
    st.lists(STEPS, min_size=1, max_size=4),
    st.integers(1, 7),
    st.lists(st.tuples(st.sampled_from(CUTS), PLANS), min_size=1, max_size=2),
    st.lists(st.booleans(), min_size=3, max_size=3),
)
def test_any_chain_under_any_plan_matches_numpy(pair, steps, repeat, plans, are_buffers):
    models = list(np.random.default_rng(0).integers(0, 2**32, (3, N), np.uint32))
    arrays = [
        lab.Buffer(m.copy()) if b else m.copy() for m, b in zip(models, are_buffers, strict=True)
    ]
    bins, model_bins = np.zeros((2, 8), np.uint32)
    chain = lab.Chain([job_for(step, arrays, bins) for step in steps], repeat)
    for cut, plan in plans:
        for _ in range(3):  # the later runs reuse commands
            lab.run(chain, devices=pair, **cut, **plan)
            for repetition in range(repeat):
                for step in steps:
                    model(step, models, model_bins, repetition)
    for array, expected in zip([*arrays, bins], [*models, model_bins], strict=True):
        assert np.array_equal(array.get() if isinstance(array, lab.Buffer) else array, expected)


def test_hooks_fire_for_each_chunk_of_each_step(pair):
    chain, x, expected = mixing(3, 256)
    ended, read = [], []

    def on_read(chunk):
        read.append((chunk.repetition, chunk.job, chunk.offset, x[chunk.offset]))

    run = lab.run(chain, devices=pair, chunks=4, on_kernel=ended.append, on_read=on_read)
    values = [31, 962, 29823, 924517, 28660029, expected]
    wanted = [(s // 2, s % 2, offset, values[s]) for s in range(6) for offset in range(0, 256, 64)]
    assert sorted(read) == wanted
    assert sorted((c.repetition, c.job, c.offset) for c in ended) == [each[:3] for each in wanted]
    assert run.chunks.groupby(["repetition", "job"])["size"].sum().tolist() == [256] * 6


@pytest.mark.parametrize("drive", ["threads", "callbacks"])
def test_drive_decides_how_the_host_hears_of_a_chain(drive, monkeypatch):
    real, callbacks = cl.Event.set_callback, []
    monkeypatch.setattr(cl.Event, "set_callback", lambda *args: callbacks.append(real(*args)))
    lab.run(lab.workload("stencil", "1Mi"), devices="cpu", drive=drive, how="wait")
    assert bool(callbacks) == (drive == "callbacks")


def test_depth_holds_a_chain_s_chunks_back():
    spans = lab.run(mixing(6, 256)[0], devices="cpu", chunks=4, depth=1).spans
    kernels = spans[spans.kind == "kernel"]
    assert len(kernels) == 48
    assert (kernels.queued.to_numpy()[1:] >= kernels.end.to_numpy()[:-1]).all()


@pytest.mark.parametrize(
    ("plan", "sizes"),
    [
        ({"share": 0.25}, {0: [2], 1: [6]}),
        ({"share": 0.5, "chunks": 4}, {0: [2, 2], 1: [2, 2]}),
        ({"policy": lambda state: 4 * state.device}, {1: [4, 4]}),
    ],
)
def test_a_list_is_a_range_with_an_item_for_each_job(plan, sizes):
    made, read = [add_job(n) for n in range(100, 108)], []
    run = lab.run([job for job, _, _ in made], devices="cpu/2", on_read=read.append, **plan)
    assert all(np.array_equal(a, expected) for _, a, expected in made)
    assert run.chunks.groupby("device")["size"].agg(list).to_dict() == sizes
    assert len(read) == len(run.chunks)


@pytest.mark.parametrize("transfer", ["auto", "copy", "staged"])
@pytest.mark.parametrize("plan", [{}, {"share": 0.4}, {"chunks": 3, "how": "wait"}])
@pytest.mark.parametrize("name", ["stencil", "jacobi"])
def test_a_chain_streams_through_windows(pair, name, plan, transfer):
    chain, devices = lab.workload(name, 128**2), cramped(pair, max_allocation=2**14)
    chain = lab.Chain(chain.jobs, 3)
    lab.verify(chain, devices=devices, transfer=transfer, **plan)
    run = lab.run(chain, devices=devices, transfer=transfer, **plan)
    assert run.spans.query("device >= 0").bytes.max() <= 2**14
    assert "streamed through windows" in " ".join(run.notes)


@pytest.mark.parametrize("limits", [{"max_allocation": 2**16}, {"memory": 2**20}])
@pytest.mark.parametrize("transfer", ["auto", "copy"])
def test_a_list_streams_through_windows(pair, transfer, limits):
    made = [add_job(n) for n in range(50_000, 50_005)]
    run = lab.run([job for job, _, _ in made], devices=cramped(pair, **limits), transfer=transfer)
    assert all(np.array_equal(a, expected) for _, a, expected in made)
    assert "streamed through windows" in " ".join(run.notes)


def test_a_chain_that_needs_an_array_whole_says_so():
    with pytest.raises(lab.LabError, match="rows="):
        lab.run(lab.workload("fft", 2**14), devices=cramped("cpu", max_allocation=2**14))


def waits_of(run):
    """Each wait, with both of its spans."""
    waits = run.waits.join(run.spans, on="span")
    return waits.join(run.spans, on="after", rsuffix="_before")


@pytest.mark.parametrize(("context", "via"), [("shared", "event"), ("separate", "host")])
def test_devices_that_share_a_context_wait_for_each_other_s_events(context, via):
    chain = lab.workload("stencil", 64**2)
    waits = waits_of(lab.run(chain, devices="cpu/2", share=0.5, transfer="copy", context=context))
    across = waits[waits.device != waits.device_before]
    assert (across.via == via).sum() >= 2 * 19
    assert (across.via != via).sum() <= 12  # at the start, before the repetitions are alike


def test_halos_are_copied_while_the_interior_is_computed(pair):
    chain, plan = lab.workload("stencil", "1Mi"), {"share": 0.5, "transfer": "copy"}
    lab.verify(chain, devices=pair, **plan)
    run = lab.run(chain, devices=pair, **plan)
    waits, spans = waits_of(run), run.spans
    needs_halo = waits[(waits.kind == "kernel") & waits.kind_before.isin(["upload", "copy"])].span
    last = spans[(spans.kind == "kernel") & (spans.chunk == spans.chunk.max())]
    assert last.index.isin(needs_halo).tolist() == [False, True]
    assert moved(run, "upload") + moved(run, "copy") == 4 * 2**20 + 2 * 4096 * 20


@pytest.mark.parametrize("name", ["blur", "jacobi"])
@pytest.mark.parametrize("transfer", ["auto", "copy", "staged"])
def test_no_command_starts_before_what_it_waited_for_has_ended(pair, name, transfer):
    run = lab.run(lab.workload(name, 10_000), devices=pair, chunks=6, transfer=transfer)
    waits, slack = waits_of(run), 2 * max(device.clock_error for device in run.devices) + 5e-6
    assert len(waits) >= 4
    assert (waits.end_before <= waits.start + slack).all()


def test_a_flat_kernel_and_a_two_dimensional_one_share_a_buffer(pair):
    stencil, x = lab.workload("stencil", 40**2).jobs[0], np.ones(40**2, np.float32)
    flat, plate = lab.Buffer(x), lab.Buffer(np.zeros((40, 40), np.float32))
    square = [lab.In(flat.reshape(40, -1), rows=1, halo=1), lab.Out(plate, rows=1), 40]
    triad = [lab.Out(flat, rows=1), *[lab.In(plate.reshape(-1), rows=1)] * 2, 1.0]
    chain = lab.Chain(
        [replace(stencil, args=square), replace(lab.workload("triad", x.size), args=triad)], 3
    )
    lab.verify(chain, devices=pair, share=0.3)
    lab.run(chain, devices=pair, share=0.3)
    assert flat.reshape(40, 40)[3:5].get().shape == (2, 40)
    assert np.allclose(flat.get(), 8)
    with pytest.raises(lab.LabError, match="Cannot reshape"):
        flat.reshape(7, 7)
