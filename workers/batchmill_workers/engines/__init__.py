"""The `Engine` protocol, its grammars, and budgets for a row. Only `vllm_engine` imports vLLM."""

from . import tags, vllm_engine
from .budget import QUICK_SECONDS, Budget, NotQuick, OverBudget, in_a_hurry, quickly
from .child import Child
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
from .tags import Format
from .verdicts import Verdicts
