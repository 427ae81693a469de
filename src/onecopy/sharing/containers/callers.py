"""Whether the code that reads a row is making a sample of it, and so wants a copy of its own.

`__getitem__` often puts an image into the row that it has read. If that edit stayed, every worker would end
with the whole dataset in private. Any other code that edits a row means to edit the container. So does a
statement such as `self.rows[i]["seen"] = True` wherever it stands, since it keeps no copy to use. The
same goes for `dataset[i]["label"] = 1`, however that dataset's `__getitem__` comes by its row.
"""

from __future__ import annotations

import dis
import sys
import threading
from collections.abc import Mapping, MutableSequence
from itertools import pairwise
from types import FrameType
from typing import Literal

from onecopy.attributes import is_a
from onecopy.system.processes import is_worker

# What a statement does with a value. "called" is a call whose result is dropped, which may or may not write.
Fate = Literal["written", "called", "returned", "other"]

_GO_BETWEENS = ("onecopy.sharing.containers.", "onecopy.containers.", "collections.abc")
_SEARCHES = ("index", "count", "__contains__")  # They hand on no row.
_BATCH_MAKERS = ("torch.utils.data._utils.fetch", "onecopy.loader.batching.")
_MOST_FUNCTIONS = 4096
# The instructions that write into a value, with how many operands lie above it on the stack.
_WRITES = {"STORE_ATTR": 0, "DELETE_ATTR": 0, "STORE_SUBSCR": 1, "DELETE_SUBSCR": 1, "STORE_SLICE": 2}
_METHODS_OF_CONTAINERS = {*dir(list), *dir(dict), *dir(set)}
_COPIES = {"DUP_TOP": 1, "DUP_TOP_TWO": 2}  # Python 3.10's forms of COPY


class _Function:
    """What is known of one function's code. It holds that code, so that no id is used twice."""

    def __init__(self, frame: FrameType) -> None:
        module = str(frame.f_globals.get("__name__"))
        self.code = frame.f_code
        self.is_go_between = module.startswith(_GO_BETWEENS) and self.code.co_name not in _SEARCHES
        self.is_ours = module.startswith("onecopy.")
        self.makes_samples = module.startswith(_BATCH_MAKERS) or (
            not self.is_go_between and _is_datasets_method(frame)
        )
        self.fates: dict[int, Fate] = {}
        if len(_functions) >= _MOST_FUNCTIONS:
            _functions.clear()
        _functions[id(self.code)] = self

    def fate(self, offset: int) -> Fate:
        following = [step for step in dis.get_instructions(self.code) if step.offset > offset]
        return self.fates.setdefault(offset, _fate_of_result(following))


_functions: dict[int, _Function] = {}


def wants_copy(depth: int = 2) -> bool:
    """Answer for the nearest code outside the containers, which is `depth` or more frames above this one."""
    frame: FrameType | None = sys._getframe(depth)
    has_reader = is_loading = is_sample = False
    is_row = True  # It and `is_sample` tell what the next frame gets: what was read, or a sample made of it.
    while frame is not None and (is_row or is_sample or not is_loading):
        function = _functions.get(id(frame.f_code)) or _Function(frame)
        if not function.is_go_between:
            if is_row or is_sample:
                fate = function.fates.get(frame.f_lasti) or function.fate(frame.f_lasti)
                if fate == "written" or (fate == "called" and is_row):
                    return False
                if fate != "returned":
                    is_row = is_sample = False
            is_loading = is_loading or function.makes_samples or (function.is_ours and not has_reader)
            has_reader, is_sample = True, is_sample or function.makes_samples
        frame = frame.f_back
    return is_loading or _is_helper_of_worker()


def _is_helper_of_worker() -> bool:
    """Tell a thread to which a worker's dataset has handed its work. Its stack shows no dataset."""
    return is_worker() and threading.current_thread() is not threading.main_thread()


def _is_datasets_method(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_name not in ("__getitem__", "__getitems__", "__iter__", "__next__"):
        return False
    owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    if (data := sys.modules.get("torch.utils.data")) and is_a(owner, data.Dataset):
        return True
    # A dataset needs no base class. But a `UserDict` only hands on what it holds.
    return code.co_name.startswith("__getitem") and not is_a(owner, (Mapping, MutableSequence))


def _fate_of_result(following: list[dis.Instruction]) -> Fate:
    """Follow the value on top of the stack through subscripts, attributes and calls of its methods."""
    above, method, called = 0, "", ""
    for step, after in pairwise([*following, *following[-1:]]):
        name, effect = step.opname, dis.stack_effect(step.opcode, step.arg)
        copied = step.arg if name == "COPY" else _COPIES.get(name)
        is_augmented = copied == above + 1 and (above > 0 or after.opname == "LOAD_ATTR")  # as in `+=`
        if _WRITES.get(name) == above or is_augmented:
            return "written"
        if name == "POP_TOP" and called and not above:  # `.append(box)` and torch's `.zero_()` surely write.
            return "written" if called in _METHODS_OF_CONTAINERS or called.endswith("_") else "called"
        if name == "RETURN_VALUE":
            return "other" if above or called else "returned"
        if step.opcode in dis.hasjrel or name.startswith(("STORE", "SWAP", "ROT", "UNPACK")) or copied:
            break
        if name in ("LOAD_ATTR", "LOAD_METHOD") and not above:
            method = step.argval
        elif above + effect <= 0 and name not in ("EXTENDED_ARG", "KW_NAMES", "NOP"):  # It takes our value.
            is_call = bool(method) and name.startswith("CALL")
            is_subscript = name in ("BINARY_SUBSCR", "BINARY_SLICE") or step.argrepr == "[]"
            if above + effect < 0 or not (is_call or is_subscript):
                break
            method, called = "", method if is_call else called
        above += effect
    return "other"
