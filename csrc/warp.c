/* Affine and perspective warps, with the pixels of Pillow or of torch's `grid_sample`.
 *
 * Where a pixel lies on a tie, or a level on a whole number, the last bit decides. So every sum here has the
 * precision and the order of the library's, and none may be rearranged.
 */
#include "warp.h"

#include <math.h>

#ifdef __x86_64__
#include "avx2.h"
#endif

/* ---- Where the pixels of a line come from ---- */

/* A fused multiply-add, which torch uses. On an old CPU `fmaf` would take a hundred times as long. */
INLINE float fused(float a, float b, float c) { return (float)((double)a * b + c); }

/* The position of a coordinate of torch's, which runs from -1 to 1. */
INLINE double from_grid(float coordinate, int size, Filter filter) {
    double at = fused(coordinate + 1, (float)size / 2, -0.5F);
    return (filter == NEAREST ? at + 0x1.8p52 - 0x1.8p52 : at) + 0.5; /* That sum rounds a tie to even. */
}

INLINE void locate_like_torch(const Warp *warp, int row, int axis, double *positions) {
    const double *m = warp->matrix + 3 * (size_t)axis;
    int width = warp->width, size = axis ? warp->height : width;
    /* An affine warp is worked out about the middle of the image. */
    double left = warp->is_perspective ? 0 : width * 0.5, top = warp->is_perspective ? 0 : warp->height * 0.5;
    float half = (float)size / 2, a = (float)m[0] / half, b = (float)m[1] / half;
    float c = (float)(m[0] * left + m[1] * top - (axis ? top : left) + m[2]) / half;
    float g = (float)warp->matrix[6], h = (float)warp->matrix[7];
    float start = (float)(0.5 - left), y = (float)(row + 0.5 - top);
    Filter filter = warp->filter;
    if (warp->is_perspective)
        for (int i = 0; i < width; i++) {
            float x = start + (float)i;
            positions[i] = from_grid((fused(y, b, x * a) + c) / (fused(y, h, x * g) + 1) - 1, size, filter);
        }
    else
        for (int i = 0; i < width; i++)
            positions[i] = from_grid(fused(y, b, (start + (float)i) * a) + c, size, filter);
}

INLINE void locate_like_pillow(const Warp *warp, int row, int axis, double *positions) {
    const double *m = warp->matrix + 3 * (size_t)axis;
    double a = m[0], down = m[1] * (row + 0.5), c = m[2];
    double g = warp->matrix[6], depth = warp->matrix[7] * (row + 0.5);
    if (warp->is_perspective)
        for (int i = 0; i < warp->width; i++)
            positions[i] = (a * (i + 0.5) + down + c) / (g * (i + 0.5) + depth + 1);
    else
        for (int i = 0; i < warp->width; i++)
            positions[i] = a * (i + 0.5) + down + c;
}

/* Pillow's nearest affine warp adds up steps, along a line and from one line's start to the next. */
typedef struct {
    double start, across, down;
    bool is_fixed; /* All three are whole 65536ths, so that no sum is rounded. */
} Walk;

static double to_fixed(double value) { return floor(value * 65536 + 0.5) / 65536; }

static Walk start_walk(const Warp *warp, int axis) {
    const double *m = warp->matrix;
    bool is_fixed = m[1] != 0 || m[3] != 0;
    for (int i = 0; i < 8; i++) {
        const double *line = i & 4 ? m + 3 : m;
        int x = i & 1 ? warp->width : 0, y = i & 2 ? warp->height : 0;
        is_fixed &= fabs(x * line[0] + y * line[1] + line[2]) < 32768;
    }
    m += 3 * (size_t)axis;
    if (is_fixed)
        return (Walk){to_fixed(m[2] + m[0] * 0.5 + m[1] * 0.5), to_fixed(m[0]), to_fixed(m[1]), true};
    return (Walk){m[2] + m[1] * 0.5 + m[0] * 0.5, m[0], m[1], false};
}

INLINE void walk_line(Walk *walk, int row, int width, double *positions) {
    double at = walk->start, step = walk->across;
    walk->start += walk->down;
    if (walk->is_fixed || step == 0)
        for (int i = 0; i < width; i++)
            positions[i] = at + i * step;
    else if (row == 0 || walk->down != 0)
        for (int i = 0; i < width; i++) {
            positions[i] = at;
            at += step;
        }
}

/* ---- One pixel ---- */

INLINE double linear(double first, double second, double fraction) {
    return first + (second - first) * fraction;
}

/* Pillow's warp has a sharper cubic than its resize. */
#define CUBIC(before, first, second, after, fraction)                                                        \
    ((first) + (fraction) * (((second) - (before)) +                                                         \
                             (fraction) * ((2 * ((before) - (first)) + (second) - (after)) +                 \
                                           (fraction) * ((first) - (before) - (second) + (after)))))

INLINE uint8_t cut_to_byte(double level) { return (uint8_t)clamp((int)level, 0, 255); }
INLINE int floor_of(double value) { return (int)value - (value < (int)value); }

INLINE void sample_like_pillow(const Warp *warp, double x, double y, uint8_t *pixel) {
    int left = floor_of(x - 0.5), top = floor_of(y - 0.5);
    double dx = x - 0.5 - left, dy = y - 0.5 - top, rows[TAPS][4];
    const uint8_t *taps = warp->samples + 4 * place_of(warp, left - 1, top - 1);
    if (warp->filter == BILINEAR) {
        const uint8_t *upper = taps + 4 * warp->pitch, *lower = upper + 4 * warp->pitch;
        for (int c = 0; c < 3; c++)
            pixel[c] = (uint8_t)linear(linear(upper[4 + c], upper[8 + c], dx),
                                       linear(lower[4 + c], lower[8 + c], dx), dy);
        return;
    }
    for (int row = 0; row < TAPS; row++, taps += 4 * warp->pitch)
        for (int c = 0; c < 4; c++)
            rows[row][c] = CUBIC(taps[c], taps[4 + c], taps[8 + c], taps[12 + c], dx);
    for (int c = 0; c < 4; c++)
        pixel[c] = cut_to_byte(CUBIC(rows[0][c], rows[1][c], rows[2][c], rows[3][c], dy));
}

/* torchvision takes zeros for what lies outside, and then blends the fill in by a warped image of ones. */
INLINE void sample_like_torch(const Warp *warp, double x, double y, uint8_t *pixel) {
    int left = floor_of(x - 0.5), top = floor_of(y - 0.5);
    float dx = (float)(x - 0.5 - left), dy = (float)(y - 0.5 - top), levels[3] = {0}, cover = 0;
    for (int row = top; row < top + 2; row++)
        for (int column = left; column < left + 2; column++) {
            if (row < 0 || row >= warp->height || column < 0 || column >= warp->width)
                continue;
            float weight = (row == top ? 1 - dy : dy) * (column == left ? 1 - dx : dx);
            for (int c = 0; c < 3; c++)
                levels[c] = fused(warp->samples[4 * place_of(warp, column, row) + c], weight, levels[c]);
            cover += weight;
        }
    for (int c = 0; c < 3; c++) {
        float level = levels[c], fill = warp->fill[c];
        if (warp->has_fill)
            level =
                warp->manner == LIKE_V1 ? level * cover + (1 - cover) * fill : (level - fill) * cover + fill;
        pixel[c] = cut_to_byte(level + 0x1.8p23F - 0x1.8p23F);
    }
}

INLINE void sample(const Warp *warp, double x, double y, uint8_t *planes, size_t pitch) {
    uint8_t pixel[4];
    double edge = warp->manner == LIKE_PILLOW || warp->filter == NEAREST ? 0 : 0.5;
    if (!(x >= -edge && x < warp->width + edge && y >= -edge && y < warp->height + edge))
        memcpy(pixel, warp->fill, 4);
    else if (warp->filter == NEAREST)
        memcpy(pixel, warp->samples + 4 * place_of(warp, (int)x, (int)y), 4);
    else if (warp->manner == LIKE_PILLOW)
        sample_like_pillow(warp, x, y, pixel);
    else
        sample_like_torch(warp, x, y, pixel);
    for (int c = 0; c < warp->channels; c++)
        planes[c * pitch] = pixel[c];
}

/* ---- Any warp ---- */

INLINE void lay_out_samples(const Warp *warp, const Canvas *canvas) {
    int width = warp->width;
    size_t plane = plane_size(canvas);
    for (size_t row = 0; row < TAPS; row++)
        for (size_t column = 0; column < TAPS; column++)
            memcpy(warp->samples + 4 * (row * warp->pitch + column), warp->fill, 4);
    for (int row = -BORDER; row < warp->height + BORDER; row++) {
        const uint8_t *red = canvas->pixels + (size_t)clamp(row, 0, warp->height - 1) * width;
        uint32_t *restrict line = (uint32_t *)warp->samples + place_of(warp, 0, row);
        if (warp->channels == 3)
            for (int i = 0; i < width; i++)
                line[i] = red[i] | red[plane + i] << 8 | red[2 * plane + i] << 16;
        else
            for (int i = 0; i < width; i++)
                line[i] = red[i];
        for (int i = 1; i <= BORDER; i++) {
            line[-i] = line[0];
            line[width - 1 + i] = line[width - 1];
        }
    }
}

INLINE bool warp_freely(Warp warp, Canvas *canvas, Estimate *estimate) {
    int width = warp.width;
    warp.pitch = (size_t)width + 2 * (size_t)BORDER;
    size_t pitch = round_up(width, SLACK) + SLACK, size = 4 * place_of(&warp, 0, warp.height + BORDER);
    warp.samples = malloc(size);
    double *xs = allocate_zeroed(pitch * (2 * sizeof(double) + sizeof(int) + 3));
    bool has_memory = warp.samples && xs;
    if (has_memory) {
        double *ys = xs + pitch;
        int *doubts = (int *)(ys + pitch);
        uint8_t *planes = (uint8_t *)(doubts + pitch);
        Walk walks[2] = {start_walk(&warp, 0), start_walk(&warp, 1)};
        lay_out_samples(&warp, canvas);
        for (int row = 0; row < warp.height; row++) {
            for (int axis = 0; axis < 2; axis++)
                if (warp.manner != LIKE_PILLOW)
                    locate_like_torch(&warp, row, axis, axis ? ys : xs);
                else if (warp.filter != NEAREST || warp.is_perspective)
                    locate_like_pillow(&warp, row, axis, axis ? ys : xs);
                else
                    walk_line(walks + axis, row, width, axis ? ys : xs);
            bool is_estimated = estimate && size <= INT32_MAX;
            int count = is_estimated ? estimate(&warp, xs, ys, planes, pitch, doubts) : width;
            for (int i = 0; i < count; i++) {
                int column = is_estimated ? doubts[i] : i;
                sample(&warp, xs[column], ys[column], planes + column, pitch);
            }
            for (int c = 0; c < warp.channels; c++)
                memcpy(canvas->spare + c * plane_size(canvas) + (size_t)row * width, planes + c * pitch,
                       width);
        }
    }
    free(warp.samples);
    free(xs);
    return has_memory;
}

/* ---- Shifts and shears, which are most of what the policies ask for ---- */

enum { STEP = 32 }; /* the pixels that are copied or blended at once */

static bool only_shifts_or_shears(const Warp *warp) {
    const double *m = warp->matrix;
    bool is_near = fabs(m[1]) + fabs(m[3]) <= 16 && fabs(m[2]) + fabs(m[5]) <= MAX_SIDE; /* for an int */
    return !warp->is_perspective && m[0] == 1 && m[4] == 1 && is_near;
}

/* Write a line of the result: `pixels` from `left` to `right`, and the fill around them. */
static void write_line(const Warp *warp, Canvas *canvas, int channel, int row, const uint8_t *pixels,
                       int left, int right) {
    uint8_t *line = canvas->spare + channel * plane_size(canvas) + (size_t)row * warp->width;
    memset(line, warp->fill[channel], left);
    memcpy(line + left, pixels, right - left);
    memset(line + right, warp->fill[channel], warp->width - right);
}

INLINE const uint8_t *line_of(const Canvas *canvas, int channel, int row) {
    return canvas->pixels + channel * plane_size(canvas) +
           (size_t)clamp(row, 0, canvas->height - 1) * canvas->width;
}

static void shift_by_whole_pixels(const Warp *warp, Canvas *canvas) {
    int dx = (int)warp->matrix[2], dy = (int)warp->matrix[5], width = warp->width;
    int left = clamp(-dx, 0, width), right = clamp(width - dx, 0, width);
    for (int c = 0; c < warp->channels; c++)
        for (int row = 0; row < warp->height; row++) {
            bool is_inside = row + dy >= 0 && row + dy < warp->height;
            const uint8_t *pixels = line_of(canvas, c, row + dy) + clamp(dx, 0, width);
            write_line(warp, canvas, c, row, pixels, left, is_inside ? right : left);
        }
}

/* Return the first pixel whose position has passed `limit`, by a search from where it was a line before. */
INLINE int crossing(int guess, int width, double slope, double offset, double limit) {
    while (guess > 0 && (slope * (guess - 0.5) + offset >= limit) != (slope < 0))
        guess--;
    while (guess < width && (slope * (guess + 0.5) + offset >= limit) == (slope < 0))
        guess++;
    return guess;
}

INLINE void blend_taps(Filter filter, const uint8_t *const *taps, const double *fractions, int left,
                       int right, uint8_t *restrict blended) {
    const uint8_t *before = taps[0], *first = taps[1], *second = taps[2], *after = taps[3];
    size_t end = left + round_up(right - left, STEP);
    if (filter == BILINEAR)
        for (size_t i = left; i < end; i++)
            blended[i] = (uint8_t)(int)(first[i] + (second[i] - first[i]) * fractions[i]);
    else
        for (size_t i = left; i < end; i++)
            blended[i] = to_byte((int16_t)(int)CUBIC(before[i], first[i], second[i], after[i], fractions[i]));
}

/* Each line slides along itself, or each column does, so Pillow's blend along the other axis changes nothing.
 * The whole pixels of a slide are made by copying. Rounding may leave a fraction of 1, which has the same
 * result as Pillow's 0 from the next pixel. */
INLINE bool slide(const Warp *warp, Canvas *canvas, bool is_vertical) {
    const double *m = warp->matrix;
    int width = warp->width, size = is_vertical ? warp->height : width, enters = 0, leaves = 0, runs = 0;
    size_t pitch = round_up(width, STEP) + 3 * STEP;
    double *fractions = allocate_zeroed(pitch * (sizeof(double) + 2 * sizeof(int) + (size_t)3 * TAPS + 1));
    if (!fractions)
        return false;
    int *drops = (int *)(fractions + pitch), *starts = drops + pitch; /* of columns, and of runs of them */
    uint8_t *blended = (uint8_t *)(starts + pitch), *lines = blended + pitch;
    for (int i = 0; is_vertical && i < width; i++) {
        drops[i] = floor_of(m[3] * (i + 0.5) + m[5]);
        if (i == 0 || drops[i] != drops[i - 1] || i == starts[runs - 1] + STEP)
            starts[runs++] = i;
    }
    for (int row = is_vertical ? 1 - TAPS : 0; row < warp->height; row++) {
        for (int run = 0; run < runs; run++) { /* The last TAPS lines are kept, in a ring. */
            int start = starts[run];
            uint8_t *newest = lines + (row + TAPS + 3) % TAPS * pitch + start;
            const uint8_t *pixels = line_of(canvas, 0, row + 2 + drops[start]) + start;
            for (int c = 0; c < warp->channels; c++)
                memcpy(newest + (size_t)c * TAPS * pitch, pixels + c * plane_size(canvas), STEP);
        }
        if (row < 0)
            continue;
        double slope = is_vertical ? m[3] : 1;
        double offset = is_vertical ? row + 0.5 + m[5] : m[1] * (row + 0.5) + m[2];
        enters = crossing(enters, width, slope, offset, slope < 0 ? size : 0);
        leaves = crossing(leaves, width, slope, offset, slope < 0 ? 0 : size);
        int shift = floor_of(offset);
        if (is_vertical)
            for (int i = enters; i < leaves; i++)
                fractions[i] = slope * (i + 0.5) + offset - 0.5 - (row + drops[i]);
        else
            for (int i = enters; i < leaves; i++)
                fractions[i] = i + 0.5 + offset - 0.5 - (i + shift);
        for (int c = 0; c < warp->channels; c++) {
            const uint8_t *taps[TAPS];
            for (int tap = 0; tap < TAPS; tap++)
                taps[tap] = is_vertical ? lines + (c * TAPS + (row + tap) % TAPS) * pitch : lines + tap;
            if (!is_vertical && enters < leaves) {
                const uint8_t *pixels = line_of(canvas, c, row);
                int first = clamp(1 - shift, 0, width + TAPS), last = min(width + 1 - shift, width + TAPS);
                memset(lines + max(first - BORDER, 0), pixels[0], BORDER);
                memcpy(lines + first, pixels + first + shift - 1, last - first);
                memset(lines + last, pixels[width - 1], BORDER);
            }
            blend_taps(warp->filter, taps, fractions, enters, leaves, blended);
            write_line(warp, canvas, c, row, blended + enters, enters, leaves);
        }
    }
    free(fractions);
    return true;
}

/* ---- The edit ---- */

/* Write the result to the spare buffer. Return false if memory ran out. */
INLINE bool make_warp(const Warp *warp, Canvas *canvas, Estimate *estimate) {
    const double *m = warp->matrix;
    if (only_shifts_or_shears(warp)) {
        if (m[1] == 0 && m[3] == 0 && m[2] == (int)m[2] && m[5] == (int)m[5]) {
            shift_by_whole_pixels(warp, canvas);
            return true;
        }
        bool has_one_motion = (m[1] != 0) + (m[2] != 0) + (m[3] != 0) + (m[5] != 0) == 1;
        if (has_one_motion && warp->manner == LIKE_PILLOW && warp->filter != NEAREST)
            return slide(warp, canvas, m[3] != 0 || m[5] != 0);
    }
    return warp_freely(*warp, canvas, estimate);
}

static bool warp_portably(const Warp *warp, Canvas *canvas) { return make_warp(warp, canvas, NULL); }

#ifdef __x86_64__
AVX2 static bool warp_quickly(const Warp *warp, Canvas *canvas) {
    return make_warp(warp, canvas, __builtin_cpu_supports("fma") ? estimate_avx2 : NULL);
}
#else
#define warp_quickly warp_portably
#endif

static bool is_whole_up_to(double value, int most) {
    return value >= 0 && value <= most && value == (int)value;
}

Outcome edit_warp(const Kernels *kernels, const Edit *edit, Canvas *canvas) {
    const double *values = edit->values;
    bool is_known =
        (edit->kind == WARP || edit->kind == PERSPECTIVE) && is_whole_up_to(edit->manner, LIKE_V2);
    if (!is_known || !is_whole_up_to(values[0], NEAREST) ||
        (values[0] == BICUBIC && edit->manner != LIKE_PILLOW))
        return BAD_EDIT;
    int count = edit->kind == WARP ? 6 : 8;
    Warp warp = {.filter = (Filter)values[0],
                 .manner = (Manner)edit->manner,
                 .is_perspective = edit->kind == PERSPECTIVE,
                 .has_fill = values[4 + count] != 0,
                 .channels = canvas->channels,
                 .height = canvas->height,
                 .width = canvas->width};
    for (int c = 0; c < 3; c++) {
        if (!is_whole_up_to(values[1 + c], 255))
            return BAD_EDIT;
        warp.fill[c] = c < canvas->channels ? (uint8_t)values[1 + c] : 0;
        warp.has_fill |= warp.fill[c] != 0;
    }
    for (int i = 0; i < count; i++) {
        if (!isfinite(values[4 + i]))
            return BAD_EDIT;
        warp.matrix[i] = values[4 + i];
    }
    if (!(kernels == &portable_kernels ? warp_portably(&warp, canvas) : warp_quickly(&warp, canvas)))
        return OUT_OF_MEMORY;
    swap_buffers(canvas);
    return RENDERED;
}
