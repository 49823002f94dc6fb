"""The lab's variants are right by construction: on any launch that their conditions allow."""

import random
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pyopencl as cl
import pytest
from conftest import present

import lab
from lab.compiler.programs import build
from lab.compiler.variants.changes import rewritten
from lab.compiler.variants.draft import Changes, Impossible, Items, KernelText, Steady
from lab.engine.run import prepare
from lab.records.variants import Call

WIDTH, HEIGHT, ROOM = 24, 12, 2048
X, Y = "get_global_id(0)", "get_global_id(1)"
IDS = [
    (X, Y),
    ("get_group_id(0) * get_local_size(0) + get_local_id(0)", Y),
    (X, "get_group_id(1) * get_local_size(1) + get_local_id( 1 )"),
    ("column()", Y),
    ("COLUMN", "max(get_global_id(1), (size_t)0)"),
]
STATEMENTS = [
    "for (int k = 0; k < n; k++) { out[i] += in[i] + k; }",
    "for (int k = 0; k < 3; k++)\n        for (int j = 0; j < n; j++) v += table[j + k] * j;",
    "out[i] = v; v += in[i];",
    "v += get_local_id(0) * 3 + get_local_size(1) + get_num_groups(0);",
    "v += get_global_size(0) - get_global_size(1) * get_group_id(1);",
    "if (x % 5 == n) return;",
    "n += 2; table += 1; v ^= table[n];",
    "atomic_add(&total[0], in[i] & 7);",
    "v /= step; v += step;",
    "BARRIER",
]
BARRIERS = [
    "tile[me] = v; barrier(CLK_LOCAL_MEM_FENCE); v += tile[0];",
    "out[i] = v; barrier(CLK_GLOBAL_MEM_FENCE); v += out[i - get_local_id(0)];"
    " barrier(CLK_GLOBAL_MEM_FENCE);",
]
KINDS = {
    "restrict": [True],
    "integers": [True],
    "floats": [True],
    "sizes": [True],
    "aligned": [True],
    "swap": [1],
    "group": [(3, 1), (12, 6), (5, 5), (1, 1)],
    "items": [Items(0, 2, True), Items(0, 4, False), Items(1, 3, True), Items(1, 5, False)],
    "rows": [Items(0, 3, False), Items(1, 2, True)],
    "required": [True],
    "unroll": [(4, 1), (2, 2)],
}


def random_source(draw):
    (x, y), statements = draw.choice(IDS), draw.sample(STATEMENTS, 4)
    if "BARRIER" in statements:
        statements = [e for e in statements if "return" not in e]
    body = "\n    ".join(statements).replace("BARRIER", draw.choice(BARRIERS))
    tile = "local int tile[256]; int me = get_local_id(1) * get_local_size(0) + get_local_id(0);"
    return f"""#define COLUMN get_global_id(0)
size_t column(void) {{ return get_global_id(0); }}
__kernel void k(global int *out, global int* in, global int *table, global int *total,
                int n, const uint step, float scale) {{ // one item
    int x = {x}, y = {y}, i = y * get_global_size(0) + x;
    {tile * ("tile" in body)}
    int v = in[i] * scale;
    {body}
    out[i] += v; /* done */
}}
"""


def call_of(size=(WIDTH, HEIGHT), local=(4, 2), n=3, step=7, scale=2.0, is_aliased=False):
    scalars = np.int32(n), np.uint32(step), np.float32(scale)
    values = {i: each.tobytes() for i, each in enumerate(scalars, 4)}
    return Call(size, local, values, frozenset([(0, 1)] * is_aliased))


CALLS = [
    call_of(),
    call_of(is_aliased=True),
    call_of(n=4, step=2, scale=0.5),
    call_of(size=(48, 30)),
    call_of(local=(8, 3)),
    call_of(size=(20, 10)),
]


@cache
def queue_on(device):
    return (context := cl.Context([device.handle])), cl.CommandQueue(context)


def outcome(queue, kernel, call, sizes, seed):
    arrays = np.random.default_rng(seed).integers(0, 1000, (4, ROOM), np.int32)
    buffers = [cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=e) for e in arrays]
    buffers[1] = buffers[0 if call.overlaps else 1]
    for position, value in (dict(enumerate(buffers)) | call.values).items():
        kernel.set_arg(position, value)
    cl.enqueue_nd_range_kernel(queue, kernel, sizes[0], sizes[1] or None)
    for array, buffer in zip(arrays, buffers, strict=True):
        cl.enqueue_copy(queue, array, buffer)
    return arrays


def text_of(source, args=None, size=(WIDTH, HEIGHT)):
    args = args or [*np.ones((4, ROOM), np.int32), 3, 7, 2.0]
    job = lab.Job(lab.Kernel(source, "k"), size, args)
    return KernelText(job.kernel.assembled, "k", prepare(job, lab.Plan(devices="cpu")).reading)


def variant(text, call, **changes):
    try:
        return rewritten(text, Steady(call, [*call.values], True, True), Changes(**changes))
    except Impossible:
        return None


def random_variants(seed):
    """Each kind that the kernel can take is in one of two variants."""
    draw = random.Random(seed)
    text, call = text_of(random_source(draw)), call_of(is_aliased=seed % 4 == 3)
    kinds = draw.sample(sorted(KINDS), len(KINDS))
    for half in kinds[:5], kinds[5:]:
        changes = {}
        for kind in half:
            more = changes | {kind: draw.choice(KINDS[kind])}
            changes = more if variant(text, call, **more) else changes
        yield text, changes, variant(text, call, **changes)


SEEDS = range(12)


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
@pytest.mark.parametrize("seed", SEEDS)
def test_random_variants_agree_on_fresh_data_wherever_their_conditions_hold(seed, kind):
    # PoCL takes every pointer for a restricted one, and so gets even an aliased original wrong.
    selector = "intel" if seed % 2 and kind == "cpu" else kind
    context, queue = queue_on(lab.devices(present(selector))[0])
    for text, changes, made in random_variants(seed):
        programs = (build(context, each.text, each) for each in (text.source, made.source))
        original, changed = (cl.Kernel(each, "k") for each in programs)
        served = [e for e in CALLS if made.serves(e)]
        assert served
        for number, call in enumerate(served):
            got = outcome(queue, changed, call, made.reshaping.sizes_for(call), number)
            wanted = outcome(queue, original, call, call[:2], number)
            assert np.array_equal(got, wanted), (changes, call, made.source.text)


def test_the_seeds_cover_every_kind_of_change_and_of_kernel():
    found = [each for seed in SEEDS for each in random_variants(seed)]
    assert {kind for _, changes, _ in found for kind in changes} == set(KINDS)
    assert any(made.reshaping.global_size for *_, made in found)
    for word in "barrier", "atomic_add", "column()", "return;":
        assert any(word in text.source.text.partition("__kernel")[2] for text, *_ in found)


JAM_GUARDS = [
    "",
    "if (x % 7 == n) return;",
    "if (y > 9) { out[i] = -1; return; }",
    "if (n > 3) return;",
]
JAM_STATEMENTS = [
    "for (k = 0; k < n; k++) { int w = table[k]; v += w * in[i + k]; }",
    "for (int j = 0; j < 3; j++)\n        if (x > j) v += j; else u -= table[j];",
    "for (int j = 0; j < n; j++) for (int m = 0; m < x % 3; m++) { if (m == j) break; v++; }",
    "k = 0; while (k < n) { u += table[k] + y; k += 2; }",
    "for (k = 0; k < n; k++) { if (v & 1) continue; v += k; }",
    "for (k = 0; k < 4; k++) k += v & 1, u++;",
    "{ int kept = 1, *p = &kept; for (k = 0; k < n; k++) *p += x; v += kept; }",
    "{ int row[2] = {0, 0}; int *p = row; p[1] = x; v += row[1]; }",
    "{ int2 pair = (int2)(1, 2); for (k = 0; k < n; k++) pair.x += i; v += pair.x + pair.y; }",
    "for (k = 0; k < 2; k++) atomic_add(total, 1);",
    "for (k = 0; k < n; k++) out[i] += TWICE(v) + k;",
    "{ int left = table[x], above; above = table[y]; left += x; v += left * above; }",
    "u = 5; bump(&u, x); v += u;",
    "if (x < 21) { for (k = 0; k < n; k++) v += table[k]; }",
    "if (n > 2) for (k = 0; k < n; k++) v ^= in[i] + k;",
    "switch (x % 3) { case 0: v++; break; default: u += 2; }",
]


def jammed_variants(seed, may_unroll):
    draw = random.Random(seed)
    loopless = [each for each in JAM_STATEMENTS if not re.search("for |while ", each)]
    statements = draw.sample(JAM_STATEMENTS if seed % 4 else loopless, 4)
    body = "\n    ".join([draw.choice(JAM_GUARDS), *statements, "out[i] += v + u;"])
    body = f"if (x < 22) {{ {body} }}" if seed % 8 == 4 and "return" not in body else body
    text = text_of(f"""#define TWICE(a) ((a) + (a))
void bump(int *to, int by) {{ *to += by; }}
kernel void k(global int *out, global int *in, global int *table, global int *total,
              int n, const uint step, float scale) {{
    int x = {X};
    int y = {Y};
    int i = y * get_global_size(0) + x, v = in[i] * scale;
    int k, u;
    u = step;
    {body}
}}""")
    names = "restrict", "integers", "sizes", "aligned"
    others = {name: draw.choice([False, True]) for name in names}
    unroll, items = draw.choice([None, (2, 1)]), draw.choice(KINDS["items"])
    unroll = unroll if may_unroll and seed % 4 else None
    others["rows"] = Items(1 - items.dimension, 2, draw.choice([False, True])) if seed % 3 else None
    return text, variant(text, call_of(), items=items, jam=True, unroll=unroll, **others)


def test_items_that_share_their_loops_give_what_they_gave_apart(device):
    (context, queue), seen = queue_on(device), ""
    # With the pragma, PoCL crashes on one of these, which other drivers run rightly.
    found = (jammed_variants(seed, may_unroll=device.driver != "PoCL") for seed in range(20))
    for text, made in (each for each in found if each[1]):
        programs = (build(context, each.text, each) for each in (text.source, made.source))
        original, changed = (cl.Kernel(each, "k") for each in programs)
        for call in filter(made.serves, CALLS[:3]):
            got = outcome(queue, changed, call, made.reshaping.sizes_for(call), 0)
            assert np.array_equal(got, outcome(queue, original, call, call[:2], 0)), made.passage[1]
        seen += text.source.text
    assert all(each in seen for each in JAM_GUARDS + JAM_STATEMENTS)


def test_items_share_a_loop_and_what_it_loads_for_all_of_them():
    body = "float s = 0;\n    for (int j = 0; j < n; j++) {\n        float w = b[j];\n"
    text = small(body + "        s += w * i;\n    }\n    a[i] = s;")
    assert (
        variant(text, SMALL, items=Items(0, 2, True), jam=True)
        .passage[1]
        .endswith("""
    for (int j = 0; j < n; j++) {
        float w = b[j];
        s_0 += w * i_0;
        s_1 += w * i_1;
    }
    a[i_0] = s_0;
    a[i_1] = s_1;
}""")
    )


def test_a_block_of_items_loads_once_for_each_row_and_each_column():
    text = text_of(
        f"""kernel void k(global int *out, global int *in) {{
    int row = in[{Y}];
    int column = in[{X}];
    out[row * 24 + column] = 1;
}}""",
        [*np.ones((2, ROOM), np.int32)],
    )
    block = {"items": Items(0, 2, True), "rows": Items(1, 3, True), "jam": True}
    made = variant(text, Call((WIDTH, HEIGHT), (), {}), **block)
    assert [made.passage[1].count(each) for each in ("in[", "out[")] == [2 + 3, 2 * 3]
    assert made.reshaping.items == (2, 3)


def test_only_arrays_that_are_known_to_be_aligned_are_said_to_be():
    text = small("a[i] = b[i];")
    made = variant(text, SMALL._replace(misaligned=frozenset([0])), aligned=True)
    assert re.findall(r"assume\(\(size_t\)(\w)", made.source.text) == ["b"]
    assert made.serves(SMALL)
    assert not made.serves(SMALL._replace(misaligned=frozenset([1])))


def test_a_kernel_that_counts_on_alignment_is_still_split_and_gets_it(pair):
    source = """kernel void k(global int *out, global const int *in) {
        __builtin_assume((size_t)in % 16 == 0);
        for (int j = 0; j < 4; j++) out[get_global_id(0)] += in[get_global_id(0) * 4 + j];
    }"""
    values, out = np.arange(4097, dtype=np.int32)[1:], np.zeros(1024, np.int32)
    job = lab.Job(lab.Kernel(source), out.size, [out, values])
    binding = prepare(job, lab.Plan(devices=pair))
    assert binding.parameters[1].alignment >= 16
    assert not binding.usages[1].writes
    lab.run(job, devices=pair, share=0.5)
    assert np.array_equal(out, values.reshape(-1, 4).sum(1))


def test_a_limit_on_nvidia_s_registers_does_not_stop_other_drivers(pair):
    made = variant(small("a[i] = b[i];"), SMALL, registers=128)
    assert "// Build it with -cl-nv-maxrregcount=128." in made.source.text
    a, b = np.zeros(64, np.float32), np.arange(64, dtype=np.float32)
    lab.run(lab.Job(lab.Kernel.of(made.source, "k"), 64, [a, b, 8], 8), devices=pair, share=0.5)
    assert np.array_equal(a, b)


def test_a_kernel_with_a_prototype_still_builds_with_restrict(device):
    text = small("a[i] = b[i];", before="kernel void k(global float *, global float *, int);\n")
    made = variant(text, SMALL, restrict=True)
    assert build(queue_on(device)[0], made.source.text, made.source).num_kernels == 1


@pytest.mark.parametrize(
    "body",
    [
        "for (int j = 0; j < i; j++) a[i] += b[j];",
        "a[i] = 1; if (b[i] > 0) return; for (int j = 0; j < n; j++) a[i] += b[j];",
        "a += i; for (int j = 0; j < n; j++) *a += b[j];",
        "for (int j = 0; j < n; j++) OWN += b[j];",
        "{ int n = 3; if (i > 9) return; for (int j = 0; j < n; j++) a[i] += b[j]; }",
    ],
)
def test_items_do_not_share_loops_where_that_could_be_wrong(body):
    text, items = small(body, before="#define OWN a[i]\n"), Items(0, 2, True)
    assert variant(text, SMALL, items=items)
    assert not variant(text, SMALL, items=items, jam=True)


def small(body, head="global float *a, global float *b, int n", before=""):
    source = f"{before}kernel void k({head})\n{{\n    int i = {X};\n    {body}\n}}\n"
    return text_of(source, [np.ones(64, np.float32), np.ones(64, np.float32), 8], (32,))


SMALL = Call((32,), (8,), {2: np.int32(8).tobytes()})


@pytest.mark.parametrize(
    "body",
    [
        "local float t[8]; t[i % 8] = b[i]; barrier(CLK_LOCAL_MEM_FENCE); a[i] = t[0];",
        "a[i] = b[i]; mem_fence(CLK_GLOBAL_MEM_FENCE); a[i + 32] = a[i];",
        "a[atomic_inc((global int *)b) & 31] = i;",
        "a[i] = b[i] * get_local_size(n - 8);",
    ],
)
def test_work_items_that_work_together_keep_their_groups(body):
    text = small(body)
    assert not variant(text, SMALL, group=(16,))
    assert not variant(text, SMALL, items=Items(0, 2, True))


def test_a_kernel_that_assumes_its_group_s_size_still_finds_that_size():
    text = small("a[get_group_id(0) * 8 + get_local_id(0)] = b[i];")
    made = variant(text, SMALL, group=(16,))
    assert "a[(get_global_id(0) / 8) * 8 + (get_global_id(0) % 8)]" in made.source.text
    assert not made.conditions.hold_for(SMALL._replace(local_size=(4,)))
    assert not variant(text, SMALL._replace(local_size=()), group=(16,))


def test_restrict_is_not_put_on_an_array_that_carries_data_between_work_items():
    text = small("a[i] = b[i]; barrier(CLK_GLOBAL_MEM_FENCE); a[i + 32] = a[i ^ 1];")
    made = variant(text, SMALL, restrict=True)
    assert "k(global float *a, const global float *restrict b, int n)" in made.source.text
    assert made.conditions.apart == ((0, 1),)
    assert not variant(text, SMALL._replace(overlaps=frozenset([(0, 1)])), restrict=True)


def test_a_launch_with_an_offset_keeps_its_dimensions():
    text, shifted = small("a[i] = b[i];"), SMALL._replace(offset=(4,))
    assert not variant(text, shifted, items=Items(0, 2, True))
    assert variant(text, shifted, group=(16,)).conditions.hold_for(shifted)
    assert not variant(text, SMALL, items=Items(0, 2, True)).conditions.hold_for(shifted)


def test_changes_that_cost_accuracy_touch_only_floats():
    made = variant(small("a[i] = sin(b[i]) * 0.5 + 1e-3 + 2.f;"), SMALL, single=True, native=True)
    assert "native_sin(b[i]) * 0.5f + 1e-3f + 2.f;" in made.source.text
    assert not variant(small("a[i] = sin((double)b[i]);"), SMALL, native=True)
    made = variant(small("a[i] = b[i] * HALF;", before="#define HALF 0.1\n"), SMALL, single=True)
    assert made.source.options == ("-cl-single-precision-constant",)


def test_comments_branches_and_text_that_is_not_ascii_stay_where_they_were():
    before = "// größer\n#ifdef cl_nv_no_such\nkernel void k(int other) {}\n#else\n"
    text = text_of(
        before + "kernel void k(global float *a, /* µ */ global float *b, int n) {\n"
        "\t// for (;;)\n\tfor (int j = 0; j < n; j++) a[get_global_id(0)] += b[j];\n}\n#endif\n",
        [np.ones(64, np.float32), np.ones(64, np.float32), 8],
        (32,),
    )
    made = variant(text, SMALL, restrict=True, integers=True, unroll=(4, 1))
    assert made.source.files[0][1].partition("n = 8.\n")[2] == (
        "kernel void k(global float *restrict a, /* µ */ const global float *restrict b, int n) {\n"
        "\tn = 8;\n\t// for (;;)\n\t#pragma unroll 4\n"
        "\tfor (int j = 0; j < n; j++) a[get_global_id(0)] += b[j];\n}\n#endif\n"
    )
    assert replace(made.source, text=text.source.text).digest == text.source.digest


def test_an_indented_kernel_stays_indented():
    text = text_of(
        "\n    kernel void k(global float *a, global float *b, int n) {\n"
        "      int i = get_global_id(0); for (int j = 0; j < n; j++) a[i] += b[j];\n    }\n",
        [np.ones(64, np.float32), np.ones(64, np.float32), 8],
        (32,),
    )
    made = variant(text, SMALL, integers=True, unroll=(4, 1), items=Items(0, 2, True))
    lines = [each for each in made.source.files[0][1].splitlines() if each]
    assert "      #pragma unroll 4" in lines
    assert {len(each) - len(each.lstrip()) for each in lines} == {4, 6, 8}
