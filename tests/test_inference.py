"""Plain arrays: what the lab finds that a kernel touches, and what then moves."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest
from jobs import ADD, cramped, job_of, moved, plain_launch

import lab
from lab.jobs.job import data_of
from lab.workloads import WORKLOADS

N = 1024
COPIED = {"share": 0.5, "transfer": "copy"}
HALVES = {"devices": "cpu/2", **COPIED}


def kernel(body, before=""):
    return f"""{before}
    kernel void k(global int *out, global int *in, int n) {{
        int i = get_global_id(0), me = get_local_id(0), group = get_group_id(0);
        {body}
    }}"""


def arrays(size=4 * N):
    return list(np.random.default_rng(0).integers(0, N, (2, size), np.int32))


def agrees(source, size, local, args, **plan):
    """The run, once its arrays are known to be those of one plain launch."""
    values = [np.int32(arg) if isinstance(arg, int) else arg for arg in args]
    expected = plain_launch(source, size, local, values, lab.devices("cpu")[0])
    run = lab.run(job_of(source, size, args, local_size=local), **plan)
    for got, wanted in zip([a for a in args if isinstance(a, np.ndarray)], expected, strict=True):
        assert np.array_equal(got, wanted)
    return run


# A body; what stands before the kernel; and the elements of `in` uploaded and `out` downloaded.
IDIOMS = {
    "ids": ("out[group * get_local_size(0) + me] = in[i];", "", N, N),
    "guard": ("if (i < n) out[i] = in[i];", "", 1000, 1000),
    "early return": ("if (i < 2 || i >= n) return; out[i] = in[i - 2];", "", 998, 998),
    "halo": ("out[i] = in[i] + in[i + 2];", "", N + 4, N),
    "clamp": ("out[i] = in[clamp(i - 1, 0, n)] + in[min(i + 1, n)];", "", 1003, N),
    "periodic": ("out[i] = in[(i + 1) % 1024];", "", N, N),
    "loop": ("for (int k = 4 * i; k < 4 * i + 4; k++) out[k] = in[k];", "", 4 * N, 4 * N),
    "grid stride": ("for (; i < 3 * n; i += get_global_size(0)) out[i] = in[i];", "", 3000, 3000),
    "running pointer": (
        "global int *p = out + 3 * i, *end = p + 3; while (p < end) *p++ = in[i];", "", N, 3 * N
    ),
    "division": ("out[i] = in[i / 4];", "", N // 4, N),
    "rows of a flat range": ("out[i / 32 * 32 + i % 32] = in[i % 32];", "", 64, N),
    "one for each group": ("if (me == 0) out[group] = in[i];", "", None, N // 64),
    "backwards": ("out[1023 - i] = in[i];", "", N, N),
    "two patterns": ("out[i] = in[i] + in[4000];", "", N + 2, N),
    "helper and macro": (
        "put(out, AT(i), in[i]);",
        "#define AT(i) ((i) + 7)\nvoid put(global int *p, int i, int v) { p[i] = v; }", N, N,
    ),
    "struct": (
        "global two *p = (global two *)out + i; p->a = in[i]; p->b = 1;",
        "typedef struct { int a, b; } two;", N, 2 * N,
    ),
    "mad24": ("out[mad24(group, 64, me)] = in[mul24(i, 1)];", "", N, N),
    "vload and vstore": ("vstore3(vload4(i, in).xyz, i, out);", "", 4 * N, 3 * N),
    "async copy": (
        """local int tile[64];
        event_t e = async_work_group_copy(tile, in + 64 * group, 64, 0); wait_group_events(1, &e);
        e = async_work_group_copy(out + 64 * group, tile, 64, 0); wait_group_events(1, &e);""",
        "", N, N,
    ),
    "private array": (
        "int at[2]; for (int k = 0; k < 2; k++) at[k] = 2 * i + k; out[i] = in[at[i & 1]];",
        "", 2 * N, N,
    ),
    "private table": (
        "int by[] = {0, 2, 1}, s = 0; for (int k = 0; k < 3; k++) s += in[i + by[k]]; out[i] = s;",
        "", N + 4, N,
    ),
    "constant table": ("out[i] = in[i + by[i & 1]];", "constant short by[] = {0, 2};", N + 4, N),
    "columns": ("for (int r = 0; r < 4096; r += 1024) out[r + i] = in[r + i];", "", 4 * N, 4 * N),
}  # fmt: skip


@pytest.mark.parametrize(("body", "before", "up", "down"), IDIOMS.values(), ids=IDIOMS)
def test_only_what_an_idiom_touches_moves(pair, body, before, up, down):
    run = agrees(kernel(body, before), (N,), (64,), [*arrays(), 1000], devices=pair, **COPIED)
    assert "merge" not in set(run.spans.kind)
    assert (moved(run, "download", "in"), moved(run, "download", "out")) == (0, 4 * down)
    assert moved(run, "upload", "out") == 0
    assert up is None or moved(run, "upload", "in") == 4 * up


@pytest.mark.parametrize(
    "body",
    [
        "if (in[i] & 1) out[i] = 1;",
        "out[2 * i] = 1;",
        "if (i % 32 < 31) out[i] = 1;",
        "int at = 4 * i; for (int k = 0; k < 2; k++) at++; if (at < 4096) out[at] = 1;",
    ],
)
def test_an_output_that_is_partly_written_keeps_the_rest(pair, body):
    run = agrees(kernel(body), (N,), (64,), [*arrays(), 0], devices=pair, chunks=6, transfer="copy")
    assert "merge" not in set(run.spans.kind)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("out[in[i]] = 1;", "read from memory"),
        ("int p[2] = {i, i}; for (int k = 0; k < 3; k++) out[p[k & 1]++] = 1;", "from memory"),
        ("out[(int)(i * 1.5f)] = 1;", "a float"),
        ("out[(uchar)i] = 1;", "wrap around"),
        ("out[((uint)i - 9u) / 1048576] = 1;", "wrap around"),
        ("global int *both[2] = {out, in}; both[i & 1][i] = 1;", "cannot follow"),
        ("out[popcount(i)] = 1;", "the result of popcount"),
        ("*(global int *)((ulong)out + 4 * i) = 1;", "cannot follow"),
    ],
)
def test_what_cannot_be_bounded_goes_whole_and_the_line_is_named(body, reason):
    source, args = kernel(body), [*arrays(), 0]
    row = job_of(source, N, args).accesses.loc["out"]
    assert (row.moves, row.origin) == ("whole, merged by comparison", "inferred")
    assert reason in row.reason
    assert row.line == f"<source>, line 4: {body}"
    agrees(source, (N,), (64,), args, **HALVES)


def test_a_source_that_clang_rejects_runs_whole_with_a_note():
    source = kernel("out[i] = in[i] + POCL_DEVICE_ADDRESS_BITS;")
    run = agrees(source, (N,), (64,), [*arrays(), 0], **HALVES)
    assert any("clang rejects" in note for note in run.notes)
    assert "merge" in set(run.spans.kind)


def test_a_header_that_only_the_driver_finds_is_not_read_with_other_macros(tmp_path):
    (tmp_path / "at.h").write_text("#ifdef __SPIR__\n#define AT i\n#else\n#define AT 2 * i\n#endif")
    head = f"""#ifdef __OPENCL_VERSION__
        #define HEADER "{tmp_path}/at.h"
        #else
        #define HEADER "elsewhere.h"
        #endif
        #include HEADER"""
    source = kernel("out[AT] = 1;", head)
    run = agrees(source, (N,), (64,), [*arrays(), 0], **HALVES)
    assert any("#include" in note for note in run.notes)


def test_the_branch_that_each_device_compiles_is_the_one_read(pair):
    body = """
    #if defined(POCL_DEVICE_ADDRESS_BITS) && __OPENCL_VERSION__ >= 120
        out[i] = in[i + 2048];
    #elif defined(NOTHING)
        out[in[i]] = 0;
    #else
        out[i] = in[i];
    #endif"""
    out, half = np.zeros(N, np.int32), arrays(2 * N)[0]
    source = np.concatenate([half, half])
    run = lab.run(job_of(kernel(body), N, [out, source, 0]), devices=pair, **COPIED)
    assert np.array_equal(out, half[:N])
    assert "merge" not in set(run.spans.kind)


@pytest.mark.parametrize("transfer", ["auto", "copy", "staged", "pinned"])
@pytest.mark.parametrize("shape", [(40, 96), (600, 2048)])
def test_columns_move_as_rectangles(pair, transfer, shape):
    source = """kernel void k(global int *x, global int *y, int rows, int width) {
        int j = get_global_id(0) + 1;
        for (int r = 1; r < rows; r++) y[r * width + j] = y[(r - 1) * width + j] + x[r * width + j - 1];
    }"""  # noqa: E501
    (rows, width), items = shape, shape[1] - 16
    args = [*(each.reshape(shape) for each in arrays(rows * width)), rows, width]
    run = agrees(source, (items,), (8,), args, devices=pair, chunks=4, transfer=transfer)
    assert "merge" not in set(run.spans.kind)
    if transfer != "auto":
        assert moved(run, "upload", "x") == moved(run, "download", "y") == 4 * (rows - 1) * items
        assert (run.spans.kind == "upload").sum() <= 24


@pytest.mark.parametrize("transfer", ["copy", "staged"])
@pytest.mark.parametrize("shift", [0, 100, 700])
def test_a_rectangle_keeps_within_whole_rows_as_nvidia_demands(pair, transfer, shift, monkeypatch):
    real, rectangles = cl.enqueue_copy, []

    def enqueue_copy(queue, *ends, **keywords):
        if "region" in keywords:
            rectangles.append(
                (next(end.size for end in ends if isinstance(end, cl.Buffer)), keywords)
            )
        return real(queue, *ends, **keywords)

    monkeypatch.setattr(cl, "enqueue_copy", enqueue_copy)
    source = kernel("for (; i < 5000; i += get_global_size(0)) out[i + n] += in[i];")
    args = [*arrays(5000 + shift), shift]
    agrees(source, (N,), (64,), args, devices=pair, chunks=4, transfer=transfer)
    assert rectangles
    for size, keywords in rectangles:
        (pitch,), corner = keywords["buffer_pitches"], keywords["buffer_origin"]
        assert (np.add(corner, keywords["region"]) <= (pitch, size // pitch)).all()


@pytest.mark.parametrize(("index", "axis"), [("y * n + x", 1), ("x * n + y", 0)])
def test_the_axis_with_compact_pieces_is_chosen(index, axis):
    body = f"int x = i, y = get_global_id(1); out[{index}] = in[{index}] + 1;"
    args = [*arrays(128 * 128), 128]
    assert job_of(kernel(body), (128, 128), args).accesses.attrs["axis"] == axis
    run = agrees(kernel(body), (128, 128), None, args, **HALVES)
    assert (run.spans.kind == "download").sum() == 2


def test_ranges_follow_a_scalar_that_is_changed_in_place(pair):
    (out, source), shift = arrays(), np.array(0, np.int32)
    job = job_of(kernel("out[i + n] = in[i + n];"), N, [out, source, shift])
    for value in (0, 0, 0, 2000, 500):
        shift[...], out[:] = value, -1
        lab.run(job, devices=pair, **COPIED)
        assert np.array_equal(np.flatnonzero(out == source), value + np.arange(N))
    shift[...] = 4000
    with pytest.raises(lab.LabError, match="past the end of 'out'"):
        lab.run(job, devices=pair, **COPIED)


def test_a_warm_run_reads_nothing_even_if_a_scalar_that_is_no_index_changes():
    value = np.array(1, np.int32)
    job = job_of(kernel("out[i] = n;"), N, [*arrays(), value])
    assert any(lab.run(job, **HALVES).spans.name.str.startswith("find what"))
    value[...] = 7
    assert not any(lab.run(job, **HALVES).spans.name.str.match("read k|find what"))
    assert (job.args[0][:N] == 7).all()


JACOBI = """kernel void k(global float *u, global float *v, int w) {
    int at = (get_global_id(1) + 1) * w + get_global_id(0) + 1;
    v[at] = (u[at - 1] + u[at + 1] + u[at - w] + u[at + w]) / 4;
}"""


@pytest.mark.parametrize("axis", [None, 0])
def test_a_solver_with_ghost_cells_exchanges_only_its_halos(pair, axis):
    def solve(repeat):
        u = np.random.default_rng(0).random((66, 66), np.float32)
        v, expected = u.copy(), u.copy()
        jobs = [job_of(JACOBI, (64, 64), [a, b, 66], axis=axis) for a, b in ((u, v), (v, u))]
        run = lab.run(lab.Chain(jobs, repeat), devices=pair, **COPIED)
        for e in [expected] * 2 * repeat:
            e[1:-1, 1:-1] = (e[1:-1, :-2] + e[1:-1, 2:] + e[:-2, 1:-1] + e[2:, 1:-1]) / 4
        assert np.allclose(u, expected)
        return moved(run, "upload") + moved(run, "copy")

    assert 0 < (solve(12) - solve(2)) / 20 <= 2 * 66 * 4


def test_pieces_that_may_read_across_are_not_merged_and_get_a_note(pair):
    source = """kernel void k(global int *x, int first) {
        int i = 2 * get_global_id(0) + first;
        if (x[i] >= 0) x[i] += x[i - 3] - x[i + 3];
    }"""
    x = arrays(2 * N + 8)[0]
    expected = x.copy()
    for first in (3, 4) * 3:
        i = 2 * np.arange(N) + first
        expected[i] += (expected[i] >= 0) * (expected[i - 3] - expected[i + 3])
    chain = lab.Chain([job_of(source, N, [x, first]) for first in (3, 4)], 3)
    run = lab.run(chain, devices=pair, chunks=4, transfer="copy")
    assert np.array_equal(x, expected)
    assert "merge" not in set(run.spans.kind)
    assert any("may read what another writes of 'x'" in note for note in run.notes)


def test_a_buffer_that_is_written_by_columns_comes_back_whole(pair):
    source = kernel("for (int r = 0; r < 64; r++) out[r * 64 + i] += r;")
    x = np.zeros((64, 64), np.int32)
    buffer = lab.Buffer(x)
    for _ in range(2):
        lab.run(job_of(source, 48, [buffer, None, 0]), devices=pair, share=0.5)
    assert "several" in repr(buffer)
    assert np.array_equal(buffer.snapshot(), 2 * np.arange(64)[:, None] * (np.arange(64) < 48))
    buffer.overwrite(np.ones((64, 64), np.int32))
    lab.run(job_of(source, 48, [buffer, None, 0]), devices=pair, share=0.25)
    assert np.array_equal(buffer.get(), 1 + np.arange(64)[:, None] * (np.arange(64) < 48))


def test_jobs_of_a_list_may_share_what_they_only_read():
    source, (_, shared) = kernel("out[i] = in[i] + n;"), arrays(N)
    outs = np.zeros((3, N), np.int32)
    lab.run([job_of(source, N, [out, shared, n]) for n, out in enumerate(outs)], devices="cpu/2")
    assert np.array_equal(outs, shared + np.arange(3)[:, None])
    with pytest.raises(lab.SplitError, match="may write 'out'"):
        lab.run([job_of(source, N, args) for args in ([outs[0], shared, 0], [shared, outs[1], 0])])


@pytest.mark.parametrize("transfer", ["auto", "copy"])
def test_large_plain_arrays_stream(pair, transfer):
    body = "vstore2(((global int4 *)in)[i].xw + in[max(4 * i - 1, 0)], 8191 - i, out);"
    devices = cramped(pair, max_allocation=20_000)
    run = agrees(
        kernel(body), (8192,), (64,), [*arrays(2**15), 0], devices=devices, transfer=transfer
    )
    assert any("in, out did not fit" in note for note in run.notes)


def test_a_declaration_wins_where_the_lab_cannot_tell():
    out, source = np.zeros(N, np.int32), np.arange(N, dtype=np.int32)
    job = job_of(kernel("out[in[i]] = 5;"), N, [lab.Out(out, rows=1), source, 0])
    assert job.accesses.origin.tolist() == ["declared", "inferred"]
    run = lab.run(job, **HALVES)
    assert (out == 5).all()
    assert "merge" not in set(run.spans.kind)
    assert not run.notes[1:]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_with_plain_arrays_moves_no_more_than_the_declared_one(pair, name):
    declared = lab.workload(name, 1009 if name == "nbody" else 20_011)
    plain = replace(declared, args=list(map(data_of, declared.args)), axis=None)
    lab.verify(plain, devices=pair)
    ours, theirs = (lab.run(job, devices=pair, **COPIED) for job in (plain, declared))
    for kind in ("upload", "download"):
        assert moved(ours, kind) <= moved(theirs, kind)


def test_the_table_says_it_in_words():
    blur = lab.workload("blur", 4096)
    table = replace(blur, args=list(map(data_of, blur.args))).accesses
    assert table.access.to_dict() == {"image": "read", "blurred": "written"}
    assert table.pattern.tolist() == [
        "1 row for each work-item plus 4 rows of halo",
        "1 row for each work-item",
    ]
    assert all("4 rows of halo" in shown for shown in (repr(table), table._repr_html_()))
    assert lab.Job(ADD, 8, [np.zeros(8, np.int32), None]).accesses.moves.tolist() == ["in slices"]


def test_importing_the_lab_loads_no_compiler():
    script = "import lab, sys; print({'llvmlite', 'ziglang'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_clang_that_is_missing_is_named(monkeypatch):
    monkeypatch.setenv("SPLITLAB_CLANG", "no-such-clang")
    with pytest.raises(lab.LabError, match=r"no-such-clang.*SPLITLAB_CLANG"):
        lab.run(job_of(kernel("out[i] = 20261227;"), N, [*arrays(), 0]))


def test_another_local_size_touches_other_elements():
    source = kernel("if (me == 0) out[group] = in[i] + 1;")
    for local in (64, 4, 16):
        agrees(source, (N,), (local,), [*arrays(), N], **HALVES)
