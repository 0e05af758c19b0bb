"""Takes a large file through the HTTP API, with `storage`, and watches the service's memory.

    python -m benchmarks.upload [--megabytes 1000] [--run] [--unpaced]

For each step it prints the time, and how far each process's resident memory rose above its level
after a small warm-up. The reader of a download stalls for a while, as a slow network would.
"""

import argparse
import hashlib
import json
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

import batchmill
from batchmill.config.model import ModelConfig
from batchmill.config.service import HttpConfig, ServiceConfig
from batchmill.protocol.requests.rows import CHAT_URL
from batchmill_router.api import PROXY_ENVIRONMENT
from batchmill_router.local.launcher import LocalRay
from batchmill_router.local.private_redis import private_redis
from benchmarks.instant import REPLICA
from benchmarks.scale import write_input
from benchmarks.services import use_storage

ROLES = {"proxy": "ProxyActor", "API": "ServeReplica:batchmill:api", "Redis": "redis-server"}
WARM_UP_MEGABYTES = 20
STALL_SECONDS = 5


def resident_megabytes(roles: dict[psutil.Process, str]) -> Counter[str]:
    found: Counter[str] = Counter()
    for process, role in roles.items():
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            found[role] += (memory.rss - memory.shared) // 1_000_000
            if role == "API":  # mostly Ray's object store, which it shares with the proxy
                found["shared"] += memory.shared // 1_000_000
    return found


def roles_of_processes() -> dict[psutil.Process, str]:
    roles = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline())
            roles[process] = next((role for role in ROLES if ROLES[role] in title), "all others")
    return roles


@contextmanager
def step(name: str, level: Counter[str]) -> Iterator[dict[str, object]]:
    roles, peak, over = roles_of_processes(), level.copy(), threading.Event()

    def watch() -> None:
        nonlocal peak
        while not over.wait(0.05):
            peak |= resident_megabytes(roles)

    threading.Thread(target=watch, daemon=True).start()
    figures: dict[str, object] = {"step": name}
    started = time.monotonic()
    yield figures
    over.set()
    figures["seconds"] = round(time.monotonic() - started, 1)
    figures["MB more"] = {role: peak[role] - level[role] for role in sorted(level)}
    print(json.dumps(figures), flush=True)


def upload(http: httpx.Client, path: Path) -> str:
    with path.open("rb") as file:
        reply = http.post("files", data={"purpose": "batch"}, files={"file": file})
    return str(reply.raise_for_status().json()["id"])


def download(http: httpx.Client, file: str, stall: float = STALL_SECONDS) -> tuple[bytes, int]:
    """The file's digest and its number of lines."""
    digest, lines = hashlib.sha256(), 0
    with http.stream("GET", f"files/{file}/content") as reply:
        time.sleep(stall)
        for piece in reply.raise_for_status().iter_bytes():
            digest.update(piece)
            lines += piece.count(b"\n")
    return digest.digest(), lines


def poll(http: httpx.Client, batch: str, status: str) -> float:
    """Wait for the batch to leave `status`. Returns the seconds that the slowest reply took."""
    slowest = 0.0
    while True:
        reply = http.get(f"batches/{batch}").raise_for_status()
        slowest = max(slowest, reply.elapsed.total_seconds())
        if reply.json()["status"] != status:
            return round(slowest, 2)
        time.sleep(0.2)


def run_batch(http: httpx.Client, file: str, rows: int, level: Counter[str]) -> None:
    order = {"input_file_id": file, "endpoint": CHAT_URL, "completion_window": "24h"}
    with step("validate", level) as figures:
        batch = http.post("batches", json=order).raise_for_status().json()["id"]
        figures["slowest reply, seconds"] = poll(http, batch, "validating")
    poll(http, batch, "in_progress")
    output = http.get(f"batches/{batch}").json()["output_file_id"]
    with step("download the output", level):
        if download(http, output)[1] != rows:
            sys.exit("the output does not have a line for each row")
    with step("measure the output", level) as figures:
        figures["bytes"] = http.get(f"files/{output}").json()["bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--run", action="store_true", help="also run it on a simulated model")
    parser.add_argument("--unpaced", action="store_true", help="leave Serve's proxy as it comes")
    arguments = parser.parse_args()
    if arguments.unpaced:
        PROXY_ENVIRONMENT.clear()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = HttpConfig(port=free.getsockname()[1])
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="upload-")))
        small, large = folder / "small.jsonl", folder / "large.jsonl"
        write_input(small, WARM_UP_MEGABYTES * 1000)
        write_input(large, rows := arguments.megabytes * 1000)
        url = stack.enter_context(private_redis(folder))
        use_storage(stack.enter_context(batchmill.Client(url)), str(folder / "storage"))
        config = ServiceConfig({"m": ModelConfig(str(folder))}, http=address)
        service = LocalRay(config, url, folder, replica=REPLICA)
        stack.enter_context(service).wait_until_ready()
        http = stack.enter_context(
            httpx.Client(base_url=address.url, timeout=None, trust_env=False)
        )
        download(http, upload(http, small), stall=0)
        level = resident_megabytes(roles_of_processes())
        print(json.dumps({"bytes": large.stat().st_size, "MB at rest": level}), flush=True)

        with step("upload", level):
            file = upload(http, large)
        with step("download", level):
            digest, _ = download(http, file)
        with large.open("rb") as sent:
            if hashlib.file_digest(sent, "sha256").digest() != digest:
                sys.exit("the file came back changed")
        if arguments.run:
            run_batch(http, file, rows, level)


if __name__ == "__main__":
    main()
