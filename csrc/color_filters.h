/* The loops that mix a pixel with its neighbours. */
#pragma once

#include "color.h"
#include "color_vectors.h"

/* The mean of 3 by 3 pixels, of which the middle one counts five times. The edges stay as they are. No sum
 * is halfway between two multiples of 13, so the floats of every library round as these words do. */
TARGET static void smooth(const uint8_t *plane, int height, int width, uint8_t *smoothed) {
    memcpy(smoothed, plane, (size_t)height * width);
    for (size_t y = 1; y + 1 < (size_t)height; y++)
        for (int x = 1; x + 1 < width; x += STEP) {
            const uint8_t *middle = plane + y * width + x;
            U16 means[2];
            UNROLLED for (int odd = 0; odd < 2; odd++) {
                U16 sum = words_of(load(middle), odd) * 4 + 6;
                UNROLLED for (int i = -1; i <= 1; i++) {
                    sum += words_of(load(middle + i - width), odd) + words_of(load(middle + i), odd) +
                           words_of(load(middle + i + width), odd);
                }
                means[odd] = high_product(sum, (U16){0} + (65536 / 13 + 1));
            }
            store(smoothed + y * width + x, bytes_of(means), width - 1 - x);
        }
}

/* Weigh the lines around each of lines[0] to lines[3], at one vector. The four share most of their loads. */
TARGET INLINE void weigh_four(const float *const *lines, size_t at, Taps taps, float start, F32 sums[4]) {
    F32 before[4], after[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        before[i] = after[i] = (F32)load(lines[i] + at);
        sums[i] = fused_short(before[i], all(taps.weights[0]), all(start));
    }
    for (ptrdiff_t tap = 1; tap <= taps.reach; tap++) {
        UNROLLED for (int i = 0; i < 3; i++) {
            before[3 - i] = before[2 - i];
            after[i] = after[i + 1];
        }
        before[0] = (F32)load(lines[-tap] + at);
        after[3] = (F32)load(lines[3 + tap] + at);
        UNROLLED for (int i = 0; i < 4; i++) {
            sums[i] = fused_short(before[i] + after[i], all(taps.weights[tap]), sums[i]);
        }
    }
}

/* A line of floats is dealt into four parts, with pixel x in part x % 4. Its columns are then like lines:
 * columns[x] points at the pixels x, x + 4, x + 8 and so on. */
TARGET INLINE void deal(const uint8_t *bytes, int width, int reach, float *const *columns) {
    float *parts[4] = {columns[0], columns[1], columns[2], columns[3]};
    for (int i = 1; i <= reach; i++)
        *columns[-i] = bytes[i];
    for (size_t x = 0; x < (size_t)width; x += STEP) {
        U32 fours = (U32)load(bytes + x);
        UNROLLED for (int i = 0; i < 4; i++) {
            store(parts[i] + x / 4, (U8)to_floats((I32)(fours >> 8 * i & 255)), STEP);
        }
    }
    for (int x = width; x < width + reach; x++)
        columns[x & 3][x >> 2] = bytes[2 * (width - 1) - x];
}

TARGET INLINE void blur_across(const float *const *columns, size_t width, Taps taps, float *blurred) {
    for (size_t x = 0; x < width; x += STEP) {
        F32 sums[4];
        weigh_four(columns, x / 4, taps, 0, sums);
        UNROLLED for (int i = 0; i < 4; i++) store(blurred + x + i * LANES, (U8)sums[i], STEP);
    }
}

/* Write up to four lines. */
TARGET INLINE void blur_down(const float *const *lines, size_t width, int count, Taps taps, uint8_t *bytes) {
    for (size_t x = 0; x < width; x += STEP) {
        U32 fours[4] = {{0}};
        UNROLLED for (int part = 3; part >= 0; part--) {
            F32 sums[4];
            weigh_four(lines, x + part * LANES, taps, 0.5F, sums);
            UNROLLED for (int i = 0; i < 4; i++) fours[i] = fours[i] << 8 | (U32)truncated(sums[i]);
        }
        UNROLLED for (int i = 0; i < 4; i++) {
            if (i < count)
                store(bytes + i * width + x, (U8)fours[i], width - x);
        }
    }
}

/* Each line is blurred across into a ring, which holds the lines that the taps down reach. The edges are
 * reflected, so both reaches must be less than their sides. */
TARGET static bool blur(uint8_t *plane, int height, int width, Taps across, Taps down) {
    size_t pitch = round_up(width, STEP), margin = round_up(across.reach, STEP),
           part = (pitch + 2 * margin) / 4;
    int ring_size = min(2 * down.reach + 4, height), last = height - 1;
    float *ring = allocate_zeroed((ring_size * pitch + 4 * part) * sizeof *ring);
    float **pointers = (float **)malloc((size_t)2 * (across.reach + down.reach + 4) * sizeof *pointers);
    bool has_memory = ring && pointers;
    if (has_memory) {
        float **columns = pointers + across.reach, **lines = columns + across.reach + 4 + down.reach;
        for (int x = -across.reach; x < across.reach + 4; x++)
            columns[x] = ring + ring_size * pitch + (x & 3) * part + (margin + x) / 4;
        for (int y = 0, loaded = 0; y < height; y += 4) {
            for (; loaded <= min(y + 3 + down.reach, last); loaded++) {
                deal(plane + (size_t)loaded * width, width, across.reach, columns);
                blur_across((const float **)columns, width, across, ring + loaded % ring_size * pitch);
            }
            for (int i = -down.reach; i < down.reach + 4; i++)
                lines[i] = ring + abs(last - abs(last - abs(y + i))) % ring_size * pitch;
            blur_down((const float **)lines, width, min(height - y, 4), down, plane + (size_t)y * width);
        }
    }
    free((void *)pointers);
    free(ring);
    return has_memory;
}

TARGET static void slide_box(const uint8_t *restrict above, const uint8_t *restrict entering,
                             const uint8_t *restrict below, int width, Box box, uint32_t *restrict sums,
                             uint8_t *restrict blurred) {
    for (int x = 0; x < width; x++) {
        sums[x] += entering[x] - above[x];
        uint32_t total = sums[x] * box.weight + (above[x] + below[x]) * box.end_weight;
        blurred[x] = (uint8_t)((total + (1 << (BOX_BITS - 1))) >> BOX_BITS);
    }
}

/* Beyond the plane, its first and last lines repeat. */
TARGET static bool box_down(const uint8_t *plane, int height, int width, Box box, uint8_t *blurred) {
    uint32_t *sums = allocate_zeroed(width * sizeof *sums);
    if (!sums)
        return false;
    /* Start with the box around line -1, which covers lines up to reach - 1. */
    int last = height - 1, inside = min(box.reach, last);
    for (int y = 0; y <= inside; y++) {
        uint32_t times = (y < inside ? 1 : box.reach - inside) + (y == 0 ? box.reach + 1 : 0);
        for (int x = 0; x < width; x++)
            sums[x] += plane[(size_t)y * width + x] * times;
    }
    for (int y = 0; y < height; y++) {
        size_t above = max(y - box.reach - 1, 0), entering = min(y + box.reach, last);
        size_t below = min(y + box.reach + 1, last);
        slide_box(plane + above * width, plane + entering * width, plane + below * width, width, box, sums,
                  blurred + (size_t)y * width);
    }
    free(sums);
    return true;
}
