import functools
import gc
import json
import os
import subprocess
import sys
import threading
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import CocoDetection

from onecopy import OnecopyError, SharedDict, SharedList, share
from onecopy.memory.inventory import inventory
from onecopy.memory.stores.blob import is_shared

ROWS = [(f"{i}.jpg", i % 10) for i in range(1000)]


@dataclass(frozen=True, slots=True)
class Split:
    rows: list
    name: str


class Photos:
    def __init__(self):
        self.samples = self.imgs = list(ROWS)
        self.classes = ["cat", "dog"]
        self.splits = {"train": Split(self.samples, "train"), "classes": self.classes}
        self.owner = SimpleNamespace(dataset=self)
        self.load = functools.partial(self.row, 3)
        self.lock = threading.Lock()
        self.model = torch.nn.Linear(100, 100)

    def row(self, index):
        return self.samples[index]


def test_an_object_keeps_its_class_aliases_and_small_attributes():
    photos = Photos()
    shared = share(photos)
    assert type(shared) is Photos and type(photos.samples) is type(photos.splits["train"].rows) is list
    assert isinstance(shared.samples, SharedList) and shared.samples == ROWS
    assert shared.samples is shared.imgs is shared.splits["train"].rows
    assert type(shared.classes) is list and shared.classes is shared.splits["classes"]
    assert shared.owner.dataset is shared
    assert shared.lock is photos.lock and shared.model is photos.model
    original = weakref.ref(photos)
    del photos
    gc.collect()
    assert original() is None
    assert shared.load() == ROWS[3]
    assert share(shared).samples is shared.samples


def test_long_columns_in_a_short_dict_are_not_copied_at_each_read():
    paths = [f"{i}.jpg" for i in range(10_000)]
    shared = share({"train": {"paths": paths}, "all": paths, "pixels": np.ones(1 << 18), "classes": ["cat"]})
    assert isinstance(shared["train"], SharedDict)
    assert shared["train"]["paths"] is shared["all"]
    assert is_shared(shared["pixels"]) and shared["all"] == paths
    assert type(shared["classes"]) is list


def test_many_small_rows_count_together():
    shared = share(
        SimpleNamespace(by_class={c: list(range(200)) for c in range(200)}, files=[bytes(9999)] * 200)
    )
    assert is_shared(shared.by_class) and is_shared(shared.files)
    assert shared.by_class[7] == list(range(200))


def test_hundreds_of_large_attributes_take_few_descriptors():
    before = len(os.listdir("/proc/self/fd"))
    shared = share(SimpleNamespace(**{f"a{i}": np.full(4096, i) for i in range(300)}, rows=ROWS))
    assert len(os.listdir("/proc/self/fd")) - before <= 16
    assert all(is_shared(array := getattr(shared, f"a{i}")) and (array == i).all() for i in range(300))


def test_what_cannot_be_shared_is_named():
    with pytest.raises(OnecopyError, match=r"SimpleNamespace\.rows.*row 1000"):
        share(SimpleNamespace(rows=[*ROWS, threading.Lock()]))
    deep = SimpleNamespace()
    for _ in range(2000):
        deep = SimpleNamespace(next=deep)
    with pytest.raises(OnecopyError, match="nested more than 100"):
        share(deep)
    loop = {"rows": list(range(10_000))}
    loop["self"] = loop
    with pytest.raises(OnecopyError, match="cyclic"):
        share(loop)


RANK = """
import json, os, sys, types, numpy as np, onecopy
rank = int(sys.argv[1])
word = "cat" if rank else "".join("cat")
rows = [{"tags": {"a", "b", "c", sys.argv[2]}, "names": ["cat", word], "n": i} for i in range(600)]
data = types.SimpleNamespace(rank=rank, rows=rows, index=dict.fromkeys(map(str, range(600)), sys.argv[2]))
data.pixels, data.mine = np.full(9999, sys.argv[2]), np.full(9999, sys.argv[2] + sys.argv[1])
data = onecopy.share(data)
assert data.index["599"] and "torch" not in sys.modules and "pyarrow" not in sys.modules
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("in_directory", [False, True])
def test_unrelated_ranks_with_equal_data_end_with_one_copy(name, tmp_path, in_directory):
    home = {"ONECOPY_DIR": str(tmp_path)} if in_directory else {}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, str(rank), name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **home, "PYTHONHASHSEED": str(rank + 1)},
        )
        for rank in range(2)
    ]
    try:
        assert all(rank.stdout.readline() for rank in ranks)
        held = [entry for entry in inventory(str(tmp_path)) if entry.pids & {rank.pid for rank in ranks}]
    finally:
        for rank in ranks:
            rank.communicate()
    users = sorted((entry.name.partition(".")[2], len(entry.pids)) for entry in held)
    assert users == [("index", 2), ("mine", 1), ("mine", 1), ("pixels", 2), ("rows", 2)]
    assert all(bool(entry.path) == in_directory for entry in held)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_coco_works_in_workers(tmp_path, method):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    boxes = [{"id": i, "image_id": i // 2 + 1, "category_id": 1, "bbox": [0, 0, 1.5, i]} for i in range(1100)]
    images = [{"id": i, "file_name": "a.png"} for i in range(600)]
    index = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "cat"}]}
    (tmp_path / "index.json").write_text(json.dumps(index))
    coco = CocoDetection(tmp_path, tmp_path / "index.json")
    shared = share(coco)
    assert all(
        map(is_shared, [shared.ids, shared.coco.anns, shared.coco.imgToAnns, shared.coco.catToImgs[1]])
    )
    assert shared.coco.getImgIds(catIds=[1]) == coco.coco.getImgIds(catIds=[1])
    chosen = [0, 1, 550, 599]  # The first and the last have no boxes.
    loader = DataLoader(
        shared, None, sampler=chosen, num_workers=1, collate_fn=list, multiprocessing_context=method
    )
    assert [target for _, target in loader] == [coco[i][1] for i in chosen]


READER = """
import multiprocessing, sys, onecopy

def own_kb():
    sizes = dict(line.split()[:2] for line in open("/proc/self/smaps_rollup"))
    return int(sizes["Pss_Anon:"])

def read(rows, index, growth):
    before = own_kb()
    assert all(index[rows[i][0]] == rows[i][1] for i in range(len(rows)))
    growth.value = own_kb() - before

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    rows = onecopy.share((f"train/{i}.jpg", i) for i in range(150_000))
    growth = context.Value("q")
    worker = context.Process(target=read, args=(rows, onecopy.share(dict(rows)), growth))
    worker.start()
    worker.join()
    print(growth.value)
    sys.exit(worker.exitcode)
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_reads_every_row_does_not_grow(tmp_path, method):
    (tmp_path / "reader.py").write_text(READER)
    assert int(subprocess.check_output([sys.executable, tmp_path / "reader.py", method])) < 2000


def test_a_short_list_of_images_or_small_arrays_is_shared_when_it_is_heavy():
    images = [Image.new("RGB", (100, 100), number) for number in range(40)]
    arrays = [np.full(1000, number) for number in range(200)]
    shared = share(SimpleNamespace(images=images, arrays=arrays, few=images[:3]))
    assert [type(rows) for rows in vars(shared).values()] == [SharedList, SharedList, list]
    assert shared.images[7] == images[7] and shared.arrays[9].tolist() == [9] * 1000
