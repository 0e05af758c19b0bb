"""What vLLM would make of a model, found without loading its weights."""

from vllm.tokenizers import cached_tokenizer_from_config

from batchmill.config import ModelConfig
from batchmill.protocol import ServiceError
from batchmill_workers.engines.engine import EngineInfo
from batchmill_workers.engines.vllm_engine.admission import Admission
from batchmill_workers.engines.vllm_engine.arguments import engine_arguments, longest_context
from batchmill_workers.engines.vllm_engine.launch import one_line
from batchmill_workers.engines.vllm_engine.vision import vision_without_weights


def info_without_weights(config: ModelConfig) -> EngineInfo:
    """Its context is the most that the engine will have: a small cache can still shorten it."""
    arguments = engine_arguments(config, [])
    try:
        model = arguments.create_model_config()
        tokenizer = cached_tokenizer_from_config(model)
        vision = vision_without_weights(model, tokenizer)
    except Exception as error:
        raise ServiceError(f"the model {config.source} cannot load: {one_line(error)}") from error
    context = longest_context(config, model.max_model_len)
    defaults = model.get_diff_sampling_param()
    admit = Admission(model, arguments.structured_outputs_config, tokenizer)
    return EngineInfo(0, context, model.get_vocab_size(), "", defaults, tokenizer, vision, admit)
