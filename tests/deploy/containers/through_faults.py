"""The chart's own pods as containers, with real vLLM, while they are stopped and killed.

`make containers` builds the image and runs this.
"""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

import batchmill
from batchmill_workers.profile import locate
from tests.deploy.containers import operator
from tests.deploy.containers.image import IMAGE, run
from tests.deploy.containers.kubelet import Node
from tests.deploy.support import of_kind, render, secrets_in
from tests.support.cluster import eventually
from tests.support.queue import MODEL, row

pytestmark = pytest.mark.timeout(3600)

ROWS, PATIENCE = 2400, 900
ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 28,
    "max_model_len": 512,
    "max_num_seqs": 16,
}
VALUES = {
    "image": dict(zip(("repository", "tag"), IMAGE.split(":"), strict=True)),
    "redis": {"image": IMAGE},  # it has a redis-server, and no registry is needed
    "models": {
        "smol": {
            "source": "/cache/smol",
            "engine": ENGINE,
            "replicas": {"gpus": 0, "min": 2, "max": 2},
        }
    },
    "workerGroups": {"cpu": {"gpus": 0, "resources": {"limits": {"memory": "8Gi"}}}},
    "modelCache": {"existingClaim": "models"},
    "storage": {"existingClaim": "storage"},
}
_began = time.monotonic()


def say(text):
    print(f"{time.monotonic() - _began:5.0f} s: {text}", flush=True)


@pytest.fixture
def node(tmp_path):
    with Node(tmp_path, render(None, **VALUES)) as node:
        say(f"logs are in {tmp_path}")
        run("cp", "--recursive", "--dereference", locate(MODEL), node.volume("models") / "smol")
        yield node


def replicas(head, deployment):
    """The running ones, as their ids with their pods' addresses."""
    found = (
        operator.application(head).get("deployments", {}).get(deployment, {}).get("replicas", [])
    )
    return {each["replica_id"]: each for each in found if each["state"] == "RUNNING"}


@contextmanager
def calling(batch):
    """Calls the service without pause. A call that fails is raised at the end."""
    stop = threading.Event()

    def call():
        waits = []
        while not stop.wait(0.2):
            began = time.monotonic()
            batch.status()
            waits.append(time.monotonic() - began)
        return waits

    with ThreadPoolExecutor() as pool:
        calls = pool.submit(call)
        try:
            yield
        finally:
            stop.set()
    say(f"{len(calls.result())} calls, none failed, the slowest in {max(calls.result()):.1f} s")


def goes_on(batch, rows=32):
    before = batch.status().succeeded
    eventually(lambda: batch.status().succeeded >= before + rows, PATIENCE)
    assert not batch.status().done, "the batch ended before the last fault"


def test_a_batch_ends_with_each_row_once_while_workers_the_api_and_the_head_are_lost(node):
    for item in of_kind(node.objects, "StatefulSet"):
        operator.start_redis(node, item)
    head, control, *workers = (
        operator.start_ray(node, group) for group in ("head", "batchmill-control", "cpu", "cpu")
    )
    operator.deploy(head)
    operator.label_once_it_serves(head)
    service = operator.ApiService(node)
    eventually(lambda: len(service.endpoints()) == 2, PATIENCE)
    key = secrets_in(node.objects)["mill-batchmill-api", "keys"].partition(":")[2]
    rows = [row(f"Count on from {number}.", max_tokens=12) for number in range(ROWS)]

    with batchmill.Client(service.url, api_key=key) as client:
        batch = client.submit(rows)
        eventually(lambda: len(replicas(head, "model-0-smol")) == 2, PATIENCE)
        say("both replicas run")
        goes_on(batch)

        with calling(batch):
            for api in replicas(head, "api").values():
                (pod,) = [pod for pod in (head, control) if pod.address == api["node_ip"]]
                pod.exec("bash", "-c", f"kill -KILL {api['pid']}")
                eventually(lambda: len(replicas(head, "api").keys() - {api["replica_id"]}) == 2)  # noqa: B023
                say(f"the API's replica on {pod.name} was killed, and is replaced")

        loaded = replicas(head, "model-0-smol").keys()
        changed = render(None, **VALUES, owners={"default": {"weight": 3}}, retention="2m")
        assert of_kind(changed, "RayService") == of_kind(node.objects, "RayService")
        node.project(of_kind(changed, "ConfigMap"))
        me = httpx.get(f"{service.url}/v1/me", headers={"authorization": f"Bearer {key}"})
        assert me.json()["limits"]["default"] == {"weight": 3}
        (cancelled := client.submit(rows[:1], priority=-1)).cancel()
        say("a change of owners has taken effect")

        # Whichever led, the router on the head does now, and the other has never sent a row.
        (router,) = [
            r for r in replicas(head, "router").values() if r["node_ip"] == control.address
        ]
        control.exec("bash", "-c", f"kill -KILL {router['pid']}")
        eventually(lambda: len(replicas(head, "router").keys() - {router["replica_id"]}) == 2)
        goes_on(batch)

        with calling(batch):
            head.kill()
            say("the head is killed")
            goes_on(batch, 200)  # more than the replicas held
            say("rows go on without it")
            head = operator.start_ray(node, "head")
            operator.label_once_it_serves(head)
            eventually(
                lambda: len(replicas(head, "api")) == len(replicas(head, "router")) == 2, PATIENCE
            )
            assert replicas(head, "model-0-smol").keys() == loaded
            say("a new head serves, and no model was loaded again")

        with calling(batch):
            say(f"a worker stopped in {workers[0].delete():.0f} s")
            goes_on(batch)
            workers[1].kill()
            say("the other is killed")
            assert not batch.status().done
            operator.start_ray(node, "cpu")
            batch.wait(2 * PATIENCE)
        results = list(batch.results())

        say(f"the batch has ended; attempts: {dict(Counter(r.attempts for r in results))}")
        assert sorted(result.line for result in results) == list(range(1, ROWS + 1))
        assert all(result.error is None and result.usage.completion_tokens for result in results)
        assert batch.status().usage == sum((r.usage for r in results), batchmill.Usage())
        eventually(lambda: cancelled.id not in [each.id for each in client.batches()])
        say("the new retention has taken effect")

    assert {pod.name: pod.failed_probe for pod in node.pods if pod.failed_probe} == {}
    shown = "".join(pod.log.read_text() for pod in node.pods)
    assert [name for name, secret in secrets_in(node.objects).items() if secret in shown] == []
