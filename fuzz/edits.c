/* Gives colour edits and warps any values, on canvases of any small size, and checks that the kernels agree.
 */
#include <math.h>

#include "edit.h"
#include "kernels_fuzzer.h"

enum { EDITS = 3, MOST_HEIGHT = 24, MOST_WIDTH = 80 };

/* All choices come from one stream, which the settings seed. */
static uint64_t state;

static int below(int count) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (int)(state >> 33) % count;
}

static double between(double low, double high) { return low + (high - low) * below(1 << 30) / (1 << 30); }

static double odd_value(void) {
    static const double limits[] = {0,      0.5,    1,     8,    255,   256,      0x1p31,
                                    0x1p63, 1e-320, 1e-42, 3e38, 1e308, INFINITY, NAN};
    double value =
        below(2) ? limits[below(sizeof limits / sizeof *limits)] : ldexp(between(1, 2), below(80) - 40);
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
        return identity[place] + below(3) * between(-1, 1) *
                                     (place == 6 || place == 9 ? 20
                                      : place > 9              ? 0.02
                                                               : 0.5);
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
