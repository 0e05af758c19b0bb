"""What KubeRay's operator, the StatefulSets' controller and kube-proxy would do with a release."""

import asyncio
import copy
import random
import threading
from contextlib import suppress

import httpx

from tests.deploy.containers.kubelet import Pod
from tests.deploy.support import of_kind, ray_groups, secrets_in, serve_config, the
from tests.support.cluster import eventually

HEAD_SERVICE = "ray-head-svc.default.svc.cluster.local"


def start_redis(node, item):
    template, name = copy.deepcopy(item["spec"]["template"]), item["spec"]["serviceName"]
    (claim,) = item["spec"]["volumeClaimTemplates"]
    volume = {"name": claim["metadata"]["name"], "persistentVolumeClaim": {"claimName": name}}
    template["spec"]["volumes"] = [volume]
    return Pod(node, name, template, [f"{name}.default.svc"])


def start_ray(node, group_name):
    """The head has no autoscaler beside it, as that would need Kubernetes."""
    cluster = the(node.objects, "RayService")["spec"]["rayClusterConfig"]
    group, is_head = copy.deepcopy(ray_groups(node.objects, True)[group_name]), group_name == "head"
    spec, tolerance = group["template"]["spec"], cluster.get("gcsFaultToleranceOptions")
    (ray,) = spec["containers"]
    token = {"name": cluster["authOptions"]["secretName"], "key": "auth_token"}
    ray["env"].append({"name": "RAY_AUTH_TOKEN", "valueFrom": {"secretKeyRef": token}})
    address = f"{'127.0.0.1' if is_head else HEAD_SERVICE}:6379"
    variables = {"RAY_AUTH_MODE": "token", "RAY_ADDRESS": address, "RAY_CLUSTER_NAME": "ray"}
    options = {"metrics-export-port": 8080, "dashboard-agent-listen-port": 52365}
    if is_head:
        options |= {"dashboard-host": "0.0.0.0"}
        variables |= {"RAY_enable_autoscaler_v2": "true"}
    else:
        options |= {"address": address}
    if tolerance and is_head:
        ray["env"].append({"name": "REDIS_PASSWORD", **tolerance["redisPassword"]})
        options |= {"redis-password": "$REDIS_PASSWORD"}
        variables |= {"RAY_REDIS_ADDRESS": tolerance["redisAddress"]}
        variables |= {"RAY_external_storage_namespace": "the-clusters-uid"}
    elif tolerance:
        variables |= {"RAY_gcs_rpc_server_reconnect_timeout_s": "600"}
    ray["env"] += [{"name": name, "value": value} for name, value in variables.items()]
    ray["volumeMounts"].append({"name": "shared-mem", "mountPath": "/dev/shm"})
    flags = " ".join(f"--{k}={v}" for k, v in (options | group["rayStartParams"]).items())
    start = f"ray start {'--head --no-monitor' if is_head else ''} {flags} --block"
    ray |= {"command": ["/bin/bash", "-c", "--"], "args": [f"ulimit -n 65536; {start}"]}
    if not is_head:
        wait = f"until ray health-check --address {address}; do sleep 5; done"
        spec["initContainers"] = [ray | {"args": [wait]}]
    group["template"]["metadata"]["labels"]["ray.io/serve"] = str(not is_head).lower()
    return Pod(node, group_name, group["template"], [HEAD_SERVICE] if is_head else [])


def dashboard(head, method="GET", **options):
    token = secrets_in(head.node.objects)["mill-batchmill-ray", "auth_token"]
    url, headers = (
        f"http://{head.address}:8265/api/serve/applications/",
        {"authorization": f"Bearer {token}"},
    )
    with suppress(httpx.HTTPError):
        reply = httpx.request(method, url, headers=headers, timeout=120, trust_env=False, **options)
        return reply.raise_for_status()


def deploy(head):
    eventually(lambda: head.is_ready)
    eventually(lambda: dashboard(head, "PUT", json=serve_config(head.node.objects)))


def application(head):
    reply = dashboard(head)
    return reply.json()["applications"].get("batchmill", {}) if reply else {}


def label_once_it_serves(head):
    def serves():
        with suppress(httpx.HTTPError):
            return httpx.get(f"http://{head.address}:8000/-/healthz", trust_env=False).is_success

    eventually(serves, 600)
    head.labels["ray.io/serve"] = "true"


class ApiService:
    """Gives each connection to any of the ready pods that the chart's Service selects."""

    def __init__(self, node):
        services = {each["metadata"]["name"]: each for each in of_kind(node.objects, "Service")}
        self._node, self._selector = node, services["mill-batchmill"]["spec"]["selector"]
        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(self._forward, "127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        threading.Thread(target=loop.run_forever, daemon=True).start()

    def endpoints(self):
        wanted = self._selector.items()
        return [pod for pod in self._node.pods if pod.is_ready and wanted <= pod.labels.items()]

    async def _forward(self, reader, writer):
        async def pipe(source, sink):
            with suppress(OSError):
                while data := await source.read(1 << 16):
                    sink.write(data)
                    await sink.drain()
            sink.close()

        with suppress(OSError, IndexError):
            back, onward = await asyncio.open_connection(
                random.choice(self.endpoints()).address, 8000
            )
            await asyncio.gather(pipe(reader, onward), pipe(back, writer))
        writer.close()
