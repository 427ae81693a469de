import numpy as np
import pytest
from PIL import Image

from onecopy.transforms.imaging.forms import pixels_of, to_pil


def test_pixels_of_any_size_go_to_a_pil_image_and_back(kernels):
    draw = np.random.default_rng(0)
    for height, width in [(1, count) for count in range(1, 30)] + [(37, 53), (0, 4)]:
        pixels = draw.integers(256, size=(height + 1, width + 2, 3), dtype=np.uint8)[1:, 2:]
        image, expected = to_pil(pixels), Image.frombytes("RGB", (width, height), pixels.tobytes())
        assert image == expected and not image.readonly
        assert image.convert("RGBX").tobytes() == expected.convert("RGBX").tobytes()
        top, left = height // 3, width // 2
        assert np.array_equal(pixels_of(expected), pixels)
        part = pixels_of(expected, (top, left, height // 2, width - left))
        assert np.array_equal(part, pixels[top : top + height // 2, left:])


@pytest.mark.parametrize(("source", "target"), [(3, 3), (4, 4), (6, 4), (4, 5), (0, 4), (3, 8)])
def test_buffers_that_do_not_fit_are_refused(compiled, source, target):
    with pytest.raises(ValueError, match="3 bytes a pixel"):
        compiled.repack(bytes(source), bytearray(target))
