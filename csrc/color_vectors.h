/* The vectors that color_loops.h is written in, and the operations on them for which C has no operator.
 *
 * They are AVX2's if the file that includes this one defines USE_AVX2, and else 16 bytes long.
 */
#pragma once

#include "common.h"

#ifdef USE_AVX2
#include "avx2.h"
#define TARGET AVX2
enum { STEP = 32 };
#else
#define TARGET
enum { STEP = 16 };
#endif

/* A loop takes STEP pixels at a time: one vector of bytes, two of words or four of floats. */
enum { LANES = STEP / 4 };
typedef uint8_t U8 __attribute__((vector_size(STEP)));
typedef int8_t I8 __attribute__((vector_size(STEP)));
typedef uint16_t U16 __attribute__((vector_size(STEP)));
typedef int16_t I16 __attribute__((vector_size(STEP)));
typedef uint32_t U32 __attribute__((vector_size(STEP)));
typedef int32_t I32 __attribute__((vector_size(STEP)));
typedef float F32 __attribute__((vector_size(STEP)));

#define UNROLLED _Pragma("GCC unroll 8")

TARGET INLINE U8 load(const void *from) {
    U8 bytes;
    memcpy(&bytes, from, STEP);
    return bytes;
}

/* Store no more than the `left` bytes that remain of a line or a plane, since the next follows at once. */
TARGET INLINE void store(void *to, U8 bytes, size_t left) {
    if (UNLIKELY(left < STEP)) {
        U8 copy = bytes;
        memcpy(to, &copy, left);
    } else {
        memcpy(to, &bytes, STEP);
    }
}

TARGET INLINE F32 all(float value) { return value - (F32){0}; }
TARGET INLINE F32 to_floats(I32 values) { return __builtin_convertvector(values, F32); }
TARGET INLINE I32 truncated(F32 values) { return __builtin_convertvector(values, I32); }

/* The even (0) or the odd (1) bytes as words, and back. No lane moves, so this is quick on any CPU. */
TARGET INLINE U16 words_of(U8 bytes, int odd) { return odd ? (U16)bytes >> 8 : (U16)bytes & 255; }
TARGET INLINE U8 bytes_of(const U16 words[2]) { return (U8)(words[0] | words[1] << 8); }

/* GCC would make several shifts and sums of a product with a constant that it can see. */
TARGET INLINE U16 times(U16 words, uint16_t constant) {
    U16 factors = (U16){0} + constant;
#ifdef __x86_64__
    __asm__("" : "+x"(factors));
#endif
    return words * factors;
}

/* `mask` is the result of a comparison. */
TARGET INLINE U8 choose(I8 mask, U8 yes, U8 no) { return no ^ ((yes ^ no) & (U8)mask); }
TARGET INLINE F32 choose_floats(I32 mask, F32 yes, F32 no) { return (F32)choose((I8)mask, (U8)yes, (U8)no); }

#ifdef USE_AVX2
TARGET INLINE U8 least(U8 a, U8 b) { return (U8)_mm256_min_epu8((__m256i)a, (__m256i)b); }
TARGET INLINE U8 most(U8 a, U8 b) { return (U8)_mm256_max_epu8((__m256i)a, (__m256i)b); }
TARGET INLINE F32 least_floats(F32 a, F32 b) { return _mm256_min_ps(a, b); }
TARGET INLINE F32 most_floats(F32 a, F32 b) { return _mm256_max_ps(a, b); }
TARGET INLINE U16 high_product(U16 a, U16 b) { return (U16)_mm256_mulhi_epu16((__m256i)a, (__m256i)b); }
TARGET INLINE F32 fused(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

TARGET INLINE void widen(const uint8_t *bytes, I32 values[4]) {
    UNROLLED for (int i = 0; i < 4; i++) values[i] = (I32)widen8(bytes + i * LANES);
}

TARGET INLINE U8 narrow(const F32 values[4]) {
    __m256i low = _mm256_packs_epi32(_mm256_cvttps_epi32(values[0]), _mm256_cvttps_epi32(values[1]));
    __m256i high = _mm256_packs_epi32(_mm256_cvttps_epi32(values[2]), _mm256_cvttps_epi32(values[3]));
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    return (U8)_mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), order);
}
#else
TARGET INLINE U8 least(U8 a, U8 b) { return choose(a < b, a, b); }
TARGET INLINE U8 most(U8 a, U8 b) { return choose(a > b, a, b); }
/* These two give `b` if it is NaN. */
TARGET INLINE F32 least_floats(F32 a, F32 b) { return choose_floats(a < b, a, b); }
TARGET INLINE F32 most_floats(F32 a, F32 b) { return choose_floats(a > b, a, b); }

TARGET INLINE U16 high_product(U16 a, U16 b) {
    for (int i = 0; i < STEP / 2; i++)
        a[i] = (uint16_t)((uint32_t)a[i] * b[i] >> 16);
    return a;
}

/* a * b + c, rounded once. */
TARGET INLINE F32 fused(F32 a, F32 b, F32 c) {
    for (int i = 0; i < LANES; i++)
        c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
}

TARGET INLINE void widen(const uint8_t *bytes, I32 values[4]) {
    int32_t wide[STEP];
    for (int i = 0; i < STEP; i++)
        wide[i] = bytes[i];
    memcpy(values, wide, sizeof wide);
}

/* Cut the fractions off and clamp, with 0 for NaN. The values must be below 2^31. */
TARGET INLINE U8 narrow(const F32 values[4]) {
    int32_t whole[STEP];
    for (int i = 0; i < 4; i++) {
        I32 part = truncated(least_floats(most_floats(values[i], all(0)), all(255)));
        memcpy(whole + i * LANES, &part, STEP);
    }
    uint8_t bytes[STEP];
    for (int i = 0; i < STEP; i++)
        bytes[i] = (uint8_t)whole[i];
    return load(bytes);
}
#endif

/* `fused`, for a result that a double holds exactly. A CPU without the instruction then needs no call. */
TARGET INLINE F32 fused_short(F32 a, F32 b, F32 c) {
#if defined(__x86_64__) && !defined(USE_AVX2)
    typedef double F64 __attribute__((vector_size(2 * STEP)));
    F64 product = __builtin_convertvector(a, F64) * __builtin_convertvector(b, F64);
    return __builtin_convertvector(product + __builtin_convertvector(c, F64), F32);
#else
    return fused(a, b, c);
#endif
}

TARGET INLINE void load_floats(const uint8_t *bytes, F32 values[4]) {
    I32 wide[4];
    widen(bytes, wide);
    UNROLLED for (int i = 0; i < 4; i++) values[i] = to_floats(wide[i]);
}

/* a / b, rounded down. Floats divide words exactly, and are the only vectors that CPUs divide. */
TARGET INLINE U16 quotient(U16 a, U16 b) {
    I32 even = truncated(to_floats((I32)a & 0xFFFF) / to_floats((I32)b & 0xFFFF));
    I32 odd = truncated(to_floats((I32)((U32)a >> 16)) / to_floats((I32)((U32)b >> 16)));
    return (U16)((U32)even | (U32)odd << 16);
}
