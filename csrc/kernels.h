/* The inner loops, each over one line of pixels. Every set of kernels gives the same results, bit for bit.
 *
 * A line is held as planes, one for each channel, that lie `pitch` elements apart in a scratch buffer.
 * A kernel may read or write up to SLACK elements past the end of a plane, so scratch buffers have that
 * much room to spare. Memory of the caller's (`pixels` and `target`) is never touched past its end.
 */
#pragma once

#include "common.h"
#include "jpeg_kernels.h"
#include "weights.h"

typedef enum { UINT8, FLOAT32, FLOAT16, BFLOAT16 } Dtype;

/* What each byte of a channel becomes. It matches CHANNEL in imaging/floats.py. */
typedef struct {
    double scale, mean, gain; /* a guess: (byte * scale - mean) * gain, rounded to a float at each step */
    float values[256];
} ChannelFloats;

/* Byte i of a line becomes values[i % 3][byte]. If `has_formula`, the numbers at i % PERIOD give the same.
 * Each factor is in two parts, so that its product is rounded as a division by its inverse would be. */
enum { PERIOD = 24 }; /* a multiple of the number of channels, and of the floats in a vector */
typedef struct {
    _Alignas(32) float scale[PERIOD], rest_of_scale[PERIOD], mean[PERIOD], gain[PERIOD], rest_of_gain[PERIOD];
    const float *values[3];
    Dtype dtype;
    bool has_formula;
    bool bypass_cache; /* The batch is too large to stay in the CPU's cache. Call `flush` at the end. */
} Conversion;

typedef struct ColorKernels ColorKernels; /* in color.h */
extern const ColorKernels portable_color_kernels, avx2_color_kernels;

typedef struct {
    const char *name;
    const JpegKernels *jpeg;
    const ColorKernels *color;

    /* Between three planes and interleaved pixels. */
    void (*split)(const uint8_t *pixels, int count, uint8_t *planes, size_t pitch);
    void (*merge)(const uint8_t *planes, size_t pitch, int count, uint8_t *pixels);
    /* Between RGB and Pillow's layout, which has a fourth byte of 255. */
    void (*widen)(const uint8_t *pixels, size_t count, uint8_t *wide);
    void (*narrow)(const uint8_t *wide, size_t count, uint8_t *pixels);
    void (*reverse)(const uint8_t *plane, int count, uint8_t *reversed);
    void (*convert)(const uint8_t *bytes, int count, const Conversion *conversion, void *target);
    void (*flush)(void);

    /* Prepare weights for `resize_across`. It may leave `packed` NULL. */
    void (*pack_weights)(Weights *weights);
    /* Each plane must be readable for `weights->taps` more bytes. */
    void (*resize_across)(const Weights *weights, const uint8_t *planes, size_t pitch, int channels,
                          uint8_t *resized, size_t resized_pitch);
    /* Sum `taps` lines by their weights. `taps` is even, and `count` a multiple of 32. */
    void (*resize_down)(const uint8_t *const *lines, const int32_t *weights, int taps, int count,
                        uint8_t *line);
} Kernels;

extern const Kernels portable_kernels;

/* Return the quickest kernels that this CPU can run. */
const Kernels *best_kernels(void);

INLINE size_t size_of(Dtype dtype) { return dtype == UINT8 ? 1 : dtype == FLOAT32 ? 4 : 2; }
