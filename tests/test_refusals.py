"""Harm that the kernel's source shows beforehand."""

import numpy as np
import pytest
from jobs import job_of

import lab

HALVES = {"devices": "cpu/2", "share": 0.5, "transfer": "copy"}
POINT = "typedef struct { float x, y; } point;"
WIDE = "typedef float V __attribute__((ext_vector_type(16)));"
COMPLEX = "typedef union { struct { float x, y; }; struct { float real, imag; }; } point;"


def one_array(body, before="", type_name="int"):
    return f"{before} kernel void k(global {type_name} *x) {{ int i = get_global_id(0);\n{body} }}"


@pytest.mark.parametrize("call", [lab.run, lab.verify])
@pytest.mark.parametrize(
    ("body", "x", "words"),
    [
        ("x[i + 1] = 1;", np.zeros(64, "i4"), "past the end of 'x', at element 64"),
        ("x[i - 1] = 1;", np.zeros(64, "i4"), "before the start of 'x'"),
        ("if (i < 61) x[i] = 1;", np.zeros(60, "i4"), "past the end of 'x', at element 60"),
        ("for (int k = 0; k < 3; k++) x[3 * i + k] = 1;", np.zeros(190, "i4"), "past the end"),
        ("x[i] = 1;", np.zeros(0, "i4"), "past the end of 'x'"),
        ("x[i] = 1;", lab.InOut(np.zeros(64, "u1"), rows=1), "past the end of 'x'"),
    ],
)
def test_a_certain_write_outside_an_array_is_refused(call, body, x, words):
    with pytest.raises(lab.LabError, match=rf"{words}.*\n.*line 2: ") as raised:
        call(job_of(one_array(body), 64, [x]), devices="cpu")
    assert body in str(raised.value)
    assert not getattr(x, "array", x).any()


def test_a_write_that_only_may_be_outside_is_allowed():
    x = np.array([1] * 63 + [0], np.int32)
    lab.run(job_of(one_array("if (x[i]) x[i + 1 - x[i]] = 2;"), 64, [x]), **HALVES)
    assert x.sum() == 126


def test_a_read_past_the_end_gets_a_note():
    source = "kernel void k(global int *y, global int *x)\n{ y[get_global_id(0)] = x[get_global_id(0) + 1]; }"  # noqa: E501
    run = lab.run(job_of(source, 60, [np.zeros(60, "i4"), np.zeros(60, "i4")]), **HALVES)
    assert any("reads past the end of 'x'" in note and "line 2" in note for note in run.notes)


@pytest.mark.parametrize(
    ("before", "x"),
    [
        (POINT, np.zeros((64, 2))),
        (POINT, np.zeros((64, 2), np.int32)),
        (POINT, np.zeros(64, np.complex128)),
        (COMPLEX, np.zeros(64, np.complex128)),
    ],
)
def test_numbers_that_a_struct_is_not_made_of_are_refused(before, x):
    with pytest.raises(lab.LabError, match=rf"'x' holds {x.dtype}.*made of float32"):
        lab.verify(job_of(one_array("x[i].y = 2;", before, "point"), 64, [x]))


@pytest.mark.parametrize("before", [POINT, COMPLEX])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.uint8, "f4,f4"])
def test_a_struct_s_own_numbers_and_raw_bytes_are_allowed(before, dtype):
    x = np.ones(128, np.float32)
    lab.run(job_of(one_array("x[i].y = 2;", before, "point"), 64, [x.view(dtype)]), **HALVES)
    assert x.tolist() == [1, 2] * 64


@pytest.mark.parametrize(
    "body",
    [
        "if (i == 0) x[0] = 5;\nx[i + 1] = x[0];",
        "x[i + 1] = 1;\nx[i + 1] += x[i];",
        "int old = x[63 - i];\nx[i] = old;",
    ],
)
def test_a_piece_that_is_certain_to_read_another_s_write_is_refused(pair, body):
    x = np.zeros(65, np.int32)
    with pytest.raises(lab.SplitError, match=r"another writes of 'x'.\n.*line \d.*\n.*line \d"):
        lab.run(job_of(one_array(body), 64, [x]), devices=pair, share=0.5)
    assert not x.any()


@pytest.mark.parametrize(
    ("body", "out", "source"),
    [
        ("y[i] = x[i < 63 ? i + 1 : i];", {"rows": 1}, {"rows": 1}),
        ("y[i] = x[clamp(i - 2, 0, 63)];", {"rows": 1}, {"rows": 1, "halo": 1}),
        ("y[63 - i] = x[i];", {"rows": 1}, {}),
        ("y[i] += x[i];", {"rows": 1}, {}),
        ("if (i < 50) y[i] = x[i];", {}, {}),
        ("if (i < 32) y[2 * i] = x[i];", {}, {}),
        ("y[i] = x[i]++;", {}, {}),
    ],
)
def test_a_false_declaration_runs_correctly_with_a_note_and_fails_verify(body, out, source):
    text = f"kernel void k(global int *y, global int *x) {{ int i = get_global_id(0); {body} }}"
    plain, declared = (list(np.arange(128, dtype=np.int32).reshape(2, 64)) for _ in range(2))
    job = job_of(text, 64, [lab.Out(declared[0], **out), lab.In(declared[1], **source)])
    with pytest.raises(lab.WrongResult):
        lab.verify(job, devices="cpu/2")
    lab.run(job_of(text, 64, plain), devices="cpu", chunks=1)
    assert any("declaration was set aside" in note for note in lab.run(job, **HALVES).notes)
    assert np.array_equal(declared, plain)


@pytest.mark.parametrize(
    ("before", "type_name", "body"),
    [
        (WIDE, "V", "x[i] += 1;"),
        (WIDE, "float", "((global V *)x)[i] += 1;"),
        ("#define V(n) float##n\n", "float", "((global V(16) *)x)[i] += 1;"),
    ],
)  # fmt: skip
def test_a_wide_vector_under_any_name_gets_aligned_memory(before, type_name, body):
    memory = np.zeros(2**16 + 32, np.float32)
    x = memory[(-memory.ctypes.data // 4) % 16 + 4 :][: 2**16]
    run = lab.run(job_of(one_array(body, before, type_name), 2**12, [x]), devices="cpu/2")
    assert (x == 1).all()
    assert "upload" in set(run.spans.kind)
