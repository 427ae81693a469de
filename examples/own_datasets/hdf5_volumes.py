"""Volumes in data/scans.h5.

The file is opened in `__getitem__`, since an open handle cannot be pickled for workers, and is not safe
across `fork`. Only a sample that is not cached yet pays for that.
"""

import h5py

import onecopy


class Volumes:
    def __init__(self, path):
        self.path = path
        with h5py.File(path) as file:
            self.labels = file["labels"][:]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        with h5py.File(self.path) as file:
            return file["volumes"][index], self.labels[index]


train = Volumes("data/scans.h5")
train = onecopy.cache(train, "scans")  # added

if __name__ == "__main__":
    print(onecopy.warm(train))
