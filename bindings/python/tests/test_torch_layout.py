"""Only `vmm.torch._internals` knows PyTorch's private parts, and others use only `integration`.

The packages are parsed, so PyTorch is not needed.
"""

import ast
import importlib.util
from pathlib import Path

import vmm

TORCH = Path(vmm.__file__).with_name("torch")


def nodes_in(folder):
    return [
        (path, node)
        for path in folder.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
    ]


def names_a_private_part(node):
    if not isinstance(node, ast.Attribute):
        return False
    if node.attr in ("_parameters", "_buffers", "_cdata", "_forward_pre_hooks"):
        return True
    root, *rest = ast.unparse(node).split(".")
    is_private = node.attr.startswith("_") and not node.attr.endswith("__")
    return root == "torch" and is_private and all(map(str.isidentifier, rest))


def test_pytorchs_private_names_are_used_in_one_package():
    users = {
        path.relative_to(TORCH).parts[0]
        for path, node in nodes_in(TORCH)
        if names_a_private_part(node)
    }
    assert users == {"_internals"}


def test_the_drop_in_and_the_plugin_import_nothing_private_of_vmm_torch():
    drop_in = Path(importlib.util.find_spec("torch_memory_saver").origin).parent
    imported = {
        f"{node.module}.{alias.name}"
        for _, node in nodes_in(drop_in) + nodes_in(TORCH.with_name("vllm"))
        if isinstance(node, ast.ImportFrom) and "torch" in (node.module or "").split(".")
        for alias in node.names
    }
    assert "vmm.torch.integration" in imported
    assert [name for name in imported if "._" in name] == []
