// Jacobi's method for (4 + leak) u - (the sum of u's four neighbours) = heat: the steady
// temperature of a heated plate that leaks heat everywhere, and whose rim is held at zero.
kernel void relax(global const float *heat, global const float *before, global float *after,
                  int side, float inverse_diagonal)
{
    int x = get_global_id(0), y = get_global_id(1);
    size_t i = (size_t)y * side + x;
    float above = y > 0 ? before[i - side] : 0, below = y < side - 1 ? before[i + side] : 0;
    float left = x > 0 ? before[i - 1] : 0, right = x < side - 1 ? before[i + 1] : 0;
    after[i] = (heat[i] + above + below + left + right) * inverse_diagonal;
}

// The residual of an iterate is the diagonal times the change that one more sweep makes to it.
// Each work-item finds the largest among BATCH cells, and each group among its work-items.
kernel void residual(global const float *before, global const float *after, global float *largest,
                     local float *own, long cells, float diagonal)
{
    size_t item = get_local_id(0), items = get_local_size(0);
    size_t first = get_group_id(0) * items * BATCH + item;
    float change = 0;
    for (int k = 0; k < BATCH; k++) {
        size_t i = first + k * items;
        if (i < cells)
            change = fmax(change, fabs(after[i] - before[i]));
    }
    own[item] = change;
    for (size_t reach = items / 2; reach > 0; reach /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < reach)
            own[item] = fmax(own[item], own[item + reach]);
    }
    if (item == 0)
        largest[get_group_id(0)] = own[0] * diagonal;
}
