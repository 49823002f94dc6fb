// Put before the user's source. A chunk is launched with a global offset, which shifts only
// get_global_id; these make the other work-item functions answer as in the unsplit launch.

// PoCL 7 cannot link these calls with a variable dimension, which is also what its optimiser
// would make of a branch for each; nor, without its optimiser, from a function not inlined.
#define LAB_FUNCTION __attribute__((always_inline)) size_t

// In a long range, the third dimension's offset carries the high bits of the first's.
#ifdef LAB_LOW_BITS
#define LAB_HIGH (get_global_offset(2) << LAB_LOW_BITS)
#define LAB_OFFSET(n) ((n < 2) * get_global_offset(n) + (n == 0) * LAB_HIGH)
LAB_FUNCTION lab_global_id(uint d)
{
    return (d == 0) * (get_global_id(0) + LAB_HIGH) + (d == 1) * get_global_id(1);
}
#undef get_global_id
#undef get_work_dim
#define get_global_id lab_global_id
#define get_work_dim() ((uint)LAB_DIMENSIONS)
#else
#define LAB_OFFSET(n) get_global_offset(n)
#endif

#define LAB_GROUP(n) (d == n) * (get_group_id(n) + LAB_OFFSET(n) / get_local_size(n))
LAB_FUNCTION lab_group_id(uint d) { return LAB_GROUP(0) + LAB_GROUP(1) + LAB_GROUP(2); }
LAB_FUNCTION lab_global_offset(uint d) { return 0; }
#undef get_group_id
#undef get_global_offset
#define get_group_id lab_group_id
#define get_global_offset lab_global_offset

// The range is compiled in only for sources that ask for it, so the rest share one program.
#ifdef LAB_SIZE_0
LAB_FUNCTION lab_global_size(uint d)
{
    return d == 0 ? LAB_SIZE_0 : d == 1 ? LAB_SIZE_1 : d == 2 ? LAB_SIZE_2 : 1;
}
#define LAB_GROUPS(n) (d == n) * (LAB_SIZE_##n / get_local_size(n))
LAB_FUNCTION lab_num_groups(uint d)
{
    return LAB_GROUPS(0) + LAB_GROUPS(1) + LAB_GROUPS(2) + (d > 2);
}
#undef get_global_size
#undef get_num_groups
#define get_global_size lab_global_size
#define get_num_groups lab_num_groups

#if __OPENCL_C_VERSION__ >= 200
LAB_FUNCTION lab_global_linear_id(void)
{
    return (get_global_id(2) * LAB_SIZE_1 + get_global_id(1)) * LAB_SIZE_0 + get_global_id(0);
}
#undef get_global_linear_id
#define get_global_linear_id lab_global_linear_id
#endif
#endif
