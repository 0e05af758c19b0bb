"""The docs' pages and their code blocks, and running those as a reader would."""

import re
import subprocess
from dataclasses import dataclass

from tests.support.queue import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(
    r"^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.M | re.S
)
_SEPARATOR = "--- the next block ---\n"


@dataclass
class Block:
    excused: bool
    language: str
    code: str
    output: str  # of a text block right after it


def blocks_of(page):
    return [Block(bool(why), *rest) for why, *rest in _BLOCK.findall(page.read_text())]


def examples_of(page):
    return [b for b in blocks_of(page) if b.language in ("sh", "python") and not b.excused]


def run_examples(blocks, environment, python="python", replacements=()):
    """Runs them in order in one shell, and compares each one's output with what the page shows."""
    script = "set -euo pipefail\n"
    for block in blocks:
        is_python = block.language == "python"
        script += f"{python} - <<'PYTHON'\n{block.code}PYTHON\n" if is_python else block.code
        script += f"printf %s '{_SEPARATOR}'\n"
    for shown, used in replacements:
        script = script.replace(shown, used)
    done = subprocess.run(
        ["bash", "-c", script], env=environment, capture_output=True, text=True, timeout=550
    )
    assert done.returncode == 0, done.stdout + done.stderr
    *outputs, _ = done.stdout.split(_SEPARATOR)
    for block, printed in zip(blocks, outputs, strict=True):
        expected = ".*".join(map(re.escape, block.output.replace("…\n", "…").split("…")))
        assert not block.output or re.fullmatch(expected + r"\s*", printed, re.DOTALL), printed
    return outputs
