"""Capturing executables. tests/programs.c has the scenes."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lab
from benchmarks.c_programs import built
from lab.capture import origins
from lab.capture.layer.building import compile_c
from lab.capture.layer.standby import loaded_loaders
from lab.devices import loader

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the layer is for Linux")
UNLOADING = """import _ctypes, ctypes, sys
from ctypes import byref, c_size_t as size, c_void_p as handle
cl, platform, device = ctypes.CDLL(sys.argv[1]), handle(), handle()
cl.clCreateContext.restype = cl.clCreateCommandQueue.restype = cl.clCreateBuffer.restype = handle
cl.clGetPlatformIDs(1, byref(platform), None)
cl.clGetDeviceIDs(platform, size(2**32 - 1), 1, byref(device), None)
context = handle(cl.clCreateContext(None, 1, byref(device), None, None, None))
queue = handle(cl.clCreateCommandQueue(context, device, size(0), None))
buffer = handle(cl.clCreateBuffer(context, size(0), size(8), None, None))
for _ in range(20_000):
    cl.clEnqueueFillBuffer(queue, buffer, b"x", size(1), size(0), size(8), 0, None, None)
cl.clFinish(queue)
_ctypes.dlclose(cl._handle)
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return str(built(Path(__file__).with_name("programs.c"), tmp_path_factory.mktemp("c")))


def scene(program, name, device, jobs=False, status=0, limit="1Gi"):
    captured = lab.Program([program, name, device.name]).capture(jobs, snapshot_limit=limit)
    if captured.status == 77:
        pytest.skip("this driver has no such extension")
    assert captured.status == status
    return captured


def commands(captured):
    return captured.timeline.spans.query("device >= 0").sort_values("queued")


def test_every_kind_of_command_with_its_direction_and_bytes(program, device):
    captured = scene(program, "zoo", device)
    own, host = commands(captured), captured.timeline.spans.query("device < 0")
    assert list(zip(own.kind, own.bytes, strict=True)) == [
        ("upload", 4096), ("fill", 64), ("upload", 128), ("kernel", 0), ("copy", 256), ("map", 16),
        ("map", 0), ("upload", 32), ("copy", 32), ("download", 32),
        ("upload", 512), ("kernel", 0), ("copy", 512), ("copy", 512), ("fill", 512),
        ("download", 512),
        ("fill", 4096), ("upload", 64), ("kernel", 0), ("copy", 96), ("download", 32), ("map", 48),
        ("map", 0),
    ]  # fmt: skip
    assert own.query("kind == 'kernel'").valid.all()
    assert own.global_size.dropna().tolist() == [(1024,), (1,), (1024,)]
    assert {"context", "queue", "buffer", "image", "SVM", "clFinish"} <= set(host.name)
    assert captured.timeline.devices[0].name == device.name
    assert np.allclose(captured.timeline.breakdown().sum(axis=1), captured.timeline.wall)


def test_launches_with_images_and_svm_replay_as_the_program_ran_them(program, device):
    captured = scene(program, "zoo", device, jobs=True)
    assert captured.summary == "All of the 3 launches can be jobs."
    for name, call in ("paint", 0), ("twice", 1):
        assert "the program's own result" in repr(
            lab.verify(captured.job(name, call), devices="pair")
        )
    assert "the program's own result" in repr(lab.verify(captured.chain(), devices="pair"))


def test_the_chain_of_a_c_program_computes_what_it_did(program, device, capfd, tmp_path):
    scene(program, "sequence", device, jobs=True).save(tmp_path)
    printed, captured = list(map(int, capfd.readouterr().out.split())), lab.load(tmp_path)
    assert captured.launches.name.tolist() == ["apply", "twice"] * 3
    assert {"compile a program", "link apply"} <= set(captured.timeline.spans.name)
    last, chain = captured.job("twice", -1), captured.chain()
    lab.verify(captured.job("apply", 1), devices="pair")
    lab.run(last, devices="cpu")
    lab.run(chain, devices="pair", share=0.5)
    assert last.args[0].tolist() == chain.jobs[-1].args[0].tolist() == printed


@pytest.mark.parametrize("jobs", [False, True])
def test_threads_on_queues_that_run_out_of_order(program, device, jobs):
    captured = scene(program, "threads", device, jobs, limit="64Ki")
    kernels = commands(captured).query("kind == 'kernel'")
    assert sorted(kernels.groupby("lane").size()) == [400, 3000, 3000, 3000, 3000]
    assert kernels.valid.all()
    assert not jobs or len(captured.launches) == 12_400


def test_a_program_that_polls_behind_a_user_event_neither_hangs_nor_loses_its_times(
    program, device
):
    captured = scene(program, "gated", device, jobs=True)
    assert commands(captured).valid.tolist() == [True] * 3
    assert ["user event" in reason for reason in captured.launches.reason] == [True, False]


def test_a_program_that_is_killed_keeps_what_was_recorded(program, device):
    captured = scene(program, "crash", device, status=137)
    assert commands(captured).query("kind == 'kernel'").valid.sum() == 200
    assert "signal 9" in repr(captured.timeline)


@pytest.mark.parametrize("status", [0, 3])
def test_a_program_that_failed_before_its_launches_is_said_to_have_failed(status):
    captured = lab.Program(["sh", "-c", f"exit {status}"]).capture(jobs=True)
    messages = [captured.summary]
    for ask in (lambda: captured.job("twice"), captured.chain, lambda: lab.tune(captured)):
        with pytest.raises(lab.LabError) as refusal:
            ask()
        messages.append(str(refusal.value))
    assert ["ended with status" in each for each in messages] == [bool(status)] * 4


def test_a_command_that_was_cut_short_is_not_blamed_on_the_driver(program, device):
    words = repr(scene(program, "cut_short", device, status=130).timeline)
    assert "had not ended when the program stopped" in words
    assert "impossible timestamps" not in words


def test_data_is_recognised_as_in_a_python_capture(program):
    own = commands(scene(program, "roundtrip", lab.devices("cpu")[0]))
    moves = own[own.kind != "kernel"]
    assert moves.name.tolist() == ["array 1", "array 2", "array 2"] * 20
    assert (moves.content > 0).tolist() == [True, False, False] * 20


def printed_by_its_chain(captured, capfd, index=3):
    """What the program printed, and that element of its replay."""
    printed = int(capfd.readouterr().out)
    lab.run(chain := captured.chain(), devices="pair", share=0.5)
    return printed, chain.jobs[-1].args[0][index]


def test_a_program_that_enqueues_from_callbacks_ends(program, device, capfd):
    captured = scene(program, "callbacks", device, jobs=True)
    assert capfd.readouterr().out == f"{3 * 2**9}\n"
    assert "enqueued from a callback" in captured.launches.reason.iloc[-1]


def test_a_kernel_at_a_released_one_s_address_has_none_of_its_arguments(program, device):
    captured = scene(program, "reused_handles", device, jobs=True)
    assert captured.summary == "All of the 20 launches can be jobs."


def test_threads_that_make_queues_at_once(program, device):
    kernels = commands(scene(program, "racing_queues", device)).query("kind == 'kernel'")
    assert kernels.lane.nunique() == kernels.valid.sum() == 80


def test_a_chain_has_what_a_native_kernel_wrote(program, device, capfd):
    captured = scene(program, "native_kernel", device, jobs=True)
    assert printed_by_its_chain(captured, capfd) == (200, 200)


def test_a_command_buffer_s_launches_are_jobs(program, device, capfd):
    captured = scene(program, "command_buffer", device, jobs=True)
    assert captured.summary == "All of the 4 launches can be jobs."
    assert printed_by_its_chain(captured, capfd) == (48, 48)


def test_usm_is_on_the_timeline_and_a_kernel_may_reach_before_its_pointer(program, device, capfd):
    captured = scene(program, "usm", device, jobs=True)
    assert commands(captured).kind.tolist() == ["fill", "upload", "kernel", "kernel", "download"]
    assert printed_by_its_chain(captured, capfd, 1024 + 3) == (7, 7)


def test_memory_that_holds_pointers_is_refused(program, device):
    with pytest.raises(lab.LabError, match="argument 0 holds pointers"):
        scene(program, "linked_list", device, jobs=True).job("k")


def test_a_wait_list_is_recorded(program, device):
    timeline = scene(program, "wait_list", device).timeline
    ((span, after),) = timeline.waits[["span", "after"]].values
    assert timeline.spans.kind[[span, after]].tolist() == ["download", "kernel"]


@pytest.mark.parametrize("is_first_run_seen", [True, False])
def test_a_cached_binary_is_followed_to_its_source_or_runs_whole(
    program, device, tmp_path, monkeypatch, is_first_run_seen
):
    monkeypatch.setenv("CACHE", str(tmp_path / "binary"))
    monkeypatch.setattr(origins, "user_cache_path", lambda *_: tmp_path)
    if is_first_run_seen:
        scene(program, "cached", device)
    else:
        subprocess.run([program, "cached", device.name], check=True)
    captured = scene(program, "cached", device, jobs=True)
    assert ("The source is not known" in captured.summary) != is_first_run_seen
    job, plan = (
        captured.job("twice"),
        {"devices": "pair", "share": 0.5} if is_first_run_seen else {},
    )
    assert "the program's own result" in repr(lab.verify(job, **plan))
    run = lab.run(job, **plan)
    assert run.chunks.device.nunique() == 1 + is_first_run_seen
    assert job.args[0].view(np.int32)[3] == 6


def test_a_device_that_cannot_run_a_binary_is_left_out_with_a_note(program, tmp_path, monkeypatch):
    own = lab.devices()[0]
    if not (others := [each for each in lab.devices() if each.name != own.name]):
        pytest.skip("this machine has only one device")
    monkeypatch.setenv("CACHE", str(tmp_path / "binary"))
    monkeypatch.setattr(origins, "user_cache_path", lambda *_: tmp_path)
    subprocess.run([program, "cached", own.name], check=True)
    job = scene(program, "cached", own, jobs=True).job("twice")
    for devices, count in ([own, others[0]], 1), (lab.devices([own, others[0]]), 1), ([own], 0):
        notes = lab.run(job, devices=devices).notes
        assert sum("was left out, as twice is a binary" in each for each in notes) == count


def test_a_program_that_unloads_opencl_exits_cleanly(tmp_path):
    (script := tmp_path / "unload.py").write_text(UNLOADING)
    captured = lab.Program([script, loaded_loaders()[0]]).capture()
    assert captured.status == 0
    assert len(commands(captured)) == 20_000


def test_a_loader_that_ignores_layers_is_replaced(tmp_path, monkeypatch):
    (source := tmp_path / "loader.c").write_text("int clGetPlatformIDs() { return -1001; }")
    compile_c(["-O2", "-s", "-shared", "-fPIC", source], tmp_path / "libOpenCL.so.1")
    (source := tmp_path / "app.c").write_text(
        "#include <dlfcn.h>\nint main() { int count, (*ask)(int, void *, int *) = dlsym(dlopen("
        '"libOpenCL.so.1", RTLD_NOW), "clGetPlatformIDs"); return ask(0, 0, &count) != 0; }'
    )
    compile_c(["-O2", "-s", source], app := tmp_path / "app")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("OCL_ICD_VENDORS", str(loader.vendor_folders()[-1]))
    assert subprocess.run([app]).returncode == 1
    captured = lab.Program([app]).capture()
    assert captured.status == 0
    assert "never loaded" not in repr(captured.timeline)


def test_a_script_s_other_libraries_are_seen_with_its_lines(tmp_path):
    (script := tmp_path / "unload.py").write_text(UNLOADING.replace("20_000", "3"))
    trace = tmp_path / "trace.json"
    assert not splitlab("capture", "--trace", trace, script, loaded_loaders()[0]).returncode
    (place,) = set(lab.load(trace).spans.query("kind == 'fill'").place)
    assert "clEnqueueFillBuffer" in UNLOADING.splitlines()[int(place.rpartition(":")[2]) - 1]


def splitlab(*words, **keywords):
    command = [sys.executable, "-m", "lab", *words]
    return subprocess.run(command, capture_output=True, encoding="utf-8", **keywords)


def test_the_command_passes_output_and_status_through_and_follows_children(program, tmp_path):
    devices = [lab.devices()[0], lab.devices()[0], lab.devices()[-1]]
    lines = [shlex.join([program, "unawaited", device.name]) for device in devices]
    script = tmp_path / "my app"
    script.write_text("\n".join(["#!/bin/sh", 'echo "$@" $POCL_AFFINITY.', *lines]))
    script.chmod(0o755)
    own = {name: value for name, value in os.environ.items() if name != "POCL_AFFINITY"}
    child = splitlab("capture", "--jobs", "out", "my app", "--jobs", "4", cwd=tmp_path, env=own)
    assert child.returncode == 7
    assert child.stdout.startswith("--jobs 4 .\n")
    assert child.stderr.count("to stderr") == 3
    captured = lab.load(tmp_path / "out")
    kernels = commands(captured).query("kind == 'kernel' and valid")
    assert kernels.groupby("lane").size().to_dict() == {f"process {n} queue 1": 5 for n in "123"}
    assert len(captured.timeline.devices) == len(set(devices))
    assert captured.job("twice", 5).args[0].tolist() == list(range(1024))
    assert "my app took" in splitlab("explain", "out", cwd=tmp_path).stdout


def test_a_layer_that_is_never_loaded_is_reported():
    captured = lab.Program(["true"]).capture()
    assert captured.status == 0
    assert "ignores OPENCL_LAYERS" in repr(captured.timeline)
