"""Every private name of PyTorch's that outboard uses has a row, and every row is in this torch."""

import ast
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import outboard
from outboard.errors import Unsupported
from outboard.pytorch import internals

PACKAGE = Path(outboard.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}
# These scripts may run where outboard cannot be imported.
IN_PLACE = {
    "diagnose/doctor/trials.py": {"_C", "_cuda_getArchFlags"},
    "startup/outboard_rank.py": {"_C", "_distributed_c10d"},
    "startup/outboard_shim.py": {"_C"},
    "startup/sitecustomize.py": {"_C", "_cuda_hasPrimaryContext"},
}
NOT_PYTORCHS = {"_exit", "_fields", "_getframe", "_Regexp", "_asdict", "_bench", "_init_handles"}


def nodes_of(tree, *kinds):
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def test_every_row_is_in_this_torch():
    rows = internals.NAMES | (internals.CUDA_NAMES if torch.backends.cuda.is_built() else {})
    missing = []
    for name in rows:
        try:
            getattr(internals, name)
        except Unsupported as error:
            missing.append(str(error))
    for path, names in internals.ATTRIBUTES.items():
        owner = pkgutil.resolve_name(path.removesuffix("()"))
        owner = owner() if path.endswith("()") else owner
        missing += [f"{path}.{name}" for name in names if not hasattr(owner, name)]
    assert not missing
    assert importlib.import_module(internals.INDUCTOR_PRIMS)
    for file in (internals.DYNAMO_CALLER, internals.DYNAMO_BUILDER):
        assert (Path(torch.__file__).parent / file).is_file()


def test_a_name_that_torch_has_lost_says_so(monkeypatch):
    monkeypatch.setitem(internals.NAMES, "gone", "torch._C:_renamed")
    with pytest.raises(Unsupported, match=r"has no torch._C._renamed, which outboard needs"):
        internals.gone  # noqa: B018


def test_no_private_name_is_used_past_the_door():
    listed = {name for names in internals.ATTRIBUTES.values() for name in names}
    past = []
    for file, tree in SOURCES.items():
        own = {node.name for node in nodes_of(tree, ast.FunctionDef)}
        own |= {n.attr for n in nodes_of(tree, ast.Attribute) if ast.unparse(n.value) == "self"}
        allowed = listed | own | NOT_PYTORCHS | IN_PLACE.get(file, set())
        for node in nodes_of(tree, ast.Attribute):
            is_private = re.fullmatch(r"_(?!_)\w+", node.attr) and node.attr not in allowed
            # An operation's name is in its schema, which the server checks.
            if is_private and not ast.unparse(node.value).endswith("aten"):
                past.append(f"{file}:{node.lineno} {node.attr}")
        for node in nodes_of(tree, ast.Import, ast.ImportFrom):
            if re.match(r"(from|import) torch.*[. ]_", ast.unparse(node)):
                past.append(f"{file}:{node.lineno} {ast.unparse(node)}")
    assert not past


def test_each_use_has_a_row_and_each_row_a_use():
    attributes = (node for tree in SOURCES.values() for node in nodes_of(tree, ast.Attribute))
    used = {node.attr for node in attributes if ast.unparse(node.value) == "internals"}
    assert all(hasattr(internals, name) for name in used - set(internals.CUDA_NAMES))
    assert set(internals.NAMES) <= used
