"""Digests of values, the same in every process and every run.

An ordinary pickle will not do: it depends on which objects are aliases, on the order of a set and on a
tensor's storage. So plain values go through a pickler that has no memo, at C speed, and anything else is
first replaced by its canonical form. Keys name kept caches, so these forms are part of the stored format.
"""

from __future__ import annotations

import copyreg
import functools
import os
import pickle
import stat
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from onecopy.attributes import frame_types, is_a
from onecopy.errors import UnsupportedError
from onecopy.identity import large_values
from onecopy.identity.bytecode import globals_in
from onecopy.identity.large_values import Deferred
from onecopy.memory.codec import CHUNK_BYTES, is_image, is_plain_tensor
from onecopy.stored_names import stored_name
from onecopy.system.patches import unhooked

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict})
_CACHED_FUNCTION = type(functools.cache(len))
PATH_MAX = 4096

# Set by `migrations`. It gives what stood for an object of ours in an older key, or None if that is as today.
former_form: ContextVar[Callable[[Any], object] | None] = ContextVar("former_form", default=None)


class UnstableValueError(UnsupportedError):
    """A value has no form that is the same in every process."""


def fingerprint(value: object, *, strict: bool = False) -> str:
    """Return 32 hexadecimal digits that depend on a value's content alone.

    A part with no stable form, such as a lock, counts by its class, or is refused if `strict`. A class
    may say what stands for its instances, in a method `_fingerprint_`.
    """
    return Hasher(strict=strict).digest(value).hex()


@large_values.without_limits()
def version_digest(version: object) -> str:
    """Hash the user's `version=` as every release has, however large it is."""
    return fingerprint(version, strict=True)


def qualified_name(definition: object) -> str:
    """Name a class or function. A spawned child knows the main script as `__mp_main__`."""
    definition = unhooked(definition)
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
        self._buffers: dict[tuple[int, int], tuple[object, object]] = {}  # Each keeps its address in use.

    def digest(self, value: object) -> bytes:
        try:
            return self._digest(value)
        except RecursionError:
            raise UnstableValueError(
                f"a {type(value).__name__} holds itself, or is nested too deeply to be hashed"
            ) from None

    def _digest(self, value: object) -> bytes:
        hasher = xxh3_128()
        try:
            _Pickler(hasher.update, self._stand_in).dump(value)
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
        kind = type(value := unhooked(value))
        if kind is Deferred:
            return value.form()
        if hasattr(kind, "_fingerprint_"):
            former = former_form.get()
            return (former and former(value)) or value._fingerprint_()
        if isinstance(value, set | frozenset):
            return "set", sorted(map(self._digest, value))
        if isinstance(value, bytearray | memoryview | pickle.PickleBuffer):
            return large_values.buffer_form(value)
        if kind in (np.ndarray, np.memmap):
            return _array_form(value)
        if is_plain_tensor(value):
            return _tensor_form(value)
        if (torch := sys.modules.get("torch")) and kind in (torch.TypedStorage, torch.UntypedStorage):
            # A tensor that pickles in its own way hands over its storage, whose pickle has its address.
            data = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value.untyped())
            return str(getattr(value, "dtype", "")), Deferred(lambda: _tensor_form(data))
        if is_image(value):
            return "image", value.mode, value.size, value.getpalette(), xxh3_128(value.tobytes()).digest()
        if is_a(value, frame_types()):
            return large_values.frame_form(value)
        if (arrow := sys.modules.get("pyarrow")) and isinstance(value, arrow.Buffer) and value.is_cpu:
            return self._arrow_form(value)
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
            return qualified_name(kind), module_state(value)
        if slices := large_values.slices_of(value):
            return "slices", [self._digest(self._reduced_form(each)) for each in slices]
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

    def _arrow_form(self, buffer: Any) -> object:
        """Hash an Arrow buffer where it lies, and only once for all the chunks that are slices of it."""
        if buffer.size <= CHUNK_BYTES or (large_values.may_copy(buffer.size) and not buffer.is_mutable):
            return self._reduced_form(buffer)
        if (place := (buffer.address, buffer.size)) not in self._buffers:
            self._buffers[place] = buffer, large_values.buffer_form(buffer)
        content = Deferred(lambda: self._buffers[place][1])  # Its pickle has a bytearray here.
        return qualified_name(type(buffer)), qualified_name(sys.modules["pyarrow"].py_buffer), [(content,)]

    def _reduced_form(self, value: object) -> object:
        name = qualified_name(type(value))
        if self.is_strict and type(value) is object:
            raise UnstableValueError("a bare object() has nothing to it but its address in this process")
        if value is Ellipsis or isinstance(value, range | slice | complex):
            return repr(value)
        try:
            # A hook changes how a built-in function pickles.
            reducer = type(value) is not types.BuiltinFunctionType and copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            return self.unpicklable(value, error)
        if isinstance(reduced, str):
            return name, reduced
        maker, *rest = reduced
        parts = [list(part) if isinstance(part, Iterator) else part for part in rest]
        return name, qualified_name(maker), parts


def _array_form(array: NDArray[Any]) -> object:
    if isinstance(array, np.memmap) and array.filename and array.mode != "c":
        # It may be far larger than RAM, so its file stands for it.
        whole = array
        while isinstance(whole.base, np.memmap):
            whole = whole.base
        place = array.offset + array.ctypes.data - whole.ctypes.data, array.shape, array.strides
        return "mapped", str(array.dtype), place, os.fspath(array.filename), file_stamp(array.filename)
    return large_values.array_form(array)


def _tensor_form(tensor: Any) -> object:
    content = large_values.tensor_content(tensor)
    return qualified_name(type(tensor)), str(tensor.dtype), tuple(tensor.shape), content, vars(tensor)


def module_state(module: Any) -> dict[str, object]:
    """Leave out torch's tables of hooks, which change between releases, but not hooks that alter results."""
    state = {name: item for name, item in vars(module).items() if name[0] != "_" or "_hook" not in name}
    if hooks := [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]:
        state["forward hooks"] = hooks
    return state


def _is_global(value: object, reader: types.FunctionType, name: str) -> bool:
    return isinstance(value, (types.FunctionType, _CACHED_FUNCTION)) and name in reader.__globals__


def values_read(function: types.FunctionType) -> dict[str, object]:
    """Return the globals and closure values that a function's code names."""
    scope = function.__globals__
    values = {name: scope[name] for name in globals_in(function.__code__) if name in scope}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # Not assigned yet.
            values[f"closure {name}"] = cell.cell_contents
    return {name: unhooked(value) for name, value in values.items()}
