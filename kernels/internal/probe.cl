// What lab.probe times. ELEMENT is the type that the device streams best.

kernel void nothing(global float *out) {}

kernel void stream(global ELEMENT *out, global const ELEMENT *in)
{
    out[get_global_id(0)] = in[get_global_id(0)];
}

// Four chains, so that one's latency hides behind the others'. The steps are written out, since
// PoCL keeps a loop's variables in memory between its iterations.
#define STEP a = a * scale + scale, b = b * scale + scale, c = c * scale + scale, d = d * scale + scale
#define SIXTEEN_STEPS STEP, STEP, STEP, STEP, STEP, STEP, STEP, STEP, \
                      STEP, STEP, STEP, STEP, STEP, STEP, STEP, STEP

// 128 operations a step.
kernel void multiply_add(global float *out, int steps)
{
    float16 a = get_global_id(0), b = a + 1, c = a + 2, d = a + 3;
    float16 scale = 0.5f + out[0] * (float16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    for (int step = 0; step < steps; step += 16)
        SIXTEEN_STEPS;
    float16 sum = a + b + c + d;
    float4 fewer = sum.lo.lo + sum.lo.hi + sum.hi.lo + sum.hi.hi;
    if (dot(fewer, fewer) == out[0] - 1)  // never, but no compiler can know that
        out[1] = fewer.x;
}
