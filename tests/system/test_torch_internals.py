"""Private names may go in any release of torch, so they lie in one file, and each is looked up here."""

import ast
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from support import ROOT

from onecopy.system import torch_internals

HOME = Path(torch_internals.__file__)


def is_private(name):
    return any(part.startswith("_") and not part.endswith("__") for part in name.split("."))


def torch_names(path):
    """Yield the full dotted names of torch and torchvision that a file uses."""
    nodes, imported = list(ast.walk(ast.parse(path.read_text()))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    imported = {
        name: full for name, full in imported.items() if full.split(".")[0] in ("torch", "torchvision")
    }
    yield from imported.values()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if all(map(str.isidentifier, rest.split("."))) and (first in imported or first == "torch"):
                yield f"{imported.get(first, first)}.{rest}"


@pytest.mark.parametrize("name", sorted(set(torch_names(HOME))))
def test_each_name_still_exists(name):
    package, _, rest = name.partition(".")
    assert not rest or attrgetter(rest)(import_module(package)) is not ...


def test_no_other_file_uses_a_private_name():
    files = [path for path in (ROOT / "src").rglob("*.py") if path.name != HOME.name]
    assert [(path.name, name) for path in files for name in torch_names(path) if is_private(name)] == []


def test_views_and_writes_of_a_tensor_are_counted():
    tensor = torch.zeros(4)
    alone, writes = (
        torch_internals.storage_users(tensor.untyped_storage()),
        torch_internals.write_count(tensor),
    )
    view = tensor[:2]
    view += 1
    assert torch_internals.storage_users(tensor.untyped_storage()) == alone + 1
    assert torch_internals.write_count(tensor) == writes + 1
    with torch.inference_mode():
        assert torch_internals.write_count(torch.zeros(4)) == 0
