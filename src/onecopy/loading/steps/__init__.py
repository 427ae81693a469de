"""torchvision's transforms as operations on bytes. A new one is one function under `@fuses`."""

from onecopy.loading.steps import augment, colors, geometry, tensors  # noqa: F401
