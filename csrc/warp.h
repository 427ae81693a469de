/* A checked warp, and the part of it that a CPU may have a quick way for.
 *
 * A position in an image is measured from its corner, so the middle of the first pixel is (0.5, 0.5).
 */
#pragma once

#include "edit.h"

enum { BORDER = 2 }; /* the copies of an edge pixel that a filter can reach */
enum { TAPS = 4 };

typedef struct {
    Filter filter;
    Manner manner;
    bool is_perspective, has_fill;
    uint8_t fill[4];
    double matrix[8]; /* takes a position in the result to its source */
    int channels, height, width;

    /* The source with its border, as four bytes for each pixel. Before it lie TAPS lines that begin with a
     * square of the fill, which is the source of every pixel that has none. */
    uint8_t *samples;
    size_t pitch; /* in pixels */
} Warp;

/* Where in `samples` a pixel of the source lies. */
INLINE size_t place_of(const Warp *warp, int x, int y) {
    return (size_t)(y + TAPS + BORDER) * warp->pitch + (size_t)(x + BORDER);
}

/* The most error of a level in float32. Those of the weights make at most 2^-13 of it along each axis, and
 * the roundings of the sums, which stay below 512, another 2^-13. torch's own sums are off by less than the
 * rest. */
static const float LEVEL_ERROR = 0x1p-11F;

enum { ESTIMATED_SIDE = 1 << 19 }; /* It keeps a position within the fixed point of an estimate. */

/* Write a line of the result from its positions, into planes that lie `pitch` apart. List the pixels that
 * may be wrong in `doubts`, and return their number. Every array has SLACK spare elements. */
typedef int Estimate(const Warp *warp, const double *xs, const double *ys, uint8_t *planes, size_t pitch,
                     int *doubts);

#ifdef __x86_64__
Estimate estimate_avx2;
#endif
