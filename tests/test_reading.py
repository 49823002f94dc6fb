"""Reading hard kernels: the budget, and what must not be believed."""

import threading

import numpy as np
import pytest
from jobs import job_of, plain_launch

import lab
from lab.compiler import budget, clang, linear
from lab.devices import guard
from lab.records.errors import Stopped

pytestmark = pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")
APART = {"devices": "cpu/2", "context": "separate", "share": 0.25, "transfer": "copy"}


def recurrence(lines, ending):
    body = "".join(f"c = min(a + cost[i + {n}], b + 1); a = b; b = c;\n" for n in range(lines))
    return f"""kernel void k(global int *out, global const uchar *cost, global int *easy) {{
        int i = get_global_id(0), a = cost[i], b = i % 7, c;
        {body} {ending}
        easy[i] = 1;
    }}"""


def arrays():
    cost = np.random.default_rng(0).integers(0, 9, 2048, np.uint8)
    return [np.zeros(1024, np.int32), cost, np.zeros(1024, np.int32)]


@pytest.fixture
def steps(monkeypatch):
    """The calls that work out a bound."""
    calls, real = [], linear.Region.box
    monkeypatch.setattr(linear.Region, "box", lambda *args: calls.append(0) or real(*args))
    return calls


def test_a_condition_that_bounds_no_index_is_not_followed(steps):
    counts = []
    for lines in (20, 60):
        table = job_of(recurrence(lines, "if (b > 5) out[i] = b;"), 1024, arrays(), axis=0).accesses
        assert set(table.moves) == {"in slices"}
        counts.append(len(steps))
    assert counts[1] - counts[0] < 4 * counts[0]


@pytest.mark.parametrize("allowed", [0, 300, 3000, budget.STEPS])
def test_whatever_the_budget_the_answer_is_right(monkeypatch, allowed):
    monkeypatch.setattr(budget, "STEPS", allowed)
    source = recurrence(30, f"if (b < 99) out[i + b - min(b, 999)] = b + {allowed};")
    expected = plain_launch(source, (1024,), (16,), args := arrays(), lab.devices("cpu")[0])
    job = job_of(source, 1024, args, local_size=16)
    lab.run(job, **APART)
    assert all(map(np.array_equal, args, expected))
    if not allowed:
        assert job.accesses.pattern["easy"] == "anywhere"


def test_reading_can_be_stopped_and_holds_up_no_other_kernel(monkeypatch):
    reached, go, stop, errors = threading.Event(), threading.Event(), threading.Event(), []

    def checkpoint():
        if threading.current_thread() is reader:
            reached.set()
            assert go.wait(60)
        guard.checkpoint()

    def read():
        with guard.stopped_by(stop), pytest.raises(Stopped) as error:
            lab.run(job_of(recurrence(25, "out[b] = 1;"), 1024, arrays()), devices="cpu")
        errors.append(error.value)

    monkeypatch.setattr(budget, "checkpoint", checkpoint)
    (reader := threading.Thread(target=read)).start()
    assert reached.wait(60)
    lab.run(job_of(recurrence(1, ""), 1024, other := arrays()), devices="cpu")
    stop.set()
    go.set()
    reader.join()
    assert other[2].all()
    assert errors[0].written == []


def test_a_timeout_ends_the_wait_for_a_build_and_its_reading():
    job = job_of(recurrence(26, "out[b] = 2;"), 1024, arrays())
    with pytest.raises(lab.RunTimeout, match="before its kernel was built and read"):
        lab.run(job, devices="cpu", timeout=1e-3)


@pytest.mark.parametrize(
    ("loop", "limit"),
    [
        ("uchar v = 0; v != limit; v++", 256),
        ("char v = 0; v != limit; v++", 200),
        ("ushort v = 3; v != limit; v--", -2),
        ("uint v = 10; v != (long)limit; v--", -1),
    ],
)
def test_a_limit_that_a_counter_never_equals_bounds_no_loop(loop, limit):
    source = f"""kernel void k(global int *out, global const int *x, int limit) {{
        int i = get_global_id(0), sum = 0, taken = 0;
        for ({loop}) {{ sum += x[i + taken]; if (++taken == 500) break; }}
        out[i] = sum;
    }}"""
    out, x = np.zeros(256, np.int32), np.random.default_rng(limit % 97).integers(1, 99, 999, "i4")
    lab.run(job_of(source, 256, [out, x, limit], local_size=16), **APART)
    assert out.tolist() == [x[i : i + 500].sum() for i in range(256)]


@pytest.mark.parametrize("merge", [None, "sum"])
@pytest.mark.parametrize(("limit", "size"), [(62, 128), (61, 128), (63, 67), (999, 66)])
def test_atomics_on_words_among_bytes_are_merged_by_the_word(limit, size, merge):
    source = """kernel void k(global uchar *heap, global const int *places, int limit) {
        int at = places[get_global_id(0)];
        if (at > 0 && at < limit) atomic_add((global int *)(heap + at), 100);
    }"""
    heap, places = np.zeros(size, np.uint8), np.arange(1024, dtype=np.int32) % 16 * 4
    args = [lab.InOut(heap, merge=merge) if merge else heap, places, limit]
    lab.run(job_of(source, 1024, args, local_size=16), **APART)
    assert heap[:64].view(np.int32).tolist() == [0] + [6400] * 15


SHIFTED = """kernel void k(global int *out, global const int *x, int by)
    { int i = get_global_id(0); out[i] = x[i + by]; }"""


@pytest.mark.parametrize("by", [1, -1, 200_000, -200_000])
@pytest.mark.parametrize("kind", [np.asarray, lab.Buffer])
def test_a_read_slightly_outside_an_array_finds_zeros(device, by, kind):
    out, x = np.ones(64, np.int32), np.arange(1, 65, dtype=np.int32)
    job = job_of(SHIFTED, 64, [out, kind(x), by])
    lab.verify(job, devices=device)
    assert "reads" in " ".join(lab.run(job, devices=device).notes)
    assert out.tolist() == [i + by + 1 if 0 <= i + by < 64 else 0 for i in range(64)]


@pytest.mark.parametrize(
    ("x", "by"), [(np.zeros(64, "i4"), 2**28), (np.zeros(64, "i4"), -(2**28)), (None, 0)]
)
def test_a_read_far_outside_an_array_is_refused(x, by):
    for call in (lab.run, lab.verify):
        with pytest.raises(lab.LabError, match=r"(?s)would read .* of 'x'.*x\[i \+ by\]"):
            call(job_of(SHIFTED, 64, [np.zeros(64, np.int32), x, by]), devices="cpu")


@pytest.mark.parametrize("plan", [{}, {"chunks": 2}, {"policy": "guided"}])
@pytest.mark.parametrize("wait", ["atomic_add(arrived, 0)", "*arrived"])
def test_work_groups_that_wait_for_each_other_are_launched_together(plan, wait):
    source = f"""kernel void k(volatile global int *arrived, global int *out) {{
        atomic_inc(arrived);
        for (int tries = 0; tries < 1000 && {wait} < get_num_groups(0); tries++);
        out[get_global_id(0)] = 1;
    }}"""
    job = job_of(source, 64, [np.zeros(1, np.int32), np.zeros(64, np.int32)], local_size=1)
    for work in (job, lab.Chain([job])):
        assert (lab.run(work, devices="cpu", **plan).spans.kind == "kernel").sum() == 1


def test_a_kernel_that_calls_another_is_read_as_an_older_clang_writes_it():
    ir = """define spir_kernel void @clear(ptr %x) {
  store i32 7, ptr %x
  ret void
}
define spir_kernel void @both(ptr %a) {
  call spir_kernel void @clear(ptr %a)
  ret void
}"""
    assert "store i32 7, ptr %a" in clang.inlined(ir, "both")


def test_broken_ir_is_unreadable_and_does_not_end_the_process():
    with pytest.raises(clang.Unreadable, match="llvmlite cannot read"):
        clang.inlined("define void @k() {\n %a = add i32 %a, 1\n ret void\n}", "k")
