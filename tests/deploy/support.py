"""Rendering the chart, and reading what comes out as Kubernetes would."""

import base64
import json
import os
import subprocess
from pathlib import Path, PurePosixPath

import yaml

from tests.support.processes import program
from tests.support.queue import ROOT

CHART = ROOT / "helm/batchmill"
EXAMPLES = {path.stem: path for path in sorted(Path(__file__).with_name("values").glob("*.yaml"))}


def helm(*arguments, values=None, kubeconfig=os.devnull):
    """`values` come last, so they override any file among the arguments."""
    return subprocess.run(
        [program("helm"), *map(str, arguments), *(["-f", "-"] if values else [])],
        input=json.dumps(values),
        env=os.environ | {"KUBECONFIG": str(kubeconfig)},
        capture_output=True,
        text=True,
    )


def template(example="default", release="mill", **values):
    file = ["-f", EXAMPLES[example]] if example else []
    return helm("template", release, CHART, *file, values=values)


def render(example="default", release="mill", **values):
    done = template(example, release, **values)
    assert done.returncode == 0, done.stderr
    return [item for item in yaml.load_all(done.stdout, yaml.CSafeLoader) if item]


def of_kind(objects, kind):
    return [item for item in objects if item["kind"] == kind]


def the(objects, kind):
    (only,) = of_kind(objects, kind)
    return only


def serve_config(objects):
    return json.loads(the(objects, "RayService")["spec"]["serveConfigV2"])


def ray_groups(objects, with_control=False):
    """The head and the groups for replicas, and if asked, that of the other control pods."""
    cluster = the(objects, "RayService")["spec"]["rayClusterConfig"]
    return {"head": cluster["headGroupSpec"]} | {
        group["groupName"]: group
        for group in cluster["workerGroupSpecs"]
        if with_control or group["groupName"] != "batchmill-control"
    }


def redises(objects):
    """The specs of the StatefulSets, as `redis` for the queue's and `gcs` for Ray's."""
    found = of_kind(objects, "StatefulSet")
    return {each["metadata"]["name"].rpartition("-")[2]: each["spec"] for each in found}


def container(owner):
    """The one container of a Ray group, or of a StatefulSet's spec."""
    (only,) = owner["template"]["spec"]["containers"]
    return only


def secrets_in(objects):
    return {
        (secret["metadata"]["name"], key): base64.b64decode(value).decode()
        for secret in of_kind(objects, "Secret")
        for key, value in secret["data"].items()
    }


def environment(container, secrets):
    def value(variable):
        if "value" in variable:
            return variable["value"]
        reference = variable["valueFrom"]["secretKeyRef"]
        return secrets[reference["name"], reference["key"]]

    return {variable["name"]: value(variable) for variable in container["env"]}


def with_mounted_keys(group, secrets, folder):
    """The variables of the head's container, with its file of keys put in `folder`."""
    variables, pod = environment(container(group), secrets), group["template"]["spec"]
    path = PurePosixPath(variables["BATCHMILL_API_KEYS_FILE"])
    (mount,) = [m for m in container(group)["volumeMounts"] if m["mountPath"] == str(path.parent)]
    assert "subPath" not in mount  # which would never be updated
    (secret,) = [volume["secret"] for volume in pod["volumes"] if volume["name"] == mount["name"]]
    (key,) = [item["key"] for item in secret["items"] if item["path"] == path.name]
    (file := folder / path.name).write_text(secrets[secret["secretName"], key])
    return variables | {"BATCHMILL_API_KEYS_FILE": str(file)}, file.read_text().partition(":")[2]
