// Counts byte values, BATCH to a work-item: first within a group, then into the shared bins.
kernel void histogram(global const uchar *values, global uint *bins, ulong n)
{
    local uint counts[256];
    for (size_t bin = get_local_id(0); bin < 256; bin += get_local_size(0))
        counts[bin] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);

    ulong first = get_global_id(0) * BATCH;
    for (ulong i = first; i < min(first + BATCH, n); i++)
        atomic_inc(&counts[values[i]]);
    barrier(CLK_LOCAL_MEM_FENCE);

    for (size_t bin = get_local_id(0); bin < 256; bin += get_local_size(0))
        atomic_add(&bins[bin], counts[bin]);
}
