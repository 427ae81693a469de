/* Crop, resize, pad, flip and normalise one image into its place in a batch. */
#pragma once

#include "edit.h"

/* One row of the table. It matches ROW in imaging/table.py, which explains the fields. */
typedef struct {
    int64_t source, offset, nbytes, height, width, channels, stride, pixel_stride, channel_stride;
    union {
        struct {
            int64_t top, left, box_height, box_width, resized_height, resized_width;
            int64_t window_top, window_left, window_height, window_width;
            int64_t flip_x, flip_y, filter, fill[3];
        };
        int64_t frame[EDIT_VALUES];
    };
    int64_t slot, first_edit, edit_count;
} Row;

typedef struct {
    uint8_t *data;
    int64_t count;
    int channels, height, width;
    bool channels_last;
    bool bypass_cache;         /* in writing floats */
    bool like_pillow_13;       /* in the order of a resize's two passes */
    Conversion conversions[3]; /* one for each plane; with channels last, the first serves whole lines */
} Batch;

/* Complete a batch whose other fields are set. Unless it holds bytes, `floats` has an entry for each channel,
 * and must outlive it. */
void set_conversions(const Kernels *kernels, Batch *batch, Dtype dtype, const ChannelFloats *floats);

/* Return what is wrong with a row, or NULL. `render_row` trusts every row that passes. */
const char *check_row(const Row *row, const Bytes *sources, int64_t source_count, const Batch *batch);

Outcome render_row(const Kernels *kernels, const Row *row, const Bytes *sources, const Batch *batch);
