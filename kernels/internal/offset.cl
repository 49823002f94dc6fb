// Put before a captured kernel that was launched with a global offset, which a job does not have.

#define LAB_START(d) ((d == 0) * LAB_START_0 + (d == 1) * LAB_START_1 + (d == 2) * LAB_START_2)
#if __OPENCL_C_VERSION__ >= 120  // each unit of a linked program has these functions
#define LAB_OFFSET_FUNCTION static __attribute__((always_inline)) size_t
#else
#define LAB_OFFSET_FUNCTION __attribute__((always_inline)) size_t
#endif
LAB_OFFSET_FUNCTION lab_start(uint d) { return LAB_START(d); }
LAB_OFFSET_FUNCTION lab_shifted_id(uint d) { return get_global_id(d) + LAB_START(d); }
#undef get_global_id
#undef get_global_offset
#define get_global_id lab_shifted_id
#define get_global_offset lab_start
