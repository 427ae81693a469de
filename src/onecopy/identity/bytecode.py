"""What a function's bytecode does with its variables, such as reading `self.config["size"]`.

It follows the few instructions that select a part of a value or pass it on. Whatever any other instruction
takes is read whole, so an instruction that is unknown here makes the answer coarser, never wrong.
"""

from __future__ import annotations

import dis
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any, Literal, NamedTuple

SUPER = "super()"  # a step from `self` to the methods of all its classes
TESTED = "if"  # the last step where code asks only whether a value is true, or is None

_IDLE = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"}
_CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD"}
_LOCAL_LOADS = {"LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_CLASSDEREF"}
_STORES = {"STORE_FAST", "STORE_DEREF", "STORE_GLOBAL"}


class Call(NamedTuple):
    """A step of a path. `table[key]` is the attribute `__getitem__` and then a call."""

    first: Use | None  # its first argument, where that is a constant, a variable or an attribute


class Use(NamedTuple):
    scope: Literal["local", "global", "import", "constant"]  # A closure's variables are local.
    name: Any  # of the variable; an import's module, names and level; or the constant itself
    path: tuple[str | Call, ...] = ()  # the attributes that are taken from it, and the calls of them
    is_write: bool = False  # An assignment is one. So is `count += 1`, which reads only to change it.
    receiver: tuple[Use, int | str] | None = None  # the function that it is passed to, and as which argument

    def then(self, *steps: str | Call) -> Use:
        return self._replace(path=(*self.path, *steps))

    @property
    def text(self) -> str | None:
        is_text = self.scope == "constant" and type(self.name) is str and not self.path
        return self.name if is_text else None

    @property
    def has_call(self) -> bool:
        return any(type(step) is Call for step in self.path)


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """Yield some code, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


@cache
def names_in(code: CodeType) -> tuple[str, ...]:
    """Return the globals and attributes that some code names."""
    return tuple(dict.fromkeys(name for each in with_inner(code) for name in each.co_names))


@lru_cache(maxsize=4096)
def globals_in(code: CodeType) -> tuple[str, ...]:
    instructions = (step for each in with_inner(code) for step in dis.get_instructions(each))
    return tuple(step.argval for step in instructions if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))


@lru_cache(maxsize=4096)
def variable_uses(code: CodeType) -> tuple[Use, ...]:
    """List the uses in some code and in its inner functions. After `x = self.a`, `x.b` is `self.a.b`."""
    reader = _StackReader(code)
    uses = reader.uses
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            uses += filter(None, (_seen_from_outside(use, inner) for use in variable_uses(inner)))
    local = [use for use in uses if use.scope == "local"]
    stores = Counter(use.name for use in local if use.is_write and not use.path)
    reads = {use.name for use in local if not use.is_write}
    arguments = inspect.getargs(code)
    given = {*arguments.args, arguments.varargs, arguments.varkw, *code.co_freevars}
    aliases = {name: value for name, value in reader.assigned if stores[name] == 1 and name in reads - given}
    uses += [value for name, value in reader.assigned if name not in aliases]
    return tuple(dict.fromkeys(_without_aliases(use, aliases) for use in uses))


@lru_cache(maxsize=4096)
def attribute_returned(getter: CodeType) -> str | None:
    """Name the one attribute of `self` that a property reads, if it returns that as it is."""
    reader, own = _StackReader(getter), ("local", *getter.co_varnames[:1])
    use, *others = reader.returned or [None]
    if others or use is None or use[:2] != own or len(use.path) != 1 or use.has_call:
        return None
    paths = {each.path for each in variable_uses(getter) if each[:2] == own}
    return str(use.path[0]) if paths <= {use.path, (*use.path, TESTED)} else None


def _without_aliases(use: Use, aliases: dict[str, Use]) -> Use:
    if use.receiver:
        use = use._replace(receiver=(_without_aliases(use.receiver[0], aliases), use.receiver[1]))
    if use.scope != "local" or use.name not in aliases or (use.is_write and not use.path):
        return use
    others = {name: value for name, value in aliases.items() if name != use.name}
    start = _without_aliases(aliases[use.name], others)
    return use._replace(scope=start.scope, name=start.name, path=start.path + use.path)


def _seen_from_outside(use: Use | None, inner: CodeType) -> Use | None:
    """Leave out an inner function's own variables, whose names may mean others outside of it."""
    if use is None or (use.scope == "local" and use.name not in inner.co_freevars):
        return None
    path = tuple(Call(_seen_from_outside(s.first, inner)) if type(s) is Call else s for s in use.path)
    is_known = use.receiver and _seen_from_outside(use.receiver[0], inner)
    return use._replace(path=path, receiver=use.receiver if is_known else None)


class _Instruction(NamedTuple):
    name: str
    value: Any = None


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """Yield the instructions of any version of Python under one set of names."""
    for each in dis.get_instructions(code):
        name = each.opname
        if each.is_jump_target:
            yield _Instruction("JUMP_TARGET")
        if "_FAST_" in name and isinstance(each.argval, tuple):  # two in one, such as STORE_FAST_LOAD_FAST
            yield from map(_Instruction, re.findall("(?:LOAD|STORE)_FAST", name), each.argval)
        elif name == "KW_NAMES":
            yield _Instruction(name, code.co_consts[each.arg or 0])
        elif name == "BINARY_SUBSCR" or (name, each.argrepr) == ("BINARY_OP", "[]"):
            yield _Instruction("SUBSCRIPT")
        elif name == "RETURN_CONST":
            yield from (_Instruction("LOAD_CONST", each.argval), _Instruction("RETURN_VALUE"))
        elif name == "BINARY_SLICE":
            yield from (_Instruction("OPERATOR"), _Instruction("SUBSCRIPT"))
        elif name.startswith(("BINARY_", "INPLACE_", "COMPARE_OP")):
            yield _Instruction("OPERATOR", name == "INPLACE_ADD" or each.argrepr == "+=")
        elif name in ("DUP_TOP", "DUP_TOP_TWO"):
            yield _Instruction("COPY", 1 + name.endswith("TWO"))
        elif name not in _IDLE:
            yield _Instruction(name, each.argval)


class _StackReader:
    """Steps through some code with the top of its stack. None there is a value that has no name."""

    def __init__(self, code: CodeType) -> None:
        self.uses: list[Use] = []
        self.assigned: list[tuple[str, Use]] = []  # local variables, and what each is given
        self.returned: set[Use | None] = set()
        self._code = code
        self._stack: list[Use | None] = []
        self._keywords: tuple[str, ...] = ()
        instructions = [*_instructions(code), _Instruction("END")]
        for instruction, following in pairwise(instructions):
            self._step(*instruction, following)

    def _step(self, name: str, value: Any, following: _Instruction) -> None:
        push, cells = self._stack.append, self._code.co_cellvars + self._code.co_freevars
        if name in ("LOAD_GLOBAL", "LOAD_NAME"):
            push(Use("global", value))
        elif name in _LOCAL_LOADS and not ("FAST" in name and value in cells):  # That builds a closure.
            push(Use("local", value))
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            push(None if isinstance(value, CodeType) else Use("constant", value))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            push(_then(self._pop(), value))
        elif name == "LOAD_SUPER_ATTR":
            push(_then(self._pop_many(3)[2], SUPER, value))
        elif name == "SUBSCRIPT":
            push(self._item())
        elif name == "CONTAINS_OP":
            key, table = self._pop_many(2)
            self._read(key, _then(table, "__contains__", Call(_simple(key))))
            push(None)
        elif name.startswith("POP_JUMP") or name == "TO_BOOL":
            self._read(_then(self._pop(), TESTED))
            self._read_all()
        elif name == "IS_OP" and self._stack[-1:] == [Use("constant", None)]:
            self._read(_then(self._pop_many(2)[0], TESTED))
            push(None)
        elif name.startswith("UNPACK_"):
            self._read(_then(self._pop(), "__iter__"))
            self._read_all()
        elif name == "RETURN_VALUE":
            self.returned.add(self._stack[-1] if self._stack else None)
            self._read_all()
        elif name == "KW_NAMES":
            self._keywords = value
        elif name in _CALLS:
            self._call(value, has_keywords=name.endswith("_KW"))
        elif name == "OPERATOR":
            left, right = self._pop_many(2)
            self._read(None if value and left and self._is_counter(left, following) else left, right)
            push(None)
        elif name in _STORES:
            self._store(Use("global" if name == "STORE_GLOBAL" else "local", value, is_write=True))
        elif name == "STORE_SUBSCR" or (name, value) == ("COPY", 2):  # The second starts `table[key] += 1`.
            self._write(self._item(), calls_in_target=1)
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            self._write(_then(self._pop(), value))
        elif (name, value, following.name) == ("COPY", 1, "LOAD_ATTR"):  # holder.count += 1
            self._write(_then(self._pop(), following.value))
        elif name == "IMPORT_NAME" and None not in (operands := self._pop_many(2)):
            level, names = (each and each.name for each in operands)
            push(Use("import", (value, names, level)))
        elif name == "IMPORT_FROM" and self._stack:
            push(_then(self._stack[-1], value))
        elif name == "POP_TOP" and self._stack and self._stack[-1] and not self._stack[-1].path:
            self._pop()  # such as a module, after names have been imported from it
        else:
            self._read_all()

    def _is_counter(self, variable: Use, following: _Instruction) -> bool:
        """Tell whether `+=` adds to a variable that outlives the call."""
        outlives = variable.scope == "global" or variable.name in self._code.co_freevars
        return (
            outlives and not variable.path and following.name in _STORES and following.value == variable.name
        )

    def _item(self) -> Use | None:
        table, key = self._pop_many(2)
        self._read(key)
        return _then(table, "__getitem__", Call(_simple(key)))

    def _call(self, count: int, *, has_keywords: bool) -> None:
        keywords = getattr(self._pop(), "name", ()) if has_keywords else self._keywords
        function, *arguments = self._pop_many(count + 1)
        self._keywords = ()
        given = dict(zip([*range(count - len(keywords)), *keywords], arguments))
        first, second = given.get(0), given.get(1) or given.get("mode")
        builtin = function.name if function and function.scope == "global" and not function.path else None
        text = second and second.text
        if builtin == "super":
            self._stack.append(_then(second or self._first_parameter(), SUPER))
        elif builtin in ("getattr", "hasattr") and text:
            self._read(given.get(2))
            self._stack.append(_then(first, text))
        elif builtin in ("len", "type", "id") and count == 1:
            self._read(function)
            self._stack.append(_then(first, "__len__" if builtin == "len" else "__class__"))
        else:
            if builtin == "open" and text and not {"r", "+"} & set(text):  # Nothing is read from that file.
                given.pop(0, None)
            for position, argument in given.items():
                receiver = (function, position) if function and not function.has_call else None
                self._read(argument and argument._replace(receiver=receiver))
            self._stack.append(_then(function, Call(_simple(first))))

    def _first_parameter(self) -> Use | None:
        return Use("local", self._code.co_varnames[0]) if self._code.co_argcount else None

    def _store(self, variable: Use) -> None:
        self.uses.append(variable)
        if (value := self._pop()) and variable.scope == "local":
            self.assigned.append((variable.name, value))
        else:
            self._read(value)

    def _write(self, target: Use | None, calls_in_target: int = 0) -> None:
        if target:
            self.uses.append(target._replace(is_write=True))
            holder = target._replace(path=target.path[: -1 - calls_in_target])
            self._read(holder if holder.has_call else None)
        self._read_all()

    def _pop(self) -> Use | None:
        return self._stack.pop() if self._stack else None

    def _pop_many(self, count: int) -> list[Use | None]:
        return [self._pop() for _ in range(count)][::-1]

    def _read(self, *uses: Use | None) -> None:
        self.uses += filter(None, uses)

    def _read_all(self) -> None:
        self._read(*self._stack)
        self._stack.clear()


def _then(use: Use | None, *steps: str | Call) -> Use | None:
    return use and use.then(*steps)


def _simple(use: Use | None) -> Use | None:
    return None if use is None or use.has_call else use
