"""Finding out which model a name means now, without waking a replica.

A replica says what it has loaded. With none up, a router looks at the model's files when it is
asked, since they may have changed at any moment since a replica last read them.
"""

import asyncio
import secrets
import time
from collections import defaultdict

import msgspec
from msgspec.structs import replace

from batchmill.protocol import ModelIdentity, ServiceError
from batchmill.store.connection import Connection, milliseconds
from batchmill.store.fleet.members import Fleet, ReplicaInfo, read

ASK_SECONDS = 0.1
PATIENCE_SECONDS = 900  # for a service to start, and for a hub to answer
KEEP_SECONDS = 60

Answer = ModelIdentity | str  # or why there is none


async def identity_of(connection: Connection, name: str) -> ModelIdentity:
    question = {"name": name, "token": secrets.token_hex(12), "keep_ms": milliseconds(KEEP_SECONDS)}
    give_up = time.monotonic() + PATIENCE_SECONDS
    answer: Answer | None = None
    while answer is None:
        serving = await read(connection)
        if name not in serving.names:
            answer = "no service that has it is running"
        elif loaded := _loaded(serving, name):
            answer = loaded
        elif reply := await connection.run("identity_ask", **question):
            answer = msgspec.json.decode(reply, type=Answer)
        elif time.monotonic() > give_up:
            answer = "its service has not answered"
        else:
            await asyncio.sleep(ASK_SECONDS)
    if isinstance(answer, str):
        raise ServiceError(
            f"cannot tell whether the model {name!r} is the one that gave the cache's answers: "
            f"{answer}; nothing was queued"
        )
    return answer


def _loaded(serving: Fleet, name: str) -> ModelIdentity | None:
    """What the ready replicas have, if they agree."""

    def own(replica: ReplicaInfo) -> ModelIdentity | None:
        adapter = replica.adapters.get(name, "")
        return replica.identity and replace(replica.identity, adapter=adapter)

    model = serving.names[name]
    found = {own(r) for r in serving.replicas if r.model == model and r.state == "ready"}
    return found.pop() if len(found) == 1 else None


async def asked_identities(connection: Connection) -> dict[str, list[str]]:
    """Each model name that has been asked about, with the tokens of the questions."""
    flat, asked = await connection.run("identity_answer", tokens=[]), defaultdict(list)
    for token, name in zip(flat[::2], flat[1::2], strict=True):
        asked[name.decode()].append(token.decode())
    return asked


async def tell_identity(connection: Connection, tokens: list[str], answer: Answer) -> None:
    keep_ms = milliseconds(KEEP_SECONDS)
    payload = msgspec.json.encode(answer)
    await connection.run("identity_answer", payload, tokens=tokens, keep_ms=keep_ms)
