"""The compilers that vLLM calls while it runs: Triton's on a GPU, and torch.compile's on a CPU."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from batchmill.doctor import Finding
from batchmill_workers.engines import vllm_engine


class Compiler(Struct, frozen=True):
    variable: str  # CC or CXX
    name: str  # the first that was looked for
    path: str | None
    headers: Path  # where Python.h should be
    has_headers: bool
    error: str  # why it cannot compile a file that includes Python.h, if it was found


def read_compiler(environment: Mapping[str, str], on_cpu: bool) -> Compiler:
    """Looks where Triton and torch do. Both take the variable as one word, with no options."""
    variable, language, usual = ("CXX", "c++", ["g++"]) if on_cpu else ("CC", "c", ["gcc", "clang"])
    names = [environment[variable]] if variable in environment else usual
    folders = environment.get("PATH", os.defpath)
    path = next(filter(None, (shutil.which(name, path=folders) for name in names)), None)
    headers = Path(sysconfig.get_path("include", "posix_prefix"))
    error = _compile(path, language, headers, environment) if path else ""
    return Compiler(variable, names[0], path, headers, (headers / "Python.h").exists(), error)


def _compile(path: str, language: str, headers: Path, environment: Mapping[str, str]) -> str:
    command = [path, "-fsyntax-only", f"-I{headers}", "-x", language, "-"]
    try:
        done = subprocess.run(
            command, input=b"#include <Python.h>\n", capture_output=True, env=environment
        )
    except OSError as error:
        return str(error)
    said = done.stderr.decode(errors="replace").splitlines()
    errors = [*(line for line in said if "error" in line), *said, f"exit status {done.returncode}"]
    return errors[0] if done.returncode else ""


def triton_cache(environment: Mapping[str, str]) -> Path:
    home = Path(environment.get("TRITON_HOME") or Path.home())
    return Path(environment.get("TRITON_CACHE_DIR") or home / ".triton/cache")


def triton_has_built(environment: Mapping[str, str]) -> bool:
    """With its driver module in its cache, Triton may get by with no compiler."""
    return any(triton_cache(environment).glob("*/cuda_utils*.so"))


def judge_compiler(compiler: Compiler, on_cpu: bool, has_built: bool = False) -> Finding:
    package = "g++" if on_cpu else "gcc"
    install = f"install {package}, as with `apt install {package}`, or set {compiler.variable}"
    if compiler.path is None:
        problem, remedy = f"the compiler `{compiler.name}` is not installed", install
    elif compiler.error and not compiler.has_headers:
        problem = f"Python's headers are not in {compiler.headers}"
        remedy = f"install them, as with `apt install {compiler.headers.name}-dev`"
    elif compiler.error:
        problem, remedy = f"{compiler.path} cannot compile ({compiler.error})", install
    else:
        return Finding("compiler", "ok", f"{compiler.path} compiles with Python's headers")
    if on_cpu:
        result = "so rows with `logprobs` kill the engine, and only one eager process can run"
    elif has_built:
        result = "so Triton can use only what is in its cache"
    else:
        return Finding("compiler", "failed", f"{problem}, so Triton cannot start", remedy)
    return Finding("compiler", "warning", f"{problem}, {result}", remedy)


def judge_toolchain(toolchain: vllm_engine.Toolchain) -> Finding:
    if not toolchain.lacks:
        return Finding("nvcc", "ok", f"FlashInfer can build its kernels with {toolchain.nvcc}")
    return Finding(
        "nvcc",
        "warning",
        f"FlashInfer cannot build kernels without {' and '.join(toolchain.lacks)}, so vLLM "
        "samples with its own, and a model that needs another of them does not load",
        f"if one does not, install g++ and the CUDA {vllm_engine.KERNELS_CUDA[0]} toolkit, and "
        "set CUDA_HOME",
    )
