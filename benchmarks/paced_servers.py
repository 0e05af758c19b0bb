"""Batchmill's server and vLLM's own, each on real vLLM with the paced worker."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from batchmill import Client, local
from batchmill_router.local.processes import end_session
from benchmarks import paced
from benchmarks.contenders import BATCHMILL, LOCAL, flags_for
from benchmarks.services import free_port

MODEL = "m"


class Step(NamedTuple):
    """A line of the worker's log."""

    start: float
    end: float
    tokens: float
    sequences: float
    new_sequences: float


class Server(NamedTuple):
    url: str
    log: Path  # the worker's

    def steps_since(self, moment: float) -> list[Step]:
        return steps_since(self.log, moment)


def steps_since(log: Path, moment: float) -> list[Step]:
    steps = (Step(*map(float, line.split())) for line in log.read_text().splitlines())
    return [step for step in steps if step.start >= moment]


@contextmanager
def paced_environment(**more: str) -> Iterator[Path]:
    """Engines that start inside it are paced, and write their steps to the file that it gives."""
    with (
        tempfile.NamedTemporaryFile(prefix="bench-") as log,
        patch.dict(os.environ, LOCAL | paced.ENVIRONMENT | more, PACED_LOG=log.name),
    ):
        yield Path(log.name)


@contextmanager
def local_client(model: str, engine: dict[str, Any], replicas: int = 1) -> Iterator[Client]:
    """`batchmill.local`, once every replica is ready."""
    given = {"source": model, "engine": engine, "replicas": {"min": replicas}}
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        config = Path(folder, "service.yaml")
        config.write_text(json.dumps({"models": {MODEL: given}}))
        with local(config=config) as client:
            while sum(each.ready for each in client.fleet()) < replicas:
                time.sleep(0.5)
            yield client


@contextmanager
def batchmill_server(*options: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as state:
        command = [BATCHMILL, "serve", "--state-dir", state, *options]
        with _server(command, b"service_ready") as server:
            yield server


@contextmanager
def server_with_storage(model: str, engine: dict[str, Any]) -> Iterator[Server]:
    """Batchmill's, with a folder as its storage. It calls the model `MODEL`."""
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        models = {MODEL: {"source": model, "engine": engine}}
        config = Path(folder, "service.yaml")
        config.write_text(json.dumps({"models": models, "storage": f"{folder}/storage"}))
        with batchmill_server("--config", str(config)) as server:
            yield server


def vllm_server(model: str, engine: dict[str, Any]) -> AbstractContextManager[Server]:
    # What `vllm serve` runs. That command itself does not start in the CPU build.
    command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry"]
    command += ["--model", model, *flags_for(engine)]
    command += ["--host", "127.0.0.1", "--disable-uvicorn-access-log"]
    return _server(command, b"Application startup complete")


@contextmanager
def _server(command: list[str], ready: bytes) -> Iterator[Server]:
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, (output := Path(folder, "out")).open("w") as file:
        steps = Path(folder, "steps")
        environment = os.environ | LOCAL | paced.ENVIRONMENT | {"PACED_LOG": str(steps)}
        with subprocess.Popen(
            [*command, "--port", str(port)],
            env=environment,
            stdout=file,
            stderr=file,
            start_new_session=True,
        ) as process:
            try:
                while ready not in output.read_bytes():
                    if process.poll() is not None:
                        sys.exit(output.read_text()[-5000:])
                    time.sleep(0.5)
                yield Server(f"http://127.0.0.1:{port}/v1", steps)
            finally:
                process.terminate()
                try:
                    process.wait(30)
                finally:
                    end_session(process.pid)
