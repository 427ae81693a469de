/* Decodes a region of a JPEG line by line, and only the blocks that the region needs.
 *
 * The pixels are those of a whole decode by libjpeg-turbo with its defaults, as Pillow uses it.
 */
#pragma once

#include "jpeg_header.h"
#include "jpeg_kernels.h"

typedef struct JpegDecoder JpegDecoder;

/* `region` lies within the image. Return NULL if the file is flawed, or memory ran out. */
JpegDecoder *jpeg_open(const JpegKernels *kernels, const Jpeg *jpeg, Region region);

/* Write the region's part of the image's line `y` as three planes, each with SLACK bytes to spare. Lines
 * are read from the top down. Return false if the file is flawed. */
bool jpeg_read_line(JpegDecoder *decoder, int y, uint8_t *planes, size_t pitch);

void jpeg_close(JpegDecoder *decoder);
