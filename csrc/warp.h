/* An affine warp with Pillow's bilinear or bicubic filter and its hard edge. It is exact to about one level.
 */
#pragma once

#include "common.h"
#include "weights.h"

typedef struct {
    const uint8_t *source; /* interleaved pixels, with no gaps */
    uint8_t *target;       /* of the same size */
    int height, width, channels;
    double matrix[6]; /* takes a point (x, y, 1) of the target to the source, both measured from the corner */
    Filter filter;
    uint8_t fill[3];
} Warp;

/* Call it once, before any warp. */
void warp_init(void);

/* Tell whether the CPU has AVX2, without which OpenCV's warp is quicker, and every position fits the
 * fixed point. `warp_image` trusts a warp that passes. */
bool warp_is_possible(const Warp *warp);

/* Return false if memory ran out. */
bool warp_image(const Warp *warp);
