import os
import sysconfig
from pathlib import Path

import pytest

from batchmill.config import ModelConfig
from batchmill_workers.engines import vllm_engine
from batchmill_workers.engines.vllm_engine import Toolchain, environment_for, find_toolchain


def program(file, says=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\necho '{says}'\n")
    file.chmod(0o755)


def test_ninja_is_found_in_a_venv_that_is_not_activated(tmp_path):
    toolchain = find_toolchain({"PATH": str(tmp_path), "CUDA_HOME": str(tmp_path)})
    assert Path(toolchain.ninja).parent == Path(sysconfig.get_path("scripts"))
    assert toolchain.lacks == ["nvcc 12.9 or later", "a C++ compiler"]


def test_cuda_home_wins_over_path_and_an_old_nvcc_is_not_usable(tmp_path):
    program(tmp_path / "c++")
    program(tmp_path / "nvcc", "Cuda compilation tools, release 11.5, V11.5.119")
    program(tmp_path / "cuda/bin/nvcc", "Cuda compilation tools, release 13.0, V13.0.88")
    old = find_toolchain({"PATH": str(tmp_path)})
    assert (old.nvcc_release, old.lacks) == ((11, 5), ["nvcc 12.9 or later"])
    assert find_toolchain({"PATH": str(tmp_path), "CUDA_HOME": f"{tmp_path}/cuda"}).lacks == []


def test_flashinfers_sampler_is_turned_off_where_it_cannot_be_built():
    sampler, given = "VLLM_USE_FLASHINFER_SAMPLER", {"PATH": "/usr/bin"}
    path = {"PATH": f"/usr/bin:{sysconfig.get_path('scripts')}"}
    whole, driver_only = (
        Toolchain("nvcc", (13, 0), "ninja", "c++"),
        Toolchain(None, None, "ninja", "c++"),
    )
    assert environment_for(given, whole) == environment_for(path, whole) == path
    assert environment_for(given, driver_only) == {sampler: "0"}
    assert environment_for(given | {sampler: "1"}, driver_only) == path


async def test_the_switch_is_set_before_vllm_is_imported(tmp_path, monkeypatch):
    def load(module):
        raise ImportError(os.environ["VLLM_USE_FLASHINFER_SAMPLER"])

    monkeypatch.setattr(os, "environ", {"CUDA_HOME": str(tmp_path)})
    monkeypatch.setattr(vllm_engine, "load", load)
    with pytest.raises(ImportError, match=r"^0$"):
        await vllm_engine.start(ModelConfig(str(tmp_path)))
