"""`memoize`: `functools.cache` for the machine."""

from __future__ import annotations

import inspect
import multiprocessing
import os
import sys
import types
from collections.abc import Callable, Iterable
from functools import reduce, update_wrapper
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from onecopy.attributes import is_a
from onecopy.errors import UnsupportedError
from onecopy.identity.code import wrapped_by
from onecopy.identity.dependencies import UNBOUND, Dependencies
from onecopy.identity.hashing import fingerprint, qualified_name
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.results.memoized.call_cache import CallCache, MemoizeOptions
from onecopy.stored_names import pickled_by_stored_name

if TYPE_CHECKING:
    from onecopy.datasets.images.image_store import Size
    from onecopy.datasets.statistics import Stats

R = TypeVar("R")

_FIRST_ARGUMENT: Any = object()  # in place of the instance, where a method is called through its class
_LAZY_KINDS = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)


class Memoized(Generic[R]):
    """What `memoize` returns. Call it as you call the function."""

    __wrapped__: Callable[..., R]

    def __init__(self, cache: CallCache, function: Callable[..., R], instance: object) -> None:
        update_wrapper(self, function, updated=())
        self._cache, self._instance = cache, instance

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

    def _count_(self) -> tuple[int, int]:
        """Tell `stats` how many results are stored, and their bytes."""
        return self._cache.count(), self._cache.store.nbytes

    def _memoized_(self) -> tuple[str, Callable[..., R]]:
        return self._cache.options.identity.key, self.__wrapped__

    _fingerprint_ = _memoized_

    def __reduce__(self) -> str | tuple[Any, ...]:
        function, cache = self.__wrapped__, self._cache
        name = getattr(function, "__qualname__", "")
        if isinstance(function, types.MethodType):
            declared = inspect.getattr_static(type(function.__self__), function.__name__, None)
            if getattr(declared, "_cache", None) is cache:
                return getattr, (function.__self__, function.__name__)
        else:  # A decorated function has given its name to this object.
            *path, last = name.split(".")
            holder = reduce(
                lambda value, part: getattr(value, part, None), path, sys.modules.get(self.__module__)
            )
            if getattr(getattr(holder, last, None), "_cache", None) is cache:
                return (getattr, (holder, last)) if path else name
        # The store comes along, since the sender may let go of it before the receiver looks for it.
        options = {**vars(cache.options), "job_start_ns": cache.stamps.job_start_ns}
        return _restore, (function, options, cache.store)

    def __repr__(self) -> str:
        return f"onecopy.memoize({self._cache.name})"


@overload
def memoize(function: Callable[..., R], **options: Any) -> Memoized[R]: ...
@overload
def memoize(function: None = None, **options: Any) -> Callable[[Callable[..., R]], Memoized[R]]: ...
def memoize(
    function: Callable[..., R] | None = None,
    *,
    version: object = None,
    allow_random: bool = False,
    size: Size | None = None,
    store: str | None = None,
    max_bytes: int | str | None = None,
    keep: bool = False,
    directory: str | os.PathLike[str] | None = None,
    **unknown: object,
) -> Any:
    """Keep the results of a function in memory that the whole machine shares: `functools.cache` for a job.

    A call's key is the function's code, the globals and attributes of `self` that this code reads, and the
    arguments. Text that names a file adds the file's real path, size and time. Each result is the caller's
    own. None is not stored, nor is an exception, nor a call that drew random numbers.

    Args:
        function: A function or method that reads, such as `cv2.imread`. Leave it out to get a decorator.
        version: Change it after an edit that the key cannot show, such as to a file that no text names.
        allow_random: Stores a call that drew random numbers too, and so freezes that draw.
        size: Resizes the one image in each result, to a shorter side or to (height, width).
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
    placement = Placement.of(max_bytes=max_bytes, keep=keep, directory=directory, **unknown)
    edition, images = fingerprint(version, strict=True), None
    if size is not None or store is not None:
        from onecopy.results.images import ResultImages  # It imports torch.

        images = ResultImages.of(size, store)

    def wrap(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(wrap(function.__func__))
        if isinstance(function, Memoized):  # A notebook's cell has run twice.
            function = function.__wrapped__
        definition = _definition_of(function)
        name = qualified_name(definition).removeprefix(".")
        lineage = fingerprint([name, images and images.key, bool(allow_random), _held_by(function)])
        key = fingerprint(["memoize", lineage, edition, getattr(definition, "__code__", None)])
        form = "results of calls" if images is None else f"results with {images.image_store.describe()}"
        # Lambdas share a name, so a kept cache of one must not pass for an earlier state of another's.
        identity = Identity(
            "memoize", name, key, 0, (), edition, key if "<lambda>" in name else lineage, form=form
        )
        return _wrapped(function, MemoizeOptions(identity, placement, images, allow_random))

    return wrap if function is None else wrap(function)


def _definition_of(function: object) -> object:
    """Return the function or class inside any decorators, if it can be memoized."""
    if not callable(function):
        raise UnsupportedError(
            f"memoize takes a function, not a {type(function).__name__}.",
            remedy="Pass the function that reads, and options by keyword. For a dataset, use cache().",
        )
    while (inner := wrapped_by(function)) is not None:
        function = inner
    if any(is_kind(each) for is_kind in _LAZY_KINDS for each in (function, type(function).__call__)):
        raise UnsupportedError(
            f"{qualified_name(function)} is a generator or coroutine function, so nothing can be stored.",
            remedy="Memoize a plain function that returns the values, as in a list.",
        )
    return function if hasattr(function, "__qualname__") else type(function)


def _held_by(function: Any) -> list[bytes]:
    """Digest what a bound method, partial or closure holds and reads, so that each has a store of its own."""
    if isinstance(function, types.FunctionType) and set(function.__code__.co_freevars) <= {"__class__"}:
        return []
    return [value.digest for value in Dependencies(function, UNBOUND, []).values if value.digest]


def _wrapped(
    function: Callable[..., R], options: MemoizeOptions, job_start_ns: int | None = None
) -> Memoized[R]:
    if isinstance(function, types.MethodType):
        return Memoized(CallCache(function.__func__, options, job_start_ns), function, function.__self__)
    return Memoized(CallCache(function, options, job_start_ns), function, UNBOUND)


@pickled_by_stored_name
def _restore(function: Callable[..., R], options: dict[str, Any], store: KeyedStore) -> Memoized[R]:
    options = dict(options)
    job_start_ns = options.pop("job_start_ns")
    # A worker belongs to its parent's job. A pickle that was read from a file starts another.
    is_worker = multiprocessing.current_process().name != "MainProcess"
    return _wrapped(function, MemoizeOptions(**options), job_start_ns if is_worker else None)
