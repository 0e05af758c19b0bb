import ast
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.queue import ROOT


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("batchmill.cli", {"ray", "vllm", "torch", "batchmill_router", "batchmill_workers"}),
        ("batchmill_router.application", {"vllm", "torch"}),
    ],
)
@pytest.mark.slow
def test_imports_stay_light(module, heavy):
    code = f"import sys, {module}; print(*sys.modules)"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.slow
def test_the_responder_imports_neither_vllm_nor_torch():
    code = "import sys, batchmill_workers.respond.responder; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"vllm", "torch", "transformers"}.isdisjoint(loaded)


PACKAGES = [
    ROOT / "batchmill",
    ROOT / "router/batchmill_router",
    ROOT / "workers/batchmill_workers",
]
MODULES = {
    ".".join(file.relative_to(package.parent).with_suffix("").parts): ast.parse(file.read_bytes())
    for package in PACKAGES
    for file in package.rglob("*.py")
}


def nodes(kind):
    for module, tree in MODULES.items():
        yield from ((module, node) for node in ast.walk(tree) if isinstance(node, kind))


def test_a_folder_takes_from_another_only_what_that_exports():
    def exports(folder):
        found = set()
        for node in MODULES[f"{folder}.__init__"].body:
            found |= {alias.name for alias in getattr(node, "names", [])}
            found |= {getattr(named, "id", None) for named in getattr(node, "targets", [])}
            found.add(getattr(node, "name", None))
        return found

    trespasses = []
    for module, node in nodes(ast.ImportFrom):
        folder = ".".join((node.module or "").split(".")[:2])
        if f"{folder}.__init__" in MODULES and not module.startswith(f"{folder}."):
            offered = exports(folder) if node.module == folder else ()
            trespasses += [f"{module}: {a.name}" for a in node.names if a.name not in offered]
    assert trespasses == []


def test_every_folder_says_its_job():
    inits = {name: tree for name, tree in MODULES.items() if name.endswith("__init__")}
    assert [name for name, tree in inits.items() if not ast.get_docstring(tree)] == []


def test_no_two_classes_share_a_name():
    names = Counter(node.name.lstrip("_") for _, node in nodes(ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_private_names_of_other_projects_are_used_in_two_files_only():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__") and name != "_"

    ours = {node.attr for _, node in nodes(ast.Attribute) if ast.unparse(node.value) == "self"}
    ours |= {node.name for _, node in nodes(ast.FunctionDef | ast.AsyncFunctionDef)}
    ours.add("_exit")  # os._exit is documented
    used = [(m, node.attr) for m, node in nodes(ast.Attribute) if node.attr not in ours]
    used += [(m, node.arg or "") for m, node in nodes(ast.keyword)]
    used += [(m, node.name) for m, node in nodes(ast.alias)]
    used += [(m, part) for m, n in nodes(ast.ImportFrom) for part in (n.module or "").split(".")]
    assert {module for module, name in used if is_private(name)} == {
        "batchmill_router.ray_internals",
        "batchmill_workers.engines.vllm_engine.internals",
    }


def test_the_commands_and_the_router_use_only_the_public_client():
    def is_outside(module):
        return module.startswith(("batchmill.cli.", "batchmill.local_client", "batchmill_router."))

    client = [tree for module, tree in MODULES.items() if module.startswith("batchmill.client.")]
    used = (node for tree in client for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    private = {node.attr for node in used if node.attr.startswith("_") and node.attr[1] != "_"}
    reached = [
        f"{module}: {ast.unparse(node)}"
        for module, node in nodes(ast.Attribute)
        if is_outside(module) and node.attr in private and ast.unparse(node.value) != "self"
    ]
    below = ("batchmill.store", "batchmill.transport", "batchmill.submit")
    reached += [
        f"{module}: {node.module}"
        for module, node in nodes(ast.ImportFrom)
        if module.startswith("batchmill.cli.") and (node.module or "").startswith(below)
    ]
    assert reached == []
