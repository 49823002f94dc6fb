// The mean of a square around each pixel, edges repeated. It reads RADIUS rows beyond its own.
kernel void blur(global const float *image, global float *blurred, int width, int height)
{
    int x = get_global_id(0), y = get_global_id(1);
    float sum = 0;
    for (int dy = -RADIUS; dy <= RADIUS; dy++) {
        size_t row = clamp(y + dy, 0, height - 1);
        for (int dx = -RADIUS; dx <= RADIUS; dx++)
            sum += image[row * width + clamp(x + dx, 0, width - 1)];
    }
    blurred[(size_t)y * width + x] = sum / ((2 * RADIUS + 1) * (2 * RADIUS + 1));
}
