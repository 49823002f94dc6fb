import matplotlib
import pytest
from hypothesis import HealthCheck, settings

import lab

matplotlib.use("Agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def present(selector):
    try:
        lab.devices(selector)
    except lab.LabError:
        pytest.skip(f"this machine has no {selector}")
    return selector


@pytest.fixture(params=["cpu/2", "pocl+intel", "cpu+gpu"])
def pair(request):
    """Two sub-devices; two drivers with clocks of their own; and the real thing, if it is here."""
    if request.param == "pocl+intel" and "Intel" not in [d.driver for d in lab.devices()]:
        pytest.skip("this machine has no Intel runtime")
    return present(request.param)


@pytest.fixture
def able():
    device = next((device for device in lab.devices() if device.max_device_events), None)
    return device or pytest.skip("no device here has device-side enqueue")


@pytest.fixture(params=["pocl", "intel", "gpu"])
def device(request):
    """One device of each driver."""
    wanted = (d for d in lab.devices() if request.param in (d.driver.lower(), d.kind))
    return next(wanted, None) or pytest.skip(f"this machine has no {request.param} device")
