import os
import sysconfig
from pathlib import Path

import pytest

from batchmill_router.doctor.compiler import judge_compiler, judge_toolchain, read_compiler
from batchmill_workers.engines.vllm_engine import Toolchain

each_device = pytest.mark.parametrize(("on_cpu", "status"), [(True, "warning"), (False, "failed")])


@pytest.mark.parametrize("on_cpu", [True, False])
def test_this_machines_compiler_works(on_cpu):
    assert judge_compiler(read_compiler(os.environ, on_cpu), on_cpu).status == "ok"


@each_device
def test_a_missing_compiler_is_certain_to_fail_only_on_a_gpu(on_cpu, status, tmp_path):
    finding = judge_compiler(read_compiler({"PATH": str(tmp_path)}, on_cpu), on_cpu)
    assert finding.status == status
    assert f"apt install {'g++' if on_cpu else 'gcc'}" in finding.remedy


@each_device
def test_missing_headers_are_named(on_cpu, status, tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path / "python3.12"))
    finding = judge_compiler(read_compiler({"PATH": os.defpath}, on_cpu), on_cpu)
    assert finding.status == status
    assert "apt install python3.12-dev" in finding.remedy


def test_a_broken_compiler_is_quoted():
    Path("cc").write_text("#!/bin/sh\necho 'In file:' >&2; echo 'error: no limits.h' >&2; exit 1\n")
    Path("cc").chmod(0o755)
    finding = judge_compiler(read_compiler({"CC": "./cc"}, False), False)
    assert "./cc cannot compile (error: no limits.h)" in finding.message


def test_a_variable_that_names_no_compiler_is_not_passed_over():
    finding = judge_compiler(read_compiler(os.environ | {"CC": "ccache gcc"}, False), False)
    assert "`ccache gcc`" in finding.message
    assert finding.status == "failed"


def test_a_missing_nvcc_is_only_a_warning():
    assert judge_toolchain(Toolchain("nvcc", (13, 0), "ninja", "c++")).status == "ok"
    assert judge_toolchain(Toolchain(None, None, "ninja", "c++")).status == "warning"
