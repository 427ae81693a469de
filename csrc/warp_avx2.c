/* Eight pixels of a warp at a time, in float32. Only a level that lies within its error of a step between
 * two bytes is in doubt, which is about one in a thousand. */
#include "warp.h"

#ifdef __x86_64__
#include "avx2.h"

/* A fused multiply-add changes only which pixels are in doubt, and no pixel. */
#define FMA __attribute__((target("avx2,bmi2,f16c,fma")))

/* The error of a level. Those of the weights make at most 2^-13 of it along each axis, and the roundings of
 * the sums, which stay below 512, another 2^-13. torch's own sums are off by less than the rest. */
static const float LEVEL_ERROR = 0x1p-11F;

typedef struct {
    __m256i first;   /* the pixel at or before each position */
    __m256 fraction; /* how far behind that pixel's middle the position lies */
    __m256 depth;    /* how far inside the image it lies */
} Positions;

FMA INLINE __m256 join(__m256d low, __m256d high) {
    return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}

FMA INLINE Positions read_positions(const double *values, int size, Filter filter) {
    __m128i first[2];
    __m256d fraction[2], depth[2];
    for (size_t i = 0; i < 2; i++) {
        __m256d at = _mm256_max_pd(_mm256_loadu_pd(values + 4 * i), _mm256_set1_pd(-1)); /* NaN gives -1. */
        __m256d shifted = at - (filter == NEAREST ? 0 : 0.5), whole = _mm256_floor_pd(shifted);
        first[i] = _mm256_cvttpd_epi32(whole);
        fraction[i] = shifted - whole;
        depth[i] = _mm256_min_pd(at, (double)size - at);
    }
    return (Positions){_mm256_set_m128i(first[1], first[0]), join(fraction[0], fraction[1]),
                       join(depth[0], depth[1])};
}

FMA INLINE void find_weights(Filter filter, __m256 fraction, __m256 *weights) {
    __m256 rest = 1.0F - fraction, bend = _mm256_fmsub_ps(fraction, fraction, fraction);
    if (filter == BILINEAR) {
        weights[0] = rest;
        weights[1] = fraction;
        return;
    }
    weights[0] = bend * rest;
    weights[1] = rest - weights[0];
    weights[3] = bend * fraction;
    weights[2] = fraction - weights[3];
}

/* Load TAPS pixels at each of eight places, as a vector for each tap. */
FMA INLINE void load_taps(const uint8_t *samples, const uint32_t *places, __m256i *taps) {
    __m256i runs[4];
    for (int i = 0; i < 4; i++)
        runs[i] = load_halves(samples + places[i], samples + places[i + 4]);
    __m256i a = _mm256_unpacklo_epi32(runs[0], runs[1]), b = _mm256_unpacklo_epi32(runs[2], runs[3]);
    __m256i c = _mm256_unpackhi_epi32(runs[0], runs[1]), d = _mm256_unpackhi_epi32(runs[2], runs[3]);
    taps[0] = _mm256_unpacklo_epi64(a, b);
    taps[1] = _mm256_unpackhi_epi64(a, b);
    taps[2] = _mm256_unpacklo_epi64(c, d);
    taps[3] = _mm256_unpackhi_epi64(c, d);
}

FMA INLINE __m256 level_of(__m256i pixels, int channel) {
    __m256i byte = _mm256_set1_epi32(0xff);
    __m256i second = _mm256_broadcastsi128_si256(_mm_setr_epi32(~0xfe, ~0xfa, ~0xf6, ~0xf2));
    return _mm256_cvtepi32_ps(channel == 0   ? _mm256_and_si256(pixels, byte)
                              : channel == 1 ? _mm256_shuffle_epi8(pixels, second)
                                             : _mm256_srli_epi32(pixels, 16));
}

/* In each half, from four pixels of four bytes to four planes of four bytes. */
FMA INLINE __m256i to_planes(__m256i pixels) {
    __m128i order = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return _mm256_shuffle_epi8(pixels, _mm256_broadcastsi128_si256(order));
}

FMA INLINE __m256i to_bytes(const __m256 *levels, float bias) {
    __m256i whole[3];
    for (int c = 0; c < 3; c++)
        whole[c] = _mm256_cvttps_epi32(levels[c] + bias);
    return _mm256_packus_epi16(_mm256_packs_epi32(whole[0], whole[1]),
                               _mm256_packs_epi32(whole[2], _mm256_setzero_si256()));
}

/* Return the bytes in the order of `to_planes`, and set a bit in `doubted` for each pixel in doubt. */
FMA INLINE __m256i blend(const Warp *warp, Filter filter, int channels, const uint32_t *places, __m256 dx,
                         __m256 dy, unsigned *doubted) {
    int count = filter == BICUBIC ? 4 : 2;
    __m256 across[TAPS], down[TAPS], levels[3] = {0};
    __m256i first = _mm256_setzero_si256(), unlike = first;
    find_weights(filter, dx, across);
    find_weights(filter, dy, down);
#pragma GCC unroll 4
    for (int row = 0; row < count; row++) {
        __m256i taps[TAPS];
        load_taps(warp->samples + 4 * warp->pitch * row, places, taps);
        first = row ? first : taps[0];
        for (int i = 0; i < count; i++)
            unlike |= taps[i] ^ first;
#pragma GCC unroll 3
        for (int c = 0; c < channels; c++) {
            __m256 sum = level_of(taps[0], c) * across[0];
            for (int i = 1; i < count; i++)
                sum = _mm256_fmadd_ps(level_of(taps[i], c), across[i], sum);
            levels[c] = _mm256_fmadd_ps(sum, down[row], levels[c]);
        }
    }
    /* Pillow cuts the fraction off, and torch rounds. Where all taps are alike, both give their level. */
    float bias = warp->manner == LIKE_PILLOW ? 0.0F : 0.5F;
    __m256i high = to_bytes(levels, bias + LEVEL_ERROR), low = to_bytes(levels, bias - LEVEL_ERROR);
    __m256i unsure = _mm256_min_epu8(to_planes(high ^ low), unlike);
    *doubted |= ~_mm256_movemask_ps((__m256)_mm256_cmpeq_epi32(unsure, _mm256_setzero_si256())) & 0xff;
    return high;
}

FMA INLINE __m256i pick(const Warp *warp, const uint32_t *places) {
    int32_t pixels[8]; /* A gather is far slower than this on many CPUs. */
    for (int i = 0; i < 8; i++)
        memcpy(pixels + i, warp->samples + places[i], 4);
    return to_planes(load32(pixels));
}

FMA INLINE int estimate(Warp warp, Filter filter, int channels, const double *xs, const double *ys,
                        uint8_t *planes, size_t pitch, int *doubts) {
    enum { RUN = 64 };
    int count = 0, before = filter == BICUBIC ? -1 : 0;
    /* Pillow's edge is hard, and torch's is a pixel wide. */
    __m256 edge = _mm256_set1_ps(warp.manner == LIKE_PILLOW || filter == NEAREST ? 0.0F : 0.5F);
    __m256i origin = _mm256_set1_epi32((int)place_of(&warp, before, before));
    /* A run's places are found before its pixels are read, so that the loads need not wait for them. */
    for (int start = 0; start < warp.width; start += RUN) {
        int groups = divide_up(min(warp.width - start, RUN), 8);
        uint32_t places[RUN / 8][8];
        __m256 dx[RUN / 8], dy[RUN / 8];
        unsigned on_edge[RUN / 8], inside[RUN / 8];
        for (int i = 0, at = start; i < groups; i++, at += 8) {
            Positions x = read_positions(xs + at, warp.width, filter);
            Positions y = read_positions(ys + at, warp.height, filter);
            __m256 depth = _mm256_min_ps(x.depth, y.depth), is_in = _mm256_cmp_ps(depth, edge, _CMP_GT_OQ);
            __m256i place = add32(_mm256_mullo_epi32(y.first, _mm256_set1_epi32((int)warp.pitch)), x.first);
            store32(places[i], _mm256_slli_epi32(add32(place, origin), 2) & (__m256i)is_in);
            dx[i] = _mm256_and_ps(x.fraction, is_in);
            dy[i] = _mm256_and_ps(y.fraction, is_in);
            inside[i] = _mm256_movemask_ps(is_in);
            on_edge[i] = _mm256_movemask_ps(_mm256_cmp_ps(depth, -edge, _CMP_GE_OQ)) & ~inside[i];
        }
        for (int i = 0, at = start; i < groups; i++, at += 8) {
            unsigned doubted = on_edge[i];
            __m256i bytes = filter == NEAREST || !inside[i]
                                ? pick(&warp, places[i])
                                : blend(&warp, filter, channels, places[i], dx[i], dy[i], &doubted);
            bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            for (int c = 0; c < channels; c++)
                memcpy(planes + c * pitch + at, &(long long){bytes[c]}, 8);
            for (; UNLIKELY(doubted); doubted &= doubted - 1)
                doubts[count++] = at + __builtin_ctz(doubted);
        }
    }
    return count;
}

FMA int estimate_avx2(const Warp *warp, const double *xs, const double *ys, uint8_t *planes, size_t pitch,
                      int *doubts) {
    if (warp->filter == NEAREST)
        return estimate(*warp, NEAREST, warp->channels, xs, ys, planes, pitch, doubts);
    if (warp->filter == BILINEAR)
        return warp->channels == 1 ? estimate(*warp, BILINEAR, 1, xs, ys, planes, pitch, doubts)
                                   : estimate(*warp, BILINEAR, 3, xs, ys, planes, pitch, doubts);
    return warp->channels == 1 ? estimate(*warp, BICUBIC, 1, xs, ys, planes, pitch, doubts)
                               : estimate(*warp, BICUBIC, 3, xs, ys, planes, pitch, doubts);
}
#endif
