/* One image's whole way: its row's crop, then its edits, then its place in the batch. */
#pragma once

#include "render.h"

/* What the rows of one call share. The fields from `canvas` on start as zeros. */
typedef struct {
    const Kernels *kernels;
    const Batch *batch;
    const Bytes *sources;
    int64_t source_count;
    Bytes edits, quantiles;

    Canvas canvas;
    size_t capacity;   /* of each of its buffers, without the slack */
    const char *fault; /* what is wrong with the last row, or NULL */
} Renderer;

/* It checks the row and its edits. If they are out of range, it sets `fault` and returns BAD_EDIT. */
Outcome render_recipe(Renderer *renderer, const Row *row);

void close_renderer(Renderer *renderer);
