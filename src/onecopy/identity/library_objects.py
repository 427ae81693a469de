"""The state of those objects of other libraries whose pickles hold too much or too little."""

from __future__ import annotations

import io
import logging
import struct
import types
import weakref
from collections.abc import Mapping, MappingView
from contextlib import suppress
from typing import Any

from onecopy.attributes import attributes, is_a, package_of
from onecopy.memory.codec import is_image


def is_output(value: Any) -> bool:
    """Tell a logger, a console, or a stream from which nothing can be read."""
    if is_a(value, io.IOBase):
        with suppress(ValueError):  # It is closed.
            return not value.readable()
    return is_a(value, (logging.Logger, logging.LoggerAdapter)) or type(value).__module__ == "rich.console"


def library_state(value: Any) -> object:
    """Return all that decides what an object does, or None if its pickle says that."""
    kind = type(value)
    packages = set(map(package_of, kind.__mro__))
    if kind in weakref.ProxyTypes:
        return [value.__repr__.__self__]
    if kind is types.MappingProxyType:
        return dict(value)
    if is_a(value, MappingView) and packages == {"builtins"}:
        return list(value)
    if kind is struct.Struct:
        return value.format
    if kind.__module__ == "multiprocessing.synchronize" and hasattr(kind, "is_set"):
        return value.is_set()
    if "albumentations" in packages and "params" in (held := attributes(value)) and callable(value):
        # The last call's draws, what seeded its generators, and its own methods in the order of a set.
        return held | dict.fromkeys(["params", "seed", "_key2func"])
    if str(kind.__module__).startswith("torchvision.transforms") and hasattr(value, "training"):
        held = {
            name: item for name, item in vars(value).items() if name != "training" and "_hook" not in name
        }
        return held, [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
    if "xarray" in packages and kind.__name__ in ("CachingFileManager", "SerializableLock"):
        return [attributes(value).get(name) for name in ("_args", "_kwargs")]  # and not its UUID
    if "omegaconf" in packages and hasattr(kind, "__len__"):
        return _resolved(value)
    return None


def metadata_of(value: Any) -> object:
    """Return what an image or a frame holds beside the content that its fingerprint has."""
    return value.info if is_image(value) else value.attrs if hasattr(type(value), "iloc") else None


def _resolved(config: Any) -> dict[object, object]:
    """Each part of an OmegaConf refers to the whole, and its text may name other settings."""
    found = {}
    for key in config if isinstance(config, Mapping) else range(len(config)):
        with suppress(Exception):  # No code can read it either.
            found[key] = config[key]
    return found
