"""Builds the CPU image from deploy/Dockerfile, on a base that needs no image registry.

python -m tests.deploy.containers.image
"""

import os
import resource
import subprocess
import tempfile
from pathlib import Path

from tests.support.queue import ROOT

STORE = Path(tempfile.gettempdir()) / "batchmill-images"
BASE, IMAGE = "localhost/base:bookworm", "localhost/batchmill:test"
_IN_STORE = ["--root", STORE / "root", "--runroot", STORE / "run", "--cgroup-manager", "cgroupfs"]
# crun, the default, refuses a host that has both versions of cgroups.
PODMAN = ["podman", *_IN_STORE, "--runtime", "runc", "--events-backend", "none"]
# The defaults can be above this process's own, which it may not be allowed to raise.
ULIMITS = [
    f"--ulimit={name}={most}:{most}"
    for name, kind in {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}.items()
    for most in [min(resource.getrlimit(kind)[1], 32_768)]
]
# The host's settings that name a path, each with the variables through which pip and uv take it.
_PATHS = {
    "SSL_CERT_FILE": ["SSL_CERT_FILE", "PIP_CERT"],
    "PIP_FIND_LINKS": ["PIP_FIND_LINKS", "UV_FIND_LINKS"],
}


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, **options)


def make_base(variables):
    with tempfile.TemporaryDirectory(dir=STORE) as folder:
        run("debootstrap", "--variant=minbase", "bookworm", f"{folder}/root")
        run("tar", "-cf", f"{folder}/tar", "--exclude=*.deb", "-C", f"{folder}/root", ".")
        changes = [f"--change=ENV {name}={value}" for name, value in variables.items()]
        run(*PODMAN, "import", *changes, f"{folder}/tar", BASE)


def build():
    STORE.mkdir(exist_ok=True)
    mounts = {f"/host/{name}": os.environ[name] for name in _PATHS if os.environ.get(name)}
    variables = {each: path for path in mounts for each in _PATHS[Path(path).name]}
    if subprocess.run([*PODMAN, "image", "exists", BASE]).returncode:
        make_base(variables | {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"})
    run(
        *("buildah", *_IN_STORE, "build", "--isolation=chroot", "--pull-never", "--layers"),
        *ULIMITS,
        *(f"--volume={source}:{path}:ro" for path, source in mounts.items()),
        *("--build-arg=DEVICE=cpu", f"--build-arg=BASE={BASE}"),
        *("--file", ROOT / "deploy/Dockerfile", "--tag", IMAGE, ROOT),
    )
    run(*PODMAN, "image", "prune", "--force")
    run(*PODMAN, "images", IMAGE)


if __name__ == "__main__":
    build()
