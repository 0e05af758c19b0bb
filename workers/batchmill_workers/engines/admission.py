"""What every engine does as a row is planned: it bounds the sampling, and prepares the grammar."""

import hashlib
import json
import threading
from collections.abc import Callable
from typing import Any

from cachetools import FIFOCache
from msgspec.structs import replace

from batchmill.protocol import Refusal
from batchmill_workers.engines.engine import Sampling
from batchmill_workers.limits import Budget, Child, OverBudget, Verdicts

# With less, a schema of some dozens of strings, each with a `maxLength` of its own, is refused.
GRAMMAR_SECONDS = 10.0
MAX_RULES_CHARACTERS = 1 << 24  # of the rules that a row's schemas become
KEPT_CHARACTERS = 1 << 25  # of the latest grammars that were tried
_OVERHEAD = 256  # what keeping one costs, in characters

# vLLM's GPU sampler has buffers of these sizes, and dies on a request that overflows one.
_MAX_BIASES = _MAX_ALLOWED = 1024
_MAX_STOP_IDS = 127  # it adds the tokenizer's EOS


class Grammars:
    """Prepares each grammar once, within a budget."""

    def __init__(self, child: Child, kind_of: Callable[[str, str], str] | None = None) -> None:
        """`child` answers as a `RuleWriter` does. `kind_of` can name a finer kind, or raise
        ValueError for a text that is not to reach it.
        """
        self._child, self._kind_of = child, kind_of
        self._tried = FIFOCache[bytes, str](KEPT_CHARACTERS, lambda kept: len(kept) + _OVERHEAD)
        self._tried_lock = threading.Lock()
        self._verdicts = Verdicts()

    def prepared(self, sampling: Sampling, param: str) -> Sampling:
        """With a `grammar`, a `regex` or a `structural_tag`. Blocks, and raises `Refusal`."""
        if sampling.structure is None:
            return sampling
        field, text = _as_text(sampling.structure)
        verdict = self._verdicts.on(key := f"{field} {text}")
        digest = hashlib.sha256(key.encode(errors="surrogatepass")).digest()
        with self._tried_lock:
            grammar = self._tried.get(digest)
        if grammar is None and verdict.problem is None:
            with verdict.noting_slowness():
                grammar, verdict.problem = self._try(field, text)
            if grammar:
                with self._tried_lock:
                    self._tried[digest] = grammar
        if verdict.problem or not grammar:
            raise Refusal(f"the grammar for `{param}` {verdict.problem}", param=param)
        return replace(sampling, structure={"grammar" if field == "json" else field: grammar})

    def close(self) -> None:
        self._child.close()

    def _try(self, field: str, text: str) -> tuple[str | None, str | None]:
        """The very text that the engine will compile, or else why it could not."""
        try:
            kind = self._kind_of(field, text) if self._kind_of else field
        except ValueError as error:
            return None, f"does not compile: {error}"
        if field == "regex" and "\0" in text:
            return None, "holds a NUL character, at which xgrammar would end it"
        advice = "use fewer alternatives, optional properties or bounds on length"
        try:
            grammar, cause = self._child.call(Budget(GRAMMAR_SECONDS), kind, text)
        except OverBudget as how:
            limit = f"a trial gets {GRAMMAR_SECONDS:g} s of CPU time"
            return None, f"cannot be compiled: it {how} ({limit}); {advice}"
        if len(grammar) > MAX_RULES_CHARACTERS:
            return None, f"comes to over {MAX_RULES_CHARACTERS:,} characters of rules; {advice}"
        return (None, f"does not compile: {cause}") if cause else (grammar, None)


def check_sizes(sampling: Sampling) -> None:
    if len(sampling.logit_bias) > _MAX_BIASES:
        raise Refusal(f"`logit_bias` has more than {_MAX_BIASES} tokens", param="logit_bias")
    if len(sampling.allowed or ()) > _MAX_ALLOWED:
        message = f"`allowed_token_ids` has more than {_MAX_ALLOWED} tokens"
        raise Refusal(message, param="allowed_token_ids")
    if sampling.min_tokens and len(sampling.stop_token_ids) > _MAX_STOP_IDS:
        message = f"`min_tokens` works with at most {_MAX_STOP_IDS} stop tokens"
        raise Refusal(message, param="stop_token_ids")


def _as_text(structure: dict[str, Any]) -> tuple[str, str]:
    ((field, value),) = structure.items()
    if field == "choice":
        return "grammar", "root ::= " + " | ".join(
            json.dumps(each, ensure_ascii=False) for each in value
        )
    if field == "json_object":
        return "json", '{"type": "object"}'
    return field, value if isinstance(value, str) else json.dumps(value)
