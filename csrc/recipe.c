/* A row with no edits goes straight into the batch. Any other passes through a canvas, which for images of
 * the usual sizes stays in the CPU's second cache:
 *
 *     source --the row's frame--> canvas --edits--> canvas --a last REFRAME, or a copy--> batch <-- patches
 */
#include "recipe.h"

#include "patch.h"

typedef enum { EDGE, REFLECT, SYMMETRIC } Extension; /* EXTENDING_MODES in imaging/edits.py */

static const char *const OUT_OF_RANGE = "one of its edits is unknown, or has a value out of range";

static Outcome refuse(Renderer *renderer, const char *fault) {
    renderer->fault = fault;
    return BAD_EDIT;
}

static bool is_side(int64_t pixels) { return 1 <= pixels && pixels <= MAX_SIDE; }

/* Make room for an image of this size, and keep the one that is there. */
static bool reserve(Renderer *renderer, int64_t height, int64_t width) {
    size_t size = 3 * (size_t)height * width;
    if (size <= renderer->capacity)
        return true;
    Canvas *canvas = &renderer->canvas;
    uint8_t **buffers[] = {&canvas->pixels, &canvas->spare};
    for (int i = 0; i < 2; i++) {
        uint8_t *grown = realloc(*buffers[i], size + CANVAS_SLACK);
        if (!grown)
            return false;
        *buffers[i] = grown;
    }
    renderer->capacity = size;
    return true;
}

static Outcome render_checked(Renderer *renderer, const Row *row, const Bytes *sources, int64_t source_count,
                              const Batch *target) {
    renderer->fault = check_row(row, sources, source_count, target);
    return renderer->fault ? BAD_EDIT : render_row(renderer->kernels, row, sources, target);
}

/* Make a row's window the canvas. There must be room for it. */
static Outcome render_to_canvas(Renderer *renderer, Row row, const Bytes *sources, int64_t source_count) {
    Canvas *canvas = &renderer->canvas;
    Batch target = {.data = canvas->spare,
                    .count = 1,
                    .channels = (int)row.channels,
                    .height = (int)row.window_height,
                    .width = (int)row.window_width,
                    .like_pillow_13 = renderer->batch->like_pillow_13};
    row.slot = 0;
    Outcome outcome = render_checked(renderer, &row, sources, source_count, &target);
    *canvas = (Canvas){canvas->spare, canvas->pixels, target.channels, target.height, target.width};
    return outcome;
}

static Bytes bytes_of(const Canvas *canvas) {
    return (Bytes){canvas->pixels, canvas->channels * plane_size(canvas)};
}

/* Return the row that copies the whole canvas. */
static Row row_of(const Canvas *canvas) {
    Row row = {
        .channels = canvas->channels, .pixel_stride = 1, .channel_stride = (int64_t)plane_size(canvas)};
    row.height = row.box_height = row.resized_height = row.window_height = canvas->height;
    row.width = row.box_width = row.resized_width = row.window_width = row.stride = canvas->width;
    return row;
}

static Outcome start_canvas(Renderer *renderer, Row row) {
    const Batch *batch = renderer->batch;
    row.channels = row.channels ? row.channels : batch->channels;
    row.window_height = row.window_height ? row.window_height : batch->height;
    row.window_width = row.window_width ? row.window_width : batch->width;
    if ((row.channels != 1 && row.channels != 3) || !is_side(row.window_height) || !is_side(row.window_width))
        return refuse(renderer, "it has neither 1 nor 3 channels, or a side is not between 1 and 2**24");
    if (!reserve(renderer, row.window_height, row.window_width))
        return OUT_OF_MEMORY;
    return render_to_canvas(renderer, row, renderer->sources, renderer->source_count);
}

static bool read_frame(const Edit *edit, const Canvas *canvas, Row *row) {
    *row = row_of(canvas);
    return read_integers(edit->values, EDIT_VALUES, -MAX_SIDE, MAX_SIDE, row->frame) &&
           is_side(row->window_height) && is_side(row->window_width);
}

static Outcome reframe(Renderer *renderer, const Edit *edit) {
    Row row;
    if (!read_frame(edit, &renderer->canvas, &row))
        return BAD_EDIT;
    if (!reserve(renderer, row.window_height, row.window_width))
        return OUT_OF_MEMORY;
    Bytes source = bytes_of(&renderer->canvas);
    return render_to_canvas(renderer, row, &source, 1);
}

/* Return the line of an image that its extension repeats at `line`, which may lie far outside it. */
static int repeated(Extension mode, int line, int size) {
    if (mode == EDGE || size == 1)
        return clamp(line, 0, size - 1);
    int period = mode == REFLECT ? 2 * size - 2 : 2 * size, phase = (line % period + period) % period;
    return phase < size ? phase : period - phase - (mode == SYMMETRIC);
}

static Outcome extend(Renderer *renderer, const Edit *edit) {
    Canvas *canvas = &renderer->canvas;
    int64_t values[5];
    if (!read_integers(edit->values, 5, 0, MAX_SIDE, values) || values[0] > SYMMETRIC)
        return BAD_EDIT;
    Extension mode = (Extension)values[0];
    int left = (int)values[1], top = (int)values[2];
    int width = left + canvas->width + (int)values[3], height = top + canvas->height + (int)values[4];
    if (!is_side(height) || !is_side(width))
        return BAD_EDIT;
    if (!reserve(renderer, height, width))
        return OUT_OF_MEMORY;
    uint8_t *line = canvas->spare;
    for (int c = 0; c < canvas->channels; c++) {
        const uint8_t *plane = canvas->pixels + c * plane_size(canvas);
        for (int y = 0; y < height; y++, line += width) {
            const uint8_t *source = plane + (size_t)repeated(mode, y - top, canvas->height) * canvas->width;
            for (int x = 0; x < left; x++)
                line[x] = source[repeated(mode, x - left, canvas->width)];
            memcpy(line + left, source, canvas->width);
            for (int x = left + canvas->width; x < width; x++)
                line[x] = source[repeated(mode, x - left, canvas->width)];
        }
    }
    *canvas = (Canvas){canvas->spare, canvas->pixels, canvas->channels, height, width};
    return RENDERED;
}

static Outcome erase(const Edit *edit, const Canvas *canvas) {
    Region box;
    int64_t color[3];
    if (!read_box(edit, canvas->height, canvas->width, &box) ||
        !read_integers(edit->values + 4, 3, 0, 255, color))
        return BAD_EDIT;
    for (int c = 0; c < canvas->channels; c++)
        for (size_t y = box.top; y < (size_t)box.bottom; y++)
            memset(canvas->pixels + c * plane_size(canvas) + y * canvas->width + box.left, (int)color[c],
                   box.right - box.left);
    return RENDERED;
}

static Outcome edit_canvas(Renderer *renderer, const Edit *edit) {
    if (edit->manner < LIKE_PILLOW || edit->manner > LIKE_V2 || edit->kind < 0)
        return BAD_EDIT;
    if (edit->kind < WARP)
        return edit_color(renderer->kernels, edit, &renderer->canvas);
    switch (edit->kind) {
    case WARP:
    case PERSPECTIVE:
        return edit_warp(renderer->kernels, edit, &renderer->canvas);
    case REFRAME:
        return reframe(renderer, edit);
    case EXTEND:
        return extend(renderer, edit);
    case ERASE:
        return erase(edit, &renderer->canvas);
    default:
        return BAD_EDIT;
    }
}

/* A copy, so that no other thread can change it once it is checked. */
static Edit edit_at(const Renderer *renderer, int64_t index) {
    Edit edit;
    memcpy(&edit, renderer->edits.data + index * sizeof edit, sizeof edit);
    return edit;
}

/* Render a row with those of its edits that come before `end`. */
static Outcome render_bytes(Renderer *renderer, const Row *row, int64_t end) {
    if (end == row->first_edit)
        return render_checked(renderer, row, renderer->sources, renderer->source_count, renderer->batch);
    Edit last = edit_at(renderer, end - 1);
    bool ends_in_frame = last.kind == REFRAME;
    Outcome outcome = start_canvas(renderer, *row);
    for (int64_t i = row->first_edit; outcome == RENDERED && i < end - ends_in_frame; i++) {
        Edit edit = edit_at(renderer, i);
        outcome = edit_canvas(renderer, &edit);
    }
    if (outcome != RENDERED)
        return outcome;
    Row result = row_of(&renderer->canvas);
    if (ends_in_frame && !read_frame(&last, &renderer->canvas, &result))
        return BAD_EDIT;
    result.slot = row->slot;
    Bytes source = bytes_of(&renderer->canvas);
    return render_checked(renderer, &result, &source, 1, renderer->batch);
}

Outcome render_recipe(Renderer *renderer, const Row *row) {
    int64_t count = (int64_t)(renderer->edits.size / sizeof(Edit)), first = row->first_edit;
    if (first < 0 || first > count || row->edit_count < 0 || row->edit_count > count - first)
        return refuse(renderer, "its edits are not among the edits");
    int64_t end = first + row->edit_count, patches = end;
    while (patches > first && edit_at(renderer, patches - 1).kind == PATCH)
        patches--;
    Outcome outcome = render_bytes(renderer, row, patches);
    for (int64_t i = patches; outcome == RENDERED && i < end; i++) {
        Edit edit = edit_at(renderer, i);
        outcome = write_patch(&edit, renderer->quantiles, renderer->batch, row->slot);
    }
    return outcome == BAD_EDIT && !renderer->fault ? refuse(renderer, OUT_OF_RANGE) : outcome;
}

void close_renderer(Renderer *renderer) {
    free(renderer->canvas.pixels);
    free(renderer->canvas.spare);
}
