"""What the package takes from its dependencies. import-linter checks the direction of its own imports."""

import ast
import re
from pathlib import Path

import pytest

import ep_moe

PACKAGE, TESTS = Path(ep_moe.__file__).parent, Path(__file__).parent
CANARIES = {
    "_utils/torch_compat.py": ["test_torch_compat.py", "multigpu/test_torch_compat.py"],
    "_utils/fsdp_compat.py": ["multigpu/test_fsdp_compat.py"],
    "hf/compat.py": ["hf/test_compat.py"],
}
# Those of Python's own, despite their underscore, and ours on other people's modules.
NOT_PRIVATE = {"_asdict", "_exit", "_fields", "_make", "_replace", "_ep_moe"}
# The files that know the insides of DeepSpeed, PEFT, TRL and Gluon.
OTHER_LIBRARIES = ("integrations/deepspeed/", "hf/peft.py", "integrations/trl/compat.py", "kernels/common/gluon.py")


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
            yield node.attr


def used_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom) and not (getattr(node, "module", "") or "").startswith(
            "ep_"
        ):
            yield from ".".join([getattr(node, "module", ""), *(alias.name for alias in node.names)]).split(".")
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            yield from (name.value for name in node.args[1:2] if isinstance(name, ast.Constant))


def test_private_names_of_torch_and_transformers_stand_in_the_compat_modules_alone():
    trees = {str(path.relative_to(PACKAGE)): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}
    ours = NOT_PRIVATE.union(*(defined_names(tree) for path, tree in trees.items() if path not in CANARIES))
    found = {}
    for path, tree in trees.items():
        if names := {name for name in used_names(tree) if re.fullmatch(r"_[A-Za-z]\w*", name)} - ours:
            found[path] = names
    assert all(found.pop(path) for path in CANARIES)
    assert {path: names for path, names in found.items() if not path.startswith(OTHER_LIBRARIES)} == {}


@pytest.mark.parametrize("module", CANARIES)
def test_each_name_of_a_compat_module_has_a_canary(module):
    body = ast.parse((PACKAGE / module).read_bytes()).body
    defined = [node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    defined += [target.id for node in body if isinstance(node, ast.Assign) for target in node.targets]
    names = [name for name in defined if not name.startswith("_")]
    canaries = "".join((TESTS / path).read_text() for path in CANARIES[module])
    assert names and [name for name in names if not re.search(rf"compat\.{name}\b", canaries)] == []
