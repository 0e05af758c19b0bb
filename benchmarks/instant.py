"""A stand-in for the model that answers at once, with no template or tokenizer.

What is left to measure is the queue, the router, the replica's bookkeeping and the client.
"""

import secrets
from typing import Any

import msgspec

from batchmill.config.model import ModelConfig
from batchmill.protocol.stored import Completion, RawChoice, Row, Usage
from batchmill_workers.engines.engine import EngineInfo, EngineLoad
from batchmill_workers.replica import ModelReplica, committer
from batchmill_workers.respond.caching import Identities

REPLICA = "benchmarks.instant:InstantReplica"
ANSWER_CHARACTERS = 200


def completion_for(prompt: str) -> Completion:
    text = prompt[:ANSWER_CHARACTERS]
    tokens = list(text[::4].encode())
    message = {"role": "assistant", "content": text}
    choice = {"index": 0, "message": message, "finish_reason": "stop", "flags": []}
    answer = msgspec.json.encode({"id": secrets.token_hex(12), "choices": [choice]})
    usage = Usage(250, 0, len(tokens))
    return Completion(answer, usage, raw=(RawChoice(tokens, text, "stop"),), fingerprint="fp")


class Instant:
    """A responder that is its own engine."""

    max_concurrency = 1024  # vLLM's default on a large GPU
    info = EngineInfo(max_concurrency, 0, 0, "instant")
    steps = 0
    load = EngineLoad()
    identities = Identities()
    weights = ""

    def __init__(self) -> None:
        self.engine = self

    async def defaults_for(self, row: Row) -> dict[str, object]:
        return {}

    async def respond(self, row: Row, owner: str) -> Completion:
        self.steps += 1
        return completion_for(msgspec.json.decode(row.body)["messages"][-1]["content"])

    def check(self) -> None:
        pass

    async def close(self) -> None:
        pass


class InstantReplica(ModelReplica):
    @classmethod
    async def load(cls, model: str, config: ModelConfig, *rest: object) -> Any:
        if config.engine.get("commit_singly"):
            committer.GROUP_ROWS = 1
        return Instant()
