"""Libraries' functions whose results follow from a file alone, and so are the machine's and need no check."""

import sys
from functools import partial

from onecopy.attributes import attributes
from onecopy.system.patches import unhooked

_READERS = {
    "PIL.Image": ("open",),
    "cv2": ("imread", "imdecode"),
    "torchvision.datasets.folder": ("default_loader", "pil_loader"),
    "torchvision.io": ("decode_image", "read_image"),
    "numpy": ("load",),
    "soundfile": ("read",),
    "SimpleITK": ("ReadImage",),
    "nibabel": ("load",),
}


def is_reader(function: object) -> bool:
    readers = (
        getattr(sys.modules.get(module), name, None) for module, names in _READERS.items() for name in names
    )
    return any(_inside(function) is _inside(reader) for reader in readers)


def _inside(function: object) -> object:
    """Look through partials, and through our own wrapper, which may have taken a reader's name."""
    while type(function) is partial or hasattr(type(function), "_count_"):
        function = function.func if type(function) is partial else attributes(function).get("__wrapped__")
    return unhooked(function)
