"""How many sequences an engine runs at once. vLLM's own figures are each for one rank."""

import re
from collections.abc import Mapping
from typing import Any


def ranks_of(settings: Any) -> int:
    """The data-parallel ranks that this process feeds."""
    parallel = settings.parallel_config
    local = parallel.local_engines_only
    return int(parallel.data_parallel_size_local if local else parallel.data_parallel_size)


def seats_of(settings: Any) -> int:
    return ranks_of(settings) * int(settings.scheduler_config.max_num_seqs)


def seats_in_cache(settings: Any, cache_shares: Mapping[int, float]) -> int:
    """`cache_shares` has, for each rank that has run any, the share that one sequence takes."""
    most: int = settings.scheduler_config.max_num_seqs
    known = [max(1, min(most, int(1 / share))) for share in cache_shares.values() if share]
    return sum(known) + most * (ranks_of(settings) - len(known))


def cache_tokens(settings: Any) -> int:
    """See `EngineInfo.cache_tokens`. vLLM works this out for sliding and hybrid layers too."""
    cache = settings.cache_config
    if not cache.enable_prefix_caching or settings.model_config.runner_type == "pooling":
        return 0
    return ranks_of(settings) * int(cache.kv_cache_size_tokens or 0)


def seats_that_would_load(failure: str) -> int | None:
    """A hybrid model needs a block of state for each seat, and only a load finds how many fit."""
    found = re.search(r"Mamba cache blocks.* lower max_num_seqs to at most (\d+)", failure)
    return int(found[1]) if found else None
