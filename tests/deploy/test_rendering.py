"""What the chart renders, read with the product's and Ray's own code where they will read it."""

import json
import re
import shlex
import subprocess
import tomllib
from pathlib import PurePosixPath

import msgspec
import pytest
import yaml

from batchmill.config import OWNERS_FILE_VARIABLE, LiveConfig, converted
from batchmill.config.service import ServiceConfig
from batchmill_router.api import PROXY_ENVIRONMENT
from batchmill_router.api.http.keys import Keys
from batchmill_router.autoscale.limits import limits_on_cluster
from batchmill_router.local.launcher import RETRY_LOADS_FOREVER
from batchmill_router.local.starting import BUSY_MACHINE_ENVIRONMENT
from scripts import write_chart_schema
from tests.deploy.support import (
    CHART,
    EXAMPLES,
    container,
    environment,
    helm,
    of_kind,
    ray_groups,
    redises,
    render,
    secrets_in,
    serve_config,
    template,
    the,
    with_mounted_keys,
)
from tests.support.queue import ROOT


def arguments(objects):
    (application,) = serve_config(objects)["applications"]
    return application["args"]


def secret_references(group):
    return {
        variable["name"]: tuple(variable["valueFrom"]["secretKeyRef"].values())
        for variable in container(group)["env"]
        if "valueFrom" in variable
    }


def selects(selector, template, **more_labels):
    return selector.items() <= (template["metadata"]["labels"] | more_labels).items()


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_chart_lints_and_its_config_is_the_products(example):
    linted = helm("lint", "--strict", CHART, "-f", EXAMPLES[example])
    assert linted.returncode == 0, linted.stdout
    given = arguments(render(example))
    config = msgspec.convert(given["config"], ServiceConfig)
    limits = limits_on_cluster(config.models, given["gpus"], 0)
    assert max(bounds.max for bounds in limits.models.values()) > 1
    assert not config.http.allow_anonymous


def test_a_model_on_an_endpoint_has_a_replica_for_each_server_and_takes_no_gpu():
    given = arguments(render(**qwen3(endpoint={"urls": ["http://a:8000", "http://b:8000"]})))
    models = msgspec.convert(given["config"], ServiceConfig).models
    bounds = limits_on_cluster(models, given["gpus"], 0).models["qwen3"]
    assert (bounds.min, bounds.max, bounds.gpus) == (2, 2, 0)


def test_the_schema_is_that_of_todays_config():
    written = json.loads(write_chart_schema.PATH.read_bytes())
    assert written == write_chart_schema.values_schema(), "run scripts/write_chart_schema.py"


def test_the_versions_are_the_products():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    objects = render()
    version = the(objects, "RayService")["spec"]["rayClusterConfig"]["rayVersion"]
    assert f"ray[serve]=={version}" in project["optional-dependencies"]["gpu"]
    assert container(ray_groups(objects)["gpu"])["image"].endswith(f":{project['version']}")


@pytest.mark.parametrize("tag", ["20270101", "1.10", "007"])
def test_a_tag_of_digits_stays_as_typed(tag):
    done = helm("template", CHART, "-f", EXAMPLES["default"], "--set", f"image.tag={tag}")
    assert done.stdout.count(f'/batchmill:{tag}"') == 3


def test_the_manuals_values_render():
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        assert the(render(**yaml.safe_load(block)), "RayService")


def test_by_default_nothing_holds_a_gpu():
    objects = render()
    head, workers = ray_groups(objects).values()
    assert arguments(objects)["config"]["models"]["qwen3"]["replicas"] == {"min": 0}
    assert workers["replicas"] == workers["minReplicas"] == 0
    assert "nvidia.com/gpu" not in json.dumps(head)


def test_models_arrive_exactly_as_written():
    written = yaml.safe_load(EXAMPLES["multi-model"].read_bytes())["models"]
    for model in written.values():
        model["replicas"].setdefault("min", 0)
    rendered = arguments(render("multi-model"))["config"]["models"]
    assert json.dumps(rendered, sort_keys=True) == json.dumps(written, sort_keys=True)


def test_the_pods_and_the_policy_agree_on_the_gpus():
    objects = render("multi-model")
    groups = ray_groups(objects)
    del groups["head"]
    assert arguments(objects)["gpus"] == {"spot": 10, "steady": 2, "large": 16, "cpu": 0}
    for name, group in groups.items():
        gpus = container(group)["resources"].get("limits", {}).get("nvidia.com/gpu", 0)
        assert gpus * group["maxReplicas"] == arguments(objects)["gpus"][name]
        assert group["rayStartParams"]["num-gpus"] == str(gpus)
    spot = groups["spot"]["template"]["spec"]
    assert spot["nodeSelector"] == {"cloud.google.com/gke-spot": "true"}
    assert [t["key"] for t in spot["tolerations"]] == [*spot["nodeSelector"], "nvidia.com/gpu"]
    assert "tolerations" not in groups["cpu"]["template"]["spec"]


@pytest.mark.slow
def test_rays_autoscaler_and_the_shell_read_the_same_resources():
    from ray.autoscaler._private.kuberay.autoscaling_config import (
        _derive_autoscaling_config_from_ray_cr,
    )

    objects = render("multi-model")
    spec = the(objects, "RayService")["spec"]["rayClusterConfig"]
    cluster = {"metadata": {"name": "mill", "namespace": "default"}, "spec": spec}
    types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    assert types["headgroup"]["resources"][arguments(objects)["control_resource"]] == 1
    assert types["large"]["resources"]["GPU"] == 8
    assert types["large"]["resources"]["batchmill-group-large"] == 1
    assert [name for name, type in types.items() if type["resources"]["CPU"]] == ["cpu"]
    assert types["spot"]["priority"] > types["steady"]["priority"]
    for group in ray_groups(objects).values():
        (word,) = shlex.split(group["rayStartParams"]["resources"])
        seen = types[group.get("groupName", "headgroup")]["resources"]
        assert json.loads(word).items() <= seen.items()


def test_only_changes_to_pods_start_a_new_cluster():
    def compared(**values):
        """The part that KubeRay compares."""
        groups = ray_groups(render(**values))
        for ignored in ("replicas", "minReplicas", "maxReplicas"):
            del groups["gpu"][ignored]
        for group in groups.values():
            group["template"]["spec"].pop("tolerations", None)
        return groups

    usual = compared()
    assert compared(models={"other": {"source": "org/other"}}, retention="1d") == usual
    assert compared(workerGroups={"gpu": {"maxPods": 5}}) != usual
    assert compared(workerGroups={"gpu": {"tolerations": [{"operator": "Exists"}]}}) != usual
    tolerant = compared(head={"tolerations": [{"key": "a"}]})
    assert usual != tolerant != compared(head={"tolerations": [{"key": "b"}]})


@pytest.mark.parametrize(
    ("values", "disk"),
    [
        ({}, "20Gi"),
        ({"workerGroups": {"gpu": {"gpus": 4}}}, "20Gi"),
        ({"workerGroups": {"gpu": {"gpus": 4}}, "modelCache": {"size": "1Ti"}}, "5Gi"),
        (
            {"workerGroups": {"gpu": {"disk": "150Gi", "resources": {"limits": {"cpu": 2}}}}},
            "150Gi",
        ),
        (
            {"workerGroups": {"gpu": {"resources": {"requests": {"ephemeral-storage": "1Gi"}}}}},
            "1Gi",
        ),
        ({"workerGroups": {"gpu": {"resources": {"limits": {"ephemeral-storage": "1Gi"}}}}}, None),
    ],
)
def test_a_worker_asks_for_the_disk_that_its_weights_take(values, disk):
    resources = container(ray_groups(render(**values))["gpu"])["resources"]
    assert resources.get("requests", {}).get("ephemeral-storage") == disk


def test_what_a_worker_compiles_stays_in_the_cache_and_its_compilers_are_few():
    objects = render(env=[{"name": "TRITON_CACHE_DIR", "value": "/mine"}])
    worker = container(ray_groups(objects)["gpu"])
    variables = environment(worker, secrets_in(objects))
    assert len(variables) == len(worker["env"])
    assert (variables["MAX_JOBS"], variables["TRITON_CACHE_DIR"]) == ("3", "/mine")
    assert {"name": "cache", "mountPath": "/cache"} in worker["volumeMounts"]
    for name in ("VLLM_CACHE_ROOT", "FLASHINFER_WORKSPACE_BASE"):
        assert variables[name].startswith("/cache/")
        assert f"{name}={variables[name]}" in (ROOT / "deploy/Dockerfile").read_text()


def test_the_autoscalers_container_starts_it_again_until_the_pod_is_deleted():
    options = the(render(), "RayService")["spec"]["rayClusterConfig"]["autoscalerOptions"]
    failing = {"KUBERAY_GEN_AUTOSCALER_START_CMD": "expr 0"}  # prints a line, and exits with 1
    command = [*options["command"], *options["args"]]
    with subprocess.Popen(command, env=failing, stdout=subprocess.PIPE) as shell:
        try:
            assert [shell.stdout.readline() for _ in range(2)] == [b"0\n"] * 2
        finally:
            shell.terminate()
    assert shell.returncode >= 0  # it ended by itself: a container's first process is not killed


def test_generated_secrets_are_in_secrets_alone_and_only_the_head_has_the_keys(tmp_path):
    objects = render()
    secrets = secrets_in(objects)
    heads, workers = ray_groups(objects).values()
    head, key = with_mounted_keys(heads, secrets, tmp_path)
    worker = environment(container(workers), secrets)
    assert Keys.from_environment(head).owner_of(key) == "default"
    assert (PROXY_ENVIRONMENT | RETRY_LOADS_FOREVER).items() <= head.items()
    assert BUSY_MACHINE_ENVIRONMENT.items() <= head.items() & worker.items()
    assert "keys" not in json.dumps(workers).lower()
    assert worker["BATCHMILL_REDIS_URL"] == head["BATCHMILL_REDIS_URL"]
    rest = json.dumps([item for item in objects if item["kind"] != "Secret"])
    assert not any(secret in rest for secret in [key, *secrets.values()])
    assert not set(secrets.values()) & set(secrets_in(render()).values())


def test_with_the_users_secrets_nothing_is_generated():
    objects = render("external-redis")
    assert objects == render("external-redis")
    assert not of_kind(objects, "Secret")
    assert list(redises(objects)) == ["gcs"]
    head, worker = ray_groups(objects).values()
    shared = {"BATCHMILL_REDIS_URL": ("our-redis", "url"), "HF_TOKEN": ("our-hub", "token")}
    assert secret_references(worker) == shared
    assert secret_references(head) == shared
    assert '"secretName": "our-keys"' in json.dumps(head)
    assert container(head)["envFrom"] == container(worker)["envFrom"] != []
    options = the(objects, "RayService")["spec"]["rayClusterConfig"]["authOptions"]
    assert options == {"mode": "token", "secretName": "our-ray"}


def test_each_api_replica_has_a_pod_with_the_keys_and_one_may_be_evicted(tmp_path):
    objects = render(api={"replicas": 3})
    control = ray_groups(objects, with_control=True)["batchmill-control"]
    assert (control["minReplicas"], control["maxReplicas"]) == (2, 2)
    assert arguments(objects)["api_replicas"] == 3
    assert the(objects, "PodDisruptionBudget")["spec"]["minAvailable"] == 2
    variables, key = with_mounted_keys(control, secrets_in(objects), tmp_path)
    assert Keys.from_environment(variables).owner_of(key) == "default"
    assert not control["template"]["spec"]["automountServiceAccountToken"]


def test_the_smallest_install_has_the_head_and_one_redis():
    objects = render(api={"replicas": 1}, ray={"faultTolerance": False})
    assert list(ray_groups(objects, with_control=True)) == ["head", "gpu"]
    assert list(redises(objects)) == ["redis"]
    assert not of_kind(objects, "PodDisruptionBudget")
    assert serve_config(objects)["proxy_location"] == "HeadOnly"
    assert "gcsFault" not in json.dumps(objects)


def test_an_api_without_keys_must_be_asked_for():
    objects = render(api={"allowAnonymous": True})
    assert arguments(objects)["config"]["http"]["allow_anonymous"] is True
    assert "keys" not in json.dumps(ray_groups(objects)["head"]).lower()


def test_owners_and_retention_arrive_whole_and_change_nothing_that_restarts(tmp_path, monkeypatch):
    large = {"weight": 0.5, "max_stored_bytes": 50_000_000_000}
    owners = {"ops": {"admin": True, "max_priority": None}, "a: b": large}
    objects = render(owners=owners, retention="2m")
    assert the(objects, "RayService") == the(render(), "RayService")
    head, config_map = ray_groups(objects)["head"], the(objects, "ConfigMap")
    named = {each["name"]: each for each in container(head)["env"]}
    path = PurePosixPath(named[OWNERS_FILE_VARIABLE]["value"])
    mounts = {each["mountPath"]: each["name"] for each in container(head)["volumeMounts"]}
    volume = {
        "name": mounts[str(path.parent)],
        "configMap": {"name": config_map["metadata"]["name"]},
    }
    assert volume in head["template"]["spec"]["volumes"]
    (tmp_path / path.name).write_text(config_map["data"][path.name])
    monkeypatch.setenv(OWNERS_FILE_VARIABLE, str(tmp_path / path.name))
    config = converted(arguments(objects)["config"], ServiceConfig, "the chart")
    assert msgspec.to_builtins(LiveConfig(config).owners()) == owners
    assert LiveConfig(config).retention_seconds() == 120


def test_selectors_find_their_pods_and_no_others():
    objects = render("multi-model", redis={"refuseEviction": True})
    pods = {name: group["template"] for name, group in ray_groups(objects, True).items()}
    ray, control = set(pods), {"head", "batchmill-control"}
    pods |= {name: spec["template"] for name, spec in redises(objects).items()}
    pods["stranger"] = ray_groups(render(release="other"))["head"]["template"]

    def found(selector):
        from_kuberay = {"ray.io/serve": "true", "app.kubernetes.io/name": "kuberay"}
        kinds = {"head": "head", "stranger": "head"}
        return {
            name
            for name, pod in pods.items()
            if selects(selector, pod, **from_kuberay, **{"ray.io/node-type": kinds.get(name)})
        }

    services = {s["metadata"]["name"]: s["spec"] for s in of_kind(objects, "Service")}
    assert found(services["mill-batchmill"]["selector"]) == control
    assert found(services["mill-batchmill-gcs"]["selector"]) == {"gcs"}
    budgets = [budget["spec"] for budget in of_kind(objects, "PodDisruptionBudget")]
    assert [found(each["selector"]["matchLabels"]) for each in budgets] == [control, {"redis"}]
    assert found(services["mill-batchmill-redis"]["selector"]) == {"redis"}
    assert found(the(objects, "PodMonitor")["spec"]["selector"]["matchLabels"]) == ray
    policies = [policy["spec"] for policy in of_kind(objects, "NetworkPolicy")]
    guarded = [found(policy["podSelector"]["matchLabels"]) for policy in policies]
    assert guarded == [ray, {"gcs"}, {"redis"}]
    for policy in policies:
        assert found(policy["ingress"][0]["from"][0]["podSelector"]["matchLabels"]) == ray
    assert all("app.kubernetes.io/name" not in pods[name]["metadata"]["labels"] for name in ray)


@pytest.mark.parametrize(
    ("example", "opened"),
    [("default", [[8000], [8000, 8265], [8080]]), ("external-redis", [[8000, 8265]])],
)
def test_outsiders_reach_named_ports_only_and_no_peers_means_nobody(example, opened):
    _, *rules = of_kind(render(example), "NetworkPolicy")[0]["spec"]["ingress"]
    assert [[port["port"] for port in rule["ports"]] for rule in rules] == opened
    assert all(rule["from"] for rule in rules)


def qwen3(**fields):
    return {"models": {"qwen3": fields}}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {"repository": ""}}, "No image is published"),
        ({"image": {"tag": 1.0}}, "Put image.tag in quotes"),
        ({"models": None}, "Name a model"),
        ({"head": {"scratch": {"persistentVolumeClaim": {"claimName": "a"}}}}, "of its own"),
        ({"release": "a" * 38}, "Choose another release name"),
        ({"release": "1st"}, "Choose another release name"),
        (qwen3(engine={"tensor_parallel_size": 2}), "needs 2 GPUs in one pod"),
        (qwen3(engine={"prefill_context_parallel_size": 2}), "needs 2 GPUs in one pod"),
        (qwen3(replicas={"gpus": 4}), "needs 4 GPUs in one pod"),
        (qwen3(replicas={"gpus": 0}), "needs a worker group with `gpus: 0`"),
        (qwen3(replicas={"gpus": 1}, engine={"data_parallel_size": 2}), "below the 2"),
        (
            {"models": {"greedy": {"source": "org/greedy", "replicas": {"min": 4}}}},
            "too few GPUs are left for models.qwen3",
        ),
        (qwen3(replicas={"group": "a100"}), "the worker groups are: gpu"),
        (qwen3(replicas={"min": 3, "max": 2}), "min is above max"),
        (qwen3(replicas={"min": 5}), "Raise maxPods"),
        (
            qwen3(replicas={"min": 5, "group": "a"}) | {"workerGroups": {"a": {}, "b": {}}},
            "Raise maxPods",
        ),
        (qwen3(replicas={"idle_second": 1}), "idle_second"),
        (qwen3(endpoint={"urls": ["http://me:hush@a:8000"]}), "Use endpoint.key_variable"),
        (qwen3(aliases=["qwen3"]), "used twice"),
        (qwen3(engine={"hf_token": "hf_abc"}), "hub.existingSecret"),
        ({"workerGroups": {"gpu": {"minPods": 5}}}, "minPods is above maxPods"),
        ({"workerGroups": {"gpu": {"maxReplicas": 5}}}, "maxReplicas"),
        ({"workerGroups": {"it's": {}}}, "does not match pattern"),
        ({"redis": {"bundled": False}}, "set redis.existingSecret"),
        ({"api": {"allowAnonymous": True, "existingSecret": "keys"}}, "Set only one"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"ray": {"drainSeconds": 20}}, "20 < ray.drainSeconds < ray.graceSeconds"),
        ({"ray": {"graceSeconds": 25}}, "20 < ray.drainSeconds < ray.graceSeconds"),
        ({"storage": {"url": "/data"}}, "pods do not share"),
        ({"storage": {"url": "s3://id:secret@bucket/x"}}, "storage.existingSecret"),
        ({"retention": "1 week"}, "retention"),
    ],
)
def test_values_that_cannot_work_are_refused(values, message):
    done = template(**values)
    assert done.returncode != 0
    assert message in done.stderr
