/* The loops that turn the hue: from RGB to HSV and back, with each library's roundings. */
#pragma once

#include "color.h"
#include "color_vectors.h"

TARGET INLINE I8 is_between(U8 bytes, uint8_t first, uint8_t last) {
    return (I8)(bytes + (uint8_t)(128 - first)) < (int8_t)(last - first - 127);
}

/* Pillow cuts a float's fraction off. If the true hue is one of these whole numbers, the float falls just
 * short of it. Only the hue matters, since equal fractions round alike. */
TARGET INLINE I8 falls_short(U8 hue) {
    return is_between(hue, 1, 31) | (is_between(hue, 88, 104) & ((hue & 3) == 0)) |
           (is_between(hue, 129, 209) & ((hue & 3) == 1)) | (is_between(hue, 131, 147) & ((hue & 3) == 3)) |
           ((hue | 8) == 184);
}

typedef struct {
    U8 top, span; /* the highest channel, and how far the lowest lies below it */
    U8 hue;       /* rounded down; 255 is a whole turn, and red, green and blue are 85 apart */
    U8 is_whole;  /* 255 where the hue had no fraction */
} Colors;

TARGET INLINE Colors load_colors(const uint8_t *planes, size_t count) {
    U8 red = load(planes), green = load(planes + count), blue = load(planes + 2 * count);
    U8 top = most(red, most(green, blue)), span = top - least(red, least(green, blue));
    I8 is_red = red == top, is_green = green == top;
    U8 ahead = choose(is_red, green, choose(is_green, blue, red));
    U8 behind = choose(is_red, blue, choose(is_green, red, green));
    U8 primary = choose(is_red, (U8)(most(green, blue) != green), 170 - ((U8)is_green & 85));
    U8 divisor = most(span, (U8){0} + 1);
    U16 offsets[2], is_whole[2];
    UNROLLED for (int odd = 0; odd < 2; odd++) {
        /* It lies 42.5 * (ahead - behind) / span from the primary. Adding 43 keeps that positive. */
        U16 below = words_of(divisor, odd) * 2;
        U16 above = times(words_of(ahead, odd) - words_of(behind, odd), 85) + times(below, 43);
        offsets[odd] = quotient(above, below);
        is_whole[odd] = (U16)(offsets[odd] * below == above) >> 8;
    }
    return (Colors){top, span, primary + bytes_of(offsets) - 43, bytes_of(is_whole)};
}

TARGET INLINE void store_colors(Colors colors, uint8_t *planes, size_t count, size_t left) {
    U8 top = colors.top, hue = colors.hue;
    /* Between two primaries, one channel is at the top and one at the bottom. The third lies
     * `depth` 85ths of the way down. */
    U8 place = least(hue, least(hue - 85, hue - 170));
    U8 depth = most(place, 85 - place) - least(place, 85 - place), divisor = most(top, (U8){0} + 1);
    U16 to_bottom[2], to_middle[2];
    UNROLLED for (int odd = 0; odd < 2; odd++) {
        U16 saturation = quotient(words_of(colors.span, odd) * 255, words_of(divisor, odd));
        U16 drop = saturation * words_of(divisor, odd), part = words_of(depth, odd);
        to_bottom[odd] = high_product(drop + 128, (U16){0} + 257); /* drop / 255, rounded */
        /* drop * part / (255 * 85), a little too low. The remainder fits a word, and rounds it. */
        U16 guess = high_product(drop, times(part, 387)) >> 7;
        to_middle[odd] = guess - (U16)((I16)(drop * part - times(guess, 255 * 85)) > 255 * 85 / 2);
    }
    U8 bottom = top - bytes_of(to_bottom), middle = top - bytes_of(to_middle);
    I8 is_early = (I8)place < 43, before_green = place == hue, before_blue = place == hue - 85;
    U8 last = choose(is_early, top, middle), next = last ^ top ^ middle;
    U8 red = choose(before_green, last, choose(before_blue, bottom, next));
    U8 green = choose(before_green, next, choose(before_blue, last, bottom));
    store(planes, red, left);
    store(planes + count, green, left);
    store(planes + 2 * count, red ^ green ^ top ^ middle ^ bottom, left); /* whichever is left */
}

/* Whole numbers give the result of Pillow's floats for every colour, in a fraction of the time. It takes
 * three short loops, since the constants of one long loop would not fit the registers. */
TARGET static void turn_like_pillow(uint8_t *planes, size_t count, uint8_t shift) {
    enum { RUN = 16 };
    Colors colors[RUN];
    for (size_t at = 0; at < count;) {
        size_t run = 0;
        for (; run < RUN && at + run * STEP < count; run++)
            colors[run] = load_colors(planes + at + run * STEP, count);
        for (size_t i = 0; i < run; i++)
            colors[i].hue += shift - (colors[i].is_whole & (U8)falls_short(colors[i].hue) & 1);
        for (size_t i = 0; i < run; i++, at += STEP)
            store_colors(colors[i], planes + at, count, count - at);
    }
}

/* x modulo 1, for x from -1 to 2. */
TARGET INLINE F32 wrapped(F32 x) { return x + to_floats((x >= 1) - (x < 0)); }

/* torchvision's floats, operation for operation. v1 divides where v2 multiplies by an inverse. */
TARGET INLINE void turn_floats(F32 *red, F32 *green, F32 *blue, bool is_v2, float turn) {
    F32 r = is_v2 ? *red * (float)(1 / 255.0) : *red / 255;
    F32 g = is_v2 ? *green * (float)(1 / 255.0) : *green / 255;
    F32 b = is_v2 ? *blue * (float)(1 / 255.0) : *blue / 255;
    F32 top = most_floats(r, most_floats(g, b)), span = top - least_floats(r, least_floats(g, b));
    F32 tiny = all(1e-6F), saturation = span / most_floats(top, tiny), divisor = most_floats(span, tiny);
    I32 is_red = r == top, is_green = g == top;
    F32 ahead = (top - choose_floats(is_red, g, choose_floats(is_green, b, r))) / divisor;
    F32 behind = (top - choose_floats(is_red, b, choose_floats(is_green, r, g))) / divisor;
    F32 sixths = choose_floats(is_red, all(0), choose_floats(is_green, all(2), all(4))) + behind - ahead;
    sixths = wrapped(wrapped((is_v2 ? sixths * (float)(1 / 6.0) : sixths / 6) + 1) + turn) * 6;

    I32 sector = truncated(sixths); /* It can be 6, which is 0. */
    F32 part = sixths - to_floats(sector), pale = 1 - saturation;
    F32 rising = is_v2 ? saturation * part + pale : 1 - saturation * (1 - part);
    F32 middle = choose_floats((sector & 1) == 1, 1 - saturation * part, rising) * top, bottom = pale * top;
    F32 *channels[3] = {red, green, blue};
    UNROLLED for (int channel = 0; channel < 3; channel++) {
        /* Sectors count from the channel's own primary, where it is at the top. */
        I32 own = sector - 2 * channel;
        own += (own < 0) & 6;
        F32 lower = choose_floats((own & ~1) == 2, bottom, middle);
        *channels[channel] = choose_floats((own == 0) | (own > 4), top, lower) * (float)(256 - 1e-3);
    }
}

TARGET INLINE void turn_like_tensors(uint8_t *planes, size_t count, bool is_v2, float turn) {
    for (size_t at = 0; at < count; at += STEP) {
        F32 values[3][4];
        for (int channel = 0; channel < 3; channel++)
            load_floats(planes + channel * count + at, values[channel]);
        UNROLLED for (int i = 0; i < 4; i++)
            turn_floats(&values[0][i], &values[1][i], &values[2][i], is_v2, turn);
        for (int channel = 0; channel < 3; channel++)
            store(planes + channel * count + at, narrow(values[channel]), count - at);
    }
}

TARGET static void turn_hue(uint8_t *planes, size_t count, Manner manner, double turn) {
    if (manner == LIKE_PILLOW)
        turn_like_pillow(planes, count, (uint8_t)(int)(turn * 255));
    else if (manner == LIKE_V1)
        turn_like_tensors(planes, count, false, (float)turn);
    else
        turn_like_tensors(planes, count, true, (float)turn);
}
