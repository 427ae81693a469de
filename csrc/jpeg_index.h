/* Builds the index that lets a decoder start anywhere in a JPEG. jpeg_header.h gives its layout. */
#pragma once

#include "jpeg_header.h"

/* Return how many bytes the index of a file will have, or 0 if the file is too small to be worth one. */
size_t jpeg_index_size(const Jpeg *jpeg);

/* Walk through all the Huffman codes. Return false if the file is flawed, or memory ran out. */
bool jpeg_write_index(const Jpeg *jpeg, uint8_t *index);
