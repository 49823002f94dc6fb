"""Captured launches as jobs and chains, and the folder that keeps them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools
import pytest

import lab
from benchmarks import replays

pytestmark = [
    pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning"),
    pytest.mark.filterwarnings("ignore:Pre-build attribute"),
    pytest.mark.filterwarnings("ignore:PyOpenCL compiler caching failed"),
]
FIXTURES = Path(__file__).parent / "fixtures"
MIX = """kernel void mix_in(global int *y, global const int *x, int k) {
    int i = get_global_id(0);
    y[i] = y[i] * 3 + x[i] + k;
}"""


def queue_on(device="cpu"):
    context = cl.Context([lab.devices(device)[0].handle])
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    return context, queue


def buffer_of(context, x, flags=0):
    return cl.Buffer(context, flags | cl.mem_flags.COPY_HOST_PTR, hostbuf=x)


def test_a_library_call_becomes_a_job_with_its_data_as_it_was(device, recorder):
    (_, queue), x = queue_on([device]), np.arange(5000, dtype=np.float32)
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    with lab.capture(jobs=True) as captured:
        a = cl.array.to_device(queue, x, allocator=pool)
        part = a[100:4100]
        part *= 2
        part *= 3
        total = cl.array.sum(a).get()
        del a, part
        assert pool.active_blocks == 0
    job = captured.job("axpb", 1)
    lab.run(job, devices="pair", share=0.5)
    x[100:4100] *= 6
    assert np.array_equal(job.args[0][:5000], x)
    assert captured.job("axpb", 0).args[0][101] == 101
    lab.verify(chain := captured.chain(), devices="pair")
    lab.run(chain, devices="pair", share=0.5)
    assert chain.jobs[-1].args[0][0] == pytest.approx(total)
    assert "snapshots" in captured.timeline.notes[0]
    assert not {"host", "launch"} & {each.cause for each in captured.timeline.explain()}


@pytest.mark.alone
def test_a_captured_job_goes_to_every_experiment():
    (context, queue), x = queue_on(), np.arange(2**14, dtype=np.int32)
    kernel = cl.Program(context, MIX.replace("3", "SCALE")).build("-DSCALE=3").mix_in
    with lab.capture(jobs=True) as captured:
        kernel(queue, x.shape, None, buffer_of(context, x), buffer_of(context, x), np.int32(5))
    job = captured.job("mix_in")
    assert "mix_in" in repr(lab.verify(job, devices="pair"))
    assert lab.compare(job, devices="pair", repeats=1).headline
    assert lab.roofline(job, "cpu").table.bytes.tolist() == [3 * x.nbytes]
    grid = {"-DSCALE": [3, 4]}
    swept = lab.sweep(job, grid, 1, objective="kernel", devices="cpu", progress=False)
    assert swept.table.status.tolist() == ["ok", "wrong"]
    assert lab.advise(job, devices="cpu", chunks=128)[0].basis == "measured"
    pytest.importorskip("ipywidgets")
    assert lab.explore(job, devices="cpu").run.chunks["size"].sum() == x.size


def test_headers_structs_vectors_local_memory_and_offsets(device, recorder, tmp_path):
    (header := tmp_path / "point.h").write_text("typedef struct { float x; char c; int n; } Point;")
    source = """#include "point.h"
    kernel void move(global Point *p, Point by, float3 v, local float *tile, global int *none) {
        int i = get_global_id(0), me = get_local_id(0);
        tile[me] = p[i].x;
        barrier(CLK_LOCAL_MEM_FENCE);
        p[i].x = tile[7 - me] * v.z + by.x;
        p[i].n = by.n + get_global_offset(0) + get_group_id(0) + (none == 0);
    }"""
    point = np.dtype([("x", "f4"), ("c", "i1"), ("n", "i4")], align=True)
    points, (context, queue) = np.zeros(200, point), queue_on([device])
    points["x"] = np.arange(200)
    with lab.capture(jobs=True) as captured:
        program = cl.Program(context, source).build(["-I", str(tmp_path)], cache_dir=False)
        memory, by = buffer_of(context, points), np.array((0.5, 1, 40), point)
        args = memory, by, cl.cltypes.make_float3(0, 0, 2), cl.LocalMemory(32), None
        program.move(queue, (16,), (8,), *args, global_offset=(3,), g_times_l=True)
        cl.enqueue_copy(queue, points, memory)
    header.unlink()
    lab.verify(job := captured.job("move"), devices="pair")
    lab.run(job, devices="pair", share=0.5)
    assert job.args[0].tolist() == points.tolist()


def test_a_program_from_pyopencls_cache_keeps_its_source(recorder, monkeypatch):
    (context, queue), x = queue_on(), np.ones(8, np.int32)
    binaries = cl.Program(context, MIX).build().binaries

    def from_the_cache(context, source, options, *_, **__):
        return cl._cl._Program(context, context.devices, binaries).build(options), True

    monkeypatch.setattr("pyopencl.characterize.has_src_build_cache", lambda _: False)
    monkeypatch.setattr("pyopencl.cache.create_built_program_from_source_cached", from_the_cache)
    with lab.capture(jobs=True) as captured:
        program, memory = cl.Program(context, MIX).build(), buffer_of(context, x)
        program.mix_in(queue, (8,), None, memory, memory, np.int32(1)).wait()
    assert not program.source
    lab.run(job := captured.job("mix_in"), devices="cpu")
    assert job.args[0].tolist() == [5] * 8


def test_sub_buffers_that_overlap_are_one_buffer(recorder):
    (context, queue), x = queue_on(), np.arange(4096, dtype=np.int32)
    whole = buffer_of(context, x)
    with lab.capture(jobs=True) as captured:
        kernel = cl.Program(context, MIX).build().mix_in
        kernel(queue, (1024,), None, top := whole[8192:], whole, np.int32(0))
        cl.enqueue_copy(queue, x, whole)
    del top
    lab.run(job := captured.job("mix_in"), devices="cpu")
    assert np.array_equal(job.args[1].get(), x)


@pytest.mark.parametrize("seeds", [range(12), range(12, 24)])
def test_the_chain_of_a_random_program_leaves_what_the_program_did(recorder, seeds):
    assert {replays.outcome(seed, recorder, "pair") for seed in seeds} == {"right"}


def test_a_long_loop_becomes_repetitions():
    (context, queue), x = queue_on(), np.arange(64, dtype=np.int32)
    kernel, (a, b) = cl.Program(context, MIX).build().mix_in, (buffer_of(context, x) for _ in "ab")
    with lab.capture(jobs=True) as captured:
        for target, source in [(a, b), (b, a)] * 50:
            kernel(queue, x.shape, None, target, source, np.int32(1))
        kernel(queue, (0,), None, a, b, np.int32(1), allow_empty_ndrange=True)
        cl.enqueue_copy(queue, x, b)
    lab.run(chain := captured.chain(), devices="pair")
    assert (len(chain.jobs), chain.repeat) == (2, 50)
    assert np.array_equal(chain.jobs[-1].args[0], x)


@pytest.mark.parametrize("recorder", ["python"], indirect=True)
def test_with_no_layer_a_launch_that_cannot_be_a_job_says_why(recorder):
    (context, queue), x = queue_on(), np.zeros(64, np.int32)
    program, memory = cl.Program(context, MIX).build(), buffer_of(context, x)
    early, late = cl.Kernel(program, "mix_in"), cl.Kernel(program, "mix_in")
    early.set_args(memory, memory, np.int32(0))
    paint = "kernel void paint(write_only image2d_t a) { write_imagef(a, (int2)0, 1); }"
    form = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
    image, svm = cl.create_image(context, 0, form, (8, 8)), cl.csvm_empty(context, 64, "i4")
    with lab.capture(jobs=True) as captured:
        cl.enqueue_nd_range_kernel(queue, early, (64,), None)
        late(queue, (64,), None, memory, cl.SVM(svm), np.int32(0))
        binary = cl.Program(context, context.devices, program.binaries).build()
        binary.mix_in(queue, (64,), None, memory, memory, np.int32(0))
        cl.Program(context, paint).build().paint(queue, (1,), None, image)
        gate = cl.UserEvent(context)
        cl.enqueue_barrier(queue, wait_for=[gate])
        late(queue, (64,), None, memory, memory, np.int32(0))
        gate.set_status(cl.command_execution_status.COMPLETE)
        late(queue, (64,), None, memory, memory, np.int32(0)).wait()
    words = ["before the capture began", "SVM", "binary", "an image", "user event"]
    for launch, why in zip(captured.launches.itertuples(), words, strict=False):
        with pytest.raises(lab.LabError, match=why):
            captured.job(launch.name, launch.call)
    assert captured.job("mix_in", -1).global_size == (64,)
    for ask, message in [
        (captured.chain, "mix_in cannot be in a chain"),
        (lambda: captured.job("mix"), "has 'mix_in', 'mix_in#2', 'paint'"),
        (lambda: captured.job("paint", 1), "0 to 0"),
    ]:
        with pytest.raises(lab.LabError, match=message):
            ask()


@pytest.mark.parametrize("recorder", ["layer"], indirect=True)
@pytest.mark.parametrize("launches", [9, 100])
def test_past_the_limit_a_job_gets_its_data_from_a_replay(recorder, launches):
    (context, queue), x = queue_on(), np.ones(1024, np.int32)
    kernel = cl.Program(context, MIX.replace("* 3", "")).build().mix_in
    with lab.capture(jobs=True, snapshot_limit="32Ki") as captured:
        y, same = buffer_of(context, x * 0), buffer_of(context, x)
        for _ in range(launches):
            kernel(queue, x.shape, None, y, same, np.int32(1))
    assert set(captured.launches.reason) == {""}
    assert "from a replay of the launches before it" in captured.summary
    for call in 7, launches - 1:
        assert set(captured.job("mix_in", call).args[0]) == {2 * call}
    lab.verify(captured.job("mix_in", 7), devices="pair")


def test_past_the_limit_there_is_still_room_for_first_launches_and_the_chain(recorder):
    (context, queue), x = queue_on(), np.ones(1024, np.int32)
    kernel = cl.Program(context, MIX).build().mix_in
    other = cl.Program(context, MIX.replace("mix_in", "other")).build().other
    with lab.capture(jobs=True, snapshot_limit="32Ki") as captured:
        y, same = buffer_of(context, x + 1), buffer_of(context, x)
        for each in [kernel] * 9 + [other]:
            each(queue, x.shape, None, y, same, np.int32(1))
        cl.enqueue_copy(queue, x, y)
    assert captured.job("other").recorded.outputs
    assert "32 KiB" in repr(captured.timeline)
    lab.run(chain := captured.chain(), devices="cpu")
    assert np.array_equal(chain.jobs[-1].args[0], x)

    with lab.capture(jobs=True, snapshot_limit=100) as captured:
        kernel(queue, x.shape, None, y, same, np.int32(1))
    with pytest.raises(lab.LabError, match="data is missing"):
        captured.chain()
    with pytest.raises(lab.LabError, match=r"limit of 100 B\. Raise snapshot_limit"):
        captured.job("mix_in")
    assert "(mix_in), the reason is that the snapshots had used" in captured.summary


def test_a_capture_without_jobs_says_how_to_get_them(tmp_path):
    with lab.capture() as captured:
        pass
    captured.save(tmp_path)
    with pytest.raises(lab.LabError, match="jobs=True"):
        lab.load(tmp_path).chain()


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FIXTURES / "capture-v1", tmp_path / "saved"))


def test_version_1_opens_whole_and_can_be_saved_over_itself(folder):
    lab.load(folder).save(folder)
    for captured in map(lab.load, (FIXTURES / "capture-v1", folder)):
        assert captured.launches.name.tolist() == ["mix_in"] * 2
        assert captured.timeline.spans.query("kind == 'kernel'").place.iloc[0] == "mixing.py:12"
        lab.run(chain := captured.chain(), devices="cpu")
        assert chain.jobs[-1].args[0][:8].tolist() == [27, 27, 18, 19, 20, 21, 79, 92]
        assert captured.job("mix_in", 1).args[2] == 1


def test_saving_never_replaces_another_file(folder, tmp_path):
    (tmp_path / "timeline.json").write_text("mine")
    with pytest.raises(lab.LabError, match="no capture's"):
        lab.load(folder).save(tmp_path)
    assert (tmp_path / "timeline.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.update(splitlab_capture=3), "Upgrade"),
        (lambda d: d.pop("programs"), "missing required field `programs`"),
        (lambda d: d["steps"][0].update(program=5), "does not list"),
        (lambda d: d["steps"][0]["args"][0].update(end=8), "size of its view"),
        (lambda d: d["steps"][0]["args"][0].update(snapshot=99), "damaged"),
        (lambda d: d["steps"][0].update(global_size=["many"]), r"Expected `int`.*global_size"),
    ],
)
def test_a_damaged_index_is_refused_with_its_cause(folder, damage, message):
    damage(document := json.loads((folder / "capture.json").read_text()))
    (folder / "capture.json").write_text(json.dumps(document))
    with pytest.raises(lab.LabError, match=message):
        lab.load(folder)


def test_a_pickle_is_never_opened(folder):
    np.savez(folder / "snapshots.npz", np.array([print], object))
    with pytest.raises(lab.LabError, match="allow_pickle"):
        lab.load(folder)
