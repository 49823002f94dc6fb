// What a driver declares before a user's source. Only the lab's own clang reads this.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL EXTENSION cl_khr_fp64 : enable

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
typedef __INTPTR_TYPE__ intptr_t;
typedef __UINTPTR_TYPE__ uintptr_t;
typedef uint cl_mem_fence_flags;

#define as_size_t(x) __builtin_astype((x), size_t)
#define NULL ((void *)0)
#define CHAR_BIT 8
#define SCHAR_MAX 127
#define SCHAR_MIN (-128)
#define CHAR_MAX SCHAR_MAX
#define CHAR_MIN SCHAR_MIN
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-32768)
#define USHRT_MAX 65535
#define INT_MAX 0x7fffffff
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xffffffffU
#define LONG_MAX 0x7fffffffffffffffL
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 0xffffffffffffffffUL
#define MAXFLOAT FLT_MAX
#define INFINITY __builtin_inff()
#define HUGE_VALF INFINITY
#define HUGE_VAL __builtin_inf()
#define NAN __builtin_nanf("")
#define CLK_LOCAL_MEM_FENCE 1
#define CLK_GLOBAL_MEM_FENCE 2
#define CLK_IMAGE_MEM_FENCE 4
#define CLK_NORMALIZED_COORDS_FALSE 0
#define CLK_NORMALIZED_COORDS_TRUE 1
#define CLK_ADDRESS_NONE 0
#define CLK_ADDRESS_CLAMP_TO_EDGE 2
#define CLK_ADDRESS_CLAMP 4
#define CLK_ADDRESS_REPEAT 6
#define CLK_ADDRESS_MIRRORED_REPEAT 8
#define CLK_FILTER_NEAREST 16
#define CLK_FILTER_LINEAR 32
#define kernel_exec(n, type) kernel
#define __kernel_exec(n, type) kernel

int printf(constant const char *, ...);

#if __OPENCL_C_VERSION__ >= 200
#define ATOMIC_VAR_INIT(x) (x)
#define __opencl_subgroup_builtins 1
#define cl_khr_subgroups 1
#define __opencl_c_atomic_order_acq_rel 1
#define __opencl_c_atomic_order_seq_cst 1
#define __opencl_c_atomic_scope_device 1
#define __opencl_c_atomic_scope_all_devices 1
#define __opencl_c_generic_address_space 1
#define __opencl_c_work_group_collective_functions 1
typedef enum memory_order {
    memory_order_relaxed, memory_order_acquire = 2, memory_order_release, memory_order_acq_rel,
    memory_order_seq_cst
} memory_order;
typedef enum memory_scope {
    memory_scope_work_item, memory_scope_work_group, memory_scope_device,
    memory_scope_all_svm_devices, memory_scope_all_devices = 3, memory_scope_sub_group
} memory_scope;
#else
#define __opencl_c_named_address_space_builtins 1
#endif

// In an expression, a version could be any number. An #if takes the variable for 0, and so gets the
// usual version, which is a guess that the driver's own branches are later held against.
extern constant int lab_unknown;
#undef __OPENCL_C_VERSION__
#undef __clang_major__
#undef __clang_minor__
#define __OPENCL_VERSION__ (300 + lab_unknown)
#define __OPENCL_C_VERSION__ (120 + lab_unknown)
#define FP_ILOGB0 lab_unknown
#define FP_ILOGBNAN lab_unknown
#define __clang_major__ (16 + lab_unknown)
#define __clang_minor__ lab_unknown

// What a kernel assumes is no use of an array. The reader allows for it in their alignments.
#define __builtin_assume(condition)
