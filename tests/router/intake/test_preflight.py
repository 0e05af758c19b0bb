"""One owner's rows cost no other owner a wait, and nobody a new load."""

import asyncio
import os
import time
from functools import partial

import psutil
import pytest

from batchmill.config import ModelConfig
from batchmill.protocol import InvalidInput, Row
from batchmill_router.intake import preflight
from tests.support.queue import MODEL, until

pytestmark = pytest.mark.slow

CONFIG = ModelConfig(MODEL)


def processes(planner):
    return os.getpid(), os.getppid()


def spin(planner):
    while True:
        pass


def hoard(planner):
    return len(b"x" * (3 << 30))


def sleep(mark, planner):
    mark.touch()
    time.sleep(600)


async def test_an_owners_job_is_bounded_and_ends_only_its_own_fork(tmp_path, monkeypatch):
    process = preflight.PreflightProcess()

    def run(owner, job):
        return process.run(owner, "m", CONFIG, job)

    try:
        (his, loaded), (hers, _) = await run("bob", processes), await run("ada", processes)
        sleeping = asyncio.create_task(run("ada", partial(sleep, tmp_path / "asleep")))
        await asyncio.to_thread(until, (tmp_path / "asleep").exists)
        found = await process.render("bob", "m", CONFIG, [Row(0, 1, "a", b'{"prompt": "A mill"}')])
        assert found.rows == [preflight.RenderedRow("A mill", 2)]
        sleeping.cancel()
        await asyncio.to_thread(until, lambda: not psutil.pid_exists(hers))

        with pytest.raises(InvalidInput, match="2 GiB of memory"):
            await run("ada", hoard)
        monkeypatch.setattr(preflight, "JOB_CPU_SECONDS", 0.2)
        with pytest.raises(InvalidInput, match=r"0\.2 s of CPU time"):
            await run("ada", spin)
        assert await run("bob", processes) == (his, loaded)
        assert (await run("ada", processes))[1] == loaded

        for owner in range(8):
            await run(str(owner), processes)
        forks = psutil.Process(loaded).children
        await asyncio.to_thread(until, lambda: len(forks()) == preflight.FORKS)
    finally:
        await process.close()
