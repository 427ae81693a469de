/* Small helpers that every file uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Only little-endian CPUs are supported. Elsewhere onecopy works without its extension."
#endif

/* For a function that is compiled anew in each caller, with the caller's constants and instruction set. */
#define INLINE static inline __attribute__((always_inline))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

enum { MAX_SIDE = 1 << 24 }; /* in pixels; it keeps every position within an int */
enum { CACHE_LINE = 64 };
enum { SLACK = 32 }; /* the spare elements behind a line in a scratch buffer, for a kernel's last vector */

typedef struct {
    const uint8_t *data;
    size_t size;
} Bytes;

/* A rectangle of pixels. `bottom` and `right` lie just outside it. */
typedef struct {
    int top, left, bottom, right;
} Region;

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int clamp(int value, int low, int high) { return min(max(value, low), high); }
INLINE int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }
INLINE int round_up(int value, int step) { return divide_up(value, step) * step; }
INLINE uint8_t to_byte(int16_t value) { return (uint8_t)(value < 0 ? 0 : value > 255 ? 255 : value); }

/* Memory that starts on a cache line, so that no vector straddles two. Release it with free. */
static inline void *allocate_zeroed(size_t size) {
    void *memory;
    return posix_memalign(&memory, CACHE_LINE, size) == 0 ? memset(memory, 0, size) : NULL;
}
