/* The colour loops for any CPU. */
#include "color_loops.h"

const ColorKernels portable_color_kernels = COLOR_KERNELS;
