"""Whether each device works, and why one may be missing."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from ctypes.util import find_library
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from lab.compiler.kernel import Kernel
from lab.devices import loader
from lab.devices.discovery import Device, discover, undescribed
from lab.devices.selectors import address_of, at_address
from lab.engine.run import plan_for, run_work
from lab.experiments.children import calling, crash_of
from lab.jobs.job import Job, Out
from lab.records.errors import LabError
from lab.records.files import KERNELS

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
    if crash := crash_of(child.returncode):
        advice = " Try it alone: name only its .icd file in OCL_ICD_VENDORS."
        has_rivals = len(loader.registered()) > 1  # two drivers' copies of LLVM can clash
        return f"its driver crashed, with {crash}." + advice * has_rivals
    if not child.returncode:
        return None
    return str(child.stderr).strip()[-600:] or f"its process ended with status {child.returncode}"


def attempt(*address: int) -> None:
    """The child's whole work."""
    out = np.zeros(64, np.int32)
    job = Job(Kernel.from_file(KERNELS / "fill.cl"), out.size, [Out(out), 7])
    try:
        run_work(job, plan_for(job, {"devices": at_address(*address), "chunks": 1}))
    except LabError as error:
        sys.exit(str(error))
    sys.exit(None if (out == 7).all() else "it computed wrong values")


def hints() -> Iterator[str]:
    """About drivers that seem to be here, and give no device."""
    present = {device.driver for device in discover()}
    folders = loader.vendor_folders()
    registered = loader.registered()
    yield from undescribed
    for path, library in registered.items():
        if not library:
            yield f"{path} is empty or cannot be read, as when it links to a file that is gone."
            continue
        try:
            ctypes.CDLL(library)
        except OSError as error:
            yield f"{path} names a driver that does not load ({error}). Reinstall it."
    is_pocl_here = any("pocl" in Path(library).name for library in registered.values())
    if is_pocl_here and "PoCL" not in present and (why := _why_unwritable(cache := _pocl_cache())):
        yield (
            f"PoCL gives no device without a cache, and {cache} cannot be written ({why}). "
            "Set POCL_CACHE_DIR to a folder that can."
        )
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


def _pocl_cache() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pocl", "kcache")
    return Path(os.environ.get("POCL_CACHE_DIR") or usual)


def _why_unwritable(folder: Path) -> str | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=folder):
            return None
    except OSError as error:
        return error.strerror
