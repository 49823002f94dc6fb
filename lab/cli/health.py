"""Whether each device works."""

import subprocess
import sys

import numpy as np

from lab.compiler.kernel import Kernel
from lab.devices import loader
from lab.devices.discovery import Device
from lab.devices.selectors import address_of, at_address
from lab.engine.run import plan_for, run_work
from lab.experiments.children import calling, crash_of
from lab.jobs.job import Job, Out
from lab.records.errors import LabError
from lab.records.files import KERNELS

_PATIENCE_SECONDS = 120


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
