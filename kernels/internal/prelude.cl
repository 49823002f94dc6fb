// Put before the user's source. A chunk is launched with a global offset, which shifts only
// get_global_id; these make the other work-item functions answer as in the unsplit launch.

#if __OPENCL_C_VERSION__ >= 120  // each unit of a linked program has this prelude
#define LAB_STATIC static
#else
#define LAB_STATIC
#endif

#ifdef LAB_UNEVEN_GROUPS
#define LAB_LOCAL_SIZE get_enqueued_local_size
#else
#define LAB_LOCAL_SIZE get_local_size
#endif

// PoCL 7 cannot link these calls with a variable dimension, which is also what its optimiser
// would make of a branch for each; nor, without its optimiser, from a function not inlined.
#define LAB_FUNCTION LAB_STATIC __attribute__((always_inline)) size_t
#define LAB_EACH(f) ((d == 0) * (f(0)) + (d == 1) * (f(1)) + (d == 2) * (f(2)))

#if defined LAB_LOW_BITS
// A range of 2^31 items or more goes in short launches. The third dimension's offset carries the
// high bits of the first's, and the sizes are compiled in.
#define LAB_SHIFT_0 (get_global_offset(2) << LAB_LOW_BITS)
#define LAB_SHIFT_1 0
#define LAB_SHIFT_2 (-get_global_offset(2))

#elif defined LAB_CODE_BITS
// The source may ask for the size of the range, so each chunk brings it along. The low bits of the
// third offset give the range's dimensions, and 1 + the axis that is cut. The second offset is then
// the size along that axis, and the rest of the third is the true offset of axis 1 or 2.
#define LAB_CUT (get_global_offset(2) >> 2 & 3)
#define LAB_REST (get_global_offset(2) >> LAB_CODE_BITS)
#define LAB_DIMENSIONS (LAB_CUT ? get_global_offset(2) & 3 : get_work_dim())
#define LAB_SHIFT_0 0
#define LAB_SHIFT_1 ((LAB_CUT == 2) * LAB_REST - (LAB_CUT != 0) * get_global_offset(1))
#define LAB_SHIFT_2 ((LAB_CUT != 2) * LAB_REST - get_global_offset(2))
#define LAB_WHOLE(n) \
    ((LAB_CUT == n + 1) * get_global_offset(1) + (LAB_CUT != n + 1) * get_global_size(n))
#define LAB_SIZE_0 LAB_WHOLE(0)
#define LAB_SIZE_1 LAB_WHOLE(1)
#define LAB_SIZE_2 LAB_WHOLE(2)

#else
#define LAB_SHIFT_0 0
#define LAB_SHIFT_1 0
#define LAB_SHIFT_2 0
#endif

#define LAB_GROUP(n) get_group_id(n) + (get_global_offset(n) + LAB_SHIFT_##n) / LAB_LOCAL_SIZE(n)
LAB_FUNCTION lab_group_id(uint d) { return LAB_EACH(LAB_GROUP); }
LAB_FUNCTION lab_global_offset(uint d) { return 0; }

#ifdef LAB_DIMENSIONS
#define LAB_ID(n) get_global_id(n) + LAB_SHIFT_##n
#define LAB_SIZE(n) LAB_SIZE_##n
#define LAB_GROUPS(n) (LAB_SIZE_##n + LAB_LOCAL_SIZE(n) - 1) / LAB_LOCAL_SIZE(n)
LAB_FUNCTION lab_global_id(uint d) { return LAB_EACH(LAB_ID); }
LAB_FUNCTION lab_global_size(uint d) { return LAB_EACH(LAB_SIZE) + (d > 2); }
LAB_FUNCTION lab_num_groups(uint d) { return LAB_EACH(LAB_GROUPS) + (d > 2); }
LAB_FUNCTION lab_work_dim(void) { return LAB_DIMENSIONS; }
#if __OPENCL_C_VERSION__ >= 200
LAB_FUNCTION lab_global_linear_id(void)
{
    return (lab_global_id(2) * LAB_SIZE_1 + lab_global_id(1)) * LAB_SIZE_0 + lab_global_id(0);
}
#undef get_global_linear_id
#define get_global_linear_id lab_global_linear_id
#endif
#undef get_global_id
#undef get_global_size
#undef get_num_groups
#undef get_work_dim
#define get_global_id lab_global_id
#define get_global_size lab_global_size
#define get_num_groups lab_num_groups
#define get_work_dim() ((uint)lab_work_dim())
#endif

#undef get_group_id
#undef get_global_offset
#define get_group_id lab_group_id
#define get_global_offset lab_global_offset
