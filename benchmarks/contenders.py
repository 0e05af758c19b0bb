"""Whole commands that take a file of requests through real vLLM, with the same engine arguments.

Generation time runs from the first row that a loaded engine could take to the last result.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec import Struct

from batchmill.protocol import CHAT_URL, EMBEDDINGS_URL
from batchmill_router.local.loopback import private_ray_environment
from batchmill_router.local.private_redis import short_temp_dir
from batchmill_router.local.processes import end_session
from benchmarks.release import ROOT
from benchmarks.workloads import Request

BATCHMILL = str(Path(sys.executable).with_name("batchmill"))
LOCAL = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class Job(Struct, frozen=True):
    model: str  # a folder, so that nobody spends time asking the hub
    engine: dict[str, Any]
    requests: list[Request]
    environment: dict[str, str] = {}


class Outcome(Struct, frozen=True):
    """Moments are on the wall clock."""

    launched: float
    exited: float
    began: float
    ended: float
    written: float  # when the output file was in place
    usages: list[dict[str, Any]]  # OpenAI's usage object for each row


Contender = Callable[[Job], Outcome]


class Failed(Exception):
    """A contender exited with an error."""


def batchmill_run(job: Job) -> Outcome:
    with _files(job) as (source, output):
        command = [BATCHMILL, "run", source, "-o", output, "--model", job.model, "--json"]
        launched, lines, exited = _watch(
            [*command, "--engine-args", json.dumps(job.engine)], job.environment
        )
        status = next(json.loads(line) for _, line in lines if '"finished_at"' in line)
        began, ended = (datetime.fromisoformat(status[at]) for at in ("started_at", "finished_at"))
        times = began.timestamp(), ended.timestamp(), _written(output)
        return Outcome(launched, exited, *times, _usages(output))


def flags_for(engine: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in engine.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags += [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
    return flags


def run_batch(job: Job) -> Outcome:
    flags = flags_for(job.engine)
    with _files(job) as (source, output):
        command = [sys.executable, "-u", "-m", "vllm.entrypoints.launchers.run_batch", *flags]
        command += ["--model", job.model, "--enable-prompt-tokens-details"]
        launched, lines, exited = _watch(
            [*command, "-i", source, "-o", output], LOCAL | job.environment
        )
        began = next(at for at, line in lines if "Running batch" in line)  # its progress bar
        written = _written(output)
        return Outcome(launched, exited, began, written, written, _usages(output))


def llm_chat(job: Job) -> Outcome:
    return _script("llm_chat", job, LOCAL)


def llm_embed(job: Job) -> Outcome:
    return _script("llm_embed", job, LOCAL)


def ray_data(job: Job) -> Outcome:
    with tempfile.TemporaryDirectory(dir=short_temp_dir()) as home:
        return _script("ray_data", job, LOCAL | private_ray_environment(Path(home)))


def separate_peer(name: str) -> list[str]:
    """The command for a peer's script, in an environment of its own that has what it pins."""
    script, environment = ROOT / f"benchmarks/peers/{name}.py", ROOT / ".venv" / name
    pins, installed = script.with_suffix(".txt"), environment / ".ready"
    if not installed.exists() or installed.read_text() != pins.read_text():
        uv, where = ("uv", "--quiet"), str(environment)
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, where], check=True)
        # Without bytecode, each of its commands would start seconds later.
        install = ("pip", "install", "--compile-bytecode", "--python", where)
        subprocess.run([*uv, *install, "--requirements", str(pins)], check=True)
        installed.write_text(pins.read_text())
    return [str(environment / "bin/python"), "-I", str(script)]


def _script(name: str, job: Job, environment: dict[str, str]) -> Outcome:
    with _files(job) as (source, output):
        command = [sys.executable, "-m", f"benchmarks.peers.{name}", job.model]
        launched, _, exited = _watch(
            [*command, json.dumps(job.engine), source, output], environment | job.environment
        )
        return Outcome(
            launched, exited, written=_written(output), **json.loads(Path(output).read_bytes())
        )


@contextmanager
def _files(job: Job) -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        source = Path(folder, "in.jsonl")
        url = EMBEDDINGS_URL if "input" in job.requests[0] else CHAT_URL
        envelope = {"method": "POST", "url": url}
        with source.open("w") as file:
            for number, request in enumerate(job.requests):
                line = {"custom_id": str(number), "body": request | {"model": job.model}}
                print(json.dumps(envelope | line), file=file)
        yield str(source), f"{folder}/out.jsonl"


def _watch(
    command: list[str], environment: dict[str, str] | None = None
) -> tuple[float, list[tuple[float, str]], float]:
    """When it was launched, each line that it printed and when, and when it exited."""
    launched = time.time()
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | (environment or {}),
        start_new_session=True,
    ) as process:
        try:
            lines = [(time.time(), line) for line in process.stdout or ()]
            if process.wait():
                raise Failed("".join(line for _, line in lines[-60:]))
            return launched, lines, time.time()
        finally:
            end_session(process.pid)


def _written(output: str) -> float:
    return Path(output).stat().st_ctime  # which a rename sets too


def _usages(output: str) -> list[dict[str, Any]]:
    with Path(output).open() as lines:
        return [json.loads(line)["response"]["body"]["usage"] for line in lines]
