/* What a stored JPEG says before its pixels: our index, if it has one, and the file's own header.
 *
 * Only the common kind of JPEG is accepted: 8 bits, Huffman codes, one scan, gray or YCbCr. Whatever is
 * unusual or flawed is refused, here or while decoding, and Python then hands the file to a library.
 *
 * A payload is a bare file, or:  IndexHeader | Checkpoint ... | the file, unchanged
 */
#pragma once

#include "common.h"

#define INDEX_MAGIC "\0onecopy" /* No image format begins like this. */

typedef struct {
    char magic[8];
    uint32_t file_offset; /* from the start of the payload */
    uint32_t interval;    /* Checkpoint i lies just before MCU i * interval. */
} IndexHeader;

/* All that it takes to start decoding in the middle of a scan. */
typedef struct __attribute__((packed)) {
    uint32_t bit; /* from the start of the scan's bytes, as they lie in the file */
    int16_t dc[3];
} Checkpoint;

typedef struct {
    const uint8_t *counts;  /* of the codes with 1 to 16 bits */
    const uint8_t *symbols; /* in the order of their codes */
} HuffmanSpec;

typedef struct {
    int across, down;         /* blocks in an MCU: 1 or 2 for luma, and 1 for chroma */
    const uint8_t *quantiser; /* 64 factors, in zigzag order */
    int dc_table, ac_table;   /* positions in `Jpeg.huffman` */
} Component;

enum { HUFFMAN_TABLES = 4 }; /* two for DC values, then two for AC values */

/* An MCU (minimum coded unit) is the 8x8 blocks of all components that cover one patch of the image. */
typedef struct {
    int height, width;
    int component_count;
    Component components[3];
    HuffmanSpec huffman[HUFFMAN_TABLES];
    int mcu_rows, mcu_columns;
    int restart_interval;          /* in MCUs, or 0 */
    Bytes scan;                    /* the coded blocks, and all that follows them */
    const Checkpoint *checkpoints; /* or NULL */
    int checkpoint_interval;
} Jpeg;

/* The position in a block, row by row, of each coefficient in the file's order. Zeros follow the 64. */
extern const uint8_t ZIGZAG[192];

/* Return false for anything but the common kind of JPEG. `jpeg` points into the payload. */
bool jpeg_parse(Jpeg *jpeg, Bytes payload);
