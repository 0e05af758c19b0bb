"""Checks, without a GPU, that the `gpu` extra resolves and has every vLLM name that we import.

The official wheel is unpacked and its source is parsed, because importing it needs CUDA.
"""

import ast
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent


def imported_names() -> Iterator[tuple[str, str | None]]:
    for file in (ROOT / "workers").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module:
                yield from ((node.module, alias.name) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((alias.name, None) for alias in node.names)


def bound_names(node: ast.AST) -> Iterator[str]:
    """The names that a module binds at its top level, under `if` and `try` too."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield child.name
        elif isinstance(child, ast.alias):
            yield child.asname or child.name
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        else:
            yield from bound_names(child)


def exists(site: Path, module: str, name: str | None) -> bool:
    path = site.joinpath(*module.split("."))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    if not file.exists():
        return False
    if name is None or name in bound_names(ast.parse(file.read_bytes())):
        return True
    return exists(site, f"{module}.{name}", None)


def main() -> None:
    uv_pip = ["uv", "--quiet", "pip"]
    resolve = [*uv_pip, "compile", "pyproject.toml", "--extra", "gpu", "--no-annotate"]
    pins = subprocess.check_output(resolve, cwd=ROOT, text=True).splitlines()
    (vllm,) = [pin for pin in pins if pin.startswith("vllm")]
    if not vllm.startswith("vllm=="):
        sys.exit(f"the gpu extra takes {vllm}, which is not the official wheel")
    names = {(module, name) for module, name in imported_names() if module.split(".")[0] == "vllm"}
    with tempfile.TemporaryDirectory() as site:
        subprocess.check_call([*uv_pip, "install", "--no-deps", "--target", site, vllm], cwd=ROOT)
        missing = [f"{m}: {name}" for m, name in names if not exists(Path(site), m, name)]
    if missing or not names:
        sys.exit(f"not in {vllm}: {missing or 'no imports were found to look for'}")
    print(f"the gpu extra resolves, and all {len(names)} imported names are in {vllm}")


if __name__ == "__main__":
    main()
