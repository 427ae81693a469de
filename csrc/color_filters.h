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

/* Add STEP floats from each line by the weights. `lines` points at the middle line. */
TARGET INLINE void add_weighted(const float *const *lines, int x, Taps taps, float start, F32 sums[4]) {
    UNROLLED for (int i = 0; i < 4; i++) {
        sums[i] = fused_short((F32)load(lines[0] + x + i * LANES), all(taps.weights[0]), all(start));
    }
    for (int tap = 1; tap <= taps.reach; tap++) {
        const float *before = lines[-tap] + x, *after = lines[tap] + x;
        UNROLLED for (int i = 0; i < 4; i++) {
            F32 pair = (F32)load(before + i * LANES) + (F32)load(after + i * LANES);
            sums[i] = fused_short(pair, all(taps.weights[tap]), sums[i]);
        }
    }
}

TARGET INLINE void store_floats(float *to, const F32 values[4]) {
    UNROLLED for (int i = 0; i < 4; i++) store(to + i * LANES, (U8)values[i], STEP);
}

/* `line` has room for the taps on either side, and for a last vector. */
TARGET INLINE void load_reflected(const uint8_t *bytes, int width, int reach, float *line) {
    for (int x = 0; x < width; x += STEP) {
        F32 values[4];
        load_floats(bytes + x, values);
        store_floats(line + x, values);
    }
    for (int i = 1; i <= reach; i++) {
        line[-i] = bytes[i];
        line[width - 1 + i] = bytes[width - 1 - i];
    }
}

/* Each line is blurred across into a ring, which holds the lines that the taps down reach. Both reaches
 * must be less than their sides. */
TARGET static bool blur(uint8_t *plane, int height, int width, Taps across, Taps down) {
    size_t pitch = round_up(width, STEP), margin = round_up(across.reach, STEP);
    int ring_size = min(2 * down.reach + 1, height);
    float *ring = allocate_zeroed(((ring_size + 1) * pitch + 2 * margin) * sizeof *ring);
    const float **pointers =
        (const float **)malloc((size_t)2 * (across.reach + down.reach + 1) * sizeof *pointers);
    bool has_memory = ring && pointers;
    if (has_memory) {
        float *line = ring + ring_size * pitch + margin;
        const float **columns = pointers + across.reach, **lines = columns + across.reach + 1 + down.reach;
        for (int i = -across.reach; i <= across.reach; i++)
            columns[i] = line + i;
        F32 sums[4];
        for (int y = 0, loaded = 0; y < height; y++) {
            for (; loaded <= min(y + down.reach, height - 1); loaded++) {
                load_reflected(plane + (size_t)loaded * width, width, across.reach, line);
                float *blurred = ring + loaded % ring_size * pitch;
                for (int x = 0; x < width; x += STEP) {
                    add_weighted(columns, x, across, 0, sums);
                    store_floats(blurred + x, sums);
                }
            }
            for (int i = -down.reach; i <= down.reach; i++) {
                int reflected = height - 1 - abs(height - 1 - abs(y + i));
                lines[i] = y && i < down.reach ? lines[i + 1] : ring + reflected % ring_size * pitch;
            }
            for (int x = 0; x < width; x += STEP) {
                add_weighted(lines, x, down, 0.5F, sums);
                store(plane + (size_t)y * width + x, narrow(sums), width - x);
            }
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
