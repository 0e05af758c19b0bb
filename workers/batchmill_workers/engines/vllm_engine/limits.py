"""What vLLM would make of a model, found without loading its weights."""

from msgspec.structs import replace
from vllm.tokenizers import cached_tokenizer_from_config

from batchmill.config import ModelConfig
from batchmill.protocol import ServiceError
from batchmill_workers.engines.engine import EngineDead, EngineInfo, Pooled, PoolerInput
from batchmill_workers.engines.vllm_engine.adapters import read_adapters
from batchmill_workers.engines.vllm_engine.admission import Admission
from batchmill_workers.engines.vllm_engine.arguments import engine_arguments, longest_context
from batchmill_workers.engines.vllm_engine.launch import NO_TORCHVISION, needs_torchvision, one_line
from batchmill_workers.engines.vllm_engine.pooling import check_runner, pooler_of
from batchmill_workers.engines.vllm_engine.sampler_args import lacking
from batchmill_workers.engines.vllm_engine.vision import vision_without_weights


def info_without_weights(config: ModelConfig) -> EngineInfo:
    """Its context is the most that the engine will have: a small cache can still shorten it."""
    try:
        return _info(config)
    except ServiceError as error:
        if not needs_torchvision(config, str(error)):
            raise
    # The context, the vocabulary and the defaults come from the files, whichever class reads them.
    overrides = config.engine.get("hf_overrides") or {}
    as_text = {"hf_overrides": overrides | {"architectures": ["LlamaForCausalLM"]}}
    info = _info(replace(config, engine=config.engine | as_text))
    why = f"{NO_TORCHVISION}, so the model cannot load here, and only text can be checked"
    return replace(info, why_no_vision=why)


def _info(config: ModelConfig) -> EngineInfo:
    arguments = engine_arguments(config, [])
    try:
        model = arguments.create_model_config()
        check_runner(model)
        tokenizer = cached_tokenizer_from_config(model)
        vision = vision_without_weights(model, tokenizer)
    except Exception as error:
        raise ServiceError(f"the model {config.source} cannot load: {one_line(error)}") from error
    context = longest_context(config, model.max_model_len)
    return EngineInfo(
        max_num_seqs=0,
        max_model_len=context,
        vocab_size=model.get_vocab_size(),
        identity="",
        defaults=model.get_diff_sampling_param(),
        tokenizer=tokenizer,
        vision=vision,
        admit=Admission(model, arguments.structured_outputs_config, tokenizer),
        hidden_size=model.get_inputs_embeds_size(),
        virtual_tokens=read_adapters(config, weights=False)[1],
        lacks=lacking(config),
        pooler=pooler_of(model, _no_weights),
    )


async def _no_weights(given: PoolerInput, urgent: bool) -> Pooled:
    raise EngineDead("no weights are loaded")
