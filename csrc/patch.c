/* imaging/patches.py does the same with NumPy. */
#include "patch.h"

#include <math.h>

#include "floats.h"

enum { BOX = 0, COLOR = 4, SPREAD = 7, SEED = 10 }; /* where these start among the values */

typedef struct {
    const uint8_t *quantiles;
    uint64_t counter, bits;
    unsigned drawn;
} Noise;

/* Each number of splitmix64 gives four draws. */
INLINE float draw(Noise *noise) {
    if (noise->drawn++ % 4 == 0) {
        uint64_t bits = noise->counter += 0x9E3779B97F4A7C15;
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
        noise->bits = bits ^ bits >> 31;
    }
    float value;
    memcpy(&value, noise->quantiles + noise->bits % QUANTILES * sizeof value, sizeof value);
    noise->bits /= QUANTILES;
    return value;
}

INLINE void write_as(Dtype dtype, const Edit *edit, Region box, Noise noise, const Batch *batch,
                     int64_t slot) {
    size_t channels = batch->channels, width = batch->width, plane = batch->height * width;
    size_t step = batch->channels_last ? channels : 1, channel_step = batch->channels_last ? 1 : plane;
    void *image = batch->data + slot * channels * plane * size_of(dtype);
    for (size_t c = 0; c < channels; c++) {
        float color = (float)edit->values[COLOR + c], spread = (float)edit->values[SPREAD + c];
        for (size_t y = box.top; y < (size_t)box.bottom; y++) {
            size_t at = c * channel_step + (y * width + box.left) * step;
            for (int x = box.left; x < box.right; x++, at += step) {
                float value = noise.quantiles ? draw(&noise) * spread + color : color;
                if (dtype == FLOAT32)
                    ((float *)image)[at] = value;
                else
                    ((uint16_t *)image)[at] = dtype == FLOAT16 ? to_float16(value) : to_bfloat16(value);
            }
        }
    }
}

Outcome write_patch(const Edit *edit, Bytes quantiles, const Batch *batch, int64_t slot) {
    Region box;
    int64_t seed;
    if (!read_box(edit, batch->height, batch->width, &box) ||
        !read_integers(edit->values + SEED, 1, 0, INT64_C(1) << 53, &seed))
        return BAD_EDIT;
    for (int i = COLOR; i < SEED; i++)
        if (!(fabs(edit->values[i]) <= 0x1p120))
            return BAD_EDIT;
    bool has_noise = edit->values[SPREAD] != 0;
    if (has_noise && quantiles.size != QUANTILES * sizeof(float))
        return BAD_EDIT;
    Noise noise = {.quantiles = has_noise ? quantiles.data : NULL, .counter = seed};
    Dtype dtype = batch->conversions[0].dtype;
    if (dtype == FLOAT32)
        write_as(FLOAT32, edit, box, noise, batch, slot);
    else if (dtype != UINT8)
        write_as(dtype, edit, box, noise, batch, slot);
    return RENDERED;
}
