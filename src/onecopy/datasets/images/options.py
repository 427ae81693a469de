"""The checked arguments of `ImageFolder` and `ImageList`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from torchvision.datasets.folder import default_loader, pil_loader

from onecopy.datasets.failures import check_on_error
from onecopy.datasets.images.image_store import ImageStore, Interpolation, Size
from onecopy.errors import ArgumentError
from onecopy.identity.hashing import version_digest
from onecopy.memory.segments.placement import Placement
from onecopy.samples import check_callable
from onecopy.stored_names import former_names

__getattr__ = former_names(__name__)

FileLoader = Callable[[str], object]


@dataclass(frozen=True)
class ImageOptions:
    image_store: ImageStore
    loader: FileLoader | None
    version: str  # a digest
    on_error: str
    placement: Placement
    suffix: str = ""
    label_dtype: str | None = None  # of the tensor that holds a row's labels, where it has several

    @classmethod
    def of(
        cls,
        loader: FileLoader | None,
        size: Size | None,
        interpolation: Interpolation,
        store: str | None,
        version: object,
        on_error: str,
        placement: Placement,
    ) -> ImageOptions:
        loader = None if loader in (default_loader, pil_loader) else check_callable("loader", loader)
        if loader is not None and store == "file":
            raise ArgumentError(
                "store='file' keeps the bytes on disk, but loader= opens files itself.",
                remedy="Leave store out, to cache what the loader returns.",
            )
        image_store = ImageStore.of(store or (None if loader is None else "pixels"), size, interpolation)
        return cls(image_store, loader, version_digest(version), check_on_error(on_error), placement)

    @property
    def transient(self) -> Placement:
        """Where rows and indexes go, which are cheap to make again."""
        return Placement(directory=self.placement.directory)

    def placed(self, placement: Placement) -> ImageOptions:
        """Take over the placement arguments that are not at their defaults."""
        defaults = asdict(Placement.of())
        given = {name: value for name, value in asdict(placement).items() if value != defaults[name]}
        return replace(self, placement=replace(self.placement, **given))

    def arguments(self) -> dict[str, Any]:
        """Return what `from_arguments` takes, in built-in types but for the user's loader."""
        return {**vars(self), "image_store": asdict(self.image_store), "placement": asdict(self.placement)}

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> ImageOptions:
        image_store, placement = (
            ImageStore(**arguments["image_store"]),
            Placement.of(**arguments["placement"]),
        )
        return cls(**{**arguments, "image_store": image_store, "placement": placement})
