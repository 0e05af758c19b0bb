"""Stands in for what a test cannot have: GPUs, vLLM's build for them, and a disk that is full."""

import os
from pathlib import Path

from batchmill_router.doctor import checks, install
from batchmill_router.local import Driver, Gpu

GIB = 1 << 30


def h100(id, free_gib=79):
    return Gpu(str(id), "H100", 80 * GIB, free_gib * GIB)


def with_gpus(monkeypatch, *gpus, cuda=(13, 2)):
    """The `gpu` extra, on a machine where Triton has never run."""
    monkeypatch.setattr(checks, "vllm_is_cpu_build", lambda: False)
    monkeypatch.setattr(install, "read_torch", lambda: install.TorchBuild("2.13.0", "13.0", False))
    monkeypatch.setattr(checks, "read_driver", lambda visible: Driver("580.1", cuda, list(gpus)))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(Path("triton").resolve()))
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)


def with_disks(monkeypatch, free, *, total=1000 * GIB, reserve=0, inodes=100):
    """Every disk has these many bytes."""
    figures = os.statvfs_result((1, 1, total, free + reserve, free, 100, inodes, inodes, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda path: figures)


def statuses(findings):
    return [(finding.check, finding.status) for finding in findings]
