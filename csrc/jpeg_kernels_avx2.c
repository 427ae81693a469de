/* The JPEG kernels for x86-64 CPUs with AVX2. jpeg_kernels_portable.c shows more plainly what each computes.
 */
#include "jpeg_kernels.h"

#ifdef __x86_64__
#include <string.h>

#include "avx2.h"

/* For each pair of 16-bit values: the first times `a`, plus the second times `b`. */
AVX2 INLINE __m256i weigh(__m256i pairs, int a, int b) {
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32((int)((uint32_t)b << 16 | (uint16_t)a)));
}

/* Pair up the first or the last four values in each half of two vectors. */
AVX2 INLINE __m256i pair_up(__m256i a, __m256i b, int last) {
    return last ? _mm256_unpackhi_epi16(a, b) : _mm256_unpacklo_epi16(a, b);
}

/* Each vector holds one row of two blocks, a block in each half. */
AVX2 INLINE void transform_columns(__m256i *rows, int shift) {
    __m256i out[2][8], half = _mm256_set1_epi32(1 << (shift - 1));
    for (int side = 0; side < 2; side++) {
        __m256i in04 = pair_up(rows[0], rows[4], side), in26 = pair_up(rows[2], rows[6], side);
        __m256i in13 = pair_up(rows[1], rows[3], side), in57 = pair_up(rows[5], rows[7], side);
        __m256i sum = add32(weigh(in04, DCT_ONE, DCT_ONE), half);
        __m256i difference = add32(weigh(in04, DCT_ONE, -DCT_ONE), half);
        __m256i outer = weigh(in26, DCT_EVEN[0][0], DCT_EVEN[0][1]);
        __m256i inner = weigh(in26, DCT_EVEN[1][0], DCT_EVEN[1][1]);
        __m256i even[4] = {add32(sum, outer), add32(difference, inner), sub32(difference, inner),
                           sub32(sum, outer)};
        for (int n = 0; n < 4; n++) {
            __m256i odd =
                add32(weigh(in13, DCT_ODD[n][0], DCT_ODD[n][1]), weigh(in57, DCT_ODD[n][2], DCT_ODD[n][3]));
            out[side][n] = _mm256_srai_epi32(add32(even[n], odd), shift);
            out[side][7 - n] = _mm256_srai_epi32(sub32(even[n], odd), shift);
        }
    }
    for (int y = 0; y < 8; y++)
        rows[y] = _mm256_packs_epi32(out[0][y], out[1][y]);
}

/* Three perfect shuffles transpose 8x8 values. */
AVX2 INLINE void transpose(__m256i *rows) {
    for (int round = 0; round < 3; round++) {
        __m256i shuffled[8];
        for (int y = 0; y < 8; y++)
            shuffled[y] = pair_up(rows[y / 2], rows[y / 2 + 4], y % 2);
        for (int y = 0; y < 8; y++)
            rows[y] = shuffled[y];
    }
}

/* Write 8 lines of 16 samples, from vectors that each hold one column of two blocks. */
AVX2 INLINE void store_columns(const __m256i *columns, uint8_t *lines, size_t pitch) {
    __m256i bytes[4];
    for (size_t i = 0; i < 4; i++) /* Flipping the top bit adds 128. */
        bytes[i] =
            _mm256_xor_si256(_mm256_packs_epi16(columns[2 * i], columns[2 * i + 1]), _mm256_set1_epi8(-128));
    for (int round = 0; round < 3; round++) {
        __m256i first = bytes[0], second = bytes[1];
        bytes[0] = _mm256_unpacklo_epi8(first, bytes[2]);
        bytes[1] = _mm256_unpackhi_epi8(first, bytes[2]);
        bytes[2] = _mm256_unpacklo_epi8(second, bytes[3]);
        bytes[3] = _mm256_unpackhi_epi8(second, bytes[3]);
    }
    for (size_t i = 0; i < 4; i++) {
        uint8_t *line = lines + 2 * i * pitch;
        store_halves(line, line + pitch, _mm256_permute4x64_epi64(bytes[i], 0xD8));
    }
}

AVX2 static bool inverse_dct(int16_t *blocks, int count, const int16_t *quantiser, uint8_t *lines,
                             size_t pitch) {
    __m256i sizes = _mm256_setzero_si256();
    for (int i = 0; i < count; i += 2, blocks += 128, lines += 16) {
        __m256i rows[8];
        for (size_t y = 0; y < 8; y++)
            rows[y] = _mm256_mullo_epi16(load_halves(blocks + 8 * y, blocks + 64 + 8 * y),
                                         _mm256_broadcastsi128_si256(load16(quantiser + 8 * y)));
        transform_columns(rows, COLUMN_SHIFT);
        for (int y = 0; y < 8; y++)
            sizes = _mm256_or_si256(sizes, _mm256_abs_epi16(rows[y]));
        transpose(rows);
        transform_columns(rows, ROW_SHIFT);
        store_columns(rows, lines, pitch);
    }
    memset(blocks - 64 * (size_t)count, 0, 64 * sizeof(int16_t) * count);
    return _mm256_testz_si256(sizes, _mm256_set1_epi16(-COLUMN_LIMIT));
}

AVX2 INLINE __m256i thrice(__m256i a) { return add16(add16(a, a), a); }

AVX2 INLINE __m256i blend_lines(const uint8_t *near, const uint8_t *far) {
    return add16(thrice(_mm256_cvtepu8_epi16(load16(near))), _mm256_cvtepu8_epi16(load16(far)));
}

AVX2 static void widen_chroma(const uint8_t *near, const uint8_t *far, int count, int even_bias, int odd_bias,
                              uint8_t *wide) {
    for (ptrdiff_t i = 0; i < count; i += 16) {
        __m256i middle = thrice(blend_lines(near + i, far + i));
        __m256i even =
            add16(add16(middle, blend_lines(near + i - 1, far + i - 1)), _mm256_set1_epi16((short)even_bias));
        __m256i odd =
            add16(add16(middle, blend_lines(near + i + 1, far + i + 1)), _mm256_set1_epi16((short)odd_bias));
        store32(wide + 2 * i,
                _mm256_or_si256(_mm256_srli_epi16(even, 4), _mm256_slli_epi16(_mm256_srli_epi16(odd, 4), 8)));
    }
}

/* Bytes 0 to 7, or 8 to 15, of each half of a vector, as 16-bit values. */
AVX2 INLINE __m256i widen_side(__m256i bytes, int last) {
    return last ? _mm256_unpackhi_epi8(bytes, _mm256_setzero_si256())
                : _mm256_unpacklo_epi8(bytes, _mm256_setzero_si256());
}

/* values * factor / 2^16, rounded. */
AVX2 INLINE __m256i scale_by(__m256i values, int16_t factor) {
    __m256i doubled = _mm256_mulhi_epi16(add16(values, values), _mm256_set1_epi16(factor));
    return _mm256_srai_epi16(add16(doubled, _mm256_set1_epi16(1)), 1);
}

/* Whole multiples of chroma are added apart, so that the rest of each factor fits 16 bits. */
AVX2 static void to_rgb(const uint8_t *luma, const uint8_t *cb, const uint8_t *cr, int count, uint8_t *planes,
                        size_t pitch) {
    enum { ONE = 1 << 16 };
    for (int i = 0; i < count; i += 32) {
        __m256i rgb[3][2], green[2];
        for (int side = 0; side < 2; side++) {
            __m256i gray = widen_side(load32(luma + i), side);
            __m256i blue = add16(widen_side(load32(cb + i), side), _mm256_set1_epi16(-128));
            __m256i red = add16(widen_side(load32(cr + i), side), _mm256_set1_epi16(-128));
            for (int k = 0; k < 2; k++) {
                __m256i sum = weigh(pair_up(blue, red, k), CB_TO_GREEN, CR_TO_GREEN + ONE);
                green[k] = _mm256_srai_epi32(add32(sum, _mm256_set1_epi32(ONE / 2)), 16);
            }
            rgb[0][side] = add16(add16(gray, red), scale_by(red, CR_TO_RED - ONE));
            rgb[1][side] = add16(_mm256_sub_epi16(gray, red), _mm256_packs_epi32(green[0], green[1]));
            rgb[2][side] = add16(add16(gray, add16(blue, blue)), scale_by(blue, CB_TO_BLUE - 2 * ONE));
        }
        for (int c = 0; c < 3; c++)
            store32(planes + c * pitch + i, _mm256_packus_epi16(rgb[c][0], rgb[c][1]));
    }
}

const JpegKernels avx2_jpeg_kernels = {
    .uses_avx2 = true,
    .inverse_dct = inverse_dct,
    .widen_chroma = widen_chroma,
    .to_rgb = to_rgb,
};
#endif
