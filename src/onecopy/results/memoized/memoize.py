"""`memoize`: `functools.cache` for all processes of a job."""

from __future__ import annotations

import copyreg
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import reduce, update_wrapper
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from onecopy.attributes import is_a
from onecopy.errors import UnsupportedError
from onecopy.identity.dependencies import UNBOUND
from onecopy.identity.hashing import version_digest
from onecopy.identity.job import is_sent_whole
from onecopy.memory.segments.header import Identity, State
from onecopy.results.memoized.opening import identity_of, open_cache
from onecopy.results.memoized.options import MemoizeOptions
from onecopy.stored_names import public

if TYPE_CHECKING:
    from onecopy.datasets.images.image_store import Size
    from onecopy.datasets.statistics import Stats

R = TypeVar("R")

_FIRST_ARGUMENT: Any = object()  # in place of the instance, where a method is called through its class


@public
class Memoized(Generic[R]):
    """What `memoize` returns. Call it as you call the function.

    Example:
        >>> read: onecopy.Memoized = onecopy.memoize(cv2.imread)
        >>> read.warm(paths)
    """

    __wrapped__: Callable[..., R]

    def __init__(self, function: Callable[..., R], options: MemoizeOptions, identity: Identity) -> None:
        update_wrapper(self, function, updated=())
        unbound = function.__func__ if isinstance(function, types.MethodType) else function
        self._cache = open_cache(unbound, options, identity)
        self._instance = function.__self__ if isinstance(function, types.MethodType) else UNBOUND
        self._cache.contexts.instance = self._instance

    def __set_name__(self, owner: type, name: str) -> None:
        if type(self.__wrapped__) is types.FunctionType:
            self._cache.contexts.owner = owner

    def __call__(self, /, *args: object, **kwargs: object) -> R:
        if args and self._is_instance(args[0]):
            return self._cache.call(args[0], args[1:], kwargs)  # type: ignore[no-any-return]
        return self._cache.call(self._instance, args, kwargs)  # type: ignore[no-any-return]

    def _is_instance(self, first: object) -> bool:
        """Tell whether a call's first argument is its `self` or `cls`, whose attributes belong in the key."""
        if self._instance is UNBOUND:  # From Python 3.13, a classmethod passes its class without `__get__`.
            return is_a(first, type) and type(self.__wrapped__) is types.FunctionType
        return self._instance is _FIRST_ARGUMENT

    def __get__(self, instance: object, owner: type | None = None) -> Memoized[R]:
        if type(self.__wrapped__) is not types.FunctionType:
            return self
        bound = object.__new__(Memoized)
        bound.__dict__ = {**self.__dict__, "_instance": _FIRST_ARGUMENT if instance is None else instance}
        if instance is not None:
            bound.__wrapped__ = types.MethodType(self.__wrapped__, instance)
        return bound

    def warm(
        self, items: Iterable[object], *, workers: int | None = None, progress: bool | None = None
    ) -> Stats:
        """Call the function once for each item that is not cached yet. Files go in their order on the disk.

        Args:
            items: Each is the one argument of a call, such as a path or an index.
            workers: How many threads call at once. The default suits disks and network mounts, but is none
                if the function reads an object such as an open file. With 0, no thread is started.
            progress: False shows nothing. Otherwise there is a bar on a terminal, and plain lines elsewhere.

        Returns:
            How many items there are, how many are cached, and for how many the function returned None.

        Example:
            >>> read.warm(frame["path"]).cached
            1281167
        """
        from onecopy.results.memoized.warming import warm_calls  # It imports torch.

        if self._instance is _FIRST_ARGUMENT:
            raise UnsupportedError(
                f"{self._cache.name} is a method.",
                remedy="Warm it on an instance, as in dataset.load.warm(paths).",
            )
        return warm_calls(self._cache, self._instance, items, workers, progress)

    def _count_(self) -> tuple[int, int, int]:
        """Tell `stats` how many results are stored, their bytes, and the bytes given back."""
        store = self._cache.store
        return self._cache.count(), store.nbytes, store.state[State.GIVEN_BACK]

    def _options_(self) -> object:
        """Return what bears on the results besides the function."""
        options = self._cache.options
        return options.version, options.images and options.images.key, options.allow_random

    def _fingerprint_(self) -> object:
        return self._cache.store.segment.identity.key, self.__wrapped__

    def __reduce__(self, *, with_store: bool = False) -> str | tuple[Any, ...]:
        function, cache = self.__wrapped__, self._cache
        name = getattr(function, "__qualname__", "")
        if isinstance(function, types.MethodType):
            declared = inspect.getattr_static(type(function.__self__), function.__name__, None)
            if getattr(declared, "_cache", None) is cache:
                return getattr, (function.__self__, function.__name__)
        elif not is_sent_whole(self):  # A decorated function has given its name to this object.
            *path, last = name.split(".")
            holder = reduce(
                lambda value, part: getattr(value, part, None), path, sys.modules.get(self.__module__)
            )
            if getattr(getattr(holder, last, None), "_cache", None) is cache:
                return (getattr, (holder, last)) if path else name
        # A pickle would look a method up on its object, where this wrapper may have taken its place.
        is_bound = isinstance(function, types.MethodType) and not is_a(function.__self__, type)
        state = {
            "function": function.__func__ if is_bound else function,  # type: ignore[attr-defined]
            "instance": self._instance if is_bound else None,
            "arguments": cache.options.arguments(),
            # It cannot be worked out at the load, when the function's object may still be empty.
            "identity": asdict(cache.store.segment.identity),
            "store": cache.store if with_store else None,
        }
        return copyreg.__newobj__, (Memoized,), state  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        options, identity = MemoizeOptions.of(**state["arguments"]), Identity(**state["identity"])
        function, instance = state["function"], state["instance"]
        bound = function if instance is None else types.MethodType(function, instance)
        Memoized.__init__(self, bound, options, identity)

    def __repr__(self) -> str:
        return f"onecopy.memoize({self._cache.name})"


# The store comes along, since the sender may let go of it before the receiver looks for it.
ForkingPickler.register(Memoized, lambda function: function.__reduce__(with_store=True))


@overload
def memoize(function: Callable[..., R], **options: Any) -> Memoized[R]: ...
@overload
def memoize(function: None = None, **options: Any) -> Callable[[Callable[..., R]], Memoized[R]]: ...
@public
def memoize(
    function: Callable[..., R] | None = None,
    *,
    version: object = None,
    allow_random: bool = False,
    size: Size | None = None,
    interpolation: str = "bilinear",
    store: str | None = None,
    max_bytes: int | str | None = None,
    keep: bool = False,
    directory: str | os.PathLike[str] | None = None,
    **unknown: object,
) -> Any:
    """Keep the results of a function in memory that all ranks and workers of a job share.

    A call's key is the function's code, the globals and attributes of `self` that this code reads, the
    arguments, and the files that any of those name. Each result is the caller's own. None is not stored, nor
    is an exception, nor a call that drew random numbers or changed something. A few hits are loaded again
    and compared.

    Args:
        function: A function or method that reads, such as `cv2.imread`. Leave it out to get a decorator.
        version: Any plain value. Shares the results with other jobs that give the same. Change it after an
            edit that the key cannot show, such as to a file that no text names.
        allow_random: Stores a call that drew random numbers too, and so freezes that draw.
        size: Resizes the one image in each result, to a shorter side or to (height, width).
        interpolation: The filter for `size`, such as "bicubic" or "nearest".
        store: "pixels", or "jpeg" to hold that image in a tenth of the room, with some loss.
        max_bytes: Limits the cache, as in "20GB". Once it is full, new calls run each time.
        keep: Keeps the cache after the job ends.
        directory: Holds the cache in a file there, in place of RAM.

    Example:
        >>> read = onecopy.memoize(cv2.imread)
        >>> dataset.load_image = onecopy.memoize(dataset.load_image, size=640)
        >>> class Mosaic(Dataset):
        ...     @onecopy.memoize(keep=True)
        ...     def load(self, path): ...
    """
    placement = {"max_bytes": max_bytes, "keep": keep, "directory": directory, **unknown}
    digest = version_digest(version)
    options = MemoizeOptions.of(digest, size, store, allow_random, interpolation, **placement)

    def wrap(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(wrap(function.__func__))
        if isinstance(function, Memoized):  # A notebook's cell has run twice.
            function = function.__wrapped__
        return Memoized(function, options, identity_of(function, options))

    return wrap if function is None else wrap(function)
