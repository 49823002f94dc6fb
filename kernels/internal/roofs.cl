// What lab.roofline times besides the probe's kernels. A kernel is held to the best of those
// that read and write as it does.

kernel void triad(global ELEMENT *out, global const ELEMENT *b, global const ELEMENT *c)
{
    size_t i = get_global_id(0);
    out[i] = b[i] + c[i];
}

kernel void update(global ELEMENT *x, global const ELEMENT *b)
{
    size_t i = get_global_id(0);
    x[i] += b[i];
}

kernel void fill(global ELEMENT *out)
{
    out[get_global_id(0)] = 1;
}

kernel void only_read(global ELEMENT *b, global const ELEMENT *c)
{
    size_t i = get_global_id(0);
    ELEMENT sum = b[i] + c[i];
    if (dot(sum, sum) == 1)  // never, but no compiler can know that
        b[0] = sum;
}

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
// 128 operations a step, as in the probe's multiply_add.
kernel void multiply_add_doubles(global double *out, int steps)
{
    double8 a = get_global_id(0), b = a + 1, c = a + 2, d = a + 3;
    double8 scale = 0.5 + out[0] * (double8)(0, 1, 2, 3, 4, 5, 6, 7);
    for (int step = 0; step < 2 * steps; step += 16)
        SIXTEEN_STEPS;
    double8 sum = a + b + c + d;
    if (dot(sum.lo, sum.hi) == out[0] - 1)
        out[0] = sum.s0;
}
#endif
