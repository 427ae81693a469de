/* The loops that color.h declares. color_portable.c and color_avx2.c each compile them for their vectors. */
#pragma once

#include "color_filters.h"
#include "color_hue.h"

/* Pillow weighs the channels by 19595, 38470 and 7471 in 65536. Each weight is split into two bytes here. */
TARGET INLINE U8 luma_like_pillow(const uint8_t *planes, size_t count) {
    U16 lumas[2];
    UNROLLED for (int odd = 0; odd < 2; odd++) {
        U16 red = words_of(load(planes), odd), green = words_of(load(planes + count), odd);
        U16 blue = words_of(load(planes + 2 * count), odd);
        U16 low = times(red, 139) + times(green, 70) + times(blue, 47);
        lumas[odd] = (times(red, 76) + times(green, 150) + times(blue, 29) + (low >> 8) + 128) >> 8;
    }
    return bytes_of(lumas);
}

TARGET INLINE U8 luma_like_tensors(const uint8_t *planes, size_t count, bool is_v2) {
    F32 red[4], green[4], blue[4], lumas[4];
    load_floats(planes, red);
    load_floats(planes + count, green);
    load_floats(planes + 2 * count, blue);
    UNROLLED for (int i = 0; i < 4; i++) {
        F32 first = red[i] * 0.2989F;
        lumas[i] = is_v2 ? fused_short(blue[i], all(0.114F), fused_short(green[i], all(0.587F), first))
                         : first + green[i] * 0.587F + blue[i] * 0.114F;
    }
    return narrow(lumas);
}

TARGET static void luma(const uint8_t *planes, size_t count, Manner manner, uint8_t *gray) {
    for (size_t at = 0; at < count; at += STEP) {
        U8 lumas = manner == LIKE_PILLOW ? luma_like_pillow(planes + at, count)
                   : manner == LIKE_V1   ? luma_like_tensors(planes + at, count, false)
                                         : luma_like_tensors(planes + at, count, true);
        store(gray + at, lumas, count - at);
    }
}

/* torch's `add_(other, alpha=...)` is a fused multiply-add. */
TARGET INLINE F32 blended(Formula formula, F32 pixel, F32 other, F32 factor, F32 rest) {
    switch (formula) {
    case PRODUCT:
        return pixel * factor;
    case PILLOW_BLEND:
        return other + factor * (pixel - other);
    case V1_BLEND:
        return least_floats(all(255), pixel * factor + other * rest);
    case V2_BLEND:
        return least_floats(all(255), fused(other, rest, pixel * factor));
    default:
        return least_floats(all(255), fused(other - pixel, rest, pixel));
    }
}

TARGET INLINE void blend_by(Formula formula, bool is_flat, uint8_t *bytes, size_t count, Blend blend) {
    /* A larger factor sends every difference out of range as well, and may be too large for `narrow`. */
    bool is_bounded = formula == PRODUCT || formula == PILLOW_BLEND;
    F32 factor = all(blend.factor), level = all(blend.level);
    factor = is_bounded ? least_floats(most_floats(factor, all(-256)), all(256)) : factor;
    for (size_t at = 0; at < count; at += STEP) {
        F32 values[4], others[4] = {level, level, level, level};
        load_floats(bytes + at, values);
        if (!is_flat)
            load_floats(blend.other + at, others);
        UNROLLED for (int i = 0; i < 4; i++) {
            values[i] = blended(formula, values[i], others[i], factor, all(blend.rest));
        }
        store(bytes + at, narrow(values), count - at);
    }
}

TARGET INLINE void blend_with(Formula formula, uint8_t *bytes, size_t count, const Blend *blend) {
    if (blend->other)
        blend_by(formula, false, bytes, count, *blend);
    else
        blend_by(formula, true, bytes, count, *blend);
}

TARGET static void blend(uint8_t *bytes, size_t count, const Blend *blend) {
    if (blend->formula == PRODUCT)
        blend_by(PRODUCT, true, bytes, count, *blend);
    else if (blend->formula == PILLOW_BLEND)
        blend_with(PILLOW_BLEND, bytes, count, blend);
    else if (blend->formula == V1_BLEND)
        blend_with(V1_BLEND, bytes, count, blend);
    else if (blend->formula == V2_BLEND)
        blend_with(V2_BLEND, bytes, count, blend);
    else
        blend_by(V2_SHARPEN, false, bytes, count, *blend);
}

TARGET static void look_up(uint8_t *bytes, size_t count, const uint8_t table[256]) {
    size_t at = 0;
#ifdef USE_AVX2
    /* A shuffle looks up 16 entries, and gives 0 for a negative index. So with the index lowered by 16 each
     * time, the changes from row to row add up to the byte's own row, in either half of the table. */
    __m256i changes[16];
    for (int row = 0; row < 16; row++) {
        __m128i before = row % 8 ? load16(table + 16 * (row - 1)) : _mm_setzero_si128();
        changes[row] = _mm256_broadcastsi128_si256(load16(table + 16 * row) ^ before);
    }
    for (; at + STEP <= count; at += STEP) {
        U8 levels = load(bytes + at), index = levels & 127;
        __m256i dark = {0}, light = {0};
        UNROLLED for (int row = 0; row < 8; row++, index -= 16) {
            dark ^= _mm256_shuffle_epi8(changes[row], (__m256i)index);
            light ^= _mm256_shuffle_epi8(changes[8 + row], (__m256i)index);
        }
        store32(bytes + at, _mm256_blendv_epi8(dark, light, (__m256i)levels));
    }
#endif
    for (; at < count; at++)
        bytes[at] = table[bytes[at]];
}

/* Compilers vectorise these three well by themselves. */
TARGET static void change_bits(uint8_t *bytes, size_t count, uint8_t first, uint8_t keep, uint8_t flip) {
    for (size_t at = 0; at < count; at++)
        bytes[at] = bytes[at] < first ? bytes[at] : (bytes[at] & keep) ^ flip;
}

TARGET static uint64_t sum(const uint8_t *bytes, size_t count) {
    enum { RUN = 256 }; /* So many bytes add up to no more than a word holds. */
    uint64_t total = 0;
    for (; count >= RUN; count -= RUN, bytes += RUN) {
        uint16_t part = 0;
        for (int i = 0; i < RUN; i++)
            part += bytes[i];
        total += part;
    }
    while (count)
        total += bytes[--count];
    return total;
}

TARGET static void find_range(const uint8_t *bytes, size_t count, uint8_t *low, uint8_t *high) {
    uint8_t lowest = 255, highest = 0;
    for (size_t at = 0; at < count; at++) {
        lowest = bytes[at] < lowest ? bytes[at] : lowest;
        highest = bytes[at] > highest ? bytes[at] : highest;
    }
    *low = lowest;
    *high = highest;
}

#define COLOR_KERNELS {luma, turn_hue, blend, look_up, change_bits, sum, find_range, smooth, blur, box_down}
