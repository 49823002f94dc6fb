"""The main cases on Mesa's rusticl, whose groups are small and whose timestamps are not real.

It gets a process with no other driver, because its LLVM can clash with PoCL's.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

REGISTRATION = Path("/etc/OpenCL/vendors/rusticl.icd")
CASES = """
import numpy as np, pyopencl as cl, lab
from lab.workloads import CHAINS, WORKLOADS

assert [device.driver for device in lab.devices("all")] == ["rusticl"]
for name in [*WORKLOADS, *CHAINS]:
    lab.verify(lab.workload(name, 1024), devices="pair")

for transfer in ("auto", "copy", "staged", "pinned", "zero-copy"):
    for drive in ("threads", "callbacks"):
        job = lab.workload("vector_add", 5000)
        a, b = (arg.array for arg in job.args)
        expected = a + b
        run = lab.run(job, devices="pair", chunks=5, transfer=transfer, drive=drive)
        assert np.array_equal(a, expected), (transfer, drive)
assert "where the time went is unknown" in repr(run)
assert not [each for each in run.explain() if not each.is_paid_once]
assert lab.compare(job, devices="pair", repeats=2).together > 0
assert (lab.sweep(job, {"chunks": [1, 2]}, 2, progress=False).table.status == "ok").all()

with lab.Buffer(x := np.zeros(64, np.int32)) as buffer:
    lab.run(lab.Job(lab.workload("fill", 1).kernel, 60, [buffer[4:], 7]))
assert x.tolist() == [0] * 4 + [7] * 60

with lab.capture(jobs=True) as captured:
    queue = cl.CommandQueue(context := cl.Context([lab.devices("cpu")[0].handle]))
    source = "kernel void twice(global int *x) { x[get_global_id(0)] *= 2; }"
    memory = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x)
    cl.Program(context, source).build().twice(queue, x.shape, None, memory).wait()
lab.verify(captured.job("twice"), devices="pair")
print("All passed.")
"""


@pytest.mark.skipif(not REGISTRATION.exists(), reason="this machine has no rusticl")
def test_the_main_cases_pass_on_rusticl(tmp_path):
    (tmp_path / REGISTRATION.name).write_bytes(REGISTRATION.read_bytes())
    alone = os.environ | {"OCL_ICD_VENDORS": str(tmp_path), "RUSTICL_ENABLE": "llvmpipe"}
    child = subprocess.run([sys.executable, "-c", CASES], env=alone, capture_output=True, text=True)
    assert child.stdout.endswith("All passed.\n"), child.stderr[-3000:]
