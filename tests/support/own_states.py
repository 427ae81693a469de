"""Image datasets that choose their own state, and parts of one, which every release can make and pickle."""

import onecopy
from support import user_code as user
from support.cached_datasets import ROOT, rows
from support.stored import KEEP, described, files_read, photo_paths, samples_of


class Restoring(onecopy.ImageFolder):
    def __setstate__(self, state):
        vars(self).update(state)


class Choosing(onecopy.ImageList):
    def __getstate__(self):
        return {**vars(self), "handle": None}


class Reading(Restoring):
    """Its loader needs an attribute, which it lacks while it is being unpickled."""

    def __init__(self, **options):
        self.mode = "L"
        super().__init__(ROOT, loader=self.read, **options)

    def read(self, path):
        return user.open_rgb(path).convert(self.mode)


def make_all():
    folder, edited = onecopy.ImageFolder(ROOT, size=9, **KEEP), Restoring(ROOT, size=10, **KEEP)
    edited.samples.reverse()
    return {
        "restoring": Restoring(ROOT, size=8, **KEEP),
        "edited": edited,
        "choosing": Choosing(rows(), ROOT, **KEEP),
        "with a loader": Choosing(rows(), ROOT, loader=user.open_gray, **KEEP),
        "reading": Reading(**KEEP),
        "loader": folder.loader,
        "samples": folder.samples,
        "targets": folder.targets,
    }


def describe_all(made):
    """Return what each gives, and the files that were read for that."""
    paths = photo_paths()
    made["reading"][0]  # It opens, and so probes, at its first use.
    with files_read() as loaded:
        found = {
            name: (samples_of(each), samples_of(each.with_transform(None)), list(each.targets))
            for name, each in made.items()
            if isinstance(each, Restoring | Choosing)
        }
        found["loader"] = [described(made["loader"](path)) for path in paths]
    return repr([found, list(made["samples"]), list(made["targets"])]), loaded
