/* From float32 to the two kinds of half, in plain C. */
#pragma once

#include "common.h"

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Drop the low `count` bits, rounding to the nearest, and a tie to the even. */
INLINE uint32_t round_off(uint32_t bits, int count) {
    return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

INLINE uint16_t to_float16(float value) {
    float size = __builtin_fabsf(value);
    uint32_t normal = round_off(bits_of(size) - ((127U - 15) << 23), 13); /* with the exponent's new bias */
    uint32_t subnormal = bits_of(size + 0.5F) - bits_of(0.5F); /* The sum is rounded to steps of 2^-24. */
    uint32_t magnitude = size >= 0x1p16F ? 0x7C00 : size < 0x1p-14F ? subnormal : normal;
    return (uint16_t)((bits_of(value) >> 16 & 0x8000) | magnitude);
}

INLINE uint16_t to_bfloat16(float value) { return (uint16_t)round_off(bits_of(value), 16); }
