"""Builds .venv/gpu-extra, in which the `gpu` extra runs without a GPU.

It has the official vLLM wheel and all else that the extra resolves to, except what needs CUDA. Its
torch is the one that the other tests use, and a plugin stands in for the GPU.
"""

import os
import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parent.parent
ENVIRONMENT = ROOT / ".venv/gpu-extra"
NEEDS_CUDA = re.compile(
    "torch|triton|nvidia|cuda|nccl|nvtx|pynvvideo|flashinfer|humming|quack|tilelang|tokenspeed"
    "|z3-|instanttensor|fastsafetensors"
)
TEST_TOOLS = ["hypothesis-jsonschema", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"]


def uv(*arguments: str | Path, given: str = "") -> str:
    return subprocess.check_output(["uv", "--quiet", *arguments], cwd=ROOT, input=given, text=True)


def main() -> None:
    pins = uv(
        *("pip", "compile", "pyproject.toml", "-", "--extra", "gpu", "--no-annotate"),
        *("--constraints", "requirements/constraints.txt"),
        given="\n".join(TEST_TOOLS),
    )
    wanted = [pin for pin in pins.splitlines() if not NEEDS_CUDA.match(pin)]
    wanted += ["--editable .", "--editable tests/gpu_extra/plugin"]
    links = [f"--find-links={place}" for place in shlex.split(os.environ.get("PIP_FIND_LINKS", ""))]
    uv("venv", "--clear", "--python", sys.executable, ENVIRONMENT)
    install = ["pip", "install", "--python", str(ENVIRONMENT), *links]
    uv(*install, "--no-deps", "--requirements", "-", given="\n".join(wanted))
    uv(*install, f"torch=={version('torch')}")  # a CUDA build of it needs its libraries


if __name__ == "__main__":
    main()
