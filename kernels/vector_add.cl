// One addition for every twelve bytes moved: bound by memory and the link, never by arithmetic.
kernel void vector_add(global int *a, global const int *b)
{
    size_t i = get_global_id(0);
    a[i] += b[i];
}
