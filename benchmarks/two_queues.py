"""`python -m benchmarks.two_queues PROGRAM` records the SYCL timeline of the first notebook.

PROGRAM is two_queues.cpp, built with `icpx -fsycl -O2`. Run this where PoCL is the only driver,
since Intel's runtime lets its sub-devices take turns.
"""

import os
import sys
from dataclasses import replace

import lab
from lab.results.timeline import RECORDINGS

# Intel's SYCL runtime takes a CPU only from a driver that looks like Intel's own.
_AS_INTEL = {
    "POCL_DRIVER_VERSION_OVERRIDE": "2026.20.1.0.12",
    "POCL_CPU_VENDOR_ID_OVERRIDE": "32902",
}

if __name__ == "__main__":
    driver = lab.run(lab.workload("fill", 64), devices="pocl").trace.devices[0].driver
    os.environ.update(_AS_INTEL, POCL_AFFINITY="1")
    captured = lab.Program(sys.argv[1:]).capture()
    assert captured.status == 0
    kernels = captured.timeline.spans.query("kind == 'kernel'").tail(4)  # the rest compile
    trace = captured.timeline.between(kernels.queued.min(), kernels.end.max()).trace
    devices = tuple(replace(each, driver=driver) for each in trace.devices)
    named = replace(trace, devices=devices, title="Two SYCL queues")
    lab.Timeline(named).save(RECORDINGS / "sycl-two-queues.json")
