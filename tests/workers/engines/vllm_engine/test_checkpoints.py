import asyncio

import pytest

from batchmill_workers.engines import Sampling
from batchmill_workers.engines.vllm_engine.checkpoints import WarmUps, checkpoints_of, waves_of

INSTRUCTION = [1] * 100


def prompt(document, question, length=300):
    return INSTRUCTION + [document] * length + [question] * 20


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [
        ([prompt(2, 5)], []),
        ([prompt(2, 5), prompt(3, 5)], []),  # 96 tokens are not worth it
        ([prompt(d, 9) for d in (2, 3, 4)], [(0, 96)]),
        (
            [prompt(d, q) for d in (2, 3, 4) for q in (8, 9)],
            [(0, 96), (0, 400), (2, 400), (4, 400)],
        ),
        ([prompt(2, 8), prompt(3, 8), prompt(3, 9)], [(1, 400)]),
        ([[1] * 160] * 2, [(0, 144)]),
    ],
)
def test_a_state_is_saved_where_prompts_part_if_that_saves_enough(prompts, expected):
    assert [found[:2] for found in checkpoints_of(prompts, 16)] == expected


@pytest.mark.parametrize(
    ("most", "sizes"), [(0, [2, 2, 2]), (3, [2, 2, 2]), (4, [4, 2]), (6, [6]), (99, [6])]
)
def test_a_wave_has_whole_groups(most, sizes):
    checkpoints = checkpoints_of([prompt(d, q) for d in (2, 3, 4) for q in (8, 9)], 16)
    assert [*map(len, waves_of(6, checkpoints, most))] == sizes


async def order_of(rows, concurrency=1000):
    """What reaches the engine: a row's number, or a warm-up's length and salt."""
    order = []

    async def warm_up(prompt, sampling):
        order.append((len(prompt), sampling.cache_salt))
        return 0

    warm_ups = WarmUps(16, warm_up, lambda: concurrency)

    async def run(number, tokens, fields):
        await warm_ups.turn(tokens, Sampling(4, [], **fields))
        order.append(number)

    await asyncio.gather(*(run(number, *row) for number, row in enumerate(rows)))
    return order


async def test_warm_ups_go_together_only_while_their_rows_leave_the_cache_room():
    rows = [(prompt(d, q), {}) for d in (2, 3) for q in (8, 9)]
    assert await order_of(rows) == [(401, None), (401, None), 0, 1, 2, 3]
    assert await order_of(rows, concurrency=10) == [(401, None), 0, 1, (401, None), 2, 3]


async def test_owners_share_no_warm_up_and_an_urgent_row_waits_for_none():
    fields = [{"cache_salt": "b"}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"urgent": True}]
    rows = [(prompt(2, 5 + n), own) for n, own in enumerate(fields)]
    assert await order_of(rows) == [3, (401, "b"), 0, 2, 1]


async def test_a_long_group_asks_for_its_state_again():
    order = await order_of([(prompt(2, 5 + n), {}) for n in range(20)])
    assert order == [(401, None), *range(16), (401, None), *range(16, 20)]
