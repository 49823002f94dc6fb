// What lab.probe times.

kernel void nothing(global float *out) {}

kernel void stream(global float4 *out, global const float4 *in)
{
    out[get_global_id(0)] = in[get_global_id(0)];
}

// 128 operations a step, in four chains so that one's latency hides behind the others'.
kernel void multiply_add(global float *out, int steps)
{
    float16 a = get_global_id(0), b = a + 1, c = a + 2, d = a + 3;
    float16 scale = 0.5f + out[0] * (float16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    for (int step = 0; step < steps; step++) {
        a = a * scale + scale;
        b = b * scale + scale;
        c = c * scale + scale;
        d = d * scale + scale;
    }
    float16 sum = a + b + c + d;
    float4 fewer = sum.lo.lo + sum.lo.hi + sum.hi.lo + sum.hi.hi;
    if (dot(fewer, fewer) == out[0] - 1)  // never, but no compiler can know that
        out[1] = fewer.x;
}
