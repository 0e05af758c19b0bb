"""Runs a pod's spec as containers, in its own network namespace on a bridge with no way out."""

import base64
import itertools
import json
import os
import re
import secrets
import socket
import subprocess
import threading
import time
from contextlib import suppress

import httpx
from ray.autoscaler._private.kuberay.utils import parse_quantity

from tests.deploy.containers.image import PODMAN, ULIMITS, run
from tests.deploy.support import environment, of_kind, secrets_in

BRIDGE, SUBNET = "pods", "10.77.0"


class Node:
    """What the pods share: the bridge, the names of Services, and the release's volumes."""

    def __init__(self, folder, objects):
        others = [name for _, name in socket.if_nameindex() if name != "lo"]
        assert not others, "run this in a network namespace of its own, as `make containers` does"
        self.folder, self.objects, self.pods, self._names = folder, objects, [], {}
        self.addresses = (f"{SUBNET}.{number}" for number in itertools.count(2))
        run("ip", "link", "set", "lo", "up")
        run("ip", "link", "add", BRIDGE, "up", "type", "bridge")
        run("ip", "address", "add", f"{SUBNET}.1/24", "dev", BRIDGE)
        self.project(of_kind(objects, "ConfigMap") + of_kind(objects, "Secret"))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for pod in self.pods:
            pod.kill()

    def project(self, items):
        """Write ConfigMaps and Secrets to their volumes."""
        for item in items:
            volume = self.volume(f"{item['kind']}-{item['metadata']['name']}")
            for key, text in item["data"].items():
                data = base64.b64decode(text) if item["kind"] == "Secret" else text.encode()
                (volume / ".new").write_bytes(data)
                (volume / ".new").replace(volume / key)

    def name(self, address, *names):
        """In place of the cluster's DNS."""
        self._names |= dict.fromkeys(names, address)
        lines = (f"{address} {name}\n" for name, address in self._names.items())
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))

    def volume(self, name):
        (folder := self.folder / name).mkdir(exist_ok=True)
        return folder


class Pod:
    def __init__(self, node, name, template, names=()):
        """`names` are those of the Services that lead to it."""
        self.node, self.spec, self.labels = node, template["spec"], template["metadata"]["labels"]
        self.name, self.address = f"{name}-{secrets.token_hex(3)}", next(node.addresses)
        (self.container,) = self.spec["containers"]
        self.log = node.folder / f"{self.name}.log"
        self.is_ready, self.failed_probe, self._process = False, None, None
        self._deleted = threading.Event()
        node.pods.append(self)
        node.name(self.address, self.name, *names)
        self._connect()
        threading.Thread(target=self._live, daemon=True).start()

    @property
    def is_running(self):
        return self._process is not None and self._process.poll() is None

    def delete(self):
        """Gives the seconds that it took to stop, or fails at the end of its grace period."""
        self._deleted.set()
        self.is_ready, began = False, time.monotonic()
        run(*PODMAN, "kill", "--signal=TERM", self.name, capture_output=True)
        self._process.wait(self.spec.get("terminationGracePeriodSeconds", 30))
        seconds = time.monotonic() - began
        self.kill()
        return seconds

    def kill(self):
        """As when its node is lost: nothing tells its peers."""
        self._deleted.set()
        self.is_ready = False
        for command in (
            ["ip", "link", "delete", self._link],
            [*PODMAN, "rm", "--force", "--time=0", self.name],
            ["ip", "netns", "delete", self.name],
        ):
            subprocess.run(command, capture_output=True)

    def exec(self, *command):
        return run(*PODMAN, "exec", self.name, *command, capture_output=True, text=True).stdout

    def mounted(self, path):
        """The host's folder for one of its mounts."""
        (mount,) = [each for each in self.container["volumeMounts"] if each["mountPath"] == path]
        return self._source_of(mount["name"])

    def _connect(self):
        self._link, inside = f"pod{self.address.rpartition('.')[2]}", ["ip", "-n", self.name]
        run("ip", "netns", "add", self.name)
        peer = ("peer", "name", "eth0", "netns", self.name)
        run("ip", "link", "add", self._link, "up", "master", BRIDGE, "type", "veth", *peer)
        run(*inside, "address", "add", f"{self.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            run(*inside, "link", "set", device, "up")

    def _live(self):
        with self.log.open("w") as log:
            for container in [*self.spec.get("initContainers", []), self.container]:
                if self._deleted.is_set() or (self._process and self._process.wait()):
                    return
                self._process = subprocess.Popen(self._command(container), stdout=log, stderr=log)
        self._watch("startupProbe", until_passed=True)
        threading.Thread(target=self._watch, args=["livenessProbe"], daemon=True).start()
        self._watch("readinessProbe")

    def _command(self, container):
        variables = environment(container, secrets_in(self.node.objects))
        user, rights = self.spec["securityContext"], container["securityContext"]
        program, *words = [
            re.sub(r"\$\((\w+)\)", lambda found: variables.get(found[1], found[0]), word)
            for word in [*container["command"], *container["args"]]
        ]
        memory = int(parse_quantity(container["resources"]["limits"]["memory"]))
        options = [
            *("--rm", "--pull=never", "--pids-limit=-1", f"--memory={memory}", *ULIMITS),
            *(f"--name={self.name}", f"--hostname={self.name}", "--no-hosts", "--dns=none"),
            f"--network=ns:/run/netns/{self.name}",
            f"--volume={self.node.folder}/hosts:/etc/hosts:ro",
            f"--user={user['runAsUser']}:{user['runAsGroup']}",
            f"--security-opt=no-new-privileges={not rights['allowPrivilegeEscalation']}".lower(),
            f"--read-only={rights.get('readOnlyRootFilesystem', False)}",
            *(f"--cap-drop={name}" for name in rights["capabilities"]["drop"]),
            *(f"--env={name}={value}" for name, value in variables.items()),
            *([f"--workdir={container['workingDir']}"] if "workingDir" in container else []),
            *(self._mount(mount, memory) for mount in container["volumeMounts"]),
            f"--entrypoint={json.dumps([program])}",
        ]
        return [*PODMAN, "run", *options, container["image"], *words]

    def _mount(self, mount, memory):
        if mount["mountPath"] == "/dev/shm":
            return f"--shm-size={memory}"
        source, group = self._source_of(mount["name"]), self.spec["securityContext"]["fsGroup"]
        os.chown(source, 0, group)
        source.chmod(0o2775)
        return f"--volume={source}:{mount['mountPath']}:{'ro' if mount.get('readOnly') else 'rw'}"

    def _source_of(self, name):
        match next(volume for volume in self.spec["volumes"] if volume["name"] == name):
            case {"configMap": {"name": source}}:
                return self.node.volume(f"ConfigMap-{source}")
            case {"secret": {"secretName": source}}:
                return self.node.volume(f"Secret-{source}")
            case {"persistentVolumeClaim": {"claimName": claim}}:
                return self.node.volume(claim)
            case {"emptyDir": _}:
                return self.node.volume(f"{self.name}-{name}")

    def _watch(self, kind, until_passed=False):
        probe, failures = self.container.get(kind), 0
        while probe and not self._deleted.wait(probe.get("periodSeconds", 10)):
            failures = 0 if self._passes(probe) else failures + 1
            has_failed = failures >= probe.get("failureThreshold", 3)
            if self._deleted.is_set() or (until_passed and not failures):
                return
            if kind == "readinessProbe":
                self.is_ready = not failures or (self.is_ready and not has_failed)
            elif has_failed:
                self.failed_probe = kind

    def _passes(self, probe):
        seconds = probe.get("timeoutSeconds", 1)
        ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        with suppress(OSError, httpx.HTTPError, subprocess.SubprocessError):
            match probe:
                case {"httpGet": {"path": path, "port": port}}:
                    url = f"http://{self.address}:{port}{path}"
                    httpx.get(url, timeout=seconds, trust_env=False).raise_for_status()
                case {"tcpSocket": {"port": port}}:
                    socket.create_connection((self.address, ports[port]), seconds).close()
                case {"exec": {"command": command}}:
                    self.exec(*command)
            return True
        return False
