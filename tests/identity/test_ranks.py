"""Sources that hold other libraries' objects get one cache in processes that hash text differently."""

import subprocess
import sys

import pytest
from support import environment

PROGRAM = """
import glob, os, threading, zipfile
import albumentations as A, cv2, datasets, h5py, numpy as np, onecopy, timm.data, xarray

paths = sorted(glob.glob("photos/*/*.jpg"))
if not os.path.exists("a.h5"):
    with h5py.File("a.h5", "w") as file, zipfile.ZipFile("a.zip", "w") as archive:
        file["x"] = np.arange(12)
        for path in paths:
            archive.write(path)
    xarray.Dataset({"t": ("time", np.arange(12.0))}).to_netcdf("a.nc", engine="scipy")

class Source:
    def __init__(self, held, read):
        self.held, self.read, self.rank = held, read, os.environ["PYTHONHASHSEED"]
    def __len__(self):
        return 12
    def __getitem__(self, index):
        return self.read(self.held, index)

sources = {
    "albumentations": Source(A.Resize(8, 8), lambda resize, i: resize(image=cv2.imread(paths[i]))["image"]),
    "h5py": Source(h5py.File("a.h5"), lambda file, i: file["x"][i]),
    "zip": Source(zipfile.ZipFile("a.zip"), lambda archive, i: archive.read(paths[i])),
    "xarray": Source(xarray.open_dataset("a.nc"), lambda data, i: data.isel(time=i).to_array().values),
    "lock": Source(threading.Lock(), lambda lock, i: (lock.locked(), i)),
    "set": Source(set(paths), lambda known, i: paths[i] in known),
    "timm": timm.data.ImageDataset("photos", transform=timm.data.create_transform(16)),
    "datasets": datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image()),
}
for name, source in sources.items():
    dataset = onecopy.cache(source, name, keep=True, directory="kept")
    read = onecopy.memoize(source.__getitem__, keep=True, directory=f"kept/{name}")
    found = onecopy.stats(dataset).cached
    for index in range(12):
        dataset[index], read(index)
    print(name, found, onecopy.stats(read).cached)
"""


def test_a_second_process_finds_what_the_first_has_stored(folder):
    for library in ("albumentations", "datasets", "h5py", "timm", "xarray"):
        pytest.importorskip(library)
    for seed, stored in (("1", 0), ("2", 12)):
        command = [sys.executable, "-W", "always", "-c", PROGRAM]
        result = subprocess.run(
            command, cwd=folder.parent, env=environment(PYTHONHASHSEED=seed), capture_output=True, text=True
        )
        assert result.returncode == 0 and "OnecopyWarning" not in result.stderr, result.stderr
        rows = [line.split() for line in result.stdout.splitlines()]
        assert [int(found) for _, found, _ in rows] == [stored] * 8
        # xarray fills caches of its own at a read, and the calls before that have keys of their own.
        assert all(int(count) == 12 or (name == "xarray" and int(count) > 12) for name, _, count in rows)
