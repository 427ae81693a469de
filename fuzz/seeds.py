"""Write the inputs that kernels.c starts from: every kind of JPEG that it decodes, with and without an index.

python fuzz/seeds.py FOLDER
"""

import itertools
import sys
from pathlib import Path

import cv2
import numpy as np

from onecopy.transforms.imaging.jpeg import indexed

SETTINGS = 19  # as in kernels_fuzzer.h

folder, random = Path(sys.argv[1]), np.random.default_rng(0)
folder.mkdir(parents=True, exist_ok=True)
kinds = itertools.product(("444", "422", "420", "440", "gray"), (0, 3), (30, 97))
for number, (sampling, restarts, quality) in enumerate(kinds):
    coarse = random.integers(0, 256, (9, 9, 1 if sampling == "gray" else 3), np.uint8)
    pixels = cv2.resize(coarse, random.integers(9, 100, 2).tolist(), interpolation=cv2.INTER_NEAREST)
    options = {
        cv2.IMWRITE_JPEG_QUALITY: quality,
        cv2.IMWRITE_JPEG_RST_INTERVAL: restarts,
        cv2.IMWRITE_JPEG_OPTIMIZE: number % 3 // 2,
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR: getattr(
            cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling.replace('gray', '444')}"
        ),
    }
    file = cv2.imencode(".jpg", pixels, list(itertools.chain(*options.items())))[1].tobytes()
    (folder / f"{number:02}-bare").write_bytes(random.bytes(SETTINGS) + file)
    (folder / f"{number:02}-indexed").write_bytes(random.bytes(SETTINGS) + b"".join(indexed(file)))
