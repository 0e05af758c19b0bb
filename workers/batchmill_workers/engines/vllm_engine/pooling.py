"""Which of vLLM's pooling models can run here, and what they are asked."""

from collections.abc import Awaitable, Callable
from typing import Any

from vllm.pooling_params import PoolingParams

from batchmill_workers.engines.engine import Pooled, Pooler, PoolerInput
from batchmill_workers.engines.vllm_engine import internals
from batchmill_workers.profile import Module


def check_runner(model: Any) -> None:
    """Takes vLLM's config of a model. Raises ValueError for one that no row could use."""
    if model.runner_type == "generate":
        return
    classifies = model.score_type == "cross-encoder"
    if (
        model.runner_type != "pooling"
        or model.score_type == "late-interaction"
        or model.pooler_config.task not in (None, "classify" if classifies else "embed")
        or (classifies and model.hf_config.num_labels != 1)
        or any("ForTokenClassification" in name for name in model.architectures)
    ):
        raise ValueError("it is not a model that generates text, embeds it or reranks it")
    if classifies and model.attn_type != "encoder_only":
        raise ValueError("it reranks through a prompt of its own, and only cross-encoders can run")


def check_dense_layers(model: Any, modules: list[Module]) -> None:
    """Raises ValueError if one of them does not load, where vLLM would go on without it."""
    if wanted := [module.path for module in modules if module.kind == "Dense"]:
        loaded = internals.dense_layers(model)
        if loaded != len(wanted):
            raise ValueError(
                f"vLLM reads only {loaded} of its Dense layers ({', '.join(wanted)}), and its"
                " vectors would be wrong; check their weights and their activation function"
            )


def pooler_of(model: Any, run: Callable[[PoolerInput, bool], Awaitable[Pooled]]) -> Pooler | None:
    if model.runner_type != "pooling":
        return None
    if model.score_type == "cross-encoder":
        return Pooler("rerank", 1, False, run)
    normalizes = model.pooler_config.use_activation is not False
    return Pooler("embed", model.embedding_size, normalizes, run)


def pooling_parameters(pooler: Pooler, given: PoolerInput) -> Any:
    types = None if given.second is None else {"compressed_token_type_ids": given.second}
    return PoolingParams(task="embed" if pooler.task == "embed" else "classify", extra_kwargs=types)
