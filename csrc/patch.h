/* Erasing a box of a finished image, with floats that no byte stands for. */
#pragma once

#include "render.h"

enum { QUANTILES = 1 << 16 }; /* of the normal distribution, as float32. Noise is drawn from them. */

/* `slot` must lie within the batch. A batch of bytes is left as it is, since its floats are made later. */
Outcome write_patch(const Edit *edit, Bytes quantiles, const Batch *batch, int64_t slot);
