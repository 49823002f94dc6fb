// One sum for each work-group, whose size must be a power of two.
kernel void reduce(global const float *values, global float *sums, local float *partial, ulong n)
{
    size_t i = get_global_id(0), me = get_local_id(0);
    partial[me] = i < n ? values[i] : 0;
    for (size_t width = get_local_size(0) / 2; width > 0; width /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (me < width)
            partial[me] += partial[me + width];
    }
    if (me == 0)
        sums[get_group_id(0)] = partial[0];
}
