"""The C extension, if it was built. Without it, the same calls run on OpenCV, Pillow and torch.

`ONECOPY_KERNELS=library` leaves the extension unused, and `ONECOPY_KERNELS=portable` its AVX2 code.
"""

from __future__ import annotations

import importlib
import os
from types import ModuleType

import PIL

from onecopy.errors import ArgumentError


def _load() -> tuple[ModuleType | None, str]:
    """Return the extension, or None and the reason."""
    choice = os.environ.get("ONECOPY_KERNELS", "")
    if choice not in ("", "portable", "library"):
        raise ArgumentError(
            f"ONECOPY_KERNELS is {choice!r}.", remedy="Unset it, or set it to 'portable' or 'library'."
        )
    if choice == "library":
        return None, "ONECOPY_KERNELS=library turns the C extension off"
    try:
        module = importlib.import_module("onecopy.transforms.imaging._kernels")
    except ImportError as error:
        problem = "was not built" if isinstance(error, ModuleNotFoundError) else f"does not load ({error})"
        return None, (
            f"the C extension {problem}. Install a C compiler and Python's headers, then reinstall onecopy "
            "with pip's --no-cache-dir"
        )
    module.use_portable(choice == "portable")
    module.match_pillow(int(PIL.__version__.partition(".")[0]))
    return module, ""


kernels, _why_missing = _load()


def describe() -> str:
    """Say in one line which kernels do the pixel work, and how to get quicker ones."""
    if kernels is None:
        return f"library kernels, which are slower: {_why_missing}"
    return f"compiled kernels ({kernels.instruction_set()})"
