/* The inner loops from a JPEG's coefficients to RGB. Their integer arithmetic gives libjpeg-turbo's results.
 *
 * Each may read or write up to SLACK bytes past the end of a line.
 */
#pragma once

#include "common.h"

typedef struct {
    bool uses_avx2;

    /* Turn an even number of blocks into 8 lines of samples, and leave zeros in the blocks. Return false if
     * the coefficients are larger than any image's: libjpeg's results then depend on the CPU. */
    bool (*inverse_dct)(int16_t *blocks, int count, const int16_t *quantiser, uint8_t *lines, size_t pitch);
    /* Make `count` pairs of samples, each weighted 3 to 1 between its two nearest inputs on both axes. It
     * reads one input before the first. The biases are added, in sixteenths, before rounding down. */
    void (*widen_chroma)(const uint8_t *near, const uint8_t *far, int count, int even_bias, int odd_bias,
                         uint8_t *wide);
    void (*to_rgb)(const uint8_t *luma, const uint8_t *cb, const uint8_t *cr, int count, uint8_t *planes,
                   size_t pitch);
} JpegKernels;

extern const JpegKernels portable_jpeg_kernels, avx2_jpeg_kernels;

/* An 8-point inverse DCT, in units of 2^-13. Outputs n and 7 - n are the sum and the difference of an even
 * part, from inputs 0, 2, 4 and 6, and an odd part: ODD[n] times inputs 1, 3, 5 and 7. */
enum { DCT_ONE = 8192 };
static const int16_t DCT_EVEN[2][2] = {{10703, 4433}, {4433, -10704}}; /* times inputs 2 and 6 */
static const int16_t DCT_ODD[4][4] = {
    {11363, 9633, 6437, 2260},
    {9633, -2259, -11362, -6436},
    {6437, -11362, 2261, 9633},
    {2260, -6436, 9633, -11363},
};
enum { COLUMN_SHIFT = 11, ROW_SHIFT = 18 }; /* the bits that are rounded off after each pass */
enum { COLUMN_LIMIT = 8192 };               /* twice what the first pass gives for the strongest image */

/* YCbCr to RGB, in units of 2^-16. */
enum { CR_TO_RED = 91881, CB_TO_GREEN = -22554, CR_TO_GREEN = -46802, CB_TO_BLUE = 116130 };
