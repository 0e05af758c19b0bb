"""The programs with which FlashInfer builds its kernels while a model loads."""

import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

KERNELS_CUDA = (13, 2)  # what the kernels in the `gpu` extra's vLLM are built with
_OLDEST_NVCC = (12, 9)  # that FlashInfer supports
_SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"


class Toolchain(Struct, frozen=True):
    """Each is None where it is missing."""

    nvcc: str | None
    nvcc_release: tuple[int, int] | None
    ninja: str | None
    cxx: str | None

    @property
    def lacks(self) -> list[str]:
        """What keeps FlashInfer from building. With nothing here, the toolchain is usable."""
        found = {
            "nvcc {}.{} or later".format(*_OLDEST_NVCC): (self.nvcc_release or ()) >= _OLDEST_NVCC,
            "ninja": self.ninja,
            "a C++ compiler": self.cxx,
        }
        return [name for name, present in found.items() if not present]


def _path_with_scripts(environment: Mapping[str, str]) -> str:
    """`ninja` is installed beside Python, in a folder that only an activated venv has on PATH."""
    folders = [*os.get_exec_path(environment), sysconfig.get_path("scripts")]
    return os.pathsep.join(dict.fromkeys(folders))


def find_toolchain(environment: Mapping[str, str]) -> Toolchain:
    """Looks where FlashInfer will, in a replica that starts with `environment`."""
    path = _path_with_scripts(environment)
    if home := environment.get("CUDA_HOME") or environment.get("CUDA_PATH"):
        nvcc = shutil.which(Path(home, "bin", "nvcc"))
    else:
        nvcc = shutil.which("nvcc", path=path) or shutil.which("/usr/local/cuda/bin/nvcc")
    cxx = shutil.which(environment.get("CXX", "c++"), path=path)
    return Toolchain(nvcc, _release(nvcc) if nvcc else None, shutil.which("ninja", path=path), cxx)


def _release(nvcc: str) -> tuple[int, int] | None:
    try:
        said = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return None
    found = re.search(r"release (\d+)\.(\d+)", said)
    return (int(found[1]), int(found[2])) if found else None


def environment_for(environment: Mapping[str, str], toolchain: Toolchain) -> dict[str, str]:
    """The variables to change before vLLM starts."""
    # vLLM's warm-up builds FlashInfer's sampler even with no toolchain. Its own sampler needs none.
    # With `ninja` on PATH, vLLM would also try FlashInfer's other kernels on an nvcc of any age.
    if toolchain.lacks and environment.get(_SAMPLER, "0") == "0":
        return {_SAMPLER: "0"}
    return {"PATH": _path_with_scripts(environment)}
