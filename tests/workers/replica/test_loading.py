"""Loads that are slow, and loads that hang."""

import asyncio
import subprocess
import sys

import psutil
import pytest
from huggingface_hub import constants

from batchmill.config import ModelConfig
from batchmill.protocol import ServiceError
from batchmill_router.local.processes import is_alive
from batchmill_workers.replica import loading
from tests.support.activity import SPIN, count_looks, running
from tests.support.queue import until

LOOKS = 5  # that a load may sleep for
CONFIG = ModelConfig("a/model", stall_seconds=0.5)


@pytest.fixture
def looks(monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "HEARTBEAT_SECONDS", CONFIG.stall_seconds / LOOKS)
    monkeypatch.setattr(loading, "MIN_STALL_SECONDS", 0)
    monkeypatch.setattr(loading, "WHILE_WORKING", 1000)  # or a slow pytest would be ended
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return count_looks(monkeypatch)


async def repeat(step, looks):
    """Until a load that spins would have failed."""
    while len(looks) < 5 * LOOKS:
        await asyncio.to_thread(step)
        await asyncio.sleep(0.03)
    return "loaded"


@pytest.mark.parametrize(("script", "least"), [("read _", LOOKS), (SPIN, 2 * LOOKS)])
async def test_a_load_that_hangs_fails_and_only_its_own_processes_end(looks, script, least):
    engines = []

    async def load():
        engines.append(psutil.Popen(["sh", "-c", script], stdin=subprocess.PIPE))
        await asyncio.Future()

    with running("read _") as bystander:
        with pytest.raises(ServiceError, match=r"a/model cannot load: it made no progress for \d"):
            await loading.unless_stalled(load(), CONFIG)
        with engines[0] as engine:
            until(lambda: not is_alive(engine))
        assert is_alive(bystander)
    assert len(looks) > least


@pytest.mark.parametrize("folder", ["hub", "download_dir"])
async def test_a_load_outlasts_another_replicas_slow_download(looks, tmp_path, folder):
    (blobs := tmp_path / folder / "models--a--model/blobs").mkdir(parents=True)
    config = ModelConfig("a/model", {"download_dir": "download_dir"}, stall_seconds=0.5)
    with (blobs / "weights.incomplete").open("wb", buffering=0) as file:
        load = repeat(lambda: file.write(b"x"), looks)
        assert await loading.unless_stalled(load, config) == "loaded"


async def test_a_load_goes_on_while_its_engine_reads(looks):
    with running("exec cat > /dev/null") as engine:
        load = repeat(lambda: engine.stdin.write(bytes(32 << 20)), looks)
        assert await loading.unless_stalled(load, CONFIG) == "loaded"


async def test_a_load_goes_on_while_weights_fill_the_memory(looks, monkeypatch):
    monkeypatch.setattr(loading, "PROGRESS_BYTES", 1 << 20)
    with running("exec sort -S 1G > /dev/null") as engine:
        monkeypatch.delattr(psutil.Process, "io_counters")  # as in a sandbox
        load = repeat(lambda: engine.stdin.write(b"x" * (1 << 20) + b"\n"), looks)
        assert await loading.unless_stalled(load, CONFIG) == "loaded"


async def test_a_short_stall_seconds_does_not_hurry_a_load(looks, monkeypatch):
    monkeypatch.setattr(loading, "MIN_STALL_SECONDS", 600)
    assert await loading.unless_stalled(repeat(int, looks), CONFIG) == "loaded"


@pytest.mark.slow
def test_a_load_that_hangs_with_the_interpreter_held_ends_its_process_and_logs_where():
    script = """
import asyncio, ctypes
from batchmill.config import ModelConfig
from batchmill_workers.replica import loading

async def hanging_load():
    ctypes.pythonapi.pause()

loading.MIN_STALL_SECONDS = 0
asyncio.run(loading.unless_stalled(hanging_load(), ModelConfig("m", stall_seconds=0.5)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1
    assert "Timeout (0:00:02)!" in done.stderr and "in hanging_load" in done.stderr
