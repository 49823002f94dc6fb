"""Counting a kernel's operations and bytes, and what the roofline says of it."""

from itertools import combinations
from random import Random

import numpy as np
import pytest
from jobs import job_of, plain_launch
from random_kernels import Writer

import lab
from lab.analysis.findings.inside import causes_of, explain_kernels
from lab.binding.counting import count_operations
from lab.engine.run import plan_for, prepare
from lab.experiments.roofline import Roofline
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
        ("int c[] = {1, 2, 4, 9}; for (int k = 0; k < c[i % 4]; k++) y[i] += 1;", 4),
        ("int c[8] = {0}; c[i % 8] = i; c[3]++; while (c[i / 32]--) y[i] += 1;", None),
        ("uchar c[4]; *(int *)c = i * 259; for (int k = 0; k < c[i & 1]; k++) y[i] += 1;", None),
        ("if (as_int(x[i]) == 0x3f800000 && rotate(i, 31) < 0) y[i] += 1;", 0.5),
        ("for (int k = i; k < 9999; k += 7) for (int l = 90; l != 0; l -= 3) y[i] += 1;", None),
        ("int k = 0; do y[i] += 1; while (3 * ++k <= i); while (k-- > 9) y[i] += 1;", None),
        ("for (uint k = -i; k > 5 && k != -300; k--) y[i] += 1;", None),
    ],
)
def test_operations_are_counted_as_the_work_items_make_them(body, each):
    job = kernel(body, y=(y := np.zeros(N, np.float32)))
    if each is None:  # the kernel counts them itself
        lab.run(kernel(body.replace("*= 2", "+= 1"), y=y), devices="cpu")
        each = y.mean()
    assert counts(job).flops == pytest.approx(each * N)


def counts_of_a_random_kernel(seed, ranges):
    """By the lab, and by the kernel itself: each work-item adds up ones."""
    random = Random(seed)
    size, local = random.choice(ranges)
    own = "x[get_global_id(1) * get_global_size(0) + get_global_id(0)]"
    source = f"#define N 600\n#define AT(x, index) {own} += 1\n" + Writer(random, len(size)).kernel(
        6
    )
    source = source.replace("global int *", "global float *").replace("0.5f *", "(float)")
    data = np.array([random.randrange(600) for _ in range(16)], np.int32)
    args = [
        *np.zeros((6, np.prod(size)), np.float32),
        data,
        *np.array([size[0] - 1, 5, 16], np.int32),
    ]
    device = min(lab.devices(), key=lambda each: each.driver == "PoCL")  # which aborts on some
    job = lab.Job(lab.Kernel(source), size, args, local)
    counted = count_operations(prepare(job, lab.Plan(devices=device)))
    return counted, np.sum(plain_launch(source, size, local, args, device)[:6], dtype=float)


@pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")
def test_the_count_of_a_random_kernel_is_what_it_really_does():
    ranges = [((48,), (4,)), ((64,), (16,)), ((12, 10), (3, 2))]
    pairs = [counts_of_a_random_kernel(seed, ranges) for seed in range(12)]
    assert [counted.flops for counted, _ in pairs] == [real for _, real in pairs]
    assert sum(real for _, real in pairs) > 1000


@pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")
def test_the_count_of_a_large_random_launch_is_exact_or_is_called_an_estimate():
    ranges = [((2**15,), (64,)), ((200, 120), (20, 4))]
    pairs = [counts_of_a_random_kernel(seed, ranges) for seed in range(12)]
    for counted, real in pairs:
        assert counted.flops == pytest.approx(real, rel=0.1 * counted.is_sampled)
    assert sum(not counted.is_sampled for counted, _ in pairs) >= 2


MANY = 2**20


@pytest.mark.parametrize(
    ("body", "size", "flops", "elements"),
    [
        ("if (i == 0) y[0] = x[0] + 1;", MANY, 1, 2),
        ("if (i < 1000) y[i] = x[i] + 1;", MANY, 1000, 2000),
        ("if (i >= 1048570) y[i] = x[i] + 1;", MANY, 6, 12),
        ("if ((i ^ 5) == 777777) y[i] = x[i] + 1;", MANY, 1, 2),
        ("if (i % 1000 == 3) y[i] = 2 * x[i] + 1;", MANY, 2 * 1049, 2 * 1049),
        ("if (x[i] > 1) y[i] = x[i] + 1;", MANY, 1, MANY + 1),
        ("if (i == j) y[i] = x[j] + 1;", (1024, 1024), 1024, 2048),
        ("if (i == 0) for (int k = 0; k < 1048576; k++) y[0] += x[k];", MANY, MANY, MANY + 2),
        ("if (i < 1048576) y[i] = x[i] + 1;", MANY, MANY, 2 * MANY),
        ("if (i < 0) y[i] = x[i] + 1;", MANY, 0, 0),
    ],
)
def test_a_few_work_items_among_many_are_counted_exactly(body, size, flops, elements):
    x, y = np.ones((2, MANY), np.float32)
    x[654321] = 2
    found = counts(kernel(body, size, x=x, y=y))
    assert (found.flops, found.bytes, found.is_sampled) == (flops, 4 * elements, False)


@pytest.mark.parametrize(
    ("body", "size", "flops"),
    [
        ("for (int k = 0; k < 9; k++) if (k == 8 && i == 654321) y[0] += 1;", MANY, 0),
        ("for (int k = i; k < 1000; k += get_global_size(0)) y[k] = x[k] + 1;", MANY, 1000),
        ("if (i == 0 || i == get_global_size(0) - 1) y[i > 0] += 1;", 2**30, 2),
    ],
)
def test_a_count_that_may_have_missed_some_is_called_an_estimate(body, size, flops):
    found = counts(kernel(body, size))
    assert (found.flops, found.is_sampled) == (flops, True)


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
        (f"{LOCAL} int c[2] = {{1, 2}}; if (m[3]) c[0] = 5; while (c[i & 1]--) y[i] += 1;", None),
        (f"{LOCAL} int k = 0; while (k < m[3]) k++; while (k--) y[i] += 1;", None),
        (f"{LOCAL} int k = 0; while (k < m[3]) k++; y[i] += k;", N),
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
        ("y[j * 1024 + i] = x[j * 1024 + i];", (64, 64), 2 * 64 * 64),
        ("y[i * 1024 + j] = x[i * 1024 + j] * x[i * 1024 + j];", (64, 64), 2 * 64 * 64),
        (
            "for (int k = 0; k < 9; k++) y[j * n + i] = x[(j + k / 3) * 1024 + i + k % 3];",
            (60, 60),
            60**2 + 62**2,
        ),
        ("for (int k = 0; k < 9; k++) y[i] += x[i / 64 * 1024 + i % 64];", 4096, 3 * 4096),
        ("for (int k = 0; k < 64; k++) y[j * n + i] = x[j * 1024 + k];", (64, 64), 2 * 64 * 64),
        ("for (int k = 0; k <= j; k++) y[j * n + i] = x[j * 1024 + k];", (64, 64), 4096 + 32 * 65),
        ("y[i] = x[4 * i] + x[4 * i + 1] + x[4 * i + 4];", N, 3 * N + 1),
    ],
)
def test_bytes_are_the_compulsory_traffic(body, size, elements):
    assert counts(kernel(body, size)).bytes == 4 * elements


def placed(job, kind="gpu", units=4, slowness=10, usual=None, name="k"):
    """The real kernel's counts, under roofs that it is so many times too slow for."""
    roofs = Roofs(1e12, 1e10, 1e11, 1e-9, 5e11, 1e11, usual or {})
    found = Placed(name, kind, kind, units, 1, counts(job), roofs, Resources(0, 0, 1024, 32))
    return found._replace(seconds=slowness * max(found.limits.values()))


def findings(job, kind="gpu", **keywords):
    return explain_kernels([placed(job, kind, **keywords)], names_jobs=False)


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


def loop(body, before="", size=4096):
    text = f"float s = 0; uint h = i; {before}\nfor (int k = 0; k < n; k++)\n{body}\ny[i] = s + h;"
    return kernel(text, size, 64)


def lines_by_cause(job, kind="gpu", **keywords):
    found = causes_of(placed(job, kind, **keywords))
    return {each.cause: each.line and each.line.number for each in found}


TILE = "local float m[2048]; int me = get_local_id(0); m[me] = i; barrier(CLK_LOCAL_MEM_FENCE);"
HASH = loop("h = (h ^ h >> 7) * 2654435761u + k;")


@pytest.mark.parametrize(
    ("cause", "body", "mended"),
    [
        ("invariant", "s += x[k] * exp(x[i]);", "s += x[k] * exp(x[i] + k);"),
        ("invariant", "s += x[i] * exp(-0.1f * k);", "s += x[i] * exp(-0.1f * k * i);"),
        ("invariant", "y[k * 8 + i] = x[i] * x[0];", "s += x[i] * k;"),
        ("global-sum", "y[i] += x[k];", "s += x[k];"),
        ("global-sum", "y[i + 1] = y[i + 1] * x[k];", "y[i + 1] = y[i + 2] * x[k];"),
        ("divergence", "if (i % 8 == 0) s += sin(s);", "if (i / 32 % 8 == 0) s += sin(s);"),
        ("few-items", "if (i < 9) s += sin(s);", "s += sin(s);"),
        ("local-memory", "s += m[me * 32 + k % 32];", "s += m[me * 31 + k % 32];"),
    ],
)
def test_a_fault_in_a_loop_is_named_until_it_is_mended(cause, body, mended):
    assert lines_by_cause(loop(body, TILE))[cause] == 6
    assert cause not in lines_by_cause(loop(mended, TILE))


def test_a_sum_behind_restrict_is_left_to_the_compiler():
    job = loop("y[i] += x[k];")
    source = job.kernel.source.replace("*y", "*restrict y")
    assert "global-sum" not in lines_by_cause(job_of(source, 4096, job.args))


@pytest.mark.parametrize(
    ("cause", "kind", "body"),
    [
        ("chain", "chain", "s = s * 0.5f + 1;"),
        ("special", "functions", "s += sin((float)i * k);"),
        ("special", "double_functions", "s += sin((double)i * k);"),
        ("division", "roots", "s += k / x[i];"),
        ("division", "divisions", "h += i / (k + 1);"),
        ("barriers", "barriers", "barrier(CLK_LOCAL_MEM_FENCE);"),
        ("local-memory", "local_accesses", "s += m[k];"),
        ("private-memory", "private_accesses", "h += p[(i + k) % 4]++;"),
        ("atomics", "atomics", "atomic_inc((global int *)y + i);"),
        ("accesses", "global_accesses", "s += x[i + k];"),
    ],
)
def test_a_kind_of_operation_is_a_cause_only_if_it_takes_much_of_the_time(cause, kind, body):
    slow = placed(loop(body, f"{TILE} int p[4] = {{0}};"), slowness=100)

    def causes(part):
        rate = 4096 * N / (part * slow.seconds)
        own = slow._replace(roofs=slow.roofs._replace(usual={kind: rate}))
        return {each.cause: each.line.number for each in causes_of(own)}

    assert causes(0.5)[cause] == 6
    assert cause not in causes(0.02)


@pytest.mark.parametrize(("rounds", "chain"), [(5, 0), (100, 100 * 2 * 0.25)])
def test_a_chain_without_a_loop_counts_if_it_is_long(rounds, chain):
    found = counts(kernel(f"uint h = i; {'h ^= h >> 3;' * rounds} y[i] = h;"))
    assert sum(found.by_line("chain").values()) == chain * N


def test_rereading_is_named_however_slow_the_kernel_is():
    assert "reread" in lines_by_cause(kernel(PRODUCT, **SQUARE), "cpu", slowness=10_000)


@pytest.mark.parametrize(
    ("body", "must_change"),
    [
        ("y[i] = x[i];", False),
        ("y[get_group_id(0)] = x[i];", True),
        (f"{LOCAL} y[i] = m[0];", True),
    ],
)
def test_another_group_size_is_advised_with_a_warning_if_the_answer_may_change(body, must_change):
    (finding,) = findings(kernel(body, local_size=1))
    assert finding.cause == "group-size"
    assert ("the kernel must change too" in finding.text) == must_change


def test_a_cpu_that_prefers_large_groups_wastes_no_lanes_on_smaller_ones():
    found = placed(kernel("y[i] = x[i];", local_size=64), "cpu")
    assert causes_of(found._replace(resources=Resources(0, 0, 1024, 128))) == []


@pytest.mark.parametrize(
    ("job", "bound", "operations"),
    [(HASH, "integer", 4), (loop("s = sin(s);"), "special", 1), (loop("s += k;"), "compute", 1)],
)
def test_each_kind_of_arithmetic_has_its_roof(job, bound, operations):
    row = Roofline([placed(job)]).table.iloc[0]
    assert row.bound == bound
    assert row[bound.replace("compute", "flops")] == pytest.approx(operations * N * 4096, rel=0.01)


def test_only_a_short_kernel_is_called_too_short():
    assert "too short" in repr(findings(kernel("", local_size=32), slowness=2))
    assert "too short" not in repr(findings(kernel("", local_size=32), slowness=1e6))


LINES = """local float m[128]; int me = get_local_id(0);
m[2 * me] = x[16 * i];
barrier(CLK_LOCAL_MEM_FENCE);
for (int k = 0; k < 3; k++)
    y[i] += sqrt(m[0]) * (i ^ k); // <b>$&
if (i < 5) atomic_inc((global int *)y);
if (m[1]) y[i] *= 2;"""


def test_each_line_has_its_counts():
    lines = Roofline([placed(kernel(LINES, local_size=64))]).lines.set_index("line")
    counted = lines.drop(columns=["job", "device", "file", "text"]).fillna(-1)
    assert {line: row[row != 0].to_dict() for line, row in counted.iterrows()} == {
        5: {"indexing": 2 * N, "global": N, "global_stride": 64, "local": N, "local_stride": 8},
        6: {"barriers": N, "global_stride": -1, "local_stride": -1},
        7: {"indexing": 3 * N, "global_stride": -1, "local_stride": -1},
        8: {
            "flops": 9 * N,
            "integer": 3 * N,
            "special": 3 * N,
            "global": 6 * N,
            "global_stride": 4,
            "local": 3 * N,
        },
        9: {"atomics": 5, "local_stride": -1},
        10: {"flops": -1, "global": -1, "global_stride": 4, "local": N},
    }
    assert lines.text[6] == "barrier(CLK_LOCAL_MEM_FENCE);"


def test_lines_show_as_annotated_source():
    job = kernel(LINES, local_size=64)
    lines = Roofline([placed(job, kind, name="<k>") for kind in ("cpu", "gpu")]).lines
    title, head, *rows = repr(lines).splitlines()
    assert (title, len(rows)) == ("<k> on cpu and gpu, in <source>", 6)
    assert rows[1].split() == ["256", "6", "barrier(CLK_LOCAL_MEM_FENCE);"]
    assert rows[1].index("256") + 3 == head.index("barriers") + len("barriers")
    markup = lines._repr_html_()
    assert "// &lt;b&gt;$&amp;" in markup
    assert "<k>" not in markup


def test_the_chart_puts_each_kernel_under_its_own_roof_and_no_label_on_another():
    jobs = {"hash": HASH, "doubles": loop("d = d * d + k;", "double d = i;")}
    jobs |= {f"float {number}": loop("s = s * s + k;") for number in range(5)}
    figure = Roofline([placed(job, name=name) for name, job in jobs.items()]).figure()
    (ax,) = figure.axes
    tops = [
        line.get_ydata()[1]
        for line in ax.lines
        if len(set(line.get_xdata())) == 1 and len(line.get_xdata()) == 2
    ]
    assert tops[:3] == pytest.approx([500, 10, 1000], rel=0.01)
    figure.draw_without_rendering()
    boxes = [
        each.get_bbox_patch().get_window_extent() for each in ax.texts if each.get_bbox_patch()
    ]
    assert len(boxes) == len(jobs)
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))


def test_every_probe_kernel_gives_a_rate(pair):
    body = """{ h += i / (k + 1) + p[h % 4]++ + atomic_inc((global int *)y + i);
        s = sin(s) / m[me] + cos((double)x[k]); barrier(CLK_LOCAL_MEM_FENCE); }"""
    for each in lab.roofline(loop(body, f"{TILE} int p[4] = {{0}};", 64), pair)._placed:
        rates = [each.roofs.integer, each.roofs.special, *each.roofs.usual.values()]
        assert len(rates) == 12
        assert all(0 < rate < np.inf for rate in rates)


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
