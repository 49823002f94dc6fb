// Put after the user's source, to ask the compiler what the typedefs in LAB_TYPES stand for.
// For each it writes the size, and a scalar type's place in the list below (0 for a struct).

#define LAB_SAME(T, U) __builtin_types_compatible_p(T, U)
#define LAB_IS(T, U) (LAB_SAME(T, U) || LAB_SAME(T, U##2) || LAB_SAME(T, U##3) || \
                      LAB_SAME(T, U##4) || LAB_SAME(T, U##8) || LAB_SAME(T, U##16))
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define LAB_IS_DOUBLE(T) LAB_IS(T, double)
#else
#define LAB_IS_DOUBLE(T) 0
#endif

#define LAB_DESCRIBE(T)                                                            \
    *lab_out++ = sizeof(T);                                                        \
    *lab_out++ = LAB_IS(T, char) ? 1 : LAB_IS(T, uchar) ? 2 : LAB_IS(T, short) ? 3 \
               : LAB_IS(T, ushort) ? 4 : LAB_IS(T, int) ? 5 : LAB_IS(T, uint) ? 6  \
               : LAB_IS(T, long) ? 7 : LAB_IS(T, ulong) ? 8 : LAB_IS(T, float) ? 9 \
               : LAB_IS_DOUBLE(T) ? 10 : 0;

__kernel void lab_describe_types(__global uint *lab_out) { LAB_TYPES }
