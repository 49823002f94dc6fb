import numpy as np
import pyopencl as cl
import pytest
from jobs import ADD, job_of
from pyopencl import cltypes

import lab
from lab.devices import quirks

HALVES = {"devices": "cpu/2", "share": 0.5}
STRUCT = "typedef struct { char tag; float weight; long count; } item;"
ITEM = np.dtype([("tag", "i1"), ("weight", "f4"), ("count", "i8")], align=True)


def passed(declaration, value, dtype, before="", devices="cpu"):
    """What the kernel received for a parameter of that type."""
    source = f"{before} kernel void k(global {declaration} *out, {declaration} v) {{ *out = v; }}"
    out = np.zeros(1, dtype)
    lab.run(job_of(source, 1, [out, value]), devices=devices)
    return out[0]


@pytest.mark.parametrize(
    ("declaration", "value", "dtype"),
    [
        ("int", -5, np.int32), ("unsigned int", 2**32 - 1, np.uint32), ("char", True, np.int8),
        ("ulong", 2**64 - 1, np.uint64), ("float", 3, np.float32), ("double", 0.1, np.float64),
        ("int", np.int64(7), np.int32), ("float", np.float64(0.5), np.float32),
        ("short", 4.0, np.int16), ("float", np.inf, np.float32), ("int", np.array(3), np.int32),
    ],
)  # fmt: skip
def test_a_number_takes_the_declared_type(declaration, value, dtype):
    assert passed(declaration, value, dtype) == value


@pytest.mark.parametrize(
    ("declaration", "value", "dtype"),
    [("int", 2**31, np.int32), ("uint", -1, np.uint32), ("int", 2.5, np.int32),
     ("float", 1e40, np.float32), ("float", 10**400, np.float32), ("int", np.nan, np.int32),
     ("int", "3", np.int32), ("int", np.arange(3), np.int32), ("float4", 1.0, cltypes.float4)],
)  # fmt: skip
def test_a_value_that_does_not_fit_names_the_parameter(declaration, value, dtype):
    with pytest.raises(lab.LabError, match="Argument 'v'"):
        passed(declaration, value, dtype)


def test_typedefs_are_resolved_by_each_compiler(pair):
    before = (
        "#ifdef WIDE\ntypedef double base;\n#else\ntypedef float base;\n#endif\ntypedef base real;"
    )
    for device in lab.devices(pair):
        assert passed("real", 1.5, np.float32, before, [device]) == 1.5
        assert passed("item", np.array((1, 2.5, 3), ITEM)[()], ITEM, STRUCT, [device]).item() == (
            1,
            2.5,
            3,
        )
        assert passed("enum side", 1, np.int32, "enum side { LEFT, RIGHT };", [device]) == 1
        with pytest.raises(lab.LabError, match=r"'out' holds float64.*float32"):
            passed("real", 1.5, np.float64, before, [device])


def test_vectors():
    assert passed("float4", cltypes.make_float4(1, 2, 3, 4), cltypes.float4).item() == (1, 2, 3, 4)
    assert passed("int3", (1, 2, 3), cltypes.int3).item()[:3] == (1, 2, 3)
    assert passed("float2", 1 + 2j, np.complex64) == 1 + 2j


def test_a_struct_with_the_wrong_padding_is_refused():
    packed = np.dtype([("tag", "i1"), ("weight", "f4"), ("count", "i8")])
    with pytest.raises(lab.LabError, match=r"'out' has 13-byte elements.*16 bytes"):
        passed("item", np.zeros((), ITEM), packed, STRUCT)


def test_a_wide_vector_over_a_misaligned_array_is_copied(pair):
    memory = np.arange(16 * 257, dtype=np.float32)
    x = memory[(-memory.ctypes.data % 64) // 4 + 1 :][: 16 * 255]
    expected = 2 * x
    source = "kernel void k(global float *x) { ((global float16 *)x)[get_global_id(0)] *= 2; }"
    run = lab.run(
        job_of(source, 255, [lab.InOut(x, rows=16)]), devices=pair, share=0.5, transfer="zero-copy"
    )
    assert np.array_equal(x, expected)
    assert "x could not go zero-copy" in repr(run)


@pytest.mark.parametrize("transfer", ["auto", "copy", "staged", "pinned"])
@pytest.mark.parametrize("wrap", [lambda x: x, lab.In, lambda x: lab.In(x, rows=1)])
def test_a_read_only_file_is_an_input(pair, tmp_path, wrap, transfer):
    np.save(tmp_path / "b.npy", np.arange(100_000, dtype=np.int32))
    a, b = np.ones(100_000, np.int32), np.load(tmp_path / "b.npy", mmap_mode="r")
    job = lab.Job(ADD, a.size, [a, wrap(b)])
    for _ in range(2):
        lab.run(job, devices=pair, share=0.5, transfer=transfer)
    assert np.array_equal(a, 1 + 2 * b)


@pytest.mark.parametrize("devices", ["cpu", "cpu/2"])
@pytest.mark.parametrize("wrap", [lambda x: x, lab.InOut])
def test_a_read_only_array_is_never_written(devices, wrap):
    a = np.frombuffer(bytes(400), np.int32)
    with pytest.raises(lab.LabError, match=r"'a'.*read-only"):
        lab.run(lab.Job(ADD, 100, [wrap(a), np.ones(100, np.int32)]), devices=devices)
    assert not a.any()


@pytest.mark.parametrize("transfer", ["auto", "copy"])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: lab.InOut(x, rows=1)])
@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
def test_strided_and_byte_swapped_views_are_written_in_place(dtype, wrap, transfer):
    table = np.arange(600).astype(dtype).reshape(200, 3)
    expected = table.copy()
    expected[::-1, 0] += 2 * table[:, 2]
    job = lab.Job(ADD, 200, [wrap(table[::-1, 0]), table[:, 2]])
    lab.verify(job, devices="cpu/2")
    for _ in range(2):
        lab.run(job, **HALVES, transfer=transfer)
    assert np.array_equal(table, expected)


@pytest.mark.parametrize("transfer", ["auto", "copy"])
@pytest.mark.parametrize("declared", [False, True])
def test_one_array_passed_twice_is_one_buffer(declared, transfer):
    source = """kernel void k(global int *to, global int *from)
        { size_t i = get_global_id(0); to[i] = from[i] + 1; to[i] = from[i] * 2; }"""
    x = np.arange(100, dtype=np.int32)
    args = [lab.Out(x, rows=1), lab.In(x, rows=1)] if declared else [x, x.reshape(10, 10)]
    job = job_of(source, 100, args)
    lab.verify(job, devices="cpu/2")
    lab.run(job, **HALVES, transfer=transfer)
    assert np.array_equal(x, 2 * (np.arange(100) + 1))


def test_views_that_overlap_are_refused_unless_only_read():
    x, out = np.arange(101, dtype=np.int32), np.zeros(100, np.int32)
    with pytest.raises(lab.SplitError, match="'a' and 'b' overlap"):
        lab.run(lab.Job(ADD, 100, [x[1:], x[:-1]]))
    source = """kernel void k(global int *out, global int *a, global int *b)
        { size_t i = get_global_id(0); out[i] = a[i] - b[i]; }"""
    lab.run(job_of(source, 100, [out, lab.In(x[1:]), lab.In(x[:-1])]), **HALVES)
    assert (out == 1).all()


def test_constant_local_null_and_empty_arguments(pair):
    source = """kernel void k(global int *x, constant int *c, local int *l,
                              global int *a, global int *b)
        { l[get_local_id(0)] = *c; x[get_global_id(0)] = l[get_local_id(0)] + !a + !b; }"""
    x = np.zeros(16, np.int32)
    args = [x, np.array([5], np.int32), cl.LocalMemory(16), None, np.zeros(0, np.int32)]
    lab.run(job_of(source, 16, args, local_size=4), devices=pair, share=0.5)
    assert (x == 7).all()
    args[2] = cl.LocalMemory(2**30)
    with pytest.raises(lab.LabError, match="1 GiB of local memory"):
        lab.run(job_of(source, 16, args, local_size=4), devices=pair)


@pytest.mark.parametrize("local_size", [None, 256])
def test_rows_are_clipped_to_a_padded_range(local_size):
    source = (
        "kernel void k(global int *x, int n) { int i = get_global_id(0); if (i < n) x[i] = i; }"
    )
    x = np.zeros(769, np.int32)
    job = job_of(source, 1024, [lab.Out(x, rows=1), x.size], local_size=local_size)
    lab.run(job, devices="cpu/2", chunks=16, transfer="copy")
    assert np.array_equal(x, np.arange(769))


INTS = np.zeros(1024, np.int32)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([INTS], "takes 2 argument.*Add 'b'"),
        ([INTS, INTS, 3], "gives 3"),
        ([INTS, INTS.astype(np.int64)], r"'b' holds int64.*astype\(np.int32\)"),
        ([INTS, INTS.astype(np.float32)], "'b' holds float32"),
        ([INTS, INTS.astype(object)], "'b' holds Python objects"),
        ([INTS, [1, 2]], "'b' is a list"),
        ([INTS, 3], "'b'.*takes a numpy array"),
        ([INTS, lab.In(INTS[:768].copy(), rows=1)], "'b' has 768 rows.*needs 1024"),
        ([INTS, lab.In(INTS[:3].copy(), rows="group")], "'b' has 3 rows.*needs 4"),
        ([INTS, np.zeros((32, 32), np.int32, order="F")], r"'b'.*ascontiguousarray\(b\).*b\.T"),
        ([INTS, np.zeros((64, 32), np.int32).T[:, ::2]], "'b' is Fortran-ordered"),
    ],
)
def test_a_bad_argument_is_refused_by_name(args, message):
    with pytest.raises(lab.LabError, match=message):
        lab.run(lab.Job(ADD, 1024, args, 256))


@pytest.mark.parametrize(
    "declare",
    [
        lambda: lab.In(INTS, rows=0), lambda: lab.In(INTS, rows="all"), lambda: lab.In([1]),
        lambda: lab.In(INTS, halo=1), lambda: lab.Out(INTS, rows=1, halo=1),
        lambda: lab.In(INTS, merge="sum"), lambda: lab.Out(INTS, merge="mean"),
        lambda: lab.Out(INTS, rows=1, merge="sum"),
    ],
)  # fmt: skip
def test_a_contradictory_declaration(declare):
    with pytest.raises(lab.LabError):
        declare()


def test_a_pipe_is_named_even_where_it_does_not_compile(pair):
    pipe = lab.Kernel("kernel void k(read_only pipe int stream) {}", options="-cl-std=CL2.0")
    for device in lab.devices(pair):
        with pytest.raises(lab.SplitError, match="'stream' is a pipe"):
            lab.run(lab.Job(pipe, 1, [INTS]), devices=[device])


def test_a_pipe_is_named_although_the_driver_calls_it_a_pointer(able, monkeypatch):
    monkeypatch.setattr(quirks, "PIPE_QUALIFIER", 0)
    pipe = lab.Kernel("kernel void k(read_only pipe int flow) {}", options="-cl-std=CL2.0")
    with pytest.raises(lab.SplitError, match="'flow' is a pipe"):
        lab.run(lab.Job(pipe, 1, [INTS]), devices=[able])


def test_what_cannot_be_split_is_named():
    with pytest.raises(lab.LabError, match=r"picture` takes lab.Image\(array\)"):
        lab.run(job_of("kernel void k(read_only image2d_t picture) {}", 1, [INTS]), devices="cpu")
    context = cl.Context([lab.devices("cpu")[0].handle])
    shared = cl.csvm_empty(context, 1024, np.int32)
    for value in (cl.SVM(shared), shared):
        with pytest.raises(lab.SplitError, match="'b' is shared virtual memory"):
            lab.run(lab.Job(ADD, 1024, [INTS, value]))
    with pytest.raises(lab.SplitError, match="'b' is a pyopencl buffer"):
        lab.run(lab.Job(ADD, 1024, [INTS, cl.Buffer(context, 0, 4096)]))
