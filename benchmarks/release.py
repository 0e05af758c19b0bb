"""The released code that some targets are ratios to, and how to run it beside this tree's."""

import compileall
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASE, OURS = "71d24f1", "Batchmill"
PACKAGES = ("batchmill", "router", "workers", "benchmarks")
PYTHON = (sys.executable, "-P")  # or the working folder's modules would come before a tree's


@contextmanager
def trees() -> Iterator[dict[str, Path]]:
    """The folder of each contender, with bytecode as an installed release has it."""
    command = ["git", "archive", RELEASE, *PACKAGES]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        sys.exit(
            f"this benchmark runs beside the commit {RELEASE}, which {ROOT} does not have; run it "
            "in a whole clone, or after `git fetch --unshallow`"
        )
    with tempfile.TemporaryDirectory(prefix="release-") as name:
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=name, check=True)
        found = {OURS: ROOT, RELEASE: Path(name)}
        for tree in found.values():
            compileall.compile_dir(tree / "batchmill", quiet=1)
        yield found


def run_in(tree: Path, code: str) -> str:
    """What the code prints. Each tree has a queue of its own, in its own format."""
    command = [*PYTHON, "-c", code]
    return subprocess.check_output(command, env=environment_for(tree), text=True).strip()


def environment_for(tree: Path) -> dict[str, str]:
    """In it, `PYTHON` imports that tree's packages."""
    folders = (tree, tree / "router", tree / "workers")
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
