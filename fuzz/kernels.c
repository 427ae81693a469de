/* Feeds any bytes to all of the C code that Python's module calls, and checks that the kernels agree.
 *
 * An input is SETTINGS bytes that choose a crop, a resize and an output, and then a stored JPEG. The same
 * bytes also serve as pixels. libFuzzer calls this directly, and mutate.c does without libFuzzer.
 */
#include "kernels_fuzzer.h"

#include <stdio.h>

#include "jpeg_index.h"
#include "render.h"

enum { MOST_PIXELS = 1 << 18 }; /* A larger image finds no other fault, and takes long. */

uint64_t digest, images_decoded;

void require(bool condition, const char *promise) {
    if (!condition) {
        fprintf(stderr, "broken: %s\n", promise);
        abort();
    }
}

void add_to_digest(const uint8_t *bytes, size_t size) {
    for (size_t i = 0; i < size; i++)
        digest = (digest ^ bytes[i]) * 0x100000001B3;
}

/* Each buffer is of its exact size, so that the address sanitizer sees any byte too many. */
static uint8_t *joined(Bytes first, Bytes second) {
    uint8_t *bytes = malloc(first.size + second.size);
    memcpy(bytes, first.data, first.size);
    memcpy(bytes + first.size, second.data, second.size);
    return bytes;
}

static Row row_for(const uint8_t *settings, int height, int width) {
    Row row = {.height = height,
               .width = width,
               .top = settings[0] * height / 256,
               .left = settings[1] * width / 256};
    row.box_height = 1 + settings[2] * (height - row.top) / 256;
    row.box_width = 1 + settings[3] * (width - row.left) / 256;
    row.resized_height = settings[4] ? 1 + settings[4] * settings[4] / 512 : row.box_height;
    row.resized_width = settings[4] ? 1 + settings[5] * settings[5] / 512 : row.box_width;
    row.window_top = settings[6] % 8 - 4;
    row.window_left = settings[6] / 8 % 8 - 4;
    row.flip_x = settings[7] & 1;
    row.flip_y = settings[7] & 2;
    row.filter = (settings[7] >> 2) % 3;
    row.fill[1] = settings[7];
    return row;
}

/* Return the output, or NULL if the row was refused or its JPEG is flawed. */
static uint8_t *rendered(const Kernels *kernels, const uint8_t *settings, Row row, Bytes source, int channels,
                         size_t *size) {
    static ChannelFloats floats[3] = {{1 / 255.0, 0.5, 4, {0}}, {1, 0, 3e-7, {0}}, {300, -1, 1, {0}}};
    for (int c = 0; c < 3; c++)
        for (int i = 0; i < 256; i++)
            floats[c].values[i] =
                ((float)(i * floats[c].scale) - (float)floats[c].mean) * (float)floats[c].gain;
    Dtype dtype = (Dtype)(settings[8] % 4);
    Batch batch = {.count = 1,
                   .channels = channels,
                   .height = 1 + settings[9] % 100,
                   .width = 1 + settings[10] % 100,
                   .channels_last = settings[8] & 4,
                   .like_pillow_13 = settings[8] & 8};
    set_conversions(kernels, &batch, dtype, floats);
    *size = (size_t)channels * batch.height * batch.width * size_of(dtype);
    batch.data = malloc(*size);
    if (!check_row(&row, &source, 1, &batch) && render_row(kernels, &row, &source, &batch) == RENDERED)
        return batch.data;
    free(batch.data);
    return NULL;
}

static uint8_t *rendered_by_all(const uint8_t *settings, Row row, Bytes source, int channels, size_t *size) {
    uint8_t *best = rendered(best_kernels(), settings, row, source, channels, size);
    uint8_t *portable = rendered(&portable_kernels, settings, row, source, channels, size);
    require(best ? portable && !memcmp(best, portable, *size) : !portable, "all kernels render alike");
    if (best)
        add_to_digest(best, *size);
    free(portable);
    return best;
}

static void try_jpeg(const uint8_t *settings, Bytes payload) {
    Jpeg jpeg;
    if (!jpeg_parse(&jpeg, payload) || (int64_t)jpeg.height * jpeg.width > MOST_PIXELS)
        return;
    Row row = row_for(settings, jpeg.height, jpeg.width);
    row.nbytes = (int64_t)payload.size;
    size_t size, index_size = jpeg_index_size(&jpeg);
    uint8_t *plain = rendered_by_all(settings, row, payload, 3, &size), *index = malloc(index_size);
    images_decoded += plain != NULL;
    if (index_size && jpeg_write_index(&jpeg, index)) {
        uint8_t *both = joined((Bytes){index, index_size}, payload);
        row.nbytes += (int64_t)index_size;
        uint8_t *indexed = rendered_by_all(settings, row, (Bytes){both, row.nbytes}, 3, &size);
        require(plain ? indexed && !memcmp(plain, indexed, size) : !indexed, "an index changes no pixel");
        free(indexed);
        free(both);
    }
    free(index);
    free(plain);
}

static void try_pixels(const uint8_t *settings, Bytes bytes) {
    int channels = settings[11] & 1 ? 3 : 1, width = 1 + settings[12];
    int height = (int)(bytes.size < MOST_PIXELS ? bytes.size : MOST_PIXELS) / (width * channels);
    if (!height)
        return;
    size_t size = (size_t)height * width * channels, out_size;
    Bytes pixels = {bytes.data + bytes.size - size, size};
    Row row = row_for(settings, height, width);
    row.stride = (int64_t)width * channels;
    if (settings[11] & 2) { /* as planes */
        row.stride = width;
        row.pixel_stride = 1;
        row.channel_stride = (int64_t)height * width;
    }
    free(rendered_by_all(settings, row, pixels, channels, &out_size));
}

static void try_repacking(const Kernels *kernels, Bytes bytes, size_t count) {
    if (!count || 3 * count > bytes.size)
        return;
    uint8_t *wide = malloc(4 * count), *narrow = malloc(3 * count);
    const uint8_t *pixels = bytes.data + bytes.size - 3 * count;
    kernels->widen(pixels, count, wide);
    for (size_t i = 0; i < count; i++)
        require(!memcmp(wide + 4 * i, pixels + 3 * i, 3) && wide[4 * i + 3] == 255, "a pixel is widened");
    kernels->narrow(wide, count, narrow);
    require(!memcmp(narrow, pixels, 3 * count), "narrowing undoes widening");
    free(wide);
    free(narrow);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size > SETTINGS) {
        Bytes payload = {data + SETTINGS, size - SETTINGS};
        try_jpeg(data, payload);
        try_pixels(data, payload);
        try_edits(data, payload);
        try_recipe(payload);
        try_repacking(data[11] & 4 ? best_kernels() : &portable_kernels, payload, data[12]);
    }
    return 0;
}
