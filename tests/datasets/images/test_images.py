import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import photo, start
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision import transforms as v1

from onecopy import (
    ImageFolder,
    ImageList,
    Loader,
    OnecopyError,
    OnecopyWarning,
    SampleError,
    cache,
    stats,
    warm,
)


@pytest.fixture
def odd(tmp_path):
    root = tmp_path / "odd"
    for name in ("b", "a/deep/er", "a/deep-2", "é x"):
        (root / name).mkdir(parents=True)
    turned = Image.Exif()
    turned[0x0112] = 6
    photo(0).convert("CMYK").save(root / "a/cmyk.jpg")
    photo(1).convert("L").save(root / "a/deep/gray.JPG")
    photo(2).convert("P").save(root / "a/deep/er/palette.png")
    Image.fromarray(np.arange(4800, dtype=np.uint16).reshape(60, 80) % 256).save(root / "a/deep-2/wide.png")
    photo(3).save(root / "b/png.JPEG", "PNG")
    photo(4).save(root / "b/progressive.jpeg", progressive=True)
    photo(5).save(root / "b/turned.jpg", exif=turned)
    photo(6).convert("RGBA").save(root / "é x/alpha.webp")
    photo(7).save(os.fsencode(root / "é x") + b"/\xff.bmp", "BMP")
    (root / "b/notes.txt").write_text("not an image")
    (root / "b/link").symlink_to(root / "a/deep")
    return root


def same(ours, theirs):
    assert len(ours) == len(theirs)
    for _ in range(2):
        for (image, label), (expected, expected_label) in zip(ours, theirs):
            assert (type(image), label) == (type(expected), expected_label)
            assert np.array_equal(image, expected)
            assert getattr(image, "info", None) == getattr(expected, "info", None)


@pytest.mark.filterwarnings("ignore:.*more than 8 bits")
@pytest.mark.parametrize("store", ["file", "pixels"])
@pytest.mark.parametrize(("size", "mode"), [(None, "bilinear"), (32, "bilinear"), ((20, 30), "bicubic")])
def test_it_is_torchvisions_image_folder(odd, store, size, mode):
    ours = ImageFolder(odd, size=size, store=store, interpolation=mode)
    theirs = datasets.ImageFolder(odd, size and v1.Resize(size, v1.InterpolationMode(mode)))
    for attribute in ("root", "classes", "class_to_idx", "samples", "imgs", "targets", "extensions"):
        assert getattr(ours, attribute) == getattr(theirs, attribute)
    assert isinstance(ours, datasets.ImageFolder)
    same(ours, theirs)
    assert stats(ours).cached == len(theirs)


@pytest.mark.filterwarnings("ignore:.*more than 8 bits")
@pytest.mark.parametrize("store", ["file", "pixels"])
def test_the_loaders_decoders_agree_with_pillow(odd, store):
    loader = Loader(ImageFolder(odd, v1.PILToTensor(), store=store), 64)
    ((expected, _),) = DataLoader(datasets.ImageFolder(odd, v1.PILToTensor()), 64)
    for _ in range(2):
        assert torch.equal(next(iter(loader))[0], expected)


def test_the_jpeg_store_is_small_and_close(folder):
    exact, lossy = ImageFolder(folder, size=96), ImageFolder(folder, size=96, store="jpeg")
    for (expected, _), (miss, _), (hit, _) in zip(exact, lossy, lossy):
        assert miss == hit
        assert np.abs(np.asarray(miss, int) - np.asarray(expected)).mean() < 4
    assert stats(lossy).nbytes < stats(exact).nbytes / 5


@pytest.mark.parametrize("store", ["file", "pixels", "jpeg"])
def test_a_full_cache_needs_no_files(folder, store):
    dataset = ImageFolder(folder, store=store)
    first = list(dataset)
    shutil.rmtree(folder)
    assert list(dataset) == first


def test_samples_can_be_filtered_relabelled_and_sorted(folder):
    ours, theirs = ImageFolder(folder), datasets.ImageFolder(folder)
    list(ours)
    for dataset in (ours, theirs):
        dataset.samples[0] = (dataset.samples[0][0], 7)
        dataset.samples.sort(key=lambda row: os.path.basename(row[0]))
        dataset.targets[1] = 9
    same(ours, theirs)
    assert ours.targets == theirs.targets and ours.imgs == theirs.imgs
    for dataset in (ours, theirs):
        dataset.samples = [(path, -label) for path, label in dataset.samples if label != 1]
    same(ours, theirs)
    assert stats(ours).total == stats(ours).cached == 8
    assert ImageFolder(folder).samples[0][1] == 0


def test_another_view_has_rows_of_its_own(folder):
    train = ImageFolder(folder)
    validation = train.with_transform(None)
    del validation.samples[3:], validation.targets[3:]
    assert (len(train), len(train.targets), len(validation), len(validation.imgs)) == (12, 12, 3, 3)


def test_an_edited_loader_gets_its_own_cache(folder):
    photo(0).convert("L").save(folder / "class0/006.jpg")  # No probe meets it.
    first = ImageFolder(folder, loader=lambda path: Image.open(path))
    assert first[2][0].mode == "L"
    assert ImageFolder(folder, loader=lambda path: Image.open(path).convert("RGB"))[2][0].mode == "RGB"


def test_the_loader_takes_any_path(folder, tmp_path):
    dataset = ImageFolder(folder, size=30)
    photo(0).save(tmp_path / "outside.png")
    assert dataset.loader(tmp_path / "outside.png").size == (40, 30)
    assert dataset.loader(Path(dataset.samples[5][0])) == dataset[5][0]
    assert stats(dataset).cached == 1


@pytest.mark.parametrize("base", ["classes", "rows", "item"])
def test_subclasses_work_as_torchvisions_do(folder, base):
    def subclass(parent):
        class Classes(parent):
            def find_classes(self, directory):
                return ["class2", "class0"], {"class2": 0, "class0": 5}

        class Rows(parent):
            def make_dataset(self, directory, class_to_idx, **options):
                return super().make_dataset(directory, class_to_idx, **options)[::-2]

        class Item(parent):
            def __getitem__(self, index):
                path, _, note = self.samples[index]
                return self.loader(path), note

            def make_dataset(self, directory, class_to_idx, **options):
                return [(*row, row[0]) for row in super().make_dataset(directory, class_to_idx, **options)]

        return {"classes": Classes, "rows": Rows, "item": Item}[base](folder)

    ours = subclass(ImageFolder)
    same(ours, subclass(datasets.ImageFolder))
    assert stats(ours).cached == len(ours)


def test_filters_and_target_transforms(folder):
    options = {
        "is_valid_file": lambda path: path.endswith("1.jpg"),
        "allow_empty": True,
        "target_transform": str,
    }
    same(ImageFolder(folder, **options), datasets.ImageFolder(folder, **options))


def test_a_custom_loaders_result_is_cached(folder):
    def gray(path):
        return v1.PILToTensor()(Image.open(path).convert("L"))

    ours = ImageFolder(folder, loader=gray)
    assert warm(ours, progress=False).cached == 12
    same(ours, datasets.ImageFolder(folder, loader=gray))
    assert stats(ImageFolder(folder)).cached == 0
    with pytest.raises(OnecopyError, match="draws random numbers"):
        ImageFolder(folder, loader=lambda path: torch.rand(3))


def test_a_subclass_may_have_a_cache_and_transforms_of_its_own(folder):
    class TwoViews(ImageFolder):
        def __init__(self, root):
            super().__init__(root, [v1.Resize((4, 4)), v1.Resize((8, 8))])
            self._cache = {}

        def __getitem__(self, index):
            return [step(self.loader(self.samples[index][0])).size for step in self.transform]

    dataset = TwoViews(folder)
    assert (dataset[0], stats(dataset).cached) == ([(4, 4), (8, 8)], 1)


def test_a_dict_gives_paths_and_their_labels(folder):
    rows = list(ImageFolder(folder).samples)
    assert ImageList(dict(rows)).samples == rows


def test_paths_without_labels_go_into_batches_as_the_error_says(folder):
    paths, steps = sorted(folder.glob("*/*")), v1.Compose([v1.CenterCrop(8), v1.ToTensor()])
    with pytest.raises(OnecopyError, match="target_transform=bool"):
        list(Loader(ImageList(paths, transform=steps), 12))
    ((images, _),) = Loader(ImageList(paths, transform=steps, target_transform=bool), 12)
    assert images.shape == (12, 3, 8, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda folder: ImageFolder(folder, 256), "transform is a int"),
        (lambda folder: ImageFolder(None), "root is a NoneType"),
        (lambda folder: ImageList([], v1.ToTensor()), "root is a ToTensor"),
        (lambda folder: ImageFolder(folder, keep=folder), "keep=True, and the place as directory="),
        (lambda folder: ImageFolder(folder, max_bytes=0.5), "0.5 is not a size"),
        (lambda folder: ImageFolder(folder, size=8, loader=np.fromfile)[0], "Resize in the loader"),
        (lambda folder: cache(str(folder), "train"), "give a folder to onecopy.ImageFolder"),
        (lambda folder: cache(datasets.ImageFolder, "train"), "Construct one"),
        (lambda folder: Loader([1], sampler=torch.utils.data.RandomSampler), "Pass an instance"),
    ],
)
def test_an_argument_in_the_wrong_place_is_named(folder, call, message):
    with pytest.raises(OnecopyError, match=message):
        call(folder)


def test_hidden_entries_are_skipped_with_one_warning(folder):
    expected = datasets.ImageFolder(folder)
    for hidden in (".ipynb_checkpoints/a.jpg", "__MACOSX/b.jpg", "class0/._c.jpg", "class1/.git/d.jpg"):
        (folder / hidden).parent.mkdir(exist_ok=True)
        (folder / hidden).write_text("junk")
    with pytest.warns(OnecopyWarning, match=r"hidden.*\(4\)") as caught:
        dataset = ImageFolder(folder)
    assert len(caught) == 1
    assert (dataset.classes, dataset.samples) == (expected.classes, expected.samples)


def test_a_later_construction_sees_changed_files(folder):
    first = ImageFolder(folder)
    before = list(first)
    assert stats(ImageFolder(folder)).cached == 12
    photo(99).save(first.samples[0][0])
    assert ImageFolder(folder)[0][0] == datasets.ImageFolder(folder)[0][0] == first[0][0] != before[0][0]


def test_the_key_does_not_depend_on_how_the_root_is_spelled(folder, monkeypatch):
    whole = ImageFolder(folder)
    monkeypatch.chdir(folder.parent)
    relative = ImageFolder("photos/")
    monkeypatch.chdir("/")
    assert relative[0] == whole[0] and relative.samples[0][0] == "photos/class0/000.jpg"
    assert stats(whole).cached == stats(relative).cached == 1


def test_a_file_that_changes_after_the_listing_is_cached_as_it_is_now(folder):
    dataset = ImageFolder(folder)
    photo(99).save(dataset.samples[0][0])
    assert dataset[0][0] == datasets.ImageFolder(folder)[0][0]
    assert stats(dataset).cached == stats(ImageFolder(folder)).cached == 1


def test_ranks_that_construct_together_share_one_pass(folder):
    # The first rank is held inside its pass until the second has joined it.
    code = """
        import sys, onecopy
        from onecopy.memory.stores import blob
        def hook(event, arguments):
            if event == "os.scandir" and str(arguments[0]).endswith("class0"):
                print("scanning", flush=True), sys.stdin.readline()
        def trace(frame, event, argument):
            if frame.f_code is blob.Blob.in_segment.__code__ and sys.argv[2] == "second":
                print("joined", flush=True), sys.setprofile(None)
        ImageFolder = onecopy.ImageFolder
        sys.addaudithook(hook), sys.setprofile(trace)
        print(len(ImageFolder(sys.argv[1])), flush=True)
    """
    with start(code, folder, "first") as first:
        assert first.stdout.readline() == "scanning\n"
        with start(code, folder, "second") as second:
            assert second.stdout.readline() == "joined\n"
            assert first.communicate("\n")[0] == second.communicate("\n")[0] == "12\n"


def test_it_survives_spawn_and_plain_pickle(folder):
    dataset = ImageFolder(folder, v1.PILToTensor(), size=(8, 8))
    dataset.samples.reverse()
    ((images, labels),) = DataLoader(dataset, 12, num_workers=1, multiprocessing_context="spawn")
    assert stats(dataset).cached == 12 and labels[0] == 2
    assert torch.equal(pickle.loads(pickle.dumps(dataset))[0][0], images[0])


@pytest.mark.parametrize("store", ["file", "pixels"])
@pytest.mark.parametrize("keep", [0, 2, 700, -300])
def test_a_cut_off_image_is_named_and_heals(folder, store, keep):
    path = folder / "class0/003.jpg"
    whole = path.read_bytes()
    path.write_bytes(whole[:keep])
    dataset = ImageFolder(folder, v1.PILToTensor(), store=store)
    for read in (lambda: dataset[1], lambda: list(Loader(dataset)), lambda: warm(dataset, progress=False)):
        with pytest.raises(SampleError, match=r"003\.jpg' \(sample 1\).*substitute"):
            read()
    lenient = ImageFolder(folder, v1.PILToTensor(), store=store, on_error="substitute")
    with pytest.warns(OnecopyWarning, match="003.jpg"):
        assert torch.equal(lenient[1][0], dataset[2][0])
        assert torch.equal(list(Loader(lenient))[1][0][0], dataset[2][0])
    path.write_bytes(whole)
    assert not torch.equal(lenient[1][0], dataset[2][0])
    assert (stats(dataset).cached, stats(dataset).failed) == (12, 0)


def test_an_image_above_pillows_limit_is_refused(folder, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(SampleError, match="exceeds limit"):
        list(Loader(ImageFolder(folder, v1.PILToTensor())))


def test_missing_and_empty_folders_raise_torchvisions_errors(tmp_path):
    for root, message in (
        (tmp_path / "nowhere", "No such file"),
        (tmp_path, "Couldn't find any class folder"),
    ):
        with pytest.raises(FileNotFoundError, match=message):
            ImageFolder(root)
    (tmp_path / "cats").mkdir()
    with pytest.raises(OnecopyError, match="no valid file for the classes cats.*allow_empty"):
        ImageFolder(tmp_path)
    assert list(Loader(ImageFolder(tmp_path, v1.ToTensor(), allow_empty=True))) == []


@pytest.mark.parametrize(
    "options", [{"store": "raw"}, {"size": 0}, {"size": "256"}, {"interpolation": "sharp"}]
)
def test_a_bad_option_is_named(folder, options):
    with pytest.raises(OnecopyError, match=f"{next(iter(options))} is"):
        ImageFolder(folder, **options)


class TestImageList:
    @pytest.fixture
    def rows(self, folder):
        return [
            (os.path.relpath(path, folder), label) for path, label in datasets.ImageFolder(folder).samples
        ]

    def test_rows_and_list_files_give_the_folders_samples_from_one_cache(self, folder, rows, tmp_path):
        (tmp_path / "train.csv").write_text(
            "path;label\n" + "".join(f"{path};{label}\n" for path, label in rows)
        )
        from_rows = ImageList([(Path(path), label) for path, label in rows], folder, size=32)
        same(from_rows, datasets.ImageFolder(folder, v1.Resize(32)))
        from_file = ImageList(tmp_path / "train.csv", folder, size=32)
        assert stats(from_file).cached == 12
        assert (from_file.samples, from_file.classes) == (rows, [0, 1, 2])
        assert from_file.loader(rows[2][0]) == from_file.loader(folder / rows[2][0]) == from_rows[2][0]

    def test_it_is_fused_and_editable(self, folder, rows):
        dataset = ImageList(
            [(str(folder / path), label) for path, label in rows], transform=v1.ToTensor(), size=(8, 8)
        )
        del dataset.samples[:6]
        loader = Loader(dataset, 6, num_workers=1)
        assert "Every step is fused" in loader.explain()
        assert next(iter(loader))[1].tolist() == [1, 1, 2, 2, 2, 2]

    def test_constructing_it_looks_at_few_files_and_a_later_one_sees_changes(self, folder, rows, monkeypatch):
        seen, stat = [], os.stat
        monkeypatch.setattr(os, "stat", lambda path, **more: seen.append(str(path)) or stat(path, **more))
        first = ImageList(rows, folder)
        assert len({path for path in seen if path.endswith(".jpg")}) <= 8
        first[0]
        photo(99).save(folder / rows[0][0])
        assert stats(ImageList(rows, folder)).cached == 0

    def test_bad_rows_and_roots_are_named(self, folder, rows):
        with pytest.raises(OnecopyError, match=r"row 1 is \(1, 2, 3\)"):
            ImageList([rows[0], (1, 2, 3)], folder)
        with pytest.raises(FileNotFoundError, match="not a folder"):
            ImageList(rows, folder / "nowhere")
        with pytest.raises(SampleError, match="gone.jpg.*No such file"):
            ImageList([("gone.jpg", 0), rows[0]], folder)[0]
