/* The kernels for x86-64 CPUs with AVX2. kernels_portable.c shows more plainly what each computes. */
#include "kernels.h"

#ifdef __x86_64__
#include <stdlib.h>
#include <string.h>

#include "avx2.h"

/* In 48 bytes of RGB, a channel's bytes take each position of a 16-byte vector once. So two blends gather
 * a channel from the three vectors, and one shuffle puts it in order. Each half of a vector has 16 pixels. */
#define SIXTEEN(f, c)                                                                                        \
    _mm256_broadcastsi128_si256(_mm_setr_epi8(f(0, c), f(1, c), f(2, c), f(3, c), f(4, c), f(5, c), f(6, c), \
                                              f(7, c), f(8, c), f(9, c), f(10, c), f(11, c), f(12, c),       \
                                              f(13, c), f(14, c), f(15, c)))
#define IS_THIRD(i, c) ((i) % 3 == (c) % 3 ? -1 : 0)
#define POSITION_OF_PIXEL(i, c) ((3 * (i) + (c)) % 16)
#define PIXEL_AT_POSITION(i, c) (11 * ((i) + 16 - (c)) % 16) /* 11 is the inverse of 3, modulo 16. */
#define BLEND(a, b, mask_b, c, mask_c)                                                                       \
    _mm256_blendv_epi8(_mm256_blendv_epi8(a, b, SIXTEEN(IS_THIRD, mask_b)), c, SIXTEEN(IS_THIRD, mask_c))

AVX2 static void split(const uint8_t *pixels, int count, uint8_t *planes, size_t pitch) {
    if (count < 16) {
        portable_kernels.split(pixels, count, planes, pitch);
        return;
    }
    for (int next = 0; next < count; next += 32) {
        size_t i = min(next, count - 16), j = min(next + 16, count - 16); /* The last steps overlap. */
        const uint8_t *low = pixels + 3 * i, *high = pixels + 3 * j;
        __m256i a = load_halves(low, high), b = load_halves(low + 16, high + 16),
                c = load_halves(low + 32, high + 32);
        store_halves(planes + i, planes + j,
                     _mm256_shuffle_epi8(BLEND(a, b, 2, c, 1), SIXTEEN(POSITION_OF_PIXEL, 0)));
        store_halves(planes + pitch + i, planes + pitch + j,
                     _mm256_shuffle_epi8(BLEND(a, b, 0, c, 2), SIXTEEN(POSITION_OF_PIXEL, 1)));
        store_halves(planes + 2 * pitch + i, planes + 2 * pitch + j,
                     _mm256_shuffle_epi8(BLEND(a, b, 1, c, 0), SIXTEEN(POSITION_OF_PIXEL, 2)));
    }
}

AVX2 static void merge(const uint8_t *planes, size_t pitch, int count, uint8_t *pixels) {
    if (count < 16) {
        portable_kernels.merge(planes, pitch, count, pixels);
        return;
    }
    for (int next = 0; next < count; next += 32) {
        size_t i = min(next, count - 16), j = min(next + 16, count - 16);
        const uint8_t *low = planes + i, *high = planes + j;
        __m256i red = _mm256_shuffle_epi8(load_halves(low, high), SIXTEEN(PIXEL_AT_POSITION, 0));
        __m256i green =
            _mm256_shuffle_epi8(load_halves(low + pitch, high + pitch), SIXTEEN(PIXEL_AT_POSITION, 1));
        __m256i blue = _mm256_shuffle_epi8(load_halves(low + 2 * pitch, high + 2 * pitch),
                                           SIXTEEN(PIXEL_AT_POSITION, 2));
        store_halves(pixels + 3 * i, pixels + 3 * j, BLEND(red, green, 1, blue, 2));
        store_halves(pixels + 3 * i + 16, pixels + 3 * j + 16, BLEND(red, green, 0, blue, 1));
        store_halves(pixels + 3 * i + 32, pixels + 3 * j + 32, BLEND(red, green, 2, blue, 0));
    }
}

/* These two move 8 pixels in a step, but touch 32 bytes of RGB, which reach into the 11th. */
#define BYTE_OF_WIDE(i, c) ((i) % 4 == 3 ? -1 : (i) / 4 * 3 + (i) % 4)
#define BYTE_OF_NARROW(i, c) ((i) < 12 ? (i) / 3 * 4 + (i) % 3 : -1)

AVX2 static void widen(const uint8_t *pixels, size_t count, uint8_t *wide) {
    __m256i apart = _mm256_setr_epi32(0, 1, 2, 0, 3, 4, 5, 0), fourth = _mm256_set1_epi32(~0xFFFFFF);
    size_t i = 0;
    for (; i + 11 <= count; i += 8) {
        __m256i halves = _mm256_permutevar8x32_epi32(load32(pixels + 3 * i), apart);
        store32(wide + 4 * i, _mm256_or_si256(_mm256_shuffle_epi8(halves, SIXTEEN(BYTE_OF_WIDE, 0)), fourth));
    }
    portable_kernels.widen(pixels + 3 * i, count - i, wide + 4 * i);
}

AVX2 static void narrow(const uint8_t *wide, size_t count, uint8_t *pixels) {
    __m256i together = _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 3, 3);
    size_t i = 0;
    for (; i + 11 <= count; i += 8) {
        __m256i halves = _mm256_shuffle_epi8(load32(wide + 4 * i), SIXTEEN(BYTE_OF_NARROW, 0));
        store32(pixels + 3 * i, _mm256_permutevar8x32_epi32(halves, together));
    }
    portable_kernels.narrow(wide + 4 * i, count - i, pixels + 3 * i);
}

AVX2 static void reverse(const uint8_t *plane, int count, uint8_t *reversed) {
    if (count < 16) {
        portable_kernels.reverse(plane, count, reversed);
        return;
    }
    __m128i backwards = _mm_setr_epi8(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    for (int next = 0; next < count; next += 16) {
        int i = min(next, count - 16);
        store16(reversed + i, _mm_shuffle_epi8(load16(plane + count - 16 - i), backwards));
    }
}

AVX2 INLINE __m128i to_bfloat16(__m256 values) {
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    bits = _mm256_srli_epi32(add32(add32(bits, odd), _mm256_set1_epi32(0x7FFF)), 16);
    return _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
}

/* A `Conversion`'s numbers for eight bytes, in registers. */
typedef struct {
    __m256 scale, rest_of_scale, mean, gain, rest_of_gain;
} Formula;

AVX2 INLINE Formula formula_at(const Conversion *c, int phase) {
    return (Formula){_mm256_load_ps(c->scale + phase), _mm256_load_ps(c->rest_of_scale + phase),
                     _mm256_load_ps(c->mean + phase), _mm256_load_ps(c->gain + phase),
                     _mm256_load_ps(c->rest_of_gain + phase)};
}

AVX2 INLINE void convert_eight(Dtype dtype, bool stream, const uint8_t *bytes, Formula formula,
                               uint8_t *target) {
    __m256 values = _mm256_cvtepi32_ps(widen8(bytes));
    values = _mm256_fmadd_ps(values, formula.scale, _mm256_mul_ps(values, formula.rest_of_scale));
    values = _mm256_sub_ps(values, formula.mean);
    values = _mm256_fmadd_ps(values, formula.gain, _mm256_mul_ps(values, formula.rest_of_gain));
    if (dtype == FLOAT32 && stream)
        _mm256_stream_ps((float *)target, values);
    else if (dtype == FLOAT32)
        _mm256_storeu_ps((float *)target, values);
    else
        store16(target,
                dtype == FLOAT16 ? _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT) : to_bfloat16(values));
}

AVX2 INLINE void convert_to(Dtype dtype, bool stream, const uint8_t *bytes, int count,
                            const Conversion *conversion, uint8_t *target) {
    size_t size = size_of(dtype);
    int i = 0, phase = 0;
    Formula formulas[3] = {formula_at(conversion, 0), formula_at(conversion, 8), formula_at(conversion, 16)};
    for (; i + PERIOD <= count; i += PERIOD)
        for (int k = 0; k < PERIOD; k += 8)
            convert_eight(dtype, stream, bytes + i + k, formulas[k / 8], target + (i + k) * size);
    for (; i + 8 <= count; i += 8, phase += 8)
        convert_eight(dtype, stream, bytes + i, formula_at(conversion, phase), target + i * size);
    if (i < count) {
        float last[8];
        convert_eight(dtype, false, bytes + i, formula_at(conversion, phase), (uint8_t *)last);
        memcpy(target + i * size, last, (count - i) * size);
    }
}

AVX2 static void convert(const uint8_t *bytes, int count, const Conversion *conversion, void *target) {
    if (conversion->dtype == UINT8)
        memcpy(target, bytes, count);
    else if (!conversion->has_formula) /* On many CPUs, a gather is slower than plain loads. */
        portable_kernels.convert(bytes, count, conversion, target);
    else if (conversion->dtype == FLOAT16)
        convert_to(FLOAT16, false, bytes, count, conversion, target);
    else if (conversion->dtype == BFLOAT16)
        convert_to(BFLOAT16, false, bytes, count, conversion, target);
    else if (conversion->bypass_cache && (uintptr_t)target % 32 == 0 && count % 8 == 0)
        convert_to(FLOAT32, true, bytes, count, conversion, target);
    else
        convert_to(FLOAT32, false, bytes, count, conversion, target);
}

static void flush(void) { _mm_sfence(); }

/* The weights of two neighbouring taps, for 16 outputs. */
typedef struct {
    __m256i high;   /* two bytes for each output */
    __m256i low[2]; /* two int16 for each of the first four outputs in each half, and for the last four */
} TapPair;

typedef struct {
    __m256i high, low[2];
} Sums;

/* `inputs` has two bytes for each of 16 outputs. */
AVX2 INLINE void add_taps(Sums *sums, __m256i inputs, const TapPair *pair) {
    __m256i zero = _mm256_setzero_si256();
    sums->high = add16(sums->high, _mm256_maddubs_epi16(inputs, pair->high));
    sums->low[0] = add32(sums->low[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(inputs, zero), pair->low[0]));
    sums->low[1] = add32(sums->low[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(inputs, zero), pair->low[1]));
}

/* From units of 2^16 to whole numbers. */
AVX2 INLINE __m256i round_sums(__m256i sums) {
    return _mm256_mulhrs_epi16(sums, _mm256_set1_epi16(1 << (15 - (WEIGHT_BITS - 16))));
}

AVX2 INLINE __m256i total(const Sums *sums) {
    __m256i low =
        _mm256_packs_epi32(_mm256_srai_epi32(sums->low[0], 16), _mm256_srai_epi32(sums->low[1], 16));
    return round_sums(add16(sums->high, low));
}

/* `low` is the second tap's. */
AVX2 INLINE __m256i interpolate(__m256i inputs, __m256i high, __m256i low) {
    __m256i difference = _mm256_maddubs_epi16(inputs, _mm256_set1_epi16(0x01FF));
    return round_sums(add16(_mm256_maddubs_epi16(inputs, high), _mm256_mulhi_epi16(difference, low)));
}

/* Sixteen outputs of the pass across. Each half of a vector makes eight, from 16 bytes of the input: a
 * shuffle gives each output the inputs of two taps. In a strong shrink it takes two loads, each for four. */
typedef struct {
    int32_t starts[8]; /* of the bytes, by load and half; the other four keep the vectors aligned */
    __m256i shuffles[2];
    TapPair pairs[]; /* To `interpolate`, low[0] holds one int16 for each output. */
} Group;

typedef struct {
    int loads;
    bool interpolates;
    __m256i groups[];
} Packed;

INLINE size_t group_size(int taps) { return sizeof(Group) + taps / 2 * sizeof(TapPair); }

/* Tell whether each run of `length` outputs has the inputs of two taps within 16 bytes. */
static bool runs_fit(const Weights *weights, int length) {
    for (int i = 0; i < weights->count; i += length)
        if (abs(weights->first[i + length - 1] - weights->first[i]) > 14)
            return false;
    return true;
}

/* Pack the eight outputs from `i` on into one half of a group. */
AVX2 static void pack_half(const Weights *weights, int i, const Packed *packed, Group *group, size_t half) {
    int taps = weights->taps, run = 8 / packed->loads;
    const int32_t *first = weights->first + i;
    uint16_t shuffles[2][8] = {0};
    for (int load = 0; load < packed->loads; load++) {
        int start = min(first[load * run], first[load * run + run - 1]);
        group->starts[2 * load + half] = start;
        for (int lane = 0; lane < 8; lane++) {
            bool is_loaded = lane >= load * run && lane < (load + 1) * run; /* 0x80 selects a zero. */
            shuffles[load][lane] = (uint16_t)(is_loaded ? (first[lane] - start) * 0x101 + 0x100 : 0x8080);
        }
        memcpy((char *)&group->shuffles[load] + 16 * half, shuffles[load], 16);
    }
    const int32_t *values = weights->values + (size_t)i * taps;
    for (int k = 0; k < taps; k += 2) {
        int8_t high[16];
        int16_t low[16];
        for (int n = 0; n < 16; n++) {
            int32_t weight = values[n / 2 * taps + k + n % 2];
            high[n] = (int8_t)high_part(weight);
            low[n] = (int16_t)weight;
        }
        for (int lane = 0; packed->interpolates && lane < 8; lane++)
            low[lane] = low[2 * lane + 1];
        TapPair *pair = &group->pairs[k / 2];
        memcpy((char *)&pair->high + 16 * half, high, 16);
        memcpy((char *)&pair->low[0] + 16 * half, low, 16);
        memcpy((char *)&pair->low[1] + 16 * half, low + 8, 16);
    }
}

/* Two groups make 32 outputs. They take turns by eights, which is the order that packs into bytes. */
AVX2 static void pack_weights(Weights *weights) {
    int padded = round_up(weights->count, OUTPUT_STEP), loads = runs_fit(weights, 8) ? 1 : 2;
    size_t size = group_size(weights->taps);
    Packed *packed = runs_fit(weights, 4) ? aligned_alloc(32, sizeof(Packed) + padded / 16 * size) : NULL;
    if (!packed)
        return;
    *packed = (Packed){.loads = loads, .interpolates = weights->interpolates && loads == 1};
    for (int i = 0; i < padded; i += 8) {
        Group *group = (Group *)((char *)packed->groups + (i / 32 * 2 + i / 8 % 2) * size);
        pack_half(weights, i, packed, group, i / 16 % 2);
    }
    weights->packed = packed;
}

AVX2 INLINE __m256i gather_pairs(int loads, const Group *group, const uint8_t *plane) {
    const int32_t *starts = group->starts;
    __m256i pairs =
        _mm256_shuffle_epi8(load_halves(plane + starts[0], plane + starts[1]), group->shuffles[0]);
    if (loads == 1)
        return pairs;
    __m256i more = _mm256_shuffle_epi8(load_halves(plane + starts[2], plane + starts[3]), group->shuffles[1]);
    return _mm256_or_si256(pairs, more);
}

/* With constants for the first four, the compiler unrolls the loops and keeps the weights in registers. */
AVX2 INLINE void across(bool interpolating, int loads, int taps, int channels, const Weights *weights,
                        const uint8_t *planes, size_t pitch, uint8_t *restrict resized,
                        size_t resized_pitch) {
    const char *next = (const char *)((const Packed *)weights->packed)->groups;
    for (int i = 0, count = weights->count; i < count; i += 32) {
        __m256i results[2][3];
#pragma GCC unroll 2
        for (int g = 0; g < 2; g++, next += group_size(taps)) {
            const Group *group = (const Group *)next;
#pragma GCC unroll 3
            for (int c = 0; c < channels; c++) {
                const uint8_t *plane = planes + c * pitch;
                Sums sums = {0};
                for (int k = 0; !interpolating && k < taps; k += 2)
                    add_taps(&sums, gather_pairs(loads, group, plane + k), &group->pairs[k / 2]);
                results[g][c] = interpolating ? interpolate(gather_pairs(1, group, plane), group->pairs->high,
                                                            group->pairs->low[0])
                                              : total(&sums);
            }
        }
        for (int c = 0; c < channels; c++)
            store32(resized + c * resized_pitch + i, _mm256_packus_epi16(results[0][c], results[1][c]));
    }
}

/* For the strongest shrinks, where each output has taps enough to fill vectors of its own. */
AVX2 static void across_widely(const Weights *weights, const uint8_t *plane, uint8_t *resized) {
    int taps = weights->taps, whole = taps / 8 * 8;
    __m256i in_tail =
        _mm256_cmpgt_epi32(_mm256_set1_epi32(taps % 8), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    for (int i = 0; i < weights->count; i += 8) {
        __m256i sums[8];
        for (int j = 0; j < 8; j++) {
            const uint8_t *inputs = plane + weights->first[i + j];
            const int32_t *values = weights->values + (size_t)(i + j) * taps;
            sums[j] =
                _mm256_mullo_epi32(widen8(inputs + whole), _mm256_maskload_epi32(values + whole, in_tail));
            for (int k = 0; k < whole; k += 8)
                sums[j] = add32(sums[j], _mm256_mullo_epi32(widen8(inputs + k), load32(values + k)));
        }
        __m256i a =
            _mm256_hadd_epi32(_mm256_hadd_epi32(sums[0], sums[1]), _mm256_hadd_epi32(sums[2], sums[3]));
        __m256i b =
            _mm256_hadd_epi32(_mm256_hadd_epi32(sums[4], sums[5]), _mm256_hadd_epi32(sums[6], sums[7]));
        __m256i totals = add32(_mm256_permute2x128_si256(a, b, 0x20), _mm256_permute2x128_si256(a, b, 0x31));
        totals = _mm256_srai_epi32(add32(totals, _mm256_set1_epi32(WEIGHT_HALF)), WEIGHT_BITS);
        __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(totals), _mm256_extracti128_si256(totals, 1));
        _mm_storel_epi64((__m128i *)(resized + i), _mm_packus_epi16(words, words));
    }
}

AVX2 static void resize_across(const Weights *weights, const uint8_t *planes, size_t pitch, int channels,
                               uint8_t *resized, size_t resized_pitch) {
    const Packed *packed = weights->packed;
    int taps = weights->taps;
    if (!packed)
        for (int c = 0; c < channels; c++)
            across_widely(weights, planes + c * pitch, resized + c * resized_pitch);
    else if (channels == 1 && packed->interpolates)
        across(true, 1, 2, 1, weights, planes, pitch, resized, resized_pitch);
    else if (channels == 1)
        across(false, packed->loads, taps, 1, weights, planes, pitch, resized, resized_pitch);
    else if (packed->interpolates)
        across(true, 1, 2, 3, weights, planes, pitch, resized, resized_pitch);
    else if (packed->loads == 2)
        across(false, 2, taps, 3, weights, planes, pitch, resized, resized_pitch);
    else if (taps == 4)
        across(false, 1, 4, 3, weights, planes, pitch, resized, resized_pitch);
    else
        across(false, 1, taps, 3, weights, planes, pitch, resized, resized_pitch);
}

/* The same two weights for every output. */
AVX2 INLINE TapPair tap_pair(const int32_t *weights) {
    __m256i low = _mm256_set1_epi32((int)((uint32_t)weights[1] << 16 | (uint16_t)weights[0]));
    int high = (uint8_t)high_part(weights[1]) << 8 | (uint8_t)high_part(weights[0]);
    return (TapPair){_mm256_set1_epi16((short)high), {low, low}};
}

AVX2 static void interpolate_down(const uint8_t *upper, const uint8_t *lower, const int32_t *weights,
                                  int count, uint8_t *restrict line) {
    __m256i high = tap_pair(weights).high, low = _mm256_set1_epi16((short)weights[1]);
    for (int i = 0; i < count; i += 32) {
        __m256i a = load32(upper + i), b = load32(lower + i);
        store32(line + i, _mm256_packus_epi16(interpolate(_mm256_unpacklo_epi8(a, b), high, low),
                                              interpolate(_mm256_unpackhi_epi8(a, b), high, low)));
    }
}

AVX2 INLINE void down(int taps, const uint8_t *const *restrict lines, const int32_t *restrict weights,
                      int count, uint8_t *restrict line) {
    enum { KEPT = 16 }; /* Any more taps have their weights cut up anew for each vector. */
    TapPair pairs[KEPT / 2];
    for (int k = 0; k < min(taps, KEPT); k += 2)
        pairs[k / 2] = tap_pair(weights + k);
    for (int i = 0; i < count; i += 32) {
        Sums left = {0}, right = {0};
        for (int k = 0; k < taps; k += 2) {
            __m256i a = load32(lines[k] + i), b = load32(lines[k + 1] + i);
            TapPair pair = k < KEPT ? pairs[k / 2] : tap_pair(weights + k);
            add_taps(&left, _mm256_unpacklo_epi8(a, b), &pair);
            add_taps(&right, _mm256_unpackhi_epi8(a, b), &pair);
        }
        store32(line + i, _mm256_packus_epi16(total(&left), total(&right)));
    }
}

AVX2 static void resize_down(const uint8_t *const *lines, const int32_t *weights, int taps, int count,
                             uint8_t *restrict line) {
    if (taps == 2 && interpolates(weights[0], weights[1]))
        interpolate_down(lines[0], lines[1], weights, count, line);
    else if (taps == 4)
        down(4, lines, weights, count, line);
    else
        down(taps, lines, weights, count, line);
}

static const Kernels avx2_kernels = {
    .name = "AVX2",
    .jpeg = &avx2_jpeg_kernels,
    .color = &avx2_color_kernels,
    .split = split,
    .merge = merge,
    .widen = widen,
    .narrow = narrow,
    .reverse = reverse,
    .convert = convert,
    .flush = flush,
    .pack_weights = pack_weights,
    .resize_across = resize_across,
    .resize_down = resize_down,
};

const Kernels *best_kernels(void) { return has_avx2() ? &avx2_kernels : &portable_kernels; }
#else
const Kernels *best_kernels(void) { return &portable_kernels; }
#endif
