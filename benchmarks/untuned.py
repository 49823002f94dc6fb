"""Kernels as they are first written, for the section `variants`."""

import os

import numpy as np

import lab

SOURCE = """
kernel void product(global float *a, global float *b, global float *c, int n) {
    int row = get_global_id(0), column = get_global_id(1);
    c[row * n + column] = 0;
    for (int k = 0; k < n; k++)
        c[row * n + column] += a[row * n + k] * b[k * n + column];
}

kernel void convolve(global float *image, global float *weights, global float *out,
                     int n, int radius) {
    int x = get_global_id(0), y = get_global_id(1), side = 2 * radius + 1;
    float sum = 0;
    for (int j = -radius; j <= radius; j++)
        for (int i = -radius; i <= radius; i++)
            sum += weights[(j + radius) * side + i + radius]
                 * image[clamp(y + j, 0, n - 1) * n + clamp(x + i, 0, n - 1)];
    out[y * n + x] = sum;
}

kernel void transpose(global float *x, global float *y, int n) {
    int column = get_global_id(0), row = get_global_id(1);
    y[column * n + row] = x[row * n + column];
}

kernel void pool(global float *x, global float *y, int n, int window) {
    int i = get_group_id(0) * get_local_size(0) + get_local_id(0), side = n / window;
    float best = -INFINITY;
    for (int k = 0; k < window * window; k++)
        best = fmax(best, x[(i / side * window + k / window) * n + i % side * window + k % window]);
    y[i] = best;
}

kernel void gravity(global float4 *bodies, global float4 *pulls, int n) {
    int i = get_global_id(0);
    pulls[i] = 0;
    for (int j = 0; j < n; j++) {
        float3 way = bodies[j].xyz - bodies[i].xyz;
        float inverse = rsqrt(dot(way, way) + 0.01f);
        pulls[i].xyz += bodies[j].w * inverse * inverse * inverse * way;
    }
}

kernel void saxpy(global float *y, global float *x, float a) {
    y[get_global_id(0)] += a * x[get_global_id(0)];
}
"""
_SCALE = 4 if any(each.kind == "gpu" for each in lab.devices()) else 1
_N, _SMALL, _BODIES = 1024 * _SCALE, 256 * _SCALE, 2048 * _SCALE**2


def _case(name, global_size, local_size, *args):
    """An int in a list is the length of an array."""

    def make():
        random = np.random.default_rng(int(os.environ.get("CORPUS_SEED", 1))).random
        made = [random(each[0], np.float32) if isinstance(each, list) else each for each in args]
        return SOURCE, name, [], global_size, local_size, made

    return name, make


CASES = dict([
    _case("product", (_SMALL,) * 2, (16, 16), *[[_SMALL**2]] * 3, np.int32(_SMALL)),
    _case("convolve", (_N, _N), None, [_N**2], [25], [_N**2], np.int32(_N), np.int32(2)),
    _case("transpose", (2 * _N,) * 2, (64, 1), *[[4 * _N**2]] * 2, np.int32(2 * _N)),
    _case("pool", (_N**2,), (64,), [4 * _N**2], [_N**2], np.int32(2 * _N), np.int32(2)),
    _case("gravity", (_BODIES,), None, *[[4 * _BODIES]] * 2, np.int32(_BODIES)),
    _case("saxpy", (4 * _N**2,), None, *[[4 * _N**2]] * 2, np.float32(2)),
])  # fmt: skip
