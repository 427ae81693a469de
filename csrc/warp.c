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
    /* torch multiplies a tiny matrix by a loop of its own, which fuses nothing. */
    bool is_tiny = (size_t)width * warp->height * 6 < 400;
    double down = is_tiny ? y * b : (double)y * b, depth = is_tiny ? y * h : (double)y * h;
    Filter filter = warp->filter;
    if (warp->is_perspective)
        for (int i = 0; i < width; i++) {
            float x = start + (float)i;
            float ratio = ((float)(down + x * a) + c) / ((float)(depth + x * g) + 1);
            positions[i] = from_grid(ratio - 1, size, filter);
        }
    else
        for (int i = 0; i < width; i++)
            positions[i] = from_grid((float)(down + (start + (float)i) * a) + c, size, filter);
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
INLINE double cubic(double before, double first, double second, double after, double fraction) {
    double square = 2 * (before - first) + second - after, cube = first - before - second + after;
    return first + fraction * (second - before + fraction * (square + fraction * cube));
}

INLINE uint8_t cut_to_byte(double level) { return (uint8_t)clamp((int)level, 0, 255); }
INLINE int floor_of(double value) { return (int)value - (value < (int)value); }

typedef float Floats __attribute__((vector_size(16)));
typedef int32_t Integers __attribute__((vector_size(16)));

INLINE Floats cubic_weights(float fraction) {
    Floats cube = {-1, 1, -1, 1}, square = {2, -2, 1, -1}, slope = {-1, 0, 1, 0}, base = {0, 1, 0, 0};
    return base + fraction * (slope + fraction * (square + fraction * cube));
}

/* Blend in float32, which is far quicker. Return false if a level lies too near a whole number for that. */
INLINE bool estimate_cubic(const uint8_t *taps, size_t pitch, float dx, float dy, uint8_t *pixel) {
    Floats across = cubic_weights(dx), down = cubic_weights(dy), columns[3] = {0};
    Integers runs[TAPS], unlike = {0};
    for (int row = 0; row < TAPS; row++) {
        memcpy(runs + row, taps + 4 * pitch * row, sizeof *runs);
        unlike |= runs[row] ^ runs[0][0];
        for (int c = 0; c < 3; c++)
            columns[c] += __builtin_convertvector(runs[row] >> 8 * c & 0xff, Floats) * down[row];
    }
    int varying = unlike[0] | unlike[1] | unlike[2] | unlike[3];
    for (int c = 0; c < 3; c++) {
        Floats terms = columns[c] * across;
        float level = (terms[0] + terms[1]) + (terms[2] + terms[3]);
        pixel[c] = (uint8_t)clamp((int)(level + LEVEL_ERROR), 0, 255);
        if (UNLIKELY((int)(level - LEVEL_ERROR) != (int)(level + LEVEL_ERROR)) && varying >> 8 * c & 0xff)
            return false;
    }
    return true;
}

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
    if (estimate_cubic(taps, warp->pitch, (float)dx, (float)dy, pixel))
        return;
    for (int row = 0; row < TAPS; row++, taps += 4 * warp->pitch)
        for (int c = 0; c < 4; c++)
            rows[row][c] = cubic(taps[c], taps[4 + c], taps[8 + c], taps[12 + c], dx);
    for (int c = 0; c < 4; c++)
        pixel[c] = cut_to_byte(cubic(rows[0][c], rows[1][c], rows[2][c], rows[3][c], dy));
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
            bool is_estimated = estimate && size <= INT32_MAX && max(width, warp.height) < ESTIMATED_SIDE;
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

enum { RUN = 16, STEP = 32 }; /* the pixels that are copied at once, and blended */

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

/* What each tap but the first takes from a level, for each level that it is above that one, in 2^-15. */
typedef struct {
    int16_t *before, *second, *after;
} Losses;

INLINE void set_losses(Losses losses, Filter filter, double fraction, int left, int right) {
    double bend = filter == BICUBIC ? fraction * (1 - fraction) : 0;
    int before = floor_of(bend * (1 - fraction) * 0x1p15 + 0.5),
        after = floor_of(bend * fraction * 0x1p15 + 0.5);
    int second = floor_of(0.5 - (fraction + bend * fraction) * 0x1p15);
    for (int i = left; i < right; i++) {
        losses.before[i] = (int16_t)before;
        losses.second[i] = (int16_t)second;
        losses.after[i] = (int16_t)after;
    }
}

INLINE int16_t magnitude(int16_t value) { return (int16_t)(value < 0 ? -value : value); }

/* Blend in fixed point, and mark the levels that lie so near a whole number that they may be wrong. */
INLINE void estimate_levels(Filter filter, const uint8_t *const *taps, Losses losses, int left, int right,
                            uint8_t *restrict levels, uint8_t *restrict doubts) {
    const uint8_t *before = taps[0], *first = taps[1], *second = taps[2], *after = taps[3];
    for (size_t i = left, end = i + round_up(right - left, STEP); i < end; i++) {
        int16_t a = (int16_t)(filter == BICUBIC ? first[i] - before[i] : 0),
                b = (int16_t)(first[i] - second[i]);
        int16_t c = (int16_t)(filter == BICUBIC ? first[i] - after[i] : 0);
        int gain = a * losses.before[i] + b * losses.second[i] + c * losses.after[i];
        int16_t error = (int16_t)(magnitude(a) + magnitude(b) + magnitude(c)); /* twice the most */
        levels[i] = to_byte((int16_t)(first[i] + (int16_t)(gain >> 15)));
        doubts[i] = (int16_t)((gain + error) & 0x7fff) < (int16_t)(2 * error);
    }
}

/* The line that a slide is making. The position of pixel i along the motion is slope * (i + 0.5) + offset. */
typedef struct {
    double slope, offset;
    int left, right; /* the pixels that have a source */
    int *firsts;     /* with `first` added, the tap that lies at or before each position */
    int first;
    Losses losses;
    uint8_t *levels, *doubts;
} Slide;

INLINE void blend_line(Slide line, Filter filter, const uint8_t *const *taps) {
    if (filter == BICUBIC)
        estimate_levels(BICUBIC, taps, line.losses, line.left, line.right, line.levels, line.doubts);
    else
        estimate_levels(BILINEAR, taps, line.losses, line.left, line.right, line.levels, line.doubts);
    for (int i = line.left; i < line.right; i++) {
        const uint8_t *doubt = memchr(line.doubts + i, 1, line.right - i);
        if (!doubt)
            break;
        i = (int)(doubt - line.doubts);
        /* Rounding may leave a fraction of 1, which has the result of Pillow's 0 from the next pixel. */
        double fraction = line.slope * (i + 0.5) + line.offset - 0.5 - (line.first + line.firsts[i]);
        line.levels[i] =
            cut_to_byte(filter == BICUBIC ? cubic(taps[0][i], taps[1][i], taps[2][i], taps[3][i], fraction)
                                          : linear(taps[1][i], taps[2][i], fraction));
    }
}

/* Copy a line so that pixel `first` comes second, with the border that `width` pixels' taps can reach. */
INLINE void copy_shifted(const uint8_t *pixels, int width, int first, uint8_t *line) {
    int start = max(1 - first, 0), end = min(width + 1 - first, width + TAPS);
    memset(line + max(start - BORDER, 0), pixels[0], BORDER);
    memcpy(line + start, pixels + start + first - 1, end - start);
    memset(line + end, pixels[width - 1], BORDER);
}

/* Each line slides along itself, or each column does, so Pillow's blend along the other axis changes nothing.
 * The whole pixels of the motion are made by copying, after which the taps of neighbours are neighbours. */
INLINE bool slide(const Warp *warp, Canvas *canvas, bool is_vertical) {
    const Canvas source = *canvas;
    const double *m = warp->matrix;
    int width = warp->width, size = is_vertical ? warp->height : width, runs = 0;
    size_t pitch = round_up(width, STEP) + 2 * STEP;
    int *starts = allocate_zeroed(pitch * (2 * sizeof(int) + 3 * sizeof(int16_t) + 2 + (size_t)3 * TAPS));
    if (!starts)
        return false;
    int16_t *losses = (int16_t *)(starts + 2 * pitch);
    uint8_t *bytes = (uint8_t *)(losses + 3 * pitch), *lines = bytes + 2 * pitch;
    Slide line = {.slope = is_vertical ? m[3] : 1,
                  .firsts = starts + pitch,
                  .losses = {losses, losses + pitch, losses + 2 * pitch},
                  .levels = bytes,
                  .doubts = bytes + pitch};
    for (int i = 0; i < width; i++) {
        double drop = m[3] * (i + 0.5) + m[5];
        line.firsts[i] = is_vertical ? floor_of(drop) : i;
        if (!is_vertical)
            continue;
        set_losses(line.losses, warp->filter, drop - line.firsts[i], i, i + 1);
        if (i == 0 || line.firsts[i] != line.firsts[i - 1] || i == starts[runs - 1] + RUN)
            starts[runs++] = i;
    }
    for (int row = is_vertical ? 1 - TAPS : 0; row < warp->height; row++) {
        for (int run = 0; run < runs; run++) { /* The last TAPS lines are kept, in a ring. */
            uint8_t *newest = lines + (row + 2 * TAPS - 1) % TAPS * pitch + starts[run];
            const uint8_t *pixels = line_of(&source, 0, row + 2 + line.firsts[starts[run]]) + starts[run];
            for (size_t c = 0; c < 3; c++) /* A gray canvas has room for three planes too. */
                memcpy(newest + c * TAPS * pitch, pixels + c * plane_size(&source), RUN);
        }
        if (row < 0)
            continue;
        line.offset = is_vertical ? row + 0.5 + m[5] : m[1] * (row + 0.5) + m[2];
        line.first = is_vertical ? row : floor_of(line.offset);
        line.left = crossing(line.left, width, line.slope, line.offset, line.slope < 0 ? size : 0);
        line.right = crossing(line.right, width, line.slope, line.offset, line.slope < 0 ? 0 : size);
        if (!is_vertical && (row == 0 || m[1] != 0))
            set_losses(line.losses, warp->filter, line.offset - line.first, 0, round_up(width, STEP));
        for (int c = 0; c < warp->channels; c++) {
            const uint8_t *taps[TAPS];
            for (int tap = 0; tap < TAPS; tap++)
                taps[tap] = is_vertical ? lines + (c * TAPS + (row + tap) % TAPS) * pitch : lines + tap;
            if (!is_vertical && line.left < line.right)
                copy_shifted(line_of(&source, c, row), width, line.first, lines);
            blend_line(line, warp->filter, taps);
            write_line(warp, canvas, c, row, line.levels + line.left, line.left, line.right);
        }
    }
    free(starts);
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

/* Tell whether every position is the very middle of a pixel, as in a quarter turn of a square. */
static bool hits_middles(const Warp *warp) {
    const double *m = warp->matrix;
    for (int i = 0; i < 6; i++)
        if (!is_whole_up_to(fabs(m[i]), MAX_SIDE))
            return false;
    return !warp->is_perspective && (int)(m[0] + m[1]) % 2 && (int)(m[3] + m[4]) % 2;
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
    if (warp.manner == LIKE_PILLOW &&
        hits_middles(&warp)) /* It is quicker, as every level would be in doubt. */
        warp.filter = NEAREST;
    if (!(kernels == &portable_kernels ? warp_portably(&warp, canvas) : warp_quickly(&warp, canvas)))
        return OUT_OF_MEMORY;
    swap_buffers(canvas);
    return RENDERED;
}
