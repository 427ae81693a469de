"""Digests of values, the same in every process and every run.

An ordinary pickle will not do: it depends on which objects are aliases, on the order of a set and on a
tensor's storage. So plain values go through a pickler that has no memo, at C speed, and anything else is
first replaced by its canonical form. Keys name kept caches, so these forms are part of the stored format.
"""

from __future__ import annotations

import copyreg
import dis
import functools
import os
import pickle
import stat
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from onecopy.errors import UnsupportedError
from onecopy.memory.codec import array_chunks, is_image, is_plain_tensor, tensor_bytes
from onecopy.stored_names import stored_name

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict})
_CACHED_FUNCTION = type(functools.cache(len))
PATH_MAX = 4096


class UnstableValueError(UnsupportedError):
    """A value has no form that is the same in every process."""


def fingerprint(value: object, *, strict: bool = False) -> str:
    """Return 32 hexadecimal digits that depend on a value's content alone.

    A part with no stable form, such as a lock, counts by its class, or is refused if `strict`. A class
    may say what stands for its instances, in a method `_fingerprint_`.
    """
    return Hasher(strict=strict).digest(value).hex()


def qualified_name(definition: object) -> str:
    """Name a class or function. A spawned child knows the main script as `__mp_main__`."""
    module = str(getattr(definition, "__module__", None) or "")  # Cython's own classes have a descriptor.
    name = getattr(definition, "__qualname__", None) or type(definition).__qualname__
    return stored_name("__main__" if module == "__mp_main__" else module, name)


def file_stamp(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """Return a regular file's size and time, or None if `path` names none."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


class _Pickler(pickle.Pickler):
    """It has no memo. A subclass, since Python 3.13.0 forbids assigning `persistent_id` on a plain one."""

    persistent_id: Any = None

    def __init__(self, write: Callable[[bytes], None], stand_in: Callable[[Any], object]) -> None:
        self.persistent_id = stand_in
        super().__init__(types.SimpleNamespace(write=write), protocol=4)
        self.fast = True


class Hasher:
    """Computes fingerprints. It adds to `texts` each text that it meets which could be a path."""

    def __init__(self, *, strict: bool, texts: set[str] | None = None) -> None:
        self.is_strict = strict
        self._texts = texts
        self._open: list[int] = []

    def digest(self, value: object) -> bytes:
        try:
            return self._digest(value)
        except RecursionError:
            raise UnstableValueError(
                f"a {type(value).__name__} holds itself, or is nested too deeply to be hashed"
            ) from None

    def _digest(self, value: object) -> bytes:
        hasher = xxh3_128()
        pickler = _Pickler(hasher.update, self._stand_in)
        try:
            pickler.dump(value)
        except ValueError as error:  # How a pickler without a memo reports a cycle.
            if "cyclic" in str(error):
                raise RecursionError from error
            raise
        return hasher.digest()

    def _stand_in(self, value: Any) -> object:
        kind = type(value)
        if kind in _PLAIN:
            if self._texts is not None and kind in (str, bytes) and len(value) < PATH_MAX:
                self._texts.add(os.fsdecode(value))
            return None
        if self._texts is not None and isinstance(value, str):
            self._stand_in(str.__str__(value))
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            return str(value.dtype.descr if value.dtype.names else value.dtype.str).encode() + value.tobytes()
        if isinstance(value, PurePath):
            return ("path", str(value))
        if id(value) in self._open:
            return ("enclosing", len(self._open) - self._open.index(id(value)))
        self._open.append(id(value))
        try:
            return self._digest(self.canonical(value))
        finally:
            self._open.pop()

    def canonical(self, value: Any) -> object:
        """Return what stands for a value that is not plain."""
        if hasattr(type(value), "_plain_"):  # A shared array or tensor counts as its plain equal.
            value = value._plain_()
        kind = type(value)
        if hasattr(kind, "_fingerprint_"):
            return value._fingerprint_()
        if isinstance(value, set | frozenset):
            return "set", sorted(map(self._digest, value))
        if isinstance(value, bytearray | memoryview | pickle.PickleBuffer):
            return "buffer", xxh3_128(bytes(value)).digest()
        if kind in (np.ndarray, np.memmap):
            return _array_form(value)
        if is_plain_tensor(value):
            content = xxh3_128(tensor_bytes(value)).digest()  # type: ignore[arg-type]
            return qualified_name(kind), str(value.dtype), tuple(value.shape), content, vars(value)
        if (torch := sys.modules.get("torch")) and kind in (torch.TypedStorage, torch.UntypedStorage):
            # A tensor that pickles in its own way hands over its storage, whose pickle has its address.
            return str(getattr(value, "dtype", "")), torch.empty(0, dtype=torch.uint8).set_(
                value.untyped().cpu()
            )
        if is_image(value):
            return "image", value.mode, value.size, value.getpalette(), xxh3_128(value.tobytes()).digest()
        if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame | pandas.Series):
            frame = pandas.DataFrame(value)
            columns = [(name, _column_form(column)) for name, column in frame.items()]
            return "frame", _column_form(frame.index), columns
        if kind is _CACHED_FUNCTION:
            return value.__wrapped__
        if isinstance(value, types.FunctionType):
            return self._function_digest(value)
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, types.ModuleType):
            return "module", value.__name__
        if isinstance(value, type):
            return "class", qualified_name(value)
        if torch and isinstance(value, torch.nn.Module):
            return qualified_name(kind), _module_state(value)
        return self._reduced_form(value)

    def unpicklable(self, value: object, cause: Exception) -> object:
        """Return what stands for a value that hides its state, such as a lock or an open file."""
        name = qualified_name(type(value))
        if self.is_strict:
            raise UnstableValueError(f"a {name} has no form that is the same in every process") from cause
        return "unstable", name

    def _function_digest(self, function: types.FunctionType) -> bytes:
        # Code may well name a lock or a stream that has no bearing on its result.
        strict, self.is_strict = self.is_strict, False
        try:
            # A global function counts by name: following it would walk into whole libraries.
            read = {
                name: qualified_name(value) if _is_global(value, function, name) else self._or_class(value)
                for name, value in values_read(function).items()
            }
            defaults = function.__defaults__, function.__kwdefaults__
            return self._digest((qualified_name(function), function.__code__, defaults, read))
        finally:
            self.is_strict = strict

    def _or_class(self, value: object) -> object:
        try:
            return self._digest(value)
        except RecursionError:
            return qualified_name(type(value))

    def _reduced_form(self, value: object) -> object:
        name = qualified_name(type(value))
        if self.is_strict and type(value) is object:
            raise UnstableValueError("a bare object() has nothing to it but its address in this process")
        if value is Ellipsis or isinstance(value, range | slice | complex):
            return repr(value)
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            return self.unpicklable(value, error)
        if isinstance(reduced, str):
            return name, reduced
        maker, *rest = reduced
        parts = [list(part) if isinstance(part, Iterator) else part for part in rest]
        return name, qualified_name(maker), parts


def _array_form(array: NDArray[Any]) -> object:
    if array.dtype.hasobject:
        return "objects", array.shape, array.tolist()
    if isinstance(array, np.memmap) and array.filename and array.mode != "c":
        # It may be far larger than RAM, so its file stands for it.
        whole = array
        while isinstance(whole.base, np.memmap):
            whole = whole.base
        place = array.offset + array.ctypes.data - whole.ctypes.data, array.shape, array.strides
        return "mapped", str(array.dtype), place, os.fspath(array.filename), file_stamp(array.filename)
    hasher = xxh3_128()
    for chunk in array_chunks(array):
        hasher.update(chunk)  # type: ignore[arg-type]
    return "array", array.dtype.descr if array.dtype.names else str(array.dtype), array.shape, hasher.digest()


def _column_form(column: Any) -> object:
    """Return a pandas column's values. Text counts the same whether Python or Arrow holds it."""
    if column.dtype.name == "category":
        return column.array.codes, _column_form(column.dtype.categories), column.dtype.ordered
    # With a gap, integers would become floats, which lose digits.
    return column.to_numpy(object if column.dtype.kind in "iu" and column.hasnans else None)


def _module_state(module: Any) -> dict[str, object]:
    """Leave out torch's tables of hooks, which change between releases, but not hooks that alter results."""
    state = {name: item for name, item in vars(module).items() if name[0] != "_" or "_hook" not in name}
    if hooks := [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]:
        state["forward hooks"] = hooks
    return state


def _is_global(value: object, reader: types.FunctionType, name: str) -> bool:
    return isinstance(value, (types.FunctionType, _CACHED_FUNCTION)) and name in reader.__globals__


def values_read(function: types.FunctionType) -> dict[str, object]:
    """Return the globals and closure values that a function's code names."""
    values = {
        name: function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # Not assigned yet.
            values[f"closure {name}"] = cell.cell_contents
    return values


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[str, ...]:
    own = (op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    inner = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names(each))
    return (*own, *inner)
