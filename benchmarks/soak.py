"""Many mixed runs and new jobs, to see that memory, threads and file handles stay flat."""

import gc
import os
import random
import shutil
import subprocess

import numpy as np

import lab
from benchmarks.memory import status_bytes
from benchmarks.report import Report

_ADD = "kernel void add(global int *a, global const int *b) { a += get_global_id(0); *a += *b; }"
_PLANS = [
    {}, {"share": 0.3}, {"chunks": 4, "drive": "callbacks"}, {"transfer": "staged", "chunks": 2},
    {"transfer": "pinned", "policy": "static"}, {"chunks": 3, "on_read": id},
]  # fmt: skip
_N = 2**17


def soak(report: Report, runs: int) -> None:
    """A tenth of the runs are of new work. The first fifth is for the caches to fill."""
    choose, kernel, one = random.Random(0).choice, lab.Kernel(_ADD), np.ones(1, np.int32)

    def new_work() -> tuple[object, object, list[dict[str, object]]]:
        x = choose([np.asarray, np.asarray, lab.Buffer])(np.zeros(_N, np.int32))
        job = lab.Job(kernel, _N, [choose([x, lab.InOut(x, rows=1)]), lab.In(one)])
        return choose(
            [(job, x, _PLANS), (job, x, _PLANS), (lab.Chain([job]), x, [{}]), ([job], x, [{}])]
        )

    for done in range(runs):
        if done == runs // 5:
            before = _usage()
        if done % 10 == 0:
            work, x, plans = new_work()
        lab.run(work, devices="pair", **choose(plans))
        assert ((x.get() if isinstance(x, lab.Buffer) else x) == done % 10 + 1).all()
    limits = {"MB": 32, "threads": 4, "file handles": 4, "MB on the GPU": 32}
    for what, used in _usage().items():
        report.target(f"{runs:,} mixed runs: more {what}", used - before[what], "≤", limits[what])


def _usage() -> dict[str, float]:
    gc.collect()
    usage = {
        "MB": status_bytes("VmRSS") / 1e6,
        "threads": len(os.listdir("/proc/self/task")),
        "file handles": len(os.listdir("/proc/self/fd")),
    }
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        usage["MB on the GPU"] = (
            sum(map(float, subprocess.check_output(query).split())) * 2**20 / 1e6
        )
    return usage
