#include "jpeg_decoder.h"

#include <stdlib.h>
#include <string.h>

#include "jpeg_scan.h"

/* One component's decoded samples. It holds the last two rows of MCUs, since chroma is interpolated
 * between lines that may lie in both. Each line has SLACK bytes on either side. */
typedef struct {
    uint8_t *memory;
    size_t pitch;
    int lines; /* a power of two */
    int16_t quantiser[64];
} Samples;

struct JpegDecoder {
    const JpegKernels *kernels;
    const Jpeg *jpeg;
    Region region; /* in pixels */
    Region mcus;   /* those that are decoded */
    int next_mcu_row;
    bool seeks_each_row;
    Coefficients coefficients; /* of one row of MCUs */
    Samples samples[3];
    uint8_t *chroma[2]; /* a line of each at full size */
    Scan scan;
};

static uint8_t *line_of(const Samples *samples, int y) {
    return samples->memory + (y & (samples->lines - 1)) * samples->pitch + SLACK;
}

/* Halved chroma is interpolated, so a pixel depends on the chroma under its neighbours too. */
static Region mcus_under(const Jpeg *jpeg, Region region) {
    int across = jpeg->components[0].across, down = jpeg->components[0].down;
    return (Region){
        max(region.top - (down - 1), 0) / (8 * down),
        max(region.left - (across - 1), 0) / (8 * across),
        min(divide_up(region.bottom + (down - 1), 8 * down), jpeg->mcu_rows),
        min(divide_up(region.right + (across - 1), 8 * across), jpeg->mcu_columns),
    };
}

static bool allocate(JpegDecoder *decoder) {
    int columns = decoder->mcus.right - decoder->mcus.left;
    for (int c = 0; c < decoder->jpeg->component_count; c++) {
        const Component *component = &decoder->jpeg->components[c];
        Samples *samples = &decoder->samples[c];
        size_t blocks = round_up(columns * component->across, 2);
        decoder->coefficients.row_size[c] = 64 * blocks;
        decoder->coefficients.blocks[c] = allocate_zeroed(64 * blocks * component->down * sizeof(int16_t));
        samples->lines = 2 * 8 * component->down;
        samples->pitch = SLACK + 8 * blocks + SLACK;
        samples->memory = allocate_zeroed(samples->lines * samples->pitch);
        if (!decoder->coefficients.blocks[c] || !samples->memory)
            return false;
        for (int k = 0; k < 64; k++)
            samples->quantiser[ZIGZAG[k]] = component->quantiser[k];
    }
    for (int i = 0; i < 2; i++)
        decoder->chroma[i] = allocate_zeroed(decoder->samples[0].pitch);
    return decoder->chroma[0] && decoder->chroma[1];
}

JpegDecoder *jpeg_open(const JpegKernels *kernels, const Jpeg *jpeg, Region region) {
    JpegDecoder *decoder = calloc(1, sizeof *decoder);
    if (!decoder)
        return NULL;
    Region mcus = mcus_under(jpeg, region);
    decoder->kernels = kernels;
    decoder->jpeg = jpeg;
    decoder->region = region;
    decoder->mcus = mcus;
    decoder->next_mcu_row = mcus.top;
    /* A narrow gap between one row's MCUs and the next row's is quicker to read through. */
    int gap = jpeg->mcu_columns - (mcus.right - mcus.left);
    decoder->seeks_each_row = jpeg->checkpoints && gap >= jpeg->checkpoint_interval;

    int first = mcus.top * jpeg->mcu_columns + mcus.left,
        stop = (mcus.bottom - 1) * jpeg->mcu_columns + mcus.right;
    if (allocate(decoder) && scan_open(&decoder->scan, jpeg) &&
        (decoder->seeks_each_row || scan_seek(&decoder->scan, first, stop)))
        return decoder;
    jpeg_close(decoder);
    return NULL;
}

void jpeg_close(JpegDecoder *decoder) {
    if (!decoder)
        return;
    for (int c = 0; c < 3; c++) {
        free(decoder->coefficients.blocks[c]);
        free(decoder->samples[c].memory);
    }
    free(decoder->chroma[0]);
    free(decoder->chroma[1]);
    scan_close(&decoder->scan);
    free(decoder);
}

/* At the image's left and right edges, halved chroma is interpolated with a copy of its last sample. */
static void repeat_edges(const JpegDecoder *decoder, const Samples *samples, int top) {
    const Region *mcus = &decoder->mcus;
    int count = min(divide_up(decoder->jpeg->width, 2), 8 * mcus->right) - 8 * mcus->left;
    for (int y = top; y < top + 8; y++) {
        uint8_t *line = line_of(samples, y);
        line[-1] = line[0];
        line[count] = line[count - 1];
    }
}

static bool decode_mcu_row(JpegDecoder *decoder) {
    const Jpeg *jpeg = decoder->jpeg;
    Scan *scan = &decoder->scan;
    int row = decoder->next_mcu_row++, count = decoder->mcus.right - decoder->mcus.left;
    int first = row * jpeg->mcu_columns + decoder->mcus.left;
    if (decoder->seeks_each_row && !scan_seek(scan, first, first + count))
        return false;
    if (!scan_skip(scan, first - scan->mcu) ||
        !scan_read(scan, count, &decoder->coefficients, decoder->kernels->uses_avx2))
        return false;
    if (scan->mcu == jpeg->mcu_rows * jpeg->mcu_columns && !scan_is_finished(scan))
        return false;

    for (int c = 0; c < jpeg->component_count; c++) {
        const Component *component = &jpeg->components[c];
        const Samples *samples = &decoder->samples[c];
        for (int y = 0; y < component->down; y++) {
            int16_t *blocks = decoder->coefficients.blocks[c] + y * decoder->coefficients.row_size[c];
            uint8_t *lines = line_of(samples, 8 * (row * component->down + y));
            if (!decoder->kernels->inverse_dct(blocks, round_up(count * component->across, 2),
                                               samples->quantiser, lines, samples->pitch))
                return false;
        }
        if (c > 0 && jpeg->components[0].across == 2)
            repeat_edges(decoder, samples, 8 * row);
    }
    return true;
}

/* The chroma line that is second nearest to a line of pixels. It gets a quarter of the weight. */
static int far_line(const Jpeg *jpeg, int y) {
    return jpeg->components[0].down == 1 ? y : clamp(y / 2 + (y % 2 ? 1 : -1), 0, (jpeg->height - 1) / 2);
}

/* Return chroma at full size, from the region's left edge on. The numbers that are added before rounding
 * down alternate as libjpeg's do. */
static const uint8_t *full_chroma(const JpegDecoder *decoder, int c, int y) {
    const Component *luma = &decoder->jpeg->components[0];
    int left = decoder->region.left, count = decoder->region.right - left;
    int start = left / luma->across - 8 * decoder->mcus.left;
    const uint8_t *near = line_of(&decoder->samples[c], y / luma->down) + start;
    const uint8_t *far = line_of(&decoder->samples[c], far_line(decoder->jpeg, y)) + start;
    uint8_t *full = decoder->chroma[c - 1];
    if (luma->across == 2) {
        int pairs = divide_up(left % 2 + count, 2);
        decoder->kernels->widen_chroma(near, far, pairs, luma->down == 2 ? 8 : 4, luma->down == 2 ? 7 : 8,
                                       full);
        return full + left % 2;
    }
    if (luma->down == 1)
        return near;
    for (int i = 0; i < count; i++)
        full[i] = (uint8_t)((3 * near[i] + far[i] + 1 + y % 2) >> 2);
    return full;
}

bool jpeg_read_line(JpegDecoder *decoder, int y, uint8_t *planes, size_t pitch) {
    const Jpeg *jpeg = decoder->jpeg;
    const Component *component = &jpeg->components[0];
    int last_mcu_row = max(y / component->down, far_line(jpeg, y)) / 8;
    while (decoder->next_mcu_row <= last_mcu_row)
        if (!decode_mcu_row(decoder))
            return false;

    int count = decoder->region.right - decoder->region.left;
    int start = decoder->region.left - 8 * component->across * decoder->mcus.left;
    const uint8_t *luma = line_of(&decoder->samples[0], y) + start;
    if (jpeg->component_count == 3)
        decoder->kernels->to_rgb(luma, full_chroma(decoder, 1, y), full_chroma(decoder, 2, y), count, planes,
                                 pitch);
    else
        for (int c = 0; c < 3; c++)
            memcpy(planes + c * pitch, luma, count);
    return true;
}
