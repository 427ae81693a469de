"""Add the digests of the libraries' steps to `known.txt`, so that they are fused.

    python tests/transforms/learn_releases.py [FOLDER ...]

With no folder it reads the installed releases. A folder is the result of `pip install --no-deps --target`,
and needs no matching torch. timm's and open_clip's steps call torchvision's functions, so FOLDER:FOLDER reads
one of their releases with one of torchvision's.
Albumentations' folder must also hold the albucore that it pins.

"Adding a release" in docs/fuse.md says what to check before you commit.
"""

import importlib
import multiprocessing
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

from onecopy.transforms.steps import recognition

HEADING = "# Each class, with the digests that it has in the known releases. learn_releases.py writes this.\n"
# Their own `__init__` would load compiled code and models.
BARE = {
    "torchvision": ["torchvision", "torchvision.ops"],
    "timm": ["timm", "timm.data"],
    "open_clip": ["open_clip"],
}


def class_names():
    from onecopy.transforms import containers
    from onecopy.transforms.steps import known

    names = {*map(recognition.full_name, [*known._BY_CLASS, *containers.CONTAINERS]), *known._BY_NAME}
    names |= containers._BY_NAME.keys()
    return {name for name in names if not name.startswith("torch.")} | {"timm.data.auto_augment.AugmentOp"}


def albumentations_digests(folder):
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    sys.path[:0] = [folder] if folder else []
    import albumentations.pytorch

    from onecopy.transforms.albumentations_compose import classes_in

    kinds = classes_in(albumentations)
    return {recognition.full_name(kind): recognition.Libraries().digest(kind) for kind in kinds}


def digests_in(folder, names):
    if folder and Path(folder, "albumentations").is_dir():
        return albumentations_digests(folder)
    for each in folder.split(":") if folder else ():
        package = next(name for name in recognition.LIBRARIES if Path(each, name).is_dir())
        for bare in BARE[package]:
            spec = PathFinder.find_spec(bare, [str(Path(each, *bare.split(".")[:-1]))])
            sys.modules[bare] = module_from_spec(spec)
    if folder:
        names = [
            name
            for name in names
            if any(Path(each, name.split(".")[0]).is_dir() for each in folder.split(":"))
        ]
    found = {}
    for name in names:
        module, _, attribute = name.rpartition(".")
        found[name] = getattr(importlib.import_module(module), attribute, None)
    digests = {name: recognition.Libraries().digest(kind) for name, kind in found.items() if kind}
    return digests if folder else digests | albumentations_digests(None)


def main(folders):
    names, known = sorted(class_names()), recognition.known_digests()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo"])
    for folder in folders or [None]:
        with context.Pool(1) as pool:
            found = pool.apply(digests_in, (folder, names))
        new = [name for name, digest in found.items() if digest not in known.setdefault(name, [])]
        print(f"{folder or 'installed'}: {len(new)} of {len(found)} are new", *new, sep="\n  ")
        for name in new:
            known[name].append(found[name])
    names = sorted({*names, *(name for name in known if name.startswith("albumentations."))})
    lines = (" ".join([name, *known[name]]) + "\n" for name in names if name in known)
    Path(recognition.__file__).with_name("known.txt").write_text(HEADING + "".join(lines))


if __name__ == "__main__":
    main(sys.argv[1:])
