"""How shared containers refuse writes."""

from collections.abc import Callable
from typing import Any, NoReturn

from onecopy.errors import ReadOnlyError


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
