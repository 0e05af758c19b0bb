"""The `Engine` protocol and its grammars. Only `vllm_engine` imports vLLM."""

from . import endpoint, tags, vllm_engine
from .engine import (
    MAX_SCORED_TOKENS,
    MAX_VECTOR_NUMBERS,
    Candidates,
    Engine,
    EngineDead,
    EngineFactory,
    EngineInfo,
    Output,
    Pooled,
    Pooler,
    PoolerInput,
    Sampling,
    TopPDecay,
    next_token,
    unfinished,
)
from .step_costs import StepCosts
from .tags import Format
