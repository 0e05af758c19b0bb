import os
import signal
import sys
from contextlib import suppress

import httpx
import pytest

import batchmill
from batchmill.config import socket_url
from tests.support.processes import Watched, free_port
from tests.support.queue import MODEL, json_lines, row, until, write_rows
from tests.support.simulated import REPLICA

pytestmark = pytest.mark.ray

SIMULATED_COMMAND = f"""
from functools import partial
from batchmill.cli import main
from batchmill_router.local import service
service.LocalRay = partial(service.LocalRay, replica={REPLICA!r})
main()
"""


def test_two_runs_at_once_stop_without_a_trace_and_resume(tmp_path):
    def start(name):
        write_rows(tmp_path / f"{name}.jsonl", [row(name), row(f"hold {tmp_path}/go")])
        arguments = ["run", f"{name}.jsonl", "-o", f"{name}.out", "--state-dir", "shared"]
        program = [sys.executable, "-c", SIMULATED_COMMAND, *arguments, "--model", MODEL]
        return Watched(program, tmp_path / f"{name}.log", cwd=tmp_path)

    def finished_ids():
        found = set()
        for socket in tmp_path.glob("shared/*/redis.sock"):
            with batchmill.Client(socket_url(socket.resolve())) as client:
                batch = client.batch(next(client.batches()).id)
                found |= {r.body["id"] for r in batch.results(wait=False)}
        return found

    with start("a") as interrupted, start("b") as killed:
        interrupted.event("progress")
        killed.event("progress")
        ids = until(lambda: len(found := finished_ids()) == 2 and found, seconds=300)
        assert any("raylet" in p.name() for p in interrupted.alive() + interrupted.alive())
        killed.alive()
        os.killpg(interrupted.process.pid, signal.SIGINT)
        killed.process.kill()
        assert interrupted.process.wait() == 130
        assert interrupted.alive() == []
        until(lambda: not killed.alive())

    (tmp_path / "go").touch()
    with start("a") as first, start("b") as second:
        assert (first.process.wait(), second.process.wait()) == (0, 0)
    assert not list(tmp_path.glob(".*.part"))
    for name in "ab":
        before, _ = (
            r["response"]["body"] for r in json_lines((tmp_path / f"{name}.out").read_text())
        )
        assert before["id"] in ids
        assert before["choices"][0]["message"]["content"] == name


def test_a_run_serves_its_console_on_a_port(tmp_path):
    def summary():
        with suppress(httpx.TransportError):
            return (reply := httpx.get(f"{origin}/v1{place}/summary")).is_success and reply.json()

    write_rows(tmp_path / "in.jsonl", [row("quick"), row(f"hold {tmp_path}/go")])
    arguments = ["run", "in.jsonl", "-o", "out.jsonl", "--state-dir", "state", "--model", MODEL]
    program = [sys.executable, "-c", SIMULATED_COMMAND, *arguments, "--port", free_port()]
    with Watched(program, tmp_path / "log", cwd=tmp_path) as run:
        origin, place = run.event("console")["url"].split("/console#")
        until(lambda: (found := summary()) and found["facets"].get("state:succeeded"), seconds=300)
        assert "<title>Batchmill" in httpx.get(f"{origin}/console").text
        assert httpx.get(f"{origin}/console", headers={"host": "other.example"}).status_code == 403
        (tmp_path / "go").touch()
        assert run.process.wait() == 0
