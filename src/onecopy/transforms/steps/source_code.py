"""What a function's source says, in a form that is the same in every Python.

Bytecode would differ by Python's version. Comments, docstrings, annotations, layout and the wording of errors
are left out, since releases edit them all the time. So are decorators, whose work shows in the live object.
"""

from __future__ import annotations

import ast
import linecache
from functools import cache, lru_cache
from types import CodeType
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

_IDLE_FIELDS = {"annotation", "returns", "decorator_list", "type_comment", "type_params", "kind", "ctx"}


class FunctionSource(NamedTuple):
    digest: str
    names: list[list[str]]  # that it reads from outside itself, with their attributes: ["F", "resize"]


@cache
def read_function(file: str, code: CodeType) -> FunctionSource | None:
    """Return None if the source is not there. Equal code may lie in several files, so that is given too."""
    lines, line = linecache.getlines(file), code.co_firstlineno
    if line > len(lines):
        return None

    def begins_definition(at: int) -> bool:
        return lines[at].startswith(("@", "def ", "class ")) and lines[at - 1].isspace()

    # Only the definition around it is parsed, since a library's files have thousands of lines.
    start = next(filter(begins_definition, range(line - 1, 0, -1)), 0)
    end = next(filter(begins_definition, range(line, len(lines))), len(lines))
    found = _functions("".join(lines[start:end])).get((code.co_name, line - start))
    if not found:
        return None
    words: list[str] = []
    names: list[str] = []
    own: set[str] = set()
    _read(found, words, names, own)
    chains = [name.split(".") for name in dict.fromkeys(names)]
    return FunctionSource(xxh3_64_hexdigest(" ".join(words).encode()), [c for c in chains if c[0] not in own])


@lru_cache(4)
def _functions(text: str) -> dict[tuple[str, int], list[ast.AST]]:
    """Return the functions by their names and first lines, as their code objects give those."""
    found: dict[tuple[str, int], list[ast.AST]] = {}
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            found[node.name, line] = [node]
    return found


def _read(node: object, words: list[str], names: list[str], own: set[str]) -> None:
    """Add a tree's `words`, the dotted `names` that it reads, and its `own` variables."""
    if isinstance(node, list):
        words.append("[")
        for each in node:
            if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant)):  # a docstring
                _read(each, words, names, own)
        words.append("]")
    elif not isinstance(node, ast.AST):
        words.append(repr(node))
    elif name := _dotted(node):
        words.append(name)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(name)
        names.append(name)
    else:
        words.append(type(node).__name__)
        if isinstance(node, ast.arg):
            own.add(node.arg)
        for field in () if isinstance(node, ast.Raise) else node._fields:
            if field not in _IDLE_FIELDS:
                _read(getattr(node, field), words, names, own)


def _dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        return (holder := _dotted(node.value)) and f"{holder}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None
