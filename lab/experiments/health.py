"""Whether each device works, and why one may be missing."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from ctypes.util import find_library

import numpy as np

from lab.compiler.kernel import Kernel
from lab.devices import loader
from lab.devices.discovery import Device, discover
from lab.devices.parts import address_of, at_address
from lab.devices.recorder import Recorder
from lab.engine.execute import execute, plan_for
from lab.experiments.children import calling
from lab.jobs.job import Job, Out
from lab.records.errors import LabError
from lab.records.paths import KERNELS

_PATIENCE_SECONDS = 120
# Drivers that may be installed without being registered: their libraries' short and full names.
_LIBRARIES = {
    "NVIDIA": ("nvidia-opencl", "libnvidia-opencl.so.1"),
    "AMD": ("amdocl64", "libamdocl64.so"),
}


def fault_of(device: Device) -> str | None:
    """Why a tiny kernel fails on it, if it does. In a child, since a broken driver may crash."""
    command = calling(attempt, *address_of(device) or ())
    try:
        child = subprocess.run(
            **command, capture_output=True, errors="replace", timeout=_PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"it did not answer in {_PATIENCE_SECONDS} s"
    if child.returncode < 0:
        return f"its driver crashed, with signal {-child.returncode}"
    return str(child.stderr).strip()[-600:] if child.returncode else None


def attempt(*address: int) -> None:
    """The child's whole work."""
    out = np.zeros(64, np.int32)
    job = Job(Kernel.from_file(KERNELS / "fill.cl"), out.size, [Out(out), 7])
    try:
        execute(job, plan_for(job, {"devices": at_address(*address), "chunks": 1}), Recorder())
    except LabError as error:
        sys.exit(str(error))
    sys.exit(None if (out == 7).all() else "it computed wrong values")


def hints() -> Iterator[str]:
    """About drivers that seem to be here, and give no device."""
    present = {device.driver for device in discover()}
    folders = loader.vendor_folders()
    registered = loader.registered()
    for path, library in registered.items():
        try:
            ctypes.CDLL(library)
        except OSError as error:
            yield f"{path} names a driver that does not load ({error}). Reinstall it."
    known = " ".join([*registered.values(), os.environ.get("OCL_ICD_FILENAMES", "")])
    for maker, (short, library) in _LIBRARIES.items():
        if folders and maker not in present and find_library(short):
            if short in known:
                yield f"{maker}'s driver finds no device. Is its kernel module loaded?"
            else:
                yield (
                    f"{maker}'s driver is installed, but not registered. Cure: "
                    f"mkdir -p {folders[0]}; echo {library} > {folders[0] / f'{short}.icd'}"
                )
