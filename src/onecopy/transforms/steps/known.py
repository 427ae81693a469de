"""Which transforms have a fused step. They are known by exact type, so a subclass runs as written."""

from __future__ import annotations

from torchvision import transforms as v1
from torchvision.transforms import v2

from onecopy.transforms.geometry import Unfusable
from onecopy.transforms.steps import (
    color,
    conversions,
    crops,
    erasing,
    open_clip_steps,
    policies,
    resizes,
    timm_policies,
    warps,
)
from onecopy.transforms.steps.base import LibraryTransform, Step, obstacle_in, require
from onecopy.transforms.steps.recognition import Definition, definition_of, full_name

# By the name that the transform has in v1, v2 or both.
TORCHVISION: dict[str, type[Step]] = {
    "RandomResizedCrop": resizes.RandomResizedCrop,
    "Resize": resizes.Resize,
    "RandomResize": resizes.RandomResize,
    "RandomShortestSize": resizes.RandomShortestSize,
    "ScaleJitter": resizes.ScaleJitter,
    "CenterCrop": crops.CenterCrop,
    "RandomCrop": crops.RandomCrop,
    "Pad": crops.Pad,
    "RandomZoomOut": crops.RandomZoomOut,
    "RandomHorizontalFlip": crops.HorizontalFlip,
    "RandomVerticalFlip": crops.VerticalFlip,
    "RandomRotation": warps.RandomRotation,
    "RandomAffine": warps.RandomAffine,
    "RandomPerspective": warps.RandomPerspective,
    "ColorJitter": color.ColorJitter,
    "RandomPhotometricDistort": color.RandomPhotometricDistort,
    "RandomChannelPermutation": color.RandomChannelPermutation,
    "Grayscale": color.Grayscale,
    "RandomGrayscale": color.RandomGrayscale,
    "RGB": color.ToRgb,
    "GaussianBlur": color.GaussianBlur,
    **dict.fromkeys(color.SINGLE_OPERATIONS, color.SingleOperation),
    "AutoAugment": policies.AutoAugment,
    "RandAugment": policies.RandAugment,
    "TrivialAugmentWide": policies.RandAugment,
    "Identity": conversions.Identity,
    "ToTensor": conversions.ToTensor,
    "PILToTensor": conversions.PILToTensor,
    "ToImage": conversions.ToImage,
    "ToPILImage": conversions.ToPILImage,
    "ToPureTensor": conversions.ToPureTensor,
    "ToDtype": conversions.ToDtype,
    "ConvertImageDtype": conversions.ToDtype,
    "Normalize": conversions.Normalize,
    "RandomErasing": erasing.RandomErasing,
}
_BY_CLASS = {
    getattr(module, name): step
    for module in (v1, v2)
    for name, step in TORCHVISION.items()
    if getattr(getattr(module, name, None), "__name__", "") == name
}

# By name, since timm and open_clip are no dependencies.
_BY_NAME: dict[str, type[Step]] = {
    "timm.data.transforms.RandomResizedCropAndInterpolation": resizes.TimmRandomResizedCrop,
    "timm.data.transforms.ResizeKeepRatio": resizes.TimmResizeKeepRatio,
    "timm.data.transforms.CenterCropOrPad": crops.CenterCrop,
    "timm.data.transforms.RandomCropOrPad": crops.TimmRandomCropOrPad,
    "timm.data.transforms.TrimBorder": crops.TimmTrimBorder,
    "timm.data.transforms.MaybeToTensor": conversions.TimmMaybeToTensor,
    "timm.data.transforms.MaybePILToTensor": conversions.TimmMaybePILToTensor,
    "timm.data.auto_augment.RandAugment": timm_policies.RandAugment,
    "timm.data.auto_augment.AutoAugment": timm_policies.AutoAugment,
    "timm.data.random_erasing.RandomErasing": erasing.TimmRandomErasing,
    "open_clip.transform.ResizeKeepRatio": open_clip_steps.ResizeKeepRatio,
    "open_clip.transform.CenterCropOrPad": crops.CenterCrop,
    "open_clip.transform._convert_to_rgb": open_clip_steps.ConvertToRgb,
    "open_clip.transform.MaybeConvertMode": open_clip_steps.MaybeConvertMode,
    "open_clip.transform.MaybeToTensor": open_clip_steps.MaybeToTensor,
}


def step_class(kind: Definition) -> type[Step] | None:
    return _BY_CLASS.get(kind) or _BY_NAME.get(full_name(kind))


def make_step(transform: LibraryTransform) -> Step:
    """Read a known transform's settings. Raises `Unfusable` if it has to run as written."""
    step = step_class(definition_of(transform))
    assert step is not None
    obstacle = obstacle_in(transform)
    require(not obstacle, obstacle)
    try:
        return step(transform)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Unfusable(f"onecopy cannot read its settings ({error})") from error
