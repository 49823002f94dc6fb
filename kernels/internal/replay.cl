// The steps of a captured chain that were not kernels. ELEMENT is the type that they move.

kernel void captured_upload(global ELEMENT *buffer, global const ELEMENT *uploaded)
{
    buffer[get_global_id(0)] = uploaded[get_global_id(0)];
}

kernel void captured_copy(global ELEMENT *target, global const ELEMENT *source)
{
    target[get_global_id(0)] = source[get_global_id(0)];
}

kernel void captured_fill(global ELEMENT *buffer, global const ELEMENT *pattern, uint length)
{
    buffer[get_global_id(0)] = pattern[get_global_id(0) & (length - 1)];
}
