#include "jpeg_header.h"

#include <string.h>

/* clang-format off */
const uint8_t ZIGZAG[192] = {
     0,  1,  8, 16,  9,  2,  3, 10, 17, 24, 32, 25, 18, 11,  4,  5,
    12, 19, 26, 33, 40, 48, 41, 34, 27, 20, 13,  6,  7, 14, 21, 28,
    35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23, 30, 37, 44, 51,
    58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
};
/* clang-format on */

enum {
    BASELINE_FRAME = 0xC0,
    EXTENDED_FRAME = 0xC1,
    HUFFMAN = 0xC4,
    START_OF_SCAN = 0xDA,
    QUANTISERS = 0xDB,
    RESTART_INTERVAL = 0xDD,
    FIRST_APPLICATION = 0xE0,
    ADOBE = 0xEE,
    LAST_APPLICATION = 0xEF,
    COMMENT = 0xFE,
};

enum {
    MAX_JPEG_SIDE = 65500,
    MAX_PAYLOAD_BYTES = 1 << 28
}; /* libjpeg's; and one that keeps bits in an int */

/* What the segments say that is of use only once all are read. */
typedef struct {
    const uint8_t *frame_components; /* 3 bytes each: name, sampling, quantiser */
    const uint8_t *quantisers[4];
    bool is_jfif, is_adobe, adobe_says_ycbcr;
} Segments;

static int read_short(const uint8_t *bytes) { return bytes[0] << 8 | bytes[1]; }

static Bytes after(Bytes bytes, size_t count) { return (Bytes){bytes.data + count, bytes.size - count}; }

static bool starts_with(Bytes bytes, const char *prefix, size_t count) {
    return bytes.size >= count && memcmp(bytes.data, prefix, count) == 0;
}

static bool parse_frame(Jpeg *jpeg, Segments *seen, Bytes body) {
    if (seen->frame_components || body.size < 6 || body.data[0] != 8)
        return false;
    jpeg->height = read_short(body.data + 1);
    jpeg->width = read_short(body.data + 3);
    jpeg->component_count = body.data[5];
    seen->frame_components = body.data + 6;
    return (jpeg->component_count == 1 || jpeg->component_count == 3) &&
           body.size == 6 + 3 * (size_t)jpeg->component_count && min(jpeg->height, jpeg->width) > 0 &&
           max(jpeg->height, jpeg->width) <= MAX_JPEG_SIDE;
}

static bool parse_quantisers(Segments *seen, Bytes body) {
    for (; body.size; body = after(body, 65)) {
        if (body.size < 65 || body.data[0] > 3) /* Higher numbers stand for 16-bit factors. */
            return false;
        seen->quantisers[body.data[0]] = body.data + 1;
    }
    return true;
}

static bool parse_huffman(Jpeg *jpeg, Bytes body) {
    while (body.size) {
        if (body.size < 17 || (body.data[0] & ~0x11))
            return false;
        size_t symbols = 0, codes = 0; /* `codes` counts in units of the longest possible code. */
        for (int length = 1; length <= 16; length++) {
            symbols += body.data[length];
            codes += (size_t)body.data[length] << (16 - length);
        }
        if (symbols > 256 || codes >= 1 << 16 || body.size < 17 + symbols)
            return false;
        jpeg->huffman[(body.data[0] >> 4) * 2 + (body.data[0] & 1)] =
            (HuffmanSpec){body.data + 1, body.data + 17};
        body = after(body, 17 + symbols);
    }
    return true;
}

static bool parse_segment(Jpeg *jpeg, Segments *seen, int marker, Bytes body) {
    switch (marker) {
    case BASELINE_FRAME:
    case EXTENDED_FRAME:
        return parse_frame(jpeg, seen, body);
    case QUANTISERS:
        return parse_quantisers(seen, body);
    case HUFFMAN:
        return parse_huffman(jpeg, body);
    case RESTART_INTERVAL:
        jpeg->restart_interval = body.size == 2 ? read_short(body.data) : 0;
        return body.size == 2;
    case FIRST_APPLICATION:
        seen->is_jfif |= body.size >= 14 && starts_with(body, "JFIF", 5);
        return true;
    case ADOBE:
        if (body.size >= 12 && starts_with(body, "Adobe", 5)) {
            seen->is_adobe = true;
            seen->adobe_says_ycbcr = body.data[11] == 1;
        }
        return true;
    default:
        return (FIRST_APPLICATION <= marker && marker <= LAST_APPLICATION) || marker == COMMENT;
    }
}

/* `in_frame` and `in_scan` are what the two headers say about component `c`. */
static bool parse_component(Jpeg *jpeg, const Segments *seen, int c, const uint8_t *in_frame,
                            const uint8_t *in_scan) {
    int across = in_frame[1] >> 4, down = in_frame[1] & 15, most = c == 0 ? 2 : 1;
    if (in_frame[0] != in_scan[0] || in_frame[2] > 3 || (in_scan[1] & ~0x11) || min(across, down) < 1 ||
        max(across, down) > most)
        return false;
    Component *component = &jpeg->components[c];
    *component =
        (Component){across, down, seen->quantisers[in_frame[2]], in_scan[1] >> 4, 2 + (in_scan[1] & 1)};
    if (jpeg->component_count == 1) /* A lone component is coded block by block, whatever it says. */
        component->across = component->down = 1;
    return component->quantiser && jpeg->huffman[component->dc_table].counts &&
           jpeg->huffman[component->ac_table].counts;
}

static bool is_ycbcr(const Segments *seen) {
    const uint8_t *names = seen->frame_components;
    if (names[0] == names[3] || names[0] == names[6] || names[3] == names[6])
        return false;
    if (seen->is_jfif)
        return true;
    return seen->is_adobe ? seen->adobe_says_ycbcr : names[0] == 1 && names[3] == 2 && names[6] == 3;
}

static bool parse_scan_header(Jpeg *jpeg, const Segments *seen, Bytes body) {
    size_t count = jpeg->component_count;
    if (!count || !seen->frame_components || body.size != 4 + 2 * count || body.data[0] != count)
        return false;
    if (!starts_with(after(body, 1 + 2 * count), "\0\x3F\0",
                     3)) /* all 64 coefficients, with all their bits */
        return false;
    for (size_t c = 0; c < count; c++)
        if (!parse_component(jpeg, seen, (int)c, seen->frame_components + 3 * c, body.data + 1 + 2 * c))
            return false;
    const Component *luma = &jpeg->components[0];
    jpeg->mcu_rows = divide_up(jpeg->height, 8 * luma->down);
    jpeg->mcu_columns = divide_up(jpeg->width, 8 * luma->across);
    /* libjpeg does not interpolate chroma that is only two samples wide. */
    return count == 1 || (is_ycbcr(seen) && (luma->across == 1 || jpeg->width > 4));
}

static bool parse_file(Jpeg *jpeg, Bytes file) {
    Segments seen = {0};
    if (!starts_with(file, "\xFF\xD8", 2))
        return false;
    for (Bytes rest = after(file, 2); rest.size >= 4 && rest.data[0] == 0xFF;) {
        size_t length = read_short(rest.data + 2);
        if (length < 2 || length > rest.size - 2)
            return false;
        int marker = rest.data[1];
        Bytes body = {rest.data + 4, length - 2};
        rest = after(rest, 2 + length);
        if (marker == START_OF_SCAN) {
            jpeg->scan = rest;
            return parse_scan_header(jpeg, &seen, body);
        }
        if (!parse_segment(jpeg, &seen, marker, body))
            return false;
    }
    return false;
}

bool jpeg_parse(Jpeg *jpeg, Bytes payload) {
    IndexHeader header;
    *jpeg = (Jpeg){0};
    if (payload.size < sizeof header || payload.size > MAX_PAYLOAD_BYTES)
        return false;
    if (!starts_with(payload, INDEX_MAGIC, sizeof header.magic))
        return parse_file(jpeg, payload);

    memcpy(&header, payload.data, sizeof header);
    if (header.file_offset > payload.size || !parse_file(jpeg, after(payload, header.file_offset)))
        return false;
    int mcus = jpeg->mcu_rows * jpeg->mcu_columns;
    if (header.interval < 1 || header.interval > (uint32_t)mcus)
        return false;
    jpeg->checkpoints = (const Checkpoint *)(payload.data + sizeof header);
    jpeg->checkpoint_interval = (int)header.interval;
    return header.file_offset ==
           sizeof header + divide_up(mcus, jpeg->checkpoint_interval) * sizeof(Checkpoint);
}
