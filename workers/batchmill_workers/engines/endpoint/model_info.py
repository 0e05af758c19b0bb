"""What the model's files say of it, and what no server can do. This asks no server."""

import os
from typing import Any

from batchmill.config import ModelConfig
from batchmill.protocol import LISTED_CONTROLS, SAMPLING_FIELDS, ServiceError, excerpt
from batchmill_workers.engines.admission import Grammars, check_sizes
from batchmill_workers.engines.endpoint.server import cannot
from batchmill_workers.engines.engine import EngineInfo, Sampling
from batchmill_workers.engines.rules import RuleWriter
from batchmill_workers.limits import Child
from batchmill_workers.profile import ModelFiles, read_json

UNSTATED_CONTEXT = 1 << 20
_OWN_ENGINE = "it needs Batchmill's own engine, and the model has an `endpoint`"


class EndpointAdmission:
    """No grammar is compiled on trial, since xgrammar needs torch."""

    def __init__(self) -> None:
        self._grammars = Grammars(Child(RuleWriter))

    def __call__(self, sampling: Sampling, param: str) -> Sampling:
        check_sizes(sampling)
        if sampling.banned:
            raise cannot("bad_words", "neither vLLM nor SGLang takes them as token ids")
        return self._grammars.prepared(sampling, param)

    def close(self) -> None:
        self._grammars.close()


def info_from_files(config: ModelConfig, files: ModelFiles) -> EngineInfo:
    """A server can have a shorter context. This blocks, and raises `ServiceError`."""
    if files.is_for_pooling:
        raise ServiceError(f"{config.source} is for embeddings or rerank: {_OWN_ENGINE}")
    tokenizer = _tokenizer(config, files)
    return EngineInfo(
        max_num_seqs=0,
        max_model_len=given_context(config) or files.context or UNSTATED_CONTEXT,
        vocab_size=files.vocab_size or len(tokenizer),
        identity="",
        defaults=_generation_defaults(files),
        tokenizer=tokenizer,
        admit=EndpointAdmission(),
        why_no_vision=f"an image cannot be sent as token ids: {_OWN_ENGINE}" * files.has_vision,
        lacks=dict.fromkeys((*LISTED_CONTROLS, "beam_width", "draft_input_ids"), _OWN_ENGINE),
        is_shared=True,
    )


def given_context(config: ModelConfig) -> int:
    return max(config.engine.get("max_model_len") or 0, 0)


def _tokenizer(config: ModelConfig, files: ModelFiles) -> Any:
    """As both programs load it, which can differ from what `tokenizer.json` says."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that there is no torch
    from transformers import AutoTokenizer

    trusts = bool(config.engine.get("trust_remote_code"))
    try:
        return AutoTokenizer.from_pretrained(files.tokenizer_folder, trust_remote_code=trusts)
    except Exception as error:  # the library raises all kinds
        cause = excerpt(" ".join(str(error).split()), 500)
        raise ServiceError(f"the tokenizer of {config.source} cannot load: {cause}") from error


def _generation_defaults(files: ModelFiles) -> dict[str, Any]:
    """As vLLM reads them."""
    file = files.folder / "generation_config.json"
    given = read_json(file) if file.exists() else {}
    names = {name: name for name in SAMPLING_FIELDS} | {"max_new_tokens": "max_tokens"}
    return {field: given[name] for name, field in names.items() if given.get(name) is not None}
