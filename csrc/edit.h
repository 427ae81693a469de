/* What is done to an image between its first crop and its batch. imaging/edits.py explains each kind. */
#pragma once

#include "kernels.h"

/* clang-format off */
typedef enum {
    /* color.c */
    BRIGHTNESS, CONTRAST, SATURATION, HUE, GRAY, PERMUTE,
    POSTERIZE, SOLARIZE, LIGHTEN_SHADOWS, INVERT, AUTOCONTRAST, EQUALIZE,
    SHARPNESS, BLUR, BOX_BLUR,
    /* warp.c */
    WARP, PERSPECTIVE,
    /* recipe.c, but the last, which is patch.c's */
    REFRAME, EXTEND, ERASE, PATCH,
    EDIT_KINDS
} EditKind;
/* clang-format on */

/* Whose arithmetic an edit repeats: Pillow's, or that of torchvision's v1 or v2 on a tensor of bytes. */
typedef enum { LIKE_PILLOW, LIKE_V1, LIKE_V2 } Manner;

/* It matches EDIT in imaging/edits.py. */
enum { EDIT_VALUES = 16 };
typedef struct {
    int32_t kind, manner;
    double values[EDIT_VALUES];
} Edit;

/* An image as planes with no gaps between lines or planes. Both buffers have room for three planes and for
 * CANVAS_SLACK bytes more, which an edit may read and write. It may also swap the two. */
enum { CANVAS_SLACK = 128 };
typedef struct {
    uint8_t *pixels, *spare;
    int channels, height, width; /* 1 or 3 channels, and sides from 1 to MAX_SIDE */
} Canvas;

INLINE size_t plane_size(const Canvas *canvas) { return (size_t)canvas->height * canvas->width; }

INLINE void swap_buffers(Canvas *canvas) {
    uint8_t *pixels = canvas->pixels;
    canvas->pixels = canvas->spare;
    canvas->spare = pixels;
}

typedef enum { RENDERED, NOT_DECODED, OUT_OF_MEMORY, BAD_EDIT } Outcome;

/* Each checks its edit's values, which may be any doubles, and answers BAD_EDIT to those out of range. */
Outcome edit_color(const Kernels *kernels, const Edit *edit, Canvas *canvas);
Outcome edit_warp(const Kernels *kernels, const Edit *edit, Canvas *canvas);

/* Return false unless each of `count` values lies from `low` to `high`. Their fractions are cut off. */
static inline bool read_integers(const double *values, int count, int64_t low, int64_t high,
                                 int64_t *integers) {
    for (int i = 0; i < count; i++) {
        if (!(values[i] >= (double)low && values[i] <= (double)high))
            return false;
        integers[i] = (int64_t)values[i];
    }
    return true;
}

/* Read the first four values as a top, a left, a height and a width within an image. */
static inline bool read_box(const Edit *edit, int height, int width, Region *box) {
    int64_t values[4];
    if (!read_integers(edit->values, 4, 0, MAX_SIDE, values))
        return false;
    *box =
        (Region){(int)values[0], (int)values[1], (int)(values[0] + values[2]), (int)(values[1] + values[3])};
    return box->bottom <= height && box->right <= width;
}
