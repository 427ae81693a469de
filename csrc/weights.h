/* The weights of an antialiased resize along one axis. They equal Pillow's, so the pixels do too.
 * NEAREST, which is for masks, picks the pixels that torch does. */
#pragma once

#include "common.h"

typedef enum { BILINEAR, BICUBIC, NEAREST } Filter;

enum { WEIGHT_BITS = 22, WEIGHT_HALF = 1 << (WEIGHT_BITS - 1) }; /* Weights are in fixed point. */

/* Pillow's weights have 22 bits, and the quick multiplications take 8 or 16. So a weight is cut in two, as
 * high * 2^16 + low. The sums by the high parts fit 16 bits, and no bit of the result is lost. */
INLINE int high_part(int32_t weight) { return (weight + 0x8000) >> 16; }

/* A bilinear enlargement has two taps whose weights add up to one. Their low parts are then opposite, so
 * one multiplication of the inputs' difference serves both. */
INLINE bool interpolates(int32_t first, int32_t second) {
    return first + second == 1 << WEIGHT_BITS && (uint16_t)second != 0x8000;
}

enum { OUTPUT_STEP = 32 };

/* Output i is the sum over k < length[i] of values[i * taps + k] * input[begin + first[i] + k]. */
typedef struct {
    int count;      /* of outputs; the arrays go on to a multiple of OUTPUT_STEP, with weights of zero */
    int taps;       /* a multiple of 2 that no length exceeds; weights past a length are zero */
    int begin, end; /* the inputs that are used */
    int32_t *first, *length, *values;
    bool interpolates; /* for every output */
    void *packed;      /* the weights as one CPU's kernel wants them, or NULL */
} Weights;

/* Which outputs are wanted of a resize from `input_size` to `output_size`. */
typedef struct {
    int input_size, output_size;
    int start, count;
    bool reversed;
} Axis;

/* Return false if memory ran out. Call weights_free either way. */
bool weights_init(Weights *weights, Axis axis, Filter filter);
void weights_free(Weights *weights);
