"""Our own objects keep their place in keys, and need no migration when today's code has stored them."""

import importlib
import pickle
import pickletools
import textwrap

import numpy as np
import pandas
import pytest
import support
import torch
from support import user_code as user
from support.cached_datasets import ROOT, rows
from support.own_states import Restoring
from support.stored import KEEP, load, save
from torchvision import transforms as T

import onecopy

ROWS = [(f"{number}.jpg", number) for number in range(900)]
FUNCTIONS = "audit", "fuse", "read_file_list", "share", "stats", "warm"
DEFINITIONS = *FUNCTIONS, "cache", "memoize", "once", "ImageFolder", "ImageList", "Loader", "SharedList"


def our_objects(**placement):
    folder = onecopy.ImageFolder(ROOT, onecopy.fuse(T.Compose([T.Resize(4)])), size=8, **placement)
    listed = onecopy.ImageList(
        [(path[:-4], label) for path, label in rows()], ROOT, suffix=".jpg", **placement
    )
    shared, mapping = onecopy.share(ROWS), onecopy.share(dict(ROWS))
    loader = onecopy.Loader(range(9), 2, shuffle=True, num_workers=0, seed=1)
    own = Restoring(ROOT, loader=user.open_gray, **placement)
    for each in folder, listed, loader, own:
        list(each)
    return {
        "images": (folder, listed, own),
        "rows": (folder.samples, folder.targets, listed.samples),
        "lists": (shared, shared.column(0), shared.__getitem__),
        "dicts": (mapping, mapping.keys(), mapping.values(), mapping.items(), mapping.get),
        "arrays": list(map(onecopy.share, [np.arange(9000), np.array(ROWS, object), torch.arange(9000)])),
        "frames": list(map(onecopy.share, [pandas.DataFrame(ROWS), pandas.Series(range(9000))])),
        "fused": onecopy.fuse(user.crop()),
        "loaders": (loader, onecopy.Loader(range(9), num_workers=0, seed=1)),
        "samplers": (
            onecopy.DistributedSampler(range(3), 2, 1, weights=[1, 2, 3]),
            onecopy.MachineSampler(range(9), 2, 1),
            onecopy.DistributedSampler(range(9)),
            onecopy.MachineSampler(range(9)),
        ),
        "reports": (onecopy.stats(folder), onecopy.audit(user.Lines("data/names.csv", 9000))),
        "texts": (onecopy.fuse(user.crop()).explain(), onecopy.SampleError("a problem.", remedy="A remedy.")),
    }


def keys(module):
    hashing = importlib.import_module(module)
    names = [hashing.qualified_name(getattr(onecopy, name)) for name in DEFINITIONS]
    return names, {name: hashing.fingerprint(value) for name, value in our_objects().items()}


def test_fingerprints_and_names_are_the_releases(second_release, today):
    assert today(keys, "onecopy.identity.hashing") == second_release(keys, "onecopy.serialization.keys")


def save_views():
    mapping = onecopy.share(dict(ROWS))
    save([mapping.keys(), mapping.values(), mapping.items()])


def load_views():
    return list(map(list, load()))


def test_the_saved_views_of_a_shared_dict_load(second_release, today):
    second_release(save_views)
    assert today(load_views) == today(load_views) == [*map(list, zip(*ROWS)), ROWS]


def names_in_pickles():
    data = pickle.dumps([our_objects(), [getattr(onecopy, name) for name in FUNCTIONS]], protocol=2)
    names = (name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL")
    return {name.replace(" ", ".").removeprefix("onecopy.") for name in names if name.startswith("onecopy")}


def test_todays_pickles_hold_only_public_and_stored_names(today):
    stored = importlib.import_module("onecopy.stored_names").STORED
    assert today(names_in_pickles) - {*onecopy.__all__, *stored} == {"errors.SampleError"}


def use_ours(placement):
    save([made := our_objects(**placement), made["images"][0].loader])
    for dataset in load()[0]["images"]:
        list(dataset)


@pytest.fixture
def migrations_entered(run_today, project):
    """Runs in a process of its own, so that what our modules import counts too."""
    program = """
        import sys
        from tests.migrations.test_our_objects import KEEP, use_ours
        for placement in {}, KEEP, KEEP:
            use_ours(placement)
        print(*(name for name in sys.modules if name.startswith("onecopy.migrations")))
    """
    prelude = f"import sys; sys.path.append({str(support.ROOT)!r})\n"
    return lambda: run_today(prelude + textwrap.dedent(program), cwd=project).split()


def test_ordinary_use_enters_no_migration(migrations_entered):
    assert migrations_entered() == []


def keep_ours():
    our_objects(**KEEP)


def test_a_store_of_format_2_needs_no_migration_but_for_loaders(second_release, migrations_entered):
    second_release(keep_ours)
    entered = {name.rpartition(".")[2] for name in migrations_entered()}
    assert entered & {"kept_loaders", "image_stores", "time_stamps"} == {"kept_loaders"}
