"""An engine for load and fault tests. It repeats the last user message.

A message of "hold PATH" first waits for that file, "die" kills the engine, "die-once PATH" does so
unless the file exists, and "raise" raises. Its engine arguments are `seats` and `seconds` (a row).
"""

import asyncio
from pathlib import Path

from tokenizers import Tokenizer

from batchmill_workers.engine import EngineDead, EngineInfo, Output
from batchmill_workers.source import locate

FACTORY = "tests.simulated:start"


class SimulatedEngine:
    def __init__(self, config):
        self.tokenizer = Tokenizer.from_file(str(locate(config.source) / "tokenizer.json"))
        self.seconds = config.engine.get("seconds", 0)
        self.info = EngineInfo(
            seats=config.engine.get("seats", 16),
            max_model_len=config.engine.get("max_model_len", 2048),
            vocab_size=self.tokenizer.get_vocab_size(),
            identity="simulated",
        )
        self.seats = asyncio.Semaphore(self.info.seats)
        self.running = 0
        self.dead = False

    async def generate(self, prompt, sampling):
        text = self.tokenizer.decode(prompt, skip_special_tokens=False)
        said = text.rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]
        async with self.seats:
            self.running += 1
            try:
                await self.obey(*said.partition(" ")[::2])
            finally:
                self.running -= 1
        tokens = self.tokenizer.encode(said + "<|im_end|>").ids
        cut = len(tokens) > sampling.max_tokens
        yield Output(tokens[: sampling.max_tokens], "length" if cut else "stop", cached_tokens=3)

    async def obey(self, command, path):
        exists = Path(path).exists
        await asyncio.sleep(self.seconds)
        if command == "raise":
            raise RuntimeError("simulated fault")
        if command == "die" or (command == "die-once" and not exists()):
            self.dead = True
            if path:
                await asyncio.to_thread(Path(path).touch)
        while command == "hold" and not exists():
            self.check()
            await asyncio.sleep(0.02)
        self.check()

    def check(self):
        if self.dead:
            raise EngineDead("simulated death")

    async def close(self):
        self.dead = True


async def start(config):
    return SimulatedEngine(config)
