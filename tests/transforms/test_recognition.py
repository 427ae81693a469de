"""A library's step is fused only while its code is what we know, whatever its version says."""

import functools
import shutil
from pathlib import Path

import pytest
import torch
import torchvision
from support import make_folder, photo, run
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.models import ResNet18_Weights
from torchvision.transforms import _functional_pil, v2
from torchvision.transforms import functional as F
from torchvision.transforms.v2.functional import _utils

import onecopy
from onecopy.transforms.containers import CONTAINERS
from onecopy.transforms.steps import known
from onecopy.transforms.steps.recognition import is_known

IMAGE = photo(0)


def test_each_class_of_the_installed_release_is_known():
    """If not, see "Adding a release" in docs/fuse.md."""
    classes = {*known._BY_CLASS, *CONTAINERS} - {torch.nn.Sequential}
    assert not [kind for kind in classes if not is_known(kind)]


def upside_down(*arguments, **named):
    return IMAGE.rotate(180)


def in_library(source):
    """Return a function that seems to be torchvision's own."""
    exec(source, vars(F), found := {})
    return found["hflip"]


def flip_kernels():
    return _utils._KERNEL_REGISTRY[v2.functional.horizontal_flip]


PATCHES = {
    "method": (v1, lambda patch: patch.setattr(v1.RandomHorizontalFlip, "forward", upside_down)),
    "another step's method": (
        v1,
        lambda patch: patch.setattr(v1.RandomHorizontalFlip, "forward", v1.RandomVerticalFlip.forward),
    ),
    "new method": (v1, lambda patch: patch.setattr(v1.RandomHorizontalFlip, "__call__", upside_down)),
    "function": (v1, lambda patch: patch.setattr(F, "hflip", functools.wraps(F.hflip)(lambda image: image))),
    "another function": (v1, lambda patch: patch.setattr(F, "hflip", F.vflip)),
    "function made in its module": (
        v1,
        lambda patch: patch.setattr(F, "hflip", in_library("def hflip(img): return vflip(img)")),
    ),
    "helper's helper": (v1, lambda patch: patch.setattr(_functional_pil, "hflip", upside_down)),
    "container": (v1, lambda patch: patch.setattr(v1.Compose, "__call__", upside_down)),
    "base class": (v2, lambda patch: patch.setattr(v2.Transform, "_call_kernel", upside_down)),
    "setting of the class": (
        v2,
        lambda patch: patch.setattr(v2.RandomHorizontalFlip, "_transformed_types", (torch.Tensor,)),
    ),
    "kernel": (v2, lambda patch: patch.setitem(flip_kernels(), type(IMAGE), upside_down)),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_counts_whenever_it_is_made_and_until_it_is_undone(name, monkeypatch):
    module, apply = PATCHES[name]
    transform = module.Compose([module.RandomHorizontalFlip(1)])
    before, unpatched = onecopy.fuse(transform), transform(IMAGE)
    assert before(IMAGE) == unpatched
    with monkeypatch.context() as patch:
        apply(patch)
        assert before(IMAGE) == onecopy.fuse(transform)(IMAGE) == transform(IMAGE) != unpatched
        assert "patched" in before.explain()
        assert "as written" not in onecopy.fuse(v1.PILToTensor()).explain()
    assert "as written" not in before.explain()


def test_replaced_code_and_a_setting_that_hides_the_classs_count(monkeypatch):
    flip, hidden = v1.RandomHorizontalFlip(1), v2.RandomHorizontalFlip(1)
    onecopy.fuse(flip)
    hidden._transformed_types = (torch.Tensor,)
    monkeypatch.setattr(F.hflip, "__code__", F.vflip.__code__)
    assert onecopy.fuse(flip)(IMAGE) == F.vflip(IMAGE)
    monkeypatch.undo()
    assert onecopy.fuse(hidden)(IMAGE) == IMAGE


def test_a_kernel_for_a_type_of_the_users_own_changes_nothing(monkeypatch):
    class Depth(tv_tensors.TVTensor):
        pass

    monkeypatch.setitem(flip_kernels(), Depth, upside_down)
    assert "as written" not in onecopy.fuse(v2.RandomHorizontalFlip()).explain()


def test_a_preset_does_not_run_a_patched_step_that_it_never_calls(monkeypatch):
    preset = ResNet18_Weights.DEFAULT.transforms()
    monkeypatch.setattr(v1.Resize, "forward", upside_down)
    assert torch.equal(onecopy.fuse(preset)(IMAGE), preset(IMAGE))


def test_loader_follows_a_patch_from_the_next_pass(tmp_path, monkeypatch):
    steps = v1.Compose([v1.RandomHorizontalFlip(1), v1.PILToTensor()])
    dataset = onecopy.ImageFolder(make_folder(tmp_path), steps, size=(32, 32))
    loader = onecopy.Loader(dataset, batch_size=len(dataset))
    ((first, _),) = loader
    monkeypatch.setattr(F, "hflip", F.vflip)
    ((second, _),), ((expected, _),) = loader, DataLoader(dataset, len(dataset))
    assert torch.equal(second, expected) and not torch.equal(second, first)


PROGRAM = """
import sys, torchvision, onecopy
from torchvision import transforms as v1
assert torchvision.__file__.startswith(sys.argv[1])
for step in v1.RandomHorizontalFlip(), v1.RandomVerticalFlip(), v1.CenterCrop(9), v1.Resize(9):
    print("as written" not in onecopy.fuse(step).explain())
"""
EDITS = [
    ("version.py", "__version__ = '", "__version__ = '9"),
    # Two steps change,
    ("transforms/transforms.py", "return F.hflip(img)", "return F.hflip(img) if self.axis else img"),
    ("transforms/_functional_pil.py", "Image.FLIP_TOP_BOTTOM", "Image.FLIP_LEFT_RIGHT"),
    # and the others only look different.
    ("transforms/transforms.py", "class Resize(", "def added():\n    pass\n\n\nclass Resize("),
    ("transforms/transforms.py", "Image to be scaled.", "What to scale."),
    ("transforms/transforms.py", "F.center_crop(img, self.size)", "F.center_crop(  # So.\n img, self.size)"),
    ("transforms/functional.py", "def center_crop(img: Tensor,", "def center_crop(img: Any,"),
    ("transforms/_functional_pil.py", "img should be PIL Image.", "That is no image."),
]


def test_of_a_future_release_only_the_steps_that_have_changed_run_as_written(tmp_path):
    installed = Path(torchvision.__file__).parent
    future = shutil.copytree(installed, tmp_path / "torchvision")
    for libraries in installed.parent.glob("torchvision.libs"):
        (tmp_path / libraries.name).symlink_to(libraries)
    for name, old, new in EDITS:
        text = (future / name).read_text()
        assert old in text
        (future / name).write_text(text.replace(old, new))
    (tmp_path / "program.py").write_text(PROGRAM)  # Python looks for modules beside it first.
    assert run(tmp_path / "program.py", tmp_path).split() == ["False", "False", "True", "True"]
