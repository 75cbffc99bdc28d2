"""The promised names and the version. The packages are parsed, so PyTorch and CuPy are not needed.

A change that needs an edit to public_names.txt, other than a new line or a new optional parameter,
breaks users' programs. Running this file prints the list.
"""

import ast
import ctypes
import importlib.metadata
import importlib.util
import re
from pathlib import Path

import vmm

HERE = Path(__file__).parent
MODULES = ("vmm", "vmm.torch", "vmm.cupy", "vmm.vllm", "torch_memory_saver")
# Callers cannot import these, but they pass their values.
CHOICES = ("Access", "Backend", "Contents", "Mark", "Storage")
# Callers get these from an arena, so their constructors are not public.
MADE_BY_AN_ARENA = (
    "vmm.Buffer",
    "vmm.Device",
    "vmm.GrowableBuffer",
    "vmm.ImportedBuffer",
    "vmm.Lease",
    "vmm.Transfer",
    "vmm.torch.Lease",
    "vmm.torch.SharedTensors",
)
# The original has these, and programs import them.
UTILS = ("change_env", "get_binary_path_from_package")


def source_of(module):
    package, *inner = module.split(".")
    path = Path(importlib.util.find_spec(package).origin).parent.joinpath(*inner)
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def definition(module, name):
    source = source_of(module)
    for node in ast.parse(source.read_text()).body:
        if isinstance(node, ast.ImportFrom) and name in (a.asname or a.name for a in node.names):
            package = module if source.stem == "__init__" else module.rpartition(".")[0]
            origin = importlib.util.resolve_name("." * node.level + node.module, package)
            return definition(origin, name)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return node
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return node
    raise LookupError(f"{module} has no {name}")


def is_public(name):
    return not name.startswith("_") or name.endswith("__") or name == "_repr_svg_"


def members(name, node):
    for member in node.body:
        if isinstance(member, ast.AnnAssign):
            yield f"{name}.{ast.unparse(member)}"
        elif isinstance(member, ast.FunctionDef) and is_public(member.name):
            if member.name == "__init__" and name in MADE_BY_AN_ARENA:
                continue
            yield from describe(f"{name}.{member.name}", member)
    for inner in ast.walk(node):
        is_stored = isinstance(inner, ast.Attribute) and isinstance(inner.ctx, ast.Store)
        if is_stored and ast.unparse(inner.value) == "self" and is_public(inner.attr):
            yield f"{name}.{inner.attr}"


def describe(name, node):
    if isinstance(node, ast.Assign):
        yield f"{name} = {ast.unparse(node.value)}"
        return
    decorators = "".join(f" @{ast.unparse(each)}" for each in node.decorator_list)
    if isinstance(node, ast.ClassDef):
        bases = ", ".join(map(ast.unparse, [*node.bases, *node.keywords]))
        yield f"class {name}({bases}){decorators}"
        yield from members(name, node)
    else:
        yield f"{name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}{decorators}"


def public_names():
    listed = {each: ast.literal_eval(definition(each, "__all__").value) for each in MODULES}
    listed |= {"vmm._options": CHOICES, "torch_memory_saver.utils": UTILS}
    for module, names in listed.items():
        for name in names:
            yield from describe(f"{module}.{name}", definition(module, name))


def test_the_public_names_are_the_promised_ones():
    assert list(public_names()) == (HERE / "public_names.txt").read_text().splitlines()


def test_vmm_has_the_names_that_it_lists_and_no_others():
    found = {name for name in vars(vmm) if not name.startswith("_")}
    assert found - {"cupy", "torch", "vllm"} == set(vmm.__all__)


def test_every_version_is_the_one_in_cmake():
    cmake = (HERE.parents[2] / "CMakeLists.txt").read_text()
    version = re.search(r"project\(vmm VERSION ([0-9.]+)", cmake)[1]
    library = ctypes.CDLL(Path(vmm.__file__).with_name("libvmm.so"))
    library.vmm_version.restype = ctypes.c_char_p
    assert library.vmm_version().decode() == version
    assert importlib.metadata.version("gpu-vmm") == version
    assert importlib.metadata.version("vmm-torch-memory-saver") == version


def test_no_install_fetches_a_package_by_one_of_our_names():
    assert not importlib.metadata.requires("vmm-torch-memory-saver")
    assert importlib.metadata.requires("gpu-vmm") == [
        'safetensors>=0.6; extra == "torch"',
        'torch>=2.10; extra == "torch"',
    ]


if __name__ == "__main__":
    print(*public_names(), sep="\n")
