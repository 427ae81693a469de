"""Each reader gives its library's own result, from the cache."""

import gzip
import io
import os
import pickle
import re
import subprocess
import sys
from functools import partial

import cv2
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import soundfile
import torch
import torchvision.io
from PIL import Image
from support.pictures import scene, to_pil
from support.served import opened_in, outcomes, served
from torchvision.datasets.folder import default_loader

import onecopy
from onecopy.memory.segments.placement import Placement
from onecopy.readers import arrays, libraries
from onecopy.readers.file_cache import FileCache
from onecopy.readers.reading import Reading

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def write(path, seed=0):
    draw = np.random.default_rng(seed)
    volume = draw.integers(0, 9, (20, 30, 40)).astype(np.int16)
    if path.suffix in (".jpg", ".png", ".tif"):
        (exif := Image.Exif())[274] = 1 if path.suffix == ".tif" else 6
        to_pil(scene(draw, 60, 80)).save(path, exif=exif)
    elif path.suffix == ".npy":
        np.save(path, np.asfortranarray(volume))
    elif path.suffix == ".npz":
        np.savez_compressed(path, a=volume, b=volume[0])
    elif path.suffix in (".wav", ".flac", ".ogg"):
        soundfile.write(path, draw.uniform(-0.5, 0.5, (9000, 2)), 8000)
    else:
        image = sitk.GetImageFromArray(volume)
        image.SetSpacing((0.7, 1.1, 3))
        sitk.WriteImage(image, path)
    return path


def npz(path):
    with np.load(path) as arrays:
        return arrays.files, arrays["b"], arrays["a"]


def itk(path, *arguments):
    image = sitk.ReadImage(path, *arguments)
    notes = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    return sitk.GetArrayFromImage(image), image.GetSpacing(), image.GetDirection(), notes


def nifti(path):
    image = nibabel.load(path)
    return image.get_fdata(), image.dataobj[3:9, 2, ::2], image.affine, image.get_filename()


READS = {
    "imread a.jpg": lambda path: cv2.imread(str(path)),
    "imread a.png": lambda path: cv2.imread(str(path), flags=cv2.IMREAD_GRAYSCALE),
    "imread a.tif": lambda path: cv2.imread(str(path), cv2.IMREAD_UNCHANGED),
    "decode_image a.jpg": lambda path: torchvision.io.decode_image(path, "RGB", apply_exif_orientation=True),
    "read_image a.png": lambda path: torchvision.io.read_image(path=str(path)),
    "read_image gray.jpg": lambda path: torchvision.io.read_image(path, torchvision.io.ImageReadMode.GRAY),
    "default_loader a.jpg": lambda path: np.array(default_loader(path)),
    "open a.tif": lambda path: np.array(Image.open(path)),
    "load a.npy": np.load,
    "load a.npz": npz,
    "sound a.wav": soundfile.read,
    "sound a.ogg": partial(soundfile.read, dtype="float32"),
    "sound a.flac": lambda path: soundfile.read(path, 700, 4000),
    "itk a.nii.gz": itk,
    "itk a.mha": lambda path: itk(path, sitk.sitkFloat32),
    "nibabel a.nii.gz": nifti,
    "nibabel a.nii": lambda path: nifti(str(path)),
}


def plain(value):
    """Return all that can be seen of a result, in a form that compares."""
    if type(value) in (tuple, list):
        return [plain(item) for item in value]
    if isinstance(value, torch.Tensor):
        return type(value), value.stride(), plain(value.numpy())
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.size and value.strides, value.flags.writeable, value.tobytes()
    return value


def outcome(read, path):
    try:
        return plain(read(path))
    except Exception as error:
        return type(error), re.sub("0x[0-9a-f]+", "", str(error))


@pytest.fixture(params=READS)
def case(request, tmp_path):
    return READS[request.param], write(tmp_path / request.param.split()[1])


@pytest.mark.parametrize("samples", [1, 10**12], ids=["with room", "without room"])
def test_the_second_read_opens_no_file(files, case, samples):
    read, path = case
    expected = plain(read(path))
    with served(files, samples) as first:
        result = read(path)
        assert plain(result) == expected
    for _ in range(2):
        with opened_in(path.parent) as names, served(files, samples) as later:
            result = read(path)
            assert plain(result) == expected
            first_array = result[0] if type(result) is tuple else result
            first_array[0] = 1  # It is the caller's own.
        assert names == []
    assert outcomes(first, "stored") == [1]
    assert outcomes(later, "stored", "unstored") == [0, 0]
    assert files.count() == 1


def test_a_file_that_is_rewritten_cut_or_deleted_gives_what_it_would_alone(files, case):
    read, path = case

    def rewrite():
        times = path.stat()
        write(path, seed=1)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))

    for change in (int, rewrite, lambda: os.truncate(path, path.stat().st_size // 2), path.unlink):
        change()
        expected = outcome(read, path)
        for _ in range(2):
            with served(files):
                result = outcome(read, path)
            assert result == expected


def test_a_folder_that_is_moved_away_is_missed(files, tmp_path):
    (tmp_path / "a" / "b").mkdir(parents=True)
    path = write(tmp_path / "a" / "b" / "a.npy")
    with served(files):
        np.load(path)
        (tmp_path / "a").rename(tmp_path / "c")
        with pytest.raises(FileNotFoundError):
            np.load(path)


def test_a_file_has_one_entry_whatever_its_name(files, tmp_path, monkeypatch):
    path = write(tmp_path / "a.npy")
    (tmp_path / "link.npy").symlink_to(path)
    monkeypatch.chdir(tmp_path)
    with served(files) as reading:
        for each in path, "a.npy", "./link.npy", os.fsencode(path):
            np.load(each)
    assert outcomes(reading, "stored", "hit") == [1, 3]


def test_calls_with_other_arguments_leave_the_file_in_place_of_a_result(files, tmp_path):
    path = str(write(tmp_path / "a.jpg"))
    all_flags = [cv2.IMREAD_COLOR, cv2.IMREAD_GRAYSCALE, cv2.IMREAD_UNCHANGED, cv2.IMREAD_REDUCED_COLOR_2]
    expected = [plain(cv2.imread(path, flags)) for flags in all_flags]
    for _ in range(2):
        with served(files) as reading:
            assert [plain(cv2.imread(path, flags)) for flags in all_flags] == expected
    assert outcomes(reading, "hit") == [4]
    assert files.count() == 1
    assert files.nbytes < os.path.getsize(path) + 128


@pytest.mark.parametrize(
    ("file", "decode"),
    [
        ("a.jpg", lambda data: cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)),
        ("a.png", lambda data: torchvision.io.decode_image(torch.tensor(list(data), dtype=torch.uint8))),
        ("a.flac", lambda data: soundfile.read(io.BytesIO(data))),
    ],
)
def test_bytes_count_by_their_content(files, tmp_path, file, decode):
    contents = [write(tmp_path / file, seed).read_bytes() for seed in (0, 1)] * 2
    expected = [plain(decode(data)) for data in contents]
    with served(files) as reading:
        assert [plain(decode(data)) for data in contents] == expected
    assert outcomes(reading, "stored", "hit") == [2, 2]


def test_inputs_that_the_dataset_may_have_made_are_stored_only_if_they_come_again(files, tmp_path):
    data = np.fromfile(write(tmp_path / "a.jpg"), np.uint8)
    with served(files) as reading:
        cv2.imdecode(cv2.imencode(".jpg", np.zeros((9, 9), np.uint8))[1], 1)
        assert files.count() == 0
        reading.is_first_epoch = False
        while (path := write(tmp_path / "new.npy")).stat().st_ctime_ns < reading._began_ns:
            pass  # Files' times move on only every few milliseconds.
        for expected in [0, 0], [2, 0], [2, 2]:
            cv2.imdecode(data, 1)
            np.load(path)
            assert outcomes(reading, "stored", "hit") == expected


def test_a_series_counts_by_all_its_files_and_a_header_with_data_beside_it_is_not_stored(files, tmp_path):
    slices, header = (
        [str(write(tmp_path / f"{number}.png", number)) for number in range(3)],
        tmp_path / "a.mhd",
    )
    write(header)
    for change in (
        int,
        int,
        lambda: write(tmp_path / "2.png", 7),
        lambda: (tmp_path / "a.raw").write_bytes(bytes(48000)),
    ):
        change()
        expected = plain([itk(slices), itk(header)])
        with served(files):
            assert plain([itk(slices), itk(header)]) == expected
    assert files.count() == 1


def test_what_numpy_maps_or_unpickles_stays_its_own(files, tmp_path):
    path = write(tmp_path / "a.npy")
    np.save(tmp_path / "objects.npy", np.array([{"a": 1}]))
    for _ in range(2):
        with served(files):
            assert type(np.load(path, "r")) is np.memmap
            assert np.load(tmp_path / "objects.npy", allow_pickle=True)[0] == {"a": 1}
            with pytest.raises(ValueError, match="allow_pickle"):
                np.load(tmp_path / "objects.npy")


@pytest.mark.parametrize("loss", ["dropped", "closed"])
def test_an_open_file_goes_on_from_the_storage_when_its_record_is_lost(files, tmp_path, loss):
    path = write(tmp_path / "a.npz")
    with served(files):
        expected, stored = np.load(path)["a"], np.load(path)
    files.close() if loss == "closed" else files.store.log.give_back(lambda: 1 << 30)
    with opened_in(tmp_path) as names:
        assert np.array_equal(stored["a"], expected)
    assert names == ["a.npz"]


def test_a_file_that_unpacks_to_too_much_is_unpacked_for_that_only_once(files, tmp_path, monkeypatch):
    path, unpacked = write(tmp_path / "a.nii.gz"), []
    monkeypatch.setattr("onecopy.readers.stored_file.MAX_FILE_BYTES", 20_000)
    expected, real = plain(nifti(path)), gzip.open
    monkeypatch.setattr(gzip, "open", lambda *args, **kwargs: unpacked.append(1) or real(*args, **kwargs))
    with served(files):
        assert plain(nifti(path)) == plain(nifti(path)) == expected
    assert (len(unpacked), files.nbytes) == (1, 64)


def test_an_array_that_is_written_through_a_mapping_is_new_in_the_next_pass(files, tmp_path):
    path = write(tmp_path / "a.npy")
    with served(files) as reading:
        np.load(path)
        mapped = np.load(path, "r+")
        for value in 1, 2:
            mapped[:] = value
            reading.begin_pass()
            assert (np.load(path) == value).all()
        del mapped
        reading.begin_pass()
        assert (np.load(path) == 2).all()


def test_an_array_from_a_hit_can_be_resized(files, tmp_path):
    path = write(tmp_path / "a.wav")
    with served(files) as reading:
        for _ in range(2):
            sound = soundfile.read(path)[0]
            sound.resize((9500, 2), refcheck=False)
    assert outcomes(reading, "hit") == [1]


def test_an_archive_with_a_damaged_member_gives_the_others(files, tmp_path):
    path = write(tmp_path / "a.npz")
    data, expected = bytearray(path.read_bytes()), np.load(path)["b"]
    data[2000:2100] = bytes(100)
    path.write_bytes(data)
    with served(files) as reading:
        assert all(np.array_equal(np.load(path)["b"], expected) for _ in range(2))
    assert outcomes(reading, "hit") == [1]


def test_a_built_in_reader_in_a_class_is_no_method(files, tmp_path):
    class Photos:
        loader = cv2.imread

    with served(files) as reading:
        assert Photos().loader(str(write(tmp_path / "a.png"))).ndim == 3
    assert outcomes(reading, "unstored", "stored") != [0, 0]


def test_nothing_is_served_outside_a_reading(files, case):
    read, path = case
    read(path)
    assert files.count() == 0


@pytest.mark.parametrize("cause", ["release", "fault"])
def test_an_unknown_release_or_a_fault_gives_one_warning_and_the_librarys_result(
    files, tmp_path, monkeypatch, cause
):
    path = str(write(tmp_path / "a.jpg"))
    monkeypatch.setattr("onecopy.tally._warned", set())
    monkeypatch.setattr(libraries, "_unknown_release", libraries._unknown_release.__wrapped__)
    if cause == "release":
        monkeypatch.setattr(cv2, "__version__", "9.0.0")
    else:
        monkeypatch.setattr(arrays, "serve", None)
    expected = plain(cv2.imread(path))
    with pytest.warns(onecopy.OnecopyWarning, match="cv2.imread") as warned, Reading(files).serving():
        assert plain(cv2.imread(path)) == plain(cv2.imread(path)) == expected
    assert len(warned) == 1


def test_a_wrapper_of_someone_elses_stays_outside_the_cache(name, tmp_path, monkeypatch):
    path, real = write(tmp_path / "a.npy"), np.load
    monkeypatch.setattr(np, "load", lambda file: real(file) * factor)
    libraries.PATCHES.hold()
    try:
        with served(FileCache(name, Placement.of())) as reading:
            for factor in 1, 2:
                assert np.array_equal(np.load(path), np.lib.format.open_memmap(path) * factor)
    finally:
        libraries.PATCHES.release()
    assert outcomes(reading, "stored", "hit") == [1, 1]


def test_hooked_readers_still_pickle_and_script(files):
    for reader in cv2.imread, Image.open, np.load, torchvision.io.read_image, sitk.ReadImage:
        assert pickle.loads(pickle.dumps(reader)) is reader
    data = torchvision.io.encode_png(torch.ones(1, 2, 2, dtype=torch.uint8))
    assert torch.jit.script(torchvision.io.decode_image)(data).sum() == 4


def test_a_kept_cache_serves_a_later_program_which_imports_no_other_library(name, tmp_path):
    (tmp_path / "data").mkdir()
    paths = [write(tmp_path / "data" / file) for file in ("a.jpg", "a.npz")]
    program = f"""
import sys
from onecopy.readers import libraries
libraries.PATCHES.hold()
assert not {{"numpy", "PIL", "xxhash"}} & sys.modules.keys()
import numpy, PIL.Image
from onecopy.memory.segments.placement import Placement
from onecopy.readers.file_cache import FileCache
from onecopy.readers.reading import Reading
with Reading(FileCache({name!r}, Placement.of(keep=True, directory={str(tmp_path)!r}))).serving():
    print(numpy.array(PIL.Image.open(sys.argv[1]).resize((9, 9))).sum(), numpy.load(sys.argv[2])["a"].sum())
assert not {{"cv2", "torchvision", "simplejpeg"}} & sys.modules.keys()
"""
    first = subprocess.check_output([sys.executable, "-c", program, *paths])
    with opened_in(tmp_path / "data") as names:
        assert subprocess.check_output([sys.executable, "-c", program, *paths]) == first
    assert names == []
