"""Does the change that a roofline's finding names save what the finding says it may?"""

from typing import NamedTuple

import numpy as np

import lab
from benchmarks.report import Report

_SOURCE = """
kernel void transpose(global float *out, global const float *x, int n) {
    out[get_global_id(0) * n + get_global_id(1)] = x[get_global_id(1) * n + get_global_id(0)];
}
kernel void transpose_repaired(global float *out, global const float *x, int n) {
    local float tile[16][17];
    int i = get_local_id(0), j = get_local_id(1);
    tile[j][i] = x[get_global_id(1) * n + get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    out[(get_group_id(0) * 16 + j) * n + get_group_id(1) * 16 + i] = tile[i][j];
}

kernel void product(global float *out, global const float *x, int n) {
    int column = get_global_id(0), row = get_global_id(1);
    float sum = 0;
    for (int k = 0; k < n; k++) sum += x[row * n + k] * x[k * n + column];
    out[row * n + column] = sum;
}
kernel void product_repaired(global float *out, global const float *x, int n) {
    int column = get_global_id(0), row = 8 * get_global_id(1);
    float sums[8] = {0};
    for (int k = 0; k < n; k++) {
        #pragma unroll
        for (int r = 0; r < 8; r++) sums[r] += x[(row + r) * n + k] * x[k * n + column];
    }
    for (int r = 0; r < 8; r++) out[(row + r) * n + column] = sums[r];
}

kernel void decay(global float *out, global const float *x, int n) {
    float value = x[get_global_id(0)];
    for (int k = 0; k < n; k++) value = value * 0.99 + 0.01;
    out[get_global_id(0)] = value;
}
kernel void decay_repaired(global float *out, global const float *x, int n) {
    float value = x[get_global_id(0)];
    for (int k = 0; k < n; k++) value = value * 0.99f + 0.01f;
    out[get_global_id(0)] = value;
}

kernel void count(global int *out, global const float *x, int n) {
    atomic_inc(out + (int)(x[get_global_id(0)] * n));
}
kernel void count_repaired(global int *out, global const float *x, int n) {
    local int own[256];
    own[get_local_id(0)] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    atomic_inc(own + (int)(x[get_global_id(0)] * n));
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) < n) atomic_add(out + get_local_id(0), own[get_local_id(0)]);
}

kernel void scale(global float *out, global const float *x, int n) {
    out[get_global_id(0)] = n * x[get_global_id(0)];
}
"""
_NOISE_PERCENT = 5  # of the kernel's time, as for the bounds of a timeline's findings


class _Repair(NamedTuple):
    cause: str
    change: str
    before: lab.Job
    after: lab.Job


def repairs(report: Report, selector: str) -> None:
    device = lab.devices(selector)[0]
    for cause, change, *jobs in _repairs(4096 if device.kind == "gpu" else 1024):
        for job in jobs:
            lab.run(job, devices=device)
        np.testing.assert_allclose(*(job.args[0] for job in jobs), rtol=1e-3)
        before, after = (lab.roofline(job, device) for job in jobs)
        seconds = before.table.seconds[0]
        saved = 1 - after.table.seconds[0] / seconds
        found = {each.cause: each.seconds / seconds for each in reversed(before.explain())}
        said = found.get(cause, 0)
        report.say(f"{cause}, {change}: said {said:.0%}, saved {saved:.0%}. All: {list(found)}")
        report.target(f"{cause}: % saved − % said", 100 * (saved - said), "≤", _NOISE_PERCENT)


def _repairs(n: int) -> list[_Repair]:
    x, half = np.random.default_rng(0).random(n * n, np.float32), n // 2

    def job(name: str, size: object, group: object, scalar: int) -> lab.Job:
        out = np.zeros(scalar, np.int32) if name.startswith("count") else np.zeros_like(x)
        return lab.Job(lab.Kernel(_SOURCE, name), size, [out, x, scalar], group)

    def pair(name: str, *launch: object) -> list[lab.Job]:
        return [job(name, *launch), job(f"{name}_repaired", *launch)]

    return [
        _Repair("strided", "local tiles", *pair("transpose", (n, n), (16, 16), n)),
        _Repair(
            "reread",
            "eight outputs for each work-item",
            job("product", (half, half), (32, 8), half),
            job("product_repaired", (half, half // 8), (32, 8), half),
        ),
        _Repair("double", "two literals get their f", *pair("decay", half**2, 256, 200)),
        _Repair("atomics", "a local histogram", *pair("count", n * n, 256, 16)),
        _Repair("group-size", "groups of 256", *(job("scale", n * n, g, 2) for g in (4, 256))),
    ]
