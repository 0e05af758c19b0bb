"""Runs a command or a Python script whose local service passes its rows to the shared one.

    python -m tests.service.forwarding ARGUMENT...    the `batchmill` command
    python -m tests.service.forwarding -              a script on standard input

The answers are then real vLLM's, without a start of Ray and a load of the model for each example.
"""

import os
import sys
from functools import partial

import msgspec

import batchmill
from batchmill.cli import main
from batchmill.protocol import Refusal, overlay
from batchmill_router.local import service
from batchmill_workers.engines import EngineInfo
from batchmill_workers.engines.engine import EngineLoad
from batchmill_workers.profile import identity_of, locate_for
from batchmill_workers.respond.caching import Identities
from tests.support import simulated
from tests.support.queue import MODEL, RigService


class Forwarder:
    """A responder that is its own engine."""

    info, max_concurrency, load = EngineInfo(16, 0, 0, ""), 16, EngineLoad()

    def __init__(self, config):
        self.identities = Identities(identity_of(config, locate_for(config)))
        self.engine, self.client = self, batchmill.AsyncClient(os.environ["SHARED_QUEUE"])
        self.steps = 0

    async def defaults_for(self, row):
        return {}

    async def respond(self, row, urgent=False, live=None, owner=""):
        body = overlay(msgspec.json.decode(row.body), msgspec.json.decode(row.changes))
        line = {"url": "/v1/embeddings", "body": body} if "input" in body else body
        model = body["model"] if "input" in body else MODEL
        batch = await self.client.submit([line], model=model, owner="forwarded")
        (record,) = [record async for page in batch._pages(wait=True) for record in page]
        if record.error:
            raise Refusal(record.error.message, code=record.error.code)
        identity = self.identities.model if row.cache_key else None
        return msgspec.structs.replace(record.completion, identity=identity)

    def check(self):
        self.steps += 1  # the shared service watches the real engine


class Forwarding(RigService):
    def wait_until_ready(self, timeout=None):
        return True

    def check(self):
        if "serve" in sys.argv:  # it is ready, so the reader goes on in another terminal
            raise KeyboardInterrupt


async def forwarder(name, config):
    return Forwarder(config)


if __name__ == "__main__":
    simulated.responder, service.LocalRay = forwarder, partial(Forwarding, [])
    if sys.argv[1:] == ["-"]:
        exec(sys.stdin.read(), {"__name__": "__main__"})
    else:
        main()
