"""`storage_options=`, which may hold credentials: worker processes get them, and nothing else does."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

from onecopy.errors import UnsupportedError

_SHORTEST_SECRET = 4


class StorageOptions:
    """The arguments of an fsspec file system. In a `repr`, a key or a saved file they are empty."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        if not isinstance(values, Mapping | None) or not all(isinstance(key, str) for key in values or ()):
            raise UnsupportedError(
                f"storage_options is a {type(values).__name__}.",
                remedy="Give a dict of arguments by name, such as {'anon': True}.",
            )
        self.values: dict[str, Any] = _copied(values or {})

    @classmethod
    def of(cls, given: StorageOptions | Mapping[str, Any] | None) -> StorageOptions:
        return given if isinstance(given, StorageOptions) else cls(given)

    def __reduce__(self) -> tuple[type[StorageOptions], tuple[()]]:
        return StorageOptions, ()

    def __deepcopy__(self, memo: object) -> StorageOptions:
        return self

    def _fingerprint_(self) -> None:
        return None

    def for_protocol(self, protocol: str, *, in_chain: bool) -> dict[str, Any]:
        """Return a copy to hand to fsspec. Options may stand under a protocol's name, as a chain needs."""
        from fsspec import available_protocols

        values: dict[str, Any] = _copied(self.values)
        if in_chain or not values:
            return values
        known = available_protocols()
        plain = {
            name: value for name, value in values.items() if not (name in known and isinstance(value, dict))
        }
        own = values.get(protocol)
        return plain | (own if isinstance(own, dict) else {})

    def redact(self, message: str) -> str:
        """Take the values out of a library's message. Any of them may be a secret."""
        for text in sorted(_texts(self.values), key=len, reverse=True):
            if len(text) >= _SHORTEST_SECRET:
                message = message.replace(text, "***").replace(repr(text)[1:-1], "***")
        return message


def _copied(value: Any) -> Any:
    """Copy nested dicts, and leave the objects in them, which may be sessions, as they are."""
    return {key: _copied(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _send(options: StorageOptions) -> Any:
    """A spawned worker also gets what a forked one inherits: the defaults in `fsspec.config.conf`."""
    config, defaults = sys.modules.get("fsspec.config"), {}
    for protocol, settings in config.conf.items() if config else ():
        with suppress(Exception):  # They may be meant for other code, and must not stop a worker's start.
            defaults[protocol] = pickle.dumps(settings)
    return _receive, (options.values, defaults)


def _receive(values: dict[str, Any], defaults: dict[str, bytes]) -> StorageOptions:
    if defaults:
        from fsspec.config import conf

        conf.update({protocol: pickle.loads(settings) for protocol, settings in defaults.items()})
    return StorageOptions(values)


NO_OPTIONS = StorageOptions()

ForkingPickler.register(StorageOptions, _send)
