/* The kernels in plain C, written so that a compiler can vectorise them. kernels.h says what each does. */
#include <string.h>

#include "floats.h"
#include "kernels.h"

/* GCC would merge two turns of a loop over the taps, and then leave the loop inside it scalar. */
#ifdef __clang__
#define TAP_BY_TAP
#else
#define TAP_BY_TAP __attribute__((optimize("no-loop-unroll-and-jam")))
#endif

static void split(const uint8_t *restrict pixels, int count, uint8_t *restrict planes, size_t pitch) {
    for (size_t i = 0; i < (size_t)count; i++)
        for (size_t c = 0; c < 3; c++)
            planes[c * pitch + i] = pixels[3 * i + c];
}

static void merge(const uint8_t *restrict planes, size_t pitch, int count, uint8_t *restrict pixels) {
    for (size_t i = 0; i < (size_t)count; i++)
        for (size_t c = 0; c < 3; c++)
            pixels[3 * i + c] = planes[c * pitch + i];
}

static void widen(const uint8_t *restrict pixels, size_t count, uint8_t *restrict wide) {
    for (size_t i = 0; i < count; i++)
        for (size_t c = 0; c < 4; c++)
            wide[4 * i + c] = c < 3 ? pixels[3 * i + c] : 255;
}

static void narrow(const uint8_t *restrict wide, size_t count, uint8_t *restrict pixels) {
    for (size_t i = 0; i < count; i++)
        for (size_t c = 0; c < 3; c++)
            pixels[3 * i + c] = wide[4 * i + c];
}

static void reverse(const uint8_t *restrict plane, int count, uint8_t *restrict reversed) {
    for (int i = 0; i < count; i++)
        reversed[i] = plane[count - 1 - i];
}

INLINE void convert_period(Dtype dtype, const uint8_t *restrict bytes, int count,
                           const Conversion *restrict conversion, void *restrict target) {
    float looked_up[PERIOD], *values = dtype == FLOAT32 ? target : looked_up;
#pragma GCC unroll 24
    for (int k = 0; k < count; k++)
        values[k] = conversion->values[k % 3][bytes[k]];
    for (int k = 0; dtype != FLOAT32 && k < count; k++)
        ((uint16_t *)target)[k] = dtype == FLOAT16 ? to_float16(values[k]) : to_bfloat16(values[k]);
}

INLINE void convert_to(Dtype dtype, const uint8_t *bytes, int count, const Conversion *conversion,
                       char *target) {
    for (; count >= PERIOD; count -= PERIOD, bytes += PERIOD, target += PERIOD * size_of(dtype))
        convert_period(dtype, bytes, PERIOD, conversion, target);
    convert_period(dtype, bytes, count, conversion, target);
}

static void convert(const uint8_t *bytes, int count, const Conversion *conversion, void *target) {
    if (conversion->dtype == UINT8)
        memcpy(target, bytes, count);
    else if (conversion->dtype == FLOAT32)
        convert_to(FLOAT32, bytes, count, conversion, target);
    else if (conversion->dtype == FLOAT16)
        convert_to(FLOAT16, bytes, count, conversion, target);
    else
        convert_to(BFLOAT16, bytes, count, conversion, target);
}

static void flush(void) {}

/* From units of 2^16 to a byte. */
INLINE uint8_t round_sum(int sum) {
    return to_byte((int16_t)((int16_t)(sum + (WEIGHT_HALF >> 16)) >> (WEIGHT_BITS - 16)));
}

/* `high` and `low` are the parts of the second input's weight. */
INLINE uint8_t interpolate(int16_t first, int16_t second, int16_t high, int16_t low) {
    int16_t difference = (int16_t)(second - first);
    return round_sum((first << (WEIGHT_BITS - 16)) + difference * high + (int16_t)((difference * low) >> 16));
}

/* One tap's weights for a run of outputs. `packed` has these by run, and then by tap. */
typedef struct {
    int16_t high[OUTPUT_STEP], low[OUTPUT_STEP];
} Tap;

enum { MOST_PACKED_TAPS = 16 };

static void pack_weights(Weights *weights) {
    size_t taps = weights->taps, padded = round_up(weights->count, OUTPUT_STEP);
    Tap *packed = taps <= MOST_PACKED_TAPS ? malloc(padded / OUTPUT_STEP * taps * sizeof(Tap)) : NULL;
    for (size_t i = 0; packed && i < padded; i++)
        for (size_t k = 0; k < taps; k++) {
            Tap *tap = &packed[i / OUTPUT_STEP * taps + k];
            tap->high[i % OUTPUT_STEP] = (int16_t)high_part(weights->values[i * taps + k]);
            tap->low[i % OUTPUT_STEP] = (int16_t)weights->values[i * taps + k];
        }
    weights->packed = packed;
}

/* Fetch two neighbouring inputs for each output of a run. Only this loop cannot be vectorised. */
INLINE void gather_pairs(const uint8_t *restrict plane, const int32_t *restrict first,
                         uint16_t *restrict pairs) {
    for (int i = 0; i < OUTPUT_STEP; i += 8) {
        /* Eight are stored at once, since a load that spans several recent stores must wait for them. */
        uint16_t __attribute__((vector_size(16))) eight = {0};
        for (int lane = 0; lane < 8; lane++) {
            uint16_t pair;
            memcpy(&pair, plane + first[i + lane], sizeof pair);
            eight[lane] = pair;
        }
        memcpy(pairs + i, &eight, sizeof eight);
    }
}

INLINE void across(const Weights *weights, const Tap *restrict taps, const int32_t *first,
                   const uint8_t *plane, uint8_t *restrict resized) {
    uint16_t pairs[OUTPUT_STEP];
    if (weights->interpolates) {
        gather_pairs(plane, first, pairs);
        for (int i = 0; i < OUTPUT_STEP; i++)
            resized[i] = interpolate((int16_t)(pairs[i] & 255), (int16_t)(pairs[i] >> 8), taps[1].high[i],
                                     taps[1].low[i]);
        return;
    }
    int16_t high[OUTPUT_STEP] = {0};
    int32_t low[OUTPUT_STEP] = {0};
    for (int k = 0; k < weights->taps; k += 2) {
        gather_pairs(plane + k, first, pairs);
        for (int i = 0; i < OUTPUT_STEP; i++) {
            int16_t a = (int16_t)(pairs[i] & 255), b = (int16_t)(pairs[i] >> 8);
            high[i] = (int16_t)(high[i] + a * taps[k].high[i] + b * taps[k + 1].high[i]);
            low[i] += a * taps[k].low[i] + b * taps[k + 1].low[i];
        }
    }
    for (int i = 0; i < OUTPUT_STEP; i++)
        resized[i] = round_sum(high[i] + (int16_t)(low[i] >> 16));
}

/* For the strongest shrinks, where each output has taps enough to fill vectors of its own. */
static void across_widely(const Weights *weights, const uint8_t *plane, uint8_t *restrict resized) {
    for (int i = 0; i < weights->count; i++) {
        const uint8_t *inputs = plane + weights->first[i];
        const int32_t *values = weights->values + (size_t)i * weights->taps;
        int32_t sum = WEIGHT_HALF;
        for (int k = 0; k < weights->taps; k++)
            sum += inputs[k] * values[k];
        resized[i] = (uint8_t)clamp(sum >> WEIGHT_BITS, 0, 255);
    }
}

TAP_BY_TAP static void resize_across(const Weights *weights, const uint8_t *planes, size_t pitch,
                                     int channels, uint8_t *resized, size_t resized_pitch) {
    for (int c = 0; c < channels; c++, planes += pitch, resized += resized_pitch) {
        const Tap *taps = weights->packed;
        if (!taps)
            across_widely(weights, planes, resized);
        for (int i = 0; taps && i < weights->count; i += OUTPUT_STEP, taps += weights->taps)
            across(weights, taps, weights->first + i, planes, resized + i);
    }
}

TAP_BY_TAP static void resize_down(const uint8_t *const *lines, const int32_t *weights, int taps, int count,
                                   uint8_t *restrict line) {
    if (taps == 2 && interpolates(weights[0], weights[1])) {
        const uint8_t *upper = lines[0], *lower = lines[1];
        int16_t high = (int16_t)high_part(weights[1]), low = (int16_t)weights[1];
        for (int i = 0; i < count; i++)
            line[i] = interpolate(upper[i], lower[i], high, low);
        return;
    }
    for (int start = 0; start < count; start += OUTPUT_STEP) {
        int16_t high[OUTPUT_STEP] = {0};
        int32_t low[OUTPUT_STEP] = {0};
        for (int k = 0; k < taps; k++) {
            const uint8_t *inputs = lines[k] + start;
            int16_t by_high = (int16_t)high_part(weights[k]), by_low = (int16_t)weights[k];
            for (int i = 0; i < OUTPUT_STEP; i++) {
                high[i] = (int16_t)(high[i] + inputs[i] * by_high);
                low[i] += (int16_t)inputs[i] * by_low;
            }
        }
        for (int i = 0; i < OUTPUT_STEP; i++)
            line[start + i] = round_sum(high[i] + (int16_t)(low[i] >> 16));
    }
}

const Kernels portable_kernels = {
    .name = "portable",
    .jpeg = &portable_jpeg_kernels,
    .color = &portable_color_kernels,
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
