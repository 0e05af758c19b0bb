"""Tells a config's LoRA adapters from those of prompt tuning, and reads the latter's vectors."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from batchmill.config import ModelConfig
from batchmill.protocol import ServiceError
from batchmill_workers.profile import locate_for, read_json

# PEFT saves only the finished vectors of both.
_OF_PROMPTS = ("PROMPT_TUNING", "P_TUNING")
_FILE, _TENSOR = "adapter_model.safetensors", "prompt_embeddings"


def read_adapters(config: ModelConfig, weights: bool) -> tuple[dict[str, Path], dict[str, Any]]:
    """By name, LoRA folders and virtual tokens. Without `weights`, no LoRA's are fetched."""
    folders, virtual_tokens = {}, {}
    for name, source in config.adapters.items():
        try:
            folder = locate_for(config, source, weights=weights)
        except ServiceError:
            if weights:
                raise
            continue  # rows can be checked on another machine than the model's
        if read_json(folder / "adapter_config.json").get("peft_type") in _OF_PROMPTS:
            file = locate_for(config, source, weights=True) / _FILE
            virtual_tokens[name] = _virtual_tokens(name, file)
        else:
            folders[name] = folder
    return folders, virtual_tokens


def _virtual_tokens(name: str, file: Path) -> Any:
    try:
        with safe_open(file, "pt") as tensors:
            vectors = tensors.get_tensor(_TENSOR)
    except (OSError, SafetensorError) as error:
        problem = f"{file.name} must hold `{_TENSOR}` ({error})"
        raise ServiceError(f"the adapter {name} cannot load: {problem}") from None
    return vectors.float().reshape(-1, vectors.shape[-1]).numpy()
