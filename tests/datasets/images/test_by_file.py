"""Folders and lists over one root share their images, and a change to a file costs that file."""

import copy
import os
import pickle
import pickletools
import random
import shutil
import sys
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageOps
from support import make_folder, photo
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision import transforms as v1

from onecopy import ImageFolder, ImageList, OnecopyWarning, once, stats, warm
from onecopy.memory.inventory import inventory
from onecopy.memory.stores.blob import is_shared
from onecopy.transforms.imaging import extension, jpeg

_opened = []
sys.addaudithook(
    lambda event, arguments: (
        event == "open" and _opened and str(arguments[0]).endswith(".jpg") and _opened.append(arguments[0])
    )
)


@pytest.fixture
def reads():
    """Returns the names of the JPEGs that this process has opened since the last call."""

    def take():
        names, _opened[1:] = sorted({os.path.basename(path) for path in _opened[1:]}), []
        return names

    _opened.append(None)
    yield take
    _opened.clear()


@pytest.fixture
def rows(folder):
    return [(os.path.relpath(path, folder), label) for path, label in datasets.ImageFolder(folder).samples]


@pytest.fixture
def kept(tmp_path):
    return {"keep": True, "directory": tmp_path / "kept"}


def kept_caches(kept):
    found = inventory(str(kept["directory"]))
    return [entry for entry in found if entry.kept and str(kept["directory"]) in entry.path]


def load(path):
    return Image.open(path).convert("RGB")


def load_resized(path, side):
    return load(path).resize((side, side))


@pytest.mark.parametrize(
    "options", [{}, {"size": 32}, {"size": 32, "store": "jpeg"}, {"loader": load, "version": 1}]
)
def test_folds_spellings_and_the_folder_share_one_copy(folder, rows, tmp_path, monkeypatch, reads, options):
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(folder)
    folds = [ImageList(rows[start::3] + rows[:2], folder, **options) for start in range(3)]
    for fold in folds:
        list(fold)
    others = [
        ImageFolder(folder, **options),
        ImageList(rows[::-1], tmp_path / "link", **options),
        ImageList([(f"./{path}", 5) for path, _ in rows], **options) if "loader" not in options else folds[0],
        ImageList([(folder / path, label) for path, label in rows], **options),
        ImageList([(path[:-4], label) for path, label in rows], folder, suffix=".jpg", **options),
    ]
    nbytes = stats(folds[0]).nbytes
    reads()
    for dataset in others:
        assert stats(dataset).cached == len(dataset) == len(list(dataset))
        assert stats(dataset).nbytes == nbytes
    assert len(reads()) <= len(others) * ("loader" in options)  # One hit of each is checked.
    assert [image for image, _ in others[0]] == [image for image, _ in others[1]][::-1]


@pytest.mark.parametrize("options", [{"size": 33}, {"interpolation": "bicubic"}, {"version": 2}])
def test_other_options_share_nothing(folder, options):
    first = ImageFolder(folder, size=32)
    list(first)
    assert stats(ImageFolder(folder, **{"size": 32, **options})).cached == 0


@pytest.mark.parametrize("as_list", [False, True])
def test_a_later_run_reads_only_the_files_that_are_new_or_changed(folder, kept, reads, as_list):
    def run():
        stock = datasets.ImageFolder(folder, v1.Resize(32))
        expected = list(stock)
        reads()
        ours = (
            ImageList(stock.samples, folder, size=32, **kept)
            if as_list
            else ImageFolder(folder, size=32, **kept)
        )
        warm(ours, progress=False)
        assert list(ours) == expected
        ours.close()
        return reads()

    assert len(run()) == 12 and run() == []
    photo(50).save(folder / "class1/new.jpg")
    assert run() == ["new.jpg"]
    photo(51).save(folder / "class0/006.jpg")
    assert run() == ["006.jpg"]
    assert len(kept_caches(kept)) == 1


@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize("as_list", [False, True])
def test_dead_records_do_not_pile_up(tmp_path, kept, renamed, as_list):
    root, sizes = tmp_path / "photos", []
    for generation in range(8):
        shutil.rmtree(root, ignore_errors=True)
        (root / "a").mkdir(parents=True)
        for number in range(20):
            photo(generation + number, 96, 96).save(root / f"a/{generation * renamed}-{number}.jpg")
        options = {"store": "pixels", **kept}
        dataset = ImageList(root.glob("a/*"), root, **options) if as_list else ImageFolder(root, **options)
        warm(dataset, progress=False)
        dataset.close()
        sizes += [entry.nbytes for entry in kept_caches(kept)]
    assert len(sizes) == 8 and max(sizes) < (3.2 if as_list else 1.2) * sizes[0]


def test_another_lists_files_are_not_dead(folder, rows, kept):
    for fold in (rows[:10], rows[10:], rows[:1]):
        dataset = ImageList(fold, folder, **kept)
        list(dataset)
        dataset.close()
    assert stats(ImageFolder(folder, **kept)).cached == 12


def test_a_list_goes_on_when_its_files_are_gone(folder, rows):
    dataset = ImageList(rows, folder)
    first = list(dataset)
    shutil.rmtree(folder / "class1")
    assert list(ImageList(rows, folder)) == list(dataset) == first


@pytest.mark.parametrize("kind", ["folder", "list", "loader"])
@pytest.mark.parametrize("by", ["link", "chdir"])
def test_a_root_that_comes_to_mean_another_folder_changes_nothing(tmp_path, monkeypatch, kind, by):
    for version, value in (("v1", 1), ("v2", 200)):
        (tmp_path / version / "data/a").mkdir(parents=True)
        for number in range(12):
            Image.new("RGB", (4, 4), (value,) * 3).save(tmp_path / version / f"data/a/{number}.png")
    (tmp_path / "current").symlink_to("v1")
    monkeypatch.chdir(tmp_path / "v1")
    root = tmp_path / "current/data" if by == "link" else "data"
    if kind == "list":
        dataset = ImageList([f"a/{number}.png" for number in range(12)], root)
    else:
        dataset = ImageFolder(root, loader=load if kind == "loader" else None)
    (tmp_path / "current").unlink()
    (tmp_path / "current").symlink_to("v2")
    monkeypatch.chdir(tmp_path / "v2")
    assert {image.getpixel((0, 0)) for image, _ in dataset} == {(1, 1, 1)}


def test_a_loop_of_links_is_skipped_with_a_warning(folder):
    (folder / "class1/loop").symlink_to("..")
    (folder / "class2/self").symlink_to(".")
    with pytest.warns(OnecopyWarning, match=r"loop of links \(2\).*class1/loop"):
        assert len(ImageFolder(folder)) == 12


@pytest.mark.parametrize("store", ["file", "pixels", "jpeg"])
@pytest.mark.parametrize("ending", ["jpg", "png", "webp"])
def test_a_transform_can_turn_a_photo_upright(tmp_path, store, ending):
    (tmp_path / "a").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    photo(0, 48, 80).save(tmp_path / f"a/0.{ending}", exif=exif)
    assert ImageFolder(tmp_path, ImageOps.exif_transpose, size=48, store=store)[0][0].size == (48, 80)


@pytest.mark.parametrize("mode", [mode.value for mode in v1.InterpolationMode])
@pytest.mark.parametrize("size", [7, 45, 130, (31, 90)])
def test_size_gives_the_very_pixels_of_resize(tmp_path, size, mode):
    for seed, shape in enumerate([(45, 45), (200, 131), (61, 333)]):
        (tmp_path / "a").mkdir(exist_ok=True)
        photo(seed, *shape).save(tmp_path / f"a/{seed}.jpg", subsampling=seed)
    stock = datasets.ImageFolder(tmp_path, v1.Resize(size, v1.InterpolationMode(mode)))
    assert list(ImageFolder(tmp_path, size=size, interpolation=mode)) == list(stock)


@pytest.mark.skipif(not extension.kernels, reason="needs the C extension")
@pytest.mark.parametrize("store", ["file", "jpeg"])
def test_a_jpeg_is_stored_with_its_index(tmp_path, store):
    dataset = ImageFolder(make_folder(tmp_path, 1, 1, 300, 400), store=store)
    dataset[0]
    payload = dataset.loader.store.read(0)
    assert 0.9 * len(payload) < len(jpeg.file_of(payload)) < len(payload)


class TestOwnLoader:
    def test_loaders_that_differ_only_in_their_settings_keep_their_own_samples(self, folder, rows):
        small = ImageList(rows[:6], folder, loader=partial(load_resized, side=4), version=1)
        large = ImageList(rows[4:], folder, loader=partial(load_resized, side=8), version=1)
        assert {image.size for image, _ in small} == {(4, 4)}
        assert {image.size for image, _ in large} == {(8, 8)}
        assert stats(ImageFolder(folder, loader=partial(load_resized, side=8), version=1)).cached == 8

    def test_a_setting_that_no_probe_shows_counts(self, folder):
        def make(side):
            return ImageFolder(folder, loader=lambda path: side if "006" in path else 0, version=1)

        first, second = make(4), make(8)
        assert (first[2][0], second[2][0], stats(make(4)).cached) == (4, 8, 1)

    def test_one_that_cannot_be_tried_yet_is_cached_once_it_can(self, folder):
        class Late(OwnMethod):
            def __init__(self, side):
                ImageFolder.__init__(self, folder, loader=self.load)
                self.side = side

        small, large = Late(4), Late(8)
        assert (small[0][0].shape, large[0][0].shape) == ((3, 4, 4), (3, 8, 8))
        assert stats(small).cached == stats(large).cached == 1

    def test_trying_it_leaves_this_process_as_it_was(self, folder):
        handles = []
        ImageFolder(folder, loader=lambda path: handles.append(path) or 0)
        assert handles == []

    def test_spawned_workers_fill_it(self, folder):
        dataset = ImageFolder(folder, loader=os.path.getsize)
        ((sizes, _),) = DataLoader(dataset, 12, num_workers=1, multiprocessing_context="spawn")
        assert stats(dataset).cached == 12 and sizes[0] == os.path.getsize(dataset.samples[0][0])

    def test_a_rare_draw_is_served_and_not_stored(self, folder):
        dataset = ImageFolder(folder, loader=lambda path: random.random() if "006" in path else 0)
        with pytest.warns(OnecopyWarning, match="drew random numbers.*006.jpg"):
            assert len({dataset[2][0] for _ in range(3)}) == 3
        assert warm(dataset, progress=False).cached == 11

    def test_files_that_are_all_replaced_leave_one_kept_cache(self, folder, kept):
        for seed in range(3):
            for path in folder.glob("*/*"):
                photo(seed).save(path)
            dataset = ImageFolder(folder, loader=load, **kept)
            assert list(dataset) == list(datasets.ImageFolder(folder))
            dataset.close()
        assert len(kept_caches(kept)) == 1

    def test_its_paths_need_not_be_files(self, tmp_path):
        dataset = ImageList([(f"key{number}", 0) for number in range(9)], tmp_path, loader=os.path.basename)
        assert [value for value, _ in dataset] == [f"key{number}" for number in range(9)]
        assert stats(dataset).cached == 9

    def test_two_links_to_one_file_may_mean_two_samples(self, folder):
        (folder / "twin").symlink_to("class0")
        dataset = ImageFolder(folder, loader=lambda path: Path(path).parent.name)
        assert [name for name, _ in dataset] == [dataset.classes[label] for label in dataset.targets]


class OwnMethod(ImageFolder):
    def __init__(self, root):
        self.side = 6
        super().__init__(root, loader=self.load)

    def load(self, path):
        return v1.PILToTensor()(load_resized(path, self.side))


class TestPickles:
    def test_they_name_only_public_classes(self, folder, rows):
        for dataset in (ImageFolder(folder, size=8), ImageList(rows, folder)):
            texts = {argument for _, argument, _ in pickletools.genops(pickle.dumps(dataset))}
            assert {text for text in texts if str(text).startswith("onecopy")} == {"onecopy"}

    @pytest.mark.parametrize("clone", [copy.deepcopy, lambda dataset: pickle.loads(pickle.dumps(dataset))])
    def test_a_copy_has_the_edits_and_the_cache(self, folder, rows, clone):
        dataset = ImageList([(path[:-4], label) for path, label in rows], folder, suffix=".jpg", size=8)
        del dataset.samples[:3]
        dataset.targets[0], dataset.note = 9, "mine"
        expected, twin = list(dataset), clone(dataset)
        assert stats(twin).cached == 9 and list(twin) == expected
        assert (twin.note, twin.targets[0], twin.imgs is twin.samples) == ("mine", 9, True)
        twin.samples.pop()
        twin.close()
        assert list(dataset) == expected

    def test_a_checkpoint_loads_where_the_data_is_not(self, folder):
        saved = pickle.dumps([ImageFolder(folder), ImageFolder(folder, loader=load)])
        shutil.rmtree(folder)
        assert [len(dataset) for dataset in pickle.loads(saved)] == [12, 12]

    def test_a_loader_may_be_a_method_of_the_dataset(self, folder):
        dataset = OwnMethod(folder)
        ((images, _),) = DataLoader(copy.deepcopy(dataset), 12, num_workers=1)
        assert stats(dataset).cached == 12
        assert torch.equal(pickle.loads(pickle.dumps(dataset))[3][0], images[3])

    def test_the_result_of_once_has_shared_rows(self, folder):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            dataset = once(ImageFolder)(folder, size=8)
        assert is_shared(dataset.samples.rows) and is_shared(dataset.targets.rows)
        assert list(dataset) == list(ImageFolder(folder, size=8))
