"""User code under onecopy's decorators. Importing it opens kept caches in the working directory."""

import onecopy
from support.stored import KEEP, photo_paths
from support.user_code import open_array


@onecopy.memoize(**KEEP)
def read(path):
    return open_array(path)


class Mosaics:
    side = 10

    def __init__(self):
        self.paths = photo_paths()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.by_index(index), self.by_index(index - 1)

    @onecopy.memoize(**KEEP)
    def by_index(self, index):
        return open_array(self.paths[index], self.side)

    @staticmethod
    @onecopy.memoize(**KEEP)
    def static(path):
        return open_array(path, 9)


@onecopy.once(**KEEP)
def lines(path):
    with open(path) as file:
        return file.readlines() * 30


@onecopy.once(**KEEP)
class Index:
    def __init__(self, path):
        with open(path) as file:
            self.rows = file.readlines() * 30


class Catalog:
    def __init__(self, path):
        self.path = path

    @onecopy.once(**KEEP)
    def lines(self, times):
        with open(self.path) as file:
            return file.readlines() * times
