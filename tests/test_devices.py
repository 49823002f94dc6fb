import os
import subprocess
import sys
from types import SimpleNamespace

import pyopencl as cl
import pytest

import lab
from lab.devices.discovery import discover


def test_a_listing_shows_as_a_table():
    devices = lab.devices()
    assert (devices[0].kind, devices[0].driver) == ("cpu", "PoCL")
    assert len({(device.platform, device.handle) for device in devices}) == len(devices)
    assert devices[0].name in repr(devices)
    assert "<table" in devices._repr_html_()


def test_all_counts_a_cpu_once_however_many_drivers_it_has():
    assert [device.kind for device in lab.devices("all")].count("cpu") == 1


@pytest.mark.parametrize("selector", ["cpu", " CPU ", 0, "0", "pocl", "Portable", ["cpu"], "cpu/1"])
def test_ways_to_name_the_cpu(selector):
    assert list(lab.devices(selector)) == [lab.devices()[0]]


def test_pyopencl_devices_are_accepted():
    cpu = lab.devices()[0]
    assert lab.devices([cpu.handle])[0] is cpu


def test_sub_devices_are_equal_and_made_once():
    first, second = lab.devices("cpu/2")
    assert first.compute_units == second.compute_units == lab.devices("cpu")[0].compute_units // 2
    assert list(lab.devices("0 / 2")) == [first, second]
    assert lab.devices("cpu/2").labels == ["cpu.0", "cpu.1"]


def test_pair_says_what_it_came_to():
    meant = "cpu+gpu" if any(device.kind == "gpu" for device in lab.devices()) else "cpu/2"
    assert list(lab.devices("pair")) == list(lab.devices(meant))
    assert meant in repr(lab.run(lab.workload("fill", 1000), devices="pair"))


@pytest.mark.parametrize("selector", ["quantum", 99, -1, "", "cpu+", "cpu+cpu", [], 1.5, "cpu/x"])
def test_a_bad_selector_is_told_what_there_is(selector):
    with pytest.raises(lab.LabError, match="This machine has") as refusal:
        lab.devices(selector)
    assert lab.devices()[0].name in str(refusal.value)


@pytest.mark.parametrize("selector", ["cpu/0", "cpu/9999"])
def test_an_impossible_cut_gives_the_limit(selector):
    with pytest.raises(lab.LabError, match="at most"):
        lab.devices(selector)


def test_without_a_driver_recordings_work_and_runs_say_what_to_install(tmp_path):
    script = """
import lab
assert len(lab.devices()) == 0
assert lab.recording("naive").figure()
lab.run(lab.workload("fill", 10))
"""
    environment = os.environ | {"OCL_ICD_VENDORS": str(tmp_path)}
    child = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"LabError: No OpenCL device was found. Install" in child.stderr


def test_running_and_analysing_load_neither_matplotlib_nor_jupyter():
    script = """
import sys, lab
repr(lab.run(lab.workload("fill", 10)))
assert not {"matplotlib", "IPython", "ipywidgets"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_command_names_a_driver_that_does_not_load(tmp_path):
    (tmp_path / "gone.icd").write_text("libgone.so.1\n")
    environment = os.environ | {"OCL_ICD_VENDORS": str(tmp_path)}
    child = subprocess.run(
        [sys.executable, "-m", "lab", "devices"], env=environment, capture_output=True
    )
    assert child.returncode == 1
    assert b"gone.icd names a driver that does not load" in child.stderr


def test_platforms_of_one_name_are_both_listed_unless_their_devices_are_the_same(monkeypatch):
    """Intel gives an integrated and a discrete GPU a platform each, named alike."""
    handles = [device.handle for device in (*lab.devices("cpu"), *lab.devices("cpu/2"))]
    platforms = [
        SimpleNamespace(name="Graphics", version="3.0", get_devices=lambda own=own: own)
        for own in (handles[:1], handles[1:], handles[:1])
    ]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    assert [device.handle for device in discover.__wrapped__()] == handles


def test_pyopencl_may_be_built_for_opencl_1_2_as_it_is_on_macos():
    script = """
import numpy as np, pyopencl as cl, pyopencl.array
cl.get_cl_header_version = lambda: (1, 2)
del cl.SVM, cl.SVMAllocation, cl.SVMPointer, cl.Device.opencl_c_features
del cl.profiling_info.COMPLETE, cl.kernel_arg_type_qualifier.PIPE
import lab
with lab.capture():
    print(lab.verify(lab.workload("vector_add", 4096), devices="cpu/2"))
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Verified" in child.stdout, child.stderr
