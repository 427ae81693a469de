"""What `loader=` returns belongs to the job, follows what the loader reads, and is checked."""

import copy
import gc
import os
import pickle
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import run
from support.ranks import succeed
from torch.utils.data import DataLoader
from torchvision.io import decode_image

from onecopy import ImageFolder, Loader, OnecopyWarning, stats, warm
from onecopy.memory.inventory import inventory

pytestmark = pytest.mark.filterwarnings("error::onecopy.OnecopyWarning", "ignore:.*starts afresh")


class Resized(ImageFolder):
    def __init__(self, root, **options):
        self.side = 4
        super().__init__(root, loader=self.load, **options)

    def load(self, path):
        return np.array(Image.open(path).resize((self.side, self.side)))


def sides(loader):
    return {images.shape[1] for images, _ in loader}


def with_note(path):
    return int(Path(path + ".txt").read_text())


def write_notes(folder, value):
    for path in folder.glob("*/*.jpg"):
        Path(f"{path}.txt").write_text(str(value))


@pytest.mark.parametrize(
    ("options", "shared"), [({}, 0), ({"version": 1}, 12), ({"loader": decode_image}, 12)]
)
def test_only_a_version_or_a_known_reader_shares_with_another_call(folder, options, shared):
    options = {"loader": os.path.getsize, **options}
    first = ImageFolder(folder, **options)
    list(first)
    assert stats(ImageFolder(folder, **options)).cached == shared


def test_a_kept_cache_is_found_without_keep(folder, tmp_path):
    dataset = Resized(folder, keep=True, directory=tmp_path / "kept")
    list(dataset)
    dataset.close()
    assert stats(Resized(folder, directory=tmp_path / "kept")).cached == 12


def test_ranks_share_one_copy(folder):
    def read_half(rank):
        dataset = Resized(folder)
        for index in range(rank, 12, 2):
            dataset[index]
        torch.distributed.barrier()
        return stats(dataset).cached

    assert succeed(2, read_half) == [12, 12]


def test_a_pickle_has_the_results_only_in_its_own_job(folder, tmp_path):
    dataset = ImageFolder(folder, loader=os.path.getsize)
    list(dataset)
    (saved := tmp_path / "saved").write_bytes(pickle.dumps(dataset))
    assert stats(pickle.loads(saved.read_bytes())).cached == 12
    code = "import pickle, sys, onecopy; print(onecopy.stats(pickle.load(open(sys.argv[1], 'rb'))).cached)"
    assert run("-c", code, saved).strip() == "0"


@pytest.mark.parametrize(("kind", "workers"), [(DataLoader, 0), (DataLoader, 1), (Loader, 0), (Loader, 1)])
def test_a_changed_setting_is_followed_and_the_old_results_are_let_go(folder, kind, workers):
    dataset = Resized(folder)
    loader = kind(dataset, 4, num_workers=workers)
    for dataset.side in (4, 6, 8, 10):
        assert sides(loader) == sides(loader) == {dataset.side}
        assert stats(dataset).cached == 12
    gc.collect()
    assert sum(entry.name == str(folder) for entry in inventory()) == 1


def test_a_setting_that_changes_in_every_pass_runs_as_written_until_it_rests(folder):
    dataset = Resized(folder)
    loader = Loader(dataset, 4, num_workers=0)
    with pytest.warns(OnecopyWarning, match="keeps changing") as caught:
        for dataset.side in range(4, 9):
            assert sides(loader) == {dataset.side}
    assert len(caught) == 1 and stats(dataset).cached == 0
    assert sides(loader) == {8} and stats(dataset).cached == 12


def test_copies_and_spawned_workers_follow_their_own_settings(folder):
    dataset = Resized(folder)
    twin = copy.deepcopy(dataset)
    twin.side = 6
    assert sides(DataLoader(twin, 4, num_workers=1, multiprocessing_context="spawn")) == {6}
    assert (stats(twin).cached, stats(dataset).cached, len(dataset[0][0])) == (12, 0, 4)


def test_a_row_of_a_large_table_is_followed_from_the_next_pass(folder):
    table = {str(number): 0 for number in range(50_000)}
    dataset = ImageFolder(folder, loader=lambda path: table[str(int(Path(path).stem))])
    loader = DataLoader(dataset, 12)
    for value in (0, 7):
        table["6"] = value
        assert next(iter(loader))[0][2] == value


def test_one_that_changes_what_it_reads_runs_as_written(folder):
    seen = []

    def after_warm_up(path):
        seen.append(path)
        return len(seen) > 20

    dataset = ImageFolder(folder, loader=after_warm_up)
    with pytest.warns(OnecopyWarning, match="changes seen, which it also reads"):
        assert [value for _ in range(2) for value, _ in dataset] == [False] * 20 + [True] * 4


def test_a_handle_that_opens_once_and_a_count_of_loads_are_no_change(folder):
    class Reader:
        file, loads = None, 0

        def __call__(self, path):
            self.loads += 1
            if self.file is None:
                self.file = open(__file__, "rb")  # noqa: SIM115
            return os.pread(self.file.fileno(), 4, 0)

    dataset = ImageFolder(folder, loader=(reader := Reader()))
    assert list(dataset) == list(dataset) and stats(dataset).cached == 12
    assert reader.loads <= 13
    reader.file.close()


@pytest.mark.parametrize("kind", [DataLoader, Loader])
def test_a_check_finds_a_file_that_no_one_watches(folder, kind):
    write_notes(folder, 1)
    dataset = ImageFolder(folder, loader=with_note)
    warm(dataset, progress=False)
    write_notes(folder, 2)
    with pytest.warns(OnecopyWarning, match="differs from what was stored"):
        assert [values.tolist() for values, _ in kind(dataset, 12, num_workers=0)] == [[2] * 12]
    assert stats(dataset).cached == 12


def test_a_clock_runs_as_written_after_two_checks(folder):
    dataset = ImageFolder(folder, loader=lambda path: time.monotonic_ns() if "006" in path else 0)
    with pytest.warns(OnecopyWarning, match="differs"):
        assert len({dataset[2][0] for _ in range(5)}) == 5
    assert stats(dataset).cached == 0


def test_a_read_that_failed_in_silence_is_not_stored(folder):
    def lenient(path):
        try:
            return with_note(path)
        except OSError:
            return 0

    write_notes(folder, 1)
    (folder / "class0/006.jpg.txt").unlink()
    dataset = ImageFolder(folder, loader=lenient)
    assert [value for value, _ in dataset].count(0) == 1 and stats(dataset).cached == 11
    write_notes(folder, 1)
    assert dataset[2][0] == 1
