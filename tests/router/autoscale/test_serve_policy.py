"""The builder and the policy under Ray's real autoscaler, with local nodes and logical GPUs."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import redis

import batchmill
from batchmill.config import REDIS_VARIABLE, SOCKET_NAME, socket_url
from batchmill_router.local.launcher import RETRY_LOADS_FOREVER
from batchmill_router.local.private_redis import private_redis, short_temp_dir
from tests.support.cluster import PrivateRay, eventually
from tests.support.monitoring import selectors_in_use, selects
from tests.support.queue import MODEL, row

pytestmark = pytest.mark.ray

ROWS = 7200  # worth three replicas of a model that has never been measured


def serve_config(storage):
    replicas = {"min": 0, "max": 3, "idle_seconds": 2, "group": "spot"}
    models = {
        "narrow": {"source": MODEL, "aliases": ["alias"], "replicas": replicas},
        "wide/model": {
            "source": MODEL,
            "engine": {"tensor_parallel_size": 2},
            "replicas": replicas,
        },
    }
    arguments = {
        "config": {"models": models, "storage": str(storage)},
        "gpus": {"spot": 4},
        "control_resource": "control",
    }
    application = {"import_path": "tests.support.simulated:application", "args": arguments}
    return {"proxy_location": "Disabled", "applications": [application]}


def total(samples, name, **labels):
    found = [s for s in samples if s.name == f"ray_batchmill_{name}"]
    values = [s.value for s in found if labels.items() <= s.labels.items()]
    return sum(values) if values else None


@pytest.fixture
def folder():
    """For a Redis whose URL has to be known before it starts."""
    with TemporaryDirectory(dir=short_temp_dir()) as name:
        yield Path(name)


def test_two_models_go_from_no_nodes_to_several_and_back(tmp_path, folder):
    url = socket_url(folder / SOCKET_NAME)
    groups = {"spot": ({"GPU": 2, "batchmill-group-spot": 1}, 2)}
    environment = {REDIS_VARIABLE: url} | RETRY_LOADS_FOREVER

    def replicas(state="RUNNING"):
        deployments = ray.applications()["default"]["deployments"]
        return {
            name.split("-", 2)[2]: sum(state in (None, r["state"]) for r in its["replicas"])
            for name, its in deployments.items()
            if name.startswith("model")
        }

    def scraped(name, value, **labels):
        return eventually(lambda: total(s := ray.scrape(), name, **labels) == value and s)

    with ExitStack() as stack:
        ray = stack.enter_context(PrivateRay(tmp_path / "log", {"control": 1}, environment, groups))
        ray.deploy(serve_config(tmp_path / "storage"))
        eventually(lambda: "waiting_for_queue" in ray.log.read_text())
        scraped("queue_up", 0)
        stack.enter_context(private_redis(folder))
        client = stack.enter_context(batchmill.Client(url))
        raw = stack.enter_context(redis.Redis.from_url(url))
        ray.wait_until_running()

        scraped("replicas", 0)
        idle = scraped("queue_up", 1)
        for name, labels in selectors_in_use():
            assert any(selects(name, labels, sample) for sample in idle), (name, labels)
        assert (replicas(None), len(ray.nodes())) == ({"narrow": 0, "wide-model": 0}, 1)

        def held(count):
            return [row(f"hold {tmp_path}/go", custom_id=f"r{n}") for n in range(count)]

        batches = [client.submit(held(ROWS), model="alias")]
        assert any((tmp_path / "storage").iterdir())
        waking = scraped("backlog_rows", ROWS, model="narrow")
        assert total(waking, "oldest_row_age_seconds", model="narrow") > 0
        scraped("replicas", 3, state="ready")
        eventually(lambda: replicas() == {"narrow": 3, "wide-model": 0})
        assert len(ray.nodes()) == 3
        assert "from 0 to 3 replicas" in ray.log.read_text()

        # This needs a whole node, so a replica has to go while it holds rows.
        eventually(lambda: len(raw.keys("batchmill:held:*")) == 3)
        batches.append(client.submit(held(100), model="wide/model"))
        eventually(lambda: replicas() == {"narrow": 2, "wide-model": 1})
        assert ray.sockets_beyond_loopback() == []

        (tmp_path / "go").touch()
        for batch, count in zip(batches, (ROWS, 100), strict=True):
            results = [(r.custom_id, r.error, r.attempts) for r in batch.results()]
            assert results == [(f"r{n}", None, 1) for n in range(count)]

        eventually(lambda: not any(replicas(None).values()) and len(ray.nodes()) == 1)
        after = scraped("rows_total", ROWS + 100, outcome="succeeded")
        tokens = sum(batch.status().usage.completion_tokens for batch in batches)
        assert total(after, "tokens_total", kind="completion") == tokens
        assert total(after, "replica_load_seconds", model="narrow") > 0
        assert total(after, "backlog_rows") == total(after, "oldest_row_age_seconds") == 0
        assert total(after, "lease_expiries_total") == total(after, "replicas_wanted") == 0
        assert url not in str(ray.applications())
