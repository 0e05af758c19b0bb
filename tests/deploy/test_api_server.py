"""The chart against a real Kubernetes API server that knows the RayService."""

import base64
import json
from urllib.parse import unquote, urlsplit

import pytest

from tests.deploy.kubernetes import STRICT, api_server, read_yaml
from tests.deploy.support import CHART, EXAMPLES, of_kind, ray_groups, render, secrets_in, the
from tests.support.models import shared

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    definition = read_yaml(shared("specs", "ray.io_rayservices.yaml"))
    with api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        server.define(definition)
        yield server


@pytest.fixture
def namespace(kubernetes):
    return kubernetes.restricted_namespace()


def pod(template):
    metadata = template["metadata"] | {"name": "pod"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def pods_of(objects):
    """As their controllers would make them, with Ray's sidecar and the StatefulSet's volume."""
    groups = ray_groups(objects, with_control=True)
    options = the(objects, "RayService")["spec"]["rayClusterConfig"]["autoscalerOptions"]
    sidecar = {"name": "autoscaler", "image": "ray", "securityContext": options["securityContext"]}
    groups["head"]["template"]["spec"]["containers"].append(sidecar)
    yield from (pod(group["template"]) for group in groups.values())
    for redis in of_kind(objects, "StatefulSet"):
        (claim,) = redis["spec"]["volumeClaimTemplates"]
        volume = {"name": claim["metadata"]["name"], "persistentVolumeClaim": {"claimName": "c"}}
        redis["spec"]["template"]["spec"]["volumes"] = [volume]
        yield pod(redis["spec"]["template"])


@pytest.mark.parametrize(
    ("example", "release"), [*((example, "mill") for example in EXAMPLES), ("default", "a" * 37)]
)
def test_every_object_and_pod_is_accepted_strictly_and_as_restricted(
    kubernetes, namespace, example, release
):
    objects = render(example, release, podMonitor={"enabled": False})  # its CRD is not at hand
    for item in [*json.loads(json.dumps(objects)), *pods_of(objects)]:
        answer = kubernetes.create(item, namespace, **STRICT)
        assert answer.status_code == 201, answer.text
        assert "warning" not in answer.headers


def test_the_server_refuses_a_misspelt_field_and_a_pod_that_may_be_root(kubernetes, namespace):
    objects = render()
    worker = ray_groups(objects)["gpu"]
    worker["maxReplica"] = worker.pop("maxReplicas")
    answer = kubernetes.create(the(objects, "RayService"), namespace, **STRICT)
    assert answer.status_code == 400
    assert "workerGroupSpecs[1].maxReplica" in answer.text

    del worker["template"]["spec"]["securityContext"]["runAsNonRoot"]
    answer = kubernetes.create(pod(worker["template"]), namespace, **STRICT)
    assert answer.status_code == 403
    assert "runAsNonRoot" in answer.text


def test_upgrades_keep_the_secrets_and_a_password_that_was_changed(kubernetes, namespace):
    release = ["mill", CHART, "--namespace", namespace, "-f", EXAMPLES["default"]]
    notes = kubernetes.helm("install", *release)
    first = secrets_in(kubernetes.secrets(namespace))
    assert sorted(key for _, key in first) == ["auth_token", "keys", "password", "url"]
    assert f"kubectl -n {namespace} port-forward service/mill-batchmill 8000" in notes
    assert not any(secret in notes for secret in first.values())

    kubernetes.helm("upgrade", *release, values={"workerGroups": {"gpu": {"maxPods": 9}}})
    path = f"/apis/ray.io/v1/namespaces/{namespace}/rayservices/mill-batchmill"
    assert ray_groups([kubernetes.client.get(path).json()])["gpu"]["maxReplicas"] == 9
    assert secrets_in(kubernetes.secrets(namespace)) == first

    password = "a/b@c: d+e#f?%41é"
    kubernetes.client.patch(
        f"/api/v1/namespaces/{namespace}/secrets/mill-batchmill-redis",
        json={"data": {"password": base64.b64encode(password.encode()).decode()}},
        headers={"Content-Type": "application/merge-patch+json"},
    ).raise_for_status()
    kubernetes.helm("upgrade", *release)
    changed = secrets_in(kubernetes.secrets(namespace))
    url = urlsplit(changed["mill-batchmill-redis", "url"])
    assert changed["mill-batchmill-redis", "password"] == unquote(url.password) == password
    assert url.hostname == f"mill-batchmill-redis.{namespace}.svc"
