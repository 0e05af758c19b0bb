"""An engine whose model is a seeded table of logits, by a sequence's last two tokens."""

import functools
import random

import numpy as np

from batchmill_workers.engines.engine import EngineInfo, EngineLoad, Output
from tests.support.models import Parrot, ask


class ToyEngine(Parrot):
    """It writes only `letters`, and `<|eos|>`."""

    def __init__(self, folder, letters="abcdefgh", spread=2.0):
        super().__init__(folder)
        self.info = EngineInfo(
            8, 4096, self.info.vocab_size, "toy", hidden_size=2, step_tokens=100, block_tokens=16
        )
        self.load = EngineLoad()
        self.keeps_blocks = True
        self.eos = self.tokenizer.token_to_id("<|eos|>")
        self.tokens = [*self.tokenizer.encode(letters).ids, self.eos]
        self.spread = spread
        self.logprobs_after = functools.cache(self._logprobs_after)

    async def ask(self, **fields):
        self.samplings.clear()
        return await ask(self.responder, **{"temperature": 0, "max_tokens": 40} | fields)

    def _logprobs_after(self, *last):
        logits = np.full(self.info.vocab_size, -60.0)
        logits[self.tokens] = np.random.default_rng(last).normal(0, self.spread, len(self.tokens))
        logits[self.eos] -= self.spread
        return logits - np.logaddexp.reduce(logits)

    def shares(self, ids, sampling, barred=()):
        """The probabilities with which the token after `ids` is drawn."""
        logits = self.logprobs_after(*ids[-2:]).copy()
        logits[list(barred)] = -np.inf
        weights = np.exp((logits - logits.max()) / max(sampling.temperature, 1e-9))
        order = np.argsort(-weights, kind="stable")
        weights[weights < sampling.min_p] = 0
        if sampling.top_k > 0:
            weights[order[sampling.top_k :]] = 0
        before = np.cumsum(weights[order]) - weights[order]
        weights[order[before >= sampling.top_p * weights.sum()]] = 0
        return weights / weights.sum()

    def candidates(self, ids, token, count):
        logprobs = self.logprobs_after(*ids[-2:])
        order = np.argsort(-logprobs, kind="stable").tolist()
        listed = dict.fromkeys([token, *order[:count]])
        return [(each, float(logprobs[each]), order.index(each) + 1) for each in listed]

    async def generate(self, prompt, sampling):
        self.samplings.append(sampling)
        assert 0 <= sampling.min_tokens <= sampling.max_tokens > 0
        scored = []
        if sampling.prompt_logprobs is not None:
            places = range(
                len(prompt) - sampling.scored_tail if sampling.scored_tail else 1, len(prompt)
            )
            scored = [
                self.candidates(prompt[:at], prompt[at], sampling.prompt_logprobs) for at in places
            ]
        known, block = len(prompt) - sampling.scored_tail - 1, self.info.block_tokens
        cached = known - known % block if sampling.written and self.keeps_blocks else 0
        ids, draw, logprobs, sent, ended_by = [*prompt], random.Random(sampling.seed), [], 0, None
        while not ended_by:
            count = len(ids) - len(prompt)
            barred = sampling.stop_token_ids if count < sampling.min_tokens else ()
            shares = self.shares(ids, sampling, barred)[self.tokens]
            (token,) = draw.choices(self.tokens, shares.tolist())
            if sampling.logprobs is not None:
                logprobs.append(self.candidates(ids, token, sampling.logprobs))
            logits = (
                self.logprobs_after(*ids[-2:]).astype("<f4").tobytes() if sampling.logits else b""
            )
            ids.append(token)
            ended_by = "length" if count + 1 == sampling.max_tokens else None
            ended_by = "stop" if token in sampling.stop_token_ids else ended_by
            if ended_by or (sampling.stream and (count + 1) % self.stride == 0):
                yield Output(
                    ids[len(prompt) + sent :], ended_by, cached, logprobs[sent:], scored, logits
                )
                sent = count + 1
