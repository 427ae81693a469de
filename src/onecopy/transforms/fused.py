"""`fuse`: a quicker version of a transform, for any code that calls one."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from onecopy.attributes import is_a
from onecopy.errors import UnsupportedError
from onecopy.identity.hashing import qualified_name
from onecopy.identity.rounding import has_fused
from onecopy.stored_names import public
from onecopy.text import Explanation
from onecopy.transforms.imaging import deferred
from onecopy.transforms.imaging.forms import RGB
from onecopy.transforms.node import Transform
from onecopy.transforms.own_code import Precompiled
from onecopy.transforms.pipeline import Pipeline


@public
def fuse(transform: Transform) -> FusedTransform:
    """Return a quicker version of a transform, which gives the same results from the same random draws.

    The steps of torchvision, timm and open_clip that onecopy knows are merged and run by SIMD kernels.
    Others run as written. Pixels may differ by rounding, masks are exact, and `transform` is not changed.

    Args:
        transform: A `Compose`, a single step, or code of yours that calls some, such as a preset or a
            maker of two views.

    Example:
        >>> fast = onecopy.fuse(v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]))
        >>> image, mask = fast(image, mask)
        >>> print(fast.explain())
        RandomResizedCrop     fused
        RandomHorizontalFlip  fused
    """
    if not callable(transform):
        raise UnsupportedError(
            f"fuse was given a {type(transform).__name__}, which cannot be called.",
            remedy="Pass a transform, such as a Compose.",
        )
    deferred.import_now()
    original = unfused(transform)
    has_items = any(hasattr(type(original), name) for name in ("__len__", "__iter__", "__getitem__"))
    return _FusedSequence(original) if has_items else FusedTransform(original)


def unfused(transform: object) -> Any:
    """Return the original of a fused transform, and anything else as it is."""
    return transform.__wrapped__ if is_a(transform, FusedTransform) else transform  # type: ignore[attr-defined]


class FusedTransform(Precompiled):
    """What `fuse` returns. It has the attributes of the original, and passes its `isinstance`."""

    _pipeline: Pipeline

    def __init__(self, transform: Transform) -> None:
        vars(self).update(__wrapped__=transform, _pipeline=Pipeline(transform))

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        has_fused.set(True)
        return self._pipeline(*args, **kwargs)

    def explain(self, *example: object) -> Explanation:
        """Say for each step whether it is fused, and if not, why.

        Args:
            example: Arguments such as the transform will get. The default is one RGB PIL image.

        Example:
            >>> print(fast.explain(image, mask))
        """
        return Explanation("\n".join(self._pipeline.explain(*example or (RGB,))))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Python's protocols, such as `__deepcopy__`, are not the original's.
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == unfused(other)  # type: ignore[no-any-return]

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __copy__(self) -> FusedTransform:
        return fuse(copy.copy(self.__wrapped__))

    def __reduce__(self) -> tuple[Any, ...]:
        return fuse, (self.__wrapped__,)

    def _fingerprint_(self) -> object:
        """The form of its pickle, whatever `isinstance` takes it for."""
        return qualified_name(type(self)), qualified_name(fuse), [(self.__wrapped__,)]

    def __repr__(self) -> str:
        return f"fuse({self.__wrapped__!r})"


class _FusedSequence(FusedTransform):
    """Only an original with items gives these methods, by which datasets tell a list of views from one."""

    def __len__(self) -> int:
        return len(self.__wrapped__)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__wrapped__)  # type: ignore[call-overload,no-any-return]

    def __getitem__(self, key: object) -> Any:
        return self.__wrapped__[key]  # type: ignore[index]
