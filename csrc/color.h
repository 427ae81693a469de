/* The inner loops of the colour edits. Each may read up to CANVAS_SLACK bytes past the end of a plane, and
 * writes none there. color_loops.h is their one source.
 */
#pragma once

#include "edit.h"

/* The ways in which the libraries round `other + factor * (pixel - other)`. */
typedef enum { PRODUCT, PILLOW_BLEND, V1_BLEND, V2_BLEND, V2_SHARPEN } Formula;

typedef struct {
    Formula formula;
    float factor, rest;   /* `rest` is 1 - factor, worked out in doubles. */
    const uint8_t *other; /* If this is NULL, every pixel is blended with `level`. */
    float level;
} Blend;

/* One side of a symmetric kernel: weights[i] is for the pixels at a distance of i, up to `reach`. The
 * weights are multiples of 1 / TAP_UNITS, so that a double holds each sum of products exactly. */
enum { TAP_UNITS = 1 << 22 };
typedef struct {
    const float *weights;
    int reach;
} Taps;

/* One of the boxes of Pillow's blur. The two pixels just beyond its reach count in part. */
enum { BOX_BITS = 24 };
typedef struct {
    int reach;
    uint32_t weight, end_weight; /* in units of 2^-BOX_BITS */
} Box;

struct ColorKernels {
    /* These take three planes of `count` bytes, one after the other. */
    void (*luma)(const uint8_t *planes, size_t count, Manner manner, uint8_t *gray);
    void (*turn_hue)(uint8_t *planes, size_t count, Manner manner, double turn);

    void (*blend)(uint8_t *bytes, size_t count, const Blend *blend);
    void (*look_up)(uint8_t *bytes, size_t count, const uint8_t table[256]);
    /* Each byte from `first` upwards becomes `(byte & keep) ^ flip`. */
    void (*change_bits)(uint8_t *bytes, size_t count, uint8_t first, uint8_t keep, uint8_t flip);
    uint64_t (*sum)(const uint8_t *bytes, size_t count);
    void (*find_range)(const uint8_t *bytes, size_t count, uint8_t *low, uint8_t *high);

    /* These take one plane, and the last two return false if memory runs out. */
    void (*smooth)(const uint8_t *plane, int height, int width, uint8_t *smoothed);
    bool (*blur)(uint8_t *plane, int height, int width, Taps across, Taps down);
    bool (*box_down)(const uint8_t *plane, int height, int width, Box box, uint8_t *blurred);
};
