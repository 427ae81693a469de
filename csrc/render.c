/* An image passes through one line at a time, so all that lies between the source and the batch stays in
 * the CPU's first cache:
 *
 *     read_line -> resize_across -> a ring of the last few lines -> resize_down -> write_line
 *
 * As in Pillow, the first pass is rounded to bytes, and for some sizes the two change places.
 */
#include "render.h"

#include <stdlib.h>
#include <string.h>

#include "jpeg_decoder.h"

enum { PREFETCHED_LINES = 4 };

typedef struct {
    const Kernels *kernels;
    const Row *row;
    const Batch *batch;
    const uint8_t *source;
    Jpeg jpeg;
    JpegDecoder *decoder; /* or NULL, if the source holds pixels */
    Region needed;        /* the part of the source that is read */
    Region visible;       /* the part of the window that the image covers: flipped across, but not yet down */
    uint8_t *input, *line, *merged; /* a line of the source, one of the window, and that one interleaved */
    size_t input_pitch, pitch;
} Job;

/* Tell whether the formula gives all the values of `channels` interleaved channels, which is quicker. */
static bool formula_fits(const Kernels *kernels, Conversion *conversion, int channels) {
    uint8_t bytes[3 * 256];
    float results[2][3 * 256];
    for (int i = 0; i < channels * 256; i++)
        bytes[i] = (uint8_t)i; /* 256 is no multiple of 3, so each channel meets each byte. */
    for (int way = 0; way < 2; way++) {
        conversion->has_formula = way;
        kernels->convert(bytes, channels * 256, conversion, results[way]);
    }
    return !memcmp(results[0], results[1], size_of(conversion->dtype) * channels * 256);
}

void set_conversions(const Kernels *kernels, Batch *batch, Dtype dtype, const ChannelFloats *floats) {
    int interleaved = batch->channels_last ? batch->channels : 1;
    for (int plane = 0; plane < batch->channels; plane++) {
        Conversion *conversion = &batch->conversions[plane];
        conversion->dtype = dtype;
        conversion->bypass_cache = false;
        if (dtype == UINT8 || (plane && interleaved == 3))
            continue;
        for (int i = 0; i < PERIOD; i++) {
            const ChannelFloats *channel = &floats[interleaved == 3 ? i % 3 : plane];
            conversion->values[i % 3] = channel->values;
            conversion->scale[i] = (float)channel->scale;
            conversion->rest_of_scale[i] = (float)(channel->scale - conversion->scale[i]);
            conversion->mean[i] = (float)channel->mean;
            conversion->gain[i] = (float)channel->gain;
            conversion->rest_of_gain[i] = (float)(channel->gain - conversion->gain[i]);
        }
        conversion->has_formula = formula_fits(kernels, conversion, interleaved);
        conversion->bypass_cache = batch->bypass_cache;
    }
}

static bool within(int64_t value, int64_t low, int64_t high) { return low <= value && value <= high; }

static int64_t pixel_stride_of(const Row *row, int channels) {
    return row->pixel_stride ? row->pixel_stride : channels;
}
static int64_t channel_stride_of(const Row *row) { return row->channel_stride ? row->channel_stride : 1; }

/* Take what `count` items span from `room`, if that leaves the last of them inside. It cannot overflow. */
static bool take_span(int64_t *room, int64_t count, int64_t stride) {
    if (count == 1)
        return true;
    if (!within(stride, 0, (*room - 1) / (count - 1)))
        return false;
    *room -= (count - 1) * stride;
    return true;
}

static bool fits_source(const Row *row, int64_t size, int channels) {
    if (!within(row->offset, 0, size - 1))
        return false;
    int64_t room = size - row->offset;
    if (row->nbytes)
        return within(row->nbytes, 1, room);
    return take_span(&room, row->height, row->stride) &&
           take_span(&room, row->width, pixel_stride_of(row, channels)) &&
           take_span(&room, channels, channel_stride_of(row));
}

const char *check_row(const Row *row, const Bytes *sources, int64_t source_count, const Batch *batch) {
    if (!within(row->source, 0, source_count - 1))
        return "its source is not among the sources";
    if (!within(row->slot, 0, batch->count - 1))
        return "its slot is outside the batch";
    if (!within(row->height, 1, MAX_SIDE) || !within(row->width, 1, MAX_SIDE) ||
        !within(row->resized_height, 1, MAX_SIDE) || !within(row->resized_width, 1, MAX_SIDE) ||
        !within(row->window_top, -MAX_SIDE, MAX_SIDE) || !within(row->window_left, -MAX_SIDE, MAX_SIDE))
        return "a size is not between 1 and 2**24, or its window is farther away than that";
    if (!within(row->top, 0, row->height) || !within(row->box_height, 1, row->height - row->top) ||
        !within(row->left, 0, row->width) || !within(row->box_width, 1, row->width - row->left))
        return "its box is empty or reaches outside its image";
    if ((row->channels && row->channels != batch->channels) ||
        (row->window_height && row->window_height != batch->height) ||
        (row->window_width && row->window_width != batch->width))
        return "its result has another shape than the batch's images";
    if (!fits_source(row, (int64_t)sources[row->source].size, batch->channels))
        return "its image reaches outside its source";
    if (row->nbytes && batch->channels != 3)
        return "an encoded image needs a batch with 3 channels";
    if (!within(row->filter, BILINEAR, NEAREST) ||
        !within(row->fill[0] | row->fill[1] | row->fill[2], 0, 255))
        return "its filter is unknown, or its fill is not between 0 and 255";
    return NULL;
}

INLINE void gather(const uint8_t *restrict bytes, int64_t stride, int count, uint8_t *restrict plane) {
    for (int i = 0; i < count; i++)
        plane[i] = bytes[i * stride];
}

/* Read the needed columns of the source's line `y` into `job->input`. Lines are read from the top down. */
static bool read_line(const Job *job, int y) {
    if (job->decoder)
        return jpeg_read_line(job->decoder, y, job->input, job->input_pitch);
    int channels = job->batch->channels, count = job->needed.right - job->needed.left;
    int64_t step = pixel_stride_of(job->row, channels), channel_step = channel_stride_of(job->row);
    const uint8_t *pixels = job->source + y * job->row->stride + job->needed.left * step;
    if (channels == 3 && step == 3 && channel_step == 1) {
        if (y + PREFETCHED_LINES < job->needed.bottom)
            for (int i = 0; i < 3 * count + CACHE_LINE - 1; i += CACHE_LINE)
                __builtin_prefetch(pixels + PREFETCHED_LINES * job->row->stride + min(i, 3 * count - 1));
        job->kernels->split(pixels, count, job->input, job->input_pitch);
        return true;
    }
    for (int c = 0; c < channels; c++) {
        uint8_t *plane = job->input + c * job->input_pitch;
        if (step == 1)
            memcpy(plane, pixels + c * channel_step, count);
        else if (step == 4) /* Pillow's own layout. With a constant, the compiler vectorises the loop. */
            gather(pixels + c * channel_step, 4, count, plane);
        else
            gather(pixels + c * channel_step, step, count, plane);
    }
    return true;
}

static void fill_columns(const Job *job, int left, int right) {
    for (int c = 0; left < right && c < job->batch->channels; c++)
        memset(job->line + c * job->pitch + left, (int)job->row->fill[c], right - left);
}

/* Write `job->line` as line `y` of the window, with the fill on both sides of the image. */
static void write_line(const Job *job, int y) {
    const Batch *batch = job->batch;
    const Kernels *kernels = job->kernels;
    Dtype dtype = batch->conversions[0].dtype;
    size_t line_bytes = batch->width * size_of(dtype), plane_bytes = batch->height * line_bytes;
    uint8_t *image = batch->data + job->row->slot * batch->channels * plane_bytes;
    size_t at = (job->row->flip_y ? batch->height - 1 - y : y) * line_bytes;

    fill_columns(job, 0, job->visible.left);
    fill_columns(job, job->visible.right, batch->width);
    if (!batch->channels_last || batch->channels == 1) {
        for (int c = 0; c < batch->channels; c++)
            kernels->convert(job->line + c * job->pitch, batch->width, &batch->conversions[c],
                             image + c * plane_bytes + at);
    } else if (dtype == UINT8) {
        kernels->merge(job->line, job->pitch, batch->width, image + 3 * at);
    } else {
        kernels->merge(job->line, job->pitch, batch->width, job->merged);
        kernels->convert(job->merged, 3 * batch->width, batch->conversions, image + 3 * at);
    }
}

static void write_fill(const Job *job, int top, int bottom) {
    if (top < bottom)
        fill_columns(job, 0, job->batch->width);
    for (int y = top; y < bottom; y++)
        write_line(job, y);
}

/* Get ready to read a region, given within the box. Each line of it gets `spare` bytes more. */
static Outcome open_source(Job *job, Region region, int spare) {
    int top = (int)job->row->top, left = (int)job->row->left;
    job->needed = (Region){top + region.top, left + region.left, top + region.bottom, left + region.right};
    job->input_pitch = round_up(region.right - region.left + spare + SLACK, 32);
    job->input = allocate_zeroed(job->batch->channels * job->input_pitch);
    if (!job->input)
        return OUT_OF_MEMORY;
    if (job->row->nbytes)
        job->decoder = jpeg_open(job->kernels->jpeg, &job->jpeg, job->needed);
    return job->row->nbytes && !job->decoder ? NOT_DECODED : RENDERED;
}

static Outcome copy_part(Job *job, Region part) {
    Outcome outcome = open_source(job, part, 0);
    if (outcome != RENDERED)
        return outcome;
    int count = part.right - part.left;
    uint8_t *line = job->line + job->visible.left;
    for (int i = 0; i < part.bottom - part.top; i++) {
        if (!read_line(job, job->needed.top + i))
            return NOT_DECODED;
        for (int c = 0; c < job->batch->channels; c++) {
            if (job->row->flip_x)
                job->kernels->reverse(job->input + c * job->input_pitch, count, line + c * job->pitch);
            else
                memcpy(line + c * job->pitch, job->input + c * job->input_pitch, count);
        }
        write_line(job, job->visible.top + i);
    }
    return RENDERED;
}

/* What a resize needs beside the job. The ring has `down.taps` lines of `line_size` bytes. */
typedef struct {
    Weights across, down;
    bool down_first;
    uint8_t *ring;
    const uint8_t **lines; /* the ring's, listed twice over so that any run of them is in one piece */
    size_t line_size;
} Resize;

/* Pillow 13 and later go down first where that takes away far more lines than columns. */
static bool goes_down_first(const Row *row) {
    int64_t lines = row->box_height - row->resized_height, columns = row->box_width - row->resized_width;
    return lines > 0 && lines > 2 * columns && columns != 0;
}

static Outcome prepare_resize(Job *job, Resize *resize, Region part) {
    const Row *row = job->row;
    Weights *across = &resize->across, *down = &resize->down;
    Axis x = {(int)row->box_width, (int)row->resized_width, part.left, part.right - part.left,
              row->flip_x != 0};
    Axis y = {(int)row->box_height, (int)row->resized_height, part.top, part.bottom - part.top, false};
    if (!weights_init(across, x, (Filter)row->filter) || !weights_init(down, y, (Filter)row->filter))
        return OUT_OF_MEMORY;
    job->kernels->pack_weights(across);
    Outcome outcome =
        open_source(job, (Region){down->begin, across->begin, down->end, across->end}, across->taps);
    if (outcome != RENDERED)
        return outcome;

    size_t channels = job->batch->channels, taps = down->taps;
    resize->down_first = job->batch->like_pillow_13 && goes_down_first(row);
    resize->line_size = channels * (resize->down_first ? job->input_pitch : job->pitch);
    resize->ring = allocate_zeroed(taps * resize->line_size);
    resize->lines = (const uint8_t **)calloc(2 * taps, sizeof(uint8_t *));
    if (!resize->ring || !resize->lines)
        return OUT_OF_MEMORY;
    for (size_t k = 0; k < taps; k++)
        resize->lines[k] = resize->lines[taps + k] = resize->ring + k * resize->line_size;
    return RENDERED;
}

static void resize_input(const Job *job, const Resize *resize, uint8_t *resized) {
    job->kernels->resize_across(&resize->across, job->input, job->input_pitch, job->batch->channels, resized,
                                job->pitch);
}

static Outcome resize_lines(const Job *job, const Resize *resize) {
    const Kernels *kernels = job->kernels;
    const Weights *down = &resize->down;
    uint8_t *line = job->line + job->visible.left;
    for (int i = 0, lines_read = 0; i < down->count; i++) {
        if (!job->decoder) /* NEAREST leaves lines out. */
            lines_read = max(lines_read, down->first[i]);
        for (; lines_read < down->first[i] + down->length[i]; lines_read++) {
            if (!read_line(job, job->needed.top + lines_read))
                return NOT_DECODED;
            uint8_t *newest = resize->ring + lines_read % down->taps * resize->line_size;
            if (resize->down_first)
                memcpy(newest, job->input, resize->line_size);
            else
                resize_input(job, resize, newest);
        }
        kernels->resize_down(resize->lines + down->first[i] % down->taps,
                             down->values + (size_t)i * down->taps, round_up(down->length[i], 2),
                             (int)resize->line_size, resize->down_first ? job->input : line);
        if (resize->down_first)
            resize_input(job, resize, line);
        write_line(job, job->visible.top + i);
    }
    return RENDERED;
}

static Outcome resize_part(Job *job, Region part) {
    Resize resize = {0};
    Outcome outcome = prepare_resize(job, &resize, part);
    if (outcome == RENDERED)
        outcome = resize_lines(job, &resize);
    weights_free(&resize.across);
    weights_free(&resize.down);
    free(resize.ring);
    free((void *)resize.lines);
    return outcome;
}

Outcome render_row(const Kernels *kernels, const Row *row, const Bytes *sources, const Batch *batch) {
    Job job = {.kernels = kernels, .row = row, .batch = batch, .pitch = round_up(batch->width, 32)};
    job.source = sources[row->source].data + row->offset;
    if (row->nbytes && !(jpeg_parse(&job.jpeg, (Bytes){job.source, row->nbytes}) &&
                         job.jpeg.height == row->height && job.jpeg.width == row->width))
        return NOT_DECODED;
    /* A line is written from its first visible column on, so it may reach one plane farther. */
    size_t line_size = (batch->channels + 1) * job.pitch + SLACK;
    job.line = allocate_zeroed(2 * line_size);
    if (!job.line)
        return OUT_OF_MEMORY;
    job.merged = job.line + line_size;

    int top = (int)row->window_top, left = (int)row->window_left;
    Region part = {max(top, 0), max(left, 0), min(top + batch->height, (int)row->resized_height),
                   min(left + batch->width, (int)row->resized_width)}; /* of the resized box */
    Outcome outcome = RENDERED;
    if (part.top < part.bottom && part.left < part.right) {
        int margin = row->flip_x ? left + batch->width - part.right : part.left - left;
        job.visible = (Region){part.top - top, margin, part.bottom - top, margin + part.right - part.left};
        bool resizes = row->box_height != row->resized_height || row->box_width != row->resized_width;
        outcome = resizes ? resize_part(&job, part) : copy_part(&job, part);
    }
    write_fill(&job, 0, job.visible.top);
    write_fill(&job, job.visible.bottom, batch->height);
    kernels->flush();
    jpeg_close(job.decoder);
    free(job.input);
    free(job.line);
    return outcome;
}
