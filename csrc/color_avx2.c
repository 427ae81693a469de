/* The colour loops for x86-64 CPUs with AVX2. */
#include "color.h"

#ifdef __x86_64__
#define USE_AVX2
#include "color_loops.h"

const ColorKernels avx2_color_kernels = COLOR_KERNELS;
#endif
