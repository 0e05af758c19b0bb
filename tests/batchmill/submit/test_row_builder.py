import random
from contextlib import closing
from itertools import islice

import pytest

from batchmill.submit.row_builder import RowBuilder, parse_item
from tests.support.queue import ENVELOPE, outcomes, row


def test_ids_are_unique_whatever_the_rows_say(served):
    rows = [row("a", custom_id="line-2"), row("b"), row("c", custom_id=7), ENVELOPE]
    assert [id for id, _ in outcomes(served.submit(rows))] == ["line-2", "line-2+", "7", "e"]


@pytest.mark.parametrize("seed", range(20))
def test_rows_get_the_same_ids_errors_and_digest_however_they_are_grouped(seed):
    chance = random.Random(seed)
    ids = [None] * 8 + [f"line-{n}{end}" for n in range(40) for end in ("", "+")]
    items = [row("a", custom_id=chance.choice(ids)) if n % 7 else "" for n in range(40)]

    def numbered_in(size):
        with closing(RowBuilder({})) as builder:
            found, left = [], iter(items)
            while some := list(islice(left, size())):
                found += builder.number([parse_item(item, {}) for item in some])
            return [(each, str(its.refusal)) for each, its in found], builder.digest.digest()

    singly = numbered_in(lambda: 1)
    assert numbered_in(lambda: chance.randint(1, 9)) == singly
    assert len({each.custom_id for each, _ in singly[0]}) == 34
