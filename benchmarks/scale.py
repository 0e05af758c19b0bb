"""Takes batches of growing size through submit, a simulated model and export, with `storage`.

    python -m benchmarks.scale 100000 1000000 [--replicas N] [--commit-singly]

Each size gets a new Redis and Ray. It prints the time without start-up, each process's peak
memory, and Redis's growth, and then each size's ratios to the one before.
"""

import argparse
import json
import random
import re
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import msgspec
import psutil
import redis

import batchmill
from batchmill.config.model import ModelConfig, Replicas
from batchmill.config.service import ServiceConfig
from batchmill_router.local.launcher import LocalRay
from batchmill_router.local.private_redis import private_redis
from benchmarks.instant import ANSWER_CHARACTERS, REPLICA
from benchmarks.services import use_storage

BATCHMILL = str(Path(sys.executable).with_name("batchmill"))


def texts(rows: int) -> Iterator[str]:
    """Seeded prose that makes lines of 1,000 bytes."""
    draw = random.Random(0)
    words = [
        "".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 9))) for _ in range(9999)
    ]
    prose = " ".join(draw.choices(words, k=1 << 18))
    for _ in range(rows):
        start = int(draw.random() * (len(prose) - 1000))
        yield prose[start : start + 925]


def write_input(path: Path, rows: int) -> None:
    line = '{"custom_id": "%010d", "messages": [{"role": "user", "content": "%s"}]}\n'
    with path.open("w") as file:
        file.writelines(line % pair for pair in enumerate(texts(rows)))


def check_output(path: Path, rows: int) -> None:
    with path.open("rb") as file:
        for (number, text), line in zip(enumerate(texts(rows)), file, strict=True):
            result = msgspec.json.decode(line)
            answer = result["response"]["body"]["choices"][0]["message"]["content"]
            if (int(result["custom_id"]), answer) != (number, text[:ANSWER_CHARACTERS]):
                sys.exit(f"the result of row {number} is wrong")


def timed_command(*arguments: str) -> tuple[str, float, float]:
    """Its output, seconds and peak megabytes."""
    started = time.monotonic()
    process = subprocess.Popen([BATCHMILL, *arguments], stdout=subprocess.PIPE, text=True)
    # Not `ru_maxrss`, which a child inherits from this process.
    peak = 0.0
    while process.poll() is None:
        peak = high_water_megabytes(process.pid) or peak
        time.sleep(0.02)
    if process.returncode or not process.stdout:
        sys.exit(f"batchmill {arguments[0]} failed")
    return process.stdout.read().strip(), time.monotonic() - started, peak


def high_water_megabytes(pid: int) -> float:
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0


def peak_megabytes(title: str) -> float:
    family = psutil.Process().children(recursive=True)
    found = [p for p in family if p.status() != "zombie" and title in " ".join(p.cmdline())]
    return max(high_water_megabytes(process.pid) for process in found)


def measure(rows: int, replicas: int, commit_singly: bool) -> dict[str, float]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="scale-")))
        source, output = folder / "in.jsonl", folder / "out.jsonl"
        write_input(source, rows)
        url = stack.enter_context(private_redis(folder))
        client = stack.enter_context(batchmill.Client(url))
        use_storage(client, str(folder / "storage"))
        engine = {"commit_singly": commit_singly}
        model = ModelConfig(str(folder), engine=engine, replicas=Replicas(min=replicas))
        service = LocalRay(ServiceConfig({"m": model}), url, folder, replica=REPLICA)
        stack.enter_context(service).wait_until_ready()
        raw = stack.enter_context(redis.Redis.from_url(url))
        client.generate({"messages": [{"role": "user", "content": "Load every script."}]})
        before = most = raw.info("memory")["used_memory"]
        start_up = timed_command("list", "--redis", url)[1]

        id, submit_seconds, submit_peak = timed_command("submit", str(source), "--redis", url)
        started = time.monotonic()
        while not client.batch(id).status().done:
            most = max(most, raw.info("memory")["used_memory"])
            time.sleep(0.2)
        run_seconds = time.monotonic() - started
        after = raw.info("memory")["used_memory"]
        _, export_seconds, export_peak = timed_command(
            "results", id, "-o", str(output), "--redis", url
        )
        check_output(output, rows)
        return {
            "rows": rows,
            "submit s": submit_seconds - start_up,
            "run s": run_seconds,
            "export s": export_seconds - start_up,
            "total s": submit_seconds + run_seconds + export_seconds - 2 * start_up,
            "submit MB": submit_peak,
            "router MB": peak_megabytes("ServeReplica:batchmill:router"),
            "replica MB": peak_megabytes("ServeReplica:batchmill:model"),
            "export MB": export_peak,
            "Redis bytes a row, at the end": (after - before) / rows,
            "Redis bytes a row, at most": (max(most, after) - before) / rows,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--commit-singly", action="store_true", help="one commit for each row")
    arguments = parser.parse_args()
    figures = []
    for rows in arguments.sizes:
        figures.append(measure(rows, arguments.replicas, arguments.commit_singly))
        print(
            json.dumps({name: round(value, 1) for name, value in figures[-1].items()}), flush=True
        )
    for small, large in pairwise(figures):
        print("ratios:", json.dumps({name: round(large[name] / small[name], 2) for name in small}))


if __name__ == "__main__":
    main()
