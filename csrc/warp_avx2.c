/* Eight pixels of a warp at a time, in float32. Only a level that lies within its error of a step between
 * two bytes is in doubt, which is about one pixel in 300. */
#include "warp.h"

#ifdef __x86_64__
#include "avx2.h"

/* A fused multiply-add changes only which pixels are in doubt, and no pixel. */
#define FMA __attribute__((target("avx2,bmi2,f16c,fma")))

typedef struct {
    __m256i pixel;   /* that each position lies in, which is out of range for NaN too */
    __m256i first;   /* the pixel whose middle lies at or before it */
    __m256 fraction; /* how far behind that middle it lies */
} Positions;

FMA INLINE Positions read_positions(const double *values) {
    const double magic = 0x1.8p20; /* With this added, the lower half of a double is the fraction. */
    __m256 fixed[2];
    for (size_t i = 0; i < 2; i++) {
        __m256d at = (__m256d)load_halves(values + 2 * i, values + 2 * i + 4), sum = at + magic;
        __m256d is_rounded_up = _mm256_cmp_pd(sum - magic, at, _CMP_GT_OQ);
        fixed[i] = (__m256)_mm256_add_epi64((__m256i)sum, (__m256i)is_rounded_up);
    }
    __m256i upper = (__m256i)_mm256_shuffle_ps(fixed[0], fixed[1], 0xdd);
    __m256i lower = (__m256i)_mm256_shuffle_ps(fixed[0], fixed[1], 0x88);
    __m256i pixel = sub32(upper, _mm256_set1_epi32(0x41380000));
    return (Positions){
        pixel, add32(pixel, _mm256_cmpgt_epi32(lower, _mm256_set1_epi32(-1))),
        _mm256_fmadd_ps(_mm256_cvtepi32_ps(lower), _mm256_set1_ps(0x1p-32F), _mm256_set1_ps(0.5F))};
}

/* Return a mask of the values from `low` up to `high`, without that. */
FMA INLINE __m256i within(__m256i values, int low, int high) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(INT32_MIN + (high - low)),
                              sub32(values, _mm256_set1_epi32((int)(0x80000000U + (unsigned)low))));
}

FMA INLINE unsigned bits_of(__m256i mask) { return _mm256_movemask_ps((__m256)mask); }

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

/* The last channel keeps the others below it, since it is quicker to take them out of its sum. */
FMA INLINE __m256 level_of(__m256i pixels, int channel, int channels) {
    __m256i second = _mm256_broadcastsi128_si256(_mm_setr_epi32(~0xfe, ~0xfa, ~0xf6, ~0xf2));
    if (channel == channels - 1)
        return _mm256_cvtepi32_ps(pixels);
    return _mm256_cvtepi32_ps(channel ? _mm256_shuffle_epi8(pixels, second)
                                      : _mm256_and_si256(pixels, _mm256_set1_epi32(0xff)));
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
            __m256 sum = level_of(taps[0], c, channels) * across[0];
            for (int i = 1; i < count; i++)
                sum = _mm256_fmadd_ps(level_of(taps[i], c, channels), across[i], sum);
            levels[c] = _mm256_fmadd_ps(sum, down[row], levels[c]);
        }
    }
    if (channels == 3)
        levels[2] = levels[2] * 0x1p-16F - (levels[1] * 0x1p-8F + levels[0] * 0x1p-16F);
    /* Pillow cuts the fraction off, and torch rounds. Where all taps are alike, both give their level. */
    float bias = warp->manner == LIKE_PILLOW ? 0.0F : 0.5F;
    __m256i high = to_bytes(levels, bias + LEVEL_ERROR), low = to_bytes(levels, bias - LEVEL_ERROR);
    __m256i unsure = _mm256_min_epu8(to_planes(high ^ low), unlike);
    *doubted |= ~bits_of(_mm256_cmpeq_epi32(unsure, _mm256_setzero_si256())) & 0xff;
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
    bool fades = warp.manner != LIKE_PILLOW && filter != NEAREST; /* over an edge that is a pixel wide */
    __m256i origin = _mm256_set1_epi32((int)place_of(&warp, before, before));
    /* A run's places are found before its pixels are read, so that the loads need not wait for them. */
    for (int start = 0; start < warp.width; start += RUN) {
        int groups = divide_up(min(warp.width - start, RUN), 8);
        uint32_t places[RUN / 8][8];
        __m256 dx[RUN / 8], dy[RUN / 8];
        unsigned on_edge[RUN / 8], inside[RUN / 8];
        for (int i = 0, at = start; i < groups; i++, at += 8) {
            Positions x = read_positions(xs + at), y = read_positions(ys + at);
            __m256i is_in = fades ? within(x.first, 0, warp.width - 1) & within(y.first, 0, warp.height - 1)
                                  : within(x.pixel, 0, warp.width) & within(y.pixel, 0, warp.height);
            __m256i row = filter == NEAREST ? y.pixel : y.first,
                    column = filter == NEAREST ? x.pixel : x.first;
            __m256i place = add32(_mm256_mullo_epi32(row, _mm256_set1_epi32((int)warp.pitch)), column);
            store32(places[i], _mm256_slli_epi32(add32(place, origin), 2) & is_in);
            dx[i] = x.fraction;
            dy[i] = y.fraction;
            inside[i] = bits_of(is_in);
            on_edge[i] =
                fades ? bits_of(within(x.first, -1, warp.width) & within(y.first, -1, warp.height) & ~is_in)
                      : 0;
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
