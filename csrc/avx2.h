/* Short names for the AVX2 operations that the kernels use most. */
#pragma once

#include <cpuid.h>
#include <immintrin.h>

#include "common.h"

/* Only functions with this mark use the newer instructions, so the extension loads on any x86-64. */
#define AVX2 __attribute__((target("avx2,bmi2,f16c,fma")))

static inline bool has_avx2(void) {
    unsigned a, b, features = 0, d;
    __get_cpuid(1, &a, &b, &features, &d);
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") && (features & bit_F16C) &&
           (features & bit_FMA);
}

/* The numbers in the names of loads and stores count bytes. */
AVX2 INLINE __m128i load16(const void *from) { return _mm_loadu_si128(from); }
AVX2 INLINE __m256i load32(const void *from) { return _mm256_loadu_si256(from); }
AVX2 INLINE void store16(void *to, __m128i values) { _mm_storeu_si128(to, values); }
AVX2 INLINE void store32(void *to, __m256i values) { _mm256_storeu_si256(to, values); }

AVX2 INLINE __m256i load_halves(const void *low, const void *high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load16(low)), load16(high), 1);
}

AVX2 INLINE void store_halves(void *low, void *high, __m256i values) {
    store16(low, _mm256_castsi256_si128(values));
    store16(high, _mm256_extracti128_si256(values, 1));
}

/* Eight bytes as eight int32. */
AVX2 INLINE __m256i widen8(const void *from) { return _mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }

AVX2 INLINE __m256i add16(__m256i a, __m256i b) { return _mm256_add_epi16(a, b); }
AVX2 INLINE __m256i add32(__m256i a, __m256i b) { return _mm256_add_epi32(a, b); }
AVX2 INLINE __m256i sub32(__m256i a, __m256i b) { return _mm256_sub_epi32(a, b); }
