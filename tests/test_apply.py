"""Running a program with variants. Each variant here is edited to leave a mark where it runs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import present

import lab
from benchmarks.c_programs import built
from lab.capture import origins
from lab.capture.layer import running
from lab.compiler.source import Source
from lab.records.tuningfolder import TuningRecord, write_tuning
from lab.records.variants import Conditions, Reshaping, Variant

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the layer is for Linux")
SOURCE = """kernel void k(global int *out, global const int *in, int n) {
    out[get_global_id(1) * get_global_size(0) + get_global_id(0)] = MARK;
}"""
SCRIPT = f"""
import sys, numpy as np, pyopencl as cl
devices = (each for platform in cl.get_platforms() for each in platform.get_devices())
device = next(each for each in devices if each.name.strip() == sys.argv[1])
queue = cl.CommandQueue(context := cl.Context([device]))
source, flags = {SOURCE!r}, cl.mem_flags
def kernel_of(text=source, options="-DMARK=1"):
    return cl.Kernel(cl.Program(context, text).build(options), "k")
def new(size=4096):
    return cl.Buffer(context, flags.COPY_HOST_PTR, hostbuf=np.zeros(size, np.int32))
usual = kernel_of()
def launch(kernel=usual, out=None, other=None, n=5, size=(16, 8), local=(4, 4), offset=None):
    out, got = out or new(), np.zeros(128, np.int32)
    kernel(queue, size, local, out, other or new(), np.int32(n), global_offset=offset)
    cl.enqueue_copy(queue, got, out)
    print(got[-1])
exec(sys.argv[2])
"""
CONSTANT = Conditions(values=((2, np.int32(5).tobytes()),), apart=((0, 1),))


def tuning(folder, device, mark="2", source=SOURCE, options="-DMARK=1", **fields):
    """`mark` is what the variant writes in place of 1."""
    original = Source.assemble(source, options, None).digest
    variant = Variant(
        "k", original, device.name, source.replace("MARK", mark), (), CONSTANT, Reshaping()
    )
    write_tuning(TuningRecord(variants=(variant._replace(**fields),)), folder / "tuned")
    return folder / "tuned"


@pytest.fixture
def apply(tmp_path, capfd):
    (script := tmp_path / "program.py").write_text(SCRIPT)

    def apply(folder, device, code):
        captured = lab.Program([script, device.name, code]).capture(apply=folder)
        out, err = capfd.readouterr()
        assert captured.status == 0, err
        return [int(each) for each in out.split()], err[err.index("splitlab:") :]

    return apply


def test_a_variant_runs_only_where_its_conditions_hold(apply, tmp_path, device):
    fixed = CONSTANT._replace(global_size=(16, 8), local_size=(4, 4), allows_offset=False)
    code = """
launch(); launch(kernel_of(source + "\\n")); launch(offset=(0, 0))
launch(n=6)
launch(size=(8, 16)); launch(local=None); launch(local=(8, 4)); launch(offset=(1, 0))
launch(kernel_of(options="-DMARK=3")); launch(kernel_of(options="-DMARK=1 -cl-mad-enable"))
launch(kernel_of(source.replace("int n", "uint n")))
other = cl.Program(context, source.replace("void k", "void other")).build("-DMARK=1").other
other(queue, (1,), None, new(), new(), np.int32(5))
"""
    marks, said = apply(tuning(tmp_path, device, conditions=fixed), device, code)
    assert marks == [2, 2, 2, 1, 1, 1, 1, 1, 3, 1, 1]
    assert said == (
        "splitlab: Variants replaced 3 of 12 launches. The original ran for 4 with other sizes, 3 "
        "built from another source or with other options, 1 that had no variant and 1 with "
        "other values of the constants.\n"
    )


def test_arrays_that_overlap_in_any_way_get_the_original(apply, tmp_path, device):
    code = """
whole, host = new(), np.zeros(4096, np.int32)
kept = []  # NVIDIA's driver crashes if they go between the launches
sub = lambda *region: kept.append(whole.get_sub_region(*region)) or kept[-1]
over = lambda at: kept.append(cl.Buffer(context, flags.USE_HOST_PTR, hostbuf=host[at])) or kept[-1]
launch(out=whole, other=whole)
launch(out=sub(1024, 1024), other=whole)
launch(out=sub(0, 2048), other=sub(1024, 2048))
launch(out=sub(0, 1024), other=sub(1024, 1024))
launch(out=over(slice(2048)), other=over(slice(2048, None)))
shared, apart = (cl.csvm_empty(context, 4096, np.int32) for _ in range(2))
for other in shared[2048:], apart:
    usual(queue, (16, 8), None, cl.SVM(shared), cl.SVM(other), np.int32(5))
    with cl.SVM(shared).map_ro(queue) as seen:
        print(seen[0])
host = np.zeros(4096, np.int32)
launch(kernel_of(), out=over(slice(2048)), other=over(slice(1024, None)))
"""
    marks, said = apply(tuning(tmp_path, device), device, code)
    assert marks == [1, 1, 1, 2, 2, 1, 2, 1]
    assert "5 on arrays that may overlap" in said


def test_arrays_that_are_not_aligned_get_the_original(apply, tmp_path, device):
    code = """
launch()
shared, host = cl.csvm_empty(context, 4096, np.int32), np.zeros(4096, np.int32)
for start in 1, 4:
    launch(kernel_of(), other=cl.SVM(shared[start:]))
launch(other=cl.Buffer(context, flags.USE_HOST_PTR, hostbuf=host[1:]))
"""
    marks, said = apply(tuning(tmp_path, device, conditions=Conditions(aligned=(1,))), device, code)
    assert marks == [2, 1, 2, 1]
    assert "2 on arrays that may not start at a multiple of 16 bytes" in said


def test_a_variant_s_range_follows_the_launch_s_if_it_divides(apply, tmp_path, device):
    told = "get_global_size(0) * 10000 + get_global_size(1) * 100 + get_local_size(0)"
    text = f"kernel void k(global int *out, global int *in, int n) {{ out[127] = {told}; }}"
    folder = tuning(tmp_path, device, text=text, reshaping=Reshaping((1, 0), (1, 4), (8, 2)))
    marks, _ = apply(folder, device, "launch(); launch(size=(32, 16)); launch(size=(12, 12))")
    assert marks == [80408, 160808, 1]


def test_a_variant_that_is_only_launched_otherwise_needs_no_build(apply, tmp_path, device):
    source = SOURCE.replace("MARK", "get_local_size(0)")
    reshaping = Reshaping((0, 1), (1, 1), (8, 1))
    folder = tuning(tmp_path, device, source=source, options="", reshaping=reshaping)
    assert apply(folder, device, f"launch(kernel_of({source!r}, ''))")[0] == [8]


def test_a_header_that_has_changed_is_another_source(apply, tmp_path, device, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mark.h").write_text("#define ONE 1\n")
    source = '#include "mark.h"\n' + SOURCE.replace("MARK", "ONE")
    folder = tuning(tmp_path, device, source=source, options="", text=SOURCE.replace("MARK", "2"))
    launch = f"launch(kernel_of({source!r}, '-I {tmp_path}'))\n"
    marks, _ = apply(
        folder, device, f"{launch}open('mark.h', 'w').write('#define ONE 7')\n{launch}"
    )
    assert marks[0] == 2 != marks[1]


def test_a_linked_program_s_variant_is_linked_too(apply, tmp_path, device):
    main, library = (
        "int one(void);\n" + SOURCE.replace("MARK", "one()"),
        "int one(void) { return 1; }",
    )
    units = [Source.assemble(each, "", None) for each in (main, library)]
    digest = Source(units[0].text, (), (), libraries=(units[1],)).digest
    folder = tuning(tmp_path, device, original=digest, text=main.replace("= one()", "= one() + 1"))
    compiled = f"[cl.Program(context, each).compile() for each in {[library, main]}]"
    assert apply(folder, device, f"launch(cl.Kernel(cl.link_program(context, {compiled}), 'k'))")[
        0
    ] == [2]


def test_a_variant_goes_with_its_program_and_frees_the_context(apply, tmp_path):
    device = lab.devices("pocl")[0]
    code = """
import gc
def references():
    launch(kernel_of()); queue.finish(); gc.collect()
    return context.reference_count
print(int(references() == references() == references()))
"""
    assert apply(tuning(tmp_path, device), device, code)[0] == [2, 2, 2, 1]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"mark": "no_such_name"}, ["k.cl does not build", "no_such_name", "k.cl:2"]),
        ({"text": "kernel void k(global int *out) {}"}, ["the variant does not take"]),
        ({"text": SOURCE.replace("void k", "void j").replace("MARK", "2")}, ["does not take"]),
        ({"reshaping": Reshaping((), (), (2**20, 1), (2**20, 1))}, ["does not take"]),
        ({"device": "Another Device"}, ["2 on another device"]),
    ],
)
def test_a_variant_that_cannot_run_leaves_the_original_and_says_why(apply, tmp_path, fields, words):
    device, fields = lab.devices("pocl")[0], dict(fields)
    named = type("Named", (), {"name": fields.pop("device", device.name)})
    marks, said = apply(tuning(tmp_path, named, **fields), device, "launch(); launch()")
    assert marks == [1, 1]
    assert all(each in said for each in [*words, "replaced 0 of 2"]), said


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return str(built(Path(__file__).with_name("programs.c"), tmp_path_factory.mktemp("c")))


def tripling(program, folder, device):
    """A tuning of the C program, whose kernel triples where it should double."""
    captured = lab.Program([program, "roundtrip", device.name]).capture(jobs=True)
    source = captured.job("twice").kernel.assembled
    text = source.files[0][1].replace("*= 2", "*= 3")
    variant = Variant("twice", source.digest, device.name, text, (), Conditions(), Reshaping())
    write_tuning(TuningRecord(variants=(variant,)), folder / "tuned")
    return folder / "tuned"


def test_a_cached_binary_gets_its_variant_and_the_cache_keeps_the_original(
    program, device, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("CACHE", str(tmp_path / "binary"))
    monkeypatch.setattr(origins, "user_cache_path", lambda *_: tmp_path / "known")
    folder, command = tripling(program, tmp_path, device), [program, "cached", device.name]
    capfd.readouterr()
    for _ in range(2):  # the first fills its cache
        lab.Program(command).capture(apply=folder)
    subprocess.run(command, check=True)
    shutil.rmtree(tmp_path / "known")
    lab.Program(command).capture(apply=folder)
    out, err = capfd.readouterr()
    assert out.split() == ["9", "9", "6", "6"]
    assert "1 from binaries whose source is not known" in err


def test_pyopencl_s_cache_stays_on_and_a_variant_s_binary_is_kept(apply, tmp_path, monkeypatch):
    layer = running.built_layer()
    monkeypatch.setattr(running, "built_layer", lambda: layer)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    device = lab.devices(present("intel"))[0]
    subprocess.run([sys.executable, tmp_path / "program.py", device.name, ""], check=True)
    for _ in range(2):
        assert apply(tuning(tmp_path, device), device, "launch()")[0] == [2]
        assert len(list(tmp_path.glob("cache/splitlab/sources/*.bin"))) == 1


def splitlab(*words):
    command = [sys.executable, "-m", "lab", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def test_the_command_passes_output_and_status_through_and_serves_threads(program, tmp_path):
    device = lab.devices("pocl")[0]
    folder = tripling(program, tmp_path, device)
    done = splitlab(
        "apply", folder, "sh", "-c", f"{program} threads '{device.name}'; echo --out; exit 7"
    )
    assert (done.returncode, done.stdout) == (7, "--out\n")
    assert done.stderr == "splitlab: Variants replaced 12400 of 12400 launches.\n"
    done = splitlab("capture", "--apply", folder, program, "roundtrip", device.name)
    assert "kernel" in done.stdout
    assert "Variants replaced" in done.stderr


def damage(folder, how):
    index = folder / "tuning.json"
    document = json.loads(index.read_text())
    how(document, document["variants"][0])
    index.write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("how", "words"),
    [
        (lambda d, v: v.update(file="../../secret.cl"), "variants[0].file"),
        (lambda d, v: v.update(file="gone.cl"), "Cannot read"),
        (lambda d, v: v["conditions"].pop("apart"), "missing required field `apart`"),
        (lambda d, v: v["conditions"].update(sizes=[4]), "unknown field `sizes`"),
        (lambda d, v: v["launch"].update(order=[5, 0], items=[1, 1]), "same dimensions"),
        (lambda d, v: v["launch"].update(order=[0], items=[0]), "items"),
        (lambda d, v: d.update(splitlab_tuning=3), "Upgrade Splitlab"),
    ],
)
def test_a_damaged_folder_is_refused_before_the_program_runs(tmp_path, how, words):
    damage(folder := tuning(tmp_path, lab.devices()[0]), how)
    with pytest.raises(lab.LabError) as refusal:
        lab.Program(["touch", tmp_path / "ran"]).capture(apply=folder)
    assert words in str(refusal.value)
    assert not (tmp_path / "ran").exists()


def test_saving_again_loses_no_edit_and_no_file_of_the_user_s(tmp_path):
    device = lab.devices()[0]
    folder = tuning(tmp_path, device)
    tuning(tmp_path, device, mark="3")
    (folder / "k.cl").write_text("mine")
    with pytest.raises(lab.LabError, match=r"k\.cl has been edited"):
        tuning(tmp_path, device)
    (folder / "tuning.json").unlink()
    (folder / "changes.diff").unlink()
    with pytest.raises(lab.LabError, match="no part of a tuning"):
        tuning(tmp_path, device)
    assert (folder / "k.cl").read_text() == "mine"
