// Steps until each pixel's point escapes. Rows near the real axis cost far more than the rest.

// A fused multiply-add rounds differently, and near the set's edge that changes the count.
#pragma OPENCL FP_CONTRACT OFF

kernel void mandelbrot(global int *steps, int width, float left, float pixel, int limit)
{
    size_t x = get_global_id(0), y = get_global_id(1);
    float c_re = left + x * pixel, c_im = y * pixel * 0.5f;
    float re = 0, im = 0;
    int step = 0;
    for (; step < limit && re * re + im * im <= 4; step++) {
        float next_re = re * re - im * im + c_re;
        im = 2 * re * im + c_im;
        re = next_re;
    }
    steps[y * width + x] = step;
}
