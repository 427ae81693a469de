#include "jpeg_index.h"

#include <string.h>

#include "jpeg_scan.h"

enum { SCAN_BYTES_PER_INDEX_BYTE = 13 }; /* So an index adds less than 8% to its file. */

/* Return the fewest MCUs between checkpoints that the room allows, or 0. */
static int choose_interval(const Jpeg *jpeg) {
    int mcus = jpeg->mcu_rows * jpeg->mcu_columns;
    int room = (int)(jpeg->scan.size / SCAN_BYTES_PER_INDEX_BYTE) - (int)sizeof(IndexHeader);
    int checkpoints = min(room / (int)sizeof(Checkpoint), mcus);
    return checkpoints < 2 || jpeg->checkpoints ? 0 : divide_up(mcus, checkpoints);
}

size_t jpeg_index_size(const Jpeg *jpeg) {
    int interval = choose_interval(jpeg), mcus = jpeg->mcu_rows * jpeg->mcu_columns;
    return interval ? sizeof(IndexHeader) + divide_up(mcus, interval) * sizeof(Checkpoint) : 0;
}

bool jpeg_write_index(const Jpeg *jpeg, uint8_t *index) {
    int interval = choose_interval(jpeg), mcus = jpeg->mcu_rows * jpeg->mcu_columns;
    if (!interval)
        return false;
    IndexHeader header = {.file_offset = (uint32_t)jpeg_index_size(jpeg), .interval = interval};
    memcpy(header.magic, INDEX_MAGIC, sizeof header.magic);
    memcpy(index, &header, sizeof header);
    Checkpoint *checkpoint = (Checkpoint *)(index + sizeof header);

    Scan scan;
    bool sound = scan_open(&scan, jpeg) && scan_seek(&scan, 0, mcus);
    while (sound && scan.mcu < mcus)
        sound = scan_checkpoint(&scan, checkpoint++) && scan_skip(&scan, min(interval, mcus - scan.mcu));
    sound = sound && scan_is_finished(&scan);
    scan_close(&scan);
    return sound;
}
