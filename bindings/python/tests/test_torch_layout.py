"""Only `vmm.torch._internals` knows PyTorch's private parts, and others use only `integration`.

The packages are parsed, so PyTorch is not needed.
"""

import ast
import importlib.util
from pathlib import Path

import pytest

import vmm

TORCH = Path(vmm.__file__).with_name("torch")
FRONT_ENDS = {
    "torch_memory_saver": Path(importlib.util.find_spec("torch_memory_saver").origin).parent,
    "vmm.vllm": TORCH.with_name("vllm"),
}
DECLARED_MODULES = {
    "vmm": TORCH.with_name("__init__.py"),
    "vmm.torch": TORCH / "__init__.py",
    "vmm.torch.integration": TORCH / "integration.py",
}


def nodes_in(folder):
    return [
        (path, node)
        for path in folder.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
    ]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_a_private_part(node):
    if not isinstance(node, ast.Attribute):
        return False
    if node.attr in ("_parameters", "_buffers", "_cdata", "_forward_pre_hooks"):
        return True
    root, *rest = ast.unparse(node).split(".")
    return root == "torch" and is_private(node.attr) and all(map(str.isidentifier, rest))


def test_pytorchs_private_names_are_used_in_one_package():
    users = {
        path.relative_to(TORCH).parts[0]
        for path, node in nodes_in(TORCH)
        if names_a_private_part(node)
    }
    assert users == {"_internals"}


def declared_names():
    names = set(DECLARED_MODULES)
    for module, path in DECLARED_MODULES.items():
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                names |= {f"{module}.{name}" for name in ast.literal_eval(node.value)}
    return names


def imports_among(nodes, package):
    """Each name that is bound, with the full name of what is imported."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((each.asname or each.name, f"{module}.{each.name}") for each in node.names)


def undeclared_uses(nodes, package):
    """Names of vmm that no declared module lists, and private attributes of others' objects."""
    imports = list(imports_among(nodes, package))
    modules = DECLARED_MODULES.keys()
    bound = {name: full for name, full in [("vmm", "vmm"), *imports] if full in modules}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    used = {full for _, full in imports if not full.startswith(f"{package}.")}
    used |= {
        f"{module}.{node.attr}"
        for node in attributes
        if (module := bound.get(ast.unparse(node.value)))
    }
    own = {
        node.attr
        for node in attributes
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    private = {node.attr for node in attributes if is_private(node.attr)} - own
    return {name for name in used if name.split(".")[0] == "vmm"} - declared_names() | private


@pytest.mark.parametrize("package", FRONT_ENDS)
def test_a_front_end_uses_only_the_public_api_and_integration(package):
    nodes = [node for _, node in nodes_in(FRONT_ENDS[package])]
    assert "vmm.torch.integration" in dict(imports_among(nodes, package)).values()
    assert undeclared_uses(nodes, package) == set()


@pytest.mark.parametrize(
    "source",
    [
        "from .._errors import Error",
        "import vmm.torch._internals",
        "from vmm.torch.integration import segments",
        "from vmm.torch import integration as i; i.captures",
        "import vmm.torch; vmm.torch.arena()._handle",
    ],
)
def test_an_undeclared_use_is_found(source):
    assert undeclared_uses(list(ast.walk(ast.parse(source))), "vmm.vllm")


def test_vmm_torch_imports_no_front_end():
    for path, node in nodes_in(TORCH):
        package = ".".join(path.parent.relative_to(TORCH.parents[1]).parts)
        for _, name in imports_among([node], package):
            assert not name.startswith(tuple(FRONT_ENDS)), path
