"""The Serve application and the launcher on a real Ray, with the simulated engine for faults."""

import asyncio
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from batchmill.config.model import ModelConfig, Replicas
from batchmill.config.service import ServiceConfig
from batchmill.protocol.errors import ServiceError
from batchmill.store import fleet
from batchmill_router.local.launcher import LocalRay
from batchmill_router.local.processes import is_alive
from batchmill_workers.replica import ModelReplica, loading
from tests.support import simulated
from tests.support.cluster import eventually
from tests.support.queue import MODEL, numbered, row, until
from tests.support.simulated import REPLICA

pytestmark = pytest.mark.ray


async def stumbling(config):
    """The first with a mark fails to load, and the next loads until Serve has given up for that."""
    assert "OMP_NUM_THREADS" not in os.environ
    if mark := config.engine.get("mark"):
        try:
            Path(mark).touch(exist_ok=False)  # noqa: ASYNC240
        except FileExistsError:
            await asyncio.to_thread(given_up_once, Path(mark + "-seen"))
        else:
            raise ServiceError("the GPU is busy")
    return await simulated.start(config)


class Stumbling(ModelReplica):
    engine_factory = stumbling


def given_up_once(seen):
    from ray import serve

    def given_up():
        deployments = serve.status().applications["batchmill"].deployments
        return deployments["model-1-narrow"].status == "DEPLOY_FAILED"

    eventually(lambda: seen.exists() or given_up())
    seen.touch()
    time.sleep(1)  # for the launcher to see it too


def test_replicas_take_their_gpus_share_the_work_and_are_replaced(
    client, url, raw, tmp_path, monkeypatch
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    models = {
        "wide/model": ModelConfig(MODEL, engine={"tensor_parallel_size": 2}),
        "narrow": ModelConfig(MODEL, {"mark": f"{tmp_path}/failed"}, aliases=["alias"]),
    }

    def ready():
        seen = client._thread.run(fleet.read(client._transport.connection))
        return sorted(r.model for r in seen.replicas if r.state == "ready")

    options = {"replica": f"{__name__}:Stumbling", "gpus": 4}
    with LocalRay(ServiceConfig(models), url, tmp_path, **options) as service:
        service.wait_until_ready()
        until(lambda: len(ready()) == 3, 300)
        assert ready() == ["narrow", "narrow", "wide/model"]
        for part in ("batchmill:model-0", "batchmill:router", "ray::ServeController"):
            assert started_by_us(part).nice() == psutil.Process().nice()

        held = row(f"hold {tmp_path}/go")
        rows = [held | {"model": name} for name in ["alias", "wide/model"] for _ in range(128)]
        batch = client.submit(rows)
        until(lambda: len(raw.keys("batchmill:held:*")) == 3)
        (tmp_path / "go").touch()
        assert [r.attempts for r in batch.results()] == [1] * 256

        rows = [*numbered(5000), row(f"die-once {tmp_path}/died")]
        *results, killer = client.submit(rows, model="wide/model").results()
        assert [r.content for r in results] == [f"row {n}" for n in range(5000)]
        assert (killer.error, killer.attempts) == (None, 2)
    assert ready() == []
    assert "send_failed" not in service.log.read_text().partition("replica_stopping")[0]


def unreliable(config):
    """Fails to load once for each file whose path starts as `faults`. For one, it hangs."""
    faults = Path(config.engine["faults"])
    if not (fault := next(faults.parent.glob(f"{faults.name}-*"), None)):
        return simulated.start(config)
    fault.unlink()
    if not fault.name.endswith("hang"):
        raise ServiceError("the hub is down")
    return asyncio.to_thread(subprocess.run, ["sleep", "987"])


class Unreliable(ModelReplica):
    engine_factory = unreliable

    @classmethod
    def load(cls, model, config, *more):
        """It is not a coroutine, so that this runs before the limit is read."""
        if Path(f"{config.engine['faults']}-hang").exists():
            loading.MIN_STALL_SECONDS, loading.WHILE_WORKING = 0, 1000
        return super().load(model, config, *more)


def test_two_models_wake_in_turn_on_one_gpu_and_outlast_failed_loads(client, url, tmp_path):
    for number in range(3):  # as many as make Serve give up by default
        (tmp_path / f"a-{number}").touch()
    (tmp_path / "b-hang").touch()
    settings = {"replicas": Replicas(0, idle_seconds=1), "stall_seconds": 5}
    models = {n: ModelConfig(MODEL, {"faults": f"{tmp_path}/{n}"}, **settings) for n in "ab"}
    config = ServiceConfig(models, redis=url)
    options = {"may_scale": True, "replica": f"{__name__}:Unreliable", "gpus": 1}

    def up():
        seen = client._thread.run(fleet.read(client._transport.connection))
        return [replica for replica in seen.replicas if replica.state != "failed"]

    with LocalRay(config, url, tmp_path, **options) as service:
        service.wait_until_ready()
        assert up() == []
        batches = [client.submit(numbered(100), model=name) for name in "ab"]
        assert "waking from zero" in batches[1].status().waiting
        eventually(lambda: batches[0].status().waiting == "the hub is down")
        engine = until(lambda: started_by_us("sleep 987"), 300)
        eventually(lambda: "load: it made no progress" in (batches[1].status().waiting or ""))
        assert "it made no progress" in client.fleet()[1].scaling
        eventually(lambda: not is_alive(engine))
        assert [batch.wait(300).succeeded for batch in batches] == [100, 100]
        eventually(lambda: not up())
        assert "it has no rows" in client._thread.run(client._transport.fleet())[1].scaling
        assert list(client.stream(row("wake up", model="b")))[-1].result.content == "wake up"
        service.check()
    log = service.log.read_text()
    assert log.count("from 0 to 1 replicas") == 3
    assert url not in log


def started_by_us(word):
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.name() != "raylet" and word in " ".join(process.cmdline()):
                return process


def test_a_slow_start_succeeds_and_rows_that_wedge_or_kill_a_replica_cost_only_themselves(
    client, url, raw, tmp_path
):
    wedge = row("wedge", structured_outputs={"json": '{"$ref": "\\ud800"}'})
    bad = client.submit([*numbered(3), wedge, row("die-hard"), row("after")], model="m")
    other = client.submit(numbered(300), model="m", owner="bob")

    def ended():
        """Shortens the wait for each dead replica's leases."""
        soon = int(time.time() * 1000) + 5000
        for lease in raw.zrange("batchmill:leases", 0, -1):
            raw.zadd("batchmill:leases", {lease: soon}, xx=True, lt=True)
        return bad.status().done and other.status().done

    config = ServiceConfig({"m": ModelConfig(MODEL)})
    with LocalRay(config, url, tmp_path, replica=REPLICA) as service:
        until(lambda: bad.status().waiting == "the service is starting")
        agent = until(lambda: started_by_us("dashboard/agent.py"), 300)
        agent.suspend()
        try:
            time.sleep(17)  # a raylet's own patience is 15 s
        finally:
            agent.resume()
        service.wait_until_ready()
        until(ended, 500)
        service.check()
    assert service.log.read_text().count("Started a local Ray instance") == 1
    assert [r.content for r in other.results()] == [f"row {n}" for n in range(300)]
    assert {r.line: r.error.code for r in bad.results() if r.error} == {
        4: "invalid_request",
        5: "engine_killer",
    }
