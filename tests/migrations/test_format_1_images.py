"""What the first release kept or saved of an image dataset, today's code reads without its storage."""

import os

import pytest
from support import make_folder, photo

from onecopy.memory.segments.folder import folder_path

# Both sides run this.
PROGRAM = """
    import os, sys
    from functools import partial
    import numpy as np, torch
    import onecopy
    from PIL import Image
    from torchvision import datasets, transforms

    os.environ["ONECOPY_DIR"] = "kept"
    stock = datasets.ImageFolder("photos")
    rows = [(os.path.relpath(path, "photos"), label) for path, label in stock.samples]
    pixels = [image for image, _ in stock]
    opened = []
    sys.addaudithook(lambda event, a: event == "open" and str(a[0]).endswith(".jpg") and opened.append(a[0]))

    def gray(path):
        return Image.open(path).convert("L")

    def is_early(path):
        return os.path.basename(path) < "006"

    class Wrapper(torch.utils.data.Dataset):
        def __init__(self, inner):
            self.inner = inner
        def __len__(self):
            return len(self.inner)
        def __getitem__(self, index):
            return self.inner[index][0].resize((4, 4))

    def check(dataset, size=None, tolerance=0):
        for (image, label), (path, expected_label) in zip(dataset, dataset.samples, strict=True):
            expected = pixels[[os.path.basename(row[0]) for row in rows].index(os.path.basename(path))]
            expected = expected.convert(image.mode)
            expected = transforms.Resize(size)(expected) if size else expected
            assert np.abs(np.asarray(image, int) - np.asarray(expected)).mean() <= tolerance
            assert label == expected_label

    whole_paths = [(os.path.abspath(path), label) for path, label in stock.samples]
    # Each with its size, and the mean error of its pixels.
    CALLS = {
        "file": (partial(onecopy.ImageFolder, "photos"), None, 0),
        "pixels": (partial(onecopy.ImageFolder, "photos", size=32), 32, 0),
        "jpeg": (partial(onecopy.ImageFolder, "photos", size=48, store="jpeg"), 48, 6),
        "filtered": (partial(onecopy.ImageFolder, "photos", size=8, is_valid_file=is_early), 8, 0),
        "list": (partial(onecopy.ImageList, rows, "photos", size=16), 16, 0),
        "list of the folder": (partial(onecopy.ImageList, rows[::-1], "photos", size=32), 32, 0),
        "no root": (partial(onecopy.ImageList, whole_paths, size=9), 9, 0),
    }
"""


@pytest.fixture
def both(tmp_path, run_first_release, run_today):
    make_folder(tmp_path / "photos")
    return tuple(
        lambda code, run=run: run(PROGRAM + code.replace("\n        ", "\n    "), cwd=tmp_path)
        for run in (run_first_release, run_today)
    )


def test_kept_caches_open_whole_and_are_not_read_again(both, tmp_path):
    release, today = both
    release("""
        for make, _, _ in reversed(CALLS.values()):
            onecopy.warm(make(keep=True), progress=False)
        list(onecopy.ImageFolder("photos", loader=gray, keep=True))
        list(onecopy.ImageList(rows, "photos", loader=gray, size=20, keep=True))
    """)
    before = set(os.listdir(folder_path(str(tmp_path / "kept"))))
    today("""
        for _ in range(2):  # The second time, they have moved.
            for make, *expected in reversed(CALLS.values()):
                dataset = make()
                assert onecopy.stats(dataset).cached == len(dataset)
                check(dataset, *expected)
                dataset.close()
        assert not opened
        folder = onecopy.ImageFolder("photos", loader=gray)
        listed = onecopy.ImageList(rows, "photos", loader=gray, size=20)
        opened.clear()  # of the loader's probes
        check(folder), check(listed, 20)
        assert not opened
    """)
    after = set(os.listdir(folder_path(str(tmp_path / "kept"))))
    assert len(before) == 9 and len(after) == 8 and not before & after


def test_what_a_list_kept_of_a_file_that_has_changed_is_not_served(both, tmp_path):
    release, today = both
    photo(98).save(tmp_path / "older.jpg")
    release("""
        list(onecopy.ImageList(rows, "photos", keep=True))
    """)
    photo(99).save(tmp_path / "photos/class0/006.jpg")  # No probe meets it.
    today("""
        dataset = onecopy.ImageList(rows, "photos", keep=True)
        check(dataset)
        assert [os.path.basename(path) for path in opened] == ["006.jpg"]
    """)
    (tmp_path / "older.jpg").replace(tmp_path / "photos/class0/000.jpg")
    today("""
        check(onecopy.ImageList(rows, "photos", keep=True))
        assert [os.path.basename(path) for path in opened] == ["000.jpg"]
    """)


def test_a_kept_list_is_not_read_again_after_all_its_files_get_another_mode(both, tmp_path):
    release, today = both
    release("""
        list(onecopy.ImageList(rows, "photos", keep=True))
    """)
    for path in (tmp_path / "photos").rglob("*.jpg"):
        path.chmod(0o444)
    today("""
        check(onecopy.ImageList(rows, "photos", keep=True))
        assert not opened
    """)


def test_a_kept_cache_with_no_room_to_move_is_used_as_it_is(both):
    release, today = both
    release("""
        dataset = onecopy.ImageFolder("photos", keep=True)
        [dataset[index] for index in range(11)]
    """)
    today("""
        dataset = onecopy.ImageFolder("photos", keep=True, max_bytes=1000)
        assert onecopy.stats(dataset).cached == 11
        check(dataset)
        assert len(opened) == 1
    """)


def test_saved_datasets_load_with_their_edits_and_their_kept_images(both):
    release, today = both
    release("""
        saved = {name: make(keep=True) for name, (make, _, _) in CALLS.items()}
        for dataset in saved.values():
            list(dataset)
        saved["pixels"].samples.reverse()
        saved["list"].samples = saved["list"].samples[:5]
        saved["file"].targets[0] = 7
        own = onecopy.ImageFolder("photos", transforms.Resize(5), loader=gray, on_error="substitute")
        torch.save((saved, own), "saved.pt")
    """)
    today("""
        saved, own = torch.load("saved.pt", weights_only=False)
        opened.clear()
        for name, (make, *expected) in CALLS.items():
            check(saved[name], *expected)
            assert type(saved[name]) is type(make()) and onecopy.stats(make()).cached == len(make())
        assert not opened
        assert saved["pixels"].imgs == saved["pixels"].samples == stock.samples[::-1]
        assert (len(saved["list"]), saved["file"].targets[:2]) == (5, [7, 0])
        assert saved["jpeg"].classes == stock.classes and own[0][0].mode == "L"
        check(own, 5)
    """)


def test_caches_and_results_that_hold_an_image_folder_are_found(both):
    release, today = both
    calls = """
        @onecopy.once(keep=True)
        def build():
            print("built")
            return onecopy.ImageFolder("photos", size=32)

        wrapped = onecopy.cache(Wrapper(onecopy.ImageFolder("photos")), "wrapped", keep=True)
        print(onecopy.stats(wrapped).cached)
        list(wrapped), check(build(), 32)
    """
    assert release(calls) == "0\nbuilt\n"
    assert today(calls) == "12\n"
