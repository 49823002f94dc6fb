from contextlib import nullcontext

import numpy as np
import pytest
from jobs import job_of, moved

import lab

HALVES = {"devices": "cpu/2", "share": 0.5}


def test_changes_are_found_by_bits(pair):
    source = """kernel void k(global float *x) {
        size_t i = get_global_id(0);
        if (i % 4 == 0) x[i] = -0.0f;
        if (i % 4 == 1) x[i] = as_float(0x7fc00123);
    }"""
    x = np.tile(np.array([0, np.nan, np.nan, -0.0], np.float32), 64)
    lab.run(job_of(source, x.size, [x]), devices=pair, chunks=5)
    assert x.view(np.uint32).tolist() == [0x80000000, 0x7FC00123, 0x7FC00000, 0x80000000] * 64


@pytest.mark.parametrize("transfer", ["auto", "copy"])
def test_one_device_pays_for_no_merge(transfer):
    x = np.arange(1000, dtype=np.int32)
    source = "kernel void k(global int *x, global int *at) { x[at[get_global_id(0)]] *= 2; }"
    job = job_of(source, 1000, [x, x.copy()])
    alone = lab.run(job, devices="cpu", chunks=4, transfer=transfer)
    together = lab.run(job, **HALVES, transfer=transfer)
    assert np.array_equal(x, 4 * np.arange(1000))
    assert "merge" not in set(alone.spans.kind)
    assert moved(alone, "download") == (x.nbytes if transfer == "copy" else 0)
    assert (together.breakdown()["merge"] > 0).all()


@pytest.mark.parametrize(
    ("how", "start", "end"),
    [("sum", 7, 7 - 128), ("min", 5, -128), ("max", 5, 127), ("max", 999, 999)],
)
def test_atomics_combine_and_the_start_counts_once(pair, how, start, end):
    call = "atomic_add" if how == "sum" else f"atomic_{how}"
    source = f"kernel void k(global int *x) {{ {call}(x, (int)get_global_id(0) - 128); }}"
    x = np.array([start, 42], np.int32)
    lab.run(job_of(source, 256, [lab.Out(x, merge=how)]), devices=pair, chunks=6)
    assert x.tolist() == [end, 42]


def test_a_float_sum_made_by_compare_and_swap_merges():
    source = """kernel void k(global float *sum) {
        int seen = as_int(*sum), old;
        do { old = seen;
             seen = atomic_cmpxchg((global int *)sum, old, as_int(as_float(old) + 0.5f)); }
        while (seen != old);
    }"""
    total = np.array([10], np.float32)
    lab.run(job_of(source, 100, [lab.InOut(total, merge="sum")]), **HALVES)
    assert total[0] == 60


def test_a_conflict_names_the_argument_and_leaves_every_merged_array_alone(pair):
    source = """kernel void k(global int *fine, global int *last, int n)
        { fine[get_global_id(0)] = 1;
          if (get_local_id(0) == 0) last[n - 1] = get_group_id(0) + 1; }"""
    fine, last = np.zeros(64, np.int32), np.zeros(2**21, np.int32)
    with pytest.raises(lab.SplitError, match=r"last\[2097151\].*merge="):
        lab.run(job_of(source, 64, [fine, last, last.size], local_size=32), devices=pair, share=0.5)
    assert not fine.any()
    assert not last.any()


def test_equal_values_are_a_conflict_only_with_atomics():
    source = """kernel void flag(global int *x) { *x = 1; }
                kernel void count(global int *x) { atomic_inc(x); x[1] = 1; }"""
    x = np.zeros(2, np.int32)
    lab.run(lab.Job(lab.Kernel(source, "flag"), 64, [x]), **HALVES)
    with pytest.raises(lab.SplitError, match="merge='sum'"):
        lab.run(lab.Job(lab.Kernel(source, "count"), 64, [x]), **HALVES)
    assert x[0] == 1


def test_devices_may_change_different_fields_of_one_struct():
    source = """typedef struct { char a; float b; } pair;
        kernel void k(global pair *x) { if (get_global_id(0)) x->a = 3; else x->b = 4; }"""
    x = np.zeros(1, np.dtype([("a", "i1"), ("b", "f4")], align=True))
    lab.run(job_of(source, 2, [x]), **HALVES)
    assert x[0].item() == (3, 4)


def test_tickets_are_refused_on_two_devices_and_right_on_one():
    source = """kernel void compact(global int *kept, global int *count)
        { int i = get_global_id(0); if (i % 2) kept[atomic_inc(count)] = i; }"""
    kept, count = np.zeros(32, np.int32), np.zeros(1, np.int32)
    job = job_of(source, 64, [kept, lab.InOut(count, merge="sum")])
    with pytest.raises(lab.SplitError, match=r"'count'.*one device"):
        lab.run(job, devices="cpu/2")
    assert count[0] == 0
    lab.run(job, devices="cpu", chunks=4)
    assert sorted(kept) == list(range(1, 64, 2))


@pytest.mark.parametrize(
    ("before", "body", "tickets"),
    [
        ("", "atomic_inc(g);", False),
        ("", "if (g[1] > (2)) atomic_add(&g[g[1]], 1); else atom_dec(g);", False),
        ("", "for (int i = 0; i < 2; i++) (void)atomic_inc(g);", False),
        ("", "switch (*g) { case 1: atomic_inc(g); }", False),
        ("", "// x = atomic_inc(g);\n", False),
        ("", "local int n; int slot = atomic_inc(&n); atomic_add(g, slot);", False),
        ("#define BUMP(p) atomic_inc(p)\n", "BUMP(g);", False),
        ("int unused(global int *g) { return atomic_inc(g); }", "atomic_inc(g);", False),
        ("", "int unused = atomic_inc(g);", False),
        ("", "local int a[(4)], n[1]; g[1] = atomic_inc((volatile __local int *)n);", False),
        ("#define L __local\n#define UP(p) atom_inc(p)\n", "L int n[1]; *g = UP(n);", False),
        ("int add(global int *p) { return (atomic_inc(p)); }", "add(g);", False),
        ("", "\n#ifdef DEBUG\n g[1] = atomic_inc(g);\n#else\n atomic_inc(g);\n#endif\n", False),
        ("#define DEBUG\n", "\n#if defined(DEBUG)\n g[1] = atomic_inc(g);\n#endif\n", True),
        ("", "\n#ifdef cl_khr_fp64\n g[1] = atomic_inc(g);\n#endif\n", True),
        ("", "\n#ifndef X\n g[1] = atomic_inc(g);\n#endif\n", True),
        ("", "int slot = atomic_inc(g); g[slot] = 1;", True),
        ("", "if (atomic_inc(g)) g[1] = 1;", True),
        ("void put(global int *p, int i) { *p = i; }", "put(g + 1, atomic_inc(g));", True),
        ("", "g[1] = (int)atomic_inc(g);", True),
        ("", "if (atomic_dec(g) == 1) g[1] = 0;", True),
        ("", "g[1] = g[2] ? 0 : atomic_inc(g);", True),
        ("typedef local int counter;", "counter n; *g = atomic_inc(&n);", False),
        ("", "g[1] ? atomic_inc(g) : atomic_dec(g);", False),
        ("", "if (atomic_min(g + get_global_id(0) % 8, 1) > 1) g[9] = 1;", True),
        ("", "g[1] = atomic_xchg(g, 1);", True),
        ("", "if (!atomic_cmpxchg(g, 0, 1)) g[1] = get_global_id(0);", True),
        ("", "while (atomic_cmpxchg(g, 0, 1)); g[1]++; atomic_xchg(g, 0);", True),
        ("", "atomic_inc(g); while (atomic_add(g, 0) < 8);", True),
        ("", "atomic_inc(g); while (*(volatile global int *)g < 8);", True),
        ("#define BUMP(p) atomic_inc(p)\n", "g[BUMP(g)] = 1;", True),
        ("#define ADD atomic_add\n#define BUMP(p) (ADD(p, 1))\n", "g[1] = BUMP(g);", True),
        ("#define PUSH(p) atomic_inc(p) + 1\n", "g[1] = PUSH(g);", True),
        ("int next(global int *p) { return atomic_inc(p); }", "g[next(g)] = 1;", True),
    ],
)
def test_a_used_ticket_is_told_from_a_count(before, body, tickets):
    source = f"{before} kernel void k(global int *g) {{ {body} }}"
    job = job_of(source, 8, [lab.InOut(np.zeros(64, np.int32), merge="sum")])
    with pytest.raises(lab.SplitError, match="as tickets") if tickets else nullcontext():
        lab.run(job, **HALVES)


@pytest.mark.parametrize(
    ("before", "body"),
    [
        ("#define ATOMIC(op) atomic_##op\n", "ATOMIC(inc)(g);"),
        ("#define UP(s) atomic_inc(s)\n", "local int s[1]; UP(g);"),
        ("", "__sync_fetch_and_add(g, 1);"),
        ("", "global int *alias = g; atomic_inc(alias);"),
        ("typedef global int *ints; void near(local int *p) { atomic_inc(p); }"
         "void far(ints p) { atomic_inc(p); }", "local int s[1]; near(s); far(g);"),
    ],
)  # fmt: skip
def test_a_count_is_summed_however_the_atomic_is_spelled(before, body):
    count = np.array([5], np.int32)
    lab.run(job_of(f"{before} kernel void k(global int *g) {{ {body} }}", 64, [count]), **HALVES)
    assert count[0] == 69


def test_a_flag_beside_a_counter_is_no_conflict():
    source = "kernel void k(global int *flag, global int *count) { *flag = 1; atomic_inc(count); }"
    flag, count = np.zeros((2, 1), np.int32)
    lab.run(job_of(source, 64, [flag, lab.InOut(count, merge="sum")]), **HALVES)
    assert (flag[0], count[0]) == (1, 64)


@pytest.mark.parametrize("how", ["max", "and", "or", "xor"])
def test_the_merge_that_an_atomic_needs_is_inferred_named_and_right(how):
    source = f"kernel void k(global uint *x) {{ atomic_{how}(x, 0x305 + 3 * get_global_id(0)); }}"
    x = np.array([0x137], np.uint32)
    fold = np.maximum if how == "max" else getattr(np, f"bitwise_{how}")
    expected = fold.reduce([x[0], *range(0x305, 0x305 + 3 * 14, 3)])
    with pytest.raises(lab.SplitError, match=f"merge='{how}'"):
        lab.run(job_of(source, 14, [lab.InOut(x, merge="sum")]), **HALVES)
    for arg in (x, lab.InOut(x, merge=how)):
        x[0] = 0x137
        lab.run(job_of(source, 14, [arg]), **HALVES)
        assert x[0] == expected


@pytest.mark.parametrize("variable", ["global int calls;", "int calls = 0;", "static int calls;"])
def test_a_program_scope_variable_is_refused(variable):
    source = variable + "kernel void k(global int *x) { x[atomic_inc(&calls)] = 1; }"
    job = lab.Job(lab.Kernel(source, options="-cl-std=CL3.0"), 8, [np.zeros(8, np.int32)])
    with pytest.raises(lab.SplitError, match="variable 'calls'"):
        lab.run(job, **HALVES)


def test_interleaved_changes_merge_across_many_blocks(pair):
    x = np.arange(2**22, dtype=np.int32)
    source = "kernel void k(global int *x) { x[(get_global_id(0) * 4099) % (1 << 22)] += 1; }"
    lab.run(job_of(source, x.size, [x]), devices=pair, share=0.5)
    assert np.array_equal(x, np.arange(x.size) + 1)


def test_an_atomic_under_a_macro_of_the_driver_s_is_seen(pair):
    source = "kernel void k(global int *m) {\n#ifdef INT_MAX\n atomic_inc(m);\n#endif\n}"
    count = np.zeros(1, np.int32)
    lab.run(job_of(source, 1024, [count]), devices=pair, share=0.5)
    assert count[0] == 1024


@pytest.mark.parametrize("second", ["r + 1", "alias"])
@pytest.mark.parametrize("merge", ["min", "max", None])
def test_atomics_of_two_kinds_on_one_array_are_refused(second, merge):
    source = f"""kernel void k(global int *r) {{
        int v = 5 + get_global_id(0); global int *alias = r + 1;
        atomic_min(r, v); atomic_max({second}, v); }}"""
    r = np.array([999, 0], np.int32)
    with pytest.raises(lab.SplitError, match="several kinds"):
        lab.run(job_of(source, 64, [lab.InOut(r, merge=merge)]), **HALVES)
    assert r.tolist() == [999, 0]


def test_an_inferred_merge_follows_the_type_of_the_atomic(pair):
    source = """kernel void k(global int *x) {
        atomic_max((global uint *)x, get_global_id(0) == 3 ? 0x80000001 : 7); }"""
    x = np.zeros(1, np.int32)
    lab.run(job_of(source, 64, [x]), devices=pair, share=0.5)
    assert x.view(np.uint32)[0] == 0x80000001


def test_a_ticket_from_a_group_s_own_counter_can_be_split(pair):
    source = """kernel void k(global int *slots, global int *counts) {
        slots[get_global_id(0)] = atomic_inc(counts + get_group_id(0)); }"""
    slots, counts = np.zeros((4, 16), np.int32), np.zeros(4, np.int32)
    lab.run(job_of(source, 64, [slots, counts], local_size=16), devices=pair, share=0.5)
    assert (np.sort(slots) == np.arange(16)).all()
    assert (counts == 16).all()


def test_the_atomics_of_version_2_are_understood():
    source = """kernel void k(global atomic_uint *most, global atomic_int *next, global int *out) {
        atomic_fetch_max_explicit(most, get_global_id(0), memory_order_relaxed);
        if (out) out[atomic_fetch_add_explicit(next, 1, memory_order_relaxed)] = 1; }"""
    arrays = np.zeros(1, np.uint32), np.zeros(1, np.int32), np.zeros(64, np.int32)
    job = lab.Job(lab.Kernel(source, options="-cl-std=CL3.0"), 64, arrays)
    assert job.accesses.moves["most"] == "whole, merged by max"
    with pytest.raises(lab.SplitError, match="copy of 'next'"):
        lab.run(job, **HALVES)
