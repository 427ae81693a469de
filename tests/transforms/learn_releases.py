"""Add the digests of torchvision's and timm's steps to `known.txt`, so that they are fused.

    python tests/transforms/learn_releases.py [FOLDER ...]

With no folder it reads the installed releases. A folder is the result of `pip install --no-deps --target`,
and needs no matching torch. "Adding a release" in docs/fuse.md says what to check before you commit.
"""

import importlib
import multiprocessing
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

from onecopy.transforms.steps import recognition

HEADING = "# Each class, with the digests that it has in the known releases. learn_releases.py writes this.\n"


def class_names():
    from onecopy.transforms.containers import CONTAINERS
    from onecopy.transforms.steps import known

    names = {*map(recognition.full_name, [*known._BY_CLASS, *CONTAINERS]), *known._TIMM}
    return {name for name in names if not name.startswith("torch.")} | {"timm.data.auto_augment.AugmentOp"}


def digests_in(folder, names):
    if folder:  # A package's own `__init__` would load its compiled code and its models.
        package = "timm" if Path(folder, "timm").is_dir() else "torchvision"
        names = [name for name in names if name.startswith(package)]
        for bare in ("timm", "timm.data") if package == "timm" else ("torchvision",):
            spec = PathFinder.find_spec(bare, [str(Path(folder, *bare.split(".")[:-1]))])
            sys.modules[bare] = module_from_spec(spec)
    found = {}
    for name in names:
        module, _, attribute = name.rpartition(".")
        found[name] = getattr(importlib.import_module(module), attribute, None)
    return {name: recognition.Libraries().digest(kind) for name, kind in found.items() if kind}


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
    lines = (" ".join([name, *known[name]]) + "\n" for name in names if name in known)
    Path(recognition.__file__).with_name("known.txt").write_text(HEADING + "".join(lines))


if __name__ == "__main__":
    main(sys.argv[1:])
