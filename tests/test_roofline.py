"""Counting a kernel's operations and bytes, and what the roofline says of it."""

from random import Random

import numpy as np
import pytest
from jobs import job_of, plain_launch
from random_kernels import Writer

import lab
from lab.analysis.findings.inside import explain_kernels
from lab.binding.counting import count_operations
from lab.engine.run import plan_for, prepare
from lab.records.counts import Placed, Resources, Roofs

N = 256


def counts(job):
    return count_operations(prepare(job, plan_for(job, {"devices": "cpu"})))


def kernel(body, size=N, local_size=None, x=None, y=None, top=""):
    """It has float arrays x and y, an int n, and i and j for its ids."""
    source = f"""{top}
    kernel void k(global const float *x, global float *y, int n) {{
        int i = get_global_id(0), j = get_global_id(1);
        {body}
    }}"""
    x, y = (np.ones(N * N, np.float32) if each is None else each for each in (x, y))
    return job_of(source, size, [x, y, N], local_size=local_size)


def test_the_workloads_counts_are_those_of_their_formulas():
    triad, gemm, blur, nbody = (lab.workload(n, "4Ki") for n in ("triad", "gemm", "blur", "nbody"))
    radius = int(blur.kernel.assembled.text.split("RADIUS ")[1].split()[0])
    n, side = 4096, 64
    formulas = [
        (triad, 2 * n, 12 * n),
        (gemm, 2 * side**3, 12 * side**2),
        (blur, ((2 * radius + 1) ** 2 + 1) * n, 8 * n),
        (nbody, 19 * n**2, 28 * n),  # 3 differences, 6 for the distance, rsqrt, 3 products, 3 × 2
    ]
    for job, flops, size in formulas:
        assert (counts(job).flops, counts(job).bytes) == (flops, size)


@pytest.mark.parametrize(
    ("body", "each"),
    [
        ("y[i] = x[i];", 0),
        ("y[i] = fma(x[i], 2.f, 1.f) - x[i] / 3;", 4),
        ("y[i] = sqrt(x[i]) + native_sin(fabs(x[i]));", 3),
        ("float4 v = vload4(i, x); y[i] = dot(v * v, v);", 4 + 7),
        ("if (i < n / 4) y[i] = x[i] + 1;", 0.25),
        ("for (int k = 0; k < i; k++) y[i] += x[k];", (N - 1) / 2),
        ("for (int k = n; k > 1; k >>= 1) y[i] += 1;", 8),
        ("for (uint k = i; k - 3u > 5u; k++) { if (k > 300) break; y[i] += 1; }", None),
        ("switch (i % 4) { case 0: y[i] += 1; case 1: y[i] += 1; break; default: return; }", 0.75),
        ("for (int a = 0; a < 3; a++) for (int b = a; b < 4 && b != i; b++) y[i] *= 2;", None),
        ("int2 p = (int2)(i, 7) / 2; for (int k = 0; k < min(p.yx.x, 9); k++) y[i] += 1;", 3),
        ("if (dot((float2)(i, 1), (float2)(2, 1)) < 128 && !isnan(x[i])) y[i] += 1;", 3.25),
        ("y[i] = i % 2 ? x[i] * 2 : 0;", 0.5),
        ("for (float t = 0; t < 2.5f; t += x[i]) y[i] = 7;", 3),
    ],
)
def test_operations_are_counted_as_the_work_items_make_them(body, each):
    job = kernel(body, y=(y := np.zeros(N, np.float32)))
    if each is None:  # the kernel counts them itself
        lab.run(kernel(body.replace("*= 2", "+= 1"), y=y), devices="cpu")
        each = y.mean()
    assert counts(job).flops == pytest.approx(each * N)


def counts_of_a_random_kernel(seed):
    """By the lab, and by the kernel itself: each work-item adds up ones."""
    random = Random(seed)
    size, local = random.choice([((48,), (4,)), ((64,), (16,)), ((12, 10), (3, 2))])
    own = "x[get_global_id(1) * get_global_size(0) + get_global_id(0)]"
    source = f"#define N 600\n#define AT(x, index) {own} += 1\n" + Writer(random, len(size)).kernel(
        6
    )
    source = source.replace("global int *", "global float *").replace("0.5f *", "(float)")
    data = np.array([random.randrange(600) for _ in range(16)], np.int32)
    args = [*np.zeros((6, 120), np.float32), data, *np.array([size[0] - 1, 5, 16], np.int32)]
    device = min(lab.devices(), key=lambda each: each.driver == "PoCL")  # which aborts on some
    job = lab.Job(lab.Kernel(source), size, args, local)
    counted = count_operations(prepare(job, lab.Plan(devices=device))).flops
    return counted, np.sum(plain_launch(source, size, local, args, device)[:6])


@pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")
def test_the_count_of_a_random_kernel_is_what_it_really_does():
    counted, real = zip(*map(counts_of_a_random_kernel, range(12)), strict=True)
    assert counted == real
    assert sum(real) > 1000


def test_trip_counts_that_depend_on_data_are_sampled():
    mandelbrot, spmv = lab.workload("mandelbrot", "64Ki"), lab.workload("spmv", "1Mi")
    found = counts(mandelbrot)
    lab.run(mandelbrot, devices="cpu")
    assert found.is_sampled
    assert found.flops == pytest.approx(10 * mandelbrot.args[0].array.sum(), rel=0.15)
    values = getattr(spmv.args[2], "array", spmv.args[2])
    assert counts(spmv).flops == pytest.approx(2 * values.size, rel=0.15)


LOCAL = "local int m[64]; m[i % 64] = i; barrier(CLK_LOCAL_MEM_FENCE);"


@pytest.mark.parametrize(
    ("body", "flops"),
    [
        (f"{LOCAL} for (int k = 0; k < m[3]; k++) y[i] += 1;", None),
        (f"{LOCAL} if (m[3]) y[i] += 1;", None),
        (f"{LOCAL} if (m[3]) return; y[i] += 1;", None),
        (f"{LOCAL} int c = 1; if (m[3]) c = 5; while (c--) y[i] += 1;", None),
        (f"{LOCAL} if (m[3]) y[i] = 5; y[i] += 1;", N),
        ("y[i] = 3; for (int k = 0; k < y[i]; k++) y[i + n] += 1;", None),
    ],
)
def test_what_cannot_be_followed_is_unknown_and_never_guessed(body, flops):
    found = counts(kernel(body, local_size=64))
    assert found.flops == flops
    assert ("line 4" in found.doubt) == (flops is None)


@pytest.mark.parametrize(
    ("body", "size", "elements"),
    [
        ("y[i] += x[i];", N, 3 * N),
        ("y[i] = x[i] + x[i + 1] + x[i + 2];", N, 2 * N + 2),
        ("y[i] = x[16 * i];", N, 2 * N),
        ("y[i] = x[(int)x[i] * 999];", N, 3 * N),
        ("y[j * n + i] = x[j * n + i];", (16, 8), 2 * 16 * 8),
    ],
)
def test_bytes_are_the_compulsory_traffic(body, size, elements):
    assert counts(kernel(body, size)).bytes == 4 * elements


def findings(job, kind="gpu", units=4, slowness=10):
    """The real kernel's counts, under roofs that it is so many times too slow for."""
    roofs, resources = Roofs(1e12, 1e10, 1e11, 1e-9), Resources(0, 0, 1024, 32)
    placed = Placed("k", kind, kind, units, 1, counts(job), roofs, resources)
    placed = placed._replace(seconds=slowness * max(placed.limits.values()))
    return explain_kernels([placed], names_jobs=False)


SQUARE = {"size": (N, N), "local_size": (32, 8)}
ROWS = "float s = 0; for (int k = 0; k < n; k++) s += x[i * n + k]; y[i] = s;"
PRODUCT = (
    "float s = 0; for (int k = 0; k < n; k++) s += x[j * n + k] * x[k * n + i]; y[j * n + i] = s;"
)
ADD = "atomic_add((global int *)y + {}, 1);"


@pytest.mark.parametrize(
    ("cause", "words", "job"),
    [
        ("strided", "write y 1 KiB apart", kernel("y[i * n + j] = x[j * n + i];", **SQUARE)),
        ("strided", "read x 1 KiB apart", kernel(ROWS, local_size=32)),
        ("reread", "each byte of x is read 264 times", kernel(PRODUCT, **SQUARE)),
        (
            "double",
            "y[j * n + i] = x[i] * 0.3;",
            kernel("y[j * n + i] = x[i] * 0.3;", (N, 1), (32, 1)),
        ),
        ("atomics", "a few elements of y", kernel(ADD.format("(int)x[i]"), 4096, 64)),
        ("group-size", "uses 25% of the lanes", kernel("y[i] = x[i];", local_size=8)),
        ("group-size", "3 of 4 compute units idle", kernel("y[i] = x[i];", local_size=N)),
    ],
)
def test_a_fault_is_named_with_its_array_and_line(cause, words, job):
    (finding,) = findings(job)
    assert (finding.cause, finding.basis) == (cause, "at most")
    assert words in finding.text
    assert "line 4" in finding.text or cause == "group-size"


@pytest.mark.parametrize(
    ("job", "kind"),
    [
        (kernel("y[j * n + i] = x[j * n + i] * 0.3f;", **SQUARE), "gpu"),
        (kernel("y[i] = (double)x[i] * 3;", local_size=32), "gpu"),
        (kernel(ADD.format("i"), 4096, 64), "gpu"),
        (kernel(ROWS, local_size=32), "cpu"),
    ],
)
def test_a_sound_kernel_gets_no_finding(job, kind):
    assert findings(job, kind) == []


def test_a_kernel_near_its_roof_is_told_so():
    said = repr(findings(kernel("y[i * n + j] = x[j * n + i];", **SQUARE), slowness=1.1))
    assert said.endswith(
        "91% of what the memory roof allows. Only moving fewer bytes can make it much quicker."
    )


def test_a_roofline_of_real_devices(pair):
    jobs = {"<triad>": lab.workload("triad", "1Mi"), "gemm": lab.workload("gemm", "64Ki")}
    before = jobs["<triad>"].args[0].array.copy()
    roofline = lab.roofline(jobs, devices=pair)
    table = roofline.table.set_index(["job", "device"])
    assert len(table) == 4
    assert (table.flops["<triad>"] == 2**21).all()
    assert (table.bytes["<triad>"] == 12 * 2**20).all()
    assert (table.fraction > 0).all()
    assert np.array_equal(jobs["<triad>"].args[0].array, before)
    assert "&lt;triad&gt;" in roofline.explain()._repr_html_()
    assert roofline.figure()


def test_unknown_operations_can_be_given():
    job = kernel(f"{LOCAL} for (int k = 0; k < m[3] * 9; k++) y[i] += x[k];", local_size=64)
    unknown = lab.roofline(job, "cpu")
    assert unknown.table.flops.isna().all()
    assert "Give flops=" in repr(unknown.explain())
    assert unknown.figure()
    assert lab.roofline(job, "cpu", flops=1e9).table.bound.tolist() == ["compute"]


def test_a_sweep_of_kernels_has_rates_and_goes_on_the_roofline(tmp_path):
    job, keywords = lab.workload("triad", "64Ki"), {"devices": "cpu", "progress": False}
    tuned = lab.sweep(
        job, {"local_size": [8, 64]}, 1, store=tmp_path, objective="kernel", **keywords
    )
    table = lab.load(tmp_path).table
    assert (table["GB/s"] * table["median"]).tolist() == pytest.approx([12 * 2**16 / 1e9] * 2)
    roofline = lab.roofline(job, "cpu")
    (dots,) = roofline.plot(tuned).collections
    assert dots.get_offsets()[:, 0].tolist() == pytest.approx([1 / 6] * 2)
    with pytest.raises(lab.LabError, match="objective='kernel'"):
        roofline.plot(lab.sweep(job, {"chunks": [1]}, 1, **keywords))


@pytest.mark.parametrize(
    ("job", "keywords", "message"),
    [(lab.workload("stencil", 256), {}, "Of a chain"), (kernel(""), {"flops": "2n"}, "flops=")],
)
def test_what_a_roofline_refuses(job, keywords, message):
    with pytest.raises(lab.LabError, match=message):
        lab.roofline(job, **keywords)
