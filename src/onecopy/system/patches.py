"""Hooks in other people's libraries, put in as those are imported and taken out again.

1. A library is never imported for a hook's sake.
2. A module's Python function is changed in place, so every name for it is reached, and it pickles as before.
   Anything else is replaced, under each name that a module has for it.
3. A hook only passes its call on while it has nothing to do, since someone may have kept it.
4. `unhooked` gives what a hook stands for. Whatever reads code or compares functions must ask it.
5. What a hook is to do lies in a `switch`, so that `storing` can turn them all off.
"""

from __future__ import annotations

import copyreg
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial, update_wrapper
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]
Setup = Callable[[Any], None]  # It gets a module.

_originals: dict[Function, Function] = {}  # by hook
_overrides: set[Function] = set()  # the hooks under a name that their class only inherits
_homes: dict[Function, str] = {}  # of the built-in functions that have lost their names
_waiting: list[tuple[str, Patches, Setup]] = []
_lock = threading.RLock()
_switches: list[ContextVar[Any]] = []

is_storing = ContextVar("is_storing", default=False)


class Patches:
    """A set of hooks, which are in place while anyone holds it, as are those that it `includes`."""

    def __init__(self, *includes: Patches) -> None:
        self._includes = includes
        self._setups: list[tuple[str, Setup]] = []
        self._undo: list[Callable[[], object]] = []
        self._finishers: list[Callable[[], object]] = []
        self._holders = 0

    def on_import(self, module: str) -> Callable[[Setup], Setup]:
        """Decorate a function that gets a module, and calls `hook`. It must not raise."""

        def register(setup: Setup) -> Setup:
            self._setups.append((module, setup))
            return setup

        return register

    def hold(self) -> None:
        with _lock:
            self._holders += 1
            if self._holders > 1:
                return
            for other in self._includes:
                other.hold()
            for name, setup in self._setups:
                if name in sys.modules and sys.modules[name] is not None:
                    setup(sys.modules[name])
                else:
                    _waiting.append((name, self, setup))
            _watch_imports()

    def release(self) -> None:
        with _lock:
            self._holders -= 1
            if not self._holders:
                _waiting[:] = [entry for entry in _waiting if entry[1] is not self]
                for other in self._includes:
                    other.release()
                for calls in self._finishers, self._undo:
                    while calls:
                        calls.pop()()
                _watch_imports()

    def hook(self, owner: type | ModuleType, name: str, make: Callable[[Any], Function]) -> None:
        """Have `make(original)` run in place of a module's function, or of a class's method."""
        with _lock:
            if not self._holders:
                return
            if (held := vars(owner).get(name)) is None:
                if isinstance(owner, type) and type(getattr(owner, name, None)) is FunctionType:
                    self._override(owner, name, make)
            elif isinstance(owner, type):
                self._replace(owner, name, held, make)
            elif type(held) is FunctionType and not held.__closure__:
                self._redirect(held, make)
            else:
                self._rebind(owner, name, held, make)

    def add(self, kind: type, name: str, method: Function) -> None:
        """Give a class a method that it does not have."""
        if name not in vars(kind):
            setattr(kind, name, method)
            self._undo.append(partial(delattr, kind, name))

    def before_release(self, function: Callable[[], object]) -> None:
        self._finishers.append(function)

    def _replace(self, kind: type, name: str, held: Any, make: Callable[[Any], Function]) -> None:
        is_static = type(held) is staticmethod
        hook = _made(make, held.__func__ if is_static else held)
        ours = staticmethod(hook) if is_static else hook
        setattr(kind, name, ours)

        def undo() -> None:
            if vars(kind).get(name) is ours:  # Otherwise someone has wrapped it in turn.
                setattr(kind, name, held)

        self._undo.append(undo)

    def _override(self, kind: type[Any], name: str, make: Callable[[Any], Function]) -> None:
        """Hook an inherited method for one class alone. Later changes to the base still count."""

        def inherited(self: object, /, *args: object, **kwargs: object) -> Any:
            return getattr(super(kind, self), name)(*args, **kwargs)

        hook = _made(lambda _: make(inherited), getattr(kind, name))
        for each in hook, inherited:  # `torch.compile` gives up on one piece of code after 8 classes.
            each.__code__ = each.__code__.replace(co_name=f"{kind.__name__}.{name}")
        _overrides.add(hook)
        setattr(kind, name, hook)
        self._undo.append(lambda: vars(kind).get(name) is hook and delattr(kind, name))  # type: ignore[func-returns-value]

    def _redirect(self, function: FunctionType, make: Callable[[Any], Function]) -> None:
        code, defaults, attributes = function.__code__, function.__kwdefaults__, vars(function)
        original = FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
        update_wrapper(original, function).__dict__ = attributes
        original.__kwdefaults__ = defaults
        function.__kwdefaults__ = {**(defaults or {}), "_onecopy_hook": make(original)}
        function.__code__, function.__dict__ = _through_hook.__code__, attributes | {"__wrapped__": original}
        _originals[function] = original

        def undo() -> None:
            function.__code__, function.__kwdefaults__, function.__dict__ = code, defaults, attributes
            del _originals[function]

        self._undo.append(undo)

    def _rebind(self, module: ModuleType, name: str, held: Any, make: Callable[[Any], Function]) -> None:
        is_built_in = type(held) is BuiltinFunctionType
        hook = _made((lambda original: _Unbound(make(original))) if is_built_in else make, held)
        hook.__module__ = module.__name__
        if is_built_in:
            _homes[held] = f"{module.__name__}:{name}"
            copyreg.pickle(BuiltinFunctionType, _by_its_old_name)
        _rename(held, hook)
        self._undo.append(partial(_rename, hook, held))


class _Unbound:
    """Like the built-in function that it stands for, it does not become a method in a class."""

    __name__: str

    def __init__(self, hook: Function) -> None:
        self._hook = hook

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._hook(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__


_HOOK_TYPES = FunctionType, _Unbound


def unhooked(value: Any) -> Any:
    """Return the library's own function for one that is hooked, and anything else as it is."""
    while type(value) in _HOOK_TYPES and value in _originals:
        value = _originals[value]
    return value


def switch(name: str) -> ContextVar[Any]:
    """Return a variable that tells some hooks what to do. While it is None, they pass their calls on."""
    _switches.append(ContextVar(name, default=None))
    return _switches[-1]


@contextmanager
def storing() -> Iterator[None]:
    """Turn every `switch` off, for a load whose result is to be stored or checked.

    That result must be the libraries' own, whoever asks first, and the watches must see its reads.
    """
    tokens = [each.set(None) for each in _switches] + [is_storing.set(True)]
    try:
        yield
    finally:
        for token in tokens:
            token.var.reset(token)


def defines(kind: type, name: str) -> bool:
    """Tell whether a class would have a member of its own without our hooks."""
    member = vars(kind).get(name)
    return name in vars(kind) and (type(member) is not FunctionType or member not in _overrides)


def unhooked_members(kind: type) -> dict[str, Any]:
    """Return what `vars` would give for a class without our hooks."""
    return {name: unhooked(member) for name, member in list(vars(kind).items()) if defines(kind, name)}


def _made(make: Callable[[Any], Function], original: Function) -> Function:
    hook = update_wrapper(make(original), original)
    _originals[hook] = original
    return hook


def _through_hook(*args: object, _onecopy_hook: Function, **kwargs: object) -> Any:
    return _onecopy_hook(*args, **kwargs)


def _by_its_old_name(function: Any) -> Any:
    """Pickle would refuse a function that an object has kept, since its name now leads to the hook."""
    return (pkgutil.resolve_name, (_homes[function],)) if function in _homes else function.__reduce__()


def _rename(old: object, new: object) -> None:
    for names in _globals():
        for name in [name for name, value in list(names.items()) if value is old]:
            names[name] = new


def _globals() -> Iterator[dict[str, Any]]:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):  # Not by `vars`, which would load a lazy one.
            yield ModuleType.__getattribute__(module, "__dict__")


class _Finder:
    """Finds no module itself, but has those that are waited for hooked once their code has run."""

    def __init__(self) -> None:
        self._seeking: set[str] = set()  # Other finders, too, may ask the rest.

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name in self._seeking or all(name != entry[0] for entry in _waiting):
            return None
        self._seeking.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._seeking.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: ModuleSpec, loader: Any) -> None:
        self._spec, self._loader = spec, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        name = self._spec.name
        module.__loader__ = self._spec.loader = self._loader
        with _lock:  # First, since OpenCV imports its compiled part under its own name.
            ours = [entry for entry in _waiting if entry[0] == name]
            _waiting[:] = [entry for entry in _waiting if entry not in ours]
        try:
            self._loader.exec_module(module)
        except BaseException:
            _waiting.extend(ours)
            raise
        for _, _, setup in ours:
            setup(sys.modules.get(name, module))


_finder = _Finder()


def _watch_imports() -> None:
    with suppress(ValueError):
        sys.meta_path.remove(_finder)
    if _waiting:
        sys.meta_path.insert(0, _finder)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
