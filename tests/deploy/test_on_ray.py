"""The chart's own Serve config, pods' resources and environment, on real Ray, Redis and vLLM."""

import json
import shlex

import openai
import pytest

from tests.deploy.bundled_redis import bundled_redis
from tests.deploy.support import ray_groups, render, secrets_in, serve_config, with_mounted_keys
from tests.support.cluster import PrivateRay, eventually
from tests.support.processes import free_port
from tests.support.queue import MODEL, json_lines, row

pytestmark = pytest.mark.engine

SMOL = {
    "source": MODEL,
    "engine": {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 1 << 30},
    "replicas": {"max": 1, "idle_seconds": 1},
    "defaults": {"temperature": 0, "max_tokens": 16},
}
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}


def resources(group):
    """Its GPUs are only numbers to Ray here, and the CPU build of vLLM does not look for them."""
    given = group["rayStartParams"]
    custom = json.loads(*shlex.split(given["resources"]))
    return {"CPU": int(given["num-cpus"]), "GPU": int(given["num-gpus"]), **custom}


def batch_file():
    def line(country):
        body = row(f"What is the capital of {country}?", model="smol")
        return {"custom_id": country, "method": "POST", "url": "/v1/chat/completions", "body": body}

    return "".join(json.dumps(line(country)) + "\n" for country in CAPITALS).encode()


def test_a_batch_over_http_wakes_a_node_and_vllm_from_zero_and_both_go_again(tmp_path):
    alone = {"replicas": 1}  # these nodes have one address, so only one can have a proxy
    objects = render(None, image={"repository": "unused"}, models={"smol": SMOL}, api=alone)
    head, workers = ray_groups(objects).values()
    secrets, document, port = secrets_in(objects), serve_config(objects), free_port()
    for listener in document["http_options"], document["applications"][0]["args"]["config"]["http"]:
        listener.update(host="127.0.0.1", port=port)
    variables, key = with_mounted_keys(head, secrets, tmp_path)
    del variables["HF_HOME"]  # a volume
    groups = {workers["groupName"]: (resources(workers), workers["maxReplicas"])}
    api = {"base_url": f"http://127.0.0.1:{port}/v1", "max_retries": 0}

    with (
        bundled_redis(objects, secrets, tmp_path) as url,
        PrivateRay(
            tmp_path / "ray.log", resources(head), variables | {"BATCHMILL_REDIS_URL": url}, groups
        ) as ray,
        openai.OpenAI(api_key=key, **api) as client,
    ):
        ray.deploy(document)
        ray.wait_until_running()
        assert [model.id for model in client.models.list()] == ["smol"]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        assert len(ray.nodes()) == 1

        file = client.files.create(file=("in.jsonl", batch_file()), purpose="batch")
        batch = client.batches.create(
            input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
        )
        eventually(lambda: any(node["Resources"].get("GPU") for node in ray.nodes()))
        eventually(lambda: client.batches.retrieve(batch.id).status == "completed")
        assert ray.sockets_beyond_loopback() == []
        output = client.files.content(client.batches.retrieve(batch.id).output_file_id)
        eventually(lambda: len(ray.nodes()) == 1)
        shown = json.dumps(ray.applications()) + ray.log.read_text()

    assert MODEL in shown
    assert key not in shown
    assert secrets["mill-batchmill-redis", "password"] not in shown
    results = json_lines(output.text)
    assert [result["custom_id"] for result in results] == list(CAPITALS)
    for result, capital in zip(results, CAPITALS.values(), strict=True):
        assert capital in result["response"]["body"]["choices"][0]["message"]["content"]
