// One step of heat spreading over a plate whose edges are insulated.
kernel void stencil(global const float *before, global float *after, int side)
{
    int x = get_global_id(0), y = get_global_id(1);
    size_t row = (size_t)y * side, above = y ? row - side : row;
    size_t below = y < side - 1 ? row + side : row;
    after[row + x] = 0.2f * (before[row + x] + before[above + x] + before[below + x]
                             + before[row + max(x - 1, 0)] + before[row + min(x + 1, side - 1)]);
}
