#include "weights.h"

#include <math.h>
#include <stdlib.h>

#include "common.h"

/* The order of the floating-point operations decides the last bit of a weight. Keep it as it is. */
INLINE double filter_at(Filter filter, double distance) {
    double x = fabs(distance);
    if (filter == NEAREST)
        return 1.0;
    if (filter == BILINEAR)
        return x < 1.0 ? 1.0 - x : 0.0;
    if (x < 1.0)
        return (1.5 * x - 2.5) * x * x + 1;
    return x < 2.0 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0.0;
}

INLINE void fill_values(Weights *weights, Axis axis, Filter filter, double *raw) {
    double scale = (double)axis.input_size / axis.output_size, narrowing = 1.0 / fmax(scale, 1.0);
    for (int i = 0; i < axis.count; i++) {
        int at = axis.reversed ? axis.count - 1 - i : i;
        int first = weights->first[at], length = weights->length[at];
        double center = (axis.start + i + 0.5) * scale, sum = 0.0;
        for (int k = 0; k < length; k++) {
            raw[k] = filter_at(filter, (first + k - center + 0.5) * narrowing);
            sum += raw[k];
        }
        int32_t *values = weights->values + (size_t)at * weights->taps;
        for (int k = 0; k < length; k++) {
            double weight = raw[k] / sum * (1 << WEIGHT_BITS);
            values[k] = (int32_t)(weight + copysign(0.5, weight));
        }
        weights->first[at] -= weights->begin;
    }
}

/* In floats, as torch does it. Doubles would round some of them the other way. */
INLINE int nearest_input(Axis axis, int output) {
    float scale = (float)axis.input_size / (float)axis.output_size;
    return min((int)((float)output * scale), axis.input_size - 1);
}

/* Find the inputs under each output's filter. It widens with the shrink, which is the antialiasing. */
static void find_inputs(Weights *weights, Axis axis, Filter filter) {
    double scale = (double)axis.input_size / axis.output_size;
    double reach = (filter == BILINEAR ? 1.0 : 2.0) * fmax(scale, 1.0);
    int taps = 1, begin = axis.input_size, end = 0;
    for (int i = 0; i < axis.count; i++) {
        int at = axis.reversed ? axis.count - 1 - i : i;
        double center = (axis.start + i + 0.5) * scale;
        int first = max((int)(center - reach + 0.5), 0);
        int stop = min((int)(center + reach + 0.5), axis.input_size);
        if (filter == NEAREST) {
            first = nearest_input(axis, axis.start + i);
            stop = first + 1;
        }
        weights->first[at] = first;
        weights->length[at] = stop - first;
        taps = max(taps, stop - first);
        begin = min(begin, first);
        end = max(end, stop);
    }
    weights->taps = round_up(taps, 2);
    weights->begin = begin;
    weights->end = end;
}

bool weights_init(Weights *weights, Axis axis, Filter filter) {
    int padded = round_up(axis.count, OUTPUT_STEP);
    *weights = (Weights){.count = axis.count};
    weights->first = calloc(2 * (size_t)padded, sizeof(int32_t));
    if (!weights->first)
        return false;
    weights->length = weights->first + padded;
    find_inputs(weights, axis, filter);

    weights->values = calloc((size_t)padded * weights->taps, sizeof(int32_t));
    double *raw = malloc(weights->taps * sizeof(double));
    bool allocated = weights->values && raw;
    if (allocated && filter == BILINEAR)
        fill_values(weights, axis, BILINEAR, raw);
    else if (allocated)
        fill_values(weights, axis, filter, raw);
    free(raw);
    for (int i = max(axis.count, 1); i < padded; i++)
        weights->first[i] = weights->first[i - 1];
    weights->interpolates = allocated && weights->taps == 2;
    for (size_t i = 0; weights->interpolates && i < (size_t)axis.count; i++)
        weights->interpolates = interpolates(weights->values[2 * i], weights->values[2 * i + 1]);
    return allocated;
}

void weights_free(Weights *weights) {
    free(weights->first);
    free(weights->values);
    free(weights->packed);
}
