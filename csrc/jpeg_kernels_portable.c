/* The JPEG kernels in plain C, written so that a compiler can vectorise them. */
#include <stdlib.h>
#include <string.h>

#include "jpeg_kernels.h"

/* Transform each column, and round off `shift` bits. No sum of 16-bit inputs overflows. */
INLINE void transform_columns(const int16_t *restrict in, int shift, int32_t *restrict out) {
    for (int x = 0; x < 8; x++) {
        int32_t half = 1 << (shift - 1);
        int32_t sum = in[x] * DCT_ONE + in[32 + x] * DCT_ONE + half;
        int32_t difference = in[x] * DCT_ONE - in[32 + x] * DCT_ONE + half;
        int32_t outer = in[16 + x] * DCT_EVEN[0][0] + in[48 + x] * DCT_EVEN[0][1];
        int32_t inner = in[16 + x] * DCT_EVEN[1][0] + in[48 + x] * DCT_EVEN[1][1];
        int32_t even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};
        for (int n = 0; n < 4; n++) {
            int32_t odd = in[8 + x] * DCT_ODD[n][0] + in[24 + x] * DCT_ODD[n][1] +
                          in[40 + x] * DCT_ODD[n][2] + in[56 + x] * DCT_ODD[n][3];
            out[8 * n + x] = (even[n] + odd) >> shift;
            out[8 * (7 - n) + x] = (even[n] - odd) >> shift;
        }
    }
}

static bool inverse_dct(int16_t *restrict blocks, int count, const int16_t *restrict quantiser,
                        uint8_t *restrict lines, size_t pitch) {
    int sizes = 0;
    for (int i = 0; i < count; i++, blocks += 64, lines += 8) {
        int16_t in[64];
        int32_t out[64];
        uint8_t samples[64];
        for (int k = 0; k < 64; k++)
            in[k] = (int16_t)(blocks[k] * quantiser[k]);
        memset(blocks, 0, sizeof in);
        transform_columns(in, COLUMN_SHIFT, out);
        for (int k = 0; k < 64; k++)
            sizes |= abs(out[k]);
        for (int y = 0; y < 8; y++)
            for (int x = 0; x < 8; x++)
                in[8 * x + y] = (int16_t)out[8 * y + x];
        transform_columns(in, ROW_SHIFT, out);
        for (int k = 0; k < 64; k++)
            samples[k] = to_byte((int16_t)(out[k] + 128));
        for (int y = 0; y < 8; y++)
            for (int x = 0; x < 8; x++)
                lines[y * pitch + x] = samples[8 * x + y];
    }
    return sizes < COLUMN_LIMIT;
}

static void widen_chroma(const uint8_t *restrict near, const uint8_t *restrict far, int count, int even_bias,
                         int odd_bias, uint8_t *restrict wide) {
    for (ptrdiff_t i = 0; i < count; i++) {
        int middle = 3 * (3 * near[i] + far[i]);
        wide[2 * i] = (uint8_t)((uint16_t)(middle + 3 * near[i - 1] + far[i - 1] + even_bias) >> 4);
        wide[2 * i + 1] = (uint8_t)((uint16_t)(middle + 3 * near[i + 1] + far[i + 1] + odd_bias) >> 4);
    }
}

static void to_rgb(const uint8_t *restrict luma, const uint8_t *restrict cb, const uint8_t *restrict cr,
                   int count, uint8_t *restrict planes, size_t pitch) {
    for (int i = 0; i < count; i++) {
        int blue = cb[i] - 128, red = cr[i] - 128, half = 1 << 15;
        planes[i] = to_byte((int16_t)(luma[i] + ((CR_TO_RED * red + half) >> 16)));
        planes[pitch + i] =
            to_byte((int16_t)(luma[i] + ((CB_TO_GREEN * blue + CR_TO_GREEN * red + half) >> 16)));
        planes[2 * pitch + i] = to_byte((int16_t)(luma[i] + ((CB_TO_BLUE * blue + half) >> 16)));
    }
}

const JpegKernels portable_jpeg_kernels = {
    .inverse_dct = inverse_dct,
    .widen_chroma = widen_chroma,
    .to_rgb = to_rgb,
};
