"""What a function's bytecode does with its variables, such as reading `self.config.size`."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")  # Each has variants with longer names.
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class Use(NamedTuple):
    is_global: bool
    path: tuple[str, ...]  # the variable, then the attributes that are taken from it
    is_write: bool  # An assignment is one. So is `count += 1`, which reads the count only to change it.


@lru_cache(maxsize=1024)
def variable_uses(code: CodeType) -> tuple[Use, ...]:
    """List the uses of variables in some code, and those of its variables and globals in nested code."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    uses = [use for position in range(len(steps)) for use in _uses_at(code, steps, position)]
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            uses += (
                use for use in variable_uses(nested) if use.is_global or use.path[0] in nested.co_freevars
            )
    return tuple(dict.fromkeys(uses))


def _uses_at(code: CodeType, steps: list[dis.Instruction], position: int) -> Iterator[Use]:
    step = steps[position]
    is_global = step.opname in _GLOBAL_LOADS
    if step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
        yield Use(step.opname == "STORE_GLOBAL", (step.argval,), is_write=True)
    if not is_global and not step.opname.startswith(_LOCAL_LOADS):
        return
    if any(_is_super(earlier) for earlier in steps[max(position - 2, 0) : position]):
        return
    # Since Python 3.13, one instruction may load two variables, and LOAD_FAST also builds closures.
    *others, name = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    cells = code.co_cellvars + code.co_freevars if "FAST" in step.opname else ()
    if step.opname.startswith("LOAD"):
        yield from (Use(False, (other,), is_write=False) for other in others if other not in cells)
    if name not in cells:
        yield _use_of(name, is_global, steps[position + 1 : position + 32])


def _use_of(name: str, is_global: bool, following: list[dis.Instruction]) -> Use:
    path = (name, *(step.argval for step in takewhile(lambda s: s.opname in _ATTRIBUTE_LOADS, following)))
    first, second, third = (following[len(path) - 1 :] + following[-1:] * 3)[:3]
    if first.opname in ("STORE_ATTR", "DELETE_ATTR"):
        return Use(is_global, (*path, first.argval), is_write=True)
    if _duplicates(first, 1) and second.opname == "LOAD_ATTR":  # holder.count += ...
        return Use(is_global, (*path, second.argval), is_write=True)
    counts_item = first.opname.startswith("LOAD") and _duplicates(second, 2)  # counts[key] += ...
    adds_in_place = second.opname == "INPLACE_ADD" or (second.opname, second.argrepr) == ("BINARY_OP", "+=")
    counts = adds_in_place and third.opname.startswith("STORE") and path == (third.argval,)  # count += ...
    return Use(is_global, path, is_write=counts_item or counts)


def _duplicates(step: dis.Instruction, count: int) -> bool:
    return (step.opname, step.arg) == ("COPY", count) or step.opname == ("DUP_TOP", "DUP_TOP_TWO")[count - 1]


def _is_super(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_GLOBAL" and step.argval == "super"
