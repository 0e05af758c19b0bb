"""An engine for load and fault tests. It repeats the last user message.

Some messages are orders. "hold PATH" generates until that file exists, "hang" stops the whole
engine, "die" kills it, "die-once PATH" does so unless the file exists, and "raise" raises.
"say PATH" streams the file's text, and goes on with what is added to it, up to a full stop.
"vote 0.8 yes no" says, that surely, the word that the engine argument `voter` counts to.
"die-hard" kills the process that it is in, so it is only for a replica on Ray.

Its engine arguments are `max_num_seqs`, `seconds` (for a row), `certainty` (of the answer "maybe"),
`cache_tokens` and `process`. With `process`, it lives and runs only while a child process does,
which a test can kill or freeze. Where vLLM itself checks the arguments, `seconds` goes in its
`additional_config`.
"""

import asyncio
import collections
import functools
import math
import os
import signal
import subprocess
from pathlib import Path
from unittest import mock

import psutil
from tokenizers import Tokenizer

from batchmill.config.model import ProfileConfig
from batchmill_workers.engines.engine import EngineDead, EngineInfo, EngineLoad, Output
from batchmill_workers.model import Model
from batchmill_workers.profile.source import locate
from batchmill_workers.replica import ModelReplica
from batchmill_workers.respond import responder as responding

REPLICA = "tests.support.simulated:SimulatedReplica"


class SimulatedEngine:
    def __init__(self, config):
        self.tokenizer = _compiled_in(locate(config.source).resolve())
        self.seconds = config.engine.get("additional_config", config.engine).get("seconds", 0)
        self.certainty = config.engine.get("certainty", 0.5)
        self.voter = config.engine.get("voter", 0)
        self.info = EngineInfo(
            max_num_seqs=config.engine.get("max_num_seqs", 16),
            max_model_len=config.engine.get("max_model_len", 2048),
            vocab_size=self.tokenizer.get_vocab_size(),
            identity="simulated",
            cache_tokens=config.engine.get("cache_tokens", 100_000),
        )
        self.max_num_seqs = asyncio.Semaphore(self.info.max_num_seqs)
        self.max_concurrency = config.engine.get("max_concurrency", self.info.max_num_seqs)
        self.process = None
        if config.engine.get("process"):
            self.process = psutil.Popen(["cat"], stdin=subprocess.PIPE)
        self.running = self.steps = self.sequences = self.tokens = 0
        self.dead = self.hung = False
        self.prompts = collections.deque(maxlen=2000)

    async def generate(self, prompt, sampling):
        text = self.tokenizer.decode(prompt, skip_special_tokens=False)
        said = text.rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]
        async with self.max_num_seqs:
            self.running += 1
            self.sequences += 1
            self.prompts.append(text)
            try:
                if said.startswith("say "):
                    async for output in self.say(Path(said[4:])):
                        yield output
                    return
                await self.obey(*said.partition(" ")[::2])
            finally:
                self.running -= 1
        doubt = math.log(self.certainty) if said == "maybe" else 0.0
        if said.startswith("vote "):
            certainty, *answers = said.split(" ")[1:]
            said, doubt = answers[self.voter], math.log(float(certainty))
        if said == "count to the seed":
            said = " ".join(["one"] * sampling.seed)
        tokens = self.tokenizer.encode(said + "<|im_end|>").ids
        cut = len(tokens) > sampling.max_tokens
        self.tokens += min(len(tokens), sampling.max_tokens)
        if sampling.stream and not cut:
            for token in tokens[:-1]:
                yield Output([token], cached_tokens=3)
                await asyncio.sleep(0)
            tokens = tokens[-1:]
        tokens = tokens[: sampling.max_tokens]
        scores = [[(token, doubt, 1)] for token in tokens if sampling.logprobs is not None]
        yield Output(tokens, "length" if cut else "stop", 3, scores)

    @property
    def load(self):
        return EngineLoad(self.tokens, self.running / self.info.max_num_seqs)

    async def say(self, path):
        sent = ""
        while not sent.endswith("."):
            self.step()
            if more := path.read_text()[len(sent) :]:
                sent += more
                yield Output(self.tokenizer.encode(more).ids)
            await asyncio.sleep(0.02)
        yield Output(self.tokenizer.encode("<|im_end|>").ids, "stop")

    async def obey(self, order, path):
        exists = Path(path).exists
        await asyncio.sleep(self.seconds)
        if order == "raise":
            raise RuntimeError("simulated fault")
        if order == "die-hard":
            os.kill(os.getpid(), signal.SIGKILL)
        self.hung |= order == "hang"
        if order == "die" or (order == "die-once" and not exists()):
            self.dead = True
            if path:
                await asyncio.to_thread(Path(path).touch)
        while not self.step() or (order == "hold" and not exists()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    def step(self):
        self.check()
        if self.hung or (self.process and self.process.status() == psutil.STATUS_STOPPED):
            return False
        self.steps += 1
        return True

    def check(self):
        if self.dead or (self.process and self.process.poll() is not None):
            raise EngineDead("simulated death")

    async def close(self):
        self.dead = True
        if self.process and self.process.poll() is None:
            self.process.kill()


async def start(config):
    return await asyncio.to_thread(SimulatedEngine, config)


class SimulatedReplica(ModelReplica):
    engine_factory = start


def application(args):
    """A cluster's, on this engine."""
    from batchmill_router import cluster

    build = functools.partial(cluster.build, replica=SimulatedReplica)
    with mock.patch.multiple(cluster, build=build, _check_engine_arguments=mock.DEFAULT):
        return cluster.application(args)


# Reading a model's files takes longer than most tests do.
_model_in = functools.cache(Model)
_tokenizer_of = functools.cache(responding.Tokenizer)
_compiled_in = functools.cache(lambda folder: Tokenizer.from_file(str(folder / "tokenizer.json")))


async def responder(name, config):
    folder, is_usual = locate(config.source).resolve(), config.profile == ProfileConfig()
    model = _model_in(folder) if is_usual else Model(folder, config.profile)
    with mock.patch.object(responding, "Tokenizer", _tokenizer_of):
        return responding.Responder(name, config, model, SimulatedEngine(config))
