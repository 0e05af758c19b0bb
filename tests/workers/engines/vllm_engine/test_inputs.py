import asyncio

import pytest

pytestmark = pytest.mark.slow


async def test_sequences_with_virtual_tokens_go_in_turn_while_their_vectors_fit():
    from batchmill_workers.engines.vllm_engine.inputs import VectorRoom

    room, inside, seen = VectorRoom(10), [], []

    async def run(numbers):
        async with room.taken(numbers):
            inside.append(numbers)
            seen.append([*inside])
            await asyncio.sleep(0.01)
            inside.remove(numbers)

    await asyncio.gather(*map(run, (4, 5, 99, 1)))
    assert seen == [[4], [4, 5], [99], [1]]
