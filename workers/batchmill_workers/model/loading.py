"""From a model's config to its `Model`, and to the fingerprint of its results."""

import hashlib
from pathlib import Path

from batchmill.config import ModelConfig
from batchmill.protocol import Refusal, ServiceError, check_fields, overlay
from batchmill_workers.engines import EngineInfo
from batchmill_workers.model.model import Model
from batchmill_workers.profile import (
    format_arguments,
    locate,
    locate_for,
    revision_of,
    token_of,
    why_wrong_vectors,
)

_WRITING = ("ForCausalLM", "ForConditionalGeneration")
_WIDENING = {"beam_width", "return_context_logits", "return_generation_logits"}


def load_model(config: ModelConfig) -> Model:
    """Read a model's metadata and check its config, which takes no weights and no engine."""
    try:
        check_fields(config.defaults)
        for name in _WIDENING & overlay({}, config.defaults).keys():
            raise Refusal(f"`{name}` changes the seats that a row takes, so set it in the rows")
    except Refusal as refusal:
        raise ServiceError(f"`defaults`: {refusal}") from None
    folder = locate_for(config)
    format_arguments(config, folder)
    model = Model(folder, config.profile, _tokenizer_folder(config))
    model.require(config.require)
    why = why_wrong_vectors(folder, model.pooling, "pooler_config" in config.engine)
    if why and _modules_apply(config, model):
        raise ServiceError(f"the model {config.source} cannot load: {why}")
    return model


def _modules_apply(config: ModelConfig, model: Model) -> bool:
    """Not to a language model that only scores labels with them, nor to a class of one's choice."""
    writes = any(name.endswith(_WRITING) for name in model.files.architectures)
    generates = config.engine.get("runner") == "generate" or (writes and not model.pooling.modes)
    return not generates and "architectures" not in (config.engine.get("hf_overrides") or {})


def _tokenizer_folder(config: ModelConfig) -> Path | None:
    source, revision = (config.engine.get(key) for key in ("tokenizer", "tokenizer_revision"))
    if not source and not revision:
        return None
    return locate(str(source or config.source), revision, token=token_of(config))


def fingerprint_of(config: ModelConfig, model: Model, info: EngineInfo, weights: str) -> str:
    """One part each for the weights, the engine and the profile, to show which of them differs."""
    if config.adapters:
        adapters = [
            revision_of(locate_for(config, at)) for _, at in sorted(config.adapters.items())
        ]
        weights = _short(weights + "".join(adapters))
    settings = f"{info.identity} {sorted(info.defaults.items())}"
    if defaults := overlay({}, config.defaults):  # with none, it matches what stored results hold
        settings += f" {sorted(defaults.items())}"
    return f"fp_{weights[:8]}_{_short(settings)}_{model.digest()[:8]}"


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
