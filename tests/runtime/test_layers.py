"""Imports point one way, and nothing imports a test."""

import ast
import graphlib
import importlib.util

from tests.support.processes import ROOT

# A layer imports only itself and those before it.
LAYERS = (
    {"_build"},
    {"_runtime"},
    {"_testing", "_code"},
    {"_ops"},
    {"_gguf"},
    {"nn", "optim"},
    {"compat", "distributed"},
    {"integrations"},
    {"_pickles"},
    {"", "__main__"},
)


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FOLDERS = "brotensor_torch", "tests", "tools", "benchmarks", "examples"
FILES = {module_name(path): path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")}
TREES = {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in FILES.items()}


def imported_by(module):
    """Our modules that it imports, inside functions too."""
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    found = set()
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            found |= {f"{base}.{alias.name}" if f"{base}.{alias.name}" in FILES else base for alias in node.names}
    return found & FILES.keys()


IMPORTS = {module: imported_by(module) for module in FILES}


def layer(module):
    return next(i for i, names in enumerate(LAYERS) if f"{module}.".split(".")[1] in names)


def test_no_layer_imports_one_above_it():
    package = {module: others for module, others in IMPORTS.items() if module.startswith("brotensor_torch")}
    assert package["brotensor_torch._ops.norm.rms_norm"] > {"brotensor_torch._runtime.family"}
    assert not [(a, b) for a, others in package.items() for b in others if b not in package or layer(b) > layer(a)]


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES)


def test_nothing_imports_a_test():
    is_test = {module: module.rpartition(".")[2].startswith("test_") for module in FILES}
    assert not [(module, other) for module, others in IMPORTS.items() for other in others if is_test[other]]


def test_no_test_or_tool_edits_the_path():
    def edits(node):
        return isinstance(node, ast.Attribute | ast.Subscript) and ast.unparse(node.value) == "sys.path"

    outside = {name: tree for name, tree in TREES.items() if not name.startswith("brotensor_torch")}
    assert not [name for name, tree in outside.items() if any(map(edits, ast.walk(tree)))]


def test_each_family_has_a_folder_of_its_name_everywhere():
    def folders(path):
        return {child.name for child in (ROOT / path).iterdir() if child.is_dir() and child.name != "__pycache__"}

    families = folders("brotensor_torch/_ops")
    assert families == folders("csrc/ops") == folders("tests/ops")
    assert families < {page.stem for page in (ROOT / "docs/reference").iterdir()}
