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

// Each pair of pitches is for a row and for a slice, in elements.
kernel void captured_copy_rect(global ELEMENT *target, global const ELEMENT *source,
                               ulong2 target_pitches, ulong2 source_pitches)
{
    size_t x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
    target[x + y * target_pitches.x + z * target_pitches.y] =
        source[x + y * source_pitches.x + z * source_pitches.y];
}
