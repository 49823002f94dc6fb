import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import ADD, MIX, job_of, moved

import lab

FILL = lab.workload("fill", 1).kernel
SMOOTH = lab.Kernel("""kernel void smooth(global const int *const from, global int to[], int n)
    { int i = get_global_id(0); to[i] = from[max(i - 1, 0)] + from[min(i + 1, n - 1)]; }""")


def fill(target, value=128, **declared):
    return lab.Job(FILL, len(target), [lab.Out(target, **declared), value])


@pytest.mark.parametrize("declared", [{}, {"rows": 1}])
def test_the_array_changes_only_when_asked(pair, declared):
    for devices in (pair, *lab.devices(pair)):
        x = np.zeros(1000, np.int32)
        buffer = lab.Buffer(x)
        lab.run(fill(buffer, **declared), devices=devices)
        assert not x.any()
        assert buffer.get() is x
        assert (x == 128).all()


def test_each_way_back():
    x = np.zeros(8, np.int32)
    with lab.Buffer(x) as buffer:
        lab.run(fill(buffer, 1))
        with buffer.host() as view:
            assert (view == 1).all()
            view += 1
        lab.run(lab.Job(ADD, 8, [buffer, buffer]))
        assert (x == 2).all()
    assert (x == 4).all()
    lab.run(fill(lab.Buffer(x)[2:], 5))
    gc.collect()
    assert x.tolist() == [4, 4, 5, 5, 5, 5, 5, 5]


def test_collection_writes_only_what_a_device_wrote():
    x = np.zeros(8, np.int32)
    read_only, partly = lab.Buffer(x), lab.Buffer(x[4:])
    lab.run(lab.Job(ADD, 8, [np.zeros(8, np.int32), lab.In(read_only)]))
    lab.run(fill(partly[2:], 5))
    x[:] = 1
    with pytest.warns(UserWarning, match="value of the kernel"):
        del read_only, partly
    gc.collect()
    assert x.tolist() == [1, 1, 1, 1, 1, 1, 5, 5]


def test_a_cell_that_is_run_again_is_not_undone_by_its_old_buffer():
    x = np.zeros(8, np.int32)
    lab.run(fill(old := lab.Buffer(x), 1))
    lab.run(fill(new := lab.Buffer(x), 2))
    new.get()
    del old
    gc.collect()
    assert (x == 2).all()


def test_a_view_acts_on_its_own_rows_only():
    x = np.zeros(4, np.int32)
    buffer = lab.Buffer(x)
    lab.run(fill(buffer, 1))
    buffer[1:3].overwrite(np.int32([7, 8]))
    with buffer[:2]:
        pass
    assert x.tolist() == [1, 7, 0, 0]
    lab.run(lab.Job(ADD, 4, [buffer, buffer]))
    assert buffer.get().tolist() == [2, 14, 16, 2]


def test_data_moves_once_and_each_move_is_on_the_buffer_s_timeline(pair):
    a, b = lab.Buffer(np.zeros(2**17, np.int32)), lab.Buffer(np.ones(2**17, np.int32))
    job = lab.Job(ADD, len(a), [lab.InOut(a, rows=1), lab.In(b, rows=1)])
    runs = [lab.run(job, devices=pair, share=0.25) for _ in range(3)]
    assert [moved(run, "upload") for run in runs] == [2**20, 0, 0]
    assert not any(moved(run, "download") for run in runs)
    first, second = lab.devices(pair).labels
    assert a.holders.values.tolist() == [[0, 2**15, first], [2**15, 2**17, second]]
    assert (a.get() == 3).all()
    a.get()
    assert (moved(a.timeline, "upload"), moved(a.timeline, "download")) == (2**19, 2**19)
    assert f"array, host, {second}" in repr(a)


def test_the_rules_are_named():
    buffer = lab.Buffer(np.zeros(8, np.int32))
    job = fill(buffer[1:])
    lab.run(job)
    with buffer.host(), pytest.raises(lab.LabError, match="host view open"):
        lab.run(job)
    for rows in (3, slice(8, None), slice(None, None, 2)):
        with pytest.raises(lab.LabError, match="start:end"):
            buffer[rows]
    buffer.close()
    buffer.close()
    for use in (buffer.get, buffer.host().__enter__, lambda: lab.run(job), lambda: buffer[1:]):
        with pytest.raises(lab.LabError, match="closed"):
            use()


@pytest.mark.parametrize("wipe", [False, True])
def test_wipe_zeroes_the_device_s_memory_and_not_the_array(wipe):
    x, left = np.zeros(64, np.int32), np.empty(64, np.int32)
    with lab.Buffer(x, wipe=wipe) as buffer:
        lab.run(fill(buffer), devices="cpu")
        (copy,) = buffer.store.copies
        memory = cl.Buffer.from_int_ptr(copy.memory.int_ptr)
    cl.enqueue_copy(copy.worker.uploads, left, memory)
    assert (x == 128).all()
    assert (left == (0 if wipe else 128)).all()


def test_a_view_of_a_kernel_with_local_memory_and_a_prototype(pair):
    source = """kernel void k(global int *x);
        __kernel __attribute__((reqd_work_group_size(4, 1, 1))) void k(global int *x /* { */) {
            local int shared[4];
            shared[get_local_id(0)] = x[get_global_id(0)];
            barrier(CLK_LOCAL_MEM_FENCE);
            x[get_global_id(0)] = shared[3 - get_local_id(0)] + 100 * __LINE__;
        }"""
    buffer = lab.Buffer(np.arange(11, dtype=np.int32))
    lab.run(job_of(source, 8, [lab.InOut(buffer[3:], rows=1)]), devices=pair, share=0.5)
    assert buffer.get().tolist() == [0, 1, 2, 606, 605, 604, 603, 610, 609, 608, 607]


def test_views_are_split_only_if_what_is_touched_does_not_overlap():
    buffer = lab.Buffer(np.arange(8, dtype=np.int32))
    job = lab.Job(ADD, 4, [buffer[4:], buffer])
    lab.verify(job, devices="cpu")
    lab.run(job, devices="cpu")
    assert buffer.get().tolist() == [0, 1, 2, 3, 4, 6, 8, 10]
    lab.run(job, devices="cpu/2", share=0.5)  # what it reads ends where what it writes begins
    assert buffer.get().tolist() == [0, 1, 2, 3, 4, 7, 10, 13]
    with pytest.raises(lab.SplitError, match="overlap in one buffer"):
        lab.run(lab.Job(ADD, 4, [buffer[3:], buffer]), devices="cpu/2", share=0.5)


def test_experiments_see_the_current_data_and_change_nothing():
    x = np.zeros(64, np.int32)
    buffer = lab.Buffer(x)
    lab.run(fill(buffer, 7))
    seen = []
    job = lab.Job(
        ADD,
        64,
        [buffer, np.ones(64, np.int32)],
        reference=lambda a, b: seen.append(a[0]) or np.add(a, b, out=a),
    )
    lab.verify(job, devices="cpu/2")
    assert moved(lab.compare(job, devices="cpu", repeats=1).run, "upload", "a") == 0
    assert (set(seen), x.any()) == ({7}, False)
    assert (buffer.get() == 7).all()


def test_verify_catches_what_stale_memory_hides():
    buffer = lab.Buffer(np.zeros(64, np.int32))
    lab.run(fill(buffer), devices="cpu")
    broken = job_of(
        "kernel void k(global int *x) {}", 64, [lab.Out(buffer)], reference=lambda x: x.fill(128)
    )
    lab.run(broken, devices="cpu")
    assert (buffer.get() == 128).all()
    with pytest.raises(lab.WrongResult, match="did not write"):
        lab.verify(broken, devices="cpu")


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["rows", "plain", "host", "get"]),
            st.integers(0, 9),
            st.sampled_from([0, 0.3, 0.5, 1]),
            st.sampled_from(["auto", "staged", "pinned"]),
        ),
        max_size=8,
    )
)
def test_any_sequence_of_runs_and_visits_matches_numpy(pair, steps):
    models = list(np.arange(2 * 74, dtype=np.int32).reshape(2, 74))
    buffers = [lab.Buffer(model.copy()) for model in models]
    for action, start, share, transfer in steps:
        part = slice(start, start + 64)
        source, target = buffers[0][part], buffers[1][part]
        if action == "host":
            with source.host() as view:
                view += 1
            models[0][part] += 1
        elif action == "get":
            assert np.array_equal(source.get(), models[0][part])
        else:
            declared = [lab.In(source, rows=1, halo=1), lab.Out(target, rows=1)]
            args = declared if action == "rows" else [source, target]
            lab.run(lab.Job(SMOOTH, 64, [*args, 64]), devices=pair, share=share, transfer=transfer)
            edged = np.pad(models[0][part], 1, mode="edge")
            models[1][part] = edged[:-2] + edged[2:]
            buffers, models = buffers[::-1], models[::-1]
    assert all(np.array_equal(b.get(), m) for b, m in zip(buffers, models, strict=True))


@pytest.mark.parametrize(
    "head",
    [
        "kernel void k(global void *m)",
        "kernel void k(global int *const restrict m __attribute__((unused)))",
        "struct pack { union { int a; float b; }; };\nkernel void k(global int *m)",
        "#define ARGS global int *m\nkernel void k(ARGS)",
        "struct m { int m; };\nkernel void k(global struct m *m)",
        "typedef global int *P;\n#define KERNEL kernel void\nKERNEL k(P m)",
        "#ifdef A\nkernel\n#else\nkernel __attribute__((vec_type_hint(int)))\n#endif\n"
        "void k(global int m[])",
        "#ifndef __OPENCL_VERSION__\nkernel void k(global int *m) {}\n#endif\n"
        'constant char s[] = "größe {";\nkernel void k(global int *m)',
    ],
)
def test_a_view_works_however_the_parameters_are_written(head, device):
    kernel = lab.Kernel(head + "{ ((global int *)m)[get_global_id(0)] = 1; }", "k")
    x = np.zeros(11, np.int32)
    with lab.Buffer(x) as buffer:
        lab.run(lab.Job(kernel, 8, [buffer[3:]]), devices=device)
    assert x.tolist() == [0] * 3 + [1] * 8


def test_a_chain_passes_any_element_by_value():
    x, y = np.arange(64, dtype=np.uint32), np.zeros(64, np.uint32)
    lab.run(lab.Chain([lab.Job(MIX, 64, [x, 1]), lab.Job(MIX, 64, [y, x[5:6]])]), devices="cpu")
    assert (y == 5 * 31 + 1).all()


def test_until_tests_a_buffer_that_a_device_outside_the_run_holds_some_of():
    x, (first, second) = np.zeros(64, np.uint32), lab.devices("cpu/2")
    with lab.Buffer(x) as buffer:
        lab.run(lab.Job(MIX, 64, [buffer, 1]), devices=first, context="separate")
        until = lab.Until(buffer, lambda x: x[63] == 1 and x[0] > 99)
        chain = lab.Chain([lab.Job(MIX, 32, [buffer, 1])], 5, until)
        assert lab.run(chain, devices=second, context="separate").repetitions == 2


@pytest.mark.parametrize("x", [np.zeros(8, "i4"), np.zeros(16, "i4")[::2], np.zeros(8, ">i4")])
def test_a_direct_write_is_kept_and_reaches_the_devices(x):
    with lab.Buffer(x):
        x[:] = 5
    assert (x == 5).all()
    with lab.Buffer(x) as buffer:
        lab.run(fill(buffer[4:], 1))
        x[:2] = 7
        assert buffer.get().tolist() == [7, 7, 5, 5, 1, 1, 1, 1]
        lab.run(lab.Job(ADD, 8, [buffer, buffer]))
    assert x.tolist() == [14, 14, 10, 10, 2, 2, 2, 2]


def test_an_element_that_a_kernel_and_a_direct_write_both_changed_is_an_error():
    x = np.zeros(8, np.int32)
    lab.run(fill(buffer := lab.Buffer(x), 1))
    x[3] = 9
    with pytest.raises(lab.LabError, match=r"element \[3\].*buf.host"):
        buffer.close()
    assert x.tolist() == [1, 1, 1, 9, 1, 1, 1, 1]


def test_an_array_may_be_refilled_for_a_new_buffer():
    x = np.zeros(8, np.int32)
    for start in (1, 2, 3):
        x[:] = start
        buffer = lab.Buffer(x)
        lab.run(lab.Job(ADD, 8, [buffer, buffer]))
    assert (buffer.get() == 6).all()


def test_threads_take_turns_with_a_buffer():
    x = np.zeros(4096, np.int32)

    def add_ones(selector):
        job = lab.Job(ADD, x.size, [buffer, np.ones_like(x)])
        for _ in range(50):
            lab.run(job, devices=selector, chunks=3)
            with buffer.host() as view:
                view += 1

    with lab.Buffer(x) as buffer, ThreadPoolExecutor(2) as pool:
        list(pool.map(add_ones, ["cpu", "cpu/2"]))
    assert (x == 200).all()
