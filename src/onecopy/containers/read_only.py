"""What all shared containers have in common: a base class, and the refusal of writes."""

from collections.abc import Callable
from typing import Any, NoReturn

from onecopy.attributes import is_a
from onecopy.errors import ReadOnlyError
from onecopy.memory.blob import Blob


class Shared:
    """The base of every shared container. Each holds its memory as `_blob`."""

    __slots__ = ()


def is_shared(value: object) -> bool:
    """Tell whether a value is a list, dict, array, tensor or frame that lies in onecopy's shared memory."""
    # NumPy and pandas make instances of our classes over memory of their own, and those have no blob.
    return is_a(value, Shared) and isinstance(getattr(value, "_blob", None), Blob)


def refuse(what: str, private_copy: str) -> NoReturn:
    raise ReadOnlyError(
        f"a shared {what} is read-only, because every process on the machine reads the same memory.",
        remedy=f"Change a private copy, made by {private_copy}, and share that.",
    )


def refusal(what: str, private_copy: str) -> Callable[..., Any]:
    """Return a method that refuses, whatever its arguments."""

    def method(*_: object, **__: object) -> NoReturn:
        refuse(what, private_copy)

    return method
