"""lab.tune. Its kernels waste a hundred times their work, so that no noise can change a verdict."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import lab
from lab.analysis.findings.inside import Cause
from lab.analysis.verdict import Speedup
from lab.experiments.tuning import moves, programs, remedies
from lab.experiments.tuning.kernels import Use, forms_of
from lab.records.variants import Call

WASTEFUL = """// Adds, the long way round.
kernel void add(global uint *x, global const uint *y, uint weight, int step)
{
    uint i = get_global_id(0), hash = i;
    for (int k = 0; k < ROUNDS; k++)
        hash = (hash ^ (hash >> 7)) * 2654435761u + k;
    x[i] += y[i] + step + weight * hash;
}
"""
OPTIONS, N = "-DROUNDS=2000", 4096
only_linux = pytest.mark.skipif(sys.platform != "linux", reason="the layer is for Linux")


@pytest.fixture
def few_moves(monkeypatch):
    """Only the first round, for the tests of what surrounds the search."""
    for name in "shapes", "loops_and_items", "neighbours":
        monkeypatch.setattr(moves, name, lambda *_: ())


def wasteful(kernel=None, weight=0):
    x, y = np.random.default_rng(0).integers(1, 1000, (2, N), np.uint32)
    return lab.Job(kernel or lab.Kernel(WASTEFUL, options=OPTIONS), N, [x, y, weight, 1], 64)


def test_a_job_is_made_faster_with_a_patch_that_applies(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("add.cl").write_text(WASTEFUL)
    job = wasteful(lab.Kernel.from_file("add.cl", options=OPTIONS))
    x, y = job.args[0].copy(), job.args[1]
    tuned = lab.tune(job, devices=device)
    assert np.array_equal(job.args[0], x)
    assert tuned.speedup.is_faster
    assert tuned.end_to_end is None
    assert "weight = 0" in tuned.table.changes[0]
    assert "faster than without it" in repr(tuned)
    assert set(tuned.variants.status) == {"ok"}
    assert all(any(w in e for e in tuned.variants.changes) for w in ("groups", "unrolled", "items"))
    lab.run(tuned.job(), devices=device)
    assert np.array_equal(job.args[0], x + y + 1)

    subprocess.run(["git", "apply", "-"], input=tuned.diff, text=True, check=True)
    assert "    weight = 0u;\n" in Path("add.cl").read_text()
    tuned.save("tuned")
    loaded = lab.load("tuned")
    assert (repr(loaded), loaded.diff) == (repr(tuned), tuned.diff)
    assert loaded.variants.equals(tuned.variants)
    with pytest.raises(lab.LabError, match="no data"):
        loaded.job()


def test_users_variants_that_are_wrong_crash_or_hang_become_rows(few_moves, tmp_path):
    quick = WASTEFUL.replace("k < ROUNDS", "k < ROUNDS * weight")
    (path := tmp_path / "quick.cl").write_text(quick)
    last = "x[i] += y[i] + step + weight * hash;"
    variants = {
        "<b>quick</b>": path,
        "wrong": quick.replace("y[i] +", "y[i ^ 1] +"),
        "spoils its input": quick.replace(last, last + " ((global uint *)y)[i] = 0;"),
        "fits its data": quick.replace("y[i] +", "(y[i] > 0) + y[i] - 1 + (y[0] != FIRST) +"),
        "no C": quick.replace("uint i", "nonsense i"),
        "crashes": lab.Kernel(quick.replace(last, "x[i * (1L << 40)] = 1;")),
        "hangs": quick.replace(last, "while (((volatile global uint *)y)[0]) x[i]++;"),
    }
    job = wasteful()
    variants["fits its data"] = variants["fits its data"].replace("FIRST", str(job.args[1][0]))
    tuned = lab.tune(job, "cpu", variants)
    own = tuned.variants.set_index("changes").loc[list(variants)]
    assert own.status.tolist() == ["ok", "wrong", "wrong", "wrong", "error", "crashed", "timeout"]
    assert "On random data" in own.message["fits its data"]
    assert "nonsense" in own.message["no C"]
    assert tuned.table.changes[0].startswith("<b>quick</b>")
    assert "<b>quick" not in tuned._repr_html_()
    assert "+    for (int k = 0; k < ROUNDS * weight; k++)" in tuned.diff


def test_a_user_s_variant_may_have_other_sizes(few_moves):
    halved = WASTEFUL.partition("{")[0] + (
        "{ for (int i = 2 * get_global_id(0), end = i + 2; i < end; i++) x[i] += y[i] + step; }"
    )
    job = wasteful()
    tuned = lab.tune(
        job, "cpu", {"pairs": replace(job, kernel=lab.Kernel(halved), global_size=N // 2)}
    )
    assert tuned.job().global_size == (N // 2,)
    assert tuned.record.variants[0].conditions.global_size == (N,)


def test_an_edit_is_not_trusted_on_data_that_any_kernel_would_agree_on(few_moves):
    source = """kernel void gather(global float *out, global const float *x, global const int *at) {
        float sum = 0;
        for (int k = 0; k < 500; k++) sum += x[at[k]];
        out[get_global_id(0)] = sum;
    }"""
    job = lab.Job(lab.Kernel(source), N, [*np.zeros((2, N), np.float32), np.zeros(500, np.int32)])
    tuned = lab.tune(job, "cpu", {"half": source.replace("500", "5")})
    assert tuned.variants.set_index("changes").status["half"] == "unproven"
    assert "half" not in tuned.table.changes[0]


@pytest.mark.parametrize("fast_math", [False, True])
def test_accuracy_is_given_up_only_on_request(few_moves, fast_math):
    source = """kernel void k(global float *x) {
        float own = x[get_global_id(0)], sum = 0;
        for (int k = 0; k < 2000; k++) sum = (sum + own) - own;
        x[get_global_id(0)] = 2 * own + sum;
    }"""
    job = lab.Job(lab.Kernel(source), N, [np.linspace(1, 2, N, dtype=np.float32)])
    tuned = lab.tune(job, "pocl", fast_math=fast_math)
    assert ("-cl-fast-relaxed-math" in tuned.job().kernel.assembled.options) == fast_math
    assert ("it needs fast_math=True" in repr(tuned)) != fast_math
    assert "The largest relative error seen was" in repr(tuned)


def test_a_chain_s_step_is_no_constant(few_moves):
    job = wasteful()
    tuned = lab.tune(lab.Chain([replace(job, args=(*job.args[:3], lab.STEP))], 5), "cpu")
    assert "weight = 0 as a constant" in tuned.table.changes[0]
    assert tuned.table.launches[0] == 5


def test_a_range_that_shrinks_gets_only_variants_that_fit_its_launches(monkeypatch):
    monkeypatch.setattr(moves, "loops_and_items", lambda *_: ())
    job = wasteful()
    chain = lab.Chain([replace(job, global_size=size) for size in range(N, N - 640, -64)])
    tuned = lab.tune(chain, "pocl")
    assert tuned.table.replaced[0] == 10
    groups = re.findall(r"work-groups of (\d+)", " ".join(tuned.variants.changes))
    assert groups
    assert not any(64 % int(each) for each in groups)


def test_launches_that_the_best_shape_does_not_fit_get_the_other_changes(few_moves, monkeypatch):
    def insist(search):
        (search.best,) = search._checked([search.best.changes._replace(group=(2048,))])

    monkeypatch.setattr("lab.experiments.tuning.search.Search._prune", insist)
    job = wasteful()
    tuned = lab.tune(lab.Chain([job, replace(job, global_size=512)] * 2), "pocl")
    assert tuned.table.replaced[0] == 4
    assert [each.reshaping.local_size for each in tuned.record.variants] == [(2048,), ()]
    assert "For 2 launches that the new shape does not fit" in repr(tuned)


def test_only_values_that_recur_are_constants():
    def forms(*rows):
        calls = [Call((size,), (), {0: bytes([a]), 1: bytes([b])}) for size, a, b in rows]
        found = forms_of([Use(each, None) for each in calls], integers=[0, 1])
        return [(len(uses), steady.values, steady.has_global_size) for steady, uses in found]

    assert forms((8, 1, 1)) == [(1, [0, 1], True)]
    assert forms(*((8, 1, step) for step in range(3))) == [(3, [0], True)]
    assert forms(*((8, step % 2, step) for step in range(10))) == [(5, [0], True)] * 2
    assert forms(*((8 + step, 1, 1) for step in range(10))) == [(10, [0, 1], False)]


def test_what_can_have_no_variant_says_why(tmp_path):
    job, cpu = wasteful(), lab.devices("cpu")[0]
    job.kernel.save_binary(tmp_path / "add.bin", cpu)
    binary, scalars = lab.Kernel.from_binary(tmp_path / "add.bin", "add"), np.uint32([0, 1])
    tuned = lab.tune(replace(job, kernel=binary, args=(*job.args[:2], *scalars)), cpu)
    assert "its source is not known" in repr(tuned)
    assert (tuned.speedup.is_same, tuned.diff) == (True, "")


@pytest.mark.parametrize(
    ("what", "keywords", "words"),
    [
        ("./app", {}, "lab.Program"),
        (None, {"devices": "cpu/2"}, "one device"),
        (None, {"budget": -1}, "budget"),
        (None, {"variants": ["a"]}, "maps names"),
        (None, {"variants": {"a": "no_such.cl"}}, "Cannot read"),
        (None, {"variants": {"a": "kernel void other() {}"}}, "none of the kernels"),
    ],
)
def test_what_it_cannot_use_is_refused(what, keywords, words):
    with pytest.raises(lab.LabError, match=words):
        lab.tune(what or wasteful(), **keywords)


@pytest.mark.parametrize(
    ("ratio", "noise", "decisive", "other"),
    [(2, 1.01, "measured", "tried"), (1, 1.01, None, "as it was"), (0.5, 1.01, None, "as it was"),
     (1.2, 2, "tried", "as it was")],
)  # fmt: skip
def test_a_finding_is_dropped_if_the_variant_that_it_advises_gains_nothing(
    ratio, noise, decisive, other
):
    def fate(name):
        cause, gain = Cause(name, None, "text", 9), Speedup(ratio, ratio / noise, ratio * noise, 9)
        for each in remedies.judged(cause, "a change", gain, seconds=4):
            assert each.seconds == (2 if each.is_measured else 9)
            return "measured" if each.is_measured else "as it was" if each == cause else "tried"
        return None

    assert (fate("group-size"), fate("strided")) == (decisive, other)


def test_a_roofline_tries_its_findings_on_the_kernel(monkeypatch):
    monkeypatch.setattr(
        "lab.experiments.roofline.causes_of", lambda _: [Cause("division", None, "", 1)]
    )
    (finding,) = lab.roofline(wasteful(), "cpu").explain()
    assert "Tried with weight = 0 and step = 1 as constants, it was" in finding.text


PROGRAM = f"""
import os, sys, time, numpy as np, pyopencl as cl
platform = next(each for each in cl.get_platforms() if "Portable" in each.name)
queue = cl.CommandQueue(context := cl.Context(platform.get_devices()[:1]))
add = cl.Kernel(cl.Program(context, {WASTEFUL!r}).build("{OPTIONS}"), "add")
x = np.arange(2 * {N}, dtype=np.uint32)
a, b = (cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x) for _ in range(2))
for step in range(int(sys.argv[1])):
    add(queue, ({N} * (1 + step % 2),), None, a, b, np.uint32(sys.argv[2]), np.int32(step))
cl.enqueue_copy(queue, x, a)
print("sum", x.sum())
exec(" ".join(sys.argv[3:]))
"""


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "program.py").write_text(PROGRAM)
    return path


def test_the_start_of_apply_is_named_unless_it_is_small_beside_the_saving():
    (note,) = programs._on_starting([0.002] * 9, [0.001] * 9)
    assert re.search(r"itself takes another .* slower than the program alone", note)
    assert not list(programs._on_starting([7200] * 9, [3600] * 9))


@only_linux
@pytest.mark.alone
def test_the_whole_loop_and_its_folder_on_other_inputs(script, tmp_path):
    def splitlab(*words):
        command = [sys.executable, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True)

    done = splitlab("-m", "lab", "tune", "--budget", "4", script, 100, 0)
    assert done.stderr.startswith("The program will run up to 30 times.")
    assert done.stdout.count("sum ") == 1
    assert "reads back the same data" in done.stdout
    tuned = lab.load(tmp_path / "tuned")
    assert tuned.speedup.is_faster
    assert str(tuned.end_to_end) in " ".join(done.stdout.split())
    assert "step" not in tuned.table.changes[0]
    for weight, replaced in (0, 6), (1, 0):
        done = splitlab("-m", "lab", "apply", "tuned", script, 6, weight)
        assert done.stdout == splitlab(script, 6, weight).stdout
        assert f"replaced {replaced} of 6 launches" in done.stderr


@only_linux
def test_a_captured_kernel_is_tuned_with_its_program_s_settings(script, few_moves, monkeypatch):
    monkeypatch.setenv("POCL_WORK_GROUP_METHOD", "loops")
    monkeypatch.setenv("POCL_SECRET", "1")
    captured = lab.Program([script, 6, 0]).capture(jobs=True)
    captured.save(folder := script.with_name("capture"))
    settings = lab.load(folder).replay.steps.settings
    assert (settings["POCL_WORK_GROUP_METHOD"], "POCL_SECRET" in settings) == ("loops", False)
    tuned = lab.tune(captured.job("add", 1))
    assert "weight = 0 as a constant" in tuned.table.changes[0]
    assert "the program's own result" in repr(lab.verify(tuned.job(), devices="pocl"))


@only_linux
def test_a_variant_that_changes_what_the_program_reads_is_withdrawn(script, few_moves):
    # It is wrong only in a launch that the lab does not check by itself.
    sly = WASTEFUL.replace("k < ROUNDS", "k < 0").replace("+ step", "+ step + (step == 3)")
    tuned = lab.tune(lab.Program([script, 60, 0]), variants={"sly": sly.replace("hash;", "0;")})
    assert "the program reads back other data" in repr(tuned)
    assert (tuned.record.variants, tuned.diff, tuned.table.changes[0]) == ((), "", "")


@only_linux
def test_a_program_whose_time_is_elsewhere_gets_findings(script):
    tuned = lab.tune(lab.Program([script, 1, 0, "time.sleep(2)"]))
    assert "The time is not in the kernels" in repr(tuned)
    assert tuned.table.empty
    with pytest.raises(lab.LabError, match="launched no kernel"):
        lab.tune(lab.Program(["true"]))


def test_a_tuning_of_version_2_opens_whole():
    tuned = lab.load(Path(__file__).with_name("fixtures") / "tuning-v2")
    (variant,) = tuned.record.variants
    assert (variant.device, variant.conditions.aligned) == ("NVIDIA H200", (0, 1))
    assert "__builtin_assume" in variant.text
    assert tuned.speedup.is_faster


@only_linux
def test_a_tuning_of_version_1_opens_whole_and_still_applies(script, tmp_path, capfd):
    folder = shutil.copytree(Path(__file__).with_name("fixtures") / "tuning-v1", tmp_path / "tuned")
    tuned = lab.load(folder)
    assert (tuned.table.launches[0], tuned.table.replaced[0]) == (100, 100)
    assert tuned.speedup.is_faster
    assert tuned.end_to_end.runs >= 3
    assert tuned.variants.changes[0] == "the original"
    assert "+    weight = 0u;" in tuned.diff
    index, device = folder / "tuning.json", tuned.record.variants[0].device
    index.write_text(index.read_text("utf-8").replace(device, lab.devices("pocl")[0].name), "utf-8")
    lab.Program([script, 6, 0]).capture(apply=folder)
    assert "replaced 6 of 6" in capfd.readouterr().err
