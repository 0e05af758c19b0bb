"""Compiles a grammar's rules on trial, as vLLM's engine will.

It runs in a `Child`, without vLLM.
"""

import re
from typing import Any

import xgrammar

from batchmill.protocol import excerpt
from batchmill_workers.engines.rules import RuleWriter

# Most of a compile is work for each token of the vocabulary, so a sample of them shows its cost.
SAMPLED_ONE_IN = 64
_CACHE_BYTES = 64 << 20  # as in the engine, a rule that many grammars share is compiled once
_SOURCE_LINE = re.compile(r"\[[\d:]+\] \S+:\d+: (?:Check failed: .*? is false: )?")


class TrialCompiler:
    def __init__(self, vocabulary: list[bytes], spaced: bool) -> None:
        self._rules = RuleWriter(spaced)
        sample = [b"" if at % SAMPLED_ONE_IN else token for at, token in enumerate(vocabulary)]
        self._sampled, self._whole = map(_compiler, (sample, vocabulary))

    def __call__(self, kind: str, text: str) -> tuple[str, str | None]:
        """The text for the engine, and why it does not compile."""
        text, problem = self._rules(kind, text)
        if problem:
            return text, problem
        kind = "grammar" if kind == "json" else kind
        # The sample may lack a token that the grammar names.
        return text, _problem(self._sampled, kind, text) and _problem(self._whole, kind, text)


def _compiler(vocabulary: list[bytes]) -> Any:
    tokens = xgrammar.TokenizerInfo(vocabulary, stop_token_ids=[0])
    return xgrammar.GrammarCompiler(tokens, max_threads=1, cache_limit_bytes=_CACHE_BYTES)


def _problem(compiler: Any, kind: str, text: str) -> str | None:
    try:
        getattr(compiler, f"compile_{kind}")(text)
    except MemoryError:
        raise
    except Exception as error:  # xgrammar raises all kinds
        if "bad_alloc" in str(error):
            raise MemoryError from None
        cause = _SOURCE_LINE.sub("", str(error)[:1000]) or type(error).__name__
        return excerpt(" ".join(cause.split()), 200)
    return None
