// What lab.roofline times besides the probe's kernels. A kernel is held to the best of those
// that read and write as it does.

#define FOUR(x) (x, x, x, x)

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

// 128 operations a step. A GPU does each pair of them in one instruction, as it may a hash's.
#define MIX a += b + key, c += d + key, b ^= c & key, d ^= a & key
kernel void integers(global uint *out, int steps)
{
    uint16 a = get_global_id(0), b = a + 1, c = a + 2, d = a + 3;
    uint16 key = ~out[0] + (out[1] + 2) * (uint16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    for (int step = 0; step < steps; step += 16)
        FOUR(FOUR(MIX));
    uint16 sum = a + b + c + d;
    uint4 fewer = sum.lo.lo + sum.lo.hi + sum.hi.lo + sum.hi.hi;
    if (fewer.x + fewer.y + fewer.z + fewer.w == out[0] - 1)
        out[2] = fewer.x;
}

// 64 special functions a step. Which of the two is quicker depends on the device.
#define SPECIAL(name, f) \
    kernel void name(global float *out, int steps) \
    { \
        float16 scale = 1.5f + out[0] * (float16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15); \
        float16 a = scale + get_global_id(0), b = a + 1, c = a + 2, d = a + 3; \
        for (int step = 0; step < steps; step += 4) \
            FOUR((a = f(a) + scale, b = f(b) + scale, c = f(c) + scale, d = f(d) + scale)); \
        float16 sum = a + b + c + d; \
        float4 fewer = sum.lo.lo + sum.lo.hi + sum.hi.lo + sum.hi.hi; \
        if (dot(fewer, fewer) == out[0] - 1) \
            out[1] = fewer.x; \
    }
SPECIAL(inverse_roots, native_rsqrt)
SPECIAL(reciprocals, native_recip)

// The rest are no roofs. They give the usual rate of one kind of operation, in a loop of scalars as
// most kernels have. Each does 4 a step. `out` has an element for each work-item, and all are 0.
#define USUAL(name, type, step) \
    kernel void usual_##name(global type *out, int steps) \
    { \
        local type tile[512]; \
        type own[64] = {0}; \
        int i = get_global_id(0), me = get_local_id(0); \
        type s = 3 + out[0], a = s + me, b = a + 1, c = a + 2, d = a + 3; \
        for (int k = me; k < 512; k += get_local_size(0)) \
            tile[k] = out[k]; \
        barrier(CLK_LOCAL_MEM_FENCE); \
        for (int k = 0; k < steps; k++) { \
            step; \
        } \
        if (a + b + c + d == s - 4) \
            out[i] = a; \
    }
#define EACH(f) a = f(a), b = f(b), c = f(c), d = f(d)
#define FUNCTIONS a = exp(-a) + s, b = log(b) + s, c = sin(c) + s, d = pow(d, s / 4) + s
#define QUOTIENT(x) (0x7fffffff - x) / (s + k)
#define FROM(array) int at = me + (k & 255); \
    a += array[at], b += array[at + 32], c += array[at + 64], d += array[at + 96]
#define EXCHANGE tile[me] = a; barrier(CLK_LOCAL_MEM_FENCE); a += tile[me ^ 1]; barrier(CLK_LOCAL_MEM_FENCE)

USUAL(chain, float, FOUR(a = a * (s - 2.5f) + s))
USUAL(roots, float, (a = s / a + s, b = s / b + s, c = sqrt(c) + s, d = sqrt(d) + s))
USUAL(functions, float, FUNCTIONS)
USUAL(divisions, int, EACH(QUOTIENT))
USUAL(global_accesses, int, FROM(out))
USUAL(local_accesses, int, FROM(tile))
USUAL(private_accesses, int, (
    own[(me + k) & 63] = b, b += own[(k - me) & 63], own[(me - k) & 63] = d, d += own[(me ^ k) & 63]))
USUAL(barriers, int, EXCHANGE; EXCHANGE)
USUAL(atomics, int, FOUR(a += atomic_add(out + 1 + i, k)))

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
USUAL(double_functions, double, FUNCTIONS)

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
