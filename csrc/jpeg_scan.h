/* Reads a JPEG's Huffman codes as blocks of coefficients, from the start or from a checkpoint. */
#pragma once

#include "jpeg_header.h"

enum { QUICK_BITS = 10 };

/* What a Huffman code means. It is followed by a value of 0 to 11 bits. */
typedef struct {
    uint8_t bits;    /* of the code and the value together; 0 if the code is longer than QUICK_BITS */
    uint8_t advance; /* how many coefficients on from the last the value belongs */
    uint16_t mask;   /* of the value's bits */
} Code;

typedef struct {
    Code quick[1 << QUICK_BITS]; /* by the next bits of the scan */
    uint32_t limits[17];         /* Sixteen bits begin with a code of at most n bits if below limits[n]. */
    int firsts[17];              /* symbols[firsts[n] + code] is the symbol of a code of n bits. */
    const uint8_t *symbols;
    bool is_dc;
} HuffmanTable;

typedef struct {
    const uint8_t *next; /* the first byte that is not wholly in `bits` */
    uint64_t bits;       /* the next one is the highest */
    unsigned count;
} BitReader;

/* In the file, a zero is stuffed behind each 0xFF byte of the codes. A stretch of codes is first copied
 * without those zeros, so that the inner loop need not look for them. It ends at a marker, or at `limit`. */
typedef struct {
    const Jpeg *jpeg;
    HuffmanTable tables[HUFFMAN_TABLES];
    uint8_t *stretch;
    size_t stretch_size;
    size_t end, limit; /* offsets in the scan: of the stretch's end, and past the last byte needed */
    size_t counted, counted_offset; /* a byte of the stretch, and its offset in the scan */
    BitReader reader;
    int mcu; /* the next one, counted row by row */
    int until_restart;
    int16_t dc[3]; /* Each block's first coefficient is coded as a difference from the one before. */
} Scan;

/* Where the blocks of a run of MCUs go: for each component, rows of blocks of 64 zeros. */
typedef struct {
    int16_t *blocks[3];
    size_t row_size[3]; /* in coefficients */
} Coefficients;

/* Return false if memory ran out. Call scan_close either way. */
bool scan_open(Scan *scan, const Jpeg *jpeg);
void scan_close(Scan *scan);

/* The others return false if the file is flawed. */

/* Start at MCU `first` or, for want of a checkpoint, before it. MCUs from `stop` on will not be read. */
bool scan_seek(Scan *scan, int first, int stop);
bool scan_skip(Scan *scan, int count);
bool scan_read(Scan *scan, int count, const Coefficients *coefficients, bool use_avx2);
/* Describe the state before the next MCU. */
bool scan_checkpoint(Scan *scan, Checkpoint *checkpoint);
/* After the last MCU: is the file at its end? */
bool scan_is_finished(const Scan *scan);
