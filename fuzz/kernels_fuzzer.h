#pragma once

#include "common.h"

enum { SETTINGS = 19 };

extern uint64_t digest; /* of every output so far */
extern uint64_t images_decoded;

void require(bool condition, const char *promise);
void add_to_digest(const uint8_t *bytes, size_t size);
void try_edits(const uint8_t *settings, Bytes bytes);
void try_recipe(Bytes bytes);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
