import random

import pytest

from batchmill.follow import Rendered, in_input_order, input_order


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(input_order, "HELD_BYTES", 5000)
    monkeypatch.setattr(input_order, "PIECE_BYTES", 50)
    monkeypatch.setattr(input_order, "PAGE_BYTES", 2000)


async def pages_of(indexes, given):
    for start in range(0, len(indexes), 7):
        yield [Rendered(n, b"%d" % n, False) for n in indexes[start : start + 7]]
        arrived = set(indexes[: start + 7])
        assert len(given) == min(set(range(len(arrived) + 1)) - arrived)


@pytest.mark.parametrize("share", [1, 0.9, 0.1])
@pytest.mark.parametrize("mixing", [0, 50, 10_000, -10_000])
async def test_each_result_comes_as_soon_as_those_before_it_and_the_rest_at_the_end(share, mixing):
    draw = random.Random(0)
    wanted = sorted(draw.sample(range(2000), int(2000 * share)))
    indexes = sorted(wanted, key=lambda n: n + mixing * draw.random(), reverse=mixing < 0)
    given = []
    async for page in in_input_order(pages_of(indexes, given), Rendered):
        given += page
    assert [(each.index, each.data) for each in given] == [(n, b"%d" % n) for n in wanted]
