#include "jpeg_scan.h"

#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#include "avx2.h"
#else
#define AVX2
#endif

enum { FIRST_RESTART = 0xD0, END_OF_IMAGE = 0xD9 };

/* Values of `Code.advance` that leave the block, so that the inner loop needs one test for all its ends. */
enum { INVALID = 64, END_OF_BLOCK = 128 };

/* The end of a stretch is checked once for each MCU: at most 6 blocks of 64 codes of 27 bits. */
enum { OVERRUN_BYTES = 6 * 64 * 27 / 8 + 16 };

static Code code_of(int symbol, int length, bool is_dc) {
    int size = is_dc ? symbol : symbol & 15, zeros = symbol >> 4;
    if (size > 11)
        return (Code){.bits = 1, .advance = INVALID};
    int advance = is_dc ? 0 : size || zeros == 15 ? zeros + 1 : END_OF_BLOCK;
    return (Code){(uint8_t)(length + size), (uint8_t)advance, (uint16_t)((1 << size) - 1)};
}

/* jpeg_parse has checked that the codes fit their lengths. */
static bool build_table(HuffmanTable *table, HuffmanSpec spec, bool is_dc) {
    int code = 0, position = 0, filled = 0;
    for (int length = 1; length <= 16; length++, code *= 2) {
        table->firsts[length] = position - code;
        for (int i = 0; i < spec.counts[length - 1]; i++, code++, position++) {
            if (is_dc && spec.symbols[position] > 15) /* libjpeg refuses it, even if it is never used. */
                return false;
            if (length > QUICK_BITS)
                continue;
            Code meaning = code_of(spec.symbols[position], length, is_dc);
            for (int stop = filled + (1 << (QUICK_BITS - length)); filled < stop; filled++)
                memcpy(&table->quick[filled], &meaning, sizeof meaning);
        }
        table->limits[length] = (uint32_t)code << (16 - length);
    }
    memset(table->quick + filled, 0, ((1 << QUICK_BITS) - filled) * sizeof(Code));
    table->symbols = spec.symbols;
    table->is_dc = is_dc;
    return true;
}

bool scan_open(Scan *scan, const Jpeg *jpeg) {
    scan->jpeg = jpeg;
    scan->stretch = malloc(jpeg->scan.size + OVERRUN_BYTES);
    for (int i = 0; i < HUFFMAN_TABLES; i++)
        if (jpeg->huffman[i].counts && !build_table(&scan->tables[i], jpeg->huffman[i], i < 2))
            return false;
    return scan->stretch != NULL;
}

void scan_close(Scan *scan) { free(scan->stretch); }

/* Top up to at least 56 bits, which is enough for two codes with their values. */
INLINE void refill(BitReader *reader) {
    uint64_t word;
    memcpy(&word, reader->next, sizeof word);
    reader->bits |= __builtin_bswap64(word) >> reader->count;
    reader->next += (63 - reader->count) / 8;
    reader->count |= 56;
}

INLINE void drop(BitReader *reader, unsigned count) {
    reader->bits <<= count;
    reader->count -= count;
}

static size_t bits_read(const Scan *scan) {
    return (scan->reader.next - scan->stretch) * 8 - scan->reader.count;
}

/* `offset` is at most the size of the scan. */
static void load_stretch(Scan *scan, size_t offset, unsigned bit) {
    const uint8_t *start = scan->jpeg->scan.data, *from = start + offset, *limit = start + scan->limit;
    uint8_t *to = scan->stretch;
    while (from < limit) {
        const uint8_t *found = memchr(from, 0xFF, limit - from);
        size_t count = (found ? found : limit) - from;
        memcpy(to, from, count);
        to += count;
        from += count;
        if (limit - from < 2 || from[1] != 0)
            break;
        *to++ = 0xFF;
        from += 2;
    }
    memset(to, 0, OVERRUN_BYTES);
    scan->stretch_size = to - scan->stretch;
    scan->end = from - start;
    scan->counted = 0;
    scan->counted_offset = offset;
    scan->reader = (BitReader){.next = scan->stretch};
    refill(&scan->reader);
    drop(&scan->reader, bit);
}

static bool is_at_marker(const Scan *scan, int marker) {
    Bytes bytes = scan->jpeg->scan;
    return (bits_read(scan) + 7) / 8 == scan->stretch_size && scan->end + 2 <= bytes.size &&
           bytes.data[scan->end] == 0xFF && bytes.data[scan->end + 1] == marker;
}

bool scan_is_finished(const Scan *scan) { return is_at_marker(scan, END_OF_IMAGE); }

/* Pass a restart marker. They are numbered from 0 to 7, over and over. */
static bool restart(Scan *scan) {
    int interval = scan->jpeg->restart_interval;
    if (!is_at_marker(scan, FIRST_RESTART + (scan->mcu / interval - 1) % 8))
        return false;
    load_stretch(scan, scan->end + 2, 0);
    memset(scan->dc, 0, sizeof scan->dc);
    scan->until_restart = interval;
    return true;
}

bool scan_seek(Scan *scan, int first, int stop) {
    const Jpeg *jpeg = scan->jpeg;
    Checkpoint start = {0};
    scan->mcu = 0;
    scan->limit = jpeg->scan.size;
    if (jpeg->checkpoints) {
        int interval = jpeg->checkpoint_interval, beyond = divide_up(stop, interval);
        start = jpeg->checkpoints[first / interval];
        scan->mcu = first / interval * interval;
        if (beyond * interval <
            jpeg->mcu_rows * jpeg->mcu_columns) /* with its first byte, and its stuffing */
            scan->limit = min((int)(jpeg->checkpoints[beyond].bit / 8 + 2), (int)scan->limit);
    }
    if (start.bit / 8 > scan->limit)
        return false;
    load_stretch(scan, start.bit / 8, start.bit % 8);
    for (int c = 0; c < 3; c++)
        scan->dc[c] = start.dc[c];
    int interval = jpeg->restart_interval;
    scan->until_restart = interval ? interval - scan->mcu % interval : INT32_MAX;
    return true;
}

bool scan_checkpoint(Scan *scan, Checkpoint *checkpoint) {
    if (!scan->until_restart && !restart(scan))
        return false;
    size_t bits = bits_read(scan), offset = scan->counted_offset;
    for (size_t i = scan->counted; i < bits / 8; i++)
        offset += scan->stretch[i] == 0xFF ? 2 : 1;
    scan->counted = bits / 8;
    scan->counted_offset = offset;
    *checkpoint = (Checkpoint){(uint32_t)(offset * 8 + bits % 8), {scan->dc[0], scan->dc[1], scan->dc[2]}};
    return true;
}

static Code long_code(const HuffmanTable *table, uint64_t bits) {
    uint32_t next = (uint32_t)(bits >> 48);
    int length = QUICK_BITS + 1;
    for (int shorter = QUICK_BITS + 1; shorter <= 16; shorter++)
        length += next >= table->limits[shorter];
    if (length > 16)
        return (Code){.bits = 1, .advance = INVALID};
    return code_of(table->symbols[table->firsts[length] + (int)(next >> (16 - length))], length,
                   table->is_dc);
}

/* Read one code, move `position` on, and return the value. It has no branch that is hard to predict. */
INLINE int read_value(BitReader *reader, const HuffmanTable *table, size_t *position) {
    const Code *quick = &table->quick[reader->bits >> (64 - QUICK_BITS)];
    unsigned bits = quick->bits, advance = quick->advance;
    int mask = quick->mask;
    if (UNLIKELY(!bits)) {
        Code code = long_code(table, reader->bits);
        bits = code.bits;
        advance = code.advance;
        mask = code.mask;
    }
    int value = (int)(reader->bits >> (-bits & 63)) & mask;
    drop(reader, bits);
    *position += advance;
    return value - (mask & ((2 * value - mask) >> 31)); /* A leading zero marks a negative value. */
}

/* With `block` NULL, the compiler leaves out the work on the values. */
INLINE bool read_block(BitReader *reader, const HuffmanTable *dc_table, const HuffmanTable *ac_table,
                       int16_t *dc, int16_t *block) {
    size_t position = 0;
    refill(reader);
    *dc = (int16_t)(*dc + read_value(reader, dc_table, &position));
    if (UNLIKELY(position))
        return false;
    while (true) {
        int value = read_value(reader, ac_table, &position);
        if (block)
            block[ZIGZAG[position]] = (int16_t)value;
        if (position >= 63)
            break;
        refill(reader);
        value = read_value(reader, ac_table, &position);
        if (block)
            block[ZIGZAG[position]] = (int16_t)value;
        if (position >= 63)
            break;
    }
    if (block)
        block[0] = *dc; /* Last, since a position past the block has written here. */
    return position - INVALID >= END_OF_BLOCK - INVALID;
}

INLINE bool read_mcus(Scan *scan, int count, const Coefficients *coefficients, bool keep) {
    const Jpeg *jpeg = scan->jpeg;
    /* The blocks of an MCU, in the file's order. */
    struct {
        const HuffmanTable *dc_table, *ac_table;
        int16_t *dc, *block;
        size_t step;
    } parts[6];
    int part_count = 0;
    for (int c = 0; c < jpeg->component_count; c++) {
        const Component *component = &jpeg->components[c];
        for (size_t y = 0; y < (size_t)component->down; y++)
            for (size_t x = 0; x < (size_t)component->across; x++, part_count++) {
                parts[part_count].dc_table = &scan->tables[component->dc_table];
                parts[part_count].ac_table = &scan->tables[component->ac_table];
                parts[part_count].dc = &scan->dc[c];
                parts[part_count].block =
                    keep ? coefficients->blocks[c] + y * coefficients->row_size[c] + 64 * x : NULL;
                parts[part_count].step = 64 * (size_t)component->across;
            }
    }
    for (int i = 0; i < count; i++, scan->mcu++, scan->until_restart--) {
        if (UNLIKELY(!scan->until_restart) && !restart(scan))
            return false;
        BitReader reader = scan->reader; /* A local copy stays in registers. */
        for (int p = 0; p < part_count; p++) {
            int16_t *block = keep ? parts[p].block + i * parts[p].step : NULL;
            if (keep && !block)
                __builtin_unreachable();
            if (UNLIKELY(!read_block(&reader, parts[p].dc_table, parts[p].ac_table, parts[p].dc, block)))
                return false;
        }
        scan->reader = reader;
        if (UNLIKELY(bits_read(scan) > scan->stretch_size * 8))
            return false;
    }
    return true;
}

bool scan_skip(Scan *scan, int count) { return count <= 0 || read_mcus(scan, count, NULL, false); }

/* The same code, with the quicker shifts that CPUs with AVX2 have. */
AVX2 static bool read_mcus_avx2(Scan *scan, int count, const Coefficients *coefficients) {
    return read_mcus(scan, count, coefficients, true);
}

bool scan_read(Scan *scan, int count, const Coefficients *coefficients, bool use_avx2) {
    return use_avx2 ? read_mcus_avx2(scan, count, coefficients) : read_mcus(scan, count, coefficients, true);
}
