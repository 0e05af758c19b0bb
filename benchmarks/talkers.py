"""The contenders that hold conversations, each with a paced engine of its own that stays loaded."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow
from msgspec import Struct

from batchmill_router.local.processes import end_session
from benchmarks.contenders import separate_peer
from benchmarks.paced_servers import MODEL, local_client, paced_environment, vllm_server
from benchmarks.workloads import Script

_environment = partial(paced_environment, PACED_WHOLE_WORDS="1")


class Transcript(Struct, frozen=True):
    """From the moment at which a contender had the script, to that at which it had every answer."""

    began: float
    ended: float
    usages: list[list[tuple[int, int]]]  # each turn's prompt tokens and answer tokens


class Talker(NamedTuple):
    run: Callable[[Script], Transcript]
    log: Path  # the paced workers'


@contextmanager
def program(model: str, engine: dict[str, Any], replicas: int = 1) -> Iterator[Talker]:
    def run(script: Script) -> Transcript:
        async def converse(row: dict[str, Any], llm: Any) -> dict[str, Any]:
            history, usages = [], []
            for text in row["turns"]:
                history.append({"role": "user", "content": text})
                reply = await llm.chat(history, **script.fields)
                history = list(reply.history)
                usages.append([reply.usage.prompt_tokens, reply.usage.completion_tokens])
            return {"usages": usages}

        table = pyarrow.table({"turns": script.turns})
        began = time.time()
        table = client.map(table, converse)
        ended = time.time()
        if errors := table["error"].drop_null():
            sys.exit(f"{len(errors)} conversations failed; the first: {errors[0]}")
        return Transcript(began, ended, table["usages"].to_pylist())

    with _environment() as log, local_client(model, engine, replicas) as client:
        yield Talker(run, log)


@contextmanager
def async_llm(model: str, engine: dict[str, Any]) -> Iterator[Callable[[int], Talker]]:
    """Gives a talker for any number of open conversations."""

    def run(open: int, script: Script) -> Transcript:
        assert process.stdin and process.stdout
        print(json.dumps([open, *script]), file=process.stdin, flush=True)
        if not (reply := process.stdout.readline()):
            sys.exit(Path(output.name).read_text()[-5000:])
        return msgspec.json.decode(reply, type=Transcript)

    with (
        _environment() as log,
        tempfile.NamedTemporaryFile(prefix="bench-") as output,
        subprocess.Popen(
            [sys.executable, "-m", "benchmarks.peers.async_llm", model, json.dumps(engine)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            text=True,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield lambda open: Talker(partial(run, open), log)
        finally:
            end_session(process.pid)


@contextmanager
def datatrove(model: str, engine: dict[str, Any]) -> Iterator[Talker]:
    def run(script: Script) -> Transcript:
        given = json.dumps(script)
        done = subprocess.run(
            [*peer, server.url, MODEL], input=given, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr[-5000:])
        return msgspec.json.decode(done.stdout, type=Transcript)

    peer = separate_peer("datatrove")
    with _environment(), vllm_server(model, engine | {"served_model_name": MODEL}) as server:
        yield Talker(run, server.log)
