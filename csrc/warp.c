#include "warp.h"

#ifdef __x86_64__
#include <math.h>

#include "avx2.h"

/* The four taps of a warp, each four times over, in units of 2^-14. There are some for each phase, which is
 * a position between two pixels. */
enum { WARP_PHASES = 256 };
typedef struct {
    _Alignas(32) int16_t values[16];
} WarpWeights;

/* A straight run of positions in an image. They are those of the first tap, in units of 2^-32 pixels. */
typedef struct {
    const int16_t *samples; /* four for each pixel: its channels times 128, and zeros */
    size_t pitch;
    const WarpWeights *weights;
    int64_t x, y, step_x, step_y;
} WarpLine;

enum { WARP_NUDGE = 3 }; /* Pillow cuts a fraction off. These 32nds keep our rounding from losing a level. */

INLINE const int16_t *first_tap(const WarpLine *line, int64_t x, int64_t y) {
    return line->samples + (y >> 32) * line->pitch + (x >> 32) * 4;
}
INLINE const int16_t *weights_at(const WarpLine *line, int64_t position) {
    return line->weights[(uint32_t)position >> 24].values;
}

enum { BORDER = 2 }; /* the copies of an edge pixel that the filter can reach */

static bool is_available;
static WarpWeights tables[2][WARP_PHASES];

/* Pillow's warp has a sharper cubic than its resize. */
static double filter_at(Filter filter, double distance) {
    double x = fabs(distance);
    if (filter == BILINEAR)
        return fmax(1 - x, 0);
    return x < 1 ? (x - 2) * x * x + 1 : ((5 - x) * x - 8) * x + 4;
}

void warp_init(void) {
    is_available = has_avx2();
    for (Filter filter = BILINEAR; filter <= BICUBIC; filter++)
        for (int phase = 0; phase < WARP_PHASES; phase++)
            for (int k = 0; k < 16; k++) {
                int tap = k / 4;
                double weight = filter_at(filter, tap - 1 - (double)phase / WARP_PHASES);
                tables[filter][phase].values[k] = (int16_t)lround(weight * (1 << 14));
            }
}

bool warp_is_possible(const Warp *warp) {
    double reach = 0;
    for (int i = 0; i < 6; i++)
        reach += fabs(warp->matrix[i]) * (i % 3 == 0 ? warp->width + 1 : i % 3 == 1 ? warp->height + 1 : 1);
    return is_available && reach < 0x1p29; /* This is false for NaN. */
}

static int64_t fixed(double value) { return llround(value * 0x1p32); }

/* Make the samples of a WarpLine from interleaved pixels. */
AVX2 static void spread(const uint8_t *pixels, int count, int channels, int16_t *samples) {
    /* Each byte goes into the upper half of its sample. */
    __m256i order = _mm256_setr_epi8(-1, 0, -1, 1, -1, 2, -1, -1, -1, 3, -1, 4, -1, 5, -1, -1, -1, 6, -1, 7,
                                     -1, 8, -1, -1, -1, 9, -1, 10, -1, 11, -1, -1);
    size_t i = 0;
    for (; channels == 3 && i + 6 <= (size_t)count; i += 4) {
        __m256i bytes = _mm256_broadcastsi128_si256(load16(pixels + 3 * i));
        store32(samples + 4 * i, _mm256_srli_epi16(_mm256_shuffle_epi8(bytes, order), 1));
    }
    for (; i < (size_t)count; i++)
        for (size_t c = 0; c < 4; c++)
            samples[4 * i + c] = (int16_t)(c < (size_t)channels ? pixels[channels * i + c] * 128 : 0);
}

/* The four columns under a position, each summed down and weighted. */
AVX2 INLINE __m256i warp_columns(const WarpLine *line, int64_t x, int64_t y) {
    const int16_t *samples = first_tap(line, x, y), *down = weights_at(line, y);
    __m256i sums = _mm256_setzero_si256();
    for (size_t tap = 0; tap < 4; tap++) {
        __m256i weight = _mm256_broadcastq_epi64(_mm_loadl_epi64((const __m128i *)(down + 4 * tap)));
        sums = add16(sums, _mm256_mulhrs_epi16(load32(samples + tap * line->pitch), weight));
    }
    return _mm256_mulhrs_epi16(sums, load32(weights_at(line, x)));
}

/* Write four pixels of three channels, and four bytes more. */
AVX2 INLINE void warp_four(const WarpLine *line, int64_t step_x, int64_t step_y, uint8_t *pixels) {
    __m128i pairs[2], tight = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    int64_t x = line->x, y = line->y;
    for (int pair = 0; pair < 2; pair++, x += 2 * step_x, y += 2 * step_y) {
        __m256i a = warp_columns(line, x, y), b = warp_columns(line, x + step_x, y + step_y);
        __m256i halves = add16(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
        __m128i sums = _mm_add_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
        pairs[pair] = _mm_srai_epi16(_mm_add_epi16(sums, _mm_set1_epi16(WARP_NUDGE)), 5);
    }
    store16(pixels, _mm_shuffle_epi8(_mm_packus_epi16(pairs[0], pairs[1]), tight));
}

AVX2 static void warp_line(WarpLine line, int count, uint8_t *pixels) {
    for (; count >= 4; count -= 4, pixels += 12, line.x += 4 * line.step_x, line.y += 4 * line.step_y)
        warp_four(&line, line.step_x, line.step_y, pixels);
    for (; count; count--, pixels += 3, line.x += line.step_x, line.y += line.step_y)
        warp_four(&line, 0, 0, pixels); /* A position past the last may lie outside the source. */
}

/* Copy the source, with a border, as WarpLine wants it. */
static void spread_source(const Warp *warp, int16_t *samples, size_t pitch) {
    size_t width = warp->width, size = 4 * sizeof *samples;
    for (int y = -BORDER; y < warp->height + BORDER; y++, samples += pitch) {
        const uint8_t *pixels = warp->source + clamp(y, 0, warp->height - 1) * width * warp->channels;
        int16_t *first = samples + (size_t)4 * BORDER, *last = first + 4 * (width - 1);
        spread(pixels, warp->width, warp->channels, first);
        for (size_t i = 1; i <= BORDER; i++) {
            memcpy(first - 4 * i, first, size);
            memcpy(last + 4 * i, last, size);
        }
    }
}

static bool is_inside(const Warp *warp, int64_t x, int64_t y) {
    return x >= 0 && y >= 0 && x >> 32 < warp->width && y >> 32 < warp->height;
}

bool warp_image(const Warp *warp) {
    const double *m = warp->matrix;
    size_t channels = warp->channels, line_bytes = warp->width * channels;
    size_t pitch = 4 * (size_t)(warp->width + 2 * BORDER), lines = warp->height + 2 * BORDER;
    int16_t *samples = malloc(lines * pitch * sizeof *samples);
    uint8_t *pixels = malloc(3 * (size_t)warp->width + SLACK);
    if (samples && pixels)
        spread_source(warp, samples, pitch);
    for (int row = 0; samples && pixels && row < warp->height; row++) {
        int64_t x = fixed(m[0] * 0.5 + m[1] * (row + 0.5) + m[2]), step_x = fixed(m[0]);
        int64_t y = fixed(m[3] * 0.5 + m[4] * (row + 0.5) + m[5]), step_y = fixed(m[3]);
        uint8_t *target = warp->target + row * line_bytes;
        /* A straight line is inside the source for one stretch, so it is enough to check from both ends. */
        int left = 0, right = warp->width;
        for (; left < right && !is_inside(warp, x + left * step_x, y + left * step_y); left++)
            for (size_t c = 0; c < channels; c++)
                target[left * channels + c] = warp->fill[c];
        for (; left < right && !is_inside(warp, x + (right - 1) * step_x, y + (right - 1) * step_y); right--)
            for (size_t c = 0; c < channels; c++)
                target[(right - 1) * channels + c] = warp->fill[c];

        /* From the image's corner to the first tap, which is 1.5 pixels before, and to the nearest phase. */
        int64_t shift = fixed(BORDER - 1.5 + 0.5 / WARP_PHASES);
        WarpLine line = {
            samples, pitch, tables[warp->filter], x + left * step_x + shift, y + left * step_y + shift,
            step_x,  step_y};
        warp_line(line, right - left, pixels);
        if (channels == 3)
            memcpy(target + left * channels, pixels, (right - left) * channels);
        else
            for (size_t i = 0; i < (size_t)(right - left); i++)
                target[left + i] = pixels[3 * i];
    }
    bool allocated = samples && pixels;
    free(samples);
    free(pixels);
    return allocated;
}
#else
void warp_init(void) {}
bool warp_is_possible(const Warp *warp __attribute__((unused))) { return false; }
bool warp_image(const Warp *warp __attribute__((unused))) { return false; }
#endif
