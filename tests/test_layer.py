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
from lab.results.capture import capture_executable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the layer is for Linux")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return str(built(Path(__file__).with_name("programs.c"), tmp_path_factory.mktemp("c")))


def scene(program, name, device, jobs=False, status=0, limit="1Gi"):
    captured, ended = capture_executable([program, name, device.name], jobs, limit)
    assert ended == status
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


def test_images_and_svm_are_refused_by_name(program, device):
    reasons = scene(program, "zoo", device, jobs=True).launches.reason.tolist()
    assert reasons == [
        "",
        "argument 0 is an image or a pipe",
        "argument 0 is shared virtual memory (SVM)",
    ]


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


def test_data_is_recognised_as_in_a_python_capture(program):
    own = commands(scene(program, "roundtrip", lab.devices("cpu")[0]))
    moves = own[own.kind != "kernel"]
    assert moves.name.tolist() == ["array 1", "array 2", "array 2"] * 20
    assert (moves.content > 0).tolist() == [True, False, False] * 20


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
    captured, status = capture_executable(["true"], False, 1)
    assert status == 0
    assert "ignores OPENCL_LAYERS" in repr(captured.timeline)
