"""A model's identity, from its config and its files. It takes neither its weights nor vLLM."""

import hashlib
import os
from pathlib import Path

import msgspec

from batchmill.config import ModelConfig, ServiceConfig
from batchmill.protocol import ModelIdentity
from batchmill_workers.profile.pooling import modules_of
from batchmill_workers.profile.source import locate_for, revision_of

# A release raises the first if it gives a stored request another prompt or other sampling, which
# voids every cache. It raises the second if it reads the same tokens otherwise.
PROMPTING, PARSING = 1, 1
UNKNOWN_CONTEXT = "the server's"

_OF_KV_CACHE = (
    "kv_cache_memory_bytes",
    "gpu_memory_utilization",
    "num_gpu_blocks_override",
    "cpu_offload_gb",
    "tensor_parallel_size",
    "pipeline_parallel_size",
)


def identity_in(config: ServiceConfig, name: str) -> ModelIdentity:
    """Of the model or the adapter that rows ask for by this name."""
    model = config.models[config.names[name]]
    adapter = adapter_identity(model, name) if name in model.adapters else ""
    return msgspec.structs.replace(identity_of(model, locate_for(model)), adapter=adapter)


def identity_of(model: ModelConfig, folder: Path) -> ModelIdentity:
    """Without an adapter. No part has the model's name or path, so both can change."""
    given = model.answer_settings()
    profile, engine = given["profile"], given["engine"]
    engine.pop("revision", None)  # it chose the folder
    is_hub = not Path(model.source).expanduser().is_dir()  # whose commit stands for all its files
    paths = [] if is_hub else [folder / each.path for each in modules_of(folder) if each.path]
    template, reasoning = profile.pop("chat_template", None), profile.pop("reasoning", None)
    tool_format = [profile.pop(name, None) for name in ("tool_parser", "tool_call")]
    return ModelIdentity(
        files=_digest([revision_of(folder, closely=True), [contents_of(str(at)) for at in paths]]),
        adapter="",
        template=_digest(contents_of(template) or template),
        profile=_digest(profile),
        engine=_digest({name: contents_of(value) or value for name, value in engine.items()}),
        # A schema's fields are answered in their order.
        defaults=_digest([[n, msgspec.json.encode(v)] for n, v in sorted(model.defaults.items())]),
        prompting=str(PROMPTING),
        context=_context_of(model),
        parser=str(PARSING),
        tool_format=_digest(tool_format),
        reasoning_format=_digest(reasoning),
    )


def adapter_identity(model: ModelConfig, name: str) -> str:
    return _digest(revision_of(locate_for(model, model.adapters[name]), closely=True))


def _context_of(model: ModelConfig) -> str:
    """What decides the context's length. Unless it is set, the KV cache and a cap limit it.

    Format 1 stored the same text.
    """
    length = (engine := model.engine).get("max_model_len")
    if length not in (None, -1):
        return str(length)
    if model.endpoint:
        return UNKNOWN_CONTEXT
    cache = str([engine.get(name) for name in _OF_KV_CACHE])
    return f"uncapped {cache}" if length else cache


def contents_of(value: object) -> str | None:
    """The state of the file or folder that a setting names, if it names one."""
    # Unlike pathlib, os.path takes any text, such as a whole template, without raising.
    if not isinstance(value, str) or not os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111
        return None
    path = Path(value).expanduser()
    return revision_of(path) if path.is_dir() else hashlib.sha256(path.read_bytes()).hexdigest()


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]
