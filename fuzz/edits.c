/* Gives edits any values, alone and in chains, on small canvases, and checks that the kernels agree. */
#include <math.h>

#include "kernels_fuzzer.h"
#include "patch.h"
#include "recipe.h"

enum { EDITS = 3, MOST_HEIGHT = 24, MOST_WIDTH = 80 };

/* All choices come from one stream, which the settings seed. Compilers order the operands of an
 * expression differently, so no two of them may draw. */
static uint64_t state;

static int below(int count) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (int)(state >> 33) % count;
}

static double between(double low, double high) { return low + (high - low) * below(1 << 30) / (1 << 30); }

static double odd_value(void) {
    static const double limits[] = {0,      0.5,    1,     8,    255,   256,      0x1p31,
                                    0x1p63, 1e-320, 1e-42, 3e38, 1e308, INFINITY, NAN};
    int exponent = below(80) - 40;
    double value = below(2) ? limits[below(sizeof limits / sizeof *limits)] : ldexp(between(1, 2), exponent);
    return below(2) ? value : -value;
}

/* Return a value that is in range, since one at random would hardly ever pass the checks. */
static double usual_value(int kind, int place, const Canvas *canvas) {
    static const double identity[EDIT_VALUES] = {[4] = 1, [8] = 1};
    switch (kind) {
    case HUE:
        return between(-0.5, 0.5);
    case GRAY:
        return 1 + 2 * below(2);
    case PERMUTE:
        return below(canvas->channels);
    case POSTERIZE:
        return below(9);
    case SOLARIZE:
    case LIGHTEN_SHADOWS:
        return below(300) - 20;
    case BLUR:
        return place < 2 ? 1 + 2 * below(place ? canvas->height : canvas->width)
                         : between(0.1, below(2) ? 2 : 20);
    case WARP:
    case PERSPECTIVE:
        if (place < 4)
            return below(place ? 256 : 3);
        double spread = place == 6 || place == 9 ? 20 : place > 9 ? 0.02 : 0.5;
        return identity[place] + (below(3) ? between(-spread, spread) : 0);
    default:
        return between(0, 3);
    }
}

static Edit edit_for(const Canvas *canvas) {
    Edit edit = {.kind = below(PERSPECTIVE + 6) - 1};
    if (edit.kind > REFRAME) /* Warps have the most values, so they get more turns. */
        edit.kind = WARP + below(2);
    edit.manner = below(50) ? below(3) : below(5) - 1;
    int odd_ones = below(3) ? 0 : 1 + below(3);
    for (int i = 0; i < EDIT_VALUES; i++)
        edit.values[i] = usual_value(edit.kind, i, canvas);
    for (; odd_ones; odd_ones--) {
        int place = below(edit.kind >= WARP                           ? EDIT_VALUES
                          : edit.kind == BLUR || edit.kind == PERMUTE ? 3
                                                                      : 1);
        edit.values[place] = odd_value();
    }
    return edit;
}

/* Its buffers are of the least size allowed. No result may depend on `litter`, which fills the rest. */
static Canvas canvas_of(Canvas shape, Bytes bytes, uint8_t litter) {
    size_t size = 3 * plane_size(&shape) + CANVAS_SLACK;
    shape.pixels = memset(malloc(size), litter, size);
    shape.spare = memset(malloc(size), litter, size);
    for (size_t i = 0; i < shape.channels * plane_size(&shape); i++)
        shape.pixels[i] = bytes.data[bytes.size - 1 - i % bytes.size];
    return shape;
}

static Outcome apply(const Kernels *kernels, const Edit *edit, Canvas *canvas) {
    return edit->kind < WARP ? edit_color(kernels, edit, canvas) : edit_warp(kernels, edit, canvas);
}

void try_edits(const uint8_t *settings, Bytes bytes) {
    state = 0;
    for (int i = 0; i < SETTINGS; i++)
        state = (state ^ settings[i]) * 0x100000001B3;
    Canvas shape = {.channels = 1 + 2 * below(2)};
    shape.height = 1 + below(below(4) ? MOST_HEIGHT : 3);
    shape.width = 1 + below(below(4) ? MOST_WIDTH : 3);
    Canvas best = canvas_of(shape, bytes, 0), portable = canvas_of(shape, bytes, 255);
    Outcome outcome = RENDERED;
    for (int i = 0; i < EDITS && outcome == RENDERED; i++) {
        Edit edit = edit_for(&best);
        outcome = apply(best_kernels(), &edit, &best);
        require(outcome == RENDERED || outcome == BAD_EDIT, "a small edit is made or refused");
        require(outcome == apply(&portable_kernels, &edit, &portable), "all kernels refuse the same edits");
        if (outcome == RENDERED) {
            size_t size = best.channels * plane_size(&best);
            require(best.height == shape.height && best.width == shape.width, "an edit keeps the size");
            require(best.channels == portable.channels && !memcmp(best.pixels, portable.pixels, size),
                    "all kernels edit alike");
            add_to_digest(best.pixels, size);
        }
    }
    free(best.pixels);
    free(best.spare);
    free(portable.pixels);
    free(portable.spare);
}

static Edit box_edit(int kind, const Canvas *shape) {
    int top = below(shape->height), left = below(shape->width);
    Edit edit = {.kind = kind, .values = {top, left}};
    edit.values[2] = 1 + below(shape->height - top);
    edit.values[3] = 1 + below(shape->width - left);
    for (int i = 4; i < 11; i++)
        edit.values[i] = below(3) ? between(0, 255) : 0;
    return edit;
}

/* Return an edit of any kind but PATCH, and change `shape` as it would. */
static Edit next_edit(Canvas *shape) {
    Edit edit;
    switch (below(5)) {
    case 0:
        edit = box_edit(REFRAME, shape);
        for (int i = 4; i < EDIT_VALUES; i++)
            edit.values[i] = i == 6 || i == 7 ? below(9) - 4 : i < 10 ? 1 + below(40) : below(3);
        shape->height = (int)edit.values[8];
        shape->width = (int)edit.values[9];
        return edit;
    case 1:
        edit = (Edit){.kind = EXTEND};
        for (int i = 0; i < 5; i++)
            edit.values[i] = below(i ? 12 : 3);
        shape->width += (int)(edit.values[1] + edit.values[3]);
        shape->height += (int)(edit.values[2] + edit.values[4]);
        return edit;
    case 2:
        return box_edit(ERASE, shape);
    default:
        edit = edit_for(shape);
        if (edit.kind == GRAY)
            shape->channels = edit.values[0] == 1 ? 1 : 3;
        return edit.kind == REFRAME ? box_edit(ERASE, shape) : edit;
    }
}

/* Return the batch, or NULL if the row was refused. */
static uint8_t *followed(const Kernels *kernels, Batch *batch, Dtype dtype, Row row, Bytes source,
                         Bytes edits) {
    static float quantiles[QUANTILES] = {1, -2, 0.5F};
    static ChannelFloats floats[3] = {{.values = {1}}, {.values = {0, 2}}, {.values = {[255] = 3}}};
    set_conversions(kernels, batch, dtype, floats);
    batch->data = malloc((size_t)batch->channels * batch->height * batch->width * size_of(dtype));
    Renderer renderer = {kernels, batch, &source,
                         1,       edits, .quantiles = {(void *)quantiles, sizeof quantiles}};
    Outcome outcome = render_recipe(&renderer, &row);
    require(outcome == (renderer.fault ? BAD_EDIT : RENDERED), "a small recipe is made, or says why not");
    close_renderer(&renderer);
    if (outcome == RENDERED)
        return batch->data;
    free(batch->data);
    return NULL;
}

/* It goes on with the stream of `try_edits`. */
void try_recipe(Bytes bytes) {
    Canvas shape = {.channels = 1 + 2 * below(2)};
    shape.height = 1 + below(MOST_HEIGHT);
    shape.width = 1 + below(MOST_WIDTH);
    Row row = {.channels = shape.channels, .stride = below(4), .edit_count = 1 + below(5)};
    row.height = row.box_height = row.resized_height = row.window_height = shape.height;
    row.width = row.box_width = row.resized_width = row.window_width = shape.width;
    Edit *edits = malloc(row.edit_count * sizeof *edits);
    for (int i = 0, patches = below(3); i < row.edit_count; i++)
        edits[i] = i < row.edit_count - patches ? next_edit(&shape) : box_edit(PATCH, &shape);
    if (!below(4)) { /* Any size that is in range would take too much memory. */
        double value = odd_value(), *values = edits[below((int)row.edit_count)].values;
        values[below(EDIT_VALUES)] = value > 300 && value <= MAX_SIDE ? -value : value;
    }
    Batch batch = {.count = 1, .channels = shape.channels, .height = shape.height, .width = shape.width};
    batch.channels_last = below(2);
    Dtype dtype = (Dtype)below(4);
    Bytes table = {(void *)edits, row.edit_count * sizeof *edits};
    uint8_t *best = followed(best_kernels(), &batch, dtype, row, bytes, table);
    uint8_t *portable = followed(&portable_kernels, &batch, dtype, row, bytes, table);
    size_t size = shape.channels * plane_size(&shape) * size_of(dtype);
    require(best ? portable && !memcmp(best, portable, size) : !portable,
            "all kernels follow a recipe alike");
    if (best)
        add_to_digest(best, size);
    free(best);
    free(portable);
    free(edits);
}
