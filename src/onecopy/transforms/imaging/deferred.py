"""The libraries that only some pixel work needs. Each is imported when one of its names is first used.

`onecopy run` loads none that the program can do without. Never use one while a module is being imported.
"""

import os
import threading
from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["cv2", "import_now", "simplejpeg"]

# A child that was forked in the middle of an import would find half a module.
_importing = threading.RLock()
os.register_at_fork(
    before=_importing.acquire,
    after_in_parent=_importing.release,
    after_in_child=_importing._at_fork_reinit,  # type: ignore[attr-defined]
)


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Whoever inspects our globals must not cause the import.
            raise AttributeError(name)
        with _importing:
            value = vars(self)[name] = getattr(import_module(self._module), name)
        return value


if TYPE_CHECKING:
    import cv2
    import simplejpeg
else:
    cv2, simplejpeg = _Deferred("cv2"), _Deferred("simplejpeg")


def import_now() -> None:
    """For those who may well need them, so that the workers of each epoch need not import them anew."""
    _ = cv2.flip, simplejpeg.decode_jpeg
