import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from jobs import unseen

import lab
from lab.cli import health
from lab.devices import discovery, loader, selectors
from lab.devices.discovery import discover
from lab.devices.pool import PROCESS_POOL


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


def with_only_the_drivers_in(folder):
    environment = os.environ | {"OCL_ICD_VENDORS": str(folder)}
    environment.pop("OCL_ICD_FILENAMES", None)  # another way to name a driver
    return environment


def test_without_a_driver_recordings_work_and_runs_say_what_to_install(tmp_path):
    script = """
import lab
assert len(lab.devices()) == 0
assert lab.recording("naive").figure()
lab.run(lab.workload("fill", 10))
"""
    environment = with_only_the_drivers_in(tmp_path)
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
    environment = with_only_the_drivers_in(tmp_path)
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


def test_a_registration_that_links_to_nothing_is_named(tmp_path, monkeypatch):
    (tmp_path / "old.icd").symlink_to(tmp_path / "removed")
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    with pytest.raises(lab.LabError, match=r"old\.icd is empty or cannot be read"):
        lab.devices("no such device")


def test_the_wheels_driver_joins_those_of_opencl_vendor_path(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (wheels := tmp_path / "lib" / "libintelocl.so").touch()
    (tmp_path / "mine.icd").write_text("libmine.so\n")
    (tmp_path / "old.icd").symlink_to(tmp_path / "removed")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
    monkeypatch.setenv("OPENCL_VENDOR_PATH", str(tmp_path))
    with loader.wheel_driver_registered():
        assert set(loader.registered().values()) == {"libmine.so", str(wheels)}


def test_the_command_says_why_pocl_is_missing_if_its_cache_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    environment = os.environ | {"POCL_CACHE_DIR": str(tmp_path / "file" / "cache")}
    command = [sys.executable, "-m", "lab", "devices"]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "PoCL gives no device without a cache" in child.stdout + child.stderr


@pytest.mark.parametrize(
    ("status", "words"),
    [(0xC0000005, "crashed, with status 0xC0000005"), (-11, "with signal 11"), (3, "status 3")],
)
def test_a_driver_that_dies_without_a_word_does_not_work(monkeypatch, status, words):
    """On Windows a crash has a positive status."""
    ended = SimpleNamespace(returncode=status, stderr="")
    monkeypatch.setattr(subprocess, "run", lambda **_: ended)
    assert words in health.fault_of(lab.devices()[0])


def test_a_device_that_fails_a_query_is_left_out_alone(monkeypatch):
    class Mute:
        def __getattr__(self, _name):
            return lab.devices()[0].handle.get_info(0)

    good = lab.devices()[0].handle
    platform = SimpleNamespace(name="Mixed", version="3.0", get_devices=lambda: [Mute(), good])
    monkeypatch.setattr(cl, "get_platforms", lambda: [platform])
    monkeypatch.setattr(discovery, "undescribed", faults := [])
    assert [device.handle for device in discover.__wrapped__()] == [good]
    assert faults[0].startswith("Device 0 of Mixed is left out")


def test_all_counts_a_gpu_once_though_two_drivers_name_it_differently(monkeypatch):
    def gpu(name, driver, platform, vendor):
        return lab.Device(name, "gpu", driver, "", 1, platform, vendor_id=vendor)

    present = [
        gpu("gfx1030", "AMD", "AMD Accelerated Parallel Processing", 0x1002),
        gpu("gfx1030", "AMD", "AMD Accelerated Parallel Processing", 0x1002),
        gpu("AMD Radeon RX 6800 (radeonsi, navi21)", "rusticl", "rusticl", 0x1002),
        gpu("Mesa Intel(R) Xe Graphics", "rusticl", "rusticl", 0x8086),
    ]
    monkeypatch.setattr(selectors, "discover", lambda: present)
    assert list(selectors._physical()) == [*present[:2], present[3]]


@pytest.mark.parametrize("alignment", [64, 4096])
def test_a_device_that_needs_aligned_memory_uses_in_place_only_what_is(monkeypatch, alignment):
    """As Intel's integrated GPUs do, this driver silently copies any other array."""
    real, flags = cl.Buffer, cl.mem_flags

    class Fussy(real):
        def __init__(self, context, given, size=0, hostbuf=None):
            if given & flags.USE_HOST_PTR and (
                hostbuf.ctypes.data % alignment or hostbuf.size % 64
            ):
                given = given & ~flags.USE_HOST_PTR | flags.COPY_HOST_PTR
            super().__init__(context, given, size, hostbuf)

    monkeypatch.setattr(cl, "Buffer", Fussy)
    monkeypatch.setattr(PROCESS_POOL, "_workers", {})
    room = np.zeros(2**14, np.int32)
    room = room[-room.ctypes.data % 4096 // 4 :]
    arrays = room[:256], room[1025:][:256], room[2048:][:257]
    kernel = lab.Kernel("""kernel void f(global int *good, global int *shifted, global int *odd) {
        int i = get_global_id(0);
        good[i] = shifted[i] = odd[i] = 7;
    }""")
    run = lab.run(lab.Job(unseen(kernel), 256, arrays), devices="cpu")
    assert run.devices[0].routes == {"good": "zero-copy", "shifted": "copy", "odd": "copy"}
    assert all((array[:256] == 7).all() for array in arrays)
    assert re.match(f"cpu copies shifted, odd: .* multiple of {alignment} ", run.notes[0])


def test_an_array_over_the_constant_memory_gets_a_note():
    most = lab.devices("cpu")[0].constant_memory
    kernel = lab.Kernel("kernel void f(constant char *table, global char *x) { *x = *table; }")
    for size, is_noted in (most, False), (most + 1, True):
        job = lab.Job(kernel, 1, [np.ones(size, np.int8), np.zeros(1, np.int8)])
        notes = lab.run(job, devices="cpu").notes
        assert any("'table' is `constant`" in note for note in notes) == is_noted
