/* The colour edits: checks their values, and works out what the loops of color.h need. */
#include "color.h"

#include <math.h>

static bool is_whole(double value, double low, double high) {
    return value >= low && value <= high && value == floor(value);
}

static size_t canvas_size(const Canvas *canvas) { return plane_size(canvas) * canvas->channels; }
static uint8_t *plane_of(const Canvas *canvas, int channel) {
    return canvas->pixels + channel * plane_size(canvas);
}

/* Return the gray plane, which is the spare one unless the image is gray already. */
static const uint8_t *gray_of(const ColorKernels *loops, Manner manner, const Canvas *canvas) {
    if (canvas->channels == 1)
        return canvas->pixels;
    loops->luma(canvas->pixels, plane_size(canvas), manner, canvas->spare);
    return canvas->spare;
}

/* Brightness, contrast, saturation and sharpness each move the image towards a duller one, or away. */
static Outcome enhance(const ColorKernels *loops, EditKind kind, Manner manner, double factor,
                       Canvas *canvas) {
    static const Formula formulas[] = {
        [LIKE_PILLOW] = PILLOW_BLEND, [LIKE_V1] = V1_BLEND, [LIKE_V2] = V2_BLEND};
    if (isnan(factor) || (factor < 0 && manner != LIKE_PILLOW))
        return BAD_EDIT;
    Blend blend = {.formula = formulas[manner], .factor = (float)factor, .rest = (float)(1 - factor)};
    size_t count = plane_size(canvas);
    if (kind == BRIGHTNESS) {
        blend.formula = PRODUCT;
    } else if (kind == CONTRAST) {
        double sum = (double)loops->sum(gray_of(loops, manner, canvas), count);
        blend.level =
            manner == LIKE_PILLOW ? (float)floor(sum / (double)count + 0.5) : (float)sum / (float)count;
    } else if (kind == SATURATION) {
        if (canvas->channels == 1)
            return RENDERED;
        blend.other = gray_of(loops, manner, canvas);
    } else {
        if (min(canvas->height, canvas->width) <= 2)
            return RENDERED;
        blend.formula = manner == LIKE_V2 ? V2_SHARPEN : blend.formula;
        blend.other = canvas->spare;
    }
    for (int channel = 0; channel < canvas->channels; channel++) {
        if (kind == SHARPNESS)
            loops->smooth(plane_of(canvas, channel), canvas->height, canvas->width, canvas->spare);
        loops->blend(plane_of(canvas, channel), count, &blend);
    }
    return RENDERED;
}

static Outcome make_gray(const ColorKernels *loops, Manner manner, double channels, Canvas *canvas) {
    if (channels != 1 && channels != 3)
        return BAD_EDIT;
    if (gray_of(loops, manner, canvas) == canvas->spare)
        swap_buffers(canvas);
    canvas->channels = (int)channels;
    for (int channel = 1; channel < canvas->channels; channel++)
        memcpy(plane_of(canvas, channel), canvas->pixels, plane_size(canvas));
    return RENDERED;
}

static Outcome permute(const double *order, Canvas *canvas) {
    for (int channel = 0; channel < canvas->channels; channel++) {
        if (!is_whole(order[channel], 0, canvas->channels - 1))
            return BAD_EDIT;
        size_t count = plane_size(canvas);
        memcpy(canvas->spare + channel * count, plane_of(canvas, (int)order[channel]), count);
    }
    swap_buffers(canvas);
    return RENDERED;
}

static Outcome solarize(const ColorKernels *loops, Manner manner, double threshold, Canvas *canvas) {
    if (isnan(threshold))
        return BAD_EDIT;
    double first = ceil(manner == LIKE_PILLOW ? threshold : (float)threshold);
    if (first <= 255)
        loops->change_bits(canvas->pixels, canvas_size(canvas), first > 0 ? (uint8_t)first : 0, 255, 255);
    return RENDERED;
}

static Outcome lighten_shadows(const ColorKernels *loops, double amount, Canvas *canvas) {
    if (!is_whole(amount, INT32_MIN, INT32_MAX - 255))
        return BAD_EDIT;
    uint8_t table[256];
    for (int level = 0; level < 256; level++)
        table[level] = (uint8_t)(level < 128 ? clamp(level + (int)amount, 0, 255) : level);
    loops->look_up(canvas->pixels, canvas_size(canvas), table);
    return RENDERED;
}

static void autocontrast(const ColorKernels *loops, Manner manner, uint8_t *plane, size_t count) {
    uint8_t low, high, table[256] = {0};
    loops->find_range(plane, count, &low, &high);
    if (low == high)
        return;
    double scale = 255.0 / (high - low);
    /* torch divides a number by a tensor by way of the tensor's inverse. */
    float span = (float)(high - low), v1_scale = 1 / span * 255, v2_step = span * (float)(1 / 255.0);
    for (int level = low; level <= high; level++) {
        float above = (float)(level - low);
        double stretched = manner == LIKE_PILLOW ? level * scale - low * scale
                           : manner == LIKE_V1   ? above * v1_scale
                                                 : above / v2_step;
        table[level] = (uint8_t)min((int)stretched, 255);
    }
    loops->look_up(plane, count, table);
}

static void count_levels(const uint8_t *plane, size_t count, uint64_t counts[256]) {
    /* Neighbours are often equal, and each would wait for the other's count if they shared a table. */
    enum { TABLES = 4 };
    uint64_t tables[TABLES][256] = {{0}};
    size_t at = 0;
    for (; at + TABLES <= count; at += TABLES)
        for (int i = 0; i < TABLES; i++)
            tables[i][plane[at + i]]++;
    for (; at < count; at++)
        tables[0][plane[at]]++;
    for (int level = 0; level < 256; level++)
        counts[level] = tables[0][level] + tables[1][level] + tables[2][level] + tables[3][level];
}

static void equalize(const ColorKernels *loops, uint8_t *plane, size_t count) {
    uint64_t counts[256];
    count_levels(plane, count, counts);
    int high = 255;
    while (high && !counts[high])
        high--;
    uint64_t step = (count - counts[high]) / 255, darker = step / 2;
    if (!step)
        return;
    uint8_t table[256];
    for (int level = 0; level < 256; darker += counts[level++])
        table[level] = (uint8_t)(darker / step < 255 ? darker / step : 255);
    loops->look_up(plane, count, table);
}

/* Fill `weights` up to `reach`, and return the taps that matter. */
static Taps gaussian_taps(int reach, double sigma, double *tails, float *weights) {
    enum { FAINT = TAP_UNITS >> 15 }; /* Taps that weigh less than this together join their neighbour. */
    tails[reach + 1] = 0;
    for (int i = reach; i > 0; i--)
        tails[i] = tails[i + 1] + exp(-0.5 * (i / sigma) * (i / sigma));
    double scale = TAP_UNITS / (1 + 2 * tails[1]), beyond = 0;
    while (reach && tails[reach] * scale < FAINT)
        reach--;
    /* Rounding the tails, and not each weight, keeps the sum at 1. It also hides how libm rounds `exp`. */
    for (int i = reach; i > 0; i--) {
        double tail = floor(tails[i] * scale + 0.5) / TAP_UNITS;
        weights[i] = (float)(tail - beyond);
        beyond = tail;
    }
    weights[0] = (float)(1 - 2 * beyond);
    return (Taps){weights, reach};
}

static Outcome blur(const ColorKernels *loops, const double *values, Canvas *canvas) {
    double reach_across = (values[0] - 1) / 2, reach_down = (values[1] - 1) / 2, sigma = values[2];
    if (!is_whole(reach_across, 0, canvas->width - 1) || !is_whole(reach_down, 0, canvas->height - 1) ||
        !(sigma > 0))
        return BAD_EDIT;
    size_t room = (size_t)max((int)reach_across, (int)reach_down) + 2;
    double *tails = malloc(room * sizeof *tails);
    float *weights = malloc(2 * room * sizeof *weights);
    bool has_memory = tails && weights;
    if (has_memory) {
        Taps across = gaussian_taps((int)reach_across, sigma, tails, weights);
        Taps down = gaussian_taps((int)reach_down, sigma, tails, weights + room);
        for (int channel = 0; channel < canvas->channels && has_memory && across.reach + down.reach;
             channel++)
            has_memory = loops->blur(plane_of(canvas, channel), canvas->height, canvas->width, across, down);
    }
    free(weights);
    free(tails);
    return has_memory ? RENDERED : OUT_OF_MEMORY;
}

static void transpose(Canvas *canvas) {
    enum { BAND = 16 }; /* So many lines stay in the first cache while their columns are read. */
    size_t height = canvas->height, width = canvas->width;
    for (int channel = 0; channel < canvas->channels; channel++) {
        const uint8_t *from = plane_of(canvas, channel);
        uint8_t *to = canvas->spare + channel * plane_size(canvas);
        for (size_t top = 0; top < height; top += BAND)
            for (size_t x = 0; x < width; x++)
                for (size_t y = top; y < top + BAND && y < height; y++)
                    to[x * height + y] = from[y * width + x];
    }
    *canvas = (Canvas){canvas->spare, canvas->pixels, canvas->channels, canvas->width, canvas->height};
}

/* Pillow blurs three times across and then three times down, by a box with a third of the variance (Gwosdek
 * and others, "Theoretical foundations of Gaussian convolution by extended box filtering"). */
static Outcome box_blur(const ColorKernels *loops, double radius, Canvas *canvas) {
    enum { PASSES = 3 };
    float variance = (float)radius * (float)radius / PASSES;
    float whole = (float)floor(((float)sqrt(12.0 * variance + 1) - 1.0) / 2);
    float part = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance);
    float reach = whole + part / (6 * (variance - (whole + 1) * (whole + 1)));
    if (!(reach >= 0 && reach < (float)(1 << 30)))
        return BAD_EDIT;
    Box box = {.reach = (int)reach, .weight = (uint32_t)((float)(1 << BOX_BITS) / (reach * 2 + 1))};
    box.end_weight = ((1 << BOX_BITS) - (box.reach * 2 + 1) * box.weight) / 2;
    for (int pass = 0; pass < 2 * PASSES; pass++) {
        if (pass % PASSES == 0)
            transpose(canvas);
        for (int channel = 0; channel < canvas->channels; channel++) {
            uint8_t *blurred = canvas->spare + channel * plane_size(canvas);
            if (!loops->box_down(plane_of(canvas, channel), canvas->height, canvas->width, box, blurred))
                return OUT_OF_MEMORY;
        }
        swap_buffers(canvas);
    }
    return RENDERED;
}

Outcome edit_color(const Kernels *kernels, const Edit *edit, Canvas *canvas) {
    if (edit->manner < LIKE_PILLOW || edit->manner > LIKE_V2)
        return BAD_EDIT;
    const ColorKernels *loops = kernels->color;
    Manner manner = (Manner)edit->manner;
    double value = edit->values[0];
    switch (edit->kind) {
    case BRIGHTNESS:
    case CONTRAST:
    case SATURATION:
    case SHARPNESS:
        return enhance(loops, (EditKind)edit->kind, manner, value, canvas);
    case HUE:
        if (!(fabs(value) <= 0.5))
            return BAD_EDIT;
        if (canvas->channels == 3)
            loops->turn_hue(canvas->pixels, plane_size(canvas), manner, value);
        return RENDERED;
    case GRAY:
        return make_gray(loops, manner, value, canvas);
    case PERMUTE:
        return permute(edit->values, canvas);
    case POSTERIZE:
        if (!is_whole(value, 0, 8))
            return BAD_EDIT;
        loops->change_bits(canvas->pixels, canvas_size(canvas), 0, (uint8_t)(0xFF00 >> (int)value), 0);
        return RENDERED;
    case SOLARIZE:
        return solarize(loops, manner, value, canvas);
    case INVERT:
        return solarize(loops, manner, 0, canvas);
    case LIGHTEN_SHADOWS:
        return lighten_shadows(loops, value, canvas);
    case AUTOCONTRAST:
        for (int channel = 0; channel < canvas->channels; channel++)
            autocontrast(loops, manner, plane_of(canvas, channel), plane_size(canvas));
        return RENDERED;
    case EQUALIZE:
        for (int channel = 0; channel < canvas->channels; channel++)
            equalize(loops, plane_of(canvas, channel), plane_size(canvas));
        return RENDERED;
    case BLUR:
        return blur(loops, edit->values, canvas);
    case BOX_BLUR:
        return box_blur(loops, value, canvas);
    default:
        return BAD_EDIT;
    }
}
