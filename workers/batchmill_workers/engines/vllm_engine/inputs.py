"""A sequence's prompt in the form that vLLM takes."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import torch
from vllm.inputs import embeds_input, tokens_input

from batchmill_workers.engines.engine import MAX_VECTOR_NUMBERS, PoolerInput, Sampling


class VectorRoom:
    """Lets sequences with virtual tokens into the engine in turn, while their vectors fit."""

    def __init__(self, numbers: int = MAX_VECTOR_NUMBERS) -> None:
        self._size = self._free = numbers
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def taken(self, numbers: int) -> AsyncIterator[None]:
        numbers = min(numbers, self._size)
        async with self._turn:
            while self._free < numbers:
                self._freed.clear()
                await self._freed.wait()
            self._free -= numbers
        try:
            yield
        finally:
            self._free += numbers
            self._freed.set()


def input_of(prompt: list[int], sampling: Sampling, dtype: torch.dtype) -> Any:
    if sampling.media:
        found = sampling.media | {"prompt_token_ids": prompt}
    elif sampling.virtual_tokens is not None:
        found = _with_virtual_tokens(prompt, sampling.virtual_tokens, dtype)
    else:
        found = tokens_input(prompt)
    return _salted(found, sampling.cache_salt, sampling.num_virtual_tokens)


def pooling_input_of(given: PoolerInput) -> Any:
    return _salted(tokens_input(given.ids), given.cache_salt, 0)


def _salted(found: Any, salt: str | None, virtual: int) -> Any:
    if salt or virtual:
        # vLLM hashes virtual tokens into its blocks, but not where they end.
        found["cache_salt"] = hashlib.sha256(f"{virtual} {salt or ''}".encode()).hexdigest()
    return found


def _with_virtual_tokens(prompt: list[int], virtual_tokens: Any, dtype: torch.dtype) -> Any:
    """vLLM wants a vector and an id for every position, and reads one of the two."""
    virtual, width = virtual_tokens.shape
    vectors = torch.zeros(virtual + len(prompt), width, dtype=dtype)
    vectors[:virtual] = torch.tensor(virtual_tokens)
    return embeds_input(
        vectors,
        prompt_token_ids=prompt[:1] * virtual + prompt,
        is_token_ids=[False] * virtual + [True] * len(prompt),
    )
