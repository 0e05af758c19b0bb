"""The replica's side of the controls that run in vLLM's sampler. `processors` is the other side."""

import tempfile
from typing import Any

import msgspec
from msgspec import Struct

from batchmill.config import ModelConfig
from batchmill.protocol import LISTED_CONTROLS, Refusal
from batchmill_workers.engines.engine import Sampling, TopPDecay

_KEY = "batchmill"
_V2_PROCESSORS = ["processors:V2Processor"]
_V1_PROCESSORS = ["v1_processors:V1BeforeTemperature", "v1_processors:V1AfterTemperature"]
_IN_SAMPLER = frozenset(LISTED_CONTROLS) - {"prompt_embedding_table"}
_READ_LOGPROBS = ("beam_width", "draft_input_ids", "return_confidence")
_LOWEST_TEMPERATURE = 0.01  # vLLM raises a lower one to this
_NOT_A_NUMBER = b"\xff" * 4


class Nucleus(Struct, frozen=True):
    """A decaying `top_p`, and the settings that vLLM applies before its own."""

    top_p: float
    decay: TopPDecay
    temperature: float
    top_k: int
    min_p: float


class LogitRules(Struct, frozen=True):
    """What a sequence asks of our processors. Positions count virtual tokens too."""

    prompt_start: int
    output_start: int
    ngram: int = 0
    nucleus: Nucleus | None = None
    logits_file: str = ""


def lacking(config: ModelConfig, speculates: bool = False) -> dict[str, str]:
    """See `EngineInfo.lacks`. A checkpoint can turn speculation on with no argument."""
    found: dict[str, str] = {
        name: f"add `controls: [{name}]` to the model's config, as `run` does by itself"
        for name in LISTED_CONTROLS
        if name not in config.controls
    }
    if speculates or _speculates(config):
        advice = "turn off speculative decoding, as in the engine argument `speculative_config`"
        found |= dict.fromkeys(_IN_SAMPLER, advice)
    if config.engine.get("logprobs_mode") not in (None, "raw_logprobs"):
        found |= dict.fromkeys(_READ_LOGPROBS, "remove the engine argument `logprobs_mode`")
    return found


def processors_for(config: ModelConfig, is_v2: bool) -> list[str]:
    """An engine whose config lists no such control runs none."""
    if _speculates(config) or _IN_SAMPLER.isdisjoint(config.controls):
        return []
    return [f"{__package__}.{name}" for name in (_V2_PROCESSORS if is_v2 else _V1_PROCESSORS)]


def _speculates(config: ModelConfig) -> bool:
    return any(map(config.engine.get, ("speculative_config", "spec_method", "spec_model")))


def arguments_for(sampling: Sampling, length: int, logits_file: str = "") -> dict[str, Any] | None:
    """vLLM's `extra_args` for a sequence whose prompt has this length."""
    if not (sampling.ngram or sampling.decay or logits_file):
        return None
    nucleus = None
    if decay := sampling.decay:
        temperature = max(sampling.temperature, _LOWEST_TEMPERATURE)
        nucleus = Nucleus(sampling.top_p, decay, temperature, sampling.top_k, sampling.min_p)
    start = sampling.num_virtual_tokens
    output_start = start + length - sampling.written
    rules = LogitRules(start, output_start, sampling.ngram, nucleus, logits_file)
    return {_KEY: msgspec.to_builtins(rules)}


def rules_of(parameters: Any) -> LogitRules | None:
    given = (parameters.extra_args or {}).get(_KEY)
    return msgspec.convert(given, LogitRules) if given else None


class LogitsFile:
    """Carries one position's logits out of the sampler's process, since vLLM returns none."""

    def __init__(self, vocab_size: int) -> None:
        self._file = tempfile.NamedTemporaryFile(buffering=0, prefix="batchmill-")  # noqa: SIM115
        self.path = self._file.name
        self._file.write(_NOT_A_NUMBER * vocab_size)  # so a full disk fails here, and not there

    def read(self) -> bytes:
        self._file.seek(0)
        if (data := self._file.read()).endswith(_NOT_A_NUMBER):
            raise Refusal("the engine gave no logits", code="generation_failed", status=422)
        return data

    def close(self) -> None:
        self._file.close()
