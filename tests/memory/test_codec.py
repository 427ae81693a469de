"""A sample comes back from its bytes equal, of the same types, and the caller's own."""

import io
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import support
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from torchvision import tv_tensors

from onecopy.memory import codec

Pair = namedtuple("Pair", "image label")
TORCH_DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.float8_e4m3fn),
]


def payload_of(sample):
    return codec.join(codec.encode(sample))


def round_trip(sample):
    back = codec.decode(payload_of(sample))
    assert type(back) is type(sample) or isinstance(sample, Image.Image)
    return back


plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()


@given(
    st.recursive(plain, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner))
)
def test_plain_values(sample):
    assert repr(round_trip(sample)) == repr(sample)


@given(
    arrays.arrays(
        arrays.nested_dtypes(max_leaves=3) | arrays.unicode_string_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=4),
    ),
    st.data(),
)
def test_arrays_of_any_dtype_shape_and_strides(whole, data):
    view = whole[data.draw(st.tuples(*map(st.slices, whole.shape), st.just(...)))].T
    _, back = round_trip((np.zeros(3, np.uint8), view))
    assert (back.dtype, back.shape, back.tobytes()) == (view.dtype, view.shape, view.tobytes())
    assert back.flags.writeable and back.flags.aligned and not np.shares_memory(back, whole)


@pytest.mark.parametrize(
    "array",
    [
        np.array([{"a": 1}, None]),
        np.ma.array([1, 2], mask=[0, 1]),
        np.rec.array([(1, 2.0)], names="a,b"),
        np.frombuffer(b"read only", np.uint8),
        np.broadcast_to(np.arange(2), (3, 2)),
    ],
)
def test_unusual_arrays_come_back_writable(array):
    back = round_trip(array)
    assert back.tolist() == array.tolist() and back.flags.writeable


@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_tensors_of_any_dtype_shape_and_strides(dtype):
    whole = torch.arange(24).reshape(2, 3, 4).to(dtype)
    for view in whole, whole[1, 2, 3], whole[:0], whole[:, 1:2, ::2], whole.mT, whole[0, 0, :1].expand(5):
        back = round_trip(view)
        assert (back.dtype, back.shape, back.tolist()) == (dtype, view.shape, view.tolist())


def test_lazy_sparse_and_learnable_tensors():
    number = torch.tensor([1 + 2j])
    assert round_trip(number.conj()).tolist() == [1 - 2j]
    assert round_trip(number.conj().imag).tolist() == [-2]
    assert torch.equal(round_trip(torch.eye(3).to_sparse()).to_dense(), torch.eye(3))
    assert round_trip(torch.ones(2, requires_grad=True)).requires_grad
    assert round_trip(torch.nn.Parameter(torch.ones(2))).requires_grad


@pytest.mark.parametrize("whole", [np.zeros((1000, 100)), torch.zeros(1000, 100)], ids=["array", "tensor"])
def test_a_view_stores_only_its_own_elements(whole):
    assert len(payload_of(whole[3])) < 1200


def test_tv_tensors_keep_their_metadata():
    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(20, 30))
    back = round_trip(boxes)
    assert (back.format, back.canvas_size, back.tolist()) == (boxes.format, (20, 30), [[1, 2, 3, 4]])
    for kind in tv_tensors.Image, tv_tensors.Mask:
        assert torch.equal(round_trip(kind(torch.ones(1, 2, 2))), torch.ones(1, 2, 2))


@pytest.mark.parametrize("size", [(13, 5), (0, 0)])
@pytest.mark.parametrize("mode", Image.MODES)
def test_images_of_every_mode(mode, size):
    image = Image.frombytes(mode, size, np.random.default_rng(0).bytes(400))
    back = round_trip(image)
    assert (back.mode, back.size, back.tobytes()) == (mode, size, image.tobytes())


def reopened(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return Image.open(file)


@pytest.mark.parametrize(
    "make",
    [
        lambda image: image.quantize(7),
        lambda image: image.convert("RGBA").quantize(7),
        lambda image: image.quantize(7).convert("PA"),
        lambda image: reopened(image.quantize(7), "PNG", transparency=b"\x00\x80"),
        lambda image: reopened(image.quantize(7), "GIF", transparency=2),
        lambda image: reopened(image.convert("L"), "GIF"),
        lambda image: reopened(image.quantize(7), "BMP"),
        lambda image: reopened(image, "JPEG", dpi=(300, 300), comment=b"note"),
        lambda image: reopened(image, "TIFF", dpi=(300, 300)),
    ],
)
def test_palettes_and_info_survive(make):
    image = make(support.photo(0))
    back = round_trip(image)
    assert (back.mode, back.info, back.getpalette(None)) == (image.mode, image.info, image.getpalette(None))
    assert back.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()


def test_aliases_stay_aliases_and_are_stored_once():
    values = [np.zeros(1000, np.uint8), torch.zeros(1000, dtype=torch.uint8), Image.new("L", (100, 10))]
    sample = Pair(values, OrderedDict(enumerate(values)))
    back = round_trip(sample)
    assert all(first is second for first, second in zip(back.image, back.label.values(), strict=True))
    assert len(payload_of(sample)) < 4000


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_only_a_leading_image_is_left_as_pixels(mode):
    image = support.photo(0).convert(mode)
    payload = payload_of((image, image.copy(), np.arange(3)))
    pixels, second, array = codec.decode_to_pixels(payload)
    assert np.shares_memory(pixels.array, payload) and np.array_equal(pixels.array.squeeze(), image)
    assert second == image and type(array) is np.ndarray


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("frame", [0, 1])
def test_an_image_keeps_its_frames_and_its_place_among_them(kind, is_loaded, frame, tmp_path):
    support.photo(0).save(tmp_path / "a", kind, save_all=True, append_images=[*map(support.photo, (1, 2))])
    image, expected = Image.open(tmp_path / "a"), Image.open(tmp_path / "a")
    image.seek(frame)
    if is_loaded:
        image.load()
    back = round_trip(image)
    assert (back.n_frames, back.tell()) == (3, frame)
    for number in range(frame, 3):
        for each in back, image, expected:
            each.seek(number)
        assert back.tobytes() == image.tobytes() == expected.tobytes()


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
def test_an_edited_frame_is_stored_as_it_is_now(kind):
    image = reopened(support.photo(0), kind, save_all=True, append_images=[support.photo(1)])
    image.paste(0, (0, 0, 30, 30))
    assert round_trip(image).tobytes() == image.tobytes()
