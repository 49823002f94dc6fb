import gc
import os
import re
import signal
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib
import pytest
from hypothesis import HealthCheck, settings

import lab
from benchmarks.replays import RECORDERS, recording_with
from lab.capture.layer.standby import layer_in_process
from lab.devices import loader

matplotlib.use("Agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """Hide Mesa, whose LLVM crashes other drivers' compilers. test_rusticl.py runs it alone."""
    libraries = list(loader.registered().values())
    others = [each for each in libraries if not re.search("Mesa|Rusticl", each)]
    if others != libraries and "OCL_ICD_VENDORS" not in os.environ:
        folder = TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        for number, library in enumerate(others):
            Path(folder.name, f"{number}.icd").write_text(f"{library}\n")
        os.environ["OPENCL_VENDOR_PATH"] = folder.name


def pytest_collection_finish():
    """Spare every later collection of garbage the libraries and the tests themselves."""
    gc.freeze()


def present(selector):
    if "intel" in selector and "Intel" not in [each.driver for each in lab.devices()]:
        pytest.skip("this machine has no Intel runtime")  # the selector also matches a CPU's name
    try:
        lab.devices(selector)
    except lab.LabError:
        pytest.skip(f"this machine has no {selector}")
    return selector


@pytest.fixture(params=["cpu/2", "pocl+intel", "cpu+gpu"])
def pair(request):
    """Two sub-devices; two drivers with clocks of their own; and the real thing, if it is here."""
    return present(request.param)


@pytest.fixture(params=RECORDERS)
def recorder(request):
    """The layer, and the recorder of pyopencl's calls that stands in where there is none."""
    if request.param == "layer" and not layer_in_process():
        pytest.skip("this process has no layer")
    with recording_with(request.param):
        yield request.param


@pytest.fixture
def able():
    device = next((device for device in lab.devices() if device.max_device_events), None)
    return device or pytest.skip("no device here has device-side enqueue")


@pytest.fixture(params=["pocl", "intel", "gpu"])
def device(request):
    """One device of each driver."""
    wanted = (d for d in lab.devices() if request.param in (d.driver.lower(), d.kind))
    return next(wanted, None) or pytest.skip(f"this machine has no {request.param} device")
