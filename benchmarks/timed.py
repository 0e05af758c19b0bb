"""A simulated engine that takes a set time for each token, behind the real `Responder`.

Its engine arguments are `max_num_seqs`, `token_seconds`, and `one_slow`: a path, and the replica
that creates it first runs at half speed. A row writes as many tokens as its seed, if it has one.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from pathlib import Path

from tokenizers import Tokenizer

from batchmill.config.model import ModelConfig
from batchmill_workers.engines.engine import EngineInfo, EngineLoad, Output, Sampling
from batchmill_workers.replica import ModelReplica

REPLICA = "benchmarks.timed:TimedReplica"
CONTEXT = 8192


class Timed:
    load = EngineLoad()

    def __init__(self, config: ModelConfig) -> None:
        tokenizer = Tokenizer.from_file(f"{config.source}/tokenizer.json")
        self.info = EngineInfo(
            config.engine["max_num_seqs"], CONTEXT, tokenizer.get_vocab_size(), "timed"
        )
        self.steps = 0
        self.max_concurrency = self.info.max_num_seqs
        self._tokens = tokenizer.encode("The river turns the wheel. " * CONTEXT).ids
        self._seats = asyncio.Semaphore(self.info.max_num_seqs)
        self._token_seconds = config.engine["token_seconds"]
        if marker := config.engine.get("one_slow"):
            with suppress(FileExistsError):
                Path(marker).touch(exist_ok=False)
                self._token_seconds *= 2

    async def generate(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Output, None]:
        length = sampling.seed or sampling.max_tokens
        if self._token_seconds:
            async with self._seats:
                await asyncio.sleep(length * self._token_seconds)
        self.steps += 1
        yield Output(self._tokens[:length], "length")

    def check(self) -> None:
        pass

    async def close(self) -> None:
        pass


async def start(config: ModelConfig) -> Timed:
    return Timed(config)


class TimedReplica(ModelReplica):
    engine_factory = start
