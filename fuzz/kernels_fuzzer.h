#pragma once

#include <stddef.h>
#include <stdint.h>

enum { SETTINGS = 19 };

extern uint64_t digest; /* of every output so far */
extern uint64_t images_decoded;

int LLVMFuzzerInitialize(int *count, char ***arguments);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
