/* Damages each file in many seeded ways, passes them to kernels.c, and prints a digest of all outputs.
 * Every compiler and CPU must print the same one.
 *
 *     mutate ROUNDS FILE...
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels_fuzzer.h"

enum { HEADER_BYTES = 700 };

static size_t below(size_t count) {
    static uint64_t state;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (size_t)(state >> 33) % count;
}

static void try_damaged(const uint8_t *file, size_t size) {
    size = below(10) ? size : SETTINGS + 1 + below(size - SETTINGS);
    uint8_t *input = memcpy(malloc(size), file, size);
    for (int i = 0; i < SETTINGS; i++)
        input[i] = (uint8_t)below(256);
    for (size_t edits = below(4); edits; edits--) {
        uint8_t *byte = input + below(below(2) && size > HEADER_BYTES ? HEADER_BYTES : size);
        size_t kind = below(4);
        *byte = (uint8_t)(kind == 0 ? 0xFF : kind == 1 ? below(256) : *byte ^ 1U << below(8));
    }
    LLVMFuzzerTestOneInput(input, size);
    free(input);
}

int main(int count, char **arguments) {
    static uint8_t file[1 << 20];
    for (int i = 2; i < count; i++) {
        FILE *stream = fopen(arguments[i], "rb");
        size_t size = stream ? fread(file, 1, sizeof file, stream) : 0;
        if (size <= SETTINGS) {
            fprintf(stderr, "cannot read %s\n", arguments[i]);
            return 2;
        }
        fclose(stream);
        for (long round = strtol(arguments[1], NULL, 10); round > 0; round--)
            try_damaged(file, size);
    }
    printf("%" PRIu64 " images decoded, digest %016" PRIx64 "\n", images_decoded, digest);
    return images_decoded ? 0 : 1;
}
