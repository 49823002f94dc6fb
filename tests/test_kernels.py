"""Sources as people write and save them, and work-item functions inside a chunk."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import job_of, plain_launch

import lab
from lab.devices.quirks import honour_line_directives

pytestmark = pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")

FLAT = """
#define FLAT ((get_global_id(2) * get_global_size(1) + get_global_id(1)) * get_global_size(0) \\
              + get_global_id(0))
uint fold(uint h, size_t v) { return (h ^ (uint)v) * 16777619u; }
"""
PATTERNS = {
    "every function": """
        #define ASK(d) \\
            h = fold(fold(fold(h, get_global_id(d)), get_global_size(d)), get_global_offset(d)); \\
            h = fold(fold(h, get_group_id(d)), get_num_groups(d)); \\
            h = fold(fold(h, get_local_id(d)), get_local_size(d));
        uint everything(void) {
            uint h = get_work_dim();
            ASK(0) ASK(1) ASK(2)
            return h;
        }
        kernel void k(global uint *out, global const uint *in, uint n)
        { out[FLAT] += everything() + in[FLAT]; }""",
    "scatter": """
        kernel void k(global uint *out, global const uint *in, uint n)
        { if (in[FLAT] % 3) out[n - 1 - FLAT] = in[FLAT * 7 % n]; }""",
    "local memory": """
        kernel void k(global uint *out, global const uint *in, uint n) {
            local uint shared[64];
            size_t me = (get_local_id(2) * get_local_size(1) + get_local_id(1)) * get_local_size(0)
                        + get_local_id(0);
            shared[me] = in[FLAT];
            barrier(CLK_LOCAL_MEM_FENCE);
            out[FLAT] = shared[get_local_size(0) * get_local_size(1) * get_local_size(2) - 1 - me];
        }""",
    "atomics": """
        kernel void k(global uint *out, global const uint *in, uint n)
        { atomic_add(&out[in[FLAT] % n], in[FLAT]); }""",
}
# Few shapes, since each is a build: (global size, local size).
SHAPES = [((1,), (1,)), ((97,), (1,)), ((192,), (16,)), ((12, 20), (4, 2)), ((4, 6, 10), (2, 3, 2))]
PLANS = [
    {}, {"policy": "guided"}, {"share": 0.3}, {"share": 0.9, "chunks": 5}, {"chunks": 7},
    {"policy": lambda state: 1 + state.remaining % 5},
]  # fmt: skip


@settings(max_examples=60)
@given(
    pattern=st.sampled_from(list(PATTERNS)),
    shape=st.sampled_from(SHAPES),
    axis=st.integers(0, 2),
    declared=st.booleans(),
    plan=st.sampled_from(PLANS),
    transfer=st.sampled_from(["auto", "copy", "staged", "pinned", "zero-copy"]),
    drive=st.sampled_from(["threads", "callbacks"]),
    depth=st.sampled_from([None, 1, 4]),
)
def test_a_split_is_bit_equal_to_the_plain_launch(
    pair, pattern, shape, axis, declared, plan, **more
):
    (size, local), source = shape, FLAT + PATTERNS[pattern]
    n, axis = int(np.prod(size)), axis % len(size)
    out, data = np.random.default_rng(n).integers(0, 2**32, (2, n), np.uint32)
    args = [out, data, np.uint32(n)]
    expected, _ = plain_launch(source, size, local, args, lab.devices("cpu")[0])
    if pattern == "atomics":
        args[0] = lab.InOut(out, merge="sum")
    elif declared and pattern != "scatter" and axis == len(size) - 1:
        args[:2] = lab.InOut(out, rows=n // size[-1]), lab.In(data, rows=n // size[-1])
    elif declared:
        args[:2] = lab.InOut(out), lab.In(data)
    lab.run(job_of(source, size, args, local_size=local, axis=axis), devices=pair, **plan, **more)
    assert np.array_equal(out, expected)


@pytest.mark.parametrize("size", [(1,), (2,), (7,), (10_007,), (257, 3), (3, 263), (17, 5, 19)])
def test_any_size_without_a_local_size_covers_each_item_once(pair, size):
    source = FLAT + "kernel void k(global int *x) { x[FLAT] += FLAT + 1; }"
    x = np.zeros(np.prod(size), np.int32)
    lab.run(job_of(source, size, [x]), devices=pair, chunks=3)
    assert np.array_equal(x, np.arange(x.size) + 1)


@pytest.mark.parametrize(
    ("beside", "size"),
    [
        ("", "0"),
        ("kernel void other(global int *x) { *x = get_num_groups(0); }", "0"),
        ("", "get_global_size(0) * get_global_size(1) * get_global_size(2) - n"),
    ],
    ids=["nothing asks for the size", "another kernel does", "it does"],
)
def test_ids_are_right_along_every_axis(pair, beside, size):
    source = f"""{beside}
    #define PLACE(f) (f(0) + 8 * f(1) + 64 * f(2))
    kernel void k(global int *x, int n)
    {{ x[PLACE(get_global_id)] = PLACE(get_group_id) + 1000 * get_work_dim() + {size}; }}"""
    kernel = lab.Kernel(source, "k")
    for dimensions, axis in (1, 0), (2, 0), (2, 1), (3, 0), (3, 1), (3, 2):
        x, shape = np.zeros(8**dimensions, np.int32), (8,) * dimensions
        job = lab.Job(kernel, shape, [x, x.size], (2,) * dimensions, axis)
        lab.run(job, devices=pair, chunks=4)
        groups = np.ravel_multi_index(tuple(np.indices(shape) // 2), shape).ravel()
        assert np.array_equal(x, groups + 1000 * dimensions), (dimensions, axis)


def test_a_dimension_that_is_not_a_constant(pair):
    source = """kernel void k(global int *x, uint d) {
        x[get_global_id(1) * 4 + get_global_id(0)] =
            get_group_id(d) + 10 * get_num_groups(d) + get_global_offset(d);
    }"""
    x = np.zeros((8, 4), np.int32)
    lab.run(job_of(source, (4, 8), [x, 1], local_size=(2, 2), axis=1), devices=pair, share=0.5)
    assert (x == 40 + np.arange(8)[:, None] // 2).all()


def test_a_kernel_built_without_the_optimiser(pair):
    source = "kernel void k(global int *x) { x[get_group_id(0)] = get_num_groups(0); }"
    x = np.zeros(6, np.int32)
    lab.run(
        lab.Job(lab.Kernel(source, options="-cl-opt-disable"), 6, [x], 1), devices=pair, share=0.5
    )
    assert (x == 6).all()


def test_a_prime_size_gets_good_groups_and_a_remainder():
    groups = set()
    job = lab.workload("fill", 100_003)
    run = lab.run(job, devices="cpu", policy=lambda s: groups.add(s.group_size) or s.remaining)
    assert (groups, (run.spans.kind == "kernel").sum()) == ({256}, 2)


def test_a_kernel_that_asks_about_its_group_gets_whole_equal_groups():
    source = "kernel void k(global int *x) { x[get_global_id(0)] = get_local_size(0); }"
    x = np.zeros(1001, np.int32)
    lab.run(job_of(source, 1001, [x]), devices="cpu/2", chunks=4)
    assert len(set(x)) == 1
    assert 1001 % x[0] == 0


def test_a_grid_stride_loop(pair):
    source = """kernel void k(global int *x, int n)
        { for (int i = get_global_id(0); i < n; i += get_global_size(0)) x[i] += i; }"""
    x = np.ones(10_000, np.int32)
    for size in (256, 384):  # a second size must not reuse the first one's program
        lab.run(job_of(source, size, [x, x.size]), devices=pair, chunks=4)
    assert np.array_equal(x, 1 + 2 * np.arange(x.size))


def test_names_made_by_token_pasting_and_the_linear_id():
    source = """#define ASK(what) get_##what(0)
        kernel void k(global int *x)
        { x[get_global_linear_id()] = ASK(num_groups) + ASK(group_id); }"""
    x = np.zeros(64, np.int32)
    job = lab.Job(lab.Kernel(source, options="-cl-std=CL3.0"), 64, [x], 8)
    lab.run(job, devices="cpu/2", share=0.5)
    assert np.array_equal(x, 8 + np.arange(64) // 8)


def test_a_required_group_size_is_used_and_enforced(pair):
    source = """kernel __attribute__((reqd_work_group_size(8, 1, 1)))
        void k(global int *x) { x[get_global_id(0)] = get_local_id(0); }"""
    x = np.zeros(64, np.int32)
    lab.run(job_of(source, 64, [x]), devices=pair, share=0.5)
    assert np.array_equal(x, np.arange(64) % 8)
    with pytest.raises(lab.LabError, match="reqd_work_group_size"):
        lab.run(job_of(source, 64, [x], local_size=16), devices=pair)


def test_a_group_of_32_by_32_runs_on_every_device(pair):
    source = "kernel void k(global int *x) { x[get_global_id(1) * 64 + get_global_id(0)] = 7; }"
    x = np.zeros(64 * 64, np.int32)
    lab.run(job_of(source, (64, 64), [x], local_size=(32, 32)), devices=pair, share=0.5)
    assert (x == 7).all()


@pytest.mark.parametrize(
    ("size", "keywords", "message"),
    [
        (100, {"local_size": 16}, r"Pad it to \(112,\)"),
        (2**20, {"local_size": 2**20}, "too large"),
        (0, {}, "1 or more"),
        ((1, 1, 1, 1), {}, "1 to 3"),
        (8, {"axis": 1}, "1 dimension"),
        ((8, 8), {"local_size": 4}, "same number of dimensions"),
        ((8, 8), {}, "axis=d"),
    ],
)
def test_a_bad_range(size, keywords, message):
    args = [lab.Out(np.zeros(2**20, np.int32), rows=1)]
    with pytest.raises(lab.LabError, match=message):
        lab.run(job_of("kernel void k(global int *x) {}", size, args, **keywords))


TWO = """
kernel void one(global int *x) { x[get_global_id(0)] = 1; }
/* kernel void old(global int *x) {} */
__kernel void two(global int *x) { x[get_global_id(0)] = 2; }
"""


@pytest.mark.parametrize("source", [TWO, f"#ifndef OFF{TWO}#endif"])
def test_several_kernels_in_a_source_share_a_program(source):
    x = np.zeros(8, np.int32)
    runs = [
        lab.run(lab.Job(lab.Kernel(source, name), 8, [x]), devices="cpu") for name in ("one", "two")
    ]
    assert (x == 2).all()
    assert [(run.spans.query("lane == 'host'").kind == "build").sum() for run in runs] == [1, 0]
    for name in (None, "old"):
        with pytest.raises(lab.LabError, match="'one', 'two'"):
            lab.run(lab.Job(lab.Kernel(source, name), 8, [x]))


def test_files_as_people_save_them(pair, tmp_path):
    folder = tmp_path / "my kernels ü"
    (folder / "more headers").mkdir(parents=True)
    header = folder / "more headers" / "ids.h"
    main = """// Größe × 2, "quoted
#include "near.h" /* a comment that
                     goes on */
#include <ids.h>
#include "ids.h"
// #include "ids.h"
#if 0
#include "absent.h"
#endif
kernel void k(global int *x) { x[get_global_id(0)] = group() + SCALE(NEAR) + __LINE__; }"""
    (folder / "k.cl").write_text(main, encoding="utf-8-sig", newline="\r\n")
    (folder / "near.h").write_text("// Größe\n#define NEAR 50", encoding="latin-1")
    x = np.zeros(32, np.int32)
    for edit in (0, 1000):
        text = f"#pragma once\nint group(void) {{ return get_group_id(0) + {edit}; }}"
        header.write_text(text, encoding="utf-8-sig", newline="\r\n")
        options = f"-I \"{header.parent}\" -D 'SCALE(v)=(v * 2)'"
        job = lab.Job(lab.Kernel.from_file(folder / "k.cl", options=options), 32, [x], 4)
        lab.run(job, devices=pair, share=0.5)
        assert np.array_equal(x, np.arange(32) // 4 + edit + 110)


def test_files_that_cannot_be_read(tmp_path):
    (tmp_path / "wide.cl").write_text(TWO, encoding="utf-16")
    with pytest.raises(lab.LabError, match="UTF-16"):
        lab.Kernel.from_file(tmp_path / "wide.cl")
    with pytest.raises(lab.LabError, match="Cannot read"):
        lab.Kernel.from_file(tmp_path / "none.cl")
    with pytest.raises(lab.LabError, match="from_file"):
        lab.Kernel("kernels/fill.cl")


def test_a_compile_error_shows_the_user_s_line_and_the_device(pair, tmp_path):
    (tmp_path / "h.h").write_text("\n\n\n\n\n")
    (tmp_path / "k.cl").write_text(
        '#ifdef OFF\n#include "h.h"\n#endif\nkernel void k(global int *x) {\n  x[0] = nowhere;\n}'
    )
    job = lab.Job(
        lab.Kernel.from_file(tmp_path / "k.cl", options="-DA=1"), 1, [np.zeros(1, np.int32)]
    )
    for device in lab.devices(pair):
        with pytest.raises(lab.BuildError, match=r"k\.cl:5:\d+") as error:
            lab.run(job, devices=[device])
        assert "x[0] = nowhere;" in str(error.value)
        assert device.name in str(error.value)


def test_a_log_that_ignores_line_directives_is_corrected():
    built = 'prelude\n#line 1 "a.cl"\none\n#line 1 "b.h"\nheader\n#line 2 "a.cl"\ntwo\nthree'
    assert honour_line_directives("<kernel>:8:4: error: x", built) == "a.cl:3:4: error: x"
    assert honour_line_directives("<kernel>:5:1: error: x", built) == "b.h:1:1: error: x"


@pytest.mark.parametrize(
    "options",
    [
        ["-D RED -D BLUE=(3 -DOWN)", "-DDOWN=1"],
        ["-cl-mad-enable -DRED", "-D", "BLUE=4 - 2"],
        ["-DRED -DBLUE=2 -DGREEN -U GREEN -w"],
        "-D RED -D BLUE=2",
    ],
)
def test_an_item_of_the_options_may_hold_several(options):
    source = "kernel void k(global int *x) {\n#ifndef GREEN\n*x = 10 * RED + (BLUE);\n#endif\n}"
    x = np.zeros(1, np.int32)
    lab.run(lab.Job(lab.Kernel(source, options=options), 1, [x]))
    assert x[0] == 12


def test_a_barrier_in_a_loop_that_breaks_is_compiled_correctly(pair):
    source = """kernel void k(global int *out, int rounds) {
        local int cells[32];
        int me = get_local_id(0), total = 0;
        bool is_inside;
        cells[me] = 1;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int round = 1; round <= rounds; round++) {
            is_inside = me >= round && me < 32 - round;
            if (is_inside) total = cells[me - 1] + cells[me + 1];
            barrier(CLK_LOCAL_MEM_FENCE);
            if (round == rounds) break;
            if (is_inside) cells[me] = total;
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        if (is_inside) out[get_global_id(0)] = total;
    }"""
    out = np.zeros((4, 32), np.int32)
    lab.run(job_of(source, 128, [out, 3], local_size=32), devices=pair, share=0.5)
    assert out.tolist() == [[0] * 3 + [8] * 26 + [0] * 3] * 4


VARIABLES = """global int base;
kernel void init(int value) { base = value; }
kernel void use(global int *x) { x[get_global_id(0)] = base + get_global_size(0); }"""


def test_kernels_of_one_source_share_its_variables_whatever_their_sizes(able):
    init, use = (lab.Kernel(VARIABLES, name, "-cl-std=CL2.0") for name in ("init", "use"))
    x = np.zeros(65, np.int32)
    chain = lab.Chain([lab.Job(init, 1, [1000]), lab.Job(use, 64, [x])])
    lab.verify(chain, devices=able)
    lab.run(chain, devices=able)
    assert x[0] == 1064
    with lab.Buffer(x) as buffer, pytest.raises(lab.LabError, match="would not share"):
        lab.run(lab.Job(use, 64, [buffer[1:]]), devices=able)


def test_pyopencl_s_own_headers_are_found(pair):
    source = """#include <pyopencl-complex.h>
        kernel void k(global cfloat_t *z)
        { int i = get_global_id(0); z[i] = cfloat_mul(z[i], z[i]); }"""
    z = np.full(64, 1 + 2j, np.complex64)
    lab.run(job := job_of(source, 64, [z]), devices=pair, share=0.5)
    assert (z == -3 + 4j).all()
    assert job.accesses.moves["z"] == "in slices"
    with pytest.raises(lab.LabError, match="complex128"):
        lab.verify(job_of(source, 64, [z.astype(np.complex128)]), devices=pair)


def value_of(kernel, **plan):
    lab.run(lab.Job(kernel, 1, [x := np.zeros(1, np.int32)]), **{"devices": "cpu"} | plan)
    return x[0]


VALUE = "\nkernel void k(global int *x) { *x = VALUE; }"


def test_a_header_in_angle_brackets_comes_from_the_include_folder_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "include").mkdir()
    (tmp_path / "x.h").write_text("#define VALUE 1")
    (tmp_path / "include/x.h").write_text("#define VALUE 2")
    kernels = (lab.Kernel(f"#include {x}{VALUE}", options="-I include") for x in ('"x.h"', "<x.h>"))
    assert list(map(value_of, kernels)) == [1, 2]


@pytest.mark.parametrize(
    "head",
    [
        '#define HEADER "a.h"\n#include HEADER',
        "#define TEXT(x) #x\n#define NAME(x) TEXT(x.h)\n#include NAME(a) // a comment",
        '#ifdef __OPENCL_VERSION__\n#define HEADER "a.h"\n#else\n#define HEADER "b.h"\n#endif\n'
        "#include HEADER",
    ],
)
def test_a_header_that_a_macro_names_is_read_anew_for_a_new_kernel(tmp_path, head, device):
    (tmp_path / "b.h").write_text("#define VALUE 0")
    for value in (1, 2):
        (tmp_path / "a.h").write_text(f"#define VALUE {value}")
        kernel = lab.Kernel(head + VALUE, options=[f"-I{tmp_path}"])
        assert value_of(kernel, devices=device) == value


def test_a_macro_that_is_varied_may_name_another_header(tmp_path):
    for value in (1, 2):
        (tmp_path / f"{value}.h").write_text(f"#define VALUE {value}")
    kernel = lab.Kernel(f"#include HEADER{VALUE}", options=[f"-I{tmp_path}", '-DHEADER="1.h"'])
    assert [value_of(each) for each in (kernel, kernel.defining({"HEADER": '"2.h"'}))] == [1, 2]


@pytest.mark.parametrize("test", ["#if 0", "#ifdef DYNAMIC"])
def test_what_the_preprocessor_drops_asks_nothing_of_a_device(test):
    source = f"""{test}
    kernel void k(read_only pipe int p) {{ enqueue_kernel(0, 0, ndrange_1D(1), ^{{}}); }}
    #else
    kernel void k(global int *x) {{ *x = 5; }}
    #endif"""
    assert value_of(lab.Kernel(source, "k"), devices="cpu/2", share=0.5) == 5
